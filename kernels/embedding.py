"""Looks up a step's embeddings from the token ids that are already on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.quant.matrix import CHUNK, Weight, dense_weight, weight_arguments
from hocket.kernels.quant.unpacking import unpack_tile


@triton.jit
def _embed(
    ids: tensor, rows: tensor, positions: tensor, out: tensor, ids_stride: tensor, scale: tensor,
    FIRST: constexpr, HELD: constexpr, N: constexpr, BLOCK: constexpr,
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr,
) -> None:  # fmt: skip
    """One program: one token."""
    token, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(rows + token).to(tl.int64)
    local = tl.load(ids + row * ids_stride + tl.load(positions + token), row >= 0, -1).to(tl.int64) - FIRST
    here = (local >= 0) & (local < HELD)
    if CODE is None:
        value = tl.load(weight + local * N + n, here & (n < N), 0)
    else:
        at = tl.where(here, local, 0) + tl.arange(0, 1)
        value = tl.reshape(
            unpack_tile(weight, scales, zeros, at, 0, N, BLOCK, tl.float32, CODE, GROUP, SPAN, SM), BLOCK
        )
        value = tl.where(here, value if gains is None else value * tl.load(gains + at), 0)
    tl.store(out + token * N + n, value.to(tl.float32) * scale, n < N)


def embed(ids: Tensor, tokens: Tokens, weight: Weight, first: int, scale: float) -> Tensor:
    """`ids` is [rows, positions]. `weight` starts at token id `first`; other ids, and padding, give zeros.

    This is a step's first kernel and an ordinary launch, so whatever prepared the step has finished before any
    dependent launch behind it starts.
    """
    held, hidden = weight.shape
    out = torch.empty(len(tokens.slots), hidden, dtype=weight.dtype, device=ids.device)
    _embed[(len(out),)](
        ids, tokens.slots, tokens.positions, out, ids.stride(0), scale,
        first, held, hidden, max(CHUNK, triton.next_power_of_2(hidden)), **weight_arguments(weight),
    )  # fmt: skip
    return out


def embed_torch(ids: Tensor, tokens: Tokens, weight: Weight, first: int, scale: float) -> Tensor:
    local = ids[tokens.slots, tokens.positions] - first
    here = (tokens.slots >= 0) & (local >= 0) & (local < len(weight))
    return (dense_weight(weight, weight.dtype)[local * here] * scale).where(here[:, None], 0)
