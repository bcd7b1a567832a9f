"""The inner loops for quantized weights, which dense layers and experts share. quant/matrix.py describes the layout."""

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
    x_rows: tensor, norm_weight: tensor, k_start: tensor, squares: tensor, K: constexpr, BK: constexpr, SM: constexpr
) -> tuple[tensor, tensor]:
    """Loads eight inputs from `k_start` along a new last axis.

    With a norm, they are multiplied by its weight, and their squares are added to `squares`.
    """
    k = k_start[:, :, :, None] + tl.arange(0, 8)[None, None, None, :]
    value = widened(load_within(x_rows[None, :, None, None] + k, k, K, BK), SM)
    if norm_weight is not None:
        squares += tl.sum(value * value, 3)
        value *= widened(load_within(norm_weight + k, k, K, BK), SM)
    return value, squares


@triton.jit
def quantized_vector_product(
    x_rows: tensor,  # [vectors] pointers
    rows: tensor,  # [vectors, BN] indices of weight rows
    # The RMSNorm to apply on the way, if any.
    norm_weight: tensor,
    eps: tensor,
    # The weight, from `weight_arguments`.
    weight: tensor,
    scales: tensor,
    zeros: tensor,
    gains: tensor,
    CODE: constexpr,
    GROUP: constexpr,
    SPAN: constexpr,
    SM: constexpr,
    # Sizes.
    K: constexpr,
    BK: constexpr,
    PDL: constexpr,
) -> tensor:
    """Returns [vectors, BN]: each vector times its own weight rows.

    A thread takes a chunk of 32 nibbles, or of 8 bytes, from every row. It scales their sum rather than each weight.
    """
    WIDTH: constexpr = 32 if has_nibbles(CODE) else 8
    RUN: constexpr = min(WIDTH, 16 if GROUP == 16 else 32)  # weights that are scaled together
    # The axes are [chunks, vectors, BN]. Threads spread over the first ones, so each holds all of a vector's rows.
    chunk = tl.arange(0, BK // WIDTH)[:, None, None]
    thread_rows = rows[None, :, :]
    w_rows = weight + thread_rows[:, :, :, None] * row_words(K, CODE)
    acc = tl.zeros((chunk.shape[0], rows.shape[0], rows.shape[1]), tl.float32)
    squares = tl.zeros((chunk.shape[0], rows.shape[0], 1), tl.float32)
    for step in range((K + BK - 1) // BK):
        k_start = step * BK + chunk * WIDTH
        if WIDTH == 32:
            word_index = step * (BK // 8) + chunk[:, :, :, None] * 4 + tl.arange(0, 4)[None, None, None, :]
            word_pointers = w_rows.to(tl.pointer_type(tl.int32)) + word_index
            words = load_within(word_pointers, word_index, padded(K) // 8, BK // 8, ONCE=True)
        else:
            k = k_start[:, :, :, None] + tl.arange(0, 8)[None, None, None, :]
            words = load_bytes(w_rows, k, K, BK, ONCE=True)
            residuals = load_residuals(w_rows, k_start[:, :, :, None] // 8, K, BK, CODE)
        stored_scale, stored_zero = load_scales(scales, zeros, thread_rows, k_start, K, GROUP, SPAN)
        # The first weights are already on their way. In later steps the wait returns at once.
        await_inputs(PDL)
        for run_start in tl.static_range(0, WIDTH, RUN):
            planes: tl.tuple = ()
            for offset in tl.static_range(run_start, run_start + RUN, 8):
                value, squares = _eight_inputs(x_rows, norm_weight, k_start + offset, squares, K, BK, SM)
                planes = planes + (value,)  # noqa: RUF005 (Triton cannot unpack)
            if WIDTH == 32:
                products, input_sum = nibble_products(words, planes, run_start // 8, CODE, SM)
            else:
                products = tl.sum(byte_values(words, residuals, CODE, SM) * value, 3)
                input_sum = tl.sum(value, 3)
            if run_start > 0:
                stored_scale, stored_zero = load_scales(scales, zeros, thread_rows, k_start + run_start, K, GROUP, SPAN)
            scale, zero, bias = decode_scales(stored_scale, stored_zero, CODE, SM)
            if CODE == "int4" or zeros is not None:
                products -= zero * input_sum
            acc += scale * products
            if len(stored_zero.shape) > 0 and stored_zero.dtype != tl.uint8:  # Float zeros are added after the scale.
                acc += bias * input_sum
    result = tl.sum(acc, 0)
    if gains is not None:
        result *= tl.load(gains + rows)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares, 0) / K + eps)
    return result


@triton.jit
def _wait_for_dot(acc: tensor, SM: constexpr) -> tensor:
    """Waits for a product. Triton 3.6 would let it run on while the next slice is unpacked into its registers."""
    if SM == 90:
        acc = tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@triton.jit
def quantized_tile_product(
    # The activations. With `x_scales`, these are the codes and scales of a `QuantizedActivations`.
    x: tensor,
    x_scales: tensor,
    x_scale_stride: tensor,  # the distance between a token's scales for consecutive groups
    # What to multiply.
    tokens: tensor,  # [BM] indices
    rows: tensor,  # [BN] indices
    k_start: tensor,
    # The weight, from `weight_arguments`.
    weight: tensor,
    scales: tensor,
    zeros: tensor,
    gains: tensor,
    CODE: constexpr,
    GROUP: constexpr,
    SPAN: constexpr,
    SM: constexpr,
    # Sizes.
    K: constexpr,
    DEPTH: constexpr,
    X_STRIDE: constexpr,
    BK: constexpr,
    STAGES: constexpr,
) -> tensor:
    """Returns [BM, BN] from tensor cores, summed over DEPTH of the K columns from `k_start`."""
    x_rows = x + tokens * X_STRIDE
    if x_scales is None:
        # Only the left operand can come from registers, so the weights go there.
        acc = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
        for step in range(tl.cdiv(DEPTH, BK)):
            start = k_start + step * BK
            k = start + tl.arange(0, BK)[:, None]
            a = load_within(x_rows[None, :] + k, k, K, BK)
            w = unpack_tile(weight, scales, zeros, rows, start, K, BK, a.dtype, CODE, GROUP, SPAN, SM)
            acc = tl.dot(w, a, acc, input_precision="ieee")
            acc = _wait_for_dot(acc, SM)
        product = tl.trans(acc)
    else:
        product = _eight_bit_product(
            x_rows=x_rows,
            x_scales=x_scales + tokens,
            x_scale_stride=x_scale_stride,
            rows=rows,
            k_start=k_start,
            weight=weight,
            scales=scales,
            CODE=CODE,
            GROUP=GROUP,
            SPAN=SPAN,
            K=K,
            DEPTH=DEPTH,
            BK=BK,
            STAGES=STAGES,
        )
    if gains is not None:
        product *= tl.load(gains + rows)[None, :]
    return product


@triton.jit
def _eight_bit_product(
    x_rows: tensor,  # [BM] pointers to the tokens' codes
    x_scales: tensor,  # [BM] pointers to the tokens' first scales
    x_scale_stride: tensor,
    rows: tensor,  # [BN] consecutive indices
    k_start: tensor,
    # The weight.
    weight: tensor,
    scales: tensor,
    CODE: constexpr,
    GROUP: constexpr,
    SPAN: constexpr,
    # Sizes.
    K: constexpr,
    DEPTH: constexpr,
    BK: constexpr,
    STAGES: constexpr,
) -> tensor:
    """Multiplies 8-bit codes. Tensor cores add FP8 products with few bits, so each slice's sum moves to float32."""
    BM: constexpr = x_rows.shape[0]
    BN: constexpr = rows.shape[0]
    SWAP: constexpr = BM < 64  # whether the weights are the left operand
    SHARED_SCALES: constexpr = constexpr(SPAN) % BN == 0  # whether all rows have the same scales
    CODE_DTYPE: constexpr = tl.int8 if CODE == "i8" else tl.float8e4nv
    DOT_DTYPE: constexpr = tl.int32 if CODE == "i8" else tl.float32
    SLICE: constexpr = GROUP if GROUP > 0 and GROUP < BK else BK
    k = k_start + tl.arange(0, SLICE)
    w_rows = weight + rows * padded(K)
    left = (w_rows if SWAP else x_rows).to(tl.pointer_type(CODE_DTYPE))
    right = (x_rows if SWAP else w_rows).to(tl.pointer_type(CODE_DTYPE))
    acc = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32 if GROUP > 0 else DOT_DTYPE)
    if GROUP > 0:
        scale_rows = tl.min(rows) if SHARED_SCALES else rows
        scales += scale_rows // SPAN * tl.cdiv(K, GROUP)
    for start in tl.range(0, DEPTH, SLICE, num_stages=STAGES, loop_unroll_factor=BK // SLICE):
        a = load_bytes(left[:, None], start + k[None, :], K, SLICE, ONCE=False)
        b = load_bytes(right[None, :], start + k[:, None], K, SLICE, ONCE=False)
        if GROUP == 0:
            acc = tl.dot(a, b, acc, max_num_imprecise_acc=min(BK, 128), out_dtype=DOT_DTYPE)
        else:
            group = (k_start + start) // GROUP
            scale = tl.load(scales + group).to(tl.float32)
            if not SHARED_SCALES:
                scale = tl.expand_dims(scale, 1 if SWAP else 0)
            x_scale = tl.load(x_scales + group * x_scale_stride)
            scale *= tl.expand_dims(x_scale, 0 if SWAP else 1)
            acc += tl.dot(a, b, out_dtype=DOT_DTYPE).to(tl.float32) * scale
    if SWAP:
        acc = tl.trans(acc)
    product = acc.to(tl.float32)
    if GROUP == 0:
        product *= tl.load(x_scales)[:, None]
    return product
