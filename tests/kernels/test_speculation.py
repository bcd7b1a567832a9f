"""The kernels that place, verify, sample and look up drafts."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hocket.kernels.attention.work import SPLIT_CONTEXT_LEN, SPLIT_COUNT, SPLIT_SLOT
from hocket.kernels.sampling import NO_TOKEN, sample_torch
from hocket.kernels.speculation import ngram, verify
from hocket.kernels.speculation.placement import place_tokens, place_tokens_torch
from hocket.kernels.speculation.sample_draft import sample_draft, sample_draft_torch
from hocket.runtime.protocol.worker_messages import NO_DRAFT, NOT_FINITE, REJECTED, NewSlot, Sampling, StepPlan
from hocket.workers.runners.batch import Batcher
from hocket.workers.runners.request_states import RequestStates
from support.tensors import DEVICE, ints, on_gpu, randn

HISTORY = [1, 2, 2, 3]
NEWEST = len(HISTORY) - 1
DRAFTS = 3
SETTINGS = [
    dict(),
    dict(temperature=1.0),
    dict(frequency_penalty=9.0, repetition_penalty=1.5),
    dict(temperature=0.7, top_k=5, presence_penalty=9.0),
    dict(logit_bias={7: 30.0}, min_tokens=5, stop_token_ids=frozenset([7])),
]
SLOTS = [*range(len(SETTINGS)), -1]


def requests_with(vocab_size, all_settings=SETTINGS):
    requests = RequestStates(len(all_settings), 16, 16, vocab_size, DEVICE, max_drafts=DRAFTS)
    requests.sampling.counts.zero_()
    new = [NewSlot(i, HISTORY, 1, Sampling(noise_key=(i, -i), **each)) for i, each in enumerate(all_settings)]
    requests.apply(StepPlan([], [], [], [], new))
    return requests


def peaked_logits(vocab_size):
    """[requests, positions, vocabulary]. Every position favours the same token, so that penalties must count drafts."""
    logits = randn(len(SLOTS), 1 + DRAFTS, vocab_size, dtype=torch.float32)
    logits[:, :, 20] += 7
    return logits


def one_at_a_time(logits):
    """The state after plain sampling at each position in turn."""
    state = requests_with(logits.shape[2]).sampling
    for index, position_logits in enumerate(logits.unbind(1)):
        sample_torch(position_logits, state, ints(SLOTS), ints([NEWEST + index] * len(SLOTS)), ints(SLOTS))
    return state.ids[:, NEWEST + 1 : NEWEST + 2 + DRAFTS].tolist()


def verified(kernel, logits, state, forced=None):
    num_requests, queries, _ = logits.shape
    out = verify.Verified(*(ints([0] * count) for count in (num_requests * queries,) * 2 + (num_requests,)))
    slots = ints([*range(num_requests - 1), -1])
    kernel(logits.flatten(0, 1), state, slots, ints([NEWEST] * num_requests), out, forced)
    return out.reported.view(num_requests, queries)[:-1].tolist(), out.last_rows[:-1].tolist()


def test_the_kernels_codes_are_the_protocols():
    assert (NO_TOKEN.value, verify.REJECTED.value, verify.NO_DRAFT.value) == (NOT_FINITE, REJECTED, NO_DRAFT)


@pytest.mark.parametrize("kernel", [verify.verify_drafts, verify.verify_drafts_torch])
@pytest.mark.parametrize("vocab_size", [61, on_gpu(151936)])
def test_drafts_are_accepted_while_they_are_what_plain_sampling_gives(kernel, vocab_size):
    logits = peaked_logits(vocab_size)
    plain = one_at_a_time(logits)
    state = requests_with(vocab_size).sampling
    state.ids[:, NEWEST + 1 : NEWEST + 1 + DRAFTS] = ints(plain)[:, :DRAFTS]
    state.num_drafts[:] = ints([3, 1, 3, 3, 3])
    state.ids[0, NEWEST + 1] += 1
    state.ids[3, NEWEST + 3] += 1
    counts_before = state.counts.clone()

    reported, last_rows = verified(kernel, logits, state)
    num_new = [1, 2, 4, 3, 4]
    fates = [[REJECTED] * 3, [NO_DRAFT] * 2, [], [REJECTED], []]
    assert reported == [tokens[:count] + fate for tokens, count, fate in zip(plain, num_new, fates, strict=True)]
    assert last_rows == [0, 5, 11, 14, 19]
    assert state.lengths.tolist() == [NEWEST + count for count in num_new] and not state.num_drafts.any()
    for slot, count in enumerate(num_new):
        assert state.ids[slot, NEWEST + 1 :][:count].tolist() == plain[slot][:count]
    assert (state.counts - counts_before).sum(1).tolist() == [0, 0, 4, 3, 4]


@pytest.mark.parametrize("kernel", [verify.verify_drafts, verify.verify_drafts_torch])
def test_masks_forcing_and_nans_apply_to_their_own_positions(kernel):
    def only(token):
        return np.packbits(np.arange(64) == token, bitorder="little").tobytes()

    requests = requests_with(61, [dict(constrained=True), dict(), dict()])
    state = requests.sampling
    state.ids[:, NEWEST + 1 : NEWEST + 4] = ints([[30, 31, 32], [20, 20, 20], [20, 20, 20]])
    state.num_drafts[:] = 3
    requests.mask([0], [[only(30), only(31), only(32)]])  # The last draft has no mask after it.
    logits = peaked_logits(61)[:4]
    logits[1, 1, 5] = -torch.inf
    logits[2, 0, 9] = 50
    logits[2, 1] = torch.nan  # It follows a rejected draft, so it does not count.
    reported, _ = verified(kernel, logits, state)
    assert reported == [[30, 31, 32, NO_DRAFT], [20, NOT_FINITE, 20, 20], [9, REJECTED, REJECTED, REJECTED]]

    state = requests_with(61, [dict(), dict()]).sampling
    state.ids[:, NEWEST + 1 : NEWEST + 4] = ints([[40, 41, 42], [20, 20, 20]])
    state.num_drafts[:] = 3
    reported, _ = verified(kernel, peaked_logits(61)[:3], state, forced=ints([2, 0, 0]))
    assert reported == [[40, 41, 20, REJECTED], [20, REJECTED, REJECTED, REJECTED]]


@pytest.mark.parametrize("kernel", [sample_draft, sample_draft_torch])
@pytest.mark.parametrize("vocab_size", [61, on_gpu(151936)])
def test_a_drafter_with_the_targets_logits_drafts_the_targets_tokens(kernel, vocab_size):
    logits = peaked_logits(vocab_size)
    state = requests_with(vocab_size).sampling
    counts_before = state.counts.clone()
    drafts = [kernel(logits[:, i], state, ints(SLOTS), ints([NEWEST] * len(SLOTS)), i) for i in range(DRAFTS)]
    expected = [tokens[:DRAFTS] for tokens in one_at_a_time(logits)]
    assert torch.stack(drafts, 1).tolist() == [*expected, [0] * DRAFTS]
    assert state.ids[:, NEWEST + 1 : NEWEST + 1 + DRAFTS].tolist() == expected
    assert (state.num_drafts == DRAFTS).all() and torch.equal(state.counts, counts_before)


@pytest.mark.parametrize("kernel", [place_tokens, place_tokens_torch])
def test_only_requests_that_have_sampled_move(kernel):
    batcher = Batcher(4, 64, split_target=4, tile_sizes=(32, 32), device=DEVICE)
    lengths = ints([0, 305, 0, 8])
    placed = batcher.placed(batcher.load(StepPlan([1, 0, 2], [300, 4, 7], [1, 3, 1], [0, 1]), for_graph=True))
    kernel(lengths, placed, 0)
    assert placed.positions[:5].tolist() == [305, 4, 5, 6, 7] and placed.sample_positions[:2].tolist() == [305, 6]

    layout = batcher.layout_for_drafts(3, queries=2, for_graph=True)
    batcher.load_drafts(layout, slots=[3, 1], starts=[6, 300])
    placed = batcher.placed(layout)
    kernel(lengths, placed, -1)
    assert placed.positions.tolist() == [7, 8, 304, 305, 0, 0, 0, 0]
    assert placed.sample_positions.tolist() == [8, 305, 0, 0]
    splits = placed.splits[placed.splits[:, SPLIT_COUNT.value] > 0]
    assert set(map(tuple, splits[:, [SPLIT_SLOT.value, SPLIT_CONTEXT_LEN.value]].tolist())) == {(3, 9), (1, 306)}


def looked_up(kernel, text, lookup_min, lookup_max):
    state = RequestStates(2, 48, 16, 0, DEVICE).sampling
    state.ids[1, : len(text)] = ints(text)
    state.lengths[1] = len(text) - 1
    kernel(state, ints([-1, 1]), DRAFTS, lookup_min, lookup_max)
    return state.ids[1, len(text) :][: state.num_drafts[1]].tolist()


@pytest.mark.parametrize("kernel", [ngram.ngram_lookup, ngram.ngram_lookup_torch])
@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3], [4, 5, 6]),  # The longest match wins.
        ([1, 2, 4, 1, 2, 5, 6, 7, 1, 2], [5, 6, 7]),  # So does the latest.
        ([5, 1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3, 4, 2], []),
    ],
)
def test_lookup_proposes_what_followed_the_best_match(kernel, text, drafts):
    assert looked_up(kernel, text, lookup_min=2, lookup_max=3) == drafts


@settings(max_examples=25)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=40), st.integers(1, 3), st.integers(3, 5))
def test_lookup_matches_the_reference_across_blocks(text, lookup_min, lookup_max):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngram, "_BLOCK", 16)
        got = looked_up(ngram.ngram_lookup, text, lookup_min, lookup_max)
    assert got == looked_up(ngram.ngram_lookup_torch, text, lookup_min, lookup_max)
