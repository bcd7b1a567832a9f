"""Latent attention for requests with one new token. With up to 32 heads, it is bound by reading the cache."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attending import NO_SCORE
from hocket.kernels.attention_work import AttentionWork
from hocket.kernels.chip import Chip, await_inputs, chip_of, dependent_launch
from hocket.kernels.latent_attending import attend_latents, latent_arguments, prefetch_latents
from hocket.kernels.latent_layer import Latent, block_of, load_rows, load_turned
from hocket.kernels.paging import Cache, Tokens
from hocket.kernels.tiles import Tile


@triton.jit
def _latent_decode(
    q: tensor, absorbed: tensor, angles: tensor, latents: tensor, ropes: tensor, scales: tensor,
    CODE: constexpr, SPAN: constexpr, latent_blocks: tensor, rope_blocks: tensor, table: tensor, splits: tensor,
    partial: tensor, sums: tensor, q_stride: tensor, table_stride: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    PAGE: constexpr, BM: constexpr, BN: constexpr, SWAP: constexpr, AHEAD: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one context, for BM heads."""
    heads, work = tl.program_id(0) * BM + tl.arange(0, BM), splits + tl.program_id(1) * 8
    token, row, length = tl.load(work).to(tl.int64), tl.load(work + 1).to(tl.int64), tl.load(work + 2)
    part, parts, result = tl.load(work + 3), tl.load(work + 4), tl.load(work + 6).to(tl.int64)
    pages, blocks, divisor = table + row * table_stride, tl.cdiv(length, BN), tl.maximum(parts, 1)
    first, stop = blocks * part // divisor * BN, tl.minimum(blocks * (part + 1) // divisor * BN, length)
    if PDL:
        prefetch_latents(latents, ropes, CODE, pages, first, stop, RANK, ROPE, PAGE, 2 * BN)
    await_inputs(PDL)
    if parts > 0:
        head, d = heads[:, None], tl.arange(0, block_of(RANK))[None, :]
        live, own = head < HEADS, absorbed + (row * HEADS + head) * RANK
        queries, source = load_rows(own, live, RANK), q + token * q_stride + head * (NOPE + ROPE) + NOPE
        mean, log = attend_latents(
            queries, load_turned(source, live, angles, length - 1, ROPE, INTERLEAVED), latents, ropes, scales, CODE,
            SPAN, latent_blocks, rope_blocks, pages, first, stop, scale, RANK, ROPE, PAGE, BN, SWAP, AHEAD, SM,
        )  # fmt: skip
        if result >= 0:
            own = partial + (result * HEADS + head) * RANK
            tl.store(sums + result * HEADS + heads, log, heads < HEADS)
        tl.store(own + d, mean, live & (d < RANK))


@triton.jit(do_not_specialize=["count"])
def _latent_merge(
    partial: tensor, sums: tensor, merges: tensor, count: tensor, rows: tensor, out: tensor,
    HEADS: constexpr, RANK: constexpr, BP: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BD channels of one head, for one token after another, from its partial results."""
    p, d = tl.arange(0, BP)[:, None], tl.program_id(0) * BD + tl.arange(0, BD)[None, :]
    head, merge = tl.program_id(1), tl.program_id(2)
    first, parts = tl.load(merges + merge * 4 + 1), tl.load(merges + merge * 4 + 2)
    await_inputs(PDL)
    while parts > 0:
        row = tl.load(rows + tl.load(merges + merge * 4)).to(tl.int64)
        total, mass, top = (
            tl.zeros((BP, BD), tl.float32),
            tl.zeros((BP, 1), tl.float32),
            tl.full((), NO_SCORE, tl.float32),
        )
        for start in range(0, parts, BP):
            at, live = (first + start + p).to(tl.int64) * HEADS + head, start + p < parts
            logs, means = tl.load(sums + at, live, NO_SCORE), tl.load(partial + at * RANK + d, live & (d < RANK), 0)
            higher = tl.maximum(top, tl.max(logs))
            weights, fade, top = tl.exp2(logs - higher), tl.exp2(top - higher), higher
            total, mass = total * fade + means * weights, mass * fade + weights
        tl.store(out + (row * HEADS + head) * RANK + d, tl.sum(total, 0)[None, :] / tl.sum(mass), d < RANK)
        merge += tl.num_programs(2)
        first, parts = (
            tl.load(merges + merge * 4 + 1, merge < count, 0),
            tl.load(merges + merge * 4 + 2, merge < count, 0),
        )


def latent_decode_tile(heads: int, itemsize: int, chip: Chip) -> Tile:
    if itemsize > 2 or not chip.roomy:
        return Tile(16, 64 // itemsize, 0, 4, 1 if itemsize > 2 else 2)
    return Tile(block_of(heads), 64, 0, 4, 1, 1) if heads <= 32 else Tile(64, 64, 0, 8, 2, 1)


def swaps(tile: Tile) -> bool:
    return tile.m < 64 <= tile.n


def merge_tile(merges: int, rank: int) -> Tile:
    """A few contexts have many splits each, which are read at once."""
    m = 256 if merges == 1 else 32 if merges <= 16 else 8
    return Tile(m, min(block_of(rank), 4096 // m), 0, 4)


def latent_decode(
    q: Tensor, absorbed: Tensor, layer: Latent, cache: Cache, tokens: Tokens, work: AttentionWork
) -> None:
    """For the rows of `work.splits`, replaces the `absorbed` queries with their weighted means of latents."""
    (heads, rank, *_), chip, launch = layer.sizes, chip_of(q.device), dependent_launch(q.device)
    partial, sums = q.new_empty(work.results, heads, rank), q.new_empty(work.results, heads, dtype=torch.float32)
    tile = latent_decode_tile(heads, q.itemsize, chip)
    _latent_decode[triton.cdiv(heads, tile.m), len(work.splits)](
        q, absorbed, layer.angles, *latent_arguments(cache, tile), tokens.page_table, work.splits, partial, sums,
        q.stride(0), tokens.page_table.stride(0), layer.scale * math.log2(math.e), *layer.sizes, layer.interleaved,
        cache.shape[2], tile.m, tile.n, swaps(tile), tile.ahead, chip.capability,
        num_warps=tile.warps, num_stages=tile.stages, **launch,
    )  # fmt: skip
    if merges := len(work.merges):
        tile = merge_tile(merges, rank)
        _latent_merge[triton.cdiv(rank, tile.n), heads, min(merges, max(1, 1024 // heads))](
            partial, sums, work.merges, merges, tokens.rows, absorbed, heads, rank, tile.m, tile.n,
            num_warps=tile.warps, **launch,
        )  # fmt: skip
