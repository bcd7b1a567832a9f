"""Samples the target at every drafted position, and accepts drafts for as long as they equal its samples.

A position's noise does not depend on the drafts. So the accepted tokens, and the target's own token after them, are
exactly those that it would have sampled one at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.sampling import (
    ADJUSTED,
    INT_COLUMNS,
    NO_TOKEN,
    SamplingStates,
    append_torch,
    block_winners,
    overall_winner,
    pick_torch,
)

# These are reported in place of the token that would have followed a draft.
REJECTED = constexpr(-2)
NO_DRAFT = constexpr(-3)
_MAX_QUERIES = 16


class Verified(NamedTuple):
    """Where the results go. The first two have an entry for each row of logits."""

    sampled: Tensor  # Every row's token, which lies in the vocabulary even after a rejected draft.
    reported: Tensor  # The new tokens, with NO_TOKEN where a logit was not finite, and then REJECTED or NO_DRAFT.
    last_rows: Tensor  # [requests]: the row that gave each request its newest token.


@triton.jit(do_not_specialize=["queries"])
def _accept(
    # The fields of `BlockWinners`.
    best_scores: tensor, best_ids: tensor, finite: tensor,
    # The fields of `SamplingStates`.
    ints: tensor, counts: tensor, ids: tensor, ids_stride: tensor, lengths: tensor, num_drafts: tensor,
    slots: tensor, positions: tensor, forced: tensor, queries: tensor,
    # The fields of `Verified`.
    sampled: tensor, reported: tensor, last_rows: tensor,
    VOCAB: constexpr, NUM_BLOCKS: constexpr, BLOCK: constexpr, BQ: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one request."""
    request = tl.program_id(0)
    query = tl.arange(0, BQ)
    blocks = tl.arange(0, BLOCK)[None, :]
    await_inputs(PDL)
    slot = tl.load(slots + request).to(tl.int64)
    if slot >= 0:
        rows = request * queries + query
        is_row = query < queries
        entries = rows[:, None] * NUM_BLOCKS + blocks
        is_entry = is_row[:, None] & (blocks < NUM_BLOCKS)
        token_ids = overall_winner(best_scores, best_ids, entries, is_entry, VOCAB, AXIS=1)
        all_finite = tl.min(tl.load(finite + entries, is_entry, 1), 1) != 0

        # Row i samples the position of draft i.
        newest = tl.load(positions + request)
        own_drafts = tl.minimum(tl.load(num_drafts + slot), queries - 1)
        id_pointers = ids + slot * ids_stride + newest + 1 + query
        has_draft = query < own_drafts
        drafts = tl.load(id_pointers, has_draft, 0)
        if forced is None:
            agrees = has_draft & (token_ids == drafts)
        else:
            agrees = has_draft & (query < tl.load(forced + request))
            token_ids = tl.where(agrees, drafts, token_ids)
        num_accepted = tl.min(tl.where(agrees, BQ, query))
        is_new = query <= num_accepted
        checked = tl.where(all_finite, token_ids, NO_TOKEN)
        fate = tl.where(query <= own_drafts, REJECTED, NO_DRAFT)

        tl.debug_barrier()  # All threads have read the state before any changes it.
        tl.store(sampled + rows, token_ids, is_row)
        tl.store(reported + rows, tl.where(is_new, checked, fate), is_row)
        tl.store(last_rows + request, request * queries + num_accepted)
        tl.store(id_pointers, token_ids, is_new)
        tl.store(lengths + slot, newest + 1 + num_accepted)
        tl.store(num_drafts + slot, 0)
        if tl.load(ints + slot * INT_COLUMNS + ADJUSTED) != 0:
            tl.atomic_add(counts + slot * VOCAB + token_ids, 1, is_new, sem="relaxed")


def verify_drafts(
    logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, out: Verified, forced: Tensor | None = None
) -> None:
    """Each request has equally many rows of `logits`, from its newest token at `positions` on.

    With `forced`, each request accepts that many drafts whatever they are, which only benchmarks may ask for.
    """
    winners = block_winners(logits, state, slots, positions, check_finite=True)
    num_rows, num_blocks = winners.scores.shape
    _accept[(len(slots),)](
        best_scores=winners.scores, best_ids=winners.token_ids, finite=winners.finite,
        ints=state.ints, counts=state.counts, ids=state.ids, ids_stride=state.ids.stride(0),
        lengths=state.lengths, num_drafts=state.num_drafts,
        slots=slots, positions=positions, forced=forced, queries=num_rows // len(slots),
        sampled=out.sampled, reported=out.reported, last_rows=out.last_rows,
        VOCAB=logits.shape[1], NUM_BLOCKS=num_blocks, BLOCK=triton.next_power_of_2(num_blocks), BQ=_MAX_QUERIES,
        **dependent_launch(logits.device),
    )  # fmt: skip


def verify_drafts_torch(
    logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, out: Verified, forced: Tensor | None = None
) -> None:
    queries = len(logits) // len(slots)
    for request, (slot, newest) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        if slot < 0:
            continue
        first_row = request * queries
        num_drafts = min(int(state.num_drafts[slot]), queries - 1)
        drafts = state.ids[slot, newest + 1 : newest + 1 + num_drafts].tolist()
        new_tokens: list[int] = []
        for query in range(1 + num_drafts):
            row = first_row + query
            is_forced = forced is not None and query < min(num_drafts, int(forced[request]))
            token_id = drafts[query] if is_forced else pick_torch(logits[row], state, slot, newest, query)
            new_tokens.append(token_id)
            out.sampled[row] = token_id
            out.reported[row] = token_id if logits[row].isfinite().all() else NO_TOKEN.value
            agrees = is_forced if forced is not None else [token_id] == drafts[query : query + 1]
            if not agrees:
                break
        out.reported[first_row + len(new_tokens) : first_row + 1 + num_drafts] = REJECTED.value
        out.reported[first_row + 1 + num_drafts : first_row + queries] = NO_DRAFT.value
        out.last_rows[request] = first_row + len(new_tokens) - 1
        append_torch(state, slot, newest, new_tokens)
