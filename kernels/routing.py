"""Which experts each token goes to, and which tokens each expert gets."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.chip import await_inputs, dependent_launch


class Routes(NamedTuple):
    """Both may be views with the same gap between tokens."""

    experts: Tensor  # [tokens, top_k] int32, counted from this rank's first; -1 for another rank's, and for padding
    weights: Tensor  # [tokens, top_k] float32


class Groups(NamedTuple):
    """A pair is one token's route to one expert, numbered `token * top_k + slot`."""

    pairs: Tensor  # [experts, tokens] int32; each expert's pairs in order, then anything
    counts: Tensor  # [experts] int32


@triton.jit
def _route(
    logits: tensor, rows: tensor, experts: tensor, weights: tensor, load: tensor, FIRST: constexpr, HELD: constexpr,
    E: constexpr, TOP_K: constexpr, NORMALIZE: constexpr, BE: constexpr, BT: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: softmax and top-k for one token. Of equal logits the first wins."""
    token = tl.program_id(0)
    e, slots = tl.arange(0, BE), tl.arange(0, BT)
    live = tl.load(rows + token) >= 0
    await_inputs(PDL)
    scores = tl.load(logits + token * E + e, e < E, float("-inf"))
    # The score, as an integer of the same order, above its expert: one maximum then finds both.
    bits = scores.to(tl.int32, bitcast=True)
    keys = (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32) | (BE - 1 - e)
    best = tl.zeros((BT,), tl.int64)
    for slot in tl.static_range(TOP_K):
        key = tl.max(keys)
        best = tl.where(slots == slot, key, best)
        keys = tl.where(keys == key, -(2**63), keys)
    high = (best >> 32).to(tl.int32)
    chosen = tl.where(high < 0, high ^ 0x7FFFFFFF, high).to(tl.float32, bitcast=True)
    top = tl.max(scores)
    shares = tl.where(slots < TOP_K, tl.exp(chosen - top), 0)
    shares /= tl.sum(shares) if NORMALIZE else tl.sum(tl.exp(scores - top))
    local = BE - 1 - (best & (BE - 1)).to(tl.int32) - FIRST
    tl.store(experts + token * TOP_K + slots, tl.where(live & (local >= 0) & (local < HELD), local, -1), slots < TOP_K)
    tl.store(weights + token * TOP_K + slots, shares, slots < TOP_K)
    if load is not None:
        tl.atomic_add(load + FIRST + local, 1, live & (slots < TOP_K), sem="relaxed")


def route(logits: Tensor, rows: Tensor, top_k: int, normalize: bool, held: range, load: Tensor | None = None) -> Routes:
    """`rows` is negative for padding tokens, which then cost no expert a read. `load` counts each expert's tokens."""
    tokens, experts = logits.shape
    routes = Routes(logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k))
    _route[(tokens,)](
        logits, rows, *routes, load, held.start, len(held), experts, top_k, normalize,
        triton.next_power_of_2(experts), triton.next_power_of_2(top_k), num_warps=1, **dependent_launch(logits.device),
    )  # fmt: skip
    return routes


def route_twin(
    logits: Tensor, rows: Tensor, top_k: int, normalize: bool, held: range, load: Tensor | None = None
) -> Routes:
    experts = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = logits.softmax(-1).gather(-1, experts)
    if load is not None:
        load += experts[rows >= 0].flatten().bincount(minlength=len(load))
    here = (experts >= held.start) & (experts < held.stop) & (rows[:, None] >= 0)
    return Routes(
        torch.where(here, experts - held.start, -1).int(),
        weights / weights.sum(-1, keepdim=True) if normalize else weights,
    )


@triton.jit
def pairs_of(
    expert: tensor, experts: tensor, token: tensor, tokens: tensor, TOP_K: constexpr, STRIDE: constexpr, BT: constexpr
) -> tensor:
    """For each of a column of tokens, its pair with that expert, or -1."""
    slots = tl.arange(0, BT)[None, :]
    chosen = tl.load(experts + token * STRIDE + slots, (token < tokens) & (slots < TOP_K), -1, cache_modifier=".cg")
    return tl.max(tl.where(chosen == expert, token * TOP_K + slots, -1), 1)


@triton.jit(do_not_specialize=["tokens"])
def _group(
    experts: tensor, pairs: tensor, counts: tensor, tokens: tensor,
    TOP_K: constexpr, STRIDE: constexpr, BT: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: lists one expert's pairs. Scanning needs no atomics, so the order is the same on every run."""
    expert = tl.program_id(0)
    await_inputs(PDL)
    count = 0
    for start in range(0, tokens, BLOCK):
        mine = pairs_of(expert, experts, start + tl.arange(0, BLOCK)[:, None], tokens, TOP_K, STRIDE, BT)
        found = (mine >= 0).to(tl.int32)
        tl.store(pairs + expert * tokens + count + tl.cumsum(found) - 1, mine, mine >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


def group(experts: Tensor, held: int) -> Groups:
    tokens, top_k = experts.shape
    groups = Groups(experts.new_empty(held, tokens), experts.new_empty(held))
    block, warps = (128, 4) if tokens <= 256 else (1024, 8)
    _group[(held,)](
        experts, *groups, tokens, top_k, experts.stride(0), triton.next_power_of_2(top_k), block,
        num_warps=warps, **dependent_launch(experts.device),
    )  # fmt: skip
    return groups


def group_twin(experts: Tensor, held: int) -> Groups:
    groups = Groups(experts.new_empty(held, len(experts)), experts.new_empty(held))
    for expert in range(held):
        pairs = (experts.flatten() == expert).nonzero()[:, 0]
        groups.pairs[expert, : len(pairs)], groups.counts[expert] = pairs, len(pairs)
    return groups
