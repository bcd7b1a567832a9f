"""Experts for many tokens, on tensor cores: two grouped products and a weighted sum."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import gated
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import prefetch
from hocket.kernels.gemm.inner_loops import store_product, tile_product, weight_rows
from hocket.kernels.gemm.linear import Linear, skinny_gemm
from hocket.kernels.gemm.quantized_loops import packed_tile_product
from hocket.kernels.gemm.quantized_tiles import packed_grouped_tile
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.moe.experts import Bank, Experts
from hocket.kernels.moe.routing import Groups, Routes, group, pairs_of
from hocket.kernels.norm import Norm, rms_norm
from hocket.kernels.quant.activations import QuantizedActivations, room_to_round
from hocket.kernels.quant.codes import row_words
from hocket.kernels.quant.matrix import QuantizedMatrix, depth_of, weight_arguments
from hocket.kernels.quant.prologue import quantize, reorder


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


def grouped_tile(load: float, gated: bool, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    """`load` is the mean number of tokens that an expert gets."""
    if itemsize == 4 or not gpu_info.roomy:
        return Tile(16 if load <= 16 else 64, 64, 128 // itemsize, 4, 3)
    if load <= 8:
        return Tile(16, 64, 128, 4, 4) if gated else Tile(16, 128, 128, 8, 3)
    if load <= 16:
        return Tile(32, 64, 128, 4, 3)
    return Tile(64, 128, 64, 4, 4) if load <= 32 else Tile(128, 256, 64, 8, 4)


def multiply_groups(
    x: Tensor, layer: Linear, out: Tensor, load: float, experts: Tensor | None, pairs: Tensor | None,
    counts: Tensor | None, rounded: QuantizedActivations | None = None,
) -> None:  # fmt: skip
    """`layer` is one run of a bank. Without `experts`, each row of `x` is a pair."""
    weight, gpu_info = layer.weight, device_info(x.device)
    tokens, top_k, stride = (len(x), 1, 1) if experts is None else (*experts.shape, experts.stride(0))
    if isinstance(weight, QuantizedMatrix):
        tile = packed_grouped_tile(load, weight, rounded is not None, gpu_info)
    else:
        tile = grouped_tile(load, layer.gate is not None, x.itemsize, gpu_info)
    (read, scales), held = rounded[:2] if rounded else (x, None), len(weight)
    most_tiles = held if counts is None else min(len(out), len(out) // tile.m + held)
    _grouped_gemm[(most_tiles * tile.blocks(weight.shape[1]),)](
        read, scales, len(read), pairs, counts, layer.bias, out, tokens, out.shape[1], depth_of(weight), held,
        len(out) // len(x), read.stride(0), top_k, triton.next_power_of_2(top_k), stride,
        triton.next_power_of_2(held), tile.m, tile.n, tile.k, tile.stages, layer.gate,
        tile.ahead, 3 * gpu_info.multiprocessors,
        num_warps=tile.warps, num_stages=tile.stages, **weight_arguments(weight), **dependent_launch(x.device),
    )  # fmt: skip


def _multiply_bank(
    x: Tensor, bank: Bank, bias: Tensor | None, layer: Experts, routes: Routes, groups: Groups | None,
    gate: str | None, rounded: QuantizedActivations | None = None,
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
    x: Tensor, layer: Experts, rows: Tensor, before: Norm | QuantizedActivations | None = None, add_to: Tensor | None = None,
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
    rounded: QuantizedActivations | None = None,
) -> Tensor:  # fmt: skip
    groups = None if len(x) <= 16 and layer.uniform else group(routes.experts, layer.held)
    multiply = functools.partial(_multiply_bank, layer=layer, routes=routes, groups=groups)
    if eight_bits and (weight := layer.eight_bit_weight):  # The gate runs in the pass that rounds its result.
        middle = multiply(x, layer.gate_up, layer.gate_up_bias, gate=None, rounded=quantize(x, weight, rounded))
        (down,) = layer.down
        assert isinstance(down, QuantizedMatrix)
        results = multiply(middle, layer.down, layer.down_bias, gate=None, rounded=quantize(middle, down, layer.gate))
    else:
        if layer.up:
            halves = [multiply(x, bank, None, gate=None) for bank in (layer.gate_up, layer.up)]
            middle = gated(torch.cat(halves, 1), layer.gate)
        else:
            middle = multiply(x, layer.gate_up, layer.gate_up_bias, gate=layer.gate)
        results = multiply(middle, layer.down, layer.down_bias, gate=None)
    return sum_pairs(results, routes, layer.scale, add_to)
