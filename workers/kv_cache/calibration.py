"""Measures the frame in which a rotated KV cache quantizes its keys.

A frame has two vectors for each KV head: the mean key, which is subtracted, and the normal of a reflection that turns
the mean query into channel 0. The rotation then makes that channel the sum of all channels, which a group's zero keeps
exact. So quantizing costs nothing in the direction that all queries have in common.

The frame is measured at load, on one fixed prompt, because a frame for each request would keep them from sharing pages.
"""

import math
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
from hocket.workers.models.protocol import GenerativeModel

TOKENS = 256
# RoPE is averaged over this many positions. Channels that rotate fully within them keep little of their mean.
POSITIONS = 4096


def calibration_step(vocab_size: int, plan: EnginePlan) -> StepPlan:
    """The prompt needs no tokenizer. Its ids follow Zipf's law, as vocabularies start with their commonest tokens."""
    num_tokens = min(TOKENS, plan.step_tokens, plan.max_model_len)
    generator = random.Random(0)
    token_ids = [int(vocab_size ** generator.random()) - 1 for _ in range(num_tokens)]
    num_pages = math.ceil(num_tokens / plan.cache.page_size)
    tables = [list(range(table * num_pages, (table + 1) * num_pages)) for table in range(len(plan.cache.windows))]
    prompt = NewSlot(slot=0, token_ids=token_ids, prompt_length=num_tokens, sampling=Sampling(), pages=tables)
    return StepPlan(slots=[0], starts=[0], counts=[num_tokens], samples=[], new_slots=[prompt])


def measuring_rope(model: GenerativeModel, rope_and_store: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps the kernel that applies RoPE and writes the cache, so that it first measures the layer's frame."""
    num_positions = min(POSITIONS, model.shape.max_positions)
    # A layer's Rope has only its table of angles, so the means are found by that table's identity.
    mean_angles = {
        id(table): rope_angles(rope, num_positions, model.device).mean(0) for rope, table in model.angles.items()
    }

    def measure(qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens) -> Tensor:
        assert cache.frame is not None
        typical = qkv[1:] if len(qkv) > 1 else qkv  # The first token is unlike any other.
        queries, keys = normalized_heads(typical, rope, cache)[:2]
        angles = mean_angles[id(rope.angles)]
        mean_query = turned(queries.mean(0), angles)
        mean_key = turned(keys.mean(0), angles)
        num_kv_heads = len(mean_key)
        reflection = F.normalize(mean_query.unflatten(0, (num_kv_heads, -1)).mean(1))
        reflection[:, 0] += torch.where(reflection[:, 0] < 0, -1, 1)
        if model.shape.pages.has_sinks:
            mean_key.zero_()  # Subtracting a mean shifts a query's scores, and would not shift its attention sink.
        cache.frame.copy_(torch.stack([mean_key, F.normalize(reflection)]))
        return rope_and_store(qkv, rope, cache, tokens)

    return measure
