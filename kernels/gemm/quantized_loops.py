"""The inner loops for quantized weights, which dense layers and experts share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs
from hocket.kernels.device.loads import load_within
from hocket.kernels.gemm.four_bit_gemv import nibble_products
from hocket.kernels.quant.codes import byte_values, has_nibbles, load_bytes, load_residuals, padded, row_words, widened
from hocket.kernels.quant.scales import decode_scales, load_scales
from hocket.kernels.quant.unpacking import unpack_tile


@triton.jit
def _eight_inputs(
    x: tensor, norm: tensor, first: tensor, squares: tensor, K: constexpr, BK: constexpr, SM: constexpr
) -> tuple[tensor, tensor]:
    """Along a new last axis, times the norm's gains if there are any. Their squares are then added to `squares`."""
    k = first[:, :, :, None] + tl.arange(0, 8)[None, None, None, :]
    value = widened(load_within(x[None, :, None, None] + k, k, K, BK), SM)
    if norm is not None:
        squares += tl.sum(value * value, 3)
        value *= widened(load_within(norm + k, k, K, BK), SM)
    return value, squares


@triton.jit
def packed_vector_product(
    x: tensor, weight: tensor, scales: tensor, zeros: tensor, gains: tensor, rows: tensor, norm: tensor, eps: tensor,
    K: constexpr, BK: constexpr, CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr, PDL: constexpr,
) -> tensor:  # fmt: skip
    """[BT, BN]: the BT vectors at `x`, normalized on the way if `norm` is given, each times its own `rows`.

    A thread takes a chunk of nibbles, or 8 bytes, from every row, and scales their sum rather than each weight.
    """
    WIDTH: constexpr = 32 if has_nibbles(CODE) else 8
    RUN: constexpr = min(WIDTH, 16 if GROUP == 16 else 32)  # weights that are scaled together
    chunk = tl.arange(0, BK // WIDTH)[:, None, None]
    mine = rows[None, :, :]  # Threads spread over the first axes, so each holds all of a vector's rows.
    row = weight + mine[:, :, :, None] * row_words(K, CODE)
    total = tl.zeros((chunk.shape[0], rows.shape[0], rows.shape[1]), tl.float32)
    squares = tl.zeros((chunk.shape[0], rows.shape[0], 1), tl.float32)
    for step in range((K + BK - 1) // BK):
        first = step * BK + chunk * WIDTH
        if WIDTH == 32:
            at = step * (BK // 8) + chunk[:, :, :, None] * 4 + tl.arange(0, 4)[None, None, None, :]
            words = load_within(row.to(tl.pointer_type(tl.int32)) + at, at, padded(K) // 8, BK // 8, True)
        else:
            words = load_bytes(row, first[:, :, :, None] + tl.arange(0, 8)[None, None, None, :], K, BK, True)
            residuals = load_residuals(row, first[:, :, :, None] // 8, K, BK, CODE)
        stored = load_scales(scales, zeros, mine, first, K, GROUP, SPAN)
        await_inputs(PDL)  # with the first weights on their way; later it returns at once
        for part in tl.static_range(0, WIDTH, RUN):
            planes: tl.tuple = ()
            for offset in tl.static_range(part, part + RUN, 8):
                value, squares = _eight_inputs(x, norm, first + offset, squares, K, BK, SM)
                planes = planes + (value,)  # noqa: RUF005 (Triton cannot unpack)
            if WIDTH == 32:
                products, inputs = nibble_products(words, planes, part // 8, CODE, SM)
            else:
                products, inputs = tl.sum(byte_values(words, residuals, CODE, SM) * value, 3), tl.sum(value, 3)
            if part > 0:
                stored = load_scales(scales, zeros, mine, first + part, K, GROUP, SPAN)
            scale, zero, bias = decode_scales(stored[0], stored[1], CODE, SM)
            total += scale * (products - zero * inputs if CODE == "int4" or zeros is not None else products)
            if len(stored[1].shape) > 0 and stored[1].dtype != tl.uint8:
                total += bias * inputs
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
    x: tensor, x_scales: tensor, room: tensor, tokens: tensor,
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor, rows: tensor, first: tensor,
    K: constexpr, DEPTH: constexpr, STRIDE: constexpr, BK: constexpr, STAGES: constexpr,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr,
) -> tensor:  # fmt: skip
    """[BM, BN] on tensor cores, over DEPTH columns from `first`. With scales, `x` is a `Rounded` of `room`."""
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
        product = _eight_bit_product(
            starts, x_scales + tokens, room, weight, scales, rows, first, K, DEPTH, BK, STAGES, CODE, GROUP, SPAN
        )
    if gains is not None:
        product *= tl.load(gains + rows)[None, :]
    return product


@triton.jit
def _eight_bit_product(
    tokens: tensor, token_scales: tensor, room: tensor, weight: tensor, scales: tensor, rows: tensor, first: tensor,
    K: constexpr, DEPTH: constexpr, BK: constexpr, STAGES: constexpr,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr,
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
            scale *= tl.expand_dims(tl.load(token_scales + group * room), 0 if SWAP else 1)
            total += tl.dot(a, b, out_dtype=SUM).to(tl.float32) * scale
    product = (tl.trans(total) if SWAP else total).to(tl.float32)
    if GROUP == 0:
        product *= tl.load(token_scales)[:, None]
    return product
