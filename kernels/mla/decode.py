"""MLA for requests with one new token. With up to 32 heads, it is bound by reading the cache."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import NO_SCORE
from hocket.kernels.attention.merge import fold_results
from hocket.kernels.attention.work import (
    MERGE_COLUMNS,
    MERGE_FIRST_RESULT,
    MERGE_NUM_SPLITS,
    MERGE_TOKEN,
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
from hocket.kernels.mla.layer import MLAWeights, load_turned


@triton.jit
def _latent_decode(
    q: tensor, absorbed: tensor, angles: tensor,
    # The cache, from `latent_arguments`.
    latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr, PAGE_SIZE: constexpr,
    latent_blocks: tensor,
    # The work, and the results of contexts with several splits.
    page_table: tensor, splits: tensor, partial_out: tensor, partial_lse: tensor,
    q_stride: tensor, table_stride: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    # A block has BM heads and BN keys.
    BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one context, for BM heads. A context's only split overwrites its absorbed queries."""
    heads = tl.program_id(0) * BM + tl.arange(0, BM)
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
        head = heads[:, None]
        dims = tl.arange(0, block_of(RANK))[None, :]
        is_head = head < HEADS
        rows = absorbed + (slot * HEADS + head) * RANK
        q_latent = load_rows(rows, is_head, RANK)
        rope_rows = q + token * q_stride + head * (NOPE + ROPE) + NOPE
        q_rope = load_turned(rope_rows, is_head, angles, context_len - 1, ROPE, INTERLEAVED)
        mean, lse = attend_latents(
            q_latent, q_rope,
            latents=latents, ropes=ropes, scales=scales, CODE=CODE, SPAN=SPAN, latent_blocks=latent_blocks,
            pages=pages, kv_start=kv_start, kv_end=kv_end,
            scale=scale, RANK=RANK, ROPE=ROPE, PAGE_SIZE=PAGE_SIZE, BN=BN, SM=SM,
        )  # fmt: skip
        if result >= 0:
            rows = partial_out + (result * HEADS + head) * RANK
            tl.store(partial_lse + result * HEADS + heads, lse, heads < HEADS)
        tl.store(rows + dims, mean, is_head & (dims < RANK))


@triton.jit
def _load_merge(merges: tensor, merge: tensor, num_merges: tensor, slots: tensor) -> tuple[tensor, tensor, tensor]:
    """Returns a merge's request slot, its first partial result, and how many it has, which is 0 past the table."""
    work = merges + merge * MERGE_COLUMNS
    in_table = merge < num_merges
    token = tl.load(work + MERGE_TOKEN, in_table, 0)
    slot = tl.load(slots + token).to(tl.int64)
    first_result = tl.load(work + MERGE_FIRST_RESULT, in_table, 0).to(tl.int64)
    num_results = tl.load(work + MERGE_NUM_SPLITS, in_table, 0)
    return slot, first_result, num_results


@triton.jit(do_not_specialize=["num_merges"])
def _latent_merge(
    partial_out: tensor, partial_lse: tensor, merges: tensor, num_merges: tensor, slots: tensor, out: tensor,
    HEADS: constexpr, RANK: constexpr,
    # A block has BH heads, BP partial results and BD channels.
    BH: constexpr, BP: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BD channels of BH heads, for one token after another, from its partial results."""
    head = tl.program_id(1) * BH + tl.arange(0, BH)[:, None, None]
    offsets = tl.arange(0, BP)[None, :, None]
    dims = tl.program_id(0) * BD + tl.arange(0, BD)[None, None, :]
    merge = tl.program_id(2)
    slot, first_result, num_results = _load_merge(merges, merge, num_merges, slots)
    await_inputs(PDL)

    while num_results > 0:
        acc = tl.zeros((BH, 1, BD), tl.float32)
        row_max = tl.full((BH, 1, 1), NO_SCORE, tl.float32)
        row_sum = tl.zeros_like(row_max)
        out_pointers = out + (slot * HEADS + head) * RANK + dims
        for start in range(0, num_results, BP):
            rows = (first_result + start + offsets) * HEADS + head
            mask = (start + offsets < num_results) & (head < HEADS)
            lse = tl.load(partial_lse + rows, mask, NO_SCORE)
            outputs = tl.load(partial_out + rows * RANK + dims, mask & (dims < RANK), 0)
            acc, row_max, row_sum = fold_results(acc, row_max, row_sum, outputs, lse)
        tl.store(out_pointers, acc * (1 / row_sum), (head < HEADS) & (dims < RANK))
        merge += tl.num_programs(2)
        slot, first_result, num_results = _load_merge(merges, merge, num_merges, slots)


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
    """Replaces the `absorbed` queries, [slots, heads, rank], with their weighted means of latents.

    It does so for the requests of `work.splits`.
    """
    num_heads, rank, *_ = layer.sizes
    gpu_info = device_info(q.device)
    launch = dependent_launch(q.device)
    partial_out = q.new_empty(work.results, num_heads, rank)
    partial_lse = q.new_empty(work.results, num_heads, dtype=torch.float32)
    tile = latent_tile(num_heads, cache, gpu_info)
    _latent_decode[triton.cdiv(num_heads, tile.m), len(work.splits)](
        q=q, q_stride=q.stride(0), absorbed=absorbed, angles=layer.angles, **latent_arguments(cache, tile),
        page_table=tokens.page_table, table_stride=tokens.page_table.stride(0), splits=work.splits,
        partial_out=partial_out, partial_lse=partial_lse,
        scale=layer.scale * math.log2(math.e), **layer.size_arguments(), INTERLEAVED=layer.interleaved,
        BM=tile.m, BN=tile.n, SM=gpu_info.capability, num_warps=tile.warps, num_stages=tile.stages, **launch,
    )  # fmt: skip

    num_merges = len(work.merges)
    if num_merges:
        tile = merge_tile(num_merges, rank)
        channel_blocks = triton.cdiv(rank, tile.k)
        head_blocks = triton.cdiv(num_heads, tile.m)
        merges_at_once = min(num_merges, triton.cdiv(2 * gpu_info.multiprocessors, channel_blocks * head_blocks))
        _latent_merge[channel_blocks, head_blocks, merges_at_once](
            partial_out=partial_out, partial_lse=partial_lse, out=absorbed,
            merges=work.merges, num_merges=num_merges, slots=tokens.slots,
            HEADS=num_heads, RANK=rank, BH=tile.m, BP=tile.n, BD=tile.k, num_warps=tile.warps, **launch,
        )  # fmt: skip
