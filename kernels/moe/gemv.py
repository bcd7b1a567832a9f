"""Experts for a few tokens, each of which reads only the experts that it chose.

A pair is one token's route to one expert, numbered `token * top_k + choice`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gemm.inner_loops import store_product, vector_product, weight_rows
from hocket.kernels.gemm.linear import gemv
from hocket.kernels.gemm.quantized_loops import quantized_vector_product
from hocket.kernels.gemm.quantized_tiles import quantized_expert_gemv_tile
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.moe.experts import Experts
from hocket.kernels.moe.grouped_gemm import follow_grouped_routes
from hocket.kernels.moe.routing import Routes
from hocket.kernels.norm import Norm, rms_norm
from hocket.kernels.quant.matrix import QuantizedMatrix, Weight, is_ordered, weight_arguments


@triton.jit
def _gate_up_gemv(
    x: tensor,  # [tokens, K]
    experts: tensor,  # [pairs]
    out: tensor,  # [pairs, N]
    # The RMSNorm before the product, if any.
    norm_weight: tensor,
    eps: tensor,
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
    TOP_K: constexpr,
    BN: constexpr,
    BK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: one pair's token times BN gate and up rows of its expert."""
    block = tl.program_id(0)
    pair = tl.program_id(1)
    await_inputs(PDL)
    expert = tl.load(experts + pair).to(tl.int64)
    if expert >= 0:
        rows = expert * 2 * N + weight_rows(block, N, BN, GATE)
        x_row = x + pair // TOP_K * K
        if CODE is None:
            product = vector_product(x_row, weight + rows * K, norm_weight, eps, K, BK, PDL=False)
        else:
            product = quantized_vector_product(
                x_rows=x_row + tl.arange(0, 1),
                rows=rows[None, :],
                norm_weight=norm_weight,
                eps=eps,
                weight=weight,
                scales=scales,
                zeros=zeros,
                gains=gains,
                CODE=CODE,
                GROUP=GROUP,
                SPAN=SPAN,
                SM=SM,
                K=K,
                BK=BK,
                PDL=False,
            )
        if bias is not None:
            product += tl.load(bias + rows).to(tl.float32)[None, :]
        store_product(product, out + pair * N, live=True, block=block, scale=1.0, N=N, GATE=GATE, ADD=False)


@triton.jit
def _down_gemv(
    x: tensor,  # [pairs, K]
    experts: tensor,  # [pairs]
    route_weights: tensor,  # [pairs]
    out: tensor,  # [tokens, N]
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
    scale: tensor,
    ADD: constexpr,
    # Sizes.
    N: constexpr,
    K: constexpr,
    TOP_K: constexpr,
    BLOCK_TOP_K: constexpr,
    BN: constexpr,
    BK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BN outputs of one token, summed over all its experts."""
    block = tl.program_id(0)
    token = tl.program_id(1)
    choices = tl.arange(0, BLOCK_TOP_K)
    if CODE is None:  # The dense loop works on [choices, BN, BK].
        choices = choices[:, None, None]
    pairs = token * TOP_K + choices
    await_inputs(PDL)
    expert = tl.load(experts + pairs, choices < TOP_K, -1).to(tl.int64)
    route_weight = tl.load(route_weights + pairs, expert >= 0, 0)
    if CODE is None:
        w_rows = weight + (expert * N + weight_rows(block, N, BN, None)[None, :, None]) * K
        acc = tl.zeros((BLOCK_TOP_K, BN, BK), tl.float32)
        k = tl.arange(0, BK)[None, None, :]
        for start in tl.static_range(0, K, BK):
            live = (expert >= 0) & (start + k < K)
            w = tl.load(w_rows + start + k, live, 0, eviction_policy="evict_first").to(tl.float32)
            value = tl.load(x + pairs * K + start + k, live, 0).to(tl.float32)
            acc += w * value
        product = tl.sum(tl.sum(acc * route_weight, 2), 0)[None, :]
    else:
        # A choice without a local expert reads the first expert, and its product is dropped.
        rows = tl.maximum(expert, 0)[:, None] * N + weight_rows(block, N, BN, None)[None, :]
        x_rows = x + (token * TOP_K + tl.minimum(choices, TOP_K - 1)) * K
        per_expert = quantized_vector_product(
            x_rows=x_rows,
            rows=rows,
            norm_weight=None,
            eps=0.0,
            weight=weight,
            scales=scales,
            zeros=zeros,
            gains=gains,
            CODE=CODE,
            GROUP=GROUP,
            SPAN=SPAN,
            SM=SM,
            K=K,
            BK=BK,
            PDL=False,
        )
        weighted = tl.where(expert[:, None] >= 0, per_expert * route_weight[:, None], 0)
        product = tl.sum(weighted, 0)[None, :]
    if bias is not None:
        expert_column = tl.reshape(expert, (BLOCK_TOP_K, 1))
        bias_pointers = bias + expert_column * N + weight_rows(block, N, BN, None)[None, :]
        biases = tl.load(bias_pointers, expert_column >= 0, 0).to(tl.float32)
        product += tl.sum(biases * tl.reshape(route_weight, (BLOCK_TOP_K, 1)), 0)[None, :]
    store_product(product, out + token * N, live=True, block=block, scale=scale, N=N, GATE=None, ADD=ADD)


def gemv_tile(weight: Weight, gated: bool) -> Tile:
    if isinstance(weight, QuantizedMatrix):
        return quantized_expert_gemv_tile(weight, gated)
    padded_depth = triton.next_power_of_2(weight.shape[2])
    if gated:
        k = min(2048, padded_depth)
        return Tile(m=1, n=2, k=k, warps=max(1, k // 256))
    if padded_depth == 2048:
        return Tile(m=1, n=2, k=512, warps=8)
    k = min(256, padded_depth) if padded_depth < 2048 else 1024
    return Tile(m=1, n=4, k=k, warps=8)


def experts_gemv(
    x: Tensor, layer: Experts, slots: Tensor, norm: Norm | None = None, add_to: Tensor | None = None
) -> Tensor:
    """Runs the layer on so few tokens that they seldom share an expert, so nothing is grouped."""
    logits = gemv(x, layer.router, norm)
    return follow_each_route(x, layer, layer.routes(logits, slots), norm, add_to)


def follow_each_route(
    x: Tensor, layer: Experts, routes: Routes, norm: Norm | None = None, add_to: Tensor | None = None
) -> Tensor:
    """Runs the experts on tokens that are already routed, with a vector product for each pair."""
    gate_up = layer.gate_up[0]
    down = layer.down[0]
    if not layer.uniform or is_ordered(gate_up) or is_ordered(down):
        if norm:
            x = rms_norm(x, norm)
        return follow_grouped_routes(x, layer, routes, add_to)

    num_tokens = len(x)
    num_pairs = num_tokens * layer.top_k
    _, hidden_size, intermediate_size = down.shape
    intermediate = x.new_empty(num_pairs, intermediate_size)
    out = torch.empty_like(x) if add_to is None else add_to
    norm_weight, eps = norm or (None, 0.0)

    tile = gemv_tile(gate_up, gated=True)
    _gate_up_gemv[tile.blocks(2 * intermediate_size), num_pairs](
        x=x,
        experts=routes.experts,
        out=intermediate,
        norm_weight=norm_weight,
        eps=eps,
        **weight_arguments(gate_up),
        bias=layer.gate_up_bias,
        GATE=layer.gate,
        N=intermediate_size,
        K=hidden_size,
        TOP_K=layer.top_k,
        BN=tile.n,
        BK=tile.k,
        num_warps=tile.warps,
        **dependent_launch(x.device),
    )
    tile = gemv_tile(down, gated=False)
    _down_gemv[tile.blocks(hidden_size), num_tokens](
        x=intermediate,
        experts=routes.experts,
        route_weights=routes.weights,
        out=out,
        **weight_arguments(down),
        bias=layer.down_bias,
        scale=layer.scale,
        ADD=add_to is not None,
        N=hidden_size,
        K=intermediate_size,
        TOP_K=layer.top_k,
        BLOCK_TOP_K=triton.next_power_of_2(layer.top_k),
        BN=tile.n,
        BK=tile.k,
        num_warps=tile.warps,
        **dependent_launch(x.device),
    )
    return out
