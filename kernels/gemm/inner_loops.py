"""The inner loops that dense layers and experts share: rows of activations times rows of a weight.

A gated weight holds N gate rows and then N up rows. A program reads them interleaved, so that each gate lands in the
register beside its up and the activation costs no extra pass.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from hocket.kernels.activation import apply_gate
from hocket.kernels.device.info import await_inputs
from hocket.kernels.device.loads import load_within


@triton.jit
def weight_rows(block: tensor, N: constexpr, BN: constexpr, GATE: constexpr) -> tensor:
    """The BN weight rows of a block that starts within them. Past the end the last repeats, which spares a mask."""
    HALVES: constexpr = 1 if GATE is None else 2
    n = tl.arange(0, BN)
    rows = block.to(tl.int64) * (BN // HALVES) + n // HALVES
    if constexpr(N * HALVES) % BN != 0:
        rows = tl.minimum(rows, N - 1)
    return rows + n % HALVES * N


@triton.jit
def vector_product(
    x: tensor, rows: tensor, norm: tensor, eps: tensor, K: constexpr, BK: constexpr, PDL: constexpr
) -> tensor:
    """[1, BN]: one token, normalized on the way if `norm` is given, times the rows that `rows` points to.

    The first slice of weights is on its way before the wait, which keeps memory busy between kernels.
    """
    k = tl.arange(0, BK)[None, :]
    w = load_within(rows[:, None] + k, k, K, BK, True)
    await_inputs(PDL)
    total = tl.zeros(w.shape, tl.float32)
    squares = tl.zeros((1, BK), tl.float32)
    for start in tl.static_range(0, K, BK):
        if start > 0:
            w = load_within(rows[:, None] + start + k, start + k, K, BK, True)
        value = load_within(x + start + k, start + k, K, BK).to(tl.float32)
        if norm is not None:
            squares += value * value
            value *= load_within(norm + start + k, start + k, K, BK).to(tl.float32)
        total += w.to(tl.float32) * value
    result = tl.sum(total, 1)[None, :]
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares) / K + eps)
    return result


@triton.jit
def tile_product(tokens: tensor, rows: tensor, K: constexpr, BK: constexpr) -> tensor:
    """[BM, BN] on tensor cores, from pointers to the starts of BM tokens and BN weight rows."""
    BM: constexpr = tokens.shape[0]
    BN: constexpr = rows.shape[0]
    k = tl.arange(0, BK)
    # Hopper's matrix instruction wants 64 rows on its left, so with few tokens the weights go there.
    SWAP: constexpr = BM < 64 and BN >= 64
    if SWAP:
        left, right = rows[:, None] + k[None, :], tokens[None, :] + k[:, None]
        total = tl.zeros((BN, BM), tl.float32)
    else:
        left, right = tokens[:, None] + k[None, :], rows[None, :] + k[:, None]
        total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        a = load_within(left + start, start + k[None, :], K, BK)
        b = load_within(right + start, start + k[:, None], K, BK)
        total = tl.dot(a, b, total, input_precision="ieee")
    if SWAP:
        total = tl.trans(total)
    return total


@triton.jit
def store_product(
    product: tensor, out: tensor, live: tensor, block: tensor, scale: tensor,
    N: constexpr, GATE: constexpr, ADD: constexpr,
) -> None:  # fmt: skip
    """The epilogue: gates and scales a [BM, BN] product, and writes or adds it to the live rows at `out` [BM, 1]."""
    if GATE is not None:
        gate, up = tl.split(tl.reshape(product, (product.shape[0], product.shape[1] // 2, 2)))
        result = apply_gate(gate, up, GATE) * scale
    else:
        result = product * scale
    n = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    if ADD:
        result += tl.load(out + n, live & (n < N), 0).to(tl.float32)
    tl.store(out + n, result, live & (n < N))
