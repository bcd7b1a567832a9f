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
    ids: tensor, ids_stride: tensor, slots: tensor, positions: tensor, out: tensor, scale: tensor,
    # This rank holds NUM_IDS rows of the embedding, from token id FIRST_ID on.
    FIRST_ID: constexpr, NUM_IDS: constexpr, HIDDEN: constexpr, BLOCK: constexpr,
    # From `weight_arguments`.
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr,
) -> None:  # fmt: skip
    """One program: one token."""
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK)
    slot = tl.load(slots + token).to(tl.int64)
    request_ids = ids + slot * ids_stride
    token_id = tl.load(request_ids + tl.load(positions + token), slot >= 0, -1).to(tl.int64)
    row = token_id - FIRST_ID
    is_local = (row >= 0) & (row < NUM_IDS)
    if CODE is None:
        value = tl.load(weight + row * HIDDEN + dims, is_local & (dims < HIDDEN), 0)
    else:
        rows = tl.where(is_local, row, 0) + tl.arange(0, 1)
        tile = unpack_tile(weight, scales, zeros, rows, 0, HIDDEN, BLOCK, tl.float32, CODE, GROUP, SPAN, SM)
        value = tl.reshape(tile, BLOCK)
        if gains is not None:
            value *= tl.load(gains + rows)
        value = tl.where(is_local, value, 0)
    tl.store(out + token * HIDDEN + dims, value.to(tl.float32) * scale, dims < HIDDEN)


def embed(ids: Tensor, tokens: Tokens, weight: Weight, first: int, scale: float) -> Tensor:
    """`ids` is [slots, positions]. `weight` starts at token id `first`. Other ids, and padding, give zeros.

    This is a step's first kernel and an ordinary launch, so whatever prepared the step has finished before any
    dependent launch behind it starts.
    """
    num_ids, hidden_size = weight.shape
    num_tokens = len(tokens.slots)
    out = torch.empty(num_tokens, hidden_size, dtype=weight.dtype, device=ids.device)
    block = max(CHUNK, triton.next_power_of_2(hidden_size))
    _embed[(num_tokens,)](
        ids=ids, ids_stride=ids.stride(0), slots=tokens.slots, positions=tokens.positions, out=out, scale=scale,
        FIRST_ID=first, NUM_IDS=num_ids, HIDDEN=hidden_size, BLOCK=block, **weight_arguments(weight),
    )  # fmt: skip
    return out


def embed_torch(ids: Tensor, tokens: Tokens, weight: Weight, first: int, scale: float) -> Tensor:
    rows = ids[tokens.slots, tokens.positions] - first
    is_local = (tokens.slots >= 0) & (rows >= 0) & (rows < len(weight))
    embeddings = dense_weight(weight, weight.dtype)[rows.where(is_local, 0)]
    return (embeddings * scale).where(is_local[:, None], 0)
