"""Drafts by prompt lookup: finds a request's last tokens earlier in its text, and proposes what followed them there.

The longest match wins, and of equally long ones the latest. If what followed it runs into the end of the text, the
drafts go on with the same period.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.sampling import SamplingStates

_BLOCK = 4096
_MAX_DRAFTS = 16


@triton.jit(do_not_specialize=["wanted", "lookup_min", "lookup_max"])
def _ngram_lookup(
    ids: tensor, ids_stride: tensor, lengths: tensor, num_drafts: tensor, slots: tensor,
    wanted: tensor, lookup_min: tensor, lookup_max: tensor,
    BLOCK: constexpr, BD: constexpr,
) -> None:  # fmt: skip
    """One program: one request."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    if slot >= 0:
        ids += slot * ids_stride
        newest = tl.load(lengths + slot)
        newest_id = tl.load(ids + newest)
        best_length = 0
        best_end = 0
        for start in range(0, newest, BLOCK):
            ends = start + tl.arange(0, BLOCK)  # Each is the position of a match's last token.
            matches = tl.load(ids + ends, ends < newest, -1) == newest_id
            match_length = 0
            last_end = tl.max(tl.where(matches, ends, -1))
            while (last_end >= 0) & (match_length < lookup_max):
                match_length += 1
                if match_length >= best_length:
                    best_length = match_length
                    best_end = last_end
                wanted_id = tl.load(ids + newest - match_length)
                matches = tl.load(ids + ends - match_length, matches & (ends >= match_length), -1) == wanted_id
                last_end = tl.max(tl.where(matches, ends, -1))

        if best_length >= lookup_min:
            index = tl.arange(0, BD)
            drafts = tl.load(ids + best_end + 1 + index % (newest - best_end))
            tl.store(ids + newest + 1 + index, drafts, index < wanted)
            tl.store(num_drafts + slot, wanted)


def ngram_lookup(state: SamplingStates, slots: Tensor, num_drafts: int, lookup_min: int, lookup_max: int) -> None:
    """Gives `num_drafts` drafts to each request whose last `lookup_min` tokens have appeared before."""
    _ngram_lookup[(len(slots),)](
        ids=state.ids, ids_stride=state.ids.stride(0), lengths=state.lengths, num_drafts=state.num_drafts, slots=slots,
        wanted=num_drafts, lookup_min=lookup_min, lookup_max=lookup_max,
        BLOCK=min(_BLOCK, triton.next_power_of_2(state.ids.shape[1])), BD=_MAX_DRAFTS, num_warps=8,
    )  # fmt: skip


def ngram_lookup_torch(state: SamplingStates, slots: Tensor, num_drafts: int, lookup_min: int, lookup_max: int) -> None:
    for slot in slots[slots >= 0].tolist():
        newest = int(state.lengths[slot])
        text = state.ids[slot, : newest + 1]
        for length in range(min(lookup_max, newest), lookup_min - 1, -1):
            starts = (text[:-1].unfold(0, length, 1) == text[-length:]).all(1).nonzero()
            if len(starts):
                continuation = text[int(starts[-1]) + length :]
                drafts = continuation[:num_drafts].repeat(num_drafts)[:num_drafts]
                state.ids[slot, newest + 1 : newest + 1 + num_drafts] = drafts
                state.num_drafts[slot] = num_drafts
                break
