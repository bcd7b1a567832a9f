"""Samples each request's next token from its logits, without sorting them and without changing them.

The order is: logit bias, penalties, the ban on stop tokens, a grammar mask, temperature, min-p, top-k, top-p. A score
is a logit after the first four. Three kernels run:

1. `_cutoff` reduces min-p, top-k and top-p to one cutoff on the score. Ties with the cutoff stay in.
2. `_best_in_blocks` adds Gumbel noise and finds the best token of each block of the vocabulary. The noise is a hash
   of the request's seed, the position and the token id, so neither the rest of the batch nor sharding changes it.
3. `_commit` picks the best of the blocks, and appends it to the request's tokens.

Speculative decoding shares the first two, and samples at positions that follow drafts. Penalties count those drafts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch

# The columns of `SamplingStates.floats`.
TEMPERATURE = constexpr(0)  # A temperature of 0 is greedy.
TOP_P = constexpr(1)
MIN_P = constexpr(2)
REPETITION_PENALTY = constexpr(3)
FREQUENCY_PENALTY = constexpr(4)
PRESENCE_PENALTY = constexpr(5)
FLOAT_COLUMNS = constexpr(6)

# The columns of `SamplingStates.ints`.
TOP_K = constexpr(0)  # A top-k of 0 keeps all tokens.
SEED_LOW = constexpr(1)  # the two halves of the noise's 64-bit seed
SEED_HIGH = constexpr(2)
MAY_STOP_AT = constexpr(3)  # the first position that may hold a stop token
ADJUSTED = constexpr(4)  # 1 if the request has a bias, a penalty or a ban, and else 0
CONSTRAINED = constexpr(5)  # 1 if the request has grammar masks, and else 0
INT_COLUMNS = constexpr(6)

# The bits of an entry of `SamplingStates.counts`.
IN_PROMPT = constexpr(1 << 30)
IS_STOP = constexpr(1 << 29)
COUNT_BITS = constexpr((1 << 29) - 1)  # how often the token has been generated

NO_TOKEN = constexpr(-1)  # This is reported for a request whose logits hold a NaN or an infinity.
_NEG_INF = constexpr(float("-inf"))


class SamplingStates(NamedTuple):
    """The sampling state of every request slot. `counts` and `bias` are read only for slots that are ADJUSTED."""

    floats: Tensor  # [slots, FLOAT_COLUMNS] float32
    ints: Tensor  # [slots, INT_COLUMNS] int32
    counts: Tensor  # [slots, vocab_size] int32: the token counts, with the flags IN_PROMPT and IS_STOP
    bias: Tensor  # [slots, vocab_size] float32
    # [slots, 1 + most drafts, bytes] uint8: the grammar mask for the next token, and the one after each draft.
    masks: Tensor
    ids: Tensor  # [slots, positions] int32: each request's tokens, and after the newest one its drafts
    lengths: Tensor  # [slots] int32: the position of the newest token, or 0 until a request has sampled
    num_drafts: Tensor  # [slots] int32


class BlockWinners(NamedTuple):
    """The best token of each block of the vocabulary, after noise. All are [rows of logits, blocks]."""

    scores: Tensor
    token_ids: Tensor
    finite: Tensor | None  # Whether all logits of the block are finite.


def plain_states(
    vocab_size: int, seeds: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> SamplingStates:
    """Returns a state without history, bias or penalties, to sample the token after position -1. `seeds` are int64."""
    num_slots = len(seeds)
    floats = seeds.new_zeros(num_slots, FLOAT_COLUMNS.value, dtype=torch.float32)
    floats[:, TEMPERATURE.value] = temperature
    floats[:, TOP_P.value] = top_p.clamp(0, 1)
    floats[:, MIN_P.value] = min_p.clamp(0, 1)
    ints = seeds.new_zeros(num_slots, INT_COLUMNS.value, dtype=torch.int32)
    ints[:, TOP_K.value] = top_k.clamp(0, vocab_size)
    ints[:, SEED_LOW.value] = seeds
    ints[:, SEED_HIGH.value] = seeds >> 32
    return SamplingStates(
        floats=floats,
        ints=ints,
        counts=ints.new_empty(1).expand(num_slots, vocab_size),
        bias=floats.new_empty(1).expand(num_slots, vocab_size),
        masks=ints.new_empty(1, dtype=torch.uint8).expand(num_slots, 1, 1),
        ids=ints.new_empty(num_slots, 1),
        lengths=ints.new_empty(num_slots),
        num_drafts=ints.new_empty(num_slots),
    )


@triton.jit
def _locate_row(
    row: tensor, slots: tensor, positions: tensor, queries: tensor, first_draft: tensor
) -> tuple[tensor, tensor, tensor]:
    """Returns the slot of a row of logits, the position that it samples, and how many drafts precede that."""
    request = row // queries
    num_drafts = (first_draft + row % queries).to(tl.int32)
    slot = tl.load(slots + request).to(tl.int64)
    position = tl.load(positions + request) + 1 + num_drafts
    return slot, position, num_drafts


@triton.jit
def _load_scores(logits: tensor, request: tl.tuple, token_ids: tensor, VOCAB: constexpr, MASKED: constexpr) -> tensor:
    """Returns one row's scores for `token_ids`. `request` starts with pointers to its slot's state."""
    floats, ints, counts, bias, mask, ids, position, num_drafts = request
    in_vocab = token_ids < VOCAB
    scores = tl.load(logits + token_ids, in_vocab, _NEG_INF).to(tl.float32)
    is_constrained = tl.load(ints + CONSTRAINED) != 0
    if tl.load(ints + ADJUSTED) != 0:
        entry = tl.load(counts + token_ids, in_vocab, 0)
        for draft_position in range(position - num_drafts, position):
            entry += (token_ids == tl.load(ids + draft_position)).to(tl.int32)
        count = entry & COUNT_BITS
        repetition = tl.load(floats + REPETITION_PENALTY)
        scores += tl.load(bias + token_ids, in_vocab, 0)

        penalized = tl.where(scores > 0, scores / repetition, scores * repetition)
        has_appeared = (entry & (IN_PROMPT | COUNT_BITS)) != 0
        scores = tl.where(has_appeared, penalized, scores)
        frequency = count * tl.load(floats + FREQUENCY_PENALTY)
        presence = tl.minimum(count, 1) * tl.load(floats + PRESENCE_PENALTY)
        scores -= frequency + presence

        is_stop = (entry & IS_STOP) != 0
        too_early = position < tl.load(ints + MAY_STOP_AT)
        scores = tl.where(is_stop & too_early, _NEG_INF, scores)
    if MASKED:  # noqa: SIM102 (this test is static, and the next is not)
        if is_constrained:
            mask_bytes = tl.load(mask + token_ids // 8, in_vocab, 0).to(tl.int32)
            is_allowed = ((mask_bytes >> (token_ids % 8)) & 1) != 0
            scores = tl.where(is_allowed, scores, _NEG_INF)
    return scores


@triton.jit
def _kept_weight(
    scores: tensor, num_scores: tensor, cutoff: tensor, max_score: tensor, inv_temperature: tensor, BLOCK: constexpr
) -> tensor:
    """Sums exp((score - max_score) * inv_temperature) over the stored `scores` of at least `cutoff`.

    With an `inv_temperature` of 0, that counts them.
    """
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, num_scores, BLOCK):
        index = start + tl.arange(0, BLOCK)
        score = tl.load(scores + index, index < num_scores, _NEG_INF)
        kept = (score >= cutoff) & (score > _NEG_INF)
        total += tl.where(kept, tl.exp((score - max_score) * inv_temperature), 0)
    return tl.sum(total)


@triton.jit
def _nth_float(n: tensor) -> tensor:
    """Returns the n-th of all float32 bit patterns, in the order of their values."""
    bits = tl.where(n >= 2**31, n - 2**31, 2**32 - 1 - n)
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _highest_cutoff(
    scores: tensor, num_scores: tensor, wanted: tensor, max_score: tensor, inv_temperature: tensor, BLOCK: constexpr
) -> tensor:
    """Finds, bit by bit, the highest cutoff whose `_kept_weight` is at least `wanted`, or else minus infinity."""
    found = tl.zeros((), tl.int64)
    bit = tl.full((), 2**31, tl.int64)
    for _ in range(32):
        weight = _kept_weight(scores, num_scores, _nth_float(found + bit), max_score, inv_temperature, BLOCK)
        found = tl.where(weight >= wanted, found + bit, found)
        bit = bit // 2
    return tl.where(found == 0, _NEG_INF, _nth_float(found))


_UNSPECIALIZED = ["queries", "first_draft", "masks_stride", "mask_stride", "ids_stride"]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _cutoff(
    logits: tensor, logits_stride: tensor, slots: tensor, positions: tensor, queries: tensor, first_draft: tensor,
    # The fields of `SamplingStates`.
    floats: tensor, ints: tensor, counts: tensor, bias: tensor,
    masks: tensor, masks_stride: tensor, mask_stride: tensor, ids: tensor, ids_stride: tensor,
    # A row of `scratch` has room for VOCAB candidates, and then for BLOCK maxima.
    scratch: tensor, cutoffs: tensor,
    VOCAB: constexpr, BLOCK: constexpr, MASKED: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one row's cutoff. Two passes over the logits leave a few candidates for the search."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK)
    await_inputs(PDL)
    slot, position, num_drafts = _locate_row(row, slots, positions, queries, first_draft)
    floats += slot * FLOAT_COLUMNS
    ints += slot * INT_COLUMNS
    mask = masks + slot * masks_stride + num_drafts * mask_stride
    ids += slot * ids_stride
    request = (floats, ints, counts + slot * VOCAB, bias + slot * VOCAB, mask, ids, position, num_drafts)
    temperature = tl.load(floats + TEMPERATURE, slot >= 0, 0)
    top_p = tl.load(floats + TOP_P, slot >= 0, 1)
    min_p = tl.load(floats + MIN_P, slot >= 0, 0)
    top_k = tl.load(ints + TOP_K, slot >= 0, 0)
    logits += row * logits_stride
    candidates = scratch + row * (VOCAB + BLOCK)

    cutoff = tl.full((), _NEG_INF, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        # The first pass finds the highest score at each offset of a block.
        maxima = tl.full((BLOCK,), _NEG_INF, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            scores = _load_scores(logits, request, start + offsets, VOCAB, MASKED)
            maxima = tl.maximum(maxima, scores)
        max_score = tl.max(maxima)
        inv_temperature = 1 / temperature
        if min_p > 0:
            cutoff = max_score + temperature * tl.log(min_p)

        # No score below the floor can be kept, so only those above it become candidates.
        if top_k > 0:  # The k-th highest of the maxima is no higher than the k-th highest score.
            tl.store(candidates + VOCAB + offsets, maxima)
            tl.debug_barrier()
            floor = _highest_cutoff(candidates + VOCAB, BLOCK, top_k, max_score, 0.0, BLOCK)
        else:  # All tokens below this floor together weigh less than what top-p drops.
            floor = max_score + temperature * tl.log((1 - top_p) / VOCAB)

        if (top_k > 0) | (top_p < 1):
            # The second pass stores the candidates, and weighs all that min-p keeps.
            num_candidates = 0
            weights = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, VOCAB, BLOCK):
                scores = _load_scores(logits, request, start + offsets, VOCAB, MASKED)
                weights += tl.where(scores >= cutoff, tl.exp((scores - max_score) * inv_temperature), 0)
                keep = ((scores >= tl.maximum(cutoff, floor)) & (scores > _NEG_INF)).to(tl.int32)
                tl.store(candidates + num_candidates + tl.cumsum(keep) - 1, scores, keep != 0)
                num_candidates += tl.sum(keep)
            tl.debug_barrier()
            total_weight = tl.sum(weights)
            if top_k > 0:
                top_k_cutoff = _highest_cutoff(candidates, num_candidates, top_k, max_score, 0.0, BLOCK)
                cutoff = tl.maximum(cutoff, top_k_cutoff)
                total_weight = _kept_weight(candidates, num_candidates, cutoff, max_score, inv_temperature, BLOCK)
            if top_p < 1:
                # The best token weighs 1, so wanting any less keeps just that one.
                wanted = tl.maximum(top_p * total_weight, 0.5)
                top_p_cutoff = _highest_cutoff(candidates, num_candidates, wanted, max_score, inv_temperature, BLOCK)
                cutoff = tl.maximum(cutoff, top_p_cutoff)
    tl.store(cutoffs + row, cutoff)


@triton.jit
def _mix(x: tensor) -> tensor:
    """MurmurHash3's finalizer, on uint32."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _exponential_noise(seed_low: tensor, seed_high: tensor, position: tensor, token_ids: tensor) -> tensor:
    """Returns an exponentially distributed number for each token. Its negated logarithm is Gumbel noise."""
    position_hash = _mix(seed_low + _mix(position.to(tl.uint32) + seed_high))
    bits = _mix(_mix(token_ids.to(tl.uint32) ^ position_hash) + _mix(position_hash + seed_high))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # This is -log(1 - u). Small values decide whether a rare token wins, so a series keeps them from rounding to zero.
    return tl.where(u < 2.0**-7, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _best_in_blocks(
    logits: tensor, logits_stride: tensor, slots: tensor, positions: tensor, queries: tensor, first_draft: tensor,
    # The fields of `SamplingStates`.
    floats: tensor, ints: tensor, counts: tensor, bias: tensor,
    masks: tensor, masks_stride: tensor, mask_stride: tensor, ids: tensor, ids_stride: tensor,
    cutoffs: tensor,
    # The fields of `BlockWinners`.
    best_scores: tensor, best_ids: tensor, finite: tensor,
    VOCAB: constexpr, BLOCK: constexpr, MASKED: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: the best of BLOCK tokens for one row, after noise."""
    block = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    slot, position, num_drafts = _locate_row(row, slots, positions, queries, first_draft)
    if slot >= 0:
        floats += slot * FLOAT_COLUMNS
        ints += slot * INT_COLUMNS
        mask = masks + slot * masks_stride + num_drafts * mask_stride
        ids += slot * ids_stride
        request = (floats, ints, counts + slot * VOCAB, bias + slot * VOCAB, mask, ids, position, num_drafts)
        row_logits = logits + row * logits_stride
        scores = _load_scores(row_logits, request, token_ids, VOCAB, MASKED)
        temperature = tl.load(floats + TEMPERATURE)
        if temperature > 0:
            seed_low = tl.load(ints + SEED_LOW).to(tl.uint32)
            seed_high = tl.load(ints + SEED_HIGH).to(tl.uint32)
            noise = _exponential_noise(seed_low, seed_high, position, token_ids)
            kept = scores >= tl.load(cutoffs + row)
            scores = tl.where(kept, scores - temperature * tl.log(noise), _NEG_INF)

        best_score = tl.max(scores)
        result = row * tl.num_programs(0) + block
        tl.store(best_scores + result, best_score)
        tl.store(best_ids + result, tl.min(tl.where(scores == best_score, token_ids, VOCAB)))
        if finite is not None:
            magnitudes = tl.abs(tl.load(row_logits + token_ids, token_ids < VOCAB, 0))
            tl.store(finite + result, tl.min((magnitudes < float("inf")).to(tl.int32)))


def block_winners(
    logits: Tensor,
    state: SamplingStates,
    slots: Tensor,
    positions: Tensor,
    check_finite: bool,
    first_draft: int = 0,
    masked: bool = True,
) -> BlockWinners:
    """Each request has equally many rows of `logits`, for consecutive positions.

    Its first row samples the token that follows its entry of `positions` and then `first_draft` drafts.
    """
    num_rows, vocab_size = logits.shape
    block = min(2048, triton.next_power_of_2(vocab_size))
    num_blocks = triton.cdiv(vocab_size, block)
    scratch = state.floats.new_empty(num_rows, vocab_size + block)
    cutoffs = state.floats.new_empty(num_rows)
    best_scores = cutoffs.new_empty(num_rows, num_blocks)
    best_ids = state.ids.new_empty(num_rows, num_blocks)
    finite = state.ids.new_empty(num_rows, num_blocks) if check_finite else None

    common = dict(
        logits=logits, logits_stride=logits.stride(0), slots=slots, positions=positions,
        queries=num_rows // len(slots), first_draft=first_draft,
        floats=state.floats, ints=state.ints, counts=state.counts, bias=state.bias,
        masks=state.masks, masks_stride=state.masks.stride(0), mask_stride=state.masks.stride(1),
        ids=state.ids, ids_stride=state.ids.stride(0),
        cutoffs=cutoffs, VOCAB=vocab_size, BLOCK=block, MASKED=masked, **dependent_launch(logits.device),
    )  # fmt: skip
    _cutoff[(num_rows,)](**common, scratch=scratch, num_warps=8)
    _best_in_blocks[num_blocks, num_rows](**common, best_scores=best_scores, best_ids=best_ids, finite=finite)
    return BlockWinners(scores=best_scores, token_ids=best_ids, finite=finite)


@triton.jit
def overall_winner(
    best_scores: tensor, best_ids: tensor, entries: tensor, is_entry: tensor, VOCAB: constexpr, AXIS: constexpr
) -> tensor:
    """Returns the best of those entries of `BlockWinners`. Even NaN logits give an id inside the vocabulary."""
    scores = tl.load(best_scores + entries, is_entry, _NEG_INF)
    candidates = tl.load(best_ids + entries, is_entry, VOCAB)
    winners = tl.where(scores == tl.max(scores, AXIS, keep_dims=True), candidates, VOCAB)
    return tl.minimum(tl.min(winners, AXIS), VOCAB - 1)


@triton.jit
def _commit(
    # The fields of `BlockWinners`.
    best_scores: tensor, best_ids: tensor, finite: tensor,
    # The fields of `SamplingStates`.
    ints: tensor, counts: tensor, ids: tensor, ids_stride: tensor, lengths: tensor, num_drafts: tensor,
    slots: tensor, positions: tensor, out: tensor, checked: tensor,
    VOCAB: constexpr, NUM_BLOCKS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one request's winner, appended to its tokens."""
    request = tl.program_id(0)
    blocks = tl.arange(0, BLOCK)
    await_inputs(PDL)
    slot = tl.load(slots + request).to(tl.int64)
    if slot >= 0:
        entries = request * NUM_BLOCKS + blocks
        is_block = blocks < NUM_BLOCKS
        token_id = overall_winner(best_scores, best_ids, entries, is_block, VOCAB, AXIS=0)
        tl.store(out + request, token_id)
        if finite is not None:
            all_finite = tl.min(tl.load(finite + entries, is_block, 1))
            tl.store(checked + request, tl.where(all_finite != 0, token_id, NO_TOKEN))
        position = tl.load(positions + request) + 1
        tl.store(ids + slot * ids_stride + position, token_id)
        tl.store(lengths + slot, position)
        tl.store(num_drafts + slot, 0)
        if tl.load(ints + slot * INT_COLUMNS + ADJUSTED) != 0:
            tl.atomic_add(counts + slot * VOCAB + token_id, 1, sem="relaxed")


def sample(
    logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, out: Tensor, checked: Tensor | None = None
) -> None:
    """Samples the token that follows each of `positions`, into `out` and into `state`. Slots of -1 are skipped.

    Later steps index with those tokens, so they always lie in the vocabulary. `checked` gets them too, but NO_TOKEN
    where a logit was not finite.
    """
    winners = block_winners(logits, state, slots, positions, check_finite=checked is not None)
    num_requests, num_blocks = winners.scores.shape
    _commit[(num_requests,)](
        best_scores=winners.scores, best_ids=winners.token_ids, finite=winners.finite,
        ints=state.ints, counts=state.counts, ids=state.ids, ids_stride=state.ids.stride(0),
        lengths=state.lengths, num_drafts=state.num_drafts,
        slots=slots, positions=positions, out=out, checked=checked,
        VOCAB=logits.shape[1], NUM_BLOCKS=num_blocks, BLOCK=triton.next_power_of_2(num_blocks),
        num_warps=1, **dependent_launch(logits.device),
    )  # fmt: skip


def sample_torch(
    logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, out: Tensor, checked: Tensor | None = None
) -> None:
    for request, (slot, newest) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        if slot < 0:
            continue
        token_id = pick_torch(logits[request], state, slot, newest)
        out[request] = token_id
        append_torch(state, slot, newest, [token_id])
        if checked is not None:
            checked[request] = token_id if logits[request].isfinite().all() else NO_TOKEN.value


def pick_torch(
    logits: Tensor, state: SamplingStates, slot: int, newest: int, num_drafts: int = 0, masked: bool = True
) -> int:
    """Samples the token that follows position `newest` and then `num_drafts` drafts, from one row of logits."""
    temperature, top_p, min_p, repetition, frequency, presence = state.floats[slot].tolist()
    top_k, seed_low, seed_high, may_stop_at, adjusted, constrained = state.ints[slot].tolist()
    position = newest + 1 + num_drafts
    scores = logits.float()
    token_ids = torch.arange(len(scores), device=scores.device)
    if adjusted:
        drafts = state.ids[slot, newest + 1 : position]
        entries = state.counts[slot] + (token_ids == drafts[:, None]).sum(0)
        scores = scores + state.bias[slot]
        counts = entries & COUNT_BITS.value
        has_appeared = (entries & (IN_PROMPT.value | COUNT_BITS.value)) != 0
        penalized = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(has_appeared, penalized, scores)
        scores = scores - (counts * frequency + counts.clamp(max=1) * presence)
        if position < may_stop_at:
            scores = scores.masked_fill((entries & IS_STOP.value) != 0, -torch.inf)
    if masked and constrained:
        mask_bytes = state.masks[slot, num_drafts, token_ids // 8]
        is_allowed = (mask_bytes >> (token_ids % 8)) & 1
        scores = scores.masked_fill(is_allowed == 0, -torch.inf)
    if temperature > 0:
        noise = _gumbel_torch(seed_low, seed_high, position, token_ids)
        cutoff = _cutoff_torch(scores, temperature, top_k, top_p, min_p)
        scores = torch.where(scores >= cutoff, scores + temperature * noise, -torch.inf)
    return int(scores.argmax())


def append_torch(state: SamplingStates, slot: int, newest: int, token_ids: list[int]) -> None:
    """Makes the tokens final, after position `newest`. Any drafts are void from then on."""
    is_adjusted = bool(state.ints[slot, ADJUSTED.value])
    for position, token_id in enumerate(token_ids, newest + 1):
        state.ids[slot, position] = token_id
        if is_adjusted:
            state.counts[slot, token_id] += 1
    state.lengths[slot] = newest + len(token_ids)
    state.num_drafts[slot] = 0


def _cutoff_torch(scores: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> float:
    if not top_k and top_p == 1 and not min_p:
        return -torch.inf
    ranked = scores.topk(min(top_k or len(scores), len(scores))).values
    if top_k:  # Ties with the k-th score stay in.
        ranked = scores[scores >= ranked[-1]].sort(descending=True).values
    weights = ((ranked - ranked[:1]).double() / temperature).exp()
    weights = weights[weights >= min_p]
    wanted = max(top_p * float(weights.sum()), 0.5)
    weight_before = weights.cumsum(0) - weights
    num_kept = len(weights) if top_p == 1 else int((weight_before < wanted).sum())
    return float(ranked[num_kept - 1]) if num_kept else -torch.inf


def _mix_torch(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _gumbel_torch(seed_low: int, seed_high: int, position: int, token_ids: Tensor) -> Tensor:
    position_hash = _mix_torch(seed_low + _mix_torch(token_ids.new_tensor(position + seed_high)))
    bits = _mix_torch(_mix_torch(token_ids ^ position_hash) + _mix_torch(position_hash + seed_high))
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    exponential = -(-uniform).log1p()
    return -exponential.log()
