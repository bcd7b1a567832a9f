"""What a forward pass is given: the step's tokens, and the kernels that the plan names for a step of that size."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from hocket.kernels.attention_work import AttentionWork
from hocket.kernels.paging import Cache, Tokens
from hocket.kernels.table import KERNELS
from hocket.runtime.planning.planner import Plan


class Kernels(NamedTuple):
    embed: Callable[..., Tensor]
    norm: Callable[..., Tensor]
    dense: Callable[..., Tensor]
    head: Callable[..., Tensor]
    rope: Callable[..., Tensor]
    prefill_attention: Callable[..., None]
    decode_attention: Callable[..., None]
    sample: Callable[..., None]
    experts: Callable[..., Tensor] | None = None


def kernels_for(plan: Plan, tokens: int) -> Kernels:
    return Kernels(
        **{
            role: KERNELS[next(choice.kernel for choice in choices if tokens <= (choice.most_tokens or tokens))]
            for role, choices in plan.kernels.items()
        }
    )


class Step(NamedTuple):
    ids: Tensor  # [rows, positions]
    tokens: Tokens
    work: AttentionWork
    caches: list[Cache]
    kernels: Kernels
