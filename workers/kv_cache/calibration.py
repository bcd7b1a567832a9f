"""Measures the frame in which keys are rounded: their mean, and a mirror that turns the mean query into channel 0.

The rotation makes that channel the sum of all, which a group's zero keeps exact. So rounding costs nothing in the
direction that every query has. The frame is taken at load, from one fixed prompt, because one for each request would
keep them from sharing pages.
"""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.rope import Rope, normalized_heads, turned
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.worker_messages import NewSlot, Sampling, StepPlan
from hocket.workers.layers.parameters import rope_angles
from hocket.workers.models.decoder import Decoder

TOKENS = 256
POSITIONS = 4096  # over which RoPE is averaged. Channels that turn within them keep little of a mean.


def calibration_step(vocabulary: int, plan: EnginePlan) -> StepPlan:
    """Its ids need no tokenizer. They follow Zipf's law, since vocabularies start with their commonest tokens."""
    count, draw = min(TOKENS, plan.step_tokens, plan.max_model_len), random.Random(0).random
    ids, places = [int(vocabulary ** draw()) - 1 for _ in range(count)], -(-count // plan.cache.page_size)
    tables = [list(range(i * places, (i + 1) * places)) for i in range(len(plan.cache.windows))]
    return StepPlan([0], [0], [count], [], [NewSlot(0, ids, count, Sampling(), tables)])


def measuring(model: Decoder, rope_and_store: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """That kernel, for the calibration step: it first sets the layer's frame."""
    positions = min(POSITIONS, model.shape.max_positions)
    means = {id(table): rope_angles(rope, positions, model.device).mean(0) for rope, table in model.angles.items()}

    def measure(qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens) -> Tensor:
        assert cache.frame is not None
        later = qkv[len(qkv) > 1 :]  # The first token is unlike any other.
        query, key = (turned(x.mean(0), means[id(rope.angles)]) for x in normalized_heads(later, rope, cache)[:2])
        mirror = F.normalize(query.unflatten(0, (len(key), -1)).mean(1))
        mirror[:, 0] += torch.where(mirror[:, 0] < 0, -1, 1)
        if model.shape.sinks:  # Taking away a mean shifts a query's scores, and would not shift its sink.
            key.zero_()
        cache.frame.copy_(torch.stack([key, F.normalize(mirror)]))
        return rope_and_store(qkv, rope, cache, tokens)

    return measure
