"""The inner loops for quantized weights, which dense layers and experts share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.chip import await_inputs
from hocket.kernels.products import load_within
from hocket.kernels.unpacking import (
    byte_values,
    decode_scales,
    has_nibbles,
    load_bytes,
    load_residuals,
    load_scales,
    look_up,
    padded,
    row_words,
    unpack_tile,
    widened,
)


@triton.jit
def packed_vector_product(
    x: tensor, weight: tensor, scales: tensor, zeros: tensor, gains: tensor, rows: tensor, norm: tensor, eps: tensor,
    K: constexpr, BK: constexpr, CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr, PDL: constexpr,
) -> tensor:  # fmt: skip
    """[BT, BN]: the BT vectors at `x`, normalized on the way if `norm` is given, each times its own `rows`.

    A thread takes 8 words of every row, and scales their sum rather than each weight. A 4-bit integer is not even
    converted: masked where it lies, it reads as a subnormal float, and the vector is enlarged to meet it.
    """
    PLANES: constexpr = 4 if has_nibbles(CODE) else 1
    chunk, i = tl.arange(0, BK // (8 * PLANES))[:, None, None], tl.arange(0, 8)[None, None, None, :]
    mine = rows[None, :, :]  # Threads spread over the first axes, so each holds all of a vector's rows.
    row, vector = weight + mine[:, :, :, None] * row_words(K, CODE), x[None, :, None, None]
    total = tl.zeros((chunk.shape[0], rows.shape[0], rows.shape[1]), tl.float32)
    squares = tl.zeros((chunk.shape[0], rows.shape[0], 1), tl.float32)
    for step in range((K + BK - 1) // BK):
        start = step * BK
        first = start + chunk * 8 * PLANES
        at = step * (BK // PLANES) + chunk[:, :, :, None] * 8 + i
        if PLANES > 1:
            words = load_within(row + at, at, row_words(K, CODE), BK // 4, True)
        else:
            words, residuals = load_bytes(row, at, K, BK, True), load_residuals(row, first[:, :, :, None], K, CODE)
        stored = load_scales(scales, zeros, mine, first, K, GROUP, SPAN)
        await_inputs(PDL)  # with the first weights on their way; later it returns at once
        products, inputs = -0.0, -0.0
        for plane in tl.static_range(PLANES):
            k = first[:, :, :, None] + 8 * plane + i
            value = widened(load_within(vector + k, k, K, BK), SM)
            if norm is not None:
                squares += tl.sum(value * value, 3)
                value *= widened(load_within(norm + k, k, K, BK), SM)
            inputs += tl.sum(value, 3)
            if CODE == "int4":
                codes = (words.to(tl.uint16).to(tl.int32) & 15 << 4 * plane).to(tl.float32, bitcast=True)
                products += tl.sum(codes * (value * 2.0**90), 3) * 2.0 ** (149 - 90 - 4 * plane)
            elif PLANES > 1:
                products += tl.sum(look_up(words.to(tl.uint16).to(tl.int32) >> 4 * plane, CODE, SM) * value, 3)
            else:
                products += tl.sum(byte_values(words, residuals, i, CODE, SM) * value, 3)
            if plane == PLANES - 1 or (plane == 1 and GROUP == 16):
                scale, zero, bias = decode_scales(stored[0], stored[1], CODE, SM)
                if CODE == "int4" or zeros is not None:
                    products -= zero * inputs
                total += scale * products
                if zeros is not None:
                    total += bias * inputs
                if plane < PLANES - 1:
                    products, inputs = -0.0, -0.0
                    stored = load_scales(scales, zeros, mine, first + 16, K, GROUP, SPAN)
    result = tl.sum(total, 0)
    if gains is not None:
        result *= tl.load(gains + rows)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 0) / K + eps)
    return result


@triton.jit
def _finished(total: tensor, SM: constexpr) -> tensor:
    """Waits for a product. Triton 3.6 would let it run on while the next slice is unpacked into its registers."""
    if SM == 90:
        total = tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total


@triton.jit
def packed_tile_product(
    x: tensor, x_scales: tensor, tokens: tensor, weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    rows: tensor, first: tensor, K: constexpr, DEPTH: constexpr, STRIDE: constexpr, BK: constexpr, STAGES: constexpr,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr,
) -> tensor:  # fmt: skip
    """[BM, BN] on tensor cores, over DEPTH columns from `first`. If `x` comes with scales, it is of 8 bits."""
    starts = x + tokens * STRIDE
    if x_scales is None:
        # Only the left operand can come from registers, so the weights go there.
        total = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
        for step in range(tl.cdiv(DEPTH, BK)):
            start = first + step * BK
            k = start + tl.arange(0, BK)[:, None]
            a = load_within(starts[None, :] + k, k, K, BK)
            w = unpack_tile(weight, scales, zeros, rows, start, K, BK, a.dtype, CODE, GROUP, SPAN, SM)
            total = _finished(tl.dot(w, a, total, input_precision="ieee"), SM)
        product = tl.trans(total)
    else:
        x_scales += tokens * (tl.cdiv(K, GROUP) if GROUP > 0 else 1)
        product = _eight_bit_product(starts, x_scales, weight, scales, rows, first, K, DEPTH, BK, STAGES, CODE, GROUP, SPAN)
    if gains is not None:
        product *= tl.load(gains + rows)[None, :]
    return product


@triton.jit
def _eight_bit_product(
    tokens: tensor, token_scales: tensor, weight: tensor, scales: tensor, rows: tensor, first: tensor,
    K: constexpr, DEPTH: constexpr, BK: constexpr, STAGES: constexpr, CODE: constexpr, GROUP: constexpr, SPAN: constexpr,
) -> tensor:  # fmt: skip
    """`rows` are consecutive. Tensor cores add FP8 products with few bits, so each slice's sum moves to float32."""
    BM: constexpr = tokens.shape[0]
    BN: constexpr = rows.shape[0]
    SWAP: constexpr = BM < 64
    UNIFORM: constexpr = constexpr(SPAN) % BN == 0  # whether all rows share their scales
    KIND: constexpr = tl.int8 if CODE == "i8" else tl.float8e4nv
    SUM: constexpr = tl.int32 if CODE == "i8" else tl.float32
    SLICE: constexpr = GROUP if GROUP > 0 and GROUP < BK else BK
    k, starts = first + tl.arange(0, SLICE), weight + rows * padded(K)
    left = (starts if SWAP else tokens).to(tl.pointer_type(KIND))
    right = (tokens if SWAP else starts).to(tl.pointer_type(KIND))
    total = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32 if GROUP > 0 else SUM)
    if GROUP > 0:
        scales += (tl.min(rows) if UNIFORM else rows) // SPAN * tl.cdiv(K, GROUP)
    for start in tl.range(0, DEPTH, SLICE, num_stages=STAGES, loop_unroll_factor=BK // SLICE):
        a = load_bytes(left[:, None], start + k[None, :], K, SLICE, False)
        b = load_bytes(right[None, :], start + k[:, None], K, SLICE, False)
        if GROUP == 0:
            total = tl.dot(a, b, total, max_num_imprecise_acc=min(BK, 128), out_dtype=SUM)
        else:
            group = (first + start) // GROUP
            scale = tl.load(scales + group).to(tl.float32)
            if not UNIFORM:
                scale = tl.expand_dims(scale, 1 if SWAP else 0)
            scale *= tl.expand_dims(tl.load(token_scales + group), 0 if SWAP else 1)
            total += tl.dot(a, b, out_dtype=SUM).to(tl.float32) * scale
    product = (tl.trans(total) if SWAP else total).to(tl.float32)
    if GROUP == 0:
        product *= tl.load(token_scales)[:, None]
    return product
