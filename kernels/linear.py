"""Dense layers: `add_to + scale * gate(norm(x) @ weight.T + bias)`, each part optional, in three regimes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import gated, gated_twin
from hocket.kernels.chip import Chip, await_inputs, chip_of, dependent_launch
from hocket.kernels.norm import Norm, rms_norm, rms_norm_twin
from hocket.kernels.products import Tile, prefetch, store_product, tile_product, vector_product, weight_rows


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]; gated: [2 * outputs, inputs], gates first
    bias: Tensor | None = None
    gate: str | None = None
    scale: float = 1.0
    float32: bool = False  # keep the result unrounded, as logits need

    @property
    def outputs(self) -> int:
        return len(self.weight) // (2 if self.gate else 1)

    def new_output(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), self.outputs, dtype=torch.float32 if self.float32 else x.dtype)


@triton.jit
def _gemv(
    x: tensor, weight: tensor, bias: tensor, norm: tensor, out: tensor, eps: tensor, scale: tensor,
    N: constexpr, K: constexpr, BN: constexpr, BK: constexpr, AHEAD: constexpr,
    GATE: constexpr, ADD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one token times BN weight rows, in registers."""
    block, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows = weight_rows(block, N, BN, GATE)
    prefetch(weight + rows * K, K, AHEAD, PDL)
    product = vector_product(x + token * K, weight + rows * K, norm, eps, K, BK, PDL)
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    store_product(product, out + token * N, True, block, scale, N, GATE, ADD)


def gemv_tile(rows: int, depth: int) -> Tile:
    k = min(1024, triton.next_power_of_2(depth))
    return Tile(1, 4, k, max(1, k // 256))


def gemv(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """For one token: a single kernel that streams the weights."""
    out = layer.new_output(x) if add_to is None else add_to
    rows, depth = layer.weight.shape
    tile = gemv_tile(rows, depth)
    gain, eps = norm or (None, 0.0)
    _gemv[tile.blocks(rows), len(x)](
        x, layer.weight, layer.bias, gain, out, eps, layer.scale,
        layer.outputs, depth, tile.n, tile.k, tile.ahead, layer.gate, add_to is not None,
        num_warps=tile.warps, **dependent_launch(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _skinny_gemm(
    x: tensor, weight: tensor, bias: tensor, out: tensor, count: tensor, scale: tensor, N: constexpr, K: constexpr,
    BM: constexpr, BN: constexpr, BK: constexpr, AHEAD: constexpr, GATE: constexpr, ADD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM tokens times BN weight rows, on tensor cores."""
    block = tl.program_id(1)
    tokens = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64)
    rows = weight_rows(block, N, BN, GATE)
    prefetch(weight + rows * K, K, AHEAD, PDL)
    await_inputs(PDL)
    product = tile_product(x + tl.minimum(tokens, count - 1) * K, weight + rows * K, K, BK)
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    store_product(product, out + tokens[:, None] * N, tokens[:, None] < count, block, scale, N, GATE, ADD)


def skinny_tile(tokens: int, rows: int, depth: int, itemsize: int, chip: Chip) -> Tile:
    m = 16 if tokens <= 16 else 32 if tokens <= 32 else 64
    n = 64 if rows >= 64 * chip.multiprocessors else 32 if rows >= 24 * chip.multiprocessors else 16
    k = (512 if chip.roomy and n < 64 else 256) // itemsize
    return Tile(m, n, max(16, min(k, triton.next_power_of_2(depth))), 4, 4 if chip.roomy else 3)


def skinny_gemm(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """For a few tokens, where reading the weights still takes longer than multiplying them."""
    x = rms_norm(x, norm) if norm else x
    out = layer.new_output(x) if add_to is None else add_to
    rows, depth = layer.weight.shape
    tile = skinny_tile(len(x), rows, depth, x.itemsize, chip_of(x.device))
    _skinny_gemm[triton.cdiv(len(x), tile.m), tile.blocks(rows)](
        x, layer.weight, layer.bias, out, len(x), layer.scale, layer.outputs, depth,
        tile.m, tile.n, tile.k, tile.ahead, layer.gate, add_to is not None,
        num_warps=tile.warps, num_stages=tile.stages, **dependent_launch(x.device),
    )  # fmt: skip
    return out


def cublas_gemm(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """For many tokens: cuBLAS multiplies, between our norm and our gate."""
    x = rms_norm(x, norm) if norm else x
    if add_to is not None and layer.bias is None and not layer.gate:
        return add_to.addmm_(x, layer.weight.T, alpha=layer.scale)
    if layer.float32 and x.dtype != torch.float32:
        out = torch.mm(x, layer.weight.T, out_dtype=torch.float32)
        out = out if layer.bias is None else out.add_(layer.bias)
    else:
        out = F.linear(x, layer.weight, layer.bias)
    return _scale_and_add(gated(out, layer.gate) if layer.gate else out, layer.scale, add_to)


def linear_twin(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    out = F.linear(rms_norm_twin(x, norm) if norm else x, layer.weight, layer.bias)
    out = gated_twin(out, layer.gate) if layer.gate else out
    return _scale_and_add(out.float() if layer.float32 else out, layer.scale, add_to)


def _scale_and_add(out: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
    if add_to is not None:
        return add_to.add_(out, alpha=scale)
    return out if scale == 1 else out.mul_(scale)
