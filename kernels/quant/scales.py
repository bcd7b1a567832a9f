"""Loads and decodes the scales and zeros of quantized weights, inside a kernel."""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import load_within
from hocket.kernels.quant.codes import e4m3_values, fields


@triton.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.jit
def _scale_rows(rows: tensor, SPAN: constexpr) -> tensor:
    """Returns the row of the table of scales for each row of the weight."""
    return rows if SPAN == 1 else rows.to(tl.int32) // SPAN


@triton.jit
def _scale_index(rows: tensor, k: tensor, K: constexpr, GROUP: constexpr, SPAN: constexpr) -> tensor:
    GROUPS: constexpr = (K + GROUP - 1) // GROUP
    return _scale_rows(rows, SPAN) * GROUPS + tl.minimum(k // GROUP, GROUPS - 1)


@triton.jit
def load_scales(
    scales: tensor, zeros: tensor, rows: tensor, k: tensor, K: constexpr, GROUP: constexpr, SPAN: constexpr
) -> tuple[tensor, tensor]:
    """Loads the stored scales and zeros at `rows` and columns `k`. A scalar stands in for a missing one."""
    scale = tl.cast(1, tl.float32)
    zero = tl.cast(0, tl.float32)
    if scales is not None:
        scale = tl.load(scales + _scale_index(rows, k, K, GROUP, SPAN))
    if zeros is not None:
        zero = tl.load(zeros + _scale_index(rows, k, K, GROUP, SPAN))
    return scale, zero


@triton.constexpr_function
def _runs_per_word(depth: int, block_k: int, group: int, per_word: int) -> int:
    """How many of a tile's consecutive scales are sure to lie in the same 32-bit word."""
    if block_k % group:
        return 1
    groups_per_row = -(-depth // group)
    return math.gcd(groups_per_row, per_word, block_k // group)


@triton.jit
def tile_scales(
    table: tensor, rows: tensor, k_start: tensor, K: constexpr, BK: constexpr, GROUP: constexpr, SPAN: constexpr
) -> tensor:
    """Loads stored scales or zeros [rows, runs], for each run of columns that shares one among BK from `k_start`.

    They come in as few 32-bit words as hold them: Triton pipelines no smaller load, and each row's costs a request.
    """
    DTYPE: constexpr = table.dtype.element_ty
    BITS: constexpr = DTYPE.primitive_bitwidth
    PER_WORD: constexpr = 32 // BITS
    GROUPS: constexpr = (K + GROUP - 1) // GROUP
    RUN: constexpr = _gcd(GROUP, BK)
    RUNS_PER_WORD: constexpr = _runs_per_word(K, BK, GROUP, PER_WORD)
    WORDS: constexpr = BK // RUN // RUNS_PER_WORD
    word_table = table.to(tl.pointer_type(tl.int32))
    word_index = tl.arange(0, WORDS)[None, :]
    if RUN == GROUP and RUNS_PER_WORD == PER_WORD:  # The tile uses its words in full.
        ROW_WORDS: constexpr = GROUPS // PER_WORD
        word_index += k_start // BK * WORDS
        words = load_within(word_table + _scale_rows(rows, SPAN) * ROW_WORDS + word_index, word_index, ROW_WORDS, WORDS)
    else:
        index = _scale_index(rows, k_start + word_index * (RUN * RUNS_PER_WORD), K, GROUP, SPAN)
        words = tl.load(word_table + index // PER_WORD)
        shift = (index.to(tl.int32) & (PER_WORD - 1)) * BITS
        words = words >> shift
    if BK == RUN:  # With a single column, the compiler would pass the whole tile through shared memory.
        words = tl.interleave(words, words)
    words = fields(words, RUNS_PER_WORD, BITS)
    if BITS == 8:
        words = words.to(tl.int8)
    elif BITS == 16:
        words = words.to(tl.int16)
    return words.to(DTYPE, bitcast=True)


@triton.jit
def decode_scales(scale: tensor, stored_zero: tensor, CODE: constexpr, SM: constexpr) -> tuple[tensor, tensor, tensor]:
    """Turns a stored scale and zero into the scale, zero and bias of `scale * (value - zero) + bias`."""
    LOWEST_CODE: constexpr = -128.0 if CODE == "i8" else 0.0
    zero = 8.0 if CODE == "int4" else 0.0
    bias = 0.0
    if scale.dtype == tl.int8:
        scale = e4m3_values(scale, None, SM)
    elif scale.dtype == tl.uint8:  # An e8m0 is the exponent of a float32.
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if stored_zero.dtype == tl.uint8:
        # The byte goes into the mantissa of 2 ** 23, because a conversion is slower.
        bits = stored_zero.to(tl.int32) | 0x4B000000
        zero = bits.to(tl.float32, bitcast=True) - (2.0**23 - LOWEST_CODE)
    elif len(stored_zero.shape) > 0:  # These are float zeros, and not the scalar that stands in for none.
        zero = LOWEST_CODE
        bias = stored_zero.to(tl.float32)
    return scale.to(tl.float32), zero, bias
