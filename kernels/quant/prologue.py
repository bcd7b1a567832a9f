"""What a quantized product may need first: its weight in 16 bits, or its activations in 8 bits or in another order."""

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

Prologue = (
    Norm | str | QuantizedActivations | None
)  # What an input still needs: a string names a gate. Or what it has become.


@triton.jit
def _dequantize(
    out: tensor, N: constexpr, K: constexpr, BN: constexpr, BK: constexpr,
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BK columns of BN rows."""
    rows = tl.minimum(tl.program_id(0) // tl.cdiv(K, BK) * BN + tl.arange(0, BN), N - 1).to(tl.int64)
    start = tl.program_id(0) % tl.cdiv(K, BK) * BK
    DTYPE: constexpr = out.dtype.element_ty if gains is None else tl.float32
    tile = unpack_tile(weight, scales, zeros, rows, start, K, BK, DTYPE, CODE, GROUP, SPAN, SM)
    if gains is not None:
        tile *= tl.load(gains + rows)[:, None]
    await_inputs(PDL)
    k = start + tl.arange(0, BK)[None, :]
    tl.store(out + rows[:, None] * K + k, tile, k < K)


def dequantize(weight: QuantizedMatrix) -> Tensor:
    """With the columns in the weight's own order."""
    rows, depth, n, k = len(weight), depth_of(weight), 8, 512
    out = weight.data.new_empty(rows, depth, dtype=weight.dtype)
    _dequantize[(triton.cdiv(rows, n) * triton.cdiv(depth, k),)](
        out, rows, depth, n, k, **weight_arguments(weight), **dependent_launch(out.device)
    )
    return out


@triton.jit
def _reorder(
    x: tensor, order: tensor, experts: tensor, out: tensor, FIRST: constexpr, HELD: constexpr, TOP_K: constexpr,
    ROUTE_STRIDE: constexpr, COPIES: constexpr, STRIDE: constexpr, K: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BLOCK columns of one token, or of one pair in the order of its expert."""
    pair, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    expert = 0 if experts is None else tl.load(experts + pair // TOP_K * ROUTE_STRIDE + pair % TOP_K) - FIRST
    source = tl.load(order + expert * K + k, (k < K) & (expert >= 0) & (expert < HELD), -1)
    tl.store(out + pair * K + k, tl.load(x + pair // COPIES * STRIDE + source, source >= 0, 0), k < K)


def reorder(x: Tensor, weight: Weight, experts: Tensor | None = None, first: int = 0) -> Tensor:
    """`x` as the weight's columns want it. For a bank that starts at expert `first`, that is a row for each pair."""
    if isinstance(weight, Tensor) or weight.order is None:
        return x
    held, top_k, stride = (1, 1, 1) if experts is None else (len(weight), experts.shape[1], experts.stride(0))
    out, block = x.new_empty(len(x) if experts is None else experts.numel(), depth_of(weight)), 512
    _reorder[len(out), triton.cdiv(out.shape[1], block)](
        x, weight.order, experts, out, first, held, top_k, stride, len(out) // len(x), x.stride(0), out.shape[1], block,
        **dependent_launch(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["room"])
def _quantize(
    x: tensor, norm: tensor, eps: tensor, K: constexpr, STRIDE: constexpr, GATE: constexpr, BLOCK: constexpr,
    codes: tensor, scales: tensor, room: tensor, GROUP: constexpr, LARGEST: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BLOCK columns of one token, in whole groups, after their norm or gate."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    k = first + in_groups(BLOCK, GROUP)
    gain = None if norm is None else tl.load(norm + k, k < K, 0).to(tl.float32)
    await_inputs(PDL)
    value = tl.load(x + token * STRIDE + k, k < K, 0).to(tl.float32)
    if norm is not None:
        value = normalized(value, gain, eps, K)
    if GATE is not None:
        value = apply_gate(value, tl.load(x + token * STRIDE + K + k, k < K, 0).to(tl.float32), GATE)
    store_rounded(value, token, first, codes, scales, room, K, GROUP, LARGEST, SM)


def quantize(x: Tensor, weight: QuantizedMatrix, before: Prologue = None) -> QuantizedActivations:
    if isinstance(before, QuantizedActivations):
        return before
    return quantize_into(room_to_round(len(x), weight), x, weight.inputs, before)


def quantize_into(
    out: QuantizedActivations, x: Tensor, inputs: int, before: Norm | str | None = None
) -> QuantizedActivations:
    whole = max(CHUNK, triton.next_power_of_2(inputs))
    gain, eps = before if isinstance(before, Norm) else (None, 0.0)
    block = whole if gain is not None else max(out.group, min(whole, 1024))
    _quantize[len(x), triton.cdiv(inputs, block)](
        x, gain, eps, inputs, x.stride(0), before if isinstance(before, str) else None, block,
        num_warps=min(16, max(2, block // 512)), **rounding_arguments(out), **dependent_launch(x.device),
    )  # fmt: skip
    return out


def quantize_torch(x: Tensor, weight: QuantizedMatrix, before: Prologue = None) -> QuantizedActivations:
    if isinstance(before, QuantizedActivations):
        return before
    x, out = x.float(), room_to_round(len(x), weight)
    x = rms_norm_torch(x, before) if isinstance(before, Norm) else gated_torch(x, before) if before else x
    store_rounded_torch(x, out)
    return out
