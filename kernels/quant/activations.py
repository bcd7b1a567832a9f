"""Activations in 8 bits. Whichever kernel computes them last rounds them, with a scale for each group of a token."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import device_info
from hocket.kernels.quant.codes import e4m3_codes, padded, whole_bits
from hocket.kernels.quant.matrix import CHUNK, QuantizedMatrix

_LARGEST = {"fp8": 448.0, "int8": 127.0}
CODE_NAMES = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
LARGEST_CODES = {dtype: _LARGEST[name] for dtype, name in CODE_NAMES.items()}


class QuantizedActivations(NamedTuple):
    """As cuBLAS wants them: tokens come in fours, so the last rows may hold anything."""

    codes: Tensor  # [tokens, padded inputs] int8, or the bits of FP8
    scales: Tensor  # [tokens, groups] float32, with each group's side by side
    code: str
    group: int  # a power of two


def room_to_round(tokens: int, weight: QuantizedMatrix) -> QuantizedActivations:
    """For the weight's type and groups."""
    whole, tokens = max(CHUNK, triton.next_power_of_2(weight.inputs)), tokens + -tokens % 4
    group, codes = min(weight.group or whole, whole), weight.data.new_empty(tokens, weight.data.shape[-1])
    scales = codes.new_empty(triton.cdiv(weight.inputs, group), tokens, dtype=torch.float32)
    return QuantizedActivations(codes, scales.T if weight.group else scales.view(-1, 1), weight.code, group)


def rounding_arguments(rounded: QuantizedActivations | None) -> dict[str, Any]:
    """How a kernel is given what it passes on to `store_rounded`."""
    if rounded is None:
        return dict(codes=None, scales=None, room=0, GROUP=0, LARGEST=0, SM=0)
    codes, scales, code, group = rounded
    sizes = dict(room=len(codes), GROUP=group, LARGEST=_LARGEST[code], SM=device_info(codes.device).capability)
    return dict(codes=codes, scales=scales, **sizes)


@triton.jit
def in_groups(BLOCK: constexpr, GROUP: constexpr) -> tensor:
    """BLOCK columns, with a row for each group if there are any."""
    k = tl.arange(0, BLOCK)
    if GROUP > 0:
        k = tl.arange(0, BLOCK // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return k


@triton.jit
def round_rows(value: tensor, LARGEST: constexpr, SM: constexpr) -> tuple[tensor, tensor]:
    """The codes as int8, and a scale for each row."""
    scale = tl.maximum(tl.max(tl.abs(value), 1, keep_dims=True), 1e-20) / LARGEST
    value *= 1 / scale
    if LARGEST == 127:
        code = whole_bits(value).to(tl.int8)
    else:
        code = e4m3_codes(value, SM)
    return code, scale


def round_rows_torch(x: Tensor, code: str) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / _LARGEST[code]
    codes = (x / scales).round().to(torch.int8) if code == "int8" else (x / scales).to(torch.float8_e4m3fn)
    return codes.view(torch.int8), scales


@triton.jit
def store_rounded(
    value: tensor, token: tensor, first: tensor, codes: tensor, scales: tensor, room: tensor,
    K: constexpr, GROUP: constexpr, LARGEST: constexpr, SM: constexpr,
) -> None:  # fmt: skip
    """`value` is `in_groups` of one token from column `first`, with zeros past K."""
    groups = first // GROUP + tl.arange(0, value.shape[0])[:, None]
    k = groups * GROUP + tl.arange(0, GROUP)[None, :]
    code, scale = round_rows(value, LARGEST, SM)
    tl.store(codes + token * padded(K) + k, code, k < padded(K))
    tl.store(scales + groups * room + token, scale, groups * GROUP < K)


def store_rounded_torch(x: Tensor, out: QuantizedActivations) -> None:
    groups: Tensor = F.pad(x.float(), (0, -x.shape[1] % max(out.group, CHUNK))).unflatten(1, (-1, out.group))
    codes, scales = round_rows_torch(groups, out.code)
    out.codes[: len(x)] = codes.flatten(1)[:, : out.codes.shape[1]]
    out.scales[: len(x)] = scales[:, :, 0]


def rounded_values(rounded: QuantizedActivations, tokens: int, inputs: int) -> Tensor:
    """What the codes stand for, in float32."""
    codes = rounded.codes if rounded.code == "int8" else rounded.codes.view(torch.float8_e4m3fn)
    return codes[:tokens, :inputs].float() * rounded.scales[:tokens].repeat_interleave(rounded.group, 1)[:, :inputs]
