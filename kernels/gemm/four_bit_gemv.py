"""A vector times 4-bit codes, in integers, because converting each code to a float would take longer than reading it.

Each chunk of the vector is scaled to a length of 32,000 and rounded to int16, which leaves about 14 bits. Codes become
bytes four at a time, and one `dp2a` instruction multiplies two inputs by two of those bytes.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.quant.codes import whole_bits
from hocket.kernels.quant.matrix import TABLES

# Each factor makes a code's values whole numbers. For bitsandbytes' tables, that is exact for FP4 and within 0.00007
# for NF4.
_FACTORS = {"int4": 1, "e2m1": 2, "fp4": 8064, "nf4": 8064}


@triton.constexpr_function
def _factor(code: str) -> int:
    return _FACTORS[code]


@triton.constexpr_function
def _lift(code: str) -> int:
    """What is added to a code's whole values so that none is negative."""
    return round(-min(TABLES[code]) * _FACTORS[code]) if code in TABLES else 0


@triton.constexpr_function
def _four_entries(code: str, first: int, digit: int) -> int:
    """Packs four lifted entries of a table into a word. Each byte holds one 7-bit digit of an entry."""
    table = TABLES[code]
    lifted = [round((value - min(table)) * _FACTORS[code]) for value in table[first : first + 4]]
    digits = bytes((value >> (7 * digit)) & 127 for value in lifted)
    return int.from_bytes(digits, "little")


@triton.jit
def _pick_bytes(low: tensor, high: tensor, selectors: tensor, SM: constexpr) -> tensor:
    """PTX's `prmt`: each of four nibbles of `selectors` picks one of the eight bytes of `low` and `high`.

    A nibble of 8 or more gives zero, provided that the bytes are under 128.
    """
    low = tl.cast(low, tl.int32)
    high = tl.cast(high, tl.int32)
    selectors = tl.cast(selectors, tl.int32)
    if SM > 0:
        out = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, is_pure=True, pack=1
        )
    else:
        out = 0
        for byte in tl.static_range(4):
            selector = (selectors >> (4 * byte)) & 15
            word = tl.where(selector < 4, low, high)
            picked = (word >> (selector % 4 * 8)) & 255
            out |= tl.where(selector < 8, picked, 0) << (8 * byte)
    return out


@triton.jit
def _in_register(NUMBER: constexpr, SM: constexpr) -> tensor:
    """Hides a constant from the assembler, which would otherwise load it again before every use."""
    number = tl.cast(NUMBER, tl.int32)
    if SM > 0:
        TIMES_ONE: constexpr = "{ .reg .u32 t; mov.u32 t, %lanemask_eq; min.u32 t, t, 1; mul.lo.u32 $0, $1, t; }"
        number = tl.inline_asm_elementwise(TIMES_ONE, "=r,r", [number], tl.int32, is_pure=True, pack=1)
    return number


@triton.jit
def _code_bytes(words: tensor, CODE: constexpr, DIGIT: constexpr, SM: constexpr) -> tuple[tensor, tensor]:
    """Turns each nibble of 32-bit words into a byte. Returns those of the lower halves, and of the upper ones."""
    if CODE == "int4":
        even = words & 0x0F0F0F0F
        odd = (words >> 4) & 0x0F0F0F0F
        lower = _pick_bytes(even, odd, 0x5140, SM)
        upper = _pick_bytes(even, odd, 0x7362, SM)
    else:
        lower = 0
        upper = 0
        # `prmt` looks up eight entries. For the other eight, the top bit of each nibble is flipped (0x88888888).
        for first in tl.static_range(0, 16, 8):
            selectors = words ^ -0x77777778 if first else words
            low = _in_register(_four_entries(CODE, first, DIGIT), SM)
            high = _four_entries(CODE, first + 4, DIGIT)
            lower += _pick_bytes(low, high, selectors, SM)
            upper += _pick_bytes(low, high, selectors >> 16, SM)
    return lower, upper


@triton.jit
def _even_and_odd(x: tensor) -> tuple[tensor, tensor]:
    """Splits the last of four axes into its even and its odd entries."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2], x.shape[3] // 2, 2)))
    return even, odd


@triton.jit
def _add_products(acc: tensor, pairs: tensor, codes: tensor, BYTE: constexpr, SM: constexpr) -> tensor:
    """Adds to `acc`, summed over the last axis, both int16 of `pairs` times the bytes BYTE and BYTE + 1 of `codes`."""
    if pairs.shape[3] > 1:
        split_pairs = _even_and_odd(pairs)
        split_codes = _even_and_odd(codes)
        for side in tl.static_range(2):
            acc = _add_products(acc, split_pairs[side], split_codes[side], BYTE, SM)
    elif SM > 0:
        PTX: constexpr = "dp2a.hi.s32.s32 $0, $1, $2, $3;" if BYTE else "dp2a.lo.s32.s32 $0, $1, $2, $3;"
        acc = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [pairs, codes, acc], tl.int32, is_pure=True, pack=1)
    else:
        low_product = ((pairs << 16) >> 16) * ((codes >> (8 * BYTE)) & 255)
        high_product = (pairs >> 16) * ((codes >> (8 * BYTE + 8)) & 255)
        acc += low_product + high_product
    return acc


@triton.jit
def nibble_products(
    words: tensor,  # [chunks, vectors, rows, 4] int32
    planes: tl.tuple,  # two or four of [chunks, vectors, 1, 8]: the inputs for one nibble of each 16-bit word
    FIRST_PLANE: constexpr,
    CODE: constexpr,
    SM: constexpr,
) -> tuple[tensor, tensor]:
    """Returns, for each chunk, the sum of its inputs times the codes' values, and the sum of the inputs alone."""
    squares = 1e-36
    for plane in tl.static_range(len(planes)):
        squares += tl.sum(planes[plane] * planes[plane], 3, keep_dims=True)
    gain = tl.rsqrt(squares) * 32000
    input_sum = tl.zeros(gain.shape, tl.int32)
    acc = tl.zeros((gain.shape[0], gain.shape[1], words.shape[2], 1), tl.int32)
    TOP_DIGIT: constexpr = 0 if _lift(CODE) < 64 else 1  # Large values take two digits of seven bits.
    for digit in tl.static_range(TOP_DIGIT, -1, -1):
        lower, upper = _code_bytes(words, CODE, digit, SM)
        acc *= 128
        for plane in tl.static_range(0, len(planes), 2):
            first_inputs = whole_bits(planes[plane] * gain)
            second_inputs = whole_bits(planes[plane + 1] * gain)
            pairs = _pick_bytes(first_inputs, second_inputs, 0x5410, SM)
            even, odd = _even_and_odd(pairs)
            acc = _add_products(acc, even, lower, FIRST_PLANE + plane, SM)
            acc = _add_products(acc, odd, upper, FIRST_PLANE + plane, SM)
            if digit == 0:
                ones = tl.full(pairs.shape, 0x0101, tl.int32)
                input_sum = _add_products(input_sum, pairs, ones, 0, SM)
    inverse_gain = squares * gain * (1 / 32000**2)
    unlifted = acc - input_sum * _lift(CODE)
    products = tl.sum(unlifted * (inverse_gain * (1 / _factor(CODE))), 3)
    return products, tl.sum(input_sum * inverse_gain, 3)
