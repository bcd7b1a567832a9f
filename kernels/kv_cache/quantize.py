"""Rotates and quantizes heads on their way into the cache. A head comes as its two halves, `a` and `b`.

Each twin does the same operations in the same order, so from the same numbers it stores the same bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.kv_cache.layout import CODES
from hocket.kernels.quant.codes import e4m3_codes, whole_bits

LARGEST = constexpr(60000.0)  # so that what a code stands for fits in float16
FINEST = constexpr(2.0**-24)  # float16's least


@triton.jit
def _butterflies(x: tensor, APART: constexpr) -> tensor:
    if APART > 0:
        pairs = tl.reshape(x, (x.shape[0], x.shape[1] // APART // 2, 2, APART))
        first = tl.arange(0, 2)[None, None, :, None] == 0
        sums, differences = tl.sum(pairs, 2, keep_dims=True), tl.sum(tl.where(first, pairs, -pairs), 2, keep_dims=True)
        x = _butterflies(tl.reshape(tl.where(first, sums, differences), x.shape), APART // 2)
    return x


@triton.jit
def rotate(a: tensor, b: tensor, mirror_a: tensor, mirror_b: tensor) -> tuple[tensor, tensor]:
    """In a mirror, and then by Hadamard's matrix, which spreads a large channel over all. Both keep products."""
    HALF: constexpr = a.shape[1]
    GAIN: constexpr = (2 * HALF) ** -0.5
    terms = (a * mirror_a + b * mirror_b).to(tl.float64)  # so that the order of their sum is lost in its rounding
    along = 2 * tl.sum(terms, 1, keep_dims=True).to(tl.float32)
    a, b = a - along * mirror_a, b - along * mirror_b
    return _butterflies(a + b, HALF // 2) * GAIN, _butterflies(a - b, HALF // 2) * GAIN


def rotate_torch(x: Tensor, mirror: Tensor) -> Tensor:
    size, along = x.shape[-1], torch.add(*(x * mirror).chunk(2, -1)).double().sum(-1, keepdim=True).float()
    x = x - 2 * along * mirror
    for stage in range(1, size.bit_length()):
        a, b = x.unflatten(-1, (-1, 2, size >> stage)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x.mul(size**-0.5)


@triton.jit
def _store_words(codes: tensor, words: tensor, live: tensor, COUNT: constexpr) -> None:
    """COUNT codes to a word."""
    WORDS: constexpr = codes.shape[1] // COUNT
    shifted = tl.reshape(codes, (codes.shape[0], WORDS, COUNT)) << tl.arange(0, COUNT)[None, None, :] * (16 // COUNT)
    tl.store(words + tl.arange(0, WORDS)[None, :], tl.sum(shifted, 2).to(tl.int16), live)


@triton.jit
def _store_codes(
    x: tensor, low: tensor, high: tensor, words: tensor, live: tensor, MOST: constexpr
) -> tuple[tensor, tensor]:
    """`x` is [heads, groups, channels], within those bounds. Returns the scales, and each group's sum of what rounding
    left over, in 256ths of a step: whole numbers, which sum alike in any order."""
    scale = tl.maximum((high - low) * (1 / MOST), FINEST).to(tl.float16)
    steps = tl.minimum((x - low[:, :, None]) * tl.div_rn(1.0, scale.to(tl.float32))[:, :, None], MOST)
    codes = whole_bits(steps) & MOST
    _store_words(tl.reshape(codes, (x.shape[0], x.shape[1] * x.shape[2])), words, live, 4 if MOST == 15 else 2)
    return scale, tl.sum((whole_bits(steps * 256) & 0xFFFF) - codes * 256, 2)


@triton.jit
def _store_scales(scale: tensor, low: tensor, left: tensor, scales: tensor, live: tensor, SPAN: constexpr) -> None:
    """`low` moves so that a group's errors sum to zero."""
    low = (low + left.to(tl.float32) * (1 / 256 / SPAN) * scale.to(tl.float32)).to(tl.float16)
    pair = scale.to(tl.uint16, bitcast=True).to(tl.int32) | low.to(tl.uint16, bitcast=True).to(tl.int32) << 16
    tl.store(scales + tl.arange(0, scale.shape[1])[None, :], pair, live)


@triton.jit
def store_heads(
    a: tensor, b: tensor, data: tensor, scales: tensor, slots: tensor, live: tensor,
    D: constexpr, CODE: constexpr, SPAN: constexpr, SM: constexpr,
) -> None:  # fmt: skip
    """`slots` and `live` are [heads, 1]. SPAN channels share a scale."""
    HALF: constexpr = D // 2
    if CODE is None:
        d = tl.arange(0, a.shape[1])[None, :]
        tl.store(data + slots * D + d, a, live & (d < HALF))
        tl.store(data + slots * D + HALF + d, b, live & (d < HALF))
    elif CODE == "fp8":
        _store_words(e4m3_codes(tl.clamp(a, -448, 448), SM).to(tl.int32) & 255, data + slots * HALF, live, 2)
        _store_words(e4m3_codes(tl.clamp(b, -448, 448), SM).to(tl.int32) & 255, data + slots * HALF + D // 4, live, 2)
    else:
        MOST: constexpr = 15 if CODE == "int4" else 255
        WORDS: constexpr = HALF // (4 if CODE == "int4" else 2)
        RUN: constexpr = min(SPAN, HALF)
        a = tl.reshape(tl.clamp(a, -LARGEST, LARGEST), (a.shape[0], HALF // RUN, RUN))
        b = tl.reshape(tl.clamp(b, -LARGEST, LARGEST), a.shape)
        words, scales = data + slots * (2 * WORDS), scales + slots * (D // SPAN)
        if SPAN == D:
            low, high = tl.min(tl.minimum(a, b), 2), tl.max(tl.maximum(a, b), 2)
            scale, left = _store_codes(a, low, high, words, live, MOST)
            left += _store_codes(b, low, high, words + WORDS, live, MOST)[1]
            _store_scales(scale, low, left, scales, live, SPAN)
        else:
            for half in tl.static_range(2):
                x = b if half else a
                scale, left = _store_codes(x, tl.min(x, 2), tl.max(x, 2), words + half * WORDS, live, MOST)
                _store_scales(scale, tl.min(x, 2), left, scales + half * (HALF // SPAN), live, SPAN)


def store_heads_torch(x: Tensor, data: Tensor, scales: Tensor | None, pages: Tensor, places: Tensor) -> None:
    """`x` is [tokens, kv heads, size] in float32."""
    code = CODES.get(data.dtype)
    if code == "fp8":
        x, data = x.clamp(-448, 448).to(data.dtype).view(torch.uint8), data.view(torch.uint8)
    elif scales is not None:
        most = 15 if code == "int4" else 255
        groups = x.clamp(-LARGEST.value, LARGEST.value).unflatten(2, (scales.shape[3] // 2, -1))
        low, high = groups.aminmax(dim=3, keepdim=True)
        scale = ((high - low) * (1 / most)).clamp(min=FINEST.value).half().float()
        steps = ((groups - low) * scale.reciprocal()).clamp(max=most)
        left = ((steps * 256).round() - steps.round() * 256).mean(3, keepdim=True) / 256
        scales[pages, :, places] = torch.cat([scale, low + left * scale], 3).flatten(2).half()
        x = steps.round().flatten(2).to(torch.uint8)
        if code == "int4":
            x = (x[:, :, 0::2] | x[:, :, 1::2] << 4).view(torch.int16)
    data[pages, :, places] = x.to(data.dtype)
