"""The table of the kernels that the engine shares: each role, its signature, and the kernels that can fill it.

A role that only one kind of block knows is not in this table. It is a `Role` in that block's file.

A plan names one kernel for each role and each size of step. mypy checks every kernel against its role's signature. The
planner cannot import torch, so tests/runtime/planning/test_planner.py holds its names to those of the roles.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar, cast

import torch
from torch import Tensor

from hocket.comm import all_reduce as reductions
from hocket.comm.process_group import Group
from hocket.kernels import signatures
from hocket.kernels.activation import gated, gated_torch, sigmoid_gated, sigmoid_gated_torch
from hocket.kernels.attention import flash
from hocket.kernels.copying import copy_pages, copy_pages_torch
from hocket.kernels.embedding import embed, embed_torch
from hocket.kernels.gemm.linear import (
    Linear,
    Stack,
    cublas_eight_bit_gemm,
    cublas_gemm,
    eight_bit_gemm,
    eight_bit_gemm_torch,
    gemv,
    linear_torch,
    skinny_gemm,
    streamed_gemm,
)
from hocket.kernels.gemm.matmul import activated_linear, activated_linear_torch
from hocket.kernels.kv_cache.rope import rope_and_store, rope_and_store_torch
from hocket.kernels.kv_cache.store import store_tokens, store_tokens_torch
from hocket.kernels.moe.experts import Experts, experts_torch
from hocket.kernels.moe.gemv import experts_gemv
from hocket.kernels.moe.grouped_gemm import experts_grouped
from hocket.kernels.norm import Norm, layer_norm, layer_norm_torch, rms_norm, rms_norm_torch
from hocket.kernels.quant.matrix import QuantizedMatrix
from hocket.kernels.quant.prologue import Prologue
from hocket.kernels.sampling import sample, sample_torch
from hocket.kernels.speculation.placement import place_tokens, place_tokens_torch
from hocket.kernels.speculation.sample_draft import sample_draft, sample_draft_torch
from hocket.kernels.speculation.verify import verify_drafts, verify_drafts_torch

Signature = TypeVar("Signature")


class AllReduce(Protocol):
    def __call__(self, result: Tensor, group: Group, add_and_norm: reductions.AddAndNorm, /) -> reductions.Finish:
        """Starts to sum `result` over the group. What it returns waits for the sum, adds it and applies a norm."""


class Role(Generic[Signature]):
    """A role that belongs to one kind of block, and the kernels that can fill it.

    The block's spec chooses among them. It gives the role's `name`, and a kernel's function name or its keyword here.
    """

    def __init__(self, name: str, *kernels: Signature, **renamed: Signature) -> None:
        self.name = name
        self.kernels: dict[str, Signature] = _by_name(kernels) | renamed


class _SharedRole:
    """The kernels that can fill a field of `Kernels`. It stays in that field if the plan names none of them."""

    def __init__(self, kernels: dict[str, Any]) -> None:
        self.kernels = kernels

    def __call__(self, *_: object) -> NoReturn:
        raise AssertionError(f"The plan names none of these kernels: {', '.join(self.kernels)}.")


def _by_name(kernels: tuple[Signature, ...]) -> dict[str, Signature]:
    return {cast(Any, kernel).__name__: kernel for kernel in kernels}


def _one_of(*kernels: Signature, **renamed: Signature) -> Signature | Any:
    """Declares a shared role. A plan names a kernel by its function's name, or by its keyword here.

    With `| Any`, mypy takes `Signature` from the role's annotation, and then checks each kernel against it.
    """
    return _SharedRole(_by_name(kernels) | renamed)


_eight_bit_experts = partial(experts_grouped, eight_bits=True)
_eight_bit_experts_torch = partial(experts_torch, eight_bits=True)
# The GEMVs take no prologue but a norm. They get no other, because `quantizes_input_of` says so while they run.
_gemv_for_eight_bits = cast(signatures.EightBitGemm, gemv)
_experts_gemv = cast(signatures.LocalExperts, experts_gemv)


class Kernels(NamedTuple):
    """The kernel that has each role in one step. Build it with `select_kernels`."""

    names: Mapping[str, str]  # The name of the kernel for each role, the blocks' own roles included.

    embed: signatures.Embed = _one_of(embed, embed_torch)
    norm: signatures.RMSNorm = _one_of(rms_norm, rms_norm_torch)
    layer_norm: signatures.LayerNorm = _one_of(layer_norm, layer_norm_torch)
    sample: signatures.Sample = _one_of(sample, sample_torch)

    # Speculative decoding.
    place_tokens: signatures.PlaceTokens = _one_of(place_tokens, place_tokens_torch)
    verify_drafts: signatures.VerifyDrafts = _one_of(verify_drafts, verify_drafts_torch)
    sample_draft: signatures.SampleDraft = _one_of(sample_draft, sample_draft_torch)

    # Linear layers. "packed" weights are quantized and activations are not. In "eight_bit" both are.
    dense: signatures.Gemm = _one_of(gemv, skinny_gemm, cublas_gemm, linear_torch)
    head: signatures.Gemm = _one_of(gemv, skinny_gemm, cublas_gemm, linear_torch)
    packed: signatures.Gemm = _one_of(gemv, skinny_gemm, streamed_gemm, cublas_gemm, linear_torch)
    packed_head: signatures.Gemm = _one_of(gemv, skinny_gemm, linear_torch)
    eight_bit: signatures.EightBitGemm = _one_of(
        _gemv_for_eight_bits, eight_bit_gemm, cublas_eight_bit_gemm, eight_bit_gemm_torch
    )
    activated_linear: signatures.ActivatedLinear = _one_of(activated_linear, activated_linear_torch)
    gate: signatures.Gate = _one_of(gated, gated_torch)
    sigmoid_gate: signatures.SigmoidGate = _one_of(sigmoid_gated, sigmoid_gated_torch)

    # The runner wraps this one while it calibrates a rotated KV cache.
    rope: signatures.RopeAndStore = _one_of(rope_and_store, rope_and_store_torch)

    # Attention in models with an encoder.
    varlen_attention: signatures.VarlenAttention = _one_of(flash.varlen_attention, flash.varlen_attention_torch)
    span_attention: signatures.SpanAttention = _one_of(flash.span_attention, flash.span_attention_torch)
    store: signatures.Store = _one_of(store_tokens, store_tokens_torch)

    # The all-reduce before the experts must know whether this kernel takes 8-bit inputs.
    experts: signatures.LocalExperts = _one_of(
        _experts_gemv,
        experts_grouped,
        experts_torch,
        eight_bit_experts=_eight_bit_experts,
        eight_bit_experts_torch=_eight_bit_experts_torch,
    )

    # These two are None without tensor parallelism, and without a host cache.
    all_reduce: AllReduce | None = _one_of(
        reductions.all_reduce,
        reductions.overlapped_all_reduce,
        reductions.one_shot_all_reduce,
        reductions.two_shot_all_reduce,
    )
    copy_pages: signatures.CopyPages | None = _one_of(copy_pages, copy_pages_torch)

    def for_role(self, role: Role[Signature]) -> Signature:
        """The kernel that has one of a block's own roles in this step."""
        return role.kernels[self.names[role.name]]

    def linear(self, x: Tensor, layer: Linear | Stack, prologue: Prologue, add_to: Tensor | None = None) -> Tensor:
        """Runs a linear layer in the role that suits how its weight is held."""
        if isinstance(layer, Stack):
            assert add_to is None
            out = torch.cat([self.linear(x, piece, prologue) for piece in layer.pieces], 1)
            return self.gate(out, layer.gate) if layer.gate else out
        weight = layer.weight
        if isinstance(weight, QuantizedMatrix) and weight.activations:
            return self.eight_bit(x, layer, prologue, add_to)
        assert prologue is None or isinstance(prologue, Norm)
        gemm = self.packed if isinstance(weight, QuantizedMatrix) else self.dense
        return gemm(x, layer, prologue, add_to)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        gemm = self.packed_head if isinstance(head.weight, QuantizedMatrix) else self.head
        return gemm(hidden, head)

    def quantizes_input_of(self, layer: Linear | Stack | Experts) -> QuantizedMatrix | None:
        """If this step quantizes the layer's input to 8 bits, the weight whose format says how."""
        if isinstance(layer, Experts):
            in_eight_bits = self.experts is _eight_bit_experts or self.experts is _eight_bit_experts_torch
            return layer.eight_bit_weight if in_eight_bits else None
        if isinstance(layer, Stack) or self.eight_bit is _gemv_for_eight_bits:
            return None
        weight = layer.weight
        return weight if isinstance(weight, QuantizedMatrix) and weight.activations else None


# The table by name: KERNELS[role][kernel].
KERNELS: dict[str, dict[str, Any]] = {name: role.kernels for name, role in Kernels._field_defaults.items()}


def select_kernels(names: Mapping[str, str]) -> Kernels:
    """`names` has the name of a kernel for each role that the step needs."""
    selected: dict[str, Any] = {"all_reduce": None, "copy_pages": None}
    for role, name in names.items():
        if role in KERNELS:
            selected[role] = KERNELS[role][name]
    return Kernels(names=names, **selected)
