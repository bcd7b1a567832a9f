"""Writes the mask tokens that a block drafter reads after each request's newest token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.kv_cache.layout import Tokens


@triton.jit
def _write_masks(
    ids: tensor, ids_stride: tensor, slots: tensor, positions: tensor,
    MASK_TOKEN_ID: constexpr, BLOCK_SIZE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """One program: one request's block."""
    anchor = tl.program_id(0) * BLOCK_SIZE
    slot = tl.load(slots + anchor).to(tl.int64)
    offsets = tl.arange(0, LANES)
    is_mask = (slot >= 0) & (offsets > 0) & (offsets < BLOCK_SIZE)
    block_positions = tl.load(positions + anchor + offsets, is_mask, 0)
    tl.store(ids + slot * ids_stride + block_positions, MASK_TOKEN_ID, is_mask)


def write_masks(ids: Tensor, tokens: Tokens, block_size: int, mask_token_id: int) -> None:
    """`tokens` has a block for each request. All of a block's `ids` but the first become the mask token.

    This is an ordinary launch, since the kernel before it writes the positions.
    """
    _write_masks[(len(tokens.slots) // block_size,)](
        ids=ids, ids_stride=ids.stride(0), slots=tokens.slots, positions=tokens.positions,
        MASK_TOKEN_ID=mask_token_id, BLOCK_SIZE=block_size, LANES=triton.next_power_of_2(block_size), num_warps=1,
    )  # fmt: skip


def write_masks_torch(ids: Tensor, tokens: Tokens, block_size: int, mask_token_id: int) -> None:
    slots = tokens.slots.view(-1, block_size)[:, 1:]
    positions = tokens.positions.view(-1, block_size)[:, 1:]
    is_token = slots >= 0
    ids[slots[is_token], positions[is_token]] = mask_token_id
