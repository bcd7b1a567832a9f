"""Rotates and quantizes heads on their way into the cache. In a kernel, a head comes as its two halves, `a` and `b`.

Each torch reference does the same operations in the same order, so from the same numbers it stores the same bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.kv_cache.layout import CODES
from hocket.kernels.quant.codes import e4m3_codes, whole_bits

MAX_VALUE = constexpr(60000.0)  # Inputs are clamped, so that what a code stands for fits in float16.
MIN_SCALE = constexpr(2.0**-24)  # the least positive float16
FP8_MAX = constexpr(448)


@triton.jit
def _hadamard(x: tensor, STRIDE: constexpr) -> tensor:
    """Applies the butterflies of a fast Hadamard transform to each row, from channels STRIDE apart to neighbours."""
    if STRIDE > 0:
        pairs = tl.reshape(x, (x.shape[0], x.shape[1] // STRIDE // 2, 2, STRIDE))
        is_first = tl.arange(0, 2)[None, None, :, None] == 0
        sums = tl.sum(pairs, 2, keep_dims=True)
        differences = tl.sum(tl.where(is_first, pairs, -pairs), 2, keep_dims=True)
        x = tl.reshape(tl.where(is_first, sums, differences), x.shape)
        x = _hadamard(x, STRIDE // 2)
    return x


@triton.jit
def rotate(a: tensor, b: tensor, normal_a: tensor, normal_b: tensor) -> tuple[tensor, tensor]:
    """Applies a Householder reflection and then a Hadamard transform, which spreads an outlier over all channels.

    Both keep dot products, so the scores stay the same if queries and keys are rotated alike.
    """
    HALF: constexpr = a.shape[1]
    NORMALIZER: constexpr = (2 * HALF) ** -0.5
    # In float64, the order of the sum is lost when it is rounded.
    terms = (a * normal_a + b * normal_b).to(tl.float64)
    twice_projection = 2 * tl.sum(terms, 1, keep_dims=True).to(tl.float32)
    a = a - twice_projection * normal_a
    b = b - twice_projection * normal_b
    rotated_a = _hadamard(a + b, HALF // 2) * NORMALIZER
    rotated_b = _hadamard(a - b, HALF // 2) * NORMALIZER
    return rotated_a, rotated_b


def rotate_torch(x: Tensor, normal: Tensor) -> Tensor:
    head_dim = x.shape[-1]
    terms_a, terms_b = (x * normal).chunk(2, -1)
    projection = (terms_a + terms_b).double().sum(-1, keepdim=True).float()
    x = x - 2 * projection * normal
    for level in range(1, head_dim.bit_length()):
        a, b = x.unflatten(-1, (-1, 2, head_dim >> level)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x.mul(head_dim**-0.5)


@triton.jit
def _store_words(codes: tensor, words: tensor, mask: tensor, PER_WORD: constexpr) -> None:
    """Packs `codes` [heads, channels] into words of 16 bits, lowest first, and stores them from `words` on."""
    WORDS: constexpr = codes.shape[1] // PER_WORD
    grouped = tl.reshape(codes, (codes.shape[0], WORDS, PER_WORD))
    shifts = tl.arange(0, PER_WORD)[None, None, :] * (16 // PER_WORD)
    shifted = grouped << shifts
    tl.store(words + tl.arange(0, WORDS)[None, :], tl.sum(shifted, 2).to(tl.int16), mask)


@triton.jit
def _store_codes(
    x: tensor, low: tensor, high: tensor, words: tensor, mask: tensor, MAX_CODE: constexpr
) -> tuple[tensor, tensor]:
    """Quantizes and stores `x` [heads, groups, channels], whose groups lie between `low` and `high`.

    Returns each group's scale, and its sum of rounding errors in 256ths of a step. Those are whole numbers, which give
    the same sum in any order.
    """
    PER_WORD: constexpr = 4 if MAX_CODE == 15 else 2
    scale = tl.maximum((high - low) * (1 / MAX_CODE), MIN_SCALE).to(tl.float16)
    above_low = x - low[:, :, None]
    inv_scale = tl.div_rn(1.0, scale.to(tl.float32))
    steps = tl.minimum(above_low * inv_scale[:, :, None], MAX_CODE)
    codes = whole_bits(steps) & MAX_CODE
    _store_words(tl.reshape(codes, (x.shape[0], x.shape[1] * x.shape[2])), words, mask, PER_WORD)
    errors = (whole_bits(steps * 256) & 0xFFFF) - codes * 256
    return scale, tl.sum(errors, 2)


@triton.jit
def _store_scales(scale: tensor, low: tensor, error: tensor, scales: tensor, mask: tensor, SPAN: constexpr) -> None:
    """Stores each group's scale and low as one int32. The low is first moved so that the group's errors sum to zero."""
    mean_error = error.to(tl.float32) * (1 / 256 / SPAN)
    low = (low + mean_error * scale.to(tl.float32)).to(tl.float16)
    scale_bits = scale.to(tl.uint16, bitcast=True).to(tl.int32)
    low_bits = low.to(tl.uint16, bitcast=True).to(tl.int32)
    pair = scale_bits | (low_bits << 16)
    tl.store(scales + tl.arange(0, scale.shape[1])[None, :], pair, mask)


@triton.jit
def _fp8_bytes(x: tensor, SM: constexpr) -> tensor:
    return e4m3_codes(tl.clamp(x, -FP8_MAX, FP8_MAX), SM).to(tl.int32) & 255


@triton.jit
def store_heads(
    a: tensor, b: tensor, data: tensor, scales: tensor, cache_slots: tensor, mask: tensor,
    D: constexpr, CODE: constexpr, SPAN: constexpr, SM: constexpr,
) -> None:  # fmt: skip
    """Writes heads into the cache in the format CODE. `cache_slots` and `mask` are [heads, 1].

    SPAN channels share a scale.
    """
    HALF: constexpr = D // 2
    if CODE is None:
        dims = tl.arange(0, a.shape[1])[None, :]
        tl.store(data + cache_slots * D + dims, a, mask & (dims < HALF))
        tl.store(data + cache_slots * D + HALF + dims, b, mask & (dims < HALF))
    elif CODE == "fp8":
        _store_words(_fp8_bytes(a, SM), data + cache_slots * HALF, mask, PER_WORD=2)
        _store_words(_fp8_bytes(b, SM), data + cache_slots * HALF + D // 4, mask, PER_WORD=2)
    else:
        MAX_CODE: constexpr = 15 if CODE == "int4" else 255
        HALF_WORDS: constexpr = HALF // (4 if CODE == "int4" else 2)
        GROUP_SIZE: constexpr = min(SPAN, HALF)
        a = tl.reshape(tl.clamp(a, -MAX_VALUE, MAX_VALUE), (a.shape[0], HALF // GROUP_SIZE, GROUP_SIZE))
        b = tl.reshape(tl.clamp(b, -MAX_VALUE, MAX_VALUE), a.shape)
        words = data + cache_slots * (2 * HALF_WORDS)
        scales = scales + cache_slots * (D // SPAN)
        if SPAN == D:  # Both halves share one scale.
            low = tl.min(tl.minimum(a, b), 2)
            high = tl.max(tl.maximum(a, b), 2)
            scale, error_a = _store_codes(a, low, high, words, mask, MAX_CODE)
            _, error_b = _store_codes(b, low, high, words + HALF_WORDS, mask, MAX_CODE)
            _store_scales(scale, low, error_a + error_b, scales, mask, SPAN)
        else:
            for half in tl.static_range(2):
                x = b if half else a
                scale, error = _store_codes(x, tl.min(x, 2), tl.max(x, 2), words + half * HALF_WORDS, mask, MAX_CODE)
                _store_scales(scale, tl.min(x, 2), error, scales + half * (HALF // SPAN), mask, SPAN)


def store_heads_torch(x: Tensor, data: Tensor, scales: Tensor | None, pages: Tensor, offsets: Tensor) -> None:
    """Writes `x` [tokens, kv heads, head_dim] float32 at the tokens' `offsets` in their `pages`."""
    code = CODES.get(data.dtype)
    if code == "fp8":
        x = x.clamp(-FP8_MAX.value, FP8_MAX.value).to(data.dtype).view(torch.uint8)
        data = data.view(torch.uint8)
    elif scales is not None:
        max_code = 15 if code == "int4" else 255
        num_groups = scales.shape[3] // 2
        groups = x.clamp(-MAX_VALUE.value, MAX_VALUE.value).unflatten(2, (num_groups, -1))
        low, high = groups.aminmax(dim=3, keepdim=True)
        scale = ((high - low) * (1 / max_code)).clamp(min=MIN_SCALE.value).half().float()
        steps = ((groups - low) * scale.reciprocal()).clamp(max=max_code)
        errors = (steps * 256).round() - steps.round() * 256
        mean_error = errors.mean(3, keepdim=True) / 256
        scales[pages, :, offsets] = torch.cat([scale, low + mean_error * scale], 3).flatten(2).half()
        x = steps.round().flatten(2).to(torch.uint8)
        if code == "int4":
            x = (x[:, :, 0::2] | (x[:, :, 1::2] << 4)).view(torch.int16)
    data[pages, :, offsets] = x.to(data.dtype)
