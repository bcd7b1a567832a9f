"""Dense layers: `add_to + scale * gate(norm(x) @ weight.T + bias)`, where every term but the product is optional.

The number of tokens decides the kernel: `gemv` for one, `skinny_gemm` for a few, and cuBLAS or `streamed_gemm` for
many. A weight may be quantized. The kernels then also take its scales and layout, and run another inner loop.

In the kernels, M counts tokens, N outputs and K inputs (the depth). BM, BN and BK are a tile's sizes along them.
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
from hocket.kernels.gemm.quantized_loops import quantized_tile_product, quantized_vector_product
from hocket.kernels.gemm.quantized_tiles import eight_bit_tile, quantized_gemv_tile, quantized_tile, streamed_teams
from hocket.kernels.gemm.streamed import streamed_product
from hocket.kernels.gemm.tiles import Tile, measured_tile
from hocket.kernels.norm import Norm, rms_norm, rms_norm_torch
from hocket.kernels.quant.activations import QuantizedActivations, rounded_values
from hocket.kernels.quant.codes import row_words
from hocket.kernels.quant.matrix import QuantizedMatrix, Weight, dense_weight, depth_of, is_ordered, weight_arguments
from hocket.kernels.quant.prologue import Prologue, dequantize, quantize, quantize_torch, reorder

_CUDA_VERSION = tuple(map(int, (torch.version.cuda or "0").split(".")))
_TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


BAND_TOKENS = 1024  # This many tokens stay in L2 while all the weights pass.


class Linear(NamedTuple):
    weight: Weight  # [outputs, inputs], or with a gate [2 * outputs, inputs], gate rows first
    bias: Tensor | None = None
    gate: str | None = None  # the activation of a gated layer, such as "silu"
    scale: float = 1.0
    float32: bool = False  # whether the result stays unrounded, as logits need
    concurrent: bool = False  # whether other streams may multiply at the same time

    @property
    def outputs(self) -> int:
        return len(self.weight) // (2 if self.gate else 1)

    def new_output(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if self.float32 else x.dtype
        return x.new_empty(len(x), self.outputs, dtype=dtype)


class Stack(NamedTuple):
    """Layers whose outputs are concatenated. They cannot be fused, because their weights differ in format."""

    pieces: list[Linear]
    gate: str | None


def _prepare_input(x: Tensor, weight: Weight, norm: Norm | None) -> Tensor:
    """Normalizes `x`, and puts its columns in the weight's order."""
    if norm:
        x = rms_norm(x, norm)
    return reorder(x, weight)


@triton.jit
def _gemv(
    x: tensor,  # [tokens, K]
    out: tensor,  # [tokens, N]
    # The RMSNorm before the product, if any.
    norm_weight: tensor,
    eps: tensor,
    # The weight, from `weight_arguments`.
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
    GATE: constexpr,
    ADD: constexpr,
    # Sizes.
    N: constexpr,
    K: constexpr,
    BN: constexpr,
    BK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: one token times BN weight rows, in registers."""
    block = tl.program_id(0)
    token = tl.program_id(1).to(tl.int64)
    rows = weight_rows(block, N, BN, GATE)
    x_row = x + token * K
    if CODE is None:
        product = vector_product(x_row, weight + rows * K, norm_weight, eps, K, BK, PDL)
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
            PDL=PDL,
        )
    if bias is not None:
        product += tl.load(bias + rows).to(tl.float32)[None, :]
    store_product(product, out + token * N, live=True, block=block, scale=scale, N=N, GATE=GATE, ADD=ADD)


def gemv_tile(rows: int, depth: int, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    if measured := measured_tile(1, rows, depth, itemsize, gpu_info):
        return measured
    if _TRITON_VERSION >= (3, 9) and depth == 4096 and itemsize == 2:
        # This Triton issues the loads of all slices first, which on an H200 makes the rule below 7% slower than one
        # slice for the whole row. Earlier ones are 4% faster with the rule.
        return Tile(m=1, n=4, k=depth, warps=8)
    k = min(1024, triton.next_power_of_2(depth))
    if depth <= 256 and rows >= 16384:
        # This is a low-rank projection to a vocabulary. Two of its rows are too little work to repay a program's start.
        return Tile(m=1, n=32, k=k, warps=4)
    return Tile(m=1, n=2, k=k, warps=max(1, k // 256))


def gemv(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """Multiplies one token in a single kernel, which streams the weights and applies the norm on the way."""
    weight = layer.weight
    num_rows = len(weight)
    depth = depth_of(weight)
    out = layer.new_output(x) if add_to is None else add_to
    if is_ordered(weight):
        x = _prepare_input(x, weight, norm)
        norm = None
    gpu_info = device_info(x.device)
    if isinstance(weight, QuantizedMatrix):
        tile = quantized_gemv_tile(weight, gpu_info)
    else:
        tile = gemv_tile(num_rows, depth, x.itemsize, gpu_info)
    norm_weight, eps = norm or (None, 0.0)
    _gemv[tile.blocks(num_rows), len(x)](
        x=x,
        out=out,
        norm_weight=norm_weight,
        eps=eps,
        **weight_arguments(weight),
        bias=layer.bias,
        scale=layer.scale,
        GATE=layer.gate,
        ADD=add_to is not None,
        N=layer.outputs,
        K=depth,
        BN=tile.n,
        BK=tile.k,
        num_warps=tile.warps,
        maxnreg=tile.registers,
        **dependent_launch(x.device),
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _skinny_gemm(
    x: tensor,  # [tokens, K], with rows X_STRIDE apart
    x_scales: tensor,  # only for 8-bit activations
    out: tensor,  # [tokens, N]
    num_tokens: tensor,
    # The weight, from `weight_arguments`.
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
    GATE: constexpr,
    ADD: constexpr,
    # Split-K.
    partials: tensor,  # [tiles, blocks, SPLITS, BM, BN] float32
    arrivals: tensor,  # [tiles, blocks] int32
    SPLITS: constexpr,
    # Sizes.
    N: constexpr,
    K: constexpr,
    X_STRIDE: constexpr,
    BM: constexpr,
    BN: constexpr,
    BK: constexpr,
    STAGES: constexpr,
    PREFETCH: constexpr,  # how many columns of the weight to fetch while the previous kernel still runs
    PDL: constexpr,
) -> None:
    """One program: BM tokens times BN weight rows on tensor cores, over one split of the depth.

    The last of a tile's programs to finish sums the splits, always in the same order.
    """
    SPLIT_DEPTH: constexpr = K // SPLITS
    split = tl.program_id(0) % SPLITS
    block = tl.program_id(1)
    tile = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) // SPLITS
    tokens = (tile * BM + tl.arange(0, BM)).to(tl.int64)
    rows = weight_rows(block, N, BN, GATE)
    w_rows = weight + rows * row_words(K, CODE) + split * row_words(SPLIT_DEPTH, CODE)
    if PDL and PREFETCH > 0:
        prefetch(w_rows, row_words(min(PREFETCH, SPLIT_DEPTH), CODE))
    await_inputs(PDL)

    # Rows past the last token wrap around. If they all read the same token, they would queue for it.
    read_tokens = (tokens.to(tl.int32) % num_tokens).to(tl.int64)
    if CODE is None:
        x_rows = x + read_tokens * X_STRIDE + split * SPLIT_DEPTH
        product = tile_product(x_rows, w_rows, SPLIT_DEPTH, BK)
    else:
        padded_tokens = num_tokens + (-num_tokens & 3)  # 8-bit activations have a multiple of four rows.
        product = quantized_tile_product(
            x=x,
            x_scales=x_scales,
            x_scale_stride=padded_tokens,
            tokens=read_tokens,
            rows=rows,
            k_start=split * SPLIT_DEPTH,
            weight=weight,
            scales=scales,
            zeros=zeros,
            gains=gains,
            CODE=CODE,
            GROUP=GROUP,
            SPAN=SPAN,
            SM=SM,
            K=K,
            DEPTH=SPLIT_DEPTH,
            X_STRIDE=X_STRIDE,
            BK=BK,
            STAGES=STAGES,
        )

    is_last = True
    if SPLITS > 1:
        tile_index = tile * tl.num_programs(1) + block
        partial_rows = tile_index * SPLITS * BM + tl.arange(0, BM)[:, None]
        first_partial = partials + partial_rows * BN + tl.arange(0, BN)[None, :]
        tl.store(first_partial + split * BM * BN, product)
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals + tile_index, 1) == SPLITS - 1
    if is_last:
        if SPLITS > 1:
            tl.store(arrivals + tile_index, 0)
            acc = tl.load(first_partial, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                acc += tl.load(first_partial + other * BM * BN, cache_modifier=".cg")
        else:
            acc = product
        if bias is not None:
            acc += tl.load(bias + rows).to(tl.float32)[None, :]
        out_rows = out + tokens[:, None] * N
        live = tokens[:, None] < num_tokens
        store_product(acc, out_rows, live=live, block=block, scale=scale, N=N, GATE=GATE, ADD=ADD)


def skinny_tile(tokens: int, rows: int, depth: int, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    m = min(64, max(16, triton.next_power_of_2(tokens)))
    k = max(16, min(256 // itemsize, triton.next_power_of_2(depth)))
    splits = 1
    if tokens <= m:
        measured = measured_tile(m, rows, depth, itemsize, gpu_info)
        if measured:
            return measured
        # Split the depth while half of the multiprocessors would be idle.
        num_blocks = triton.cdiv(rows, 64)
        while 2 * num_blocks * splits <= gpu_info.multiprocessors and depth % (4 * splits * k) == 0:
            splits *= 2
    return Tile(m=m, n=64, k=k, warps=4, stages=4 if gpu_info.roomy else 3, splits=min(splits, 8))


def _new_arrivals(device: torch.device) -> Tensor:
    return torch.zeros(4096, dtype=torch.int32, device=device)


@functools.cache
def _shared_arrivals(device: torch.device) -> Tensor:
    return _new_arrivals(device)


def _arrivals(layer: Linear, splits: int, device: torch.device) -> Tensor | None:
    """A counter for each tile of a split product, zero between launches. Only launches on one stream can share them."""
    if not layer.concurrent:
        return _shared_arrivals(device)
    return _new_arrivals(device) if splits > 1 else None


def skinny_gemm(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """Multiplies a few tokens, where reading the weights still takes longer than the arithmetic."""
    weight = layer.weight
    gpu_info = device_info(x.device)
    x = _prepare_input(x, weight, norm)
    if isinstance(weight, QuantizedMatrix):
        tile = quantized_tile(len(x), weight, gpu_info)
    else:
        tile = skinny_tile(len(x), len(weight), x.shape[1], x.itemsize, gpu_info)
    out = layer.new_output(x) if add_to is None else add_to
    return _launch_skinny_gemm(x, None, layer, tile, out, add=add_to is not None)


def eight_bit_gemm(x: Tensor, layer: Linear, before: Prologue = None, add_to: Tensor | None = None) -> Tensor:
    """Multiplies in 8 bits. The activations are quantized in the pass that normalizes or gates them."""
    assert isinstance(layer.weight, QuantizedMatrix)
    if layer.gate:
        gate_up = eight_bit_gemm(x, layer._replace(gate=None), before)
        return gated(gate_up, layer.gate)
    tile = eight_bit_tile(len(x), layer.weight, device_info(x.device))
    out = layer.new_output(x) if add_to is None else add_to
    quantized = quantize(x, layer.weight, before)
    return _launch_skinny_gemm(x, quantized, layer, tile, out, add=add_to is not None)


def _launch_skinny_gemm(
    x: Tensor, quantized: QuantizedActivations | None, layer: Linear, tile: Tile, out: Tensor, add: bool
) -> Tensor:
    """The kernel reads `quantized` in place of `x`, if it is given."""
    num_tokens = len(x)
    num_tiles = triton.cdiv(num_tokens, tile.m)
    num_blocks = tile.blocks(len(layer.weight))
    num_bands = triton.cdiv(num_tokens, BAND_TOKENS)
    partials = None
    if tile.splits > 1:
        partials = x.new_empty(num_tiles, num_blocks, tile.splits, tile.m, tile.n, dtype=torch.float32)
    inputs = quantized.codes if quantized else x
    tiles_per_band = triton.cdiv(num_tiles, num_bands)
    _skinny_gemm[tiles_per_band * tile.splits, num_blocks, num_bands](
        x=inputs,
        x_scales=quantized.scales if quantized else None,
        out=out,
        num_tokens=num_tokens,
        **weight_arguments(layer.weight),
        bias=layer.bias,
        scale=layer.scale,
        GATE=layer.gate,
        ADD=add,
        partials=partials,
        arrivals=_arrivals(layer, tile.splits, x.device),
        SPLITS=tile.splits,
        N=layer.outputs,
        K=depth_of(layer.weight),
        X_STRIDE=inputs.shape[1],
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        STAGES=tile.stages,
        PREFETCH=tile.ahead,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **dependent_launch(x.device),
    )
    return out


# The streamed kernel is specialized for each of these numbers of tokens, and once more for all that are larger.
STREAMED_SIZES = 64, 128, 192, 256, 384, 512, 1024


def _can_stream(layer: Linear, weight: QuantizedMatrix) -> bool:
    if weight.code not in ("int4", "e2m1") or layer.float32:
        return False
    return weight.group % 32 == 0 and weight.span <= 1 and depth_of(weight) % 8 == 0


def streamed_gemm(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """Multiplies many tokens by 4-bit weights on Hopper. Other formats, which a checkpoint may mix in, fall back."""
    weight = layer.weight
    assert isinstance(weight, QuantizedMatrix)
    num_tokens = len(x)
    if not _can_stream(layer, weight):
        fallback = skinny_gemm if num_tokens <= 512 else cublas_gemm
        return fallback(x, layer, norm, add_to)

    gpu_info = device_info(x.device)
    depth = depth_of(weight)
    x = _prepare_input(x, weight, norm)
    out = layer.new_output(x) if add_to is None else add_to
    size = next((size for size in STREAMED_SIZES if size >= num_tokens), 16384)
    job = streamed_teams(size, len(weight), depth, gpu_info)
    num_jobs = job.jobs(num_tokens, len(weight))
    partials = None
    if job.splits > 1:
        partials = x.new_empty(num_jobs, job.teams * 64, job.pieces * job.m, dtype=torch.float32)
    rows_per_load = 32 if layer.gate else 64  # A gated layer loads its gate rows and its up rows separately.
    streamed_product[(min(num_jobs, gpu_info.multiprocessors),)](
        x=hopper.TensorDescriptor.from_tensor(x, [job.m, 128], NVMMASharedLayout(128, 16)),
        words=hopper.TensorDescriptor.from_tensor(weight.data, [rows_per_load, 32], NVMMASharedLayout(64, 16)),
        out=out,
        partials=partials,
        arrivals=_arrivals(layer, job.splits, x.device),
        num_tokens=num_tokens,
        scale=layer.scale,
        gains=weight.gains,
        bias=layer.bias,
        scales=weight.scales,
        zeros=weight.zeros,
        N=layer.outputs,
        K=depth,
        GATE=layer.gate,
        ADD=add_to is not None,
        CODE=weight.code,
        GROUP=weight.group,
        PIECES=job.pieces,
        TEAMS=job.teams,
        SPLITS=job.splits,
        STAGES=job.stages(gpu_info),
        maxnreg=512 // (job.teams + 1) // 8 * 8,
        **dependent_launch(x.device),
    )
    return out


def cublas_gemm(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """Multiplies many tokens with cuBLAS, between our norm and our gate. A quantized weight is dequantized first."""
    x = _prepare_input(x, layer.weight, norm)
    weight = dequantize(layer.weight) if isinstance(layer.weight, QuantizedMatrix) else layer.weight
    if add_to is not None and add_to.dtype == x.dtype and layer.bias is None and not layer.gate:
        return add_to.addmm_(x, weight.T, alpha=layer.scale)
    if layer.float32 and x.dtype != torch.float32:
        out = torch.mm(x, weight.T, out_dtype=torch.float32)
        if layer.bias is not None:
            out.add_(layer.bias)
    else:
        out = F.linear(x, weight, layer.bias)
    if layer.gate:
        out = gated(out, layer.gate)
    return _scale_and_add(out, layer.scale, add_to)


def cublas_eight_bit_gemm(x: Tensor, layer: Linear, before: Prologue = None, add_to: Tensor | None = None) -> Tensor:
    """Multiplies many tokens in FP8 with cuBLAS. Integers, and scales that it cannot take, go to our own kernel."""
    weight = layer.weight
    assert isinstance(weight, QuantizedMatrix)
    weight_scales = _scales_for_cublas(weight)
    if weight_scales is None:
        return eight_bit_gemm(x, layer, before, add_to)
    quantized = quantize(x, weight, before)
    x_fp8 = quantized.codes.view(torch.float8_e4m3fn)
    weight_fp8 = weight.data.view(torch.float8_e4m3fn)
    padded_out = torch._scaled_mm(x_fp8, weight_fp8.T, quantized.scales, weight_scales, out_dtype=x.dtype)
    out = padded_out[: len(x)]
    if layer.bias is not None:
        out.add_(layer.bias)
    if layer.gate:
        out = gated(out, layer.gate)
    return _scale_and_add(out, layer.scale, add_to)


def _scales_for_cublas(weight: QuantizedMatrix) -> Tensor | None:
    """cuBLAS takes a scale for each row, or since CUDA 12.9 one for each block of 128 x 128."""
    if weight.code != "fp8" or weight.dtype == torch.float32 or len(weight) % 16:
        return None
    if weight.scales is None:
        return None if weight.gains is None else weight.gains[None]
    has_block_scales = weight.group == weight.span == 128 and weight.gains is None
    is_aligned = len(weight) % 128 == 0 and weight.inputs % 512 == 0
    if has_block_scales and is_aligned and _CUDA_VERSION >= (12, 9):
        return weight.scales.T
    return None


def linear_torch(x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    if norm:
        x = rms_norm_torch(x, norm)
    out = F.linear(x, dense_weight(layer.weight, x.dtype), layer.bias)
    if layer.gate:
        out = gated_torch(out, layer.gate)
    if layer.float32:
        out = out.float()
    return _scale_and_add(out, layer.scale, add_to)


def eight_bit_gemm_torch(x: Tensor, layer: Linear, before: Prologue = None, add_to: Tensor | None = None) -> Tensor:
    assert isinstance(layer.weight, QuantizedMatrix)
    quantized = quantize_torch(x, layer.weight, before)
    values = rounded_values(quantized, len(x), layer.weight.inputs)
    return linear_torch(values.to(x.dtype), layer, add_to=add_to)


def _scale_and_add(out: Tensor, scale: float, add_to: Tensor | None) -> Tensor:
    if add_to is not None:
        return add_to.add_(out, alpha=scale)
    return out if scale == 1 else out.mul_(scale)
