"""Which experts each token goes to, and which tokens each expert gets.

A pair is one token's route to one expert, numbered `token * top_k + choice`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch


class Routes(NamedTuple):
    """Each token's experts and their weights. Both may be views, with the same stride between tokens."""

    experts: Tensor  # [tokens, top_k] int32, counted from this rank's first; -1 for another rank's, and for padding
    weights: Tensor  # [tokens, top_k] float32


class Groups(NamedTuple):
    """The pairs, grouped by expert."""

    pairs: Tensor  # [experts, tokens] int32: each expert's pairs in order, and then undefined values
    counts: Tensor  # [experts] int32


class RoutingRule(NamedTuple):
    """How experts are scored. The defaults are a softmax over all of them."""

    # [experts] float32. With this correction bias the scores are sigmoids. It affects the choice, but not the weights.
    bias: Tensor | None = None
    groups: int = 1
    # Experts are chosen from only this many groups. A group scores as its best expert, or with a bias as its two best.
    top_groups: int = 1


PLAIN = RoutingRule()


@triton.jit
def _in_top_groups(scores: tensor, TOP_GROUPS: constexpr, SUM_BEST_TWO: constexpr) -> tensor:
    """Sets `scores` [groups, experts in a group] to minus infinity outside the best TOP_GROUPS groups."""
    group_score, best = tl.max(scores, 1, return_indices=True)
    if SUM_BEST_TWO:
        is_best = tl.arange(0, scores.shape[1])[None, :] == best[:, None]
        group_score += tl.max(tl.where(is_best, float("-inf"), scores), 1)
    # Entry [i, j] says whether group j ranks before group i.
    index = tl.arange(0, scores.shape[0])
    is_higher = group_score[None, :] > group_score[:, None]
    wins_tie = (group_score[None, :] == group_score[:, None]) & (index[None, :] < index[:, None])
    rank = tl.sum((is_higher | wins_tie).to(tl.int32), 1)
    return tl.where(rank[:, None] < TOP_GROUPS, scores, float("-inf"))


@triton.jit
def _flip_negatives(bits: tensor) -> tensor:
    """Maps the bits of a float32 to an int32 that sorts in the same order, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _route(
    logits: tensor,  # [tokens, E]
    slots: tensor,  # [tokens] or None
    # The results.
    experts: tensor,
    weights: tensor,
    load: tensor,
    # The routing rule.
    bias: tensor,
    GROUPS: constexpr,
    TOP_GROUPS: constexpr,
    TOP_K: constexpr,
    NORMALIZE: constexpr,
    # The experts that tokens may be sent to.
    FIRST_EXPERT: constexpr,
    NUM_ROUTED: constexpr,
    # Sizes.
    E: constexpr,
    BLOCK_GROUPS: constexpr,
    BLOCK_MEMBERS: constexpr,
    BLOCK_TOP_K: constexpr,
    PDL: constexpr,
) -> None:
    """One program: scores and top-k for one token. Of equal scores the first wins."""
    token = tl.program_id(0)
    choices = tl.arange(0, BLOCK_TOP_K)
    groups = tl.arange(0, BLOCK_GROUPS)[:, None]
    members = tl.arange(0, BLOCK_MEMBERS)[None, :]
    ids = groups * (E // GROUPS) + members
    exists = (groups < GROUPS) & (members < E // GROUPS)
    is_real_token = (token if slots is None else tl.load(slots + token)) >= 0
    if bias is not None:
        correction_bias = tl.load(bias + ids, exists, float("-inf"))
    await_inputs(PDL)

    token_logits = tl.load(logits + token * E + ids, exists, float("-inf")).to(tl.float32)
    scores = token_logits if bias is None else tl.sigmoid(token_logits) + correction_bias
    if TOP_GROUPS < GROUPS:
        scores = _in_top_groups(scores, TOP_GROUPS, SUM_BEST_TWO=bias is not None)

    # A key has the score in its high half and the expert in its low half, so that one maximum finds both.
    sortable = _flip_negatives(scores.to(tl.int32, bitcast=True))
    keys = (sortable.to(tl.int64) << 32) | (E - 1 - ids)
    keys = tl.where(exists, keys, -(2**63))
    top_keys = tl.zeros((BLOCK_TOP_K,), tl.int64)
    for choice in tl.static_range(TOP_K):
        key = tl.max(keys)
        top_keys = tl.where(choices == choice, key, top_keys)
        keys = tl.where(keys == key, -(2**63), keys)
    chosen = E - 1 - top_keys.to(tl.int32)

    if bias is None:
        top_sortable = (top_keys >> 32).to(tl.int32)
        row_max = tl.max(token_logits)
        top_logits = _flip_negatives(top_sortable).to(tl.float32, bitcast=True)
        top_weights = tl.exp(top_logits - row_max)
        row_sum = tl.sum(tl.exp(token_logits - row_max))
    else:
        top_weights = tl.sigmoid(tl.load(logits + token * E + chosen).to(tl.float32))
        row_sum = 1.0
    top_weights = tl.where(choices < TOP_K, top_weights, 0)
    if NORMALIZE:
        top_weights /= tl.sum(top_weights) + 1e-20
    else:
        top_weights /= row_sum

    local = chosen - FIRST_EXPERT
    expert_pointers = experts + token * TOP_K + choices
    is_routed = is_real_token & (local >= 0) & (local < NUM_ROUTED)
    tl.store(expert_pointers, tl.where(is_routed, local, -1), choices < TOP_K)
    tl.store(weights + token * TOP_K + choices, top_weights, choices < TOP_K)
    if load is not None:
        tl.atomic_add(load + chosen, 1, is_real_token & (choices < TOP_K), sem="relaxed")


def route(
    logits: Tensor,
    slots: Tensor | None,
    top_k: int,
    normalize: bool,
    routed: range,
    load: Tensor | None = None,
    choice: RoutingRule = PLAIN,
) -> Routes:
    """Chooses each token's experts, and drops those outside `routed`.

    `slots` is negative for padding tokens, which go to no expert. Each expert's number of tokens is added to `load`.
    """
    num_tokens, num_experts = logits.shape
    routes = Routes(
        experts=logits.new_empty(num_tokens, top_k, dtype=torch.int32),
        weights=logits.new_empty(num_tokens, top_k, dtype=torch.float32),
    )
    _route[(num_tokens,)](
        logits=logits,
        slots=slots,
        experts=routes.experts,
        weights=routes.weights,
        load=load,
        bias=choice.bias,
        GROUPS=choice.groups,
        TOP_GROUPS=choice.top_groups,
        TOP_K=top_k,
        NORMALIZE=normalize,
        FIRST_EXPERT=routed.start,
        NUM_ROUTED=len(routed),
        E=num_experts,
        BLOCK_GROUPS=triton.next_power_of_2(choice.groups),
        BLOCK_MEMBERS=triton.next_power_of_2(num_experts // choice.groups),
        BLOCK_TOP_K=triton.next_power_of_2(top_k),
        num_warps=1,
        **dependent_launch(logits.device),
    )
    return routes


def route_torch(
    logits: Tensor,
    slots: Tensor | None,
    top_k: int,
    normalize: bool,
    routed: range,
    load: Tensor | None = None,
    choice: RoutingRule = PLAIN,
) -> Routes:
    logits = logits.float()
    if slots is None:
        slots = logits.new_zeros(len(logits))
    is_real_token = slots >= 0
    if choice.bias is None:
        all_weights = logits.softmax(-1)
        scores = logits
    else:
        all_weights = logits.sigmoid()
        scores = all_weights + choice.bias

    scores = scores.unflatten(1, (choice.groups, -1))
    if choice.top_groups < choice.groups:
        group_scores = scores.topk(1 if choice.bias is None else 2).values.sum(2)
        group_ranks = group_scores.argsort(descending=True, stable=True).argsort()
        scores = scores.masked_fill(group_ranks[:, :, None] >= choice.top_groups, -torch.inf)
    experts = scores.flatten(1).argsort(dim=-1, descending=True, stable=True)[:, :top_k]

    weights = all_weights.gather(-1, experts)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if load is not None:
        load += experts[is_real_token].flatten().bincount(minlength=len(load))
    is_routed = (experts >= routed.start) & (experts < routed.stop) & is_real_token[:, None]
    return Routes(experts=torch.where(is_routed, experts - routed.start, -1).int(), weights=weights)


@triton.jit
def pairs_of(
    expert: tensor,
    experts: tensor,
    tokens: tensor,
    num_tokens: tensor,
    TOP_K: constexpr,
    ROUTE_STRIDE: constexpr,
    BLOCK_TOP_K: constexpr,
) -> tensor:
    """Returns, for each of `tokens` [M, 1], its pair with `expert`, or -1 if it did not choose that one."""
    choices = tl.arange(0, BLOCK_TOP_K)[None, :]
    pointers = experts + tokens * ROUTE_STRIDE + choices
    chosen = tl.load(pointers, (tokens < num_tokens) & (choices < TOP_K), -1, cache_modifier=".cg")
    return tl.max(tl.where(chosen == expert, tokens * TOP_K + choices, -1), 1)


@triton.jit(do_not_specialize=["num_tokens"])
def _group(
    experts: tensor,  # [tokens, TOP_K], with rows ROUTE_STRIDE apart
    pairs: tensor,  # result [experts, tokens], or with INVERSE [tokens, TOP_K]
    counts: tensor,  # result [experts]
    num_tokens: tensor,
    TOP_K: constexpr,
    ROUTE_STRIDE: constexpr,
    BLOCK_TOP_K: constexpr,
    BLOCK: constexpr,
    INVERSE: constexpr,
    PDL: constexpr,
) -> None:
    """One program: lists one expert's pairs. Scanning needs no atomics, so the order is the same on every run."""
    expert = tl.program_id(0)
    await_inputs(PDL)
    count = 0
    for start in range(0, num_tokens, BLOCK):
        tokens = start + tl.arange(0, BLOCK)[:, None]
        pair = pairs_of(expert, experts, tokens, num_tokens, TOP_K, ROUTE_STRIDE, BLOCK_TOP_K)
        is_routed = pair >= 0
        found = is_routed.to(tl.int32)
        if INVERSE:
            tl.store(pairs + pair, count + tl.cumsum(found) - 1, is_routed)
        else:
            tl.store(pairs + expert * num_tokens + count + tl.cumsum(found) - 1, pair, is_routed)
        count += tl.sum(found)
    tl.store(counts + expert, count)


def group(experts: Tensor, num_experts: int, inverse: bool = False) -> Groups:
    """Lists each expert's pairs. With `inverse`, `pairs` instead has each pair's position in its list, or -1."""
    num_tokens, top_k = experts.shape
    if inverse:
        pairs = experts.new_full((num_tokens, top_k), -1)
    else:
        pairs = experts.new_empty(num_experts, num_tokens)
    counts = experts.new_empty(num_experts)
    is_small = num_tokens <= 256
    _group[(num_experts,)](
        experts=experts,
        pairs=pairs,
        counts=counts,
        num_tokens=num_tokens,
        TOP_K=top_k,
        ROUTE_STRIDE=experts.stride(0),
        BLOCK_TOP_K=triton.next_power_of_2(top_k),
        BLOCK=128 if is_small else 1024,
        INVERSE=inverse,
        num_warps=4 if is_small else 8,
        **dependent_launch(experts.device),
    )
    return Groups(pairs=pairs, counts=counts)


def group_torch(experts: Tensor, num_experts: int) -> Groups:
    groups = Groups(pairs=experts.new_empty(num_experts, len(experts)), counts=experts.new_empty(num_experts))
    for expert in range(num_experts):
        pairs = (experts.flatten() == expert).nonzero()[:, 0]
        groups.pairs[expert, : len(pairs)] = pairs
        groups.counts[expert] = len(pairs)
    return groups
