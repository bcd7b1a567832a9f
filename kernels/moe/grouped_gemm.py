"""Experts for many tokens, on tensor cores: two grouped products and a weighted sum.

A pair is one token's route to one expert, numbered `token * top_k + choice`.
"""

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
from hocket.kernels.gemm.quantized_loops import quantized_tile_product
from hocket.kernels.gemm.quantized_tiles import quantized_grouped_tile
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.moe.experts import Bank, Experts
from hocket.kernels.moe.routing import Groups, Routes, group, pairs_of
from hocket.kernels.norm import Norm, rms_norm
from hocket.kernels.quant.activations import QuantizedActivations, room_to_round
from hocket.kernels.quant.codes import row_words
from hocket.kernels.quant.matrix import QuantizedMatrix, depth_of, weight_arguments
from hocket.kernels.quant.prologue import quantize, reorder

MAX_UNGROUPED_TOKENS = 16  # This many tokens fit the smallest tile, so they need not be grouped by expert first.


@triton.jit(
    do_not_specialize=["num_tokens", "x_scale_stride"], do_not_specialize_on_alignment=["pairs", "counts", "bias"]
)
def _grouped_gemm(
    x: tensor,  # [tokens or pairs, K], with rows X_STRIDE apart
    x_scales: tensor,  # only for 8-bit activations
    x_scale_stride: tensor,
    out: tensor,  # [pairs, N]
    # The routes.
    pairs: tensor,
    counts: tensor,
    num_tokens: tensor,
    TOP_K: constexpr,
    BLOCK_TOP_K: constexpr,
    ROUTE_STRIDE: constexpr,
    PAIRS_PER_INPUT: constexpr,  # TOP_K where `x` has a row for each token, and 1 where it has one for each pair
    # The experts' weights, from `weight_arguments`.
    weight: tensor,
    scales: tensor,
    zeros: tensor,
    gains: tensor,
    CODE: constexpr,
    GROUP: constexpr,
    SPAN: constexpr,
    SM: constexpr,
    # The epilogue.
    bias: tensor,
    GATE: constexpr,
    # Sizes.
    N: constexpr,
    K: constexpr,
    E: constexpr,
    X_STRIDE: constexpr,
    BLOCK_E: constexpr,
    BM: constexpr,
    BN: constexpr,
    BK: constexpr,
    STAGES: constexpr,
    PREFETCH: constexpr,  # how many columns of the weight to fetch while the previous kernel still runs
    FIRST_WAVE: constexpr,  # how many programs do so
    PDL: constexpr,
) -> None:
    """One program: BM of one expert's pairs times BN of its rows.

    The routes come in one of three forms:
    - `pairs` and `counts` are a `Groups`, and a program finds its expert from the counts.
    - Without `counts`, all tokens fit one tile. `pairs` is then `Routes.experts`, and each expert has its own programs.
    - Without `pairs`, the rows of `x` and `out` are sorted by expert.
    """
    EXPERT_ROWS: constexpr = N if GATE is None else 2 * N
    BLOCKS: constexpr = (EXPERT_ROWS + BN - 1) // BN
    tile = tl.program_id(0) // BLOCKS
    block = tl.program_id(0) % BLOCKS
    ids = tl.arange(0, BLOCK_E)
    m = tl.arange(0, BM)
    if PDL and counts is None and PREFETCH > 0:  # noqa: SIM102
        if tl.program_id(0) < FIRST_WAVE:
            # A layer's first product guesses that every expert is used. Its second reads the routes before the wait.
            # If they are not written yet, that is only a wrong guess.
            is_wanted = True
            if PAIRS_PER_INPUT == 1:
                early_pairs = pairs_of(tile, pairs, m[:, None], num_tokens, TOP_K, ROUTE_STRIDE, BLOCK_TOP_K)
                is_wanted = tl.max(early_pairs) >= 0
            if is_wanted:
                early_rows = tile.to(tl.int64) * EXPERT_ROWS + weight_rows(block, N, BN, GATE)
                prefetch(weight + early_rows * row_words(K, CODE), row_words(min(PREFETCH, K), CODE))
    await_inputs(PDL)

    # Find this tile's expert.
    if counts is None:
        expert = tile
        token_pairs = pairs_of(expert, pairs, m[:, None], num_tokens, TOP_K, ROUTE_STRIDE, BLOCK_TOP_K)
        has_work = tl.max(token_pairs) >= 0
    else:
        expert_tiles = tl.cdiv(tl.load(counts + ids, ids < E, 0), BM)
        is_earlier = tl.cumsum(expert_tiles) <= tile
        expert = tl.sum(is_earlier.to(tl.int32))
        has_work = expert < E

    if has_work:
        # Find its pairs. Spare rows wrap around, because they would queue if they all read the same token.
        if counts is None:
            live = token_pairs >= 0
            pair = tl.where(live, token_pairs, m % num_tokens * TOP_K).to(tl.int64)
        else:
            earlier_tiles = tl.sum(tl.where(is_earlier, expert_tiles, 0))
            m += (tile - earlier_tiles) * BM
            count = tl.load(counts + expert)
            if pairs is None:
                first_pair = tl.sum(tl.load(counts + ids, ids < expert, 0)).to(tl.int64)
                pair = first_pair + m % count
                live = (m < count) & (pair < num_tokens)
                pair = tl.minimum(tl.maximum(pair, 0), num_tokens - 1)
            else:
                live = m < count
                pair = tl.load(pairs + expert * num_tokens + m % count).to(tl.int64)

        inputs = pair // PAIRS_PER_INPUT
        rows = expert.to(tl.int64) * EXPERT_ROWS + weight_rows(block, N, BN, GATE)
        if CODE is None:
            product = tile_product(x + inputs * X_STRIDE, weight + rows * K, K, BK)
        else:
            product = quantized_tile_product(
                x=x,
                x_scales=x_scales,
                x_scale_stride=x_scale_stride,
                tokens=inputs,
                rows=rows,
                k_start=0,
                weight=weight,
                scales=scales,
                zeros=zeros,
                gains=gains,
                CODE=CODE,
                GROUP=GROUP,
                SPAN=SPAN,
                SM=SM,
                K=K,
                DEPTH=K,
                X_STRIDE=X_STRIDE,
                BK=BK,
                STAGES=STAGES,
            )
        if bias is not None:
            product += tl.load(bias + rows).to(tl.float32)[None, :]
        out_rows = out + pair[:, None] * N
        store_product(product, out_rows, live=live[:, None], block=block, scale=1.0, N=N, GATE=GATE, ADD=False)


@triton.jit(do_not_specialize=["num_rows"])
def _combine(
    x: tensor,  # [pairs, N]
    experts: tensor,  # [tokens, TOP_K], with rows ROUTE_STRIDE apart
    route_weights: tensor,  # laid out as `experts`
    out: tensor,  # [tokens, N]
    scale: tensor,
    num_rows: tensor,
    N: constexpr,
    TOP_K: constexpr,
    ROUTE_STRIDE: constexpr,
    BN: constexpr,
    ADD: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BN outputs of one token, as the weighted sum of its pairs.

    With `num_rows`, `x` has that many rows in any order, and `experts` instead holds each pair's row.
    """
    token = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    columns = block * BN + tl.arange(0, BN)[None, :]
    await_inputs(PDL)
    acc = tl.zeros((1, BN), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = token * TOP_K + choice
        route = token * ROUTE_STRIDE + choice
        if num_rows is None:
            is_local = tl.load(experts + route) >= 0
        else:
            row = tl.load(experts + route).to(tl.int64)
            is_local = (row >= 0) & (row < num_rows)
        value = tl.load(x + row * N + columns, is_local & (columns < N), 0).to(tl.float32)
        acc += value * tl.load(route_weights + route, is_local, 0)
    store_product(acc, out + token * N, live=True, block=block, scale=scale, N=N, GATE=None, ADD=ADD)


def sum_pairs(
    x: Tensor, routes: Routes, scale: float = 1.0, add_to: Tensor | None = None, num_rows: int | None = None
) -> Tensor:
    """Returns each token's weighted sum of its pairs' rows of `x`. `_combine` explains `num_rows`."""
    num_tokens, top_k = routes.experts.shape
    hidden_size = x.shape[1]
    block = 1024
    out = x.new_empty(num_tokens, hidden_size) if add_to is None else add_to
    _combine[num_tokens, triton.cdiv(hidden_size, block)](
        x=x,
        experts=routes.experts,
        route_weights=routes.weights,
        out=out,
        scale=scale,
        num_rows=num_rows,
        N=hidden_size,
        TOP_K=top_k,
        ROUTE_STRIDE=routes.experts.stride(0),
        BN=block,
        ADD=add_to is not None,
        **dependent_launch(x.device),
    )
    return out


def grouped_tile(tokens_per_expert: float, gated: bool, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    if itemsize == 4 or not gpu_info.roomy:
        return Tile(m=16 if tokens_per_expert <= 16 else 64, n=64, k=128 // itemsize, warps=4, stages=3)
    if tokens_per_expert <= 8 and gated:
        return Tile(m=16, n=64, k=128, warps=4, stages=4)
    if tokens_per_expert <= 8:
        return Tile(m=16, n=128, k=128, warps=8, stages=3)
    if tokens_per_expert <= 16:
        return Tile(m=32, n=64, k=128, warps=4, stages=3)
    if tokens_per_expert <= 32:
        return Tile(m=64, n=128, k=64, warps=4, stages=4)
    return Tile(m=128, n=256, k=64, warps=8, stages=4)


def multiply_groups(
    x: Tensor,
    layer: Linear,
    out: Tensor,
    tokens_per_expert: float,
    experts: Tensor | None,
    pairs: Tensor | None,
    counts: Tensor | None,
    quantized: QuantizedActivations | None = None,
) -> None:
    """Multiplies each pair's input by its expert's weight. `layer` is one run of a bank.

    Without `experts`, each row of `x` is a pair. `_grouped_gemm` explains `pairs` and `counts`.
    """
    weight = layer.weight
    num_experts = len(weight)
    num_pairs = len(out)
    gpu_info = device_info(x.device)
    if experts is None:
        num_tokens = len(x)
        top_k = 1
        route_stride = 1
    else:
        num_tokens, top_k = experts.shape
        route_stride = experts.stride(0)
    if isinstance(weight, QuantizedMatrix):
        tile = quantized_grouped_tile(tokens_per_expert, weight, quantized is not None, gpu_info)
    else:
        tile = grouped_tile(tokens_per_expert, layer.gate is not None, x.itemsize, gpu_info)
    inputs = quantized.codes if quantized else x
    # Only the device knows the counts, so the grid allows for one partly filled tile for each expert.
    max_tiles = num_experts if counts is None else min(num_pairs, num_pairs // tile.m + num_experts)
    _grouped_gemm[(max_tiles * tile.blocks(weight.shape[1]),)](
        x=inputs,
        x_scales=quantized.scales if quantized else None,
        x_scale_stride=len(inputs),
        out=out,
        pairs=pairs,
        counts=counts,
        num_tokens=num_tokens,
        TOP_K=top_k,
        BLOCK_TOP_K=triton.next_power_of_2(top_k),
        ROUTE_STRIDE=route_stride,
        PAIRS_PER_INPUT=num_pairs // len(x),
        **weight_arguments(weight),
        bias=layer.bias,
        GATE=layer.gate,
        N=out.shape[1],
        K=depth_of(weight),
        E=num_experts,
        X_STRIDE=inputs.stride(0),
        BLOCK_E=triton.next_power_of_2(num_experts),
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        STAGES=tile.stages,
        PREFETCH=tile.ahead,
        FIRST_WAVE=3 * gpu_info.multiprocessors,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **dependent_launch(x.device),
    )


def _multiply_bank(
    x: Tensor,
    bank: Bank,
    bias: Tensor | None,
    layer: Experts,
    routes: Routes,
    groups: Groups | None,
    gate: str | None,
    quantized: QuantizedActivations | None = None,
) -> Tensor:
    """Returns a row for each pair, from one grouped product for each run of the bank."""
    num_pairs = routes.experts.numel()
    expert_rows = bank[0].shape[1]
    tokens_per_expert = num_pairs / layer.router.outputs
    out = x.new_empty(num_pairs, expert_rows // 2 if gate else expert_rows)
    first_expert = 0
    for weight in bank:
        inputs = reorder(x, weight, routes.experts, first_expert)
        pairs = routes.experts
        counts = None
        if groups:
            pairs = groups.pairs[first_expert:] if first_expert else groups.pairs
            counts = groups.counts[first_expert:] if first_expert else groups.counts
        run = Linear(weight, bias=None if bias is None else bias[first_expert:], gate=gate)
        multiply_groups(inputs, run, out, tokens_per_expert, routes.experts, pairs, counts, quantized)
        first_expert += len(weight)
    return out


def experts_grouped(
    x: Tensor,
    layer: Experts,
    slots: Tensor,
    before: Norm | QuantizedActivations | None = None,
    add_to: Tensor | None = None,
    eight_bits: bool = False,
) -> Tensor:
    """Runs the layer with the tokens grouped by expert, so that an expert's weights are read once for all of them."""
    if isinstance(before, Norm):
        weight = layer.eight_bit_weight if eight_bits else None
        quantized = room_to_round(len(x), weight) if weight else None
        x = rms_norm(x, before, rounded=quantized)
    else:
        quantized = before
    routes = layer.routes(skinny_gemm(x, layer.router), slots)
    return follow_grouped_routes(x, layer, routes, add_to, eight_bits, quantized)


def follow_grouped_routes(
    x: Tensor,
    layer: Experts,
    routes: Routes,
    add_to: Tensor | None = None,
    eight_bits: bool = False,
    rounded: QuantizedActivations | None = None,
) -> Tensor:
    """Runs the experts on tokens that are already routed. `rounded` is `x` in 8 bits, if the caller has that."""
    groups = None
    if len(x) > MAX_UNGROUPED_TOKENS or not layer.uniform:
        groups = group(routes.experts, layer.held)
    multiply = functools.partial(_multiply_bank, layer=layer, routes=routes, groups=groups)

    eight_bit_weight = layer.eight_bit_weight if eight_bits else None
    if eight_bit_weight:
        quantized = quantize(x, eight_bit_weight, rounded)
        gate_up = multiply(x, layer.gate_up, layer.gate_up_bias, gate=None, quantized=quantized)
        (down,) = layer.down
        assert isinstance(down, QuantizedMatrix)
        quantized = quantize(gate_up, down, layer.gate)  # The gate runs in the pass that quantizes its result.
        results = multiply(gate_up, layer.down, layer.down_bias, gate=None, quantized=quantized)
    else:
        if layer.up:
            gates = multiply(x, layer.gate_up, None, gate=None)
            ups = multiply(x, layer.up, None, gate=None)
            intermediate = gated(torch.cat([gates, ups], 1), layer.gate)
        else:
            intermediate = multiply(x, layer.gate_up, layer.gate_up_bias, gate=layer.gate)
        results = multiply(intermediate, layer.down, layer.down_bias, gate=None)
    return sum_pairs(results, routes, layer.scale, add_to)
