"""Looks up a step's embeddings from the token ids that are already on the device."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.paging import Tokens


@triton.jit
def _embed(
    ids: tensor, rows: tensor, positions: tensor, weight: tensor, out: tensor, ids_stride: tensor, scale: tensor,
    FIRST: constexpr, HELD: constexpr, N: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """One program: one token."""
    token, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(rows + token).to(tl.int64)
    local = tl.load(ids + row * ids_stride + tl.load(positions + token), row >= 0, -1).to(tl.int64) - FIRST
    value = tl.load(weight + local * N + n, (local >= 0) & (local < HELD) & (n < N), 0)
    tl.store(out + token * N + n, value.to(tl.float32) * scale, n < N)


def embed(ids: Tensor, tokens: Tokens, weight: Tensor, first: int, scale: float) -> Tensor:
    """`ids` is [rows, positions]. `weight` starts at token id `first`; other ids, and padding, give zeros.

    This is a step's first kernel and an ordinary launch, so whatever prepared the step has finished before any
    dependent launch behind it starts.
    """
    held, hidden = weight.shape
    out = weight.new_empty(len(tokens.rows), hidden)
    _embed[(len(out),)](
        ids, tokens.rows, tokens.positions, weight, out, ids.stride(0), scale,
        first, held, hidden, triton.next_power_of_2(hidden),
    )  # fmt: skip
    return out


def embed_twin(ids: Tensor, tokens: Tokens, weight: Tensor, first: int, scale: float) -> Tensor:
    local = ids[tokens.rows, tokens.positions] - first
    here = (tokens.rows >= 0) & (local >= 0) & (local < len(weight))
    return (weight[local * here] * scale).where(here[:, None], 0)
