"""Dense layers: `add_to + scale * gate(norm(x) @ weight.T + bias)`, each part optional, in three regimes.

A weight may be quantized. The kernels then take its scales and layout too, and run another inner loop.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia import hopper
from triton.language import constexpr, tensor

from hocket.kernels.activation import gated, gated_torch
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import prefetch
from hocket.kernels.gemm.inner_loops import store_product, tile_product, vector_product, weight_rows
from hocket.kernels.gemm.quantized_loops import packed_tile_product, packed_vector_product
from hocket.kernels.gemm.quantized_tiles import eight_bit_tile, packed_gemv_tile, packed_tile, streamed_teams
from hocket.kernels.gemm.streamed import streamed_product
from hocket.kernels.gemm.tiles import Tile, measured_tile
from hocket.kernels.norm import Norm, rms_norm, rms_norm_torch
from hocket.kernels.quant.activations import QuantizedActivations, rounded_values
from hocket.kernels.quant.codes import row_words
from hocket.kernels.quant.matrix import QuantizedMatrix, Weight, dense_weight, depth_of, is_ordered, weight_arguments
from hocket.kernels.quant.prologue import Prologue, dequantize, quantize, quantize_torch, reorder

_CUDA = tuple(map(int, (torch.version.cuda or "0").split(".")))


class Linear(NamedTuple):
    weight: Weight  # [outputs, inputs]; gated: [2 * outputs, inputs], gates first
    bias: Tensor | None = None
    gate: str | None = None
    scale: float = 1.0
    float32: bool = False  # keep the result unrounded, as logits need
    concurrent: bool = False  # whether other streams may multiply at the same time

    @property
    def outputs(self) -> int:
        return len(self.weight) // (2 if self.gate else 1)

    def new_output(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), self.outputs, dtype=torch.float32 if self.float32 else x.dtype)


class Stack(NamedTuple):
    """Layers that would be one, if their weights were held alike."""

    pieces: list[Linear]
    gate: str | None


@triton.jit
def _gemv(
    x: tensor, bias: tensor, norm: tensor, out: tensor, eps: tensor, scale: tensor,
    N: constexpr, K: constexpr, BN: constexpr, BK: constexpr, GATE: constexpr, ADD: constexpr,
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one token times BN weight rows, in registers."""
    block, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows = weight_rows(block, N, BN, GATE)
    if CODE is None:
        product = vector_product(x + token * K, weight + rows * K, norm, eps, K, BK, PDL)
    else:
        product = packed_vector_product(
            x + token * K + tl.arange(0, 1), weight, scales, zeros, gains, rows[None, :], norm, eps,
            K, BK, CODE, GROUP, SPAN, SM, PDL,
        )  # fmt: skip
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    store_product(product, out + token * N, True, block, scale, N, GATE, ADD)


def gemv_tile(rows: int, depth: int, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    k = min(1024, triton.next_power_of_2(depth))
    # Triton 3.9 takes 76 registers where 3.6 took 72, and one program fewer fits. A deeper product would spill.
    registers = 72 if itemsize == 2 and depth <= 4096 else None
    return measured_tile(1, rows, depth, itemsize, gpu_info) or Tile(1, 2, k, max(1, k // 256), registers=registers)


def gemv(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """For one token: a single kernel that streams the weights."""
    out, weight, gpu_info = layer.new_output(x) if add_to is None else add_to, layer.weight, device_info(x.device)
    rows, depth = len(weight), depth_of(weight)
    if is_ordered(weight):
        x, norm = reorder(rms_norm(x, norm) if norm else x, weight), None
    tile = (
        packed_gemv_tile(weight, gpu_info)
        if isinstance(weight, QuantizedMatrix)
        else gemv_tile(rows, depth, x.itemsize, gpu_info)
    )
    gain, eps = norm or (None, 0.0)
    _gemv[tile.blocks(rows), len(x)](
        x, layer.bias, gain, out, eps, layer.scale,
        layer.outputs, depth, tile.n, tile.k, layer.gate, add_to is not None,
        num_warps=tile.warps, maxnreg=tile.registers, **weight_arguments(weight), **dependent_launch(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _skinny_gemm(
    x: tensor, x_scales: tensor, bias: tensor, out: tensor, partial: tensor, arrivals: tensor,
    count: tensor, scale: tensor, N: constexpr, K: constexpr, STRIDE: constexpr,
    BM: constexpr, BN: constexpr, BK: constexpr,
    STAGES: constexpr, AHEAD: constexpr, SPLITS: constexpr, GATE: constexpr, ADD: constexpr,
    weight: tensor, scales: tensor, zeros: tensor, gains: tensor,
    CODE: constexpr, GROUP: constexpr, SPAN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM tokens times BN weight rows on tensor cores, over one split of the depth.

    The last of a tile's programs to finish sums the splits, always in the same order.
    """
    DEPTH: constexpr = K // SPLITS
    split, block = tl.program_id(0) % SPLITS, tl.program_id(1)
    tile = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) // SPLITS
    tokens, rows = (tile * BM + tl.arange(0, BM)).to(tl.int64), weight_rows(block, N, BN, GATE)
    weights = weight + rows * row_words(K, CODE) + split * row_words(DEPTH, CODE)
    if PDL and AHEAD > 0:
        prefetch(weights, row_words(min(AHEAD, DEPTH), CODE))
    await_inputs(PDL)
    live = (tokens.to(tl.int32) % count).to(tl.int64)  # Were spare rows all to read one token, they would queue for it.
    if CODE is None:
        product = tile_product(x + live * STRIDE + split * DEPTH, weights, DEPTH, BK)
    else:
        product = packed_tile_product(
            x, x_scales, count + (-count & 3), live, weight, scales, zeros, gains, rows,
            split * DEPTH, K, DEPTH, STRIDE, BK, STAGES, CODE, GROUP, SPAN, SM,
        )  # fmt: skip
    last = True
    if SPLITS > 1:
        place = tile * tl.num_programs(1) + block
        mine = partial + (place * SPLITS * BM + tl.arange(0, BM)[:, None]) * BN + tl.arange(0, BN)[None, :]
        tl.store(mine + split * BM * BN, product)
        tl.debug_barrier()
        last = tl.atomic_add(arrivals + place, 1) == SPLITS - 1
    if last:
        if SPLITS > 1:
            tl.store(arrivals + place, 0)
            total = tl.load(mine, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                total += tl.load(mine + other * BM * BN, cache_modifier=".cg")
        else:
            total = product
        if bias is not None:
            total += tl.load(bias + rows).to(tl.float32)[None, :]
        store_product(total, out + tokens[:, None] * N, tokens[:, None] < count, block, scale, N, GATE, ADD)


def skinny_tile(tokens: int, rows: int, depth: int, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    m = min(64, max(16, triton.next_power_of_2(tokens)))
    if tokens <= m and (tile := measured_tile(m, rows, depth, itemsize, gpu_info)):
        return tile
    k, splits = max(16, min(256 // itemsize, triton.next_power_of_2(depth))), 1
    # Split the depth while half of the multiprocessors would be idle.
    while (
        tokens <= m and 2 * triton.cdiv(rows, 64) * splits <= gpu_info.multiprocessors and depth % (4 * splits * k) == 0
    ):
        splits *= 2
    return Tile(m, 64, k, 4, 4 if gpu_info.roomy else 3, splits=min(splits, 8))


@functools.cache
def _shared_arrivals(device: torch.device) -> Tensor:
    return torch.zeros(4096, dtype=torch.int32, device=device)


def _arrivals(layer: Linear, splits: int, device: torch.device) -> Tensor | None:
    """A counter for each tile of a split product, zero between launches. Only launches on one stream can share them."""
    if layer.concurrent:
        return _shared_arrivals.__wrapped__(device) if splits > 1 else None
    return _shared_arrivals(device)


def skinny_gemm(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """For a few tokens, where reading the weights still takes longer than multiplying them."""
    weight, gpu_info = layer.weight, device_info(x.device)
    x = reorder(rms_norm(x, norm) if norm else x, weight)
    if isinstance(weight, QuantizedMatrix):
        tile = packed_tile(len(x), weight, gpu_info)
    else:
        tile = skinny_tile(len(x), len(weight), x.shape[1], x.itemsize, gpu_info)
    return _multiply_tiles(x, None, layer, tile, layer.new_output(x) if add_to is None else add_to, add_to is not None)


def eight_bit_gemm(x: Tensor, layer: Linear, before: Prologue = None, add_to: Tensor | None = None) -> Tensor:
    """Rounds the activations to 8 bits in the pass that normalizes or gates them."""
    assert isinstance(layer.weight, QuantizedMatrix)
    if layer.gate:
        return gated(eight_bit_gemm(x, layer._replace(gate=None), before), layer.gate)
    tile = eight_bit_tile(len(x), layer.weight, device_info(x.device))
    out = layer.new_output(x) if add_to is None else add_to
    return _multiply_tiles(x, quantize(x, layer.weight, before), layer, tile, out, add_to is not None)


def _multiply_tiles(
    x: Tensor, rounded: QuantizedActivations | None, layer: Linear, tile: Tile, out: Tensor, add: bool
) -> Tensor:
    """Tokens go in bands that stay in L2 while all the weights pass."""
    tiles, blocks, bands = triton.cdiv(len(x), tile.m), tile.blocks(len(layer.weight)), triton.cdiv(len(x), 1024)
    partial = x.new_empty(tiles, blocks, tile.splits, tile.m, tile.n, dtype=torch.float32) if tile.splits > 1 else None
    inputs, x_scales = rounded[:2] if rounded else (x, None)
    _skinny_gemm[triton.cdiv(tiles, bands) * tile.splits, blocks, bands](
        inputs, x_scales, layer.bias, out, partial, _arrivals(layer, tile.splits, x.device), len(x), layer.scale,
        layer.outputs, depth_of(layer.weight), inputs.shape[1], tile.m, tile.n, tile.k, tile.stages, tile.ahead,
        tile.splits, layer.gate, add, num_warps=tile.warps, num_stages=tile.stages,
        **weight_arguments(layer.weight), **dependent_launch(x.device),
    )  # fmt: skip
    return out


STREAMED_SIZES = 64, 128, 192, 256, 384, 512, 1024  # each has its own jobs, and all beyond share theirs


def streamed_gemm(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """For many tokens on Hopper. Other layers than it takes, which a checkpoint may mix in, go the usual ways."""
    weight, gpu_info, depth = layer.weight, device_info(x.device), depth_of(layer.weight)
    assert isinstance(weight, QuantizedMatrix)
    if weight.code not in ("int4", "e2m1") or weight.group % 32 or weight.span > 1 or depth % 8 or layer.float32:
        return (skinny_gemm if len(x) <= 512 else cublas_gemm)(x, layer, norm, add_to)
    x, out = reorder(rms_norm(x, norm) if norm else x, weight), layer.new_output(x) if add_to is None else add_to
    job = streamed_teams(next((n for n in STREAMED_SIZES if n >= len(x)), 16384), len(weight), depth, gpu_info)
    jobs = job.jobs(len(x), len(weight))
    partial = x.new_empty(jobs, job.teams * 64, job.pieces * job.m, dtype=torch.float32) if job.splits > 1 else None
    streamed_product[(min(jobs, gpu_info.multiprocessors),)](
        hopper.TensorDescriptor.from_tensor(x, [job.m, 128], NVMMASharedLayout(128, 16)),
        hopper.TensorDescriptor.from_tensor(weight.data, [32 if layer.gate else 64, 32], NVMMASharedLayout(64, 16)),
        out, partial, _arrivals(layer, job.splits, x.device), len(x), layer.scale,
        weight.gains, layer.bias, weight.scales, weight.zeros,
        layer.outputs, depth, layer.gate, add_to is not None, weight.code, weight.group,
        job.pieces, job.teams, job.splits, job.stages(gpu_info), maxnreg=512 // (job.teams + 1) // 8 * 8,
        **dependent_launch(x.device),
    )  # fmt: skip
    return out


def cublas_gemm(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """For many tokens: cuBLAS multiplies, between our norm and our gate. A quantized weight is unpacked for it."""
    x = reorder(rms_norm(x, norm) if norm else x, layer.weight)
    weight = dequantize(layer.weight) if isinstance(layer.weight, QuantizedMatrix) else layer.weight
    if add_to is not None and layer.bias is None and not layer.gate:
        return add_to.addmm_(x, weight.T, alpha=layer.scale)
    if layer.float32 and x.dtype != torch.float32:
        out = torch.mm(x, weight.T, out_dtype=torch.float32)
        out = out if layer.bias is None else out.add_(layer.bias)
    else:
        out = F.linear(x, weight, layer.bias)
    return _scale_and_add(gated(out, layer.gate) if layer.gate else out, layer.scale, add_to)


def cublas_eight_bit_gemm(x: Tensor, layer: Linear, before: Prologue = None, add_to: Tensor | None = None) -> Tensor:
    """For many tokens: cuBLAS multiplies FP8. Integers, and scales that it cannot take, stay with our own kernel."""
    weight = layer.weight
    assert isinstance(weight, QuantizedMatrix)
    if (weight_scales := _scales_for_cublas(weight)) is None:
        return eight_bit_gemm(x, layer, before, add_to)
    codes, scales, *_ = quantize(x, weight, before)
    operands = codes.view(torch.float8_e4m3fn), weight.data.view(torch.float8_e4m3fn).T
    out = torch._scaled_mm(*operands, scales, weight_scales, out_dtype=x.dtype)[: len(x)]
    out = out if layer.bias is None else out.add_(layer.bias)
    return _scale_and_add(gated(out, layer.gate) if layer.gate else out, layer.scale, add_to)


def _scales_for_cublas(weight: QuantizedMatrix) -> Tensor | None:
    """One for each row, or since CUDA 12.9 one for each block of 128 x 128."""
    if weight.code != "fp8" or weight.dtype == torch.float32 or len(weight) % 16:
        return None
    if weight.scales is None:
        return None if weight.gains is None else weight.gains[None]
    blocks = weight.group == weight.span == 128 and len(weight) % 128 == 0 and weight.inputs % 512 == 0
    return weight.scales.T if blocks and _CUDA >= (12, 9) and weight.gains is None else None


def linear_torch(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    out = F.linear(rms_norm_torch(x, norm) if norm else x, dense_weight(layer.weight, x.dtype), layer.bias)
    out = gated_torch(out, layer.gate) if layer.gate else out
    return _scale_and_add(out.float() if layer.float32 else out, layer.scale, add_to)


def eight_bit_gemm_torch(x: Tensor, layer: Linear, before: Prologue = None, add_to: Tensor | None = None) -> Tensor:
    assert isinstance(layer.weight, QuantizedMatrix)
    values = rounded_values(quantize_torch(x, layer.weight, before), len(x), layer.weight.inputs)
    return linear_torch(values.to(x.dtype), layer, None, add_to)


def _scale_and_add(out: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
    if add_to is not None:
        return add_to.add_(out, alpha=scale)
    return out if scale == 1 else out.mul_(scale)
