"""From packed codes and scales to numbers, inside a kernel. SM is the chip's capability, and 0 in the interpreter."""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.packed import CHUNK, TABLES
from hocket.kernels.products import load_within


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


@triton.constexpr_function
def _common(group: int, depth: int) -> int:
    return math.gcd(group, depth)


@triton.constexpr_function
def _nibbles_program(code: str, bfloat: bool) -> str:
    """From two words to four pairs of 16-bit floats. An integer goes into the mantissa of 128 or 1024, where its lowest
    bit counts one. An e2m1 goes to the sign and around the lowest bit of the exponent, which makes it tiny."""

    def moved(to: str, bits: int) -> str:
        return f"{'shl' if bits > 0 else 'shr'}.b32 {to}, $4, {abs(bits)};"

    def plane(j: int) -> str:
        if code == "int4":
            return f"{moved('t', -4 * j)} lop3.b32 ${j}, t, 0x000F000F, {0x43004300 if bfloat else 0x64006400}, 0xEA;"
        place = 6 if bfloat else 9
        size, sign = f"{moved('t', place - 4 * j)} and.b32 t, t, {0x70007 << place};", moved("u", 12 - 4 * j)
        return f"{size} {sign} lop3.b32 ${j}, u, 0x80008000, t, 0xEA;"

    return "{ .reg .b32 t, u; " + " ".join(map(plane, range(4))) + " }"


@triton.constexpr_function
def _affine_program(code: str, bfloat: bool) -> str:
    """(a + b) * c + d on pairs, once a tiny `a` is back to its size."""
    size = {"int4": (0x3C00, 0x3F80), "e2m1": (0x7400, 0x7E80)}[code][bfloat] * 0x10001
    fma = "fma.rn.bf16x2" if bfloat else "fma.rn.f16x2"
    return f"{{ .reg .b32 t; mov.b32 t, {size}; {fma} t, $1, t, $2; {fma} $0, t, $3, $4; }}"


@triton.jit
def _e4m3(codes: tensor, more: tensor, SM: constexpr) -> tensor:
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
def _look_up(codes: tensor, CODE: constexpr, SM: constexpr) -> tensor:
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
        values = _e4m3(codes, None, SM)
    else:
        values = _e4m3(codes, _fields(residuals, 8, 4), SM)
    return values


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


@triton.jit
def _fields(words: tensor, COUNT: constexpr, BITS: constexpr) -> tensor:
    """Each word's first COUNT fields, side by side, each in the low bits of a word.

    A shift by a range would keep the compiler from unpacking in the layout of the tensor cores.
    """
    if COUNT > 1:
        words = _fields(tl.interleave(words, words >> COUNT // 2 * BITS), COUNT // 2, BITS)
    return words


@triton.constexpr_function
def _runs_in_a_word(depth: int, tile: int, group: int, per_word: int) -> int:
    run = math.gcd(group, tile)
    return math.gcd(-(-depth // group), per_word, tile // run) if run == group else 1


@triton.jit
def _tile_scales(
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
        place = at.to(tl.int32)
        words = tl.load(table + at // PER_WORD) >> (place & PER_WORD - 1) * BITS
    if BK == RUN:  # With a single column, the compiler would pass the whole tile through shared memory.
        words = tl.interleave(words, words)
    WHOLE: constexpr = tl.int8 if BITS == 8 else tl.int16 if BITS == 16 else tl.int32
    return _fields(words, SHARE, BITS).to(WHOLE).to(KIND, bitcast=True)


@triton.jit
def decode_scales(scale: tensor, stored: tensor, CODE: constexpr, SM: constexpr) -> tuple[tensor, tensor, tensor]:
    """From a stored scale and zero to the terms of `scale * (value - zero) + bias`."""
    LOWEST: constexpr = -128.0 if CODE == "i8" else 0.0
    zero, bias = 8.0 if CODE == "int4" else 0.0, 0.0
    if scale.dtype == tl.int8:
        scale = _e4m3(scale, None, SM)
    elif scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if stored.dtype == tl.uint8:
        zero = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 - LOWEST)
    elif len(stored.shape) > 0:
        zero, bias = LOWEST, stored.to(tl.float32)
    return scale.to(tl.float32), zero, bias


@triton.jit
def _in_order(p0: tensor, p1: tensor, p2: tensor, p3: tensor) -> tensor:
    """[BN, BK] from what each nibble of [BN, BK / 4] words stands for. No number leaves its register."""
    BN: constexpr = p0.shape[0]
    WORDS: constexpr = p0.shape[1]
    joined = tl.reshape(tl.join(tl.join(p0, p2), tl.join(p1, p3)), (BN, WORDS // 8, 8, 4))
    return tl.reshape(tl.permute(joined, (0, 1, 3, 2)), (BN, 4 * WORDS))


@triton.jit
def _spread(x: tensor, BK: constexpr, DTYPE: constexpr) -> tensor:
    """One number for each of BK columns, from one for each run of them."""
    x = tl.cast(x, DTYPE)
    if len(x.shape) > 0:
        x = tl.reshape(tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], BK // x.shape[1])), (x.shape[0], BK))
    return x


@triton.jit
def unpack_tile(
    weight: tensor, scales: tensor, zeros: tensor, rows: tensor, start: tensor, K: constexpr, BK: constexpr,
    DTYPE: constexpr, CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr,
) -> tensor:  # fmt: skip
    """[rows, BK] weights from column `start`, a multiple of BK, before their gains. Past K they are anything finite."""
    row, scale, zero = weight + rows[:, None] * row_words(K, CODE), tl.cast(1, tl.float32), tl.cast(0, tl.float32)
    if scales is not None:
        scale = _tile_scales(scales, rows[:, None], start, K, BK, GROUP, SPAN)
    if zeros is not None:
        zero = _tile_scales(zeros, rows[:, None], start, K, BK, GROUP, SPAN)
    scale, zero, bias = decode_scales(scale, zero, CODE, SM)
    if has_nibbles(CODE):
        at = start // BK * (BK // 4) + tl.arange(0, BK // 4)[None, :]
        words = load_within(row + at, at, row_words(K, CODE), BK // 4)
    if (CODE == "int4" or CODE == "e2m1") and SM > 0 and DTYPE != tl.float32:
        BFLOAT: constexpr = DTYPE == tl.bfloat16
        p0, p1, p2, p3 = tl.inline_asm_elementwise(
            _nibbles_program(CODE, BFLOAT), "=&r,=&r,=&r,=&r,r", [words], (DTYPE.value,) * 4, True, 2
        )
        offset = _spread(-zero - (0 if CODE == "e2m1" else 128 if BFLOAT else 1024), BK, DTYPE)
        terms = [_in_order(p0, p1, p2, p3), offset, _spread(scale, BK, DTYPE), _spread(bias, BK, DTYPE)]
        tile = tl.inline_asm_elementwise(_affine_program(CODE, BFLOAT), "=r,r,r,r,r", terms, DTYPE.value, True, 2)
    else:
        if has_nibbles(CODE):
            wide = words.to(tl.uint16).to(tl.int32)
            codes = _in_order(wide, wide >> 4, wide >> 8, wide >> 12)
            values = (codes & 15).to(tl.float32) if CODE == "int4" else _look_up(codes, CODE, SM)
        else:
            residuals = load_residuals(row, start // BK * (BK // 8) + tl.arange(0, BK // 8)[None, :], K, BK, CODE)
            values = byte_values(load_bytes(row, start + tl.arange(0, BK)[None, :], K, BK, False), residuals, CODE, SM)
        values = (values - _spread(zero, BK, tl.float32)) * _spread(scale, BK, tl.float32)
        tile = (values if zeros is None else values + _spread(bias, BK, tl.float32)).to(DTYPE)
    return tile
