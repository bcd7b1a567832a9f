"""Unpacks a tile of weights in registers, in the layout that tensor cores take."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import load_within
from hocket.kernels.quant.codes import byte_values, has_nibbles, load_bytes, load_residuals, look_up, row_words
from hocket.kernels.quant.scales import decode_scales, tile_scales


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
def _in_order(p0: tensor, p1: tensor, p2: tensor, p3: tensor) -> tensor:
    """[BN, BK] from what each nibble of [BN, BK / 4] words stands for. No number leaves its register."""
    BN: constexpr = p0.shape[0]
    WORDS: constexpr = p0.shape[1]
    joined = tl.reshape(tl.join(tl.join(p0, p2), tl.join(p1, p3)), (BN, WORDS // 8, 8, 4))
    return tl.reshape(tl.permute(joined, (0, 1, 3, 2)), (BN, 4 * WORDS))


@triton.jit
def raw_nibbles(words: tensor, CODE: constexpr, DTYPE: constexpr) -> tensor:
    PROGRAM: constexpr = _nibbles_program(CODE, DTYPE == tl.bfloat16)
    p0, p1, p2, p3 = tl.inline_asm_elementwise(PROGRAM, "=&r,=&r,=&r,=&r,r", [words], (DTYPE.value,) * 4, True, 2)
    return _in_order(p0, p1, p2, p3)


@triton.jit
def nibble_offset(zero: tensor, CODE: constexpr, DTYPE: constexpr) -> tensor:
    return -zero - (0 if CODE == "e2m1" else 128 if DTYPE == tl.bfloat16 else 1024)


@triton.jit
def scaled_nibbles(raw: tensor, scale: tensor, offset: tensor, bias: tensor, CODE: constexpr) -> tensor:
    PROGRAM: constexpr = _affine_program(CODE, raw.dtype == tl.bfloat16)
    return tl.inline_asm_elementwise(PROGRAM, "=r,r,r,r,r", [raw, offset, scale, bias], raw.dtype, True, 2)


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
        scale = tile_scales(scales, rows[:, None], start, K, BK, GROUP, SPAN)
    if zeros is not None:
        zero = tile_scales(zeros, rows[:, None], start, K, BK, GROUP, SPAN)
    scale, zero, bias = decode_scales(scale, zero, CODE, SM)
    if has_nibbles(CODE):
        at = start // BK * (BK // 4) + tl.arange(0, BK // 4)[None, :]
        words = load_within(row + at, at, row_words(K, CODE), BK // 4)
    if (CODE == "int4" or CODE == "e2m1") and SM > 0 and DTYPE != tl.float32:
        terms = _spread(scale, BK, DTYPE), _spread(nibble_offset(zero, CODE, DTYPE), BK, DTYPE)
        tile = scaled_nibbles(raw_nibbles(words, CODE, DTYPE), terms[0], terms[1], _spread(bias, BK, DTYPE), CODE)
    else:
        if has_nibbles(CODE):
            wide = words.to(tl.uint16).to(tl.int32)
            codes = _in_order(wide, wide >> 4, wide >> 8, wide >> 12)
            values = (codes & 15).to(tl.float32) if CODE == "int4" else look_up(codes, CODE, SM)
        else:
            residuals = load_residuals(row, start // BK * (BK // 8) + tl.arange(0, BK // 8)[None, :], K, BK, CODE)
            values = byte_values(load_bytes(row, start + tl.arange(0, BK)[None, :], K, BK, False), residuals, CODE, SM)
        values = (values - _spread(zero, BK, tl.float32)) * _spread(scale, BK, tl.float32)
        tile = (values if zeros is None else values + _spread(bias, BK, tl.float32)).to(DTYPE)
    return tile
