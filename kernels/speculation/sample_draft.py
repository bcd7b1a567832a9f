"""Samples a draft with the noise, the penalties and the filters that the target will use at its position.

A drafter that is near its target then agrees with it at any temperature, and not only on its likeliest token.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.sampling import SamplingStates, block_winners, overall_winner, pick_torch


@triton.jit(do_not_specialize=["index"])
def _store_draft(
    best_scores: tensor, best_ids: tensor,
    ids: tensor, ids_stride: tensor, num_drafts: tensor,
    slots: tensor, positions: tensor, index: tensor, out: tensor,
    VOCAB: constexpr, NUM_BLOCKS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one request's winner, stored as its draft number `index`."""
    request = tl.program_id(0)
    blocks = tl.arange(0, BLOCK)
    await_inputs(PDL)
    slot = tl.load(slots + request).to(tl.int64)
    is_request = slot >= 0
    is_entry = is_request & (blocks < NUM_BLOCKS)
    token_id = overall_winner(best_scores, best_ids, request * NUM_BLOCKS + blocks, is_entry, VOCAB, AXIS=0)
    position = tl.load(positions + request) + 1 + index
    tl.store(out + request, tl.where(is_request, token_id, 0))
    tl.store(ids + slot * ids_stride + position, token_id, is_request)
    tl.store(num_drafts + slot, index + 1, is_request)


def sample_draft(logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, index: int) -> Tensor:
    """Samples draft number `index` after each request's newest token at `positions`. Padding gets the token 0.

    Grammar masks do not apply, because the front end computes them from the drafts.
    """
    winners = block_winners(logits, state, slots, positions, check_finite=False, first_draft=index, masked=False)
    num_requests, num_blocks = winners.scores.shape
    out = state.ids.new_empty(num_requests)
    _store_draft[(num_requests,)](
        best_scores=winners.scores, best_ids=winners.token_ids,
        ids=state.ids, ids_stride=state.ids.stride(0), num_drafts=state.num_drafts,
        slots=slots, positions=positions, index=index, out=out,
        VOCAB=logits.shape[1], NUM_BLOCKS=num_blocks, BLOCK=triton.next_power_of_2(num_blocks),
        num_warps=1, **dependent_launch(logits.device),
    )  # fmt: skip
    return out


def sample_draft_torch(logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, index: int) -> Tensor:
    out = state.ids.new_zeros(len(slots))
    for request, (slot, newest) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        if slot >= 0:
            token_id = pick_torch(logits[request], state, slot, newest, index, masked=False)
            out[request] = token_id
            state.ids[slot, newest + 1 + index] = token_id
            state.num_drafts[slot] = index + 1
    return out
