"""What a forward pass is given: the step's tokens, and how the plan says to run a step of that size."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from hocket.comm.all_reduce import REDUCTIONS, Finish
from hocket.comm.groups import Groups
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.gated_delta.forward import State
from hocket.kernels.gemm.linear import Linear, Stack, gemv
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.moe.dispatch import DispatchBuffer
from hocket.kernels.moe.experts import Experts
from hocket.kernels.quant.matrix import QuantizedMatrix
from hocket.kernels.quant.prologue import Prologue
from hocket.kernels.registry import EIGHT_BIT_EXPERTS, KERNELS
from hocket.runtime.planning.planner import EnginePlan

OPERATIONS: dict[str, Callable[..., Any]] = KERNELS | REDUCTIONS


def _unplanned(*_: object) -> NoReturn:
    raise AssertionError("The plan names no kernel for this role.")


class Kernels(NamedTuple):
    dense: Callable[..., Tensor]
    embed: Callable[..., Tensor] = _unplanned
    norm: Callable[..., Tensor] = _unplanned
    head: Callable[..., Tensor] = _unplanned
    sample: Callable[..., None] = _unplanned
    rope: Callable[..., Tensor] = _unplanned
    prefill_attention: Callable[..., None] = _unplanned
    decode_attention: Callable[..., None] = _unplanned
    latent_attention: Callable[..., Tensor] = _unplanned
    delta_net: Callable[..., Tensor] = _unplanned
    sigmoid_gate: Callable[..., Tensor] = _unplanned
    layer_norm: Callable[..., Tensor] = _unplanned
    activated_linear: Callable[..., Tensor] = _unplanned
    varlen_attention: Callable[..., Tensor] = _unplanned
    span_attention: Callable[..., Tensor] = _unplanned
    store: Callable[..., None] = _unplanned
    experts: Callable[..., Tensor] | None = None
    all_reduce: Callable[..., Finish] | None = None
    dispatch: Callable[..., DispatchBuffer] | None = None
    routed_experts: Callable[..., Tensor] | None = None
    combine: Callable[..., Tensor] | None = None
    packed: Callable[..., Tensor] | None = None
    eight_bit: Callable[..., Tensor] | None = None
    packed_head: Callable[..., Tensor] | None = None
    gate: Callable[..., Tensor] | None = None
    copy_pages: Callable[..., None] | None = None

    def linear(self, x: Tensor, layer: Linear | Stack, before: Prologue, add_to: Tensor | None = None) -> Tensor:
        """Runs the role that suits how the layer is held."""
        if isinstance(layer, Stack):
            assert self.gate and add_to is None
            out = torch.cat([self.linear(x, piece, before) for piece in layer.pieces], 1)
            return self.gate(out, layer.gate) if layer.gate else out
        if not isinstance(layer.weight, QuantizedMatrix):
            return self.dense(x, layer, before, add_to)
        kernel = self.eight_bit if layer.weight.activations else self.packed
        assert kernel
        return kernel(x, layer, before, add_to)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        kernel = self.packed_head if isinstance(head.weight, QuantizedMatrix) else self.head
        assert kernel
        return kernel(hidden, head)

    def rounds_for(self, layer: Linear | Stack | Experts) -> QuantizedMatrix | None:
        """The weight that this step multiplies with the layer's input in 8 bits, if there is one."""
        if isinstance(layer, Experts):
            return layer.eight_bit_weight if self.experts in EIGHT_BIT_EXPERTS.values() else None
        weight = layer.weight if isinstance(layer, Linear) else None
        return (
            weight
            if isinstance(weight, QuantizedMatrix) and weight.activations and self.eight_bit is not gemv
            else None
        )


def kernels_for(plan: EnginePlan, tokens: int) -> Kernels:
    return Kernels(**{role: OPERATIONS[plan.kernel(role, tokens)] for role in plan.kernels})


def micro_batches_for(plan: EnginePlan, tokens: int) -> tuple[slice, ...]:
    if not plan.is_halved(tokens):
        return (slice(tokens),)
    middle = -(-tokens // 8) * 4
    return slice(middle), slice(middle, tokens)


class ForwardContext(NamedTuple):
    ids: Tensor  # [rows, positions]
    encoded: Tensor  # [rows]: how many of those an encoder has read
    tokens: Tokens
    work: AttentionWork
    caches: list[tuple[Cache | State, Tokens]]  # for each layer, with its own page table
    kernels: Kernels
    groups: Groups
    halves: tuple[slice, ...]  # of its tokens: one, or two that take turns
    padded: bool  # whether lanes exchange buffers of a fixed size
