"""Picks each request's next token from its logits, without sorting and without changing them.

In order: logit bias, the ban on stop tokens, penalties, temperature, min-p, top-k, top-p. The three filters come down
to one cutoff on the score, and ties with it stay in. The draw is a Gumbel maximum, whose noise is a hash of the
request's key, the position and the token id: neither neighbours nor sharding change it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch

IN_PROMPT, IS_STOP, COUNT = constexpr(1 << 30), constexpr(1 << 29), constexpr((1 << 29) - 1)
NO_TOKEN = constexpr(-1)  # It is reported for a request whose logits hold a NaN or an infinity.
_LOW = constexpr(float("-inf"))


class SamplingRows(NamedTuple):
    """Every row's sampling state. `marks` and `bias` are read only for rows that are `adjusted`."""

    floats: Tensor  # [rows, 6]: temperature (0 is greedy), top-p, min-p, and repetition, frequency, presence penalty
    ints: Tensor  # [rows, 5]: top-k (0 is none), two halves of the noise key, first position that may stop, adjusted
    marks: Tensor  # [rows, vocabulary] int32: how often a token was generated, with IN_PROMPT and IS_STOP
    bias: Tensor  # [rows, vocabulary] float32
    ids: Tensor  # [rows, positions] int32: each request's tokens


def plain_rows(
    vocabulary: int, keys: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> SamplingRows:
    """With no history and none adjusted, for a draw that follows position -1. `keys` are int64."""
    floats, ints = keys.new_zeros(len(keys), 6, dtype=torch.float32), keys.new_zeros(len(keys), 5, dtype=torch.int32)
    floats[:, 0], floats[:, 1], floats[:, 2] = temperature, top_p.clamp(0, 1), min_p.clamp(0, 1)
    ints[:, 0], ints[:, 1], ints[:, 2] = top_k.clamp(0, vocabulary), keys, keys >> 32
    marks, bias = (each.new_empty(1).expand(len(keys), vocabulary) for each in (ints, floats))
    return SamplingRows(floats, ints, marks, bias, ints.new_empty(len(keys), 1))


@triton.jit
def _scores(
    logits: tensor, floats: tensor, ints: tensor, marks: tensor, bias: tensor, row: tensor, position: tensor,
    v: tensor, V: constexpr,
) -> tensor:  # fmt: skip
    scores = tl.load(logits + v, v < V, _LOW).to(tl.float32)
    if tl.load(ints + row * 5 + 4) != 0:
        mark = tl.load(marks + row * V + v, v < V, 0)
        count, repetition = mark & COUNT, tl.load(floats + row * 6 + 3)
        scores += tl.load(bias + row * V + v, v < V, 0)
        penalized = tl.where(scores > 0, scores / repetition, scores * repetition)
        scores = tl.where(mark & (IN_PROMPT | COUNT) != 0, penalized, scores)
        scores -= count * tl.load(floats + row * 6 + 4) + tl.minimum(count, 1) * tl.load(floats + row * 6 + 5)
        scores = tl.where((mark & IS_STOP != 0) & (position < tl.load(ints + row * 5 + 3)), _LOW, scores)
    return scores


@triton.jit
def _weigh(
    values: tensor, count: tensor, cut: tensor, top: tensor, inv_temperature: tensor, BLOCK: constexpr
) -> tensor:
    """The sum of exp((value - top) * coldness) over values of at least `cut`. With coldness 0, that counts them."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(values + i, i < count, _LOW)
        total += tl.where((value >= cut) & (value > _LOW), tl.exp((value - top) * inv_temperature), 0)
    return tl.sum(total)


@triton.jit
def _nth_float(n: tensor) -> tensor:
    """Counts through all float32 bit patterns in the order of their values."""
    return tl.where(n >= 2**31, n - 2**31, 2**32 - 1 - n).to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _highest_cut(
    values: tensor, count: tensor, want: tensor, top: tensor, inv_temperature: tensor, BLOCK: constexpr
) -> tensor:
    """The highest cut that keeps a weight of `want`, found bit by bit; minus infinity if there is none."""
    found, bit = tl.zeros((), tl.int64), tl.full((), 2**31, tl.int64)
    for _ in range(32):
        enough = _weigh(values, count, _nth_float(found + bit), top, inv_temperature, BLOCK) >= want
        found, bit = tl.where(enough, found + bit, found), bit // 2
    return tl.where(found == 0, _LOW, _nth_float(found))


@triton.jit
def _cutoff(
    logits: tensor, floats: tensor, ints: tensor, marks: tensor, bias: tensor, rows: tensor, positions: tensor,
    scratch: tensor, cutoffs: tensor, stride: tensor, V: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one request's cutoff. Two passes leave a few candidates in `scratch` for the search."""
    sample, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(PDL)
    row, position = tl.load(rows + sample).to(tl.int64), tl.load(positions + sample) + 1
    temperature = tl.load(floats + row * 6, row >= 0, 0)
    top_p, min_p = tl.load(floats + row * 6 + 1, row >= 0, 1), tl.load(floats + row * 6 + 2, row >= 0, 0)
    top_k = tl.load(ints + row * 5, row >= 0, 0)
    logits, scratch = logits + sample * stride, scratch + sample * (V + BLOCK)
    cut = tl.full((), _LOW, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        maxima = tl.full((BLOCK,), _LOW, tl.float32)
        for start in range(0, V, BLOCK):
            maxima = tl.maximum(maxima, _scores(logits, floats, ints, marks, bias, row, position, start + lanes, V))
        top, inv_temperature = tl.max(maxima), 1 / temperature
        if min_p > 0:
            cut = top + temperature * tl.log(min_p)
        if top_k > 0:  # The k-th highest of the lanes' maxima is no higher than the k-th highest score.
            tl.store(scratch + V + lanes, maxima)
            tl.debug_barrier()
            floor = _highest_cut(scratch + V, BLOCK, top_k, top, 0.0, BLOCK)
        else:  # All tokens below this floor together weigh less than what top-p drops.
            floor = top + temperature * tl.log((1 - top_p) / V)
        if (top_k > 0) | (top_p < 1):
            count, masses = 0, tl.zeros((BLOCK,), tl.float32)
            for start in range(0, V, BLOCK):
                scores = _scores(logits, floats, ints, marks, bias, row, position, start + lanes, V)
                masses += tl.where(scores >= cut, tl.exp((scores - top) * inv_temperature), 0)
                keep = ((scores >= tl.maximum(cut, floor)) & (scores > _LOW)).to(tl.int32)
                tl.store(scratch + count + tl.cumsum(keep) - 1, scores, keep != 0)
                count += tl.sum(keep)
            tl.debug_barrier()
            mass = tl.sum(masses)
            if top_k > 0:
                cut = tl.maximum(cut, _highest_cut(scratch, count, top_k, top, 0.0, BLOCK))
                mass = _weigh(scratch, count, cut, top, inv_temperature, BLOCK)
            if top_p < 1:  # The best token weighs 1, so any smaller want keeps just that one.
                cut = tl.maximum(
                    cut, _highest_cut(scratch, count, tl.maximum(top_p * mass, 0.5), top, inv_temperature, BLOCK)
                )
    tl.store(cutoffs + sample, cut)


@triton.jit
def _mix(x: tensor) -> tensor:
    """MurmurHash3's finalizer, on uint32."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _draw(
    logits: tensor, floats: tensor, ints: tensor, marks: tensor, bias: tensor, rows: tensor, positions: tensor,
    cutoffs: tensor, best_scores: tensor, best_ids: tensor, finite: tensor, stride: tensor,
    V: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: the best of BLOCK tokens for one request, after noise."""
    block, sample = tl.program_id(0), tl.program_id(1).to(tl.int64)
    v = block * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    row, position = tl.load(rows + sample).to(tl.int64), tl.load(positions + sample) + 1
    if row >= 0:
        scores = _scores(logits + sample * stride, floats, ints, marks, bias, row, position, v, V)
        temperature = tl.load(floats + row * 6)
        if temperature > 0:
            low, high = tl.load(ints + row * 5 + 1).to(tl.uint32), tl.load(ints + row * 5 + 2).to(tl.uint32)
            a = _mix(low + _mix(position.to(tl.uint32) + high))
            bits = _mix(_mix(v.to(tl.uint32) ^ a) + _mix(a + high))
            u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            # -log(1 - u). Small values decide whether a rare token wins, so they must not round to zero.
            wait = tl.where(u < 2.0**-7, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
            scores = tl.where(scores >= tl.load(cutoffs + sample), scores - temperature * tl.log(wait), _LOW)
        best, at = tl.max(scores), sample * tl.num_programs(0) + block
        tl.store(best_scores + at, best)
        tl.store(best_ids + at, tl.min(tl.where(scores == best, v, V)))
        if finite is not None:
            magnitudes = tl.abs(tl.load(logits + sample * stride + v, v < V, 0))
            tl.store(finite + at, tl.min((magnitudes < -_LOW).to(tl.int32)))


@triton.jit
def _commit(
    best_scores: tensor, best_ids: tensor, finite: tensor, ints: tensor, marks: tensor, ids: tensor, rows: tensor,
    positions: tensor, out: tensor, checked: tensor, ids_stride: tensor,
    V: constexpr, BLOCKS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one request's winner, appended to its tokens. Even NaN logits give an id inside the vocabulary."""
    sample, b = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(PDL)
    row = tl.load(rows + sample).to(tl.int64)
    if row >= 0:
        scores = tl.load(best_scores + sample * BLOCKS + b, b < BLOCKS, _LOW)
        candidates = tl.load(best_ids + sample * BLOCKS + b, b < BLOCKS, V)
        token = tl.minimum(tl.min(tl.where(scores == tl.max(scores), candidates, V)), V - 1)
        tl.store(out + sample, token)
        if finite is not None:
            all_finite = tl.min(tl.load(finite + sample * BLOCKS + b, b < BLOCKS, 1))
            tl.store(checked + sample, tl.where(all_finite != 0, token, NO_TOKEN))
        tl.store(ids + row * ids_stride + tl.load(positions + sample) + 1, token)
        if tl.load(ints + row * 5 + 4) != 0:
            tl.atomic_add(marks + row * V + token, 1, sem="relaxed")


def sample(
    logits: Tensor, state: SamplingRows, rows: Tensor, positions: Tensor, out: Tensor, checked: Tensor | None = None
) -> None:
    """Draws the token that follows each of `positions`, into `out` and into `state`. Rows of -1 are skipped.

    Later steps index with those tokens, so they always lie in the vocabulary. `checked` gets them too, but NO_TOKEN
    where a logit was not finite.
    """
    (count, vocabulary), launch = logits.shape, dependent_launch(logits.device)
    block = min(2048, triton.next_power_of_2(vocabulary))
    blocks = triton.cdiv(vocabulary, block)
    inputs = (logits, state.floats, state.ints, state.marks, state.bias, rows, positions)
    scratch, cutoffs = state.floats.new_empty(count, vocabulary + block), state.floats.new_empty(count)
    best = cutoffs.new_empty(count, blocks), out.new_empty(count, blocks)
    finite = None if checked is None else checked.new_empty(count, blocks)
    _cutoff[(count,)](*inputs, scratch, cutoffs, logits.stride(0), vocabulary, block, num_warps=8, **launch)
    _draw[blocks, count](*inputs, cutoffs, *best, finite, logits.stride(0), vocabulary, block, **launch)
    _commit[(count,)](
        *best, finite, state.ints, state.marks, state.ids, rows, positions, out, checked, state.ids.stride(0),
        vocabulary, blocks, triton.next_power_of_2(blocks), num_warps=1, **launch,
    )  # fmt: skip


def sample_torch(
    logits: Tensor, state: SamplingRows, rows: Tensor, positions: Tensor, out: Tensor, checked: Tensor | None = None
) -> None:
    for index, (row, position) in enumerate(zip(rows.tolist(), (positions + 1).tolist(), strict=True)):
        if row < 0:
            continue
        temperature, top_p, min_p, repetition, frequency, presence = state.floats[row].tolist()
        top_k, low, high, may_stop_at, adjusted = state.ints[row].tolist()
        scores, marks = logits[index].float(), state.marks[row]
        if adjusted:
            scores, counts = scores + state.bias[row], marks & COUNT.value
            penalized = torch.where(scores > 0, scores / repetition, scores * repetition)
            scores = torch.where(marks & (IN_PROMPT.value | COUNT.value) != 0, penalized, scores)
            scores = scores - (counts * frequency + counts.clamp(max=1) * presence)
            if position < may_stop_at:
                scores = scores.masked_fill(marks & IS_STOP.value != 0, -torch.inf)
        if temperature > 0:
            noise = _gumbel_torch(low, high, position, torch.arange(len(scores), device=scores.device))
            cut = _cutoff_torch(scores, temperature, top_k, top_p, min_p)
            scores = torch.where(scores >= cut, scores + temperature * noise, -torch.inf)
        out[index] = state.ids[row, position] = token = int(scores.argmax())
        marks[token] += adjusted
        if checked is not None:
            checked[index] = token if logits[index].isfinite().all() else NO_TOKEN.value


def _cutoff_torch(scores: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> float:
    if not top_k and top_p == 1 and not min_p:
        return -torch.inf
    ranked = scores.topk(min(top_k or len(scores), len(scores))).values
    ranked = scores[scores >= ranked[-1]].sort(descending=True).values if top_k else ranked
    weights = ((ranked - ranked[:1]).double() / temperature).exp()
    weights = weights[weights >= min_p]
    want = max(top_p * float(weights.sum()), 0.5)
    kept = len(weights) if top_p == 1 else int((weights.cumsum(0) - weights < want).sum())
    return float(ranked[kept - 1]) if kept else -torch.inf


def _gumbel_torch(low: int, high: int, position: int, ids: Tensor) -> Tensor:
    def mix(x: Tensor) -> Tensor:
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
        x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
        return x ^ (x >> 16)

    a = mix(low + mix(ids.new_tensor(position + high)))
    bits = mix(mix(ids ^ a) + mix(a + high))
    return -(-(-((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)).log1p()).log()
