"""Turns cached codes back into numbers, in registers.

A word of 16 bits holds P channels. Plane j has channel j of every word, so it lies in the registers as the words do.
Codes become float16 even in a bfloat16 model, whose mantissa is too short for them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.kv_cache.layout import CODES
from hocket.kernels.quant.codes import e4m3_values


@triton.constexpr_function
def planes_of(code: str | None) -> int:
    return {None: 1, "int4": 4}.get(code, 2)


@triton.constexpr_function
def operand_type(code: str | None, dtype: tl.dtype) -> tl.dtype:
    return dtype if code is None or dtype == tl.float32 else tl.float16


@triton.constexpr_function
def _integer_program(code: str) -> str:
    """For two words and their scales. A code goes into the mantissa of a number where its lowest bit counts one."""
    places = [(0x000F, 0x6400), (0x00F0, 0x5400)] if code == "int4" else [(0x00FF, 0x6400)]
    word, one, other = (f"${2 * len(places) + i}" for i in range(3))
    lines = [f"prmt.b32 scale, {one}, {other}, 0x5410; prmt.b32 low, {one}, {other}, 0x7632; shr.b32 up, {word}, 8;"]
    for j in range(2 * len(places)):
        source, mask, base = word if j < len(places) else "up", *places[j % len(places)]
        lines.append(
            f"mov.b32 base, {base * 0x10001}; lop3.b32 t, {source}, {mask * 0x10001}, base, 0xEA;"
            f" sub.f16x2 t, t, base; fma.rn.f16x2 ${j}, t, scale, low;"
        )
    return "{ .reg .b32 scale, low, up, base, t; " + " ".join(lines) + " }"


_FP8_PROGRAM = constexpr(
    "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $2, $2, 0x3120; mov.b32 {even, odd}, t;"
    " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
)


@triton.jit
def _integer_plane(words: tensor, pairs: tensor, J: constexpr, BITS: constexpr, DTYPE: constexpr) -> tensor:
    scale = pairs.to(tl.int16).to(tl.float16, bitcast=True)
    low = (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return ((words.to(tl.int32) >> J * BITS & 2**BITS - 1) * scale.to(tl.float32) + low.to(tl.float32)).to(DTYPE)


@triton.jit
def _along(COUNT: constexpr, like: tensor, AXIS: constexpr) -> tensor:
    indices = tl.arange(0, COUNT)
    for axis in tl.static_range(len(like.shape)):
        if axis != AXIS:
            indices = tl.expand_dims(indices, axis)
    return indices


@triton.jit
def load_planes(
    data: tensor, scales: tensor, slots: tensor, written: tensor, AXIS: constexpr,
    D: constexpr, CODE: constexpr, SPAN: constexpr, DTYPE: constexpr, SM: constexpr,
) -> tl.tuple:  # fmt: skip
    """With their words along AXIS of `slots`, and zeros for slots that are not `written`. D is a power of two."""
    P: constexpr = planes_of(CODE)
    FAST: constexpr = SM > 0 and DTYPE != tl.float32
    OTHER: constexpr = None if written is None else 0
    words = tl.load(data + slots * (D // P) + _along(D // P, slots, AXIS), written, OTHER)
    if CODE is None:
        planes: tl.tuple = (words,)
    elif CODE == "fp8" and FAST and SM >= 89:
        planes = tl.inline_asm_elementwise(_FP8_PROGRAM, "=r,=r,r", [words], (tl.float16, tl.float16), True, 2)
    elif CODE == "fp8":
        even, odd = e4m3_values(words.to(tl.int8), None, SM), e4m3_values((words >> 8).to(tl.int8), None, SM)
        planes = even.to(operand_type(CODE, DTYPE)), odd.to(operand_type(CODE, DTYPE))
    else:
        pairs = tl.load(scales + slots * (D // SPAN) + _along(D // SPAN, slots, AXIS), written, OTHER)
        if SPAN < D:
            pairs = tl.expand_dims(pairs, AXIS + 1)
            pairs = tl.reshape(tl.broadcast(pairs, _along(SPAN // P, pairs, AXIS + 1))[0], words.shape)
        if FAST:
            KINDS: constexpr = "=&r,=&r,=&r,=&r,r,r,r" if P == 4 else "=&r,=&r,r,r,r"
            planes = tl.inline_asm_elementwise(
                _integer_program(CODE), KINDS, [words, pairs], (tl.float16,) * P, True, 2
            )
        else:
            planes = ()
            for j in tl.static_range(P):
                planes = planes + (_integer_plane(words, pairs, j, 16 // P, operand_type(CODE, DTYPE)),)  # noqa: RUF005
    return planes


@triton.jit
def interleaved(planes: tl.tuple) -> tensor:
    """With the channels in their order, along the last axis."""
    if len(planes) == 4:
        x = tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
    elif len(planes) == 2:
        x = tl.interleave(planes[0], planes[1])
    else:
        x = planes[0]
    return x


@triton.jit
def in_planes(x: tensor, P: constexpr) -> tl.tuple:
    """The reverse, for three axes."""
    planes: tl.tuple = (x,)
    if P > 1:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
        even, odd = in_planes(even, P // 2), in_planes(odd, P // 2)
        planes = (even[0], odd[0]) if P == 2 else (even[0], odd[0], even[1], odd[1])
    return planes


def load_heads_torch(data: Tensor, scales: Tensor | None, pages: Tensor, places: Tensor) -> Tensor:
    """[tokens, kv heads, size], in float32 if they are quantized."""
    code = CODES.get(data.dtype)
    if code is None:
        return data[pages, :, places]
    codes = data.view(torch.uint8)[pages, :, places]
    if scales is None:
        return codes.view(data.dtype).float()
    if code == "int4":
        codes = torch.stack([codes & 15, codes >> 4], 3).flatten(2)
    scale, low = scales[pages, :, places].float().unflatten(2, (-1, 2)).split(1, 3)
    values: Tensor = codes.unflatten(2, (scale.shape[2], -1)) * scale + low
    return values.flatten(2)
