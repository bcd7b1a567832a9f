"""A vector times 4-bit codes, in integers: converting each code to a float would take longer than reading it.

Each chunk of the vector is scaled to length 32,000 and rounded, which leaves about 14 bits. Codes become
bytes four at a time, and one instruction multiplies two of them.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.quant.codes import whole_bits
from hocket.kernels.quant.matrix import TABLES

# What makes a code's values whole. That of bitsandbytes' tables is exact for FP4, and within 0.00007 for NF4.
_FACTORS = {"int4": 1, "e2m1": 2, "fp4": 8064, "nf4": 8064}


@triton.constexpr_function
def _factor(code: str) -> int:
    return _FACTORS[code]


@triton.constexpr_function
def _lift(code: str) -> int:
    """What is added to those whole values so that none is negative."""
    return round(-min(TABLES[code]) * _FACTORS[code]) if code in TABLES else 0


@triton.constexpr_function
def _four_entries(code: str, first: int, digit: int) -> int:
    """In each byte, seven bits of one lifted value."""
    values = (round((value - min(TABLES[code])) * _FACTORS[code]) for value in TABLES[code][first : first + 4])
    return int.from_bytes(bytes(value >> 7 * digit & 127 for value in values), "little")


@triton.jit
def _pick_bytes(low: tensor, high: tensor, picks: tensor, SM: constexpr) -> tensor:
    """Each of four nibbles picks one of eight bytes. A nibble from 8 on gives zero, if that byte is under 128."""
    low, high, picks = tl.cast(low, tl.int32), tl.cast(high, tl.int32), tl.cast(picks, tl.int32)
    if SM > 0:
        out = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, picks], tl.int32, True, 1)
    else:
        out = 0
        for byte in tl.static_range(4):
            pick = picks >> 4 * byte & 15
            out |= tl.where(pick < 8, tl.where(pick < 4, low, high) >> pick % 4 * 8 & 255, 0) << 8 * byte
    return out


@triton.jit
def _held(NUMBER: constexpr, SM: constexpr) -> tensor:
    """In a register. The assembler would load a constant that it can see again before every use."""
    number = tl.cast(NUMBER, tl.int32)
    if SM > 0:
        TIMES_ONE: constexpr = "{ .reg .u32 t; mov.u32 t, %lanemask_eq; min.u32 t, t, 1; mul.lo.u32 $0, $1, t; }"
        number = tl.inline_asm_elementwise(TIMES_ONE, "=r,r", [number], tl.int32, True, 1)
    return number


@triton.jit
def _code_bytes(words: tensor, CODE: constexpr, DIGIT: constexpr, SM: constexpr) -> tuple[tensor, tensor]:
    """Four bytes for the lower half of each 32-bit word, and four for the upper."""
    if CODE == "int4":
        even, odd = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
        lower, upper = _pick_bytes(even, odd, 0x5140, SM), _pick_bytes(even, odd, 0x7362, SM)
    else:
        lower, upper = 0, 0
        for first in tl.static_range(0, 16, 8):
            picks = words ^ -0x77777778 if first else words
            low, high = _held(_four_entries(CODE, first, DIGIT), SM), _four_entries(CODE, first + 4, DIGIT)
            lower += _pick_bytes(low, high, picks, SM)
            upper += _pick_bytes(low, high, picks >> 16, SM)
    return lower, upper


@triton.jit
def _halves(x: tensor) -> tuple[tensor, tensor]:
    """The even and the odd entries of the last of four axes."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2], x.shape[3] // 2, 2)))
    return even, odd


@triton.jit
def _add_products(total: tensor, pairs: tensor, codes: tensor, BYTE: constexpr, SM: constexpr) -> tensor:
    """Adds, over the last axis, both int16 of `pairs` times two bytes of `codes`, from BYTE."""
    if pairs.shape[3] > 1:
        pair_halves, code_halves = _halves(pairs), _halves(codes)
        for side in tl.static_range(2):
            total = _add_products(total, pair_halves[side], code_halves[side], BYTE, SM)
    elif SM > 0:
        PROGRAM: constexpr = "dp2a.hi.s32.s32 $0, $1, $2, $3;" if BYTE else "dp2a.lo.s32.s32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(PROGRAM, "=r,r,r,r", [pairs, codes, total], tl.int32, True, 1)
    else:
        total += (pairs << 16 >> 16) * (codes >> 8 * BYTE & 255) + (pairs >> 16) * (codes >> 8 * BYTE + 8 & 255)
    return total


@triton.jit
def nibble_products(
    words: tensor, planes: tl.tuple, FIRST: constexpr, CODE: constexpr, SM: constexpr
) -> tuple[tensor, tensor]:
    """For each chunk, the sum of its inputs times the codes' values, and that of the inputs alone.

    `words` is [chunks, vectors, rows, 4]. A plane is [chunks, vectors, 1, 8] inputs. There are two or four, from FIRST.
    """
    squares = 1e-36
    for plane in tl.static_range(len(planes)):
        squares += tl.sum(planes[plane] * planes[plane], 3, keep_dims=True)
    gain = tl.rsqrt(squares) * 32000
    inputs = tl.zeros(gain.shape, tl.int32)
    total = tl.zeros((gain.shape[0], gain.shape[1], words.shape[2], 1), tl.int32)
    for digit in tl.static_range(0 if _lift(CODE) < 64 else 1, -1, -1):
        lower, upper = _code_bytes(words, CODE, digit, SM)
        total *= 128
        for plane in tl.static_range(0, len(planes), 2):
            pairs = _pick_bytes(whole_bits(planes[plane] * gain), whole_bits(planes[plane + 1] * gain), 0x5410, SM)
            even, odd = _halves(pairs)
            total = _add_products(_add_products(total, even, lower, FIRST + plane, SM), odd, upper, FIRST + plane, SM)
            if digit == 0:
                inputs = _add_products(inputs, pairs, tl.full(pairs.shape, 0x0101, tl.int32), 0, SM)
    unit = squares * gain * (1 / 32000**2)
    return tl.sum((total - inputs * _lift(CODE)) * (unit * (1 / _factor(CODE))), 3), tl.sum(inputs * unit, 3)
