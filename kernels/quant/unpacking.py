"""Unpacks a tile of weights in registers, in the layout that tensor cores take."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import load_within
from hocket.kernels.quant.codes import byte_values, has_nibbles, load_bytes, load_residuals, look_up, row_words
from hocket.kernels.quant.scales import decode_scales, tile_scales


@triton.constexpr_function
def _raw_nibbles_ptx(code: str, is_bfloat16: bool) -> str:
    """Returns PTX that turns two 16-bit words into four pairs of 16-bit floats, without a conversion.

    An integer goes into the mantissa of 128 or 1024, where the lowest bit counts one. An e2m1 goes to the sign and
    around the lowest bit of the exponent, which gives its value times a tiny power of two.
    """

    def shift(register: str, bits: int) -> str:
        instruction = "shl" if bits > 0 else "shr"
        return f"{instruction}.b32 {register}, $4, {abs(bits)};"

    def unpack(nibble: int) -> str:
        # `lop3` with 0xEA computes (a & b) | c.
        if code == "int4":
            exponents = 0x43004300 if is_bfloat16 else 0x64006400
            return f"{shift('t', -4 * nibble)} lop3.b32 ${nibble}, t, 0x000F000F, {exponents}, 0xEA;"
        lowest_bit = 6 if is_bfloat16 else 9
        magnitude = f"{shift('t', lowest_bit - 4 * nibble)} and.b32 t, t, {0x70007 << lowest_bit};"
        sign = shift("u", 12 - 4 * nibble)
        return f"{magnitude} {sign} lop3.b32 ${nibble}, u, 0x80008000, t, 0xEA;"

    return "{ .reg .b32 t, u; " + " ".join(map(unpack, range(4))) + " }"


@triton.constexpr_function
def _scale_nibbles_ptx(code: str, is_bfloat16: bool) -> str:
    """Returns PTX for `(raw * factor + offset) * scale + bias` on pairs. The factor restores an e2m1's size."""
    if code == "int4":
        factor = 0x3F80 if is_bfloat16 else 0x3C00  # 1.0
    else:
        factor = 0x7E80 if is_bfloat16 else 0x7400  # 2 ** 126 or 2 ** 14
    factor_pair = factor * 0x10001
    fma = "fma.rn.bf16x2" if is_bfloat16 else "fma.rn.f16x2"
    return f"{{ .reg .b32 t; mov.b32 t, {factor_pair}; {fma} t, $1, t, $2; {fma} $0, t, $3, $4; }}"


@triton.jit
def _in_order(plane0: tensor, plane1: tensor, plane2: tensor, plane3: tensor) -> tensor:
    """Merges four planes [BN, BK / 4], one for each nibble, into [BN, BK]. No number leaves its register."""
    BN: constexpr = plane0.shape[0]
    WORDS: constexpr = plane0.shape[1]
    joined = tl.join(tl.join(plane0, plane2), tl.join(plane1, plane3))
    chunks = tl.reshape(joined, (BN, WORDS // 8, 8, 4))
    return tl.reshape(tl.permute(chunks, (0, 1, 3, 2)), (BN, 4 * WORDS))


@triton.jit
def raw_nibbles(words: tensor, CODE: constexpr, DTYPE: constexpr) -> tensor:
    """Unpacks int4 or e2m1 codes into 16-bit floats, which `scaled_nibbles` then turns into weights."""
    PTX: constexpr = _raw_nibbles_ptx(CODE, DTYPE == tl.bfloat16)
    plane0, plane1, plane2, plane3 = tl.inline_asm_elementwise(
        PTX, "=&r,=&r,=&r,=&r,r", [words], (DTYPE.value,) * 4, is_pure=True, pack=2
    )
    return _in_order(plane0, plane1, plane2, plane3)


@triton.jit
def nibble_offset(zero: tensor, CODE: constexpr, DTYPE: constexpr) -> tensor:
    """Returns what must be added to a raw nibble to get `value - zero`."""
    INT4_BASE: constexpr = 128 if DTYPE == tl.bfloat16 else 1024
    BASE: constexpr = 0 if CODE == "e2m1" else INT4_BASE
    return -zero - BASE


@triton.jit
def scaled_nibbles(raw: tensor, scale: tensor, offset: tensor, bias: tensor, CODE: constexpr) -> tensor:
    PTX: constexpr = _scale_nibbles_ptx(CODE, raw.dtype == tl.bfloat16)
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r,r", [raw, offset, scale, bias], raw.dtype, is_pure=True, pack=2)


@triton.jit
def _per_column(x: tensor, BK: constexpr, DTYPE: constexpr) -> tensor:
    """Expands [rows, runs of columns] to [rows, BK]. A scalar stays a scalar."""
    x = tl.cast(x, DTYPE)
    if len(x.shape) > 0:
        repeated = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], BK // x.shape[1]))
        x = tl.reshape(repeated, (x.shape[0], BK))
    return x


@triton.jit
def unpack_tile(
    weight: tensor,
    scales: tensor,
    zeros: tensor,
    rows: tensor,
    k_start: tensor,
    K: constexpr,
    BK: constexpr,
    DTYPE: constexpr,
    CODE: constexpr,
    GROUP: constexpr,
    SPAN: constexpr,
    SM: constexpr,
) -> tensor:
    """Returns [rows, BK] weights from column `k_start`, a multiple of BK, without their gains.

    Past K they are finite, but otherwise undefined.
    """
    w_rows = weight + rows[:, None] * row_words(K, CODE)
    stored_scale = tl.cast(1, tl.float32)
    stored_zero = tl.cast(0, tl.float32)
    if scales is not None:
        stored_scale = tile_scales(scales, rows[:, None], k_start, K, BK, GROUP, SPAN)
    if zeros is not None:
        stored_zero = tile_scales(zeros, rows[:, None], k_start, K, BK, GROUP, SPAN)
    scale, zero, bias = decode_scales(stored_scale, stored_zero, CODE, SM)
    if has_nibbles(CODE):
        word_index = k_start // BK * (BK // 4) + tl.arange(0, BK // 4)[None, :]
        words = load_within(w_rows + word_index, word_index, row_words(K, CODE), BK // 4)

    if (CODE == "int4" or CODE == "e2m1") and SM > 0 and DTYPE != tl.float32:
        # The fast path works on pairs of 16-bit floats.
        column_scales = _per_column(scale, BK, DTYPE)
        column_offsets = _per_column(nibble_offset(zero, CODE, DTYPE), BK, DTYPE)
        raw = raw_nibbles(words, CODE, DTYPE)
        tile = scaled_nibbles(raw, column_scales, column_offsets, _per_column(bias, BK, DTYPE), CODE)
    else:
        if has_nibbles(CODE):
            wide = words.to(tl.uint16).to(tl.int32)
            codes = _in_order(wide, wide >> 4, wide >> 8, wide >> 12)
            values = (codes & 15).to(tl.float32) if CODE == "int4" else look_up(codes, CODE, SM)
        else:
            residual_index = k_start // BK * (BK // 8) + tl.arange(0, BK // 8)[None, :]
            residuals = load_residuals(w_rows, residual_index, K, BK, CODE)
            codes = load_bytes(w_rows, k_start + tl.arange(0, BK)[None, :], K, BK, ONCE=False)
            values = byte_values(codes, residuals, CODE, SM)
        values = (values - _per_column(zero, BK, tl.float32)) * _per_column(scale, BK, tl.float32)
        if zeros is not None:
            values += _per_column(bias, BK, tl.float32)
        tile = values.to(DTYPE)
    return tile
