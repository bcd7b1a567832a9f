"""Turns the codes of a quantized cache back into numbers, in registers.

A word of 16 bits holds two or four channels. Plane j is the tensor of channel j of every word, so a plane lies in the
registers as the words do. Codes become float16 even in a bfloat16 model, whose mantissa is too short for them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.kv_cache.layout import CODES
from hocket.kernels.quant.codes import e4m3_values


@triton.constexpr_function
def num_planes(code: str | None) -> int:
    """Returns how many channels one element of the cache holds, as the kernels address it."""
    if code is None:
        return 1
    return 4 if code == "int4" else 2


@triton.constexpr_function
def operand_type(code: str | None, dtype: tl.dtype) -> tl.dtype:
    """Returns the dtype in which a model of `dtype` multiplies with a cache of that format."""
    if code is None or dtype == tl.float32:
        return dtype
    return tl.float16


@triton.constexpr_function
def _integer_ptx(code: str) -> str:
    """Returns PTX that dequantizes two words with their scales, into one output for each plane.

    A code goes into the mantissa of a float16 base whose size makes the code's lowest bit count one. Subtracting the
    base then leaves the code as a number.
    """
    # For each code in a byte: its bits, and its base.
    codes_in_byte = [(0x000F, 0x6400), (0x00F0, 0x5400)] if code == "int4" else [(0x00FF, 0x6400)]
    num_outputs = 2 * len(codes_in_byte)
    words = f"${num_outputs}"
    pairs = f"${num_outputs + 1}, ${num_outputs + 2}"
    lines = [f"prmt.b32 scale, {pairs}, 0x5410; prmt.b32 low, {pairs}, 0x7632; shr.b32 up, {words}, 8;"]
    for plane in range(num_outputs):
        source = words if plane < len(codes_in_byte) else "up"
        bits, base = codes_in_byte[plane % len(codes_in_byte)]
        lines.append(
            f"mov.b32 base, {base * 0x10001}; lop3.b32 t, {source}, {bits * 0x10001}, base, 0xEA;"
            f" sub.f16x2 t, t, base; fma.rn.f16x2 ${plane}, t, scale, low;"
        )
    return "{ .reg .b32 scale, low, up, base, t; " + " ".join(lines) + " }"


# This PTX sorts the four bytes of two words into even and odd channels, and converts each pair to float16.
_FP8_PTX = constexpr(
    "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $2, $2, 0x3120; mov.b32 {even, odd}, t;"
    " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
)


@triton.jit
def _integer_plane(words: tensor, pairs: tensor, PLANE: constexpr, BITS: constexpr, DTYPE: constexpr) -> tensor:
    """Dequantizes one plane without PTX, for float32 and for the interpreter."""
    scale = pairs.to(tl.int16).to(tl.float16, bitcast=True)
    low = (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    codes = (words.to(tl.int32) >> (PLANE * BITS)) & (2**BITS - 1)
    return (codes * scale.to(tl.float32) + low.to(tl.float32)).to(DTYPE)


@triton.jit
def _arange_along(COUNT: constexpr, like: tensor, AXIS: constexpr) -> tensor:
    """Returns 0 to COUNT along AXIS, with as many axes as `like` has."""
    indices = tl.arange(0, COUNT)
    for axis in tl.static_range(len(like.shape)):
        if axis != AXIS:
            indices = tl.expand_dims(indices, axis)
    return indices


@triton.jit
def load_planes(
    data: tensor, scales: tensor, cache_slots: tensor, written: tensor, AXIS: constexpr,
    D: constexpr, CODE: constexpr, SPAN: constexpr, DTYPE: constexpr, SM: constexpr,
) -> tl.tuple:  # fmt: skip
    """Loads and dequantizes the heads in `cache_slots`, and returns their planes, with the words along AXIS.

    Slots that are not `written` give zeros. D is a power of two, and SPAN channels share a scale.
    """
    PLANES: constexpr = num_planes(CODE)
    WORDS: constexpr = D // PLANES
    GROUPS: constexpr = D // SPAN
    USE_PTX: constexpr = SM > 0 and DTYPE != tl.float32
    OTHER: constexpr = None if written is None else 0
    words = tl.load(data + cache_slots * WORDS + _arange_along(WORDS, cache_slots, AXIS), written, OTHER)
    if CODE is None:
        planes: tl.tuple = (words,)
    elif CODE == "fp8" and USE_PTX and SM >= 89:
        planes = tl.inline_asm_elementwise(_FP8_PTX, "=r,=r,r", [words], (tl.float16, tl.float16), is_pure=True, pack=2)
    elif CODE == "fp8":
        even = e4m3_values(words.to(tl.int8), None, SM)
        odd = e4m3_values((words >> 8).to(tl.int8), None, SM)
        planes = (even.to(operand_type(CODE, DTYPE)), odd.to(operand_type(CODE, DTYPE)))
    else:
        pairs = tl.load(scales + cache_slots * GROUPS + _arange_along(GROUPS, cache_slots, AXIS), written, OTHER)
        if SPAN < D:  # Repeat each group's scale and low for all its words.
            pairs = tl.expand_dims(pairs, AXIS + 1)
            pairs = tl.broadcast(pairs, _arange_along(SPAN // PLANES, pairs, AXIS + 1))[0]
            pairs = tl.reshape(pairs, words.shape)
        if USE_PTX:
            CONSTRAINTS: constexpr = "=&r,=&r,=&r,=&r,r,r,r" if PLANES == 4 else "=&r,=&r,r,r,r"
            planes = tl.inline_asm_elementwise(
                _integer_ptx(CODE), CONSTRAINTS, [words, pairs], (tl.float16,) * PLANES, is_pure=True, pack=2
            )
        else:
            planes = ()
            for plane in tl.static_range(PLANES):
                numbers = _integer_plane(words, pairs, plane, 16 // PLANES, operand_type(CODE, DTYPE))
                planes = planes + (numbers,)  # noqa: RUF005 (Triton cannot unpack)
    return planes


@triton.jit
def join_planes(planes: tl.tuple) -> tensor:
    """Interleaves planes along their last axis, which puts the channels in their order."""
    if len(planes) == 4:
        even = tl.interleave(planes[0], planes[2])
        odd = tl.interleave(planes[1], planes[3])
        x = tl.interleave(even, odd)
    elif len(planes) == 2:
        x = tl.interleave(planes[0], planes[1])
    else:
        x = planes[0]
    return x


@triton.jit
def split_planes(x: tensor, PLANES: constexpr) -> tl.tuple:
    """Splits the last of three axes into planes. It is the inverse of `join_planes`."""
    planes: tl.tuple = (x,)
    if PLANES > 1:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
        even_planes = split_planes(even, PLANES // 2)
        odd_planes = split_planes(odd, PLANES // 2)
        if PLANES == 2:
            planes = (even_planes[0], odd_planes[0])
        else:
            planes = (even_planes[0], odd_planes[0], even_planes[1], odd_planes[1])
    return planes


def load_heads_torch(data: Tensor, scales: Tensor | None, pages: Tensor, offsets: Tensor) -> Tensor:
    """Returns [tokens, kv heads, head_dim] from the tokens' `offsets` in their `pages`, in float32 if quantized."""
    code = CODES.get(data.dtype)
    if code is None:
        return data[pages, :, offsets]
    codes = data.view(torch.uint8)[pages, :, offsets]
    if scales is None:  # fp8
        return codes.view(data.dtype).float()
    if code == "int4":
        codes = torch.stack([codes & 15, codes >> 4], 3).flatten(2)
    pairs = scales[pages, :, offsets].float().unflatten(2, (-1, 2))
    scale, low = pairs.split(1, 3)
    num_groups = scale.shape[2]
    values: Tensor = codes.unflatten(2, (num_groups, -1)) * scale + low
    return values.flatten(2)
