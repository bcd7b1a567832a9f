"""MLA for requests with one new token, or a few that verify drafts. A row is one head of one token.

With up to 32 rows for each request, it is bound by reading the cache.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E, query_and_head
from hocket.kernels.attention.merge import merge_splits
from hocket.kernels.attention.work import (
    SPLIT_COLUMNS,
    SPLIT_CONTEXT_LEN,
    SPLIT_COUNT,
    SPLIT_INDEX,
    SPLIT_RESULT,
    SPLIT_SLOT,
    SPLIT_TOKEN,
    AttentionWork,
)
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.mla.inner_loop import attend_latents, latent_arguments, prefetch_block
from hocket.kernels.mla.layer import MLAWeights, load_with_rope
from hocket.kernels.mla.projections import absorbed_index


@triton.jit
def _latent_decode(
    q: tensor, absorbed: tensor, angles: tensor,
    # The cache, from `latent_arguments`.
    latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr, PAGE_SIZE: constexpr,
    latent_blocks: tensor,
    # The work, and the results of contexts with several splits.
    page_table: tensor, splits: tensor, QUERIES: constexpr, partial_out: tensor, partial_lse: tensor,
    q_stride: tensor, table_stride: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    # A block has BM rows and BN keys.
    BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one context, for BM rows. A context's only split overwrites its absorbed queries."""
    ROWS: constexpr = QUERIES * HEADS
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    work = splits + tl.program_id(1) * SPLIT_COLUMNS
    token = tl.load(work + SPLIT_TOKEN).to(tl.int64)
    slot = tl.load(work + SPLIT_SLOT).to(tl.int64)
    context_len = tl.load(work + SPLIT_CONTEXT_LEN)
    split = tl.load(work + SPLIT_INDEX)
    num_splits = tl.load(work + SPLIT_COUNT)
    result = tl.load(work + SPLIT_RESULT).to(tl.int64)
    pages = page_table + slot * table_stride
    num_blocks = tl.cdiv(context_len, BN)
    divisor = tl.maximum(num_splits, 1)
    kv_start = num_blocks * split // divisor * BN
    kv_end = tl.minimum(num_blocks * (split + 1) // divisor * BN, context_len)
    if PDL:
        prefetch_block(latents, ropes, CODE, pages, kv_start, kv_end, RANK, ROPE, PAGE_SIZE, BN)
    await_inputs(PDL)

    if num_splits > 0:
        row = rows[:, None]
        query, head = query_and_head(row, QUERIES, HEADS)
        dims = tl.arange(0, block_of(RANK))[None, :]
        is_row = row < ROWS
        positions = context_len - QUERIES
        query_positions = None
        if QUERIES > 1:
            query_positions = positions + rows[None, :] // HEADS
            positions += query
        latent_rows = absorbed + (absorbed_index(token, slot, QUERIES) * HEADS + row) * RANK
        q_latent = load_rows(latent_rows, is_row, RANK)
        rope_rows = q + token * q_stride + query * q_stride + head * (NOPE + ROPE) + NOPE
        q_rope = load_with_rope(rope_rows, is_row, angles, positions, ROPE, INTERLEAVED)
        mean, lse_base_2 = attend_latents(
            q_latent, q_rope,
            latents=latents, ropes=ropes, scales=scales, CODE=CODE, SPAN=SPAN, latent_blocks=latent_blocks,
            pages=pages, kv_start=kv_start, kv_end=kv_end, query_positions=query_positions,
            scale=scale, RANK=RANK, ROPE=ROPE, PAGE_SIZE=PAGE_SIZE, BN=BN, SM=SM,
        )  # fmt: skip
        if result >= 0:
            latent_rows = partial_out + (result * ROWS + row) * RANK
            tl.store(partial_lse + result * ROWS + rows, lse_base_2 * (1 / LOG2_E), rows < ROWS)
        tl.store(latent_rows + dims, mean, is_row & (dims < RANK))


def latent_tile(num_queries: int, cache: Cache, gpu_info: DeviceInfo) -> Tile:
    """Chooses `m` queries by `n` keys for `attend_latents`."""
    itemsize = cache.values.itemsize
    page_size = cache.shape[2]
    if itemsize > 2 or not gpu_info.roomy or page_size < 64:
        return Tile(m=16, n=64 // itemsize, k=0, warps=4, stages=1 if itemsize > 2 else 2)
    if cache.quantized:
        return Tile(m=16, n=64, k=0, warps=4, stages=2)
    # On an H100 two programs share a multiprocessor, and one multiplies while the other waits for its block.
    return Tile(m=16 if num_queries <= 16 else 32, n=64, k=0, warps=4, stages=1)


def merge_tile(num_merges: int, rank: int) -> Tile:
    """Chooses `m` heads by `n` results by `k` channels. Programs are few, so they can start beside `_latent_decode`."""
    if num_merges <= 2:
        return Tile(m=1, n=128, k=min(64, block_of(rank)), warps=4)
    channels = min(512, block_of(rank))
    if num_merges <= 16:
        return Tile(m=1, n=16, k=channels, warps=4)
    return Tile(m=4, n=4, k=channels, warps=4)


def latent_decode(
    q: Tensor, absorbed: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork
) -> None:
    """Replaces the `absorbed` queries, from `store_and_absorb`, with their weighted means of latents.

    It does so for the requests of `work.splits`.
    """
    num_heads, rank, *_ = layer.sizes
    gpu_info = device_info(q.device)
    launch = dependent_launch(q.device)
    partial_out = q.new_empty(work.results, work.queries, num_heads, rank)
    partial_lse = q.new_empty(work.results, work.queries, num_heads, dtype=torch.float32)
    num_rows = work.queries * num_heads
    tile = latent_tile(num_rows, cache, gpu_info)
    _latent_decode[triton.cdiv(num_rows, tile.m), len(work.splits)](
        q=q, q_stride=q.stride(0), absorbed=absorbed, angles=layer.angles, **latent_arguments(cache, tile),
        page_table=tokens.page_table, table_stride=tokens.page_table.stride(0), splits=work.splits,
        QUERIES=work.queries, partial_out=partial_out, partial_lse=partial_lse,
        scale=layer.scale * math.log2(math.e), **layer.size_arguments(), INTERLEAVED=layer.interleaved,
        BM=tile.m, BN=tile.n, SM=gpu_info.capability, num_warps=tile.warps, num_stages=tile.stages, **launch,
    )  # fmt: skip

    num_merges = len(work.merges)
    if num_merges:
        tile = merge_tile(num_merges, rank)
        channel_blocks = triton.cdiv(rank, tile.k)
        head_blocks = triton.cdiv(num_rows, tile.m)
        merges_at_once = min(num_merges, triton.cdiv(2 * gpu_info.multiprocessors, channel_blocks * head_blocks))
        out_rows = tokens.slots if work.queries == 1 else None  # as in `absorbed_index`
        merge_splits((partial_out, partial_lse), work.merges, absorbed, tile, merges_at_once, out_rows)
