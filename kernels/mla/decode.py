"""Latent attention for requests with one new token. With up to 32 heads, it is bound by reading the cache."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import NO_SCORE
from hocket.kernels.attention.merge import fold_results
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.mla.inner_loop import attend_latents, latent_arguments, prefetch_block
from hocket.kernels.mla.layer import MLAWeights, load_turned


@triton.jit
def _latent_decode(
    q: tensor, absorbed: tensor, angles: tensor, latents: tensor, ropes: tensor, scales: tensor,
    CODE: constexpr, SPAN: constexpr, latent_blocks: tensor, table: tensor, splits: tensor,
    partial: tensor, sums: tensor, q_stride: tensor, table_stride: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    PAGE: constexpr, BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one context, for BM heads."""
    heads, work = tl.program_id(0) * BM + tl.arange(0, BM), splits + tl.program_id(1) * 8
    token, row, length = tl.load(work).to(tl.int64), tl.load(work + 1).to(tl.int64), tl.load(work + 2)
    part, parts, result = tl.load(work + 3), tl.load(work + 4), tl.load(work + 6).to(tl.int64)
    pages, blocks, divisor = table + row * table_stride, tl.cdiv(length, BN), tl.maximum(parts, 1)
    first, stop = blocks * part // divisor * BN, tl.minimum(blocks * (part + 1) // divisor * BN, length)
    if PDL:
        prefetch_block(latents, ropes, CODE, pages, first, stop, RANK, ROPE, PAGE, BN)
    await_inputs(PDL)
    if parts > 0:
        head, d = heads[:, None], tl.arange(0, block_of(RANK))[None, :]
        live, own = head < HEADS, absorbed + (row * HEADS + head) * RANK
        queries, source = load_rows(own, live, RANK), q + token * q_stride + head * (NOPE + ROPE) + NOPE
        mean, log = attend_latents(
            queries, load_turned(source, live, angles, length - 1, ROPE, INTERLEAVED), latents, ropes, scales, CODE,
            SPAN, latent_blocks, pages, first, stop, scale, RANK, ROPE, PAGE, BN, SM,
        )  # fmt: skip
        if result >= 0:
            own = partial + (result * HEADS + head) * RANK
            tl.store(sums + result * HEADS + heads, log, heads < HEADS)
        tl.store(own + d, mean, live & (d < RANK))


@triton.jit
def _merge_of(merges: tensor, merge: tensor, count: tensor, rows: tensor) -> tuple[tensor, tensor, tensor]:
    """Its row, its first result, and how many it has."""
    work, listed = merges + merge * 4, merge < count
    row = tl.load(rows + tl.load(work, listed, 0))
    return row.to(tl.int64), tl.load(work + 1, listed, 0).to(tl.int64), tl.load(work + 2, listed, 0)


@triton.jit(do_not_specialize=["count"])
def _latent_merge(
    partial: tensor, sums: tensor, merges: tensor, count: tensor, rows: tensor, out: tensor,
    HEADS: constexpr, RANK: constexpr, BH: constexpr, BP: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BD channels of BH heads, for one token after another, from its partial results."""
    head, p = tl.program_id(1) * BH + tl.arange(0, BH)[:, None, None], tl.arange(0, BP)[None, :, None]
    d, merge = tl.program_id(0) * BD + tl.arange(0, BD)[None, None, :], tl.program_id(2)
    row, first, parts = _merge_of(merges, merge, count, rows)
    await_inputs(PDL)
    while parts > 0:
        total, top = tl.zeros((BH, 1, BD), tl.float32), tl.full((BH, 1, 1), NO_SCORE, tl.float32)
        mass, results = tl.zeros_like(top), out + (row * HEADS + head) * RANK + d
        for start in range(0, parts, BP):
            at, live = (first + start + p) * HEADS + head, (start + p < parts) & (head < HEADS)
            logs, means = tl.load(sums + at, live, NO_SCORE), tl.load(partial + at * RANK + d, live & (d < RANK), 0)
            total, top, mass = fold_results(total, top, mass, means, logs)
        tl.store(results, total * (1 / mass), (head < HEADS) & (d < RANK))
        merge += tl.num_programs(2)
        row, first, parts = _merge_of(merges, merge, count, rows)


def latent_tile(queries: int, cache: Cache, gpu_info: DeviceInfo) -> Tile:
    """On an H100 two programs share a multiprocessor, and one multiplies while the other waits for its block."""
    itemsize = cache.values.itemsize
    if itemsize > 2 or not gpu_info.roomy or cache.shape[2] < 64:
        return Tile(16, 64 // itemsize, 0, 4, 1 if itemsize > 2 else 2)
    if cache.quantized:
        return Tile(16, 64, 0, 4, 2)
    return Tile(16 if queries <= 16 else 32, 64, 0, 4, 1)


def merge_tile(merges: int, rank: int) -> Tile:
    """`m` heads by `n` results by `k` channels. Programs are few, so that they can start beside those before them."""
    m, n, k = (1, 128, 64) if merges <= 2 else (1, 16, 512) if merges <= 16 else (4, 4, 512)
    return Tile(m, n, min(k, block_of(rank)), 4)


def latent_decode(
    q: Tensor, absorbed: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork
) -> None:
    """For the rows of `work.splits`, replaces the `absorbed` queries with their weighted means of latents."""
    (heads, rank, *_), gpu_info, launch = layer.sizes, device_info(q.device), dependent_launch(q.device)
    partial, sums = q.new_empty(work.results, heads, rank), q.new_empty(work.results, heads, dtype=torch.float32)
    tile = latent_tile(heads, cache, gpu_info)
    _latent_decode[triton.cdiv(heads, tile.m), len(work.splits)](
        q, absorbed, layer.angles, *latent_arguments(cache, tile), tokens.page_table, work.splits, partial, sums,
        q.stride(0), tokens.page_table.stride(0), layer.scale * math.log2(math.e), *layer.sizes, layer.interleaved,
        cache.shape[2], tile.m, tile.n, gpu_info.capability,
        num_warps=tile.warps, num_stages=tile.stages, **launch,
    )  # fmt: skip
    if merges := len(work.merges):
        tile = merge_tile(merges, rank)
        slices, groups = triton.cdiv(rank, tile.k), triton.cdiv(heads, tile.m)
        _latent_merge[slices, groups, min(merges, triton.cdiv(2 * gpu_info.multiprocessors, slices * groups))](
            partial, sums, work.merges, merges, tokens.slots, absorbed, heads, rank, tile.m, tile.n, tile.k,
            num_warps=tile.warps, **launch,
        )  # fmt: skip
