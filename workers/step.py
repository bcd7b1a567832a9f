"""What a forward pass is given: the step's tokens, and how the plan says to run a step of that size."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from hocket.comm.groups import Groups
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.gated_delta.forward import State
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.runtime.planning.planner import EnginePlan
from hocket.workers.kernel_table import Kernels, select_kernels


class ForwardContext(NamedTuple):
    ids: Tensor  # [slots, positions]: the token ids of every running request.
    num_encoder_tokens: Tensor  # [slots]: how many of a request's tokens an encoder has read.
    tokens: Tokens
    work: AttentionWork
    caches: list[tuple[Cache | State, Tokens]]  # Each layer's memory, and the tokens with that layer's page table.
    kernels: Kernels
    groups: Groups
    micro_batches: tuple[slice, ...]  # The tokens of each micro-batch. There are one or two.
    padded: bool  # Whether the all-to-all between dp ranks has buffers of a fixed size.
    # Where to copy the hidden states that a drafter reads, each [tokens, hidden], by the spec's `feature_layers`.
    features: Mapping[int, Tensor] = MappingProxyType({})


def kernels_for(plan: EnginePlan, tokens: int) -> Kernels:
    return select_kernels({role: plan.kernel(role, tokens) for role in plan.kernels})


def micro_batches_for(plan: EnginePlan, tokens: int) -> tuple[slice, ...]:
    if not plan.uses_micro_batches(tokens):
        return (slice(tokens),)
    middle = (tokens + 7) // 8 * 4  # Half of them, rounded up to a multiple of four to keep pointers aligned.
    return slice(middle), slice(middle, tokens)
