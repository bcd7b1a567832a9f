"""Which experts each token goes to, and which tokens each expert gets."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch


class Routes(NamedTuple):
    """Both may be views with the same gap between tokens."""

    experts: Tensor  # [tokens, top_k] int32, counted from this rank's first; -1 for another rank's, and for padding
    weights: Tensor  # [tokens, top_k] float32


class Groups(NamedTuple):
    """A pair is one token's route to one expert, numbered `token * top_k + slot`."""

    pairs: Tensor  # [experts, tokens] int32; each expert's pairs in order, then anything
    counts: Tensor  # [experts] int32


class RoutingRule(NamedTuple):
    """How experts are scored, where not by a softmax over all."""

    bias: Tensor | None = None  # [experts] float32. With it scores are sigmoids, and it counts only for the choice.
    groups: int = 1
    top_groups: int = 1  # A group counts as its best score, or with a bias as its two best.


PLAIN = RoutingRule()


@triton.jit
def _in_top_groups(scores: tensor, TOP_GROUPS: constexpr, TWO: constexpr) -> tensor:
    """A group is a row. Those of the others become minus infinity."""
    merit, where = tl.max(scores, 1, return_indices=True)
    if TWO:
        merit += tl.max(tl.where(tl.arange(0, scores.shape[1])[None, :] == where[:, None], float("-inf"), scores), 1)
    g = tl.arange(0, scores.shape[0])
    ahead = (merit[None, :] > merit[:, None]) | ((merit[None, :] == merit[:, None]) & (g[None, :] < g[:, None]))
    return tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS, scores, float("-inf"))


@triton.jit
def _route(
    logits: tensor, rows: tensor, experts: tensor, weights: tensor, load: tensor,
    bias: tensor, GROUPS: constexpr, TOP_GROUPS: constexpr, FIRST: constexpr, HELD: constexpr,
    E: constexpr, TOP_K: constexpr, NORMALIZE: constexpr, BG: constexpr, BE: constexpr, BT: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: scores and top-k for one token. Of equal scores the first wins."""
    token, slots = tl.program_id(0), tl.arange(0, BT)
    g, within = tl.arange(0, BG)[:, None], tl.arange(0, BE)[None, :]
    e, real = g * (E // GROUPS) + within, (g < GROUPS) & (within < E // GROUPS)
    live = (token if rows is None else tl.load(rows + token)) >= 0
    if bias is not None:
        correction_bias = tl.load(bias + e, real, float("-inf"))
    await_inputs(PDL)
    every = tl.load(logits + token * E + e, real, float("-inf")).to(tl.float32)
    scores = every if bias is None else tl.sigmoid(every) + correction_bias
    if TOP_GROUPS < GROUPS:
        scores = _in_top_groups(scores, TOP_GROUPS, bias is not None)
    # The score, as an integer of the same order, above its expert: one maximum then finds both.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(real, (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32) | (E - 1 - e), -(2**63))
    best = tl.zeros((BT,), tl.int64)
    for slot in tl.static_range(TOP_K):
        key = tl.max(keys)
        best = tl.where(slots == slot, key, best)
        keys = tl.where(keys == key, -(2**63), keys)
    chosen = E - 1 - best.to(tl.int32)
    if bias is None:
        high, top = (best >> 32).to(tl.int32), tl.max(every)
        shares = tl.exp(tl.where(high < 0, high ^ 0x7FFFFFFF, high).to(tl.float32, bitcast=True) - top)
        whole = tl.sum(tl.exp(every - top))
    else:
        shares, whole = tl.sigmoid(tl.load(logits + token * E + chosen).to(tl.float32)), 1.0
    shares = tl.where(slots < TOP_K, shares, 0)
    shares /= tl.sum(shares) + 1e-20 if NORMALIZE else whole
    local = chosen - FIRST
    tl.store(experts + token * TOP_K + slots, tl.where(live & (local >= 0) & (local < HELD), local, -1), slots < TOP_K)
    tl.store(weights + token * TOP_K + slots, shares, slots < TOP_K)
    if load is not None:
        tl.atomic_add(load + chosen, 1, live & (slots < TOP_K), sem="relaxed")


def route(
    logits: Tensor, rows: Tensor | None, top_k: int, normalize: bool, held: range, load: Tensor | None = None,
    choice: RoutingRule = PLAIN,
) -> Routes:  # fmt: skip
    """`rows` is negative for padding tokens, which then cost no expert a read. `load` counts each expert's tokens."""
    tokens, experts = logits.shape
    routes = Routes(*(logits.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)))
    blocks = map(triton.next_power_of_2, (choice.groups, experts // choice.groups, top_k))
    _route[(tokens,)](
        logits, rows, *routes, load, *choice, held.start, len(held), experts, top_k, normalize, *blocks,
        num_warps=1, **dependent_launch(logits.device),
    )  # fmt: skip
    return routes


def route_torch(
    logits: Tensor, rows: Tensor | None, top_k: int, normalize: bool, held: range, load: Tensor | None = None,
    choice: RoutingRule = PLAIN,
) -> Routes:  # fmt: skip
    logits, rows = logits.float(), logits.new_zeros(len(logits)) if rows is None else rows
    shares = logits.softmax(-1) if choice.bias is None else logits.sigmoid()
    scores = (logits if choice.bias is None else shares + choice.bias).unflatten(1, (choice.groups, -1))
    if choice.top_groups < choice.groups:
        merit = scores.topk(1 if choice.bias is None else 2).values.sum(2)
        places = merit.argsort(descending=True, stable=True).argsort()
        scores = scores.masked_fill(places[:, :, None] >= choice.top_groups, -torch.inf)
    experts = scores.flatten(1).argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = shares.gather(-1, experts)
    if load is not None:
        load += experts[rows >= 0].flatten().bincount(minlength=len(load))
    here = (experts >= held.start) & (experts < held.stop) & (rows[:, None] >= 0)
    return Routes(
        torch.where(here, experts - held.start, -1).int(),
        weights / (weights.sum(-1, keepdim=True) + 1e-20) if normalize else weights,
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
    TOP_K: constexpr, STRIDE: constexpr, BT: constexpr, BLOCK: constexpr, INVERSE: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: lists one expert's pairs. Scanning needs no atomics, so the order is the same on every run."""
    expert = tl.program_id(0)
    await_inputs(PDL)
    count = 0
    for start in range(0, tokens, BLOCK):
        mine = pairs_of(expert, experts, start + tl.arange(0, BLOCK)[:, None], tokens, TOP_K, STRIDE, BT)
        found = (mine >= 0).to(tl.int32)
        if INVERSE:
            tl.store(pairs + mine, count + tl.cumsum(found) - 1, mine >= 0)
        else:
            tl.store(pairs + expert * tokens + count + tl.cumsum(found) - 1, mine, mine >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


def group(experts: Tensor, held: int, inverse: bool = False) -> Groups:
    """The `inverse` has, in place of the lists, each pair's place in its list or -1."""
    tokens, top_k = experts.shape
    pairs = experts.new_full((tokens, top_k), -1) if inverse else experts.new_empty(held, tokens)
    groups = Groups(pairs, experts.new_empty(held))
    block, warps = (128, 4) if tokens <= 256 else (1024, 8)
    _group[(held,)](
        experts, *groups, tokens, top_k, experts.stride(0), triton.next_power_of_2(top_k), block, inverse,
        num_warps=warps, **dependent_launch(experts.device),
    )  # fmt: skip
    return groups


def group_torch(experts: Tensor, held: int) -> Groups:
    groups = Groups(experts.new_empty(held, len(experts)), experts.new_empty(held))
    for expert in range(held):
        pairs = (experts.flatten() == expert).nonzero()[:, 0]
        groups.pairs[expert, : len(pairs)], groups.counts[expert] = pairs, len(pairs)
    return groups
