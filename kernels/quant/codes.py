"""From packed codes to numbers, inside a kernel. SM is the chip's capability, and 0 in the interpreter."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import load_within
from hocket.kernels.quant.matrix import CHUNK, TABLES


@triton.constexpr_function
def has_nibbles(code: str) -> bool:
    return code == "int4" or code in TABLES


@triton.constexpr_function
def padded(depth: int) -> int:
    return -(-depth // CHUNK) * CHUNK


@triton.constexpr_function
def row_words(depth: int, code: str | None) -> int:
    if code is None:
        return depth
    return -(-depth // CHUNK) * {"fp8": CHUNK, "i8": CHUNK, "fp8+4": CHUNK * 3 // 2}.get(code, CHUNK // 4)


@triton.constexpr_function
def _entry(code: str, index: int) -> float:
    return float(TABLES[code][index])


@triton.constexpr_function
def _shuffle_program(code: str) -> str:
    """For eight codes. The assembler keeps one copy of the part that finds the lane's own entry."""
    own = (f"setp.eq.u32 p, lane, {i}; selp.f32 own, {entry:.17f}, own, p;" for i, entry in enumerate(TABLES[code]))
    fetches = (f"shfl.sync.idx.b32 ${i}, own, ${i + 8}, 31, -1;" for i in range(8))
    start = (
        ".reg .pred p; .reg .u32 lane; .reg .f32 own; mov.u32 lane, %laneid; and.b32 lane, lane, 15; mov.f32 own, 0.0;"
    )
    return " ".join(["{", start, *own, *fetches, "}"])


@triton.jit
def e4m3_values(codes: tensor, more: tensor, SM: constexpr) -> tensor:
    """`codes` is int8. `more` may hold four further bits of each mantissa."""
    if SM >= 89 and more is None:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = codes.to(tl.int32) << 7 & 0xBF80
        if more is not None:
            bits |= (more & 15) << 3
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit
def e4m3_codes(values: tensor, SM: constexpr) -> tensor:
    """As int8, for values up to 448."""
    if SM >= 89:
        codes = values.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:  # The interpreter's own conversion loses the carry when it rounds up.
        bits, sign = (tl.abs(values) * 2.0**-120).to(tl.int32, bitcast=True), values.to(tl.int32, bitcast=True) >> 24
        codes = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20 | sign & 128).to(tl.int8)
    return codes


@triton.jit
def look_up(codes: tensor, CODE: constexpr, SM: constexpr) -> tensor:
    """By the lowest four bits. On a GPU each lane of a warp holds one entry, and a shuffle fetches it."""
    if SM > 0:
        values = tl.inline_asm_elementwise(
            _shuffle_program(CODE), "=&f," * 8 + "r," * 7 + "r", [codes], tl.float32, True, 8
        )
    else:
        values = tl.zeros(codes.shape, tl.float32)
        for entry in tl.static_range(16):
            values = tl.where(codes & 15 == entry, _entry(CODE, entry), values)
    return values


@triton.jit
def widened(x: tensor, SM: constexpr) -> tensor:
    """In float32. For a pair of bfloat16 that takes two instructions, where the compiler would spend three."""
    if SM > 0 and x.dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, -65536;", "=&r,=r,r", [x], tl.float32, True, 2
        )
    return x.to(tl.float32)


@triton.jit
def whole_bits(x: tensor) -> tensor:
    """Rounded to a whole number, which is in the low 16 bits. A conversion would be slower."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True)


@triton.jit
def load_bytes(row: tensor, k: tensor, K: constexpr, BK: constexpr, ONCE: constexpr) -> tensor:
    return load_within(row + k, k, padded(K), BK, ONCE)


@triton.jit
def load_residuals(row: tensor, at: tensor, K: constexpr, BK: constexpr, CODE: constexpr) -> tensor:
    """Words with the further nibbles of eight codes each, if they have any."""
    words = 0
    if CODE == "fp8+4":
        words = load_within((row + padded(K)).to(tl.pointer_type(tl.int32)) + at, at, padded(K) // 8, BK // 8)
    return words


@triton.jit
def byte_values(codes: tensor, residuals: tensor, CODE: constexpr, SM: constexpr) -> tensor:
    if CODE == "i8":  # Through the mantissa of 2 ** 23, as a conversion is slower.
        values = (codes.to(tl.uint8).to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif CODE == "fp8":
        values = e4m3_values(codes, None, SM)
    else:
        values = e4m3_values(codes, fields(residuals, 8, 4), SM)
    return values


@triton.jit
def fields(words: tensor, COUNT: constexpr, BITS: constexpr) -> tensor:
    """Each word's first COUNT fields, side by side, each in the low bits of a word.

    A shift by a range would keep the compiler from unpacking in the layout of the tensor cores.
    """
    if COUNT > 1:
        words = fields(tl.interleave(words, words >> COUNT // 2 * BITS), COUNT // 2, BITS)
    return words
