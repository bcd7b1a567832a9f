"""Latent attention on queries that come absorbed and turned, over another engine's cache."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.flash import Scoring, Sequences, flash_attention_torch
from hocket.kernels.attention.inner_loops import LOG2_E
from hocket.kernels.attention.merge import Result, merge_results, split_results
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.kv_cache.layout import Cache
from hocket.kernels.mla.decode import latent_tile
from hocket.kernels.mla.inner_loop import attend_latents, latent_arguments


@triton.jit(do_not_specialize=["table", "rows", "stops", "table_rows", "table_stride", "key_count", "results"])
def _latent_paged(
    q: tensor, turned: tensor, latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr,
    latent_blocks: tensor, table: tensor, rows: tensor, stops: tensor, out: tensor, logs: tensor,
    q_token: tensor, q_head: tensor, turned_token: tensor, turned_head: tensor,
    table_rows: tensor, table_stride: tensor, key_count: tensor, results: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, ROPE: constexpr, LATENT_GAP: constexpr, ROPE_GAP: constexpr,
    PAGE: constexpr, BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one token's context, for BM heads."""
    TILES: constexpr = (HEADS + BM - 1) // BM
    token, heads = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * BM + tl.arange(0, BM)
    head, d, split, splits = heads[:, None], tl.arange(0, block_of(RANK))[None, :], tl.program_id(1), tl.num_programs(1)
    await_inputs(PDL)
    row = token if rows is None else tl.load(rows + token).to(tl.int64)
    length = tl.minimum(tl.load(stops + token, (row >= 0) & (row < table_rows), 0).to(tl.int32), key_count)
    blocks = tl.maximum(tl.cdiv(length, BN), 0)
    first, stop = blocks * split // splits * BN, tl.minimum(blocks * (split + 1) // splits * BN, length)
    mean, log = attend_latents(
        load_rows(q + token * q_token + head.to(tl.int64) * q_head, head < HEADS, RANK),
        load_rows(turned + token * turned_token + head.to(tl.int64) * turned_head, head < HEADS, ROPE),
        latents, ropes, scales, CODE, SPAN, latent_blocks, table + row * table_stride, first, stop, scale,
        RANK, ROPE, PAGE, BN, SM, LATENT_GAP, ROPE_GAP,
    )  # fmt: skip
    at = split.to(tl.int64) * results + token * HEADS
    tl.store(out + (at + head) * RANK + d, mean, (head < HEADS) & (d < RANK))
    tl.store(logs + at + heads, tl.where(first < stop, log * (1 / LOG2_E), float("-inf")), heads < HEADS)


def slot_stride(cache: Tensor) -> int:
    return cache.stride(0 if cache.shape[1] == 1 else 1)


def latent_paged(
    q: Tensor, turned: Tensor, latents: Tensor, ropes: Tensor, table: Tensor, rows: Tensor | None, stops: Tensor,
    scale: float, out: Result,
) -> None:  # fmt: skip
    """`q` and `turned` are [tokens, heads, size]. The caches are [pages, page size, size], with evenly spaced slots."""
    (count, heads, rank), (_, page_size, rope), gpu_info = q.shape, ropes.shape, device_info(q.device)
    cache, key_count = Cache(latents[:, None], ropes[:, None]), table.shape[1] * page_size
    tile = latent_tile(heads, cache, gpu_info)
    programs = count * triton.cdiv(heads, tile.m)
    # Where programs fill the multiprocessors, each reads faster with two blocks of its own than beside another.
    alone = tile.n == 64 and tile.m == 16 and gpu_info.multiprocessors % programs < gpu_info.multiprocessors / 10
    splits, parts = split_results(out, programs * (1 + alone), key_count)
    _latent_paged[programs, splits](
        q, turned, *latent_arguments(cache, tile), table, rows, stops, *parts, *q.stride()[:2], *turned.stride()[:2],
        len(table), table.stride(0), key_count, count * heads, scale * math.log2(math.e), heads, rank, rope,
        slot_stride(latents) - rank, slot_stride(ropes) - rope, page_size, tile.m, tile.n, gpu_info.capability,
        num_warps=tile.warps, num_stages=tile.stages + alone, **dependent_launch(q.device),
    )  # fmt: skip
    if splits > 1:
        merge_results(out, parts)


def latent_paged_torch(
    q: Tensor, turned: Tensor, latents: Tensor, ropes: Tensor, table: Tensor, rows: Tensor | None, stops: Tensor,
    scale: float, out: Result,
) -> None:  # fmt: skip
    if table.numel() < len(latents):  # Only the pages in use are copied.
        used, places = table.clamp(0, len(latents) - 1).unique(return_inverse=True)
        latents, ropes, table = latents[used], ropes[used], places.where(used[places] == table, -1)
    queries, keys = torch.cat([q, turned], 2)[:, None], torch.cat([latents, ropes], 2)[:, :, None]
    where, result = Sequences(page_table=table, rows=rows, stops=stops), (out[0][:, None], out[1][:, None])
    flash_attention_torch(queries, keys, latents[:, :, None], where, Scoring(scale), result)
