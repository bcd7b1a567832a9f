"""Activations in 8 bits, with a scale for each group of a token's columns. The kernel that makes them rounds them."""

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
    """The layout is the one that cuBLAS wants. Tokens are padded to a multiple of four, with undefined rows."""

    codes: Tensor  # [tokens, padded inputs] int8, or the bits of FP8
    scales: Tensor  # [tokens, groups] float32, in column-major order
    code: str  # "int8" or "fp8"
    group: int  # how many columns share a scale: a power of two


def room_to_round(num_tokens: int, weight: QuantizedMatrix) -> QuantizedActivations:
    """Allocates the quantized activations for a weight, with its 8-bit type and its groups."""
    whole_row = max(CHUNK, triton.next_power_of_2(weight.inputs))
    group = min(weight.group or whole_row, whole_row)
    padded_tokens = num_tokens + -num_tokens % 4
    codes = weight.data.new_empty(padded_tokens, weight.data.shape[-1])
    scales = codes.new_empty(triton.cdiv(weight.inputs, group), padded_tokens, dtype=torch.float32)
    scales = scales.T if weight.group else scales.view(-1, 1)
    return QuantizedActivations(codes=codes, scales=scales, code=weight.code, group=group)


def rounding_arguments(rounded: QuantizedActivations | None) -> dict[str, Any]:
    """Returns the arguments that a kernel passes on to `store_rounded`. `room` is the padded number of tokens."""
    if rounded is None:
        return dict(codes=None, scales=None, room=0, GROUP=0, LARGEST=0, SM=0)
    return dict(
        codes=rounded.codes,
        scales=rounded.scales,
        room=len(rounded.codes),
        GROUP=rounded.group,
        LARGEST=_LARGEST[rounded.code],
        SM=device_info(rounded.codes.device).capability,
    )


@triton.jit
def in_groups(BLOCK: constexpr, GROUP: constexpr) -> tensor:
    """Returns the indices of BLOCK columns as [groups, GROUP], or as [BLOCK] if GROUP is 0."""
    k = tl.arange(0, BLOCK)
    if GROUP > 0:
        k = tl.arange(0, BLOCK // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return k


@triton.jit
def round_rows(value: tensor, LARGEST: constexpr, SM: constexpr) -> tuple[tensor, tensor]:
    """Returns the codes as int8, and a scale for each row. LARGEST is 127 for int8, and 448 for FP8."""
    absmax = tl.max(tl.abs(value), 1, keep_dims=True)
    scale = tl.maximum(absmax, 1e-20) / LARGEST
    value *= 1 / scale
    if LARGEST == 127:
        code = whole_bits(value).to(tl.int8)
    else:
        code = e4m3_codes(value, SM)
    return code, scale


def round_rows_torch(x: Tensor, code: str) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / _LARGEST[code]
    scaled = x / scales
    codes = scaled.round().to(torch.int8) if code == "int8" else scaled.to(torch.float8_e4m3fn)
    return codes.view(torch.int8), scales


@triton.jit
def store_rounded(
    value: tensor,
    token: tensor,
    first_column: tensor,
    codes: tensor,
    scales: tensor,
    room: tensor,
    K: constexpr,
    GROUP: constexpr,
    LARGEST: constexpr,
    SM: constexpr,
) -> None:
    """Quantizes and stores `value` [groups, GROUP]: one token's columns from `first_column`, with zeros past K."""
    groups = first_column // GROUP + tl.arange(0, value.shape[0])[:, None]
    k = groups * GROUP + tl.arange(0, GROUP)[None, :]
    code, scale = round_rows(value, LARGEST, SM)
    tl.store(codes + token * padded(K) + k, code, k < padded(K))
    tl.store(scales + groups * room + token, scale, groups * GROUP < K)


def store_rounded_torch(x: Tensor, out: QuantizedActivations) -> None:
    padding = -x.shape[1] % max(out.group, CHUNK)
    groups: Tensor = F.pad(x.float(), (0, padding)).unflatten(1, (-1, out.group))
    codes, scales = round_rows_torch(groups, out.code)
    out.codes[: len(x)] = codes.flatten(1)[:, : out.codes.shape[1]]
    out.scales[: len(x)] = scales[:, :, 0]


def rounded_values(rounded: QuantizedActivations, num_tokens: int, inputs: int) -> Tensor:
    """Dequantizes the activations to [num_tokens, inputs] in float32."""
    codes = rounded.codes if rounded.code == "int8" else rounded.codes.view(torch.float8_e4m3fn)
    scales = rounded.scales[:num_tokens].repeat_interleave(rounded.group, 1)
    return codes[:num_tokens, :inputs].float() * scales[:, :inputs]
