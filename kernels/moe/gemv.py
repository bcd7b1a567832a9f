"""Experts for a few tokens, each of which reads only the experts that it chose."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gemm.inner_loops import store_product, vector_product, weight_rows
from hocket.kernels.gemm.linear import gemv
from hocket.kernels.gemm.quantized_loops import packed_vector_product
from hocket.kernels.gemm.quantized_tiles import packed_expert_gemv_tile
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.moe.experts import Experts
from hocket.kernels.moe.grouped_gemm import follow_grouped_routes
from hocket.kernels.moe.routing import Routes
from hocket.kernels.norm import Norm, rms_norm
from hocket.kernels.quant.matrix import QuantizedMatrix, Weight, is_ordered, weight_arguments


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
    if isinstance(weight, QuantizedMatrix):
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
