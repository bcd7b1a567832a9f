"""What a quantized product may need first: its weight in 16 bits, or its activations in 8 bits or in another order."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import apply_gate, gated_twin
from hocket.kernels.chip import await_inputs, chip_of, dependent_launch
from hocket.kernels.codes import padded
from hocket.kernels.norm import Norm, normalized, rms_norm_twin
from hocket.kernels.packed import CHUNK, Packed, Weight, depth_of, weight_arguments
from hocket.kernels.unpacking import unpack_tile

Prologue = Norm | str | None  # A string names a gate.
_LARGEST = {"fp8": 448.0, "int8": 127.0}


class Activations(NamedTuple):
    codes: Tensor  # [tokens, padded inputs] int8, or the bits of FP8
    scales: Tensor  # [tokens, groups] float32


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


def dequantize(weight: Packed) -> Tensor:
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


@triton.jit(do_not_specialize=["token_stride", "group_stride"])
def _quantize(
    x: tensor, norm: tensor, codes: tensor, scales: tensor, token_stride: tensor, group_stride: tensor, eps: tensor,
    K: constexpr, STRIDE: constexpr, GROUP: constexpr, LARGEST: constexpr, GATE: constexpr, BLOCK: constexpr,
    SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BLOCK columns of one token, in whole groups, after their norm or gate."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * (BLOCK // GROUP)
    groups = first + tl.arange(0, BLOCK // GROUP)[:, None]
    k = groups * GROUP + tl.arange(0, GROUP)[None, :]
    await_inputs(PDL)
    value = tl.load(x + token * STRIDE + k, k < K, 0).to(tl.float32)
    if norm is not None:
        value = normalized(value, tl.load(norm + k, k < K, 0).to(tl.float32), eps, K)
    if GATE is not None:
        value = apply_gate(value, tl.load(x + token * STRIDE + K + k, k < K, 0).to(tl.float32), GATE)
    scale = tl.maximum(tl.max(tl.abs(value), 1, keep_dims=True), 1e-20) / LARGEST
    value *= 1 / scale
    if LARGEST == 127:
        code = (value + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)  # The sum rounds to a whole number.
    elif SM >= 89:
        code = value.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:  # The interpreter's own conversion loses the carry when it rounds up.
        bits = (tl.abs(value) * 2.0**-120).to(tl.int32, bitcast=True)
        code = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20 | tl.where(value < 0, 128, 0)).to(tl.int8)
    tl.store(codes + token * padded(K) + k, code, k < padded(K))
    tl.store(scales + token * token_stride + groups * group_stride, scale, groups * GROUP < K)


def quantize(x: Tensor, weight: Packed, before: Prologue = None, for_cublas: bool = False) -> Activations:
    """To the weight's type, with a scale for each token and each of the weight's groups.

    cuBLAS wants tokens in fours, so the last rows may hold anything, and each group's scales side by side.
    """
    tokens, depth, whole = len(x), weight.inputs, max(CHUNK, triton.next_power_of_2(weight.inputs))
    group, (gain, eps) = min(weight.group or whole, whole), before if isinstance(before, Norm) else (None, 0.0)
    block = whole if gain is not None else max(group, min(whole, 1024))
    codes = weight.data.new_empty(tokens + -tokens % 4 * for_cublas, weight.data.shape[-1])
    scales = codes.new_empty(len(codes), triton.cdiv(depth, group), dtype=torch.float32)
    out = Activations(codes, scales.view(-1, len(codes)).T if for_cublas and weight.group else scales)
    _quantize[tokens, triton.cdiv(depth, block)](
        x, gain, *out, *out.scales.stride(), eps, depth, x.stride(0), group, _LARGEST[weight.code],
        before if isinstance(before, str) else None, block, chip_of(x.device).capability,
        num_warps=min(16, max(2, block // 512)), **dependent_launch(x.device),
    )  # fmt: skip
    return out


def rounded_twin(x: Tensor, weight: Packed, before: Prologue = None) -> Tensor:
    """What the result of `quantize` stands for, in float32."""
    x, group = x.float(), weight.group or weight.inputs
    x = rms_norm_twin(x, before) if isinstance(before, Norm) else gated_twin(x, before) if before else x
    groups: Tensor = F.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-20) / _LARGEST[weight.code]
    codes = (groups / scales).round() if weight.code == "int8" else (groups / scales).to(torch.float8_e4m3fn).float()
    return (codes * scales).flatten(1)[:, : x.shape[1]]
