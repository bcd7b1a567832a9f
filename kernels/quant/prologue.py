"""Kernels that may run before a quantized product: to dequantize its weight, or to quantize or reorder its input."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import apply_gate, gated_torch
from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.norm import Norm, normalized, rms_norm_torch
from hocket.kernels.quant.activations import (
    QuantizedActivations,
    in_groups,
    room_to_round,
    rounding_arguments,
    store_rounded,
    store_rounded_torch,
)
from hocket.kernels.quant.matrix import CHUNK, QuantizedMatrix, Weight, depth_of, weight_arguments
from hocket.kernels.quant.unpacking import unpack_tile

# What an input needs before an 8-bit product: a norm, the gate that a string names, or nothing.
# An input that an earlier kernel has already quantized comes as `QuantizedActivations`.
Prologue = Norm | str | QuantizedActivations | None


@triton.jit
def _dequantize(
    out: tensor,  # [N, K]
    # The weight, from `weight_arguments`.
    weight: tensor,
    scales: tensor,
    zeros: tensor,
    gains: tensor,
    CODE: constexpr,
    GROUP: constexpr,
    SPAN: constexpr,
    SM: constexpr,
    # Sizes.
    N: constexpr,
    K: constexpr,
    BN: constexpr,
    BK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BK columns of BN rows."""
    first_row = tl.program_id(0) // tl.cdiv(K, BK) * BN
    rows = tl.minimum(first_row + tl.arange(0, BN), N - 1).to(tl.int64)
    k_start = tl.program_id(0) % tl.cdiv(K, BK) * BK
    DTYPE: constexpr = out.dtype.element_ty if gains is None else tl.float32
    tile = unpack_tile(weight, scales, zeros, rows, k_start, K, BK, DTYPE, CODE, GROUP, SPAN, SM)
    if gains is not None:
        tile *= tl.load(gains + rows)[:, None]
    await_inputs(PDL)
    k = k_start + tl.arange(0, BK)[None, :]
    tl.store(out + rows[:, None] * K + k, tile, k < K)


def dequantize(weight: QuantizedMatrix) -> Tensor:
    """Returns the weight in its activations' dtype. The columns stay in the weight's own order."""
    num_rows = len(weight)
    depth = depth_of(weight)
    block_n = 8
    block_k = 512
    out = weight.data.new_empty(num_rows, depth, dtype=weight.dtype)
    num_programs = triton.cdiv(num_rows, block_n) * triton.cdiv(depth, block_k)
    _dequantize[(num_programs,)](
        out=out, **weight_arguments(weight), N=num_rows, K=depth, BN=block_n, BK=block_k, **dependent_launch(out.device)
    )
    return out


@triton.jit
def _reorder(
    x: tensor,  # with rows X_STRIDE apart
    order: tensor,  # [K], or [NUM_EXPERTS, K]
    out: tensor,  # [tokens or pairs, K]
    # The routes, for a bank of experts.
    experts: tensor,
    FIRST_EXPERT: constexpr,
    NUM_EXPERTS: constexpr,
    TOP_K: constexpr,
    ROUTE_STRIDE: constexpr,
    PAIRS_PER_INPUT: constexpr,
    # Sizes.
    X_STRIDE: constexpr,
    K: constexpr,
    BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BLOCK columns of one token, or of one pair in the order of its expert."""
    pair = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    if experts is None:
        expert = 0
    else:
        expert = tl.load(experts + pair // TOP_K * ROUTE_STRIDE + pair % TOP_K) - FIRST_EXPERT
    source = tl.load(order + expert * K + k, (k < K) & (expert >= 0) & (expert < NUM_EXPERTS), -1)
    destination = out + pair * K + k
    value = tl.load(x + pair // PAIRS_PER_INPUT * X_STRIDE + source, source >= 0, 0)
    tl.store(destination, value, k < K)


def reorder(x: Tensor, weight: Weight, experts: Tensor | None = None, first_expert: int = 0) -> Tensor:
    """Puts the columns of `x` in the weight's order, if it has one.

    In a bank, which starts at `first_expert`, each expert has its own order. The result then has a row for each pair.
    """
    if isinstance(weight, Tensor) or weight.order is None:
        return x
    if experts is None:
        num_rows = len(x)
        routes = dict(NUM_EXPERTS=1, TOP_K=1, ROUTE_STRIDE=1)
    else:
        num_rows = experts.numel()
        routes = dict(NUM_EXPERTS=len(weight), TOP_K=experts.shape[1], ROUTE_STRIDE=experts.stride(0))
    depth = depth_of(weight)
    block = 512
    out = x.new_empty(num_rows, depth)
    _reorder[num_rows, triton.cdiv(depth, block)](
        x=x,
        order=weight.order,
        out=out,
        experts=experts,
        FIRST_EXPERT=first_expert,
        **routes,
        PAIRS_PER_INPUT=num_rows // len(x),
        X_STRIDE=x.stride(0),
        K=depth,
        BLOCK=block,
        **dependent_launch(x.device),
    )
    return out


@triton.jit(do_not_specialize=["room"])
def _quantize(
    x: tensor,  # [tokens, K], or with a gate [tokens, 2 * K], with rows X_STRIDE apart
    # The norm or the gate to apply first, if any.
    norm_weight: tensor,
    eps: tensor,
    GATE: constexpr,
    # The result, from `rounding_arguments`.
    codes: tensor,
    scales: tensor,
    room: tensor,
    GROUP: constexpr,
    LARGEST: constexpr,
    SM: constexpr,
    # Sizes.
    K: constexpr,
    X_STRIDE: constexpr,
    BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BLOCK columns of one token, in whole groups, after their norm or gate."""
    token = tl.program_id(0).to(tl.int64)
    first_column = tl.program_id(1) * BLOCK
    k = first_column + in_groups(BLOCK, GROUP)
    gain = None if norm_weight is None else tl.load(norm_weight + k, k < K, 0).to(tl.float32)
    await_inputs(PDL)
    x_row = x + token * X_STRIDE
    value = tl.load(x_row + k, k < K, 0).to(tl.float32)
    if norm_weight is not None:
        value = normalized(value, gain, eps, K)
    if GATE is not None:
        up = tl.load(x_row + K + k, k < K, 0).to(tl.float32)
        value = apply_gate(value, up, GATE)
    store_rounded(value, token, first_column, codes, scales, room, K, GROUP, LARGEST, SM)


def quantize(x: Tensor, weight: QuantizedMatrix, before: Prologue = None) -> QuantizedActivations:
    """Applies the prologue to `x`, and quantizes the result for a product with `weight`."""
    if isinstance(before, QuantizedActivations):
        return before
    return quantize_into(room_to_round(len(x), weight), x, weight.inputs, before)


def quantize_into(
    out: QuantizedActivations, x: Tensor, inputs: int, before: Norm | str | None = None
) -> QuantizedActivations:
    norm_weight, eps = before if isinstance(before, Norm) else (None, 0.0)
    gate = before if isinstance(before, str) else None
    whole_row = max(CHUNK, triton.next_power_of_2(inputs))
    # A norm needs the whole row in one program, and a scale needs its whole group.
    block = whole_row if norm_weight is not None else max(out.group, min(whole_row, 1024))
    _quantize[len(x), triton.cdiv(inputs, block)](
        x=x,
        norm_weight=norm_weight,
        eps=eps,
        GATE=gate,
        **rounding_arguments(out),
        K=inputs,
        X_STRIDE=x.stride(0),
        BLOCK=block,
        num_warps=min(16, max(2, block // 512)),
        **dependent_launch(x.device),
    )
    return out


def quantize_torch(x: Tensor, weight: QuantizedMatrix, before: Prologue = None) -> QuantizedActivations:
    if isinstance(before, QuantizedActivations):
        return before
    x = x.float()
    if isinstance(before, Norm):
        x = rms_norm_torch(x, before)
    elif before:
        x = gated_torch(x, before)
    out = room_to_round(len(x), weight)
    store_rounded_torch(x, out)
    return out
