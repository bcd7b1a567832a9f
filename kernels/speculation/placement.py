"""Moves a step's decoding requests to their true positions, which only the device knows.

The controller schedules a step before it has heard how many drafts the step before it accepted. So the positions that
it sends for a request that has sampled are lower bounds.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import SPLIT_COLUMNS, SPLIT_CONTEXT_LEN, SPLIT_COUNT, SPLIT_SLOT

_BLOCK = 256


class Placed(NamedTuple):
    """The parts of an uploaded step that hold positions, each with the slots that they belong to."""

    slots: Tensor  # [tokens]
    positions: Tensor
    splits: Tensor  # [n, SPLIT_COLUMNS]
    sample_slots: Tensor  # [requests]
    sample_positions: Tensor
    queries: int  # A decoding request has this many tokens.


@triton.jit(do_not_specialize=["num_tokens", "num_splits", "num_samples", "queries", "offset"])
def _place_tokens(
    lengths: tensor, offset: tensor,
    # The fields of `Placed`.
    slots: tensor, positions: tensor, num_tokens: tensor, splits: tensor, num_splits: tensor,
    sample_slots: tensor, sample_positions: tensor, num_samples: tensor, queries: tensor,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """One program: BLOCK rows of each of the three lists."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)

    token_slots = tl.load(slots + rows, rows < num_tokens, -1)
    token_lengths = tl.load(lengths + token_slots, token_slots >= 0, 0)
    tl.store(positions + rows, token_lengths + offset + rows % queries, token_lengths > 0)

    work = splits + rows * SPLIT_COLUMNS
    is_split = tl.load(work + SPLIT_COUNT, rows < num_splits, 0) > 0
    split_lengths = tl.load(lengths + tl.load(work + SPLIT_SLOT, is_split, 0), is_split, 0)
    tl.store(work + SPLIT_CONTEXT_LEN, split_lengths + offset + queries, split_lengths > 0)

    request_slots = tl.load(sample_slots + rows, rows < num_samples, -1)
    request_lengths = tl.load(lengths + request_slots, request_slots >= 0, 0)
    tl.store(sample_positions + rows, request_lengths, request_lengths > 0)


def place_tokens(lengths: Tensor, batch: Placed, offset: int) -> None:
    """Puts each request's first token `offset` positions after its newest, if `lengths` says that it has sampled.

    Its sample position becomes that of its newest token. Kernels read positions before they wait for their inputs, so
    the next launch must be an ordinary one, as this is.
    """
    num_rows = max(len(batch.slots), len(batch.splits), len(batch.sample_slots))
    _place_tokens[(triton.cdiv(num_rows, _BLOCK),)](
        lengths=lengths, offset=offset,
        slots=batch.slots, positions=batch.positions, num_tokens=len(batch.slots),
        splits=batch.splits, num_splits=len(batch.splits),
        sample_slots=batch.sample_slots, sample_positions=batch.sample_positions, num_samples=len(batch.sample_slots),
        queries=batch.queries, BLOCK=_BLOCK,
    )  # fmt: skip


def place_tokens_torch(lengths: Tensor, batch: Placed, offset: int) -> None:
    known = lengths.tolist()
    for token, slot in enumerate(batch.slots.tolist()):
        if slot >= 0 and known[slot]:
            batch.positions[token] = known[slot] + offset + token % batch.queries
    for row, split in enumerate(batch.splits.tolist()):
        length = known[split[SPLIT_SLOT.value]]
        if split[SPLIT_COUNT.value] and length:
            batch.splits[row, SPLIT_CONTEXT_LEN.value] = length + offset + batch.queries
    for request, slot in enumerate(batch.sample_slots.tolist()):
        if slot >= 0 and known[slot]:
            batch.sample_positions[request] = known[slot]
