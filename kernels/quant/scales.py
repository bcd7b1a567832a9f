"""Loads and decodes the scales and zeros of packed weights, inside a kernel."""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import load_within
from hocket.kernels.quant.codes import e4m3_values, fields


@triton.constexpr_function
def _common(group: int, depth: int) -> int:
    return math.gcd(group, depth)


@triton.jit
def _block_of(rows: tensor, SPAN: constexpr) -> tensor:
    return rows if SPAN == 1 else rows.to(tl.int32) // SPAN


@triton.jit
def _scale_index(rows: tensor, k: tensor, K: constexpr, GROUP: constexpr, SPAN: constexpr) -> tensor:
    GROUPS: constexpr = (K + GROUP - 1) // GROUP
    return _block_of(rows, SPAN) * GROUPS + tl.minimum(k // GROUP, GROUPS - 1)


@triton.jit
def load_scales(
    scales: tensor, zeros: tensor, rows: tensor, k: tensor, K: constexpr, GROUP: constexpr, SPAN: constexpr
) -> tuple[tensor, tensor]:
    """As stored, for the weights at `rows` and columns `k`. A plain number stands for what a format lacks."""
    scale, zero = tl.cast(1, tl.float32), tl.cast(0, tl.float32)
    if scales is not None:
        scale = tl.load(scales + _scale_index(rows, k, K, GROUP, SPAN))
    if zeros is not None:
        zero = tl.load(zeros + _scale_index(rows, k, K, GROUP, SPAN))
    return scale, zero


@triton.constexpr_function
def _runs_in_a_word(depth: int, tile: int, group: int, per_word: int) -> int:
    run = math.gcd(group, tile)
    return math.gcd(-(-depth // group), per_word, tile // run) if run == group else 1


@triton.jit
def tile_scales(
    table: tensor, rows: tensor, start: tensor, K: constexpr, BK: constexpr, GROUP: constexpr, SPAN: constexpr
) -> tensor:
    """Stored scales or zeros, for each run of columns that shares them among BK from `start`.

    They come in as few 32-bit words as hold them: Triton pipelines no smaller load, and each row's costs a request.
    """
    KIND: constexpr = table.dtype.element_ty
    BITS: constexpr = KIND.primitive_bitwidth
    PER_WORD: constexpr = 32 // BITS
    GROUPS: constexpr = (K + GROUP - 1) // GROUP
    RUN: constexpr = _common(GROUP, BK)
    SHARE: constexpr = _runs_in_a_word(K, BK, GROUP, PER_WORD)
    WORDS: constexpr = BK // RUN // SHARE
    table, word = table.to(tl.pointer_type(tl.int32)), tl.arange(0, WORDS)[None, :]
    if RUN == GROUP and SHARE == PER_WORD:
        ROW: constexpr = GROUPS // PER_WORD
        word += start // BK * WORDS
        words = load_within(table + _block_of(rows, SPAN) * ROW + word, word, ROW, WORDS)
    else:
        at = _scale_index(rows, start + word * (RUN * SHARE), K, GROUP, SPAN)
        words = tl.load(table + at // PER_WORD) >> (at.to(tl.int32) & PER_WORD - 1) * BITS
    if BK == RUN:  # With a single column, the compiler would pass the whole tile through shared memory.
        words = tl.interleave(words, words)
    WHOLE: constexpr = tl.int8 if BITS == 8 else tl.int16 if BITS == 16 else tl.int32
    return fields(words, SHARE, BITS).to(WHOLE).to(KIND, bitcast=True)


@triton.jit
def decode_scales(scale: tensor, stored: tensor, CODE: constexpr, SM: constexpr) -> tuple[tensor, tensor, tensor]:
    """From a stored scale and zero to the terms of `scale * (value - zero) + bias`."""
    LOWEST: constexpr = -128.0 if CODE == "i8" else 0.0
    zero, bias = 8.0 if CODE == "int4" else 0.0, 0.0
    if scale.dtype == tl.int8:
        scale = e4m3_values(scale, None, SM)
    elif scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if stored.dtype == tl.uint8:
        zero = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 - LOWEST)
    elif len(stored.shape) > 0:
        zero, bias = LOWEST, stored.to(tl.float32)
    return scale.to(tl.float32), zero, bias
