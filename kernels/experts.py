"""A mixture-of-experts layer: `add_to + scale * sum(weight * expert(norm(x)))` over the experts of this rank."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import gated
from hocket.kernels.chip import Chip, await_inputs, chip_of, dependent_launch
from hocket.kernels.codes import row_words
from hocket.kernels.linear import Linear, eight_bit_gemm_twin, gemv, linear_twin, skinny_gemm
from hocket.kernels.norm import Norm, rms_norm, rms_norm_twin
from hocket.kernels.packed import Packed, Weight, dense_weight, depth_of, is_ordered, takes_eight_bits, weight_arguments
from hocket.kernels.packed_products import packed_tile_product, packed_vector_product
from hocket.kernels.packed_tiles import packed_expert_gemv_tile, packed_grouped_tile
from hocket.kernels.preparing import quantize, reorder
from hocket.kernels.products import prefetch, store_product, tile_product, vector_product, weight_rows
from hocket.kernels.rounding import Rounded, room_to_round
from hocket.kernels.routing import PLAIN, Choice, Groups, Routes, group, group_twin, pairs_of, route, route_twin
from hocket.kernels.tiles import Tile

Bank = list[Weight]  # Runs of experts that are held alike. Unless a checkpoint mixes formats, there is one.


class Experts(NamedTuple):
    router: Linear  # over all experts, with float32 results
    gate_up: Bank  # [held, 2 * inner, hidden], gates first
    down: Bank  # [held, hidden, inner]
    routed: range  # those that it sends tokens to: the held ones, and any that other lanes hold for it
    top_k: int
    normalize: bool  # whether the chosen experts' weights are made to sum to one
    gate: str
    scale: float = 1.0
    load: Tensor | None = None  # [all experts] int64: how many tokens were routed to each
    choice: Choice = PLAIN
    gate_up_bias: Tensor | None = None  # [held, 2 * inner]
    down_bias: Tensor | None = None  # [held, hidden]
    up: Bank | None = None  # Where gates and ups cannot be joined, `gate_up` has only the gates, and no bias.

    @property
    def held(self) -> int:
        return sum(map(len, self.down))

    @property
    def uniform(self) -> bool:
        """Whether all of it lies in two weights."""
        return len(self.gate_up) == len(self.down) == 1 and not self.up

    @property
    def eight_bit_weight(self) -> Packed | None:
        """The weight that reads the layer's input, if the whole layer can take 8-bit activations."""
        able = self.uniform and takes_eight_bits(self.gate_up[0]) and takes_eight_bits(self.down[0])
        return weight if able and isinstance(weight := self.gate_up[0], Packed) else None

    def routes(self, logits: Tensor, rows: Tensor, kernel: Callable[..., Routes] = route) -> Routes:
        return kernel(logits, rows, self.top_k, self.normalize, self.routed, self.load, self.choice)


@triton.jit
def _gate_up_gemv(
    x: tensor, experts: tensor, bias: tensor, norm: tensor, out: tensor, eps: tensor,
    N: constexpr, K: constexpr, TOP_K: constexpr, BN: constexpr, BK: constexpr, GATE: constexpr,
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one pair's token times BN gate and up rows of its expert."""
    block, pair = tl.program_id(0), tl.program_id(1)
    await_inputs(PDL)
    expert = tl.load(experts + pair).to(tl.int64)
    if expert >= 0:
        rows, token = expert * 2 * N + weight_rows(block, N, BN, GATE), x + pair // TOP_K * K
        if CODE is None:
            product = vector_product(token, weight + rows * K, norm, eps, K, BK, False)
        else:
            product = packed_vector_product(
                token + tl.arange(0, 1), weight, scales, zeros, gains, rows[None, :], norm, eps,
                K, BK, CODE, GROUP, SPAN, SM, False,
            )  # fmt: skip
        if bias is not None:
            product += tl.load(bias + rows).to(tl.float32)[None, :]
        store_product(product, out + pair * N, True, block, 1.0, N, GATE, False)


@triton.jit
def _down_gemv(
    x: tensor, experts: tensor, shares: tensor, bias: tensor, out: tensor, scale: tensor, N: constexpr, K: constexpr,
    TOP_K: constexpr, BT: constexpr, BN: constexpr, BK: constexpr, ADD: constexpr,
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BN outputs of one token, summed over all its experts."""
    block, token = tl.program_id(0), tl.program_id(1)
    slot = tl.arange(0, BT)[:, None, None] if CODE is None else tl.arange(0, BT)
    pair = token * TOP_K + slot
    await_inputs(PDL)
    expert = tl.load(experts + pair, slot < TOP_K, -1).to(tl.int64)
    share = tl.load(shares + pair, expert >= 0, 0)
    if CODE is None:
        rows = weight + (expert * N + weight_rows(block, N, BN, None)[None, :, None]) * K
        total, k = tl.zeros((BT, BN, BK), tl.float32), tl.arange(0, BK)[None, None, :]
        for start in tl.static_range(0, K, BK):
            live = (expert >= 0) & (start + k < K)
            w = tl.load(rows + start + k, live, 0, eviction_policy="evict_first")
            total += w.to(tl.float32) * tl.load(x + pair * K + start + k, live, 0).to(tl.float32)
        product = tl.sum(tl.sum(total * share, 2), 0)[None, :]
    else:  # Empty slots read the first expert, and their products are dropped.
        rows = tl.maximum(expert, 0)[:, None] * N + weight_rows(block, N, BN, None)[None, :]
        each = packed_vector_product(
            x + (token * TOP_K + tl.minimum(slot, TOP_K - 1)) * K, weight, scales, zeros, gains, rows, None, 0.0,
            K, BK, CODE, GROUP, SPAN, SM, False,
        )  # fmt: skip
        product = tl.sum(tl.where(expert[:, None] >= 0, each * share[:, None], 0), 0)[None, :]
    if bias is not None:
        chosen = tl.reshape(expert, (BT, 1))
        biases = tl.load(bias + chosen * N + weight_rows(block, N, BN, None)[None, :], chosen >= 0, 0).to(tl.float32)
        product += tl.sum(biases * tl.reshape(share, (BT, 1)), 0)[None, :]
    store_product(product, out + token * N, True, block, scale, N, None, ADD)


def gemv_tile(weight: Weight, gated: bool) -> Tile:
    if isinstance(weight, Packed):
        return packed_expert_gemv_tile(weight, gated)
    whole = triton.next_power_of_2(weight.shape[2])
    if gated:
        return Tile(1, 2, min(2048, whole), max(1, min(2048, whole) // 256))
    if whole == 2048:
        return Tile(1, 2, 512, 8)
    return Tile(1, 4, min(256 if whole < 2048 else 1024, whole), 8)


def experts_gemv(
    x: Tensor, layer: Experts, rows: Tensor, norm: Norm | None = None, add_to: Tensor | None = None
) -> Tensor:
    """For so few tokens that they seldom share an expert: nothing is grouped."""
    return follow_each_route(x, layer, layer.routes(gemv(x, layer.router, norm), rows), norm, add_to)


def follow_each_route(
    x: Tensor, layer: Experts, routes: Routes, norm: Norm | None = None, add_to: Tensor | None = None
) -> Tensor:
    gate_up, down = layer.gate_up[0], layer.down[0]
    if not layer.uniform or is_ordered(gate_up) or is_ordered(down):
        return follow_grouped_routes(rms_norm(x, norm) if norm else x, layer, routes, add_to)
    tokens, (_, hidden, inner), top_k = len(x), down.shape, layer.top_k
    middle, out = x.new_empty(tokens * top_k, inner), torch.empty_like(x) if add_to is None else add_to
    tile, (gain, eps) = gemv_tile(gate_up, True), norm or (None, 0.0)
    _gate_up_gemv[tile.blocks(2 * inner), tokens * top_k](
        x, routes.experts, layer.gate_up_bias, gain, middle, eps, inner, hidden, top_k, tile.n, tile.k, layer.gate,
        num_warps=tile.warps, **weight_arguments(gate_up), **dependent_launch(x.device),
    )  # fmt: skip
    tile = gemv_tile(down, False)
    _down_gemv[tile.blocks(hidden), tokens](
        middle, *routes, layer.down_bias, out, layer.scale, hidden, inner,
        top_k, triton.next_power_of_2(top_k), tile.n, tile.k, add_to is not None,
        num_warps=tile.warps, **weight_arguments(down), **dependent_launch(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "room"], do_not_specialize_on_alignment=["pairs", "counts", "bias"])
def _grouped_gemm(
    x: tensor, x_scales: tensor, room: tensor, pairs: tensor, counts: tensor, bias: tensor, out: tensor, tokens: tensor,
    N: constexpr, K: constexpr, E: constexpr, PAIRS_PER_INPUT: constexpr, STRIDE: constexpr,
    TOP_K: constexpr, BT: constexpr, ROUTE_STRIDE: constexpr,
    BE: constexpr, BM: constexpr, BN: constexpr, BK: constexpr, STAGES: constexpr, GATE: constexpr,
    AHEAD: constexpr, WAVE: constexpr,
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM of one expert's pairs times BN of its rows. It finds its expert from the counts.

    Without counts, all tokens fit one tile. `pairs` then holds their routes, and each expert has its own programs.
    Without pairs, the rows of `x` and `out` are sorted by expert.
    """
    ROWS: constexpr = N if GATE is None else 2 * N
    BLOCKS: constexpr = (ROWS + BN - 1) // BN
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    e, m = tl.arange(0, BE), tl.arange(0, BM)
    if PDL and counts is None and AHEAD > 0:  # noqa: SIM102
        if tl.program_id(0) < WAVE:
            # A layer's first product guesses. Its second reads the routes early: if too early, it only guesses too.
            wanted = True
            if PAIRS_PER_INPUT == 1:
                wanted = tl.max(pairs_of(tile, pairs, m[:, None], tokens, TOP_K, ROUTE_STRIDE, BT)) >= 0
            if wanted:
                ahead = tile.to(tl.int64) * ROWS + weight_rows(block, N, BN, GATE)
                prefetch(weight + ahead * row_words(K, CODE), row_words(min(AHEAD, K), CODE))
    await_inputs(PDL)
    if counts is None:
        expert, routed = tile, pairs_of(tile, pairs, m[:, None], tokens, TOP_K, ROUTE_STRIDE, BT)
    else:
        tiles = tl.cdiv(tl.load(counts + e, e < E, 0), BM)
        before = tl.cumsum(tiles) <= tile
        expert = tl.sum(before.to(tl.int32))
    if tl.max(routed) >= 0 if counts is None else expert < E:  # Spare rows read many tokens, lest they queue for one.
        if counts is None:
            live, pair = routed >= 0, tl.where(routed >= 0, routed, m % tokens * TOP_K).to(tl.int64)
        else:
            m += (tile - tl.sum(tl.where(before, tiles, 0))) * BM
            count = tl.load(counts + expert)
            if pairs is None:
                pair = tl.sum(tl.load(counts + e, e < expert, 0)).to(tl.int64) + m % count
                live, pair = (m < count) & (pair < tokens), tl.minimum(tl.maximum(pair, 0), tokens - 1)
            else:
                live, pair = m < count, tl.load(pairs + expert * tokens + m % count).to(tl.int64)
        inputs, rows = pair // PAIRS_PER_INPUT, expert.to(tl.int64) * ROWS + weight_rows(block, N, BN, GATE)
        if CODE is None:
            product = tile_product(x + inputs * STRIDE, weight + rows * K, K, BK)
        else:
            product = packed_tile_product(
                x, x_scales, room, inputs, weight, scales, zeros, gains, rows, 0,
                K, K, STRIDE, BK, STAGES, CODE, GROUP, SPAN, SM,
            )  # fmt: skip
        if bias is not None:
            product += tl.load(bias + rows).to(tl.float32)[None, :]
        store_product(product, out + pair[:, None] * N, live[:, None], block, 1.0, N, GATE, False)


@triton.jit(do_not_specialize=["rows"])
def _combine(
    x: tensor, experts: tensor, shares: tensor, out: tensor, scale: tensor, rows: tensor,
    N: constexpr, TOP_K: constexpr, STRIDE: constexpr, BN: constexpr, ADD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BN outputs of one token, as the weighted sum of its pairs.

    With a number of `rows`, those of `x` are in any order, and `experts` names each pair's.
    """
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    n = block * BN + tl.arange(0, BN)[None, :]
    await_inputs(PDL)
    total = tl.zeros((1, BN), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair, at = token * TOP_K + slot, token * STRIDE + slot
        if rows is None:
            here = tl.load(experts + at) >= 0
        else:
            pair = tl.load(experts + at).to(tl.int64)
            here = (pair >= 0) & (pair < rows)
        total += tl.load(x + pair * N + n, here & (n < N), 0).to(tl.float32) * tl.load(shares + at, here, 0)
    store_product(total, out + token * N, True, block, scale, N, None, ADD)


def sum_pairs(
    x: Tensor, routes: Routes, scale: float = 1.0, add_to: Tensor | None = None, rows: int | None = None
) -> Tensor:
    (tokens, top_k), hidden, block = routes.experts.shape, x.shape[1], 1024
    out = x.new_empty(tokens, hidden) if add_to is None else add_to
    _combine[tokens, triton.cdiv(hidden, block)](
        x, *routes, out, scale, rows, hidden, top_k, routes.experts.stride(0), block, add_to is not None,
        **dependent_launch(x.device),
    )  # fmt: skip
    return out


def grouped_tile(load: float, gated: bool, itemsize: int, chip: Chip) -> Tile:
    """`load` is the mean number of tokens that an expert gets."""
    if itemsize == 4 or not chip.roomy:
        return Tile(16 if load <= 16 else 64, 64, 128 // itemsize, 4, 3)
    if load <= 8:
        return Tile(16, 64, 128, 4, 4) if gated else Tile(16, 128, 128, 8, 3)
    if load <= 16:
        return Tile(32, 64, 128, 4, 3)
    return Tile(64, 128, 64, 4, 4) if load <= 32 else Tile(128, 256, 64, 8, 4)


def multiply_groups(
    x: Tensor, layer: Linear, out: Tensor, load: float, experts: Tensor | None, pairs: Tensor | None,
    counts: Tensor | None, rounded: Rounded | None = None,
) -> None:  # fmt: skip
    """`layer` is one run of a bank. Without `experts`, each row of `x` is a pair."""
    weight, chip = layer.weight, chip_of(x.device)
    tokens, top_k, stride = (len(x), 1, 1) if experts is None else (*experts.shape, experts.stride(0))
    if isinstance(weight, Packed):
        tile = packed_grouped_tile(load, weight, rounded is not None, chip)
    else:
        tile = grouped_tile(load, layer.gate is not None, x.itemsize, chip)
    (read, scales), held = rounded[:2] if rounded else (x, None), len(weight)
    most_tiles = held if counts is None else min(len(out), len(out) // tile.m + held)
    _grouped_gemm[(most_tiles * tile.blocks(weight.shape[1]),)](
        read, scales, len(read), pairs, counts, layer.bias, out, tokens, out.shape[1], depth_of(weight), held,
        len(out) // len(x), read.stride(0), top_k, triton.next_power_of_2(top_k), stride,
        triton.next_power_of_2(held), tile.m, tile.n, tile.k, tile.stages, layer.gate,
        tile.ahead, 3 * chip.multiprocessors,
        num_warps=tile.warps, num_stages=tile.stages, **weight_arguments(weight), **dependent_launch(x.device),
    )  # fmt: skip


def _multiply_bank(
    x: Tensor, bank: Bank, bias: Tensor | None, layer: Experts, routes: Routes, groups: Groups | None,
    gate: str | None, rounded: Rounded | None = None,
) -> Tensor:  # fmt: skip
    pairs, rows, first = routes.experts.numel(), bank[0].shape[1], 0
    load, out = pairs / layer.router.outputs, x.new_empty(pairs, rows // 2 if gate else rows)
    for weight in bank:
        inputs = reorder(x, weight, routes.experts, first)
        lists, counts = (part[first:] if first else part for part in groups) if groups else (routes.experts, None)
        run = Linear(weight, None if bias is None else bias[first:], gate)
        multiply_groups(inputs, run, out, load, routes.experts, lists, counts, rounded)
        first += len(weight)
    return out


def experts_grouped(
    x: Tensor, layer: Experts, rows: Tensor, before: Norm | Rounded | None = None, add_to: Tensor | None = None,
    eight_bits: bool = False,
) -> Tensor:  # fmt: skip
    """Groups the tokens by expert, so that an expert's weights are read once for all of them."""
    if isinstance(before, Norm):
        rounded = room_to_round(len(x), weight) if eight_bits and (weight := layer.eight_bit_weight) else None
        x, before = rms_norm(x, before, None, rounded), rounded
    routes = layer.routes(skinny_gemm(x, layer.router), rows)
    return follow_grouped_routes(x, layer, routes, add_to, eight_bits, before)


def follow_grouped_routes(
    x: Tensor, layer: Experts, routes: Routes, add_to: Tensor | None = None, eight_bits: bool = False,
    rounded: Rounded | None = None,
) -> Tensor:  # fmt: skip
    groups = None if len(x) <= 16 and layer.uniform else group(routes.experts, layer.held)
    multiply = functools.partial(_multiply_bank, layer=layer, routes=routes, groups=groups)
    if eight_bits and (weight := layer.eight_bit_weight):  # The gate runs in the pass that rounds its result.
        middle = multiply(x, layer.gate_up, layer.gate_up_bias, gate=None, rounded=quantize(x, weight, rounded))
        (down,) = layer.down
        assert isinstance(down, Packed)
        results = multiply(middle, layer.down, layer.down_bias, gate=None, rounded=quantize(middle, down, layer.gate))
    else:
        if layer.up:
            halves = [multiply(x, bank, None, gate=None) for bank in (layer.gate_up, layer.up)]
            middle = gated(torch.cat(halves, 1), layer.gate)
        else:
            middle = multiply(x, layer.gate_up, layer.gate_up_bias, gate=layer.gate)
        results = multiply(middle, layer.down, layer.down_bias, gate=None)
    return sum_pairs(results, routes, layer.scale, add_to)


def experts_twin(
    x: Tensor, layer: Experts, rows: Tensor, before: Norm | Rounded | None = None, add_to: Tensor | None = None,
    eight_bits: bool = False,
) -> Tensor:  # fmt: skip
    """It rounds each expert's tokens for itself."""
    x = rms_norm_twin(x, before) if isinstance(before, Norm) else x
    routes = layer.routes(linear_twin(x, layer.router), rows, route_twin)
    return follow_grouped_routes_twin(x, layer, routes, add_to, eight_bits)


def follow_grouped_routes_twin(
    x: Tensor, layer: Experts, routes: Routes, add_to: Tensor | None = None, eight_bits: bool = False
) -> Tensor:
    groups, total = group_twin(routes.experts, layer.held), x.new_zeros(x.shape, dtype=torch.float32)
    multiply: Callable[..., Tensor] = eight_bit_gemm_twin if eight_bits and layer.eight_bit_weight else linear_twin
    for expert, count in enumerate(groups.counts.tolist()):
        if count:
            pairs = groups.pairs[expert, :count].long()
            first = Linear(*_expert(layer.gate_up, layer.gate_up_bias, expert), layer.gate)
            if layer.up:
                halves = first.weight, _expert(layer.up, None, expert)[0]
                first = first._replace(weight=torch.cat([dense_weight(half, x.dtype) for half in halves]))
            last = Linear(*_expert(layer.down, layer.down_bias, expert), scale=layer.scale, float32=True)
            result = multiply(multiply(x[pairs // layer.top_k], first), last)
            total.index_add_(0, pairs // layer.top_k, result * routes.weights.flatten()[pairs, None])
    return total.to(x.dtype) if add_to is None else add_to.add_(total)


def _expert(bank: Bank, biases: Tensor | None, index: int) -> tuple[Weight, Tensor | None]:
    bias = None if biases is None else biases[index]
    for run in bank:
        if index < len(run):
            break
        index -= len(run)
    return run[index], bias
