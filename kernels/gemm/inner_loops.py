"""The inner loops that dense layers and experts share: rows of activations times rows of a weight.

A gated weight holds N gate rows and then N up rows. A program reads them interleaved, so that each gate lands in the
register beside its up value and the activation costs no extra pass.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.activation import apply_gate
from hocket.kernels.device.info import await_inputs
from hocket.kernels.device.loads import load_within


@triton.jit
def weight_rows(block: tensor, N: constexpr, BN: constexpr, GATE: constexpr) -> tensor:
    """Returns the indices of a block's BN weight rows. Past the end the last row repeats, so loads need no mask."""
    ROWS_PER_OUTPUT: constexpr = 1 if GATE is None else 2
    n = tl.arange(0, BN)
    outputs = block.to(tl.int64) * (BN // ROWS_PER_OUTPUT) + n // ROWS_PER_OUTPUT
    if constexpr(N * ROWS_PER_OUTPUT) % BN != 0:
        outputs = tl.minimum(outputs, N - 1)
    return outputs + n % ROWS_PER_OUTPUT * N


@triton.jit
def vector_product(
    x_row: tensor, w_rows: tensor, norm_weight: tensor, eps: tensor, K: constexpr, BK: constexpr, PDL: constexpr
) -> tensor:
    """Returns [1, BN]: one token times the weight rows at the pointers `w_rows` [BN].

    With `norm_weight`, RMSNorm is applied on the way. The first slice of weights is requested before the wait for the
    previous kernel, which keeps memory busy between kernels.
    """
    k = tl.arange(0, BK)[None, :]
    w = load_within(w_rows[:, None] + k, k, K, BK, ONCE=True)  # [BN, BK]
    await_inputs(PDL)
    acc = tl.zeros(w.shape, tl.float32)
    squares = tl.zeros((1, BK), tl.float32)
    for start in tl.static_range(0, K, BK):
        if start > 0:
            w = load_within(w_rows[:, None] + start + k, start + k, K, BK, ONCE=True)
        value = load_within(x_row + start + k, start + k, K, BK).to(tl.float32)
        if norm_weight is not None:
            squares += value * value
            value *= load_within(norm_weight + start + k, start + k, K, BK).to(tl.float32)
        acc += w.to(tl.float32) * value
    result = tl.sum(acc, 1)[None, :]
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares) / K + eps)
    return result


@triton.jit
def tile_product(x_rows: tensor, w_rows: tensor, K: constexpr, BK: constexpr) -> tensor:
    """Returns [BM, BN] from tensor cores, given pointers to the starts of BM tokens and of BN weight rows."""
    BM: constexpr = x_rows.shape[0]
    BN: constexpr = w_rows.shape[0]
    k = tl.arange(0, BK)
    # Hopper's matrix instruction wants 64 rows on its left, so with few tokens the weights go there.
    SWAP: constexpr = BM < 64 and BN >= 64
    if SWAP:
        left = w_rows[:, None] + k[None, :]
        right = x_rows[None, :] + k[:, None]
        acc = tl.zeros((BN, BM), tl.float32)
    else:
        left = x_rows[:, None] + k[None, :]
        right = w_rows[None, :] + k[:, None]
        acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        a = load_within(left + start, start + k[None, :], K, BK)
        b = load_within(right + start, start + k[:, None], K, BK)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def store_product(
    product: tensor,  # [BM, BN] float32
    out_rows: tensor,  # [BM, 1] pointers
    live: tensor,  # [BM, 1]: which of the rows exist
    block: tensor,
    scale: tensor,
    N: constexpr,
    GATE: constexpr,
    ADD: constexpr,
) -> None:
    """The epilogue: gates and scales a product, and writes it to the output or, with ADD, adds it."""
    if GATE is not None:
        gate, up = tl.split(tl.reshape(product, (product.shape[0], product.shape[1] // 2, 2)))
        result = apply_gate(gate, up, GATE) * scale
    else:
        result = product * scale
    columns = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    if ADD:
        result += tl.load(out_rows + columns, live & (columns < N), 0).to(tl.float32)
    tl.store(out_rows + columns, result, live & (columns < N))
