"""Converts between packed codes and numbers, inside a kernel. SM is the GPU's capability, and 0 in the interpreter."""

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
    """Rounds a number of columns up to whole chunks."""
    return -(-depth // CHUNK) * CHUNK


@triton.constexpr_function
def row_words(depth: int, code: str | None) -> int:
    """The number of elements of the weight's tensor that hold `depth` columns."""
    if code is None:
        return depth
    num_chunks = -(-depth // CHUNK)
    if code in ("fp8", "i8"):
        return num_chunks * CHUNK
    if code == "fp8+4":
        return num_chunks * CHUNK * 3 // 2
    return num_chunks * CHUNK // 4


@triton.constexpr_function
def _table_entry(code: str, index: int) -> float:
    return float(TABLES[code][index])


@triton.constexpr_function
def _look_up_ptx(code: str) -> str:
    """Returns PTX that looks up eight codes. The assembler keeps one copy of the selection of a lane's own entry."""
    setup = (
        ".reg .pred p; .reg .u32 lane; .reg .f32 own; mov.u32 lane, %laneid; and.b32 lane, lane, 15; mov.f32 own, 0.0;"
    )
    selects = [f"setp.eq.u32 p, lane, {i}; selp.f32 own, {entry:.17f}, own, p;" for i, entry in enumerate(TABLES[code])]
    shuffles = [f"shfl.sync.idx.b32 ${i}, own, ${i + 8}, 31, -1;" for i in range(8)]
    return " ".join(["{", setup, *selects, *shuffles, "}"])


@triton.jit
def e4m3_values(codes: tensor, extra_mantissa: tensor, SM: constexpr) -> tensor:
    """Decodes FP8 that is held as int8. `extra_mantissa` may hold four further bits of each mantissa."""
    if SM >= 89 and extra_mantissa is None:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # The bits go into a float16, whose exponent bias is larger by 8.
        bits = (codes.to(tl.int32) << 7) & 0xBF80
        if extra_mantissa is not None:
            bits |= (extra_mantissa & 15) << 3
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit
def e4m3_codes(values: tensor, SM: constexpr) -> tensor:
    """Encodes values of up to 448 as FP8, held as int8."""
    if SM >= 89:
        codes = values.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:
        # The interpreter's own conversion loses the carry when it rounds up, so this rounds to nearest even by hand.
        bits = (tl.abs(values) * 2.0**-120).to(tl.int32, bitcast=True)
        top_byte = values.to(tl.int32, bitcast=True) >> 24
        magnitude = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
        codes = (magnitude | (top_byte & 128)).to(tl.int8)
    return codes


@triton.jit
def look_up(codes: tensor, CODE: constexpr, SM: constexpr) -> tensor:
    """Looks up the lowest four bits in CODE's table. On a GPU each lane holds one entry, and a shuffle fetches it."""
    if SM > 0:
        values = tl.inline_asm_elementwise(
            _look_up_ptx(CODE), "=&f," * 8 + "r," * 7 + "r", [codes], tl.float32, is_pure=True, pack=8
        )
    else:
        values = tl.zeros(codes.shape, tl.float32)
        for entry in tl.static_range(16):
            values = tl.where((codes & 15) == entry, _table_entry(CODE, entry), values)
    return values


@triton.jit
def widened(x: tensor, SM: constexpr) -> tensor:
    """Converts to float32. A pair of bfloat16 takes two instructions, where the compiler would spend three."""
    if SM > 0 and x.dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, -65536;", "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2
        )
    return x.to(tl.float32)


@triton.jit
def whole_bits(x: tensor) -> tensor:
    """Rounds to a whole number, which ends up in the low 16 bits of an int32. A conversion would be slower."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True)


@triton.jit
def load_bytes(row: tensor, k: tensor, K: constexpr, BK: constexpr, ONCE: constexpr) -> tensor:
    """Loads the 8-bit codes at columns `k` of a padded row."""
    return load_within(row + k, k, padded(K), BK, ONCE)


@triton.jit
def load_residuals(row: tensor, word_index: tensor, K: constexpr, BK: constexpr, CODE: constexpr) -> tensor:
    """Loads the 32-bit words that each hold the extra nibbles of eight "fp8+4" codes. Other codes have none."""
    words = 0
    if CODE == "fp8+4":
        row_residuals = (row + padded(K)).to(tl.pointer_type(tl.int32))
        words = load_within(row_residuals + word_index, word_index, padded(K) // 8, BK // 8)
    return words


@triton.jit
def byte_values(codes: tensor, residuals: tensor, CODE: constexpr, SM: constexpr) -> tensor:
    """Decodes 8-bit codes to float32."""
    if CODE == "i8":
        # The byte goes into the mantissa of 2 ** 23, because a conversion is slower.
        bits = codes.to(tl.uint8).to(tl.int32) ^ 0x4B000080
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif CODE == "fp8":
        values = e4m3_values(codes, None, SM)
    else:
        values = e4m3_values(codes, fields(residuals, COUNT=8, BITS=4), SM)
    return values


@triton.jit
def fields(words: tensor, COUNT: constexpr, BITS: constexpr) -> tensor:
    """Expands each word into COUNT words along the last axis, which have its fields of BITS bits in their low bits.

    A shift by a range would keep the compiler from unpacking in the layout of the tensor cores.
    """
    if COUNT > 1:
        upper_fields = words >> (COUNT // 2 * BITS)
        words = fields(tl.interleave(words, upper_fields), COUNT // 2, BITS)
    return words
