"""Samples each request's next token from its logits, without sorting them and without changing them.

The order is: logit bias, the ban on stop tokens, penalties, temperature, min-p, top-k, top-p. A score is a logit after
the first three. Three kernels run:

1. `_cutoff` reduces min-p, top-k and top-p to one cutoff on the score. Ties with the cutoff stay in.
2. `_best_in_blocks` adds Gumbel noise and finds the best token of each block of the vocabulary. The noise is a hash
   of the request's seed, the position and the token id, so neither the rest of the batch nor sharding changes it.
3. `_commit` picks the best of the blocks, and appends it to the request's tokens.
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
INT_COLUMNS = constexpr(5)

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
    ids: Tensor  # [slots, positions] int32: each request's tokens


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
        ids=ints.new_empty(num_slots, 1),
    )


@triton.jit
def _load_scores(
    logits: tensor, floats: tensor, ints: tensor, counts: tensor, bias: tensor,
    slot: tensor, position: tensor, token_ids: tensor, VOCAB: constexpr,
) -> tensor:  # fmt: skip
    """Returns one request's logits for `token_ids`, with its bias, its penalties and its ban on stop tokens."""
    in_vocab = token_ids < VOCAB
    scores = tl.load(logits + token_ids, in_vocab, _NEG_INF).to(tl.float32)
    if tl.load(ints + slot * INT_COLUMNS + ADJUSTED) != 0:
        entry = tl.load(counts + slot * VOCAB + token_ids, in_vocab, 0)
        count = entry & COUNT_BITS
        settings = floats + slot * FLOAT_COLUMNS
        repetition = tl.load(settings + REPETITION_PENALTY)
        scores += tl.load(bias + slot * VOCAB + token_ids, in_vocab, 0)

        penalized = tl.where(scores > 0, scores / repetition, scores * repetition)
        has_appeared = (entry & (IN_PROMPT | COUNT_BITS)) != 0
        scores = tl.where(has_appeared, penalized, scores)
        frequency = count * tl.load(settings + FREQUENCY_PENALTY)
        presence = tl.minimum(count, 1) * tl.load(settings + PRESENCE_PENALTY)
        scores -= frequency + presence

        is_stop = (entry & IS_STOP) != 0
        too_early = position < tl.load(ints + slot * INT_COLUMNS + MAY_STOP_AT)
        scores = tl.where(is_stop & too_early, _NEG_INF, scores)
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


@triton.jit
def _cutoff(
    logits: tensor, logits_stride: tensor, slots: tensor, positions: tensor,
    # The fields of `SamplingStates`.
    floats: tensor, ints: tensor, counts: tensor, bias: tensor,
    # A request's row of `scratch` has room for VOCAB candidates, and then for BLOCK maxima.
    scratch: tensor, cutoffs: tensor,
    VOCAB: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one request's cutoff. Two passes over the logits leave a few candidates for the search."""
    request = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK)
    await_inputs(PDL)
    slot = tl.load(slots + request).to(tl.int64)
    position = tl.load(positions + request) + 1
    temperature = tl.load(floats + slot * FLOAT_COLUMNS + TEMPERATURE, slot >= 0, 0)
    top_p = tl.load(floats + slot * FLOAT_COLUMNS + TOP_P, slot >= 0, 1)
    min_p = tl.load(floats + slot * FLOAT_COLUMNS + MIN_P, slot >= 0, 0)
    top_k = tl.load(ints + slot * INT_COLUMNS + TOP_K, slot >= 0, 0)
    logits += request * logits_stride
    candidates = scratch + request * (VOCAB + BLOCK)

    cutoff = tl.full((), _NEG_INF, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        # The first pass finds the highest score at each offset of a block.
        maxima = tl.full((BLOCK,), _NEG_INF, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            scores = _load_scores(logits, floats, ints, counts, bias, slot, position, start + offsets, VOCAB)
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
                scores = _load_scores(logits, floats, ints, counts, bias, slot, position, start + offsets, VOCAB)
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
    tl.store(cutoffs + request, cutoff)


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


@triton.jit
def _best_in_blocks(
    logits: tensor, logits_stride: tensor, slots: tensor, positions: tensor,
    # The fields of `SamplingStates`.
    floats: tensor, ints: tensor, counts: tensor, bias: tensor,
    cutoffs: tensor,
    # The results, each [requests, blocks]. `finite` may be None.
    best_scores: tensor, best_ids: tensor, finite: tensor,
    VOCAB: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: the best of BLOCK tokens for one request, after noise."""
    block = tl.program_id(0)
    request = tl.program_id(1).to(tl.int64)
    token_ids = block * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    slot = tl.load(slots + request).to(tl.int64)
    position = tl.load(positions + request) + 1
    if slot >= 0:
        request_logits = logits + request * logits_stride
        scores = _load_scores(request_logits, floats, ints, counts, bias, slot, position, token_ids, VOCAB)
        temperature = tl.load(floats + slot * FLOAT_COLUMNS + TEMPERATURE)
        if temperature > 0:
            seed_low = tl.load(ints + slot * INT_COLUMNS + SEED_LOW).to(tl.uint32)
            seed_high = tl.load(ints + slot * INT_COLUMNS + SEED_HIGH).to(tl.uint32)
            noise = _exponential_noise(seed_low, seed_high, position, token_ids)
            kept = scores >= tl.load(cutoffs + request)
            scores = tl.where(kept, scores - temperature * tl.log(noise), _NEG_INF)

        best_score = tl.max(scores)
        result = request * tl.num_programs(0) + block
        tl.store(best_scores + result, best_score)
        tl.store(best_ids + result, tl.min(tl.where(scores == best_score, token_ids, VOCAB)))
        if finite is not None:
            magnitudes = tl.abs(tl.load(request_logits + token_ids, token_ids < VOCAB, 0))
            tl.store(finite + result, tl.min((magnitudes < float("inf")).to(tl.int32)))


@triton.jit
def _commit(
    # The results of `_best_in_blocks`.
    best_scores: tensor, best_ids: tensor, finite: tensor,
    # The fields of `SamplingStates`.
    ints: tensor, counts: tensor, ids: tensor, ids_stride: tensor,
    slots: tensor, positions: tensor, out: tensor, checked: tensor,
    VOCAB: constexpr, NUM_BLOCKS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one request's winner, appended to its tokens. Even NaN logits give an id inside the vocabulary."""
    request = tl.program_id(0)
    blocks = tl.arange(0, BLOCK)
    await_inputs(PDL)
    slot = tl.load(slots + request).to(tl.int64)
    if slot >= 0:
        is_block = blocks < NUM_BLOCKS
        scores = tl.load(best_scores + request * NUM_BLOCKS + blocks, is_block, _NEG_INF)
        candidates = tl.load(best_ids + request * NUM_BLOCKS + blocks, is_block, VOCAB)
        winners = tl.where(scores == tl.max(scores), candidates, VOCAB)
        token_id = tl.minimum(tl.min(winners), VOCAB - 1)
        tl.store(out + request, token_id)
        if finite is not None:
            all_finite = tl.min(tl.load(finite + request * NUM_BLOCKS + blocks, is_block, 1))
            tl.store(checked + request, tl.where(all_finite != 0, token_id, NO_TOKEN))
        tl.store(ids + slot * ids_stride + tl.load(positions + request) + 1, token_id)
        if tl.load(ints + slot * INT_COLUMNS + ADJUSTED) != 0:
            tl.atomic_add(counts + slot * VOCAB + token_id, 1, sem="relaxed")


def sample(
    logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, out: Tensor, checked: Tensor | None = None
) -> None:
    """Samples the token that follows each of `positions`, into `out` and into `state`. Slots of -1 are skipped.

    Later steps index with those tokens, so they always lie in the vocabulary. `checked` gets them too, but NO_TOKEN
    where a logit was not finite.
    """
    num_requests, vocab_size = logits.shape
    block = min(2048, triton.next_power_of_2(vocab_size))
    num_blocks = triton.cdiv(vocab_size, block)
    scratch = state.floats.new_empty(num_requests, vocab_size + block)
    cutoffs = state.floats.new_empty(num_requests)
    best_scores = cutoffs.new_empty(num_requests, num_blocks)
    best_ids = out.new_empty(num_requests, num_blocks)
    finite = None if checked is None else checked.new_empty(num_requests, num_blocks)

    launch = dependent_launch(logits.device)
    common = dict(
        logits=logits, logits_stride=logits.stride(0), slots=slots, positions=positions,
        floats=state.floats, ints=state.ints, counts=state.counts, bias=state.bias,
        cutoffs=cutoffs, VOCAB=vocab_size, BLOCK=block, **launch,
    )  # fmt: skip
    _cutoff[(num_requests,)](**common, scratch=scratch, num_warps=8)
    _best_in_blocks[num_blocks, num_requests](**common, best_scores=best_scores, best_ids=best_ids, finite=finite)
    _commit[(num_requests,)](
        best_scores=best_scores, best_ids=best_ids, finite=finite,
        ints=state.ints, counts=state.counts, ids=state.ids, ids_stride=state.ids.stride(0),
        slots=slots, positions=positions, out=out, checked=checked,
        VOCAB=vocab_size, NUM_BLOCKS=num_blocks, BLOCK=triton.next_power_of_2(num_blocks), num_warps=1, **launch,
    )  # fmt: skip


def sample_torch(
    logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, out: Tensor, checked: Tensor | None = None
) -> None:
    next_positions = (positions + 1).tolist()
    for request, (slot, position) in enumerate(zip(slots.tolist(), next_positions, strict=True)):
        if slot < 0:
            continue
        temperature, top_p, min_p, repetition, frequency, presence = state.floats[slot].tolist()
        top_k, seed_low, seed_high, may_stop_at, adjusted = state.ints[slot].tolist()
        scores = logits[request].float()
        entries = state.counts[slot]
        if adjusted:
            scores = scores + state.bias[slot]
            counts = entries & COUNT_BITS.value
            has_appeared = (entries & (IN_PROMPT.value | COUNT_BITS.value)) != 0
            penalized = torch.where(scores > 0, scores / repetition, scores * repetition)
            scores = torch.where(has_appeared, penalized, scores)
            scores = scores - (counts * frequency + counts.clamp(max=1) * presence)
            if position < may_stop_at:
                scores = scores.masked_fill((entries & IS_STOP.value) != 0, -torch.inf)
        if temperature > 0:
            token_ids = torch.arange(len(scores), device=scores.device)
            noise = _gumbel_torch(seed_low, seed_high, position, token_ids)
            cutoff = _cutoff_torch(scores, temperature, top_k, top_p, min_p)
            scores = torch.where(scores >= cutoff, scores + temperature * noise, -torch.inf)

        token_id = int(scores.argmax())
        out[request] = token_id
        state.ids[slot, position] = token_id
        if adjusted:
            entries[token_id] += 1
        if checked is not None:
            checked[request] = token_id if logits[request].isfinite().all() else NO_TOKEN.value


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
