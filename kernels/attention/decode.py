"""Attention for requests with one new token, which is bound by reading the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import NO_SCORE, attend, attend_planes, no_state, slot_of, with_sink
from hocket.kernels.attention.prefill import attend_rows_torch, cache_blocks, copy_engine_reads, prefill_tile, shapes_of
from hocket.kernels.attention.work import AttentionWork, share_target, split_target, tile_sizes
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import prefetch
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.dequantize import planes_of
from hocket.kernels.kv_cache.layout import Cache, Tokens


@triton.jit
def _decode(
    q: tensor, keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr, key_blocks: tensor, value_blocks: tensor,
    table: tensor, splits: tensor, out: tensor, partial: tensor, sums: tensor, sinks: tensor,
    q_stride: tensor, table_stride: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE: constexpr, SM: constexpr,
    BG: constexpr, BD: constexpr, BN: constexpr, WARPS: constexpr, TMA: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one context, for all the query heads of one KV head."""
    kv_head, work = tl.program_id(0), splits + tl.program_id(1) * 8
    token, row, length = tl.load(work).to(tl.int64), tl.load(work + 1), tl.load(work + 2)
    part, parts, result = tl.load(work + 3), tl.load(work + 4), tl.load(work + 6).to(tl.int64)
    pages = table + row * table_stride
    first = (tl.load(work + 5) if WINDOW is None else tl.maximum(length - WINDOW, 0)) // BN
    blocks, divisor = tl.cdiv(length, BN) - first, tl.maximum(parts, 1)
    begin, end = first + blocks * part // divisor, first + blocks * (part + 1) // divisor
    if PDL:  # noqa: SIM102
        if begin < end:
            ahead = slot_of(pages, tl.minimum(begin + tl.arange(0, WARPS), end - 1) * BN, kv_head, KV_HEADS, PAGE)
            prefetch(keys + ahead.to(tl.int64) * (D // planes_of(KEYS)), BN * D // planes_of(KEYS))
            prefetch(values + ahead.to(tl.int64) * (D // planes_of(VALUES)), BN * D // planes_of(VALUES))
    await_inputs(PDL)
    if parts > 0:
        g, d = tl.arange(0, BG), tl.arange(0, BD)[None, :]
        heads, live = kv_head * GROUP + g, (g[:, None] < GROUP) & (d < D)
        if KEYS is None and VALUES is None:
            queries, state = tl.load(q + token * q_stride + heads[:, None] * D + d, live, 0), no_state(BG, BD)
            if TMA:  # The copy engine cannot leave out unwritten slots, so it gets only the whole blocks.
                whole = tl.maximum(begin, tl.minimum(end, length // BN))
                state = attend(
                    queries, state, key_blocks, value_blocks, None, None, None, None, SPAN, kv_head, pages,
                    begin, whole, None, length - 1, length, scale, WINDOW, KV_HEADS, D, PAGE, BN, False, True, None, SM,
                )  # fmt: skip
                begin = whole
            total, top, mass = attend(
                queries, state, keys, values, None, None, None, None, SPAN, kv_head, pages, begin, end,
                None, length - 1, length, scale, WINDOW, KV_HEADS, D, PAGE, BN, True, False, 1 if TMA else None, SM,
            )  # fmt: skip
        else:
            total, top, mass = attend_planes(
                q + token * q_stride + kv_head * GROUP * D, keys, values, key_scales, value_scales, KEYS, VALUES, SPAN,
                kv_head, pages, begin, end, length, scale, WINDOW, KV_HEADS, GROUP, D, PAGE, BG, BN, WARPS, SM,
            )  # fmt: skip
        if sinks is not None:
            total, top, mass = with_sink(total, top, mass, tl.load(sinks + heads, (g < GROUP) & (part == 0), NO_SCORE))
        mass = tl.maximum(mass, 1e-30)  # a split of a short window may be empty
        total /= mass[:, None]
        if result < 0:
            tl.store(out + (token * KV_HEADS * GROUP + heads[:, None]) * D + d, total, live)
        else:
            tl.store(partial + (result * KV_HEADS * GROUP + heads[:, None]) * D + d, total, live)
            tl.store(sums + result * KV_HEADS * GROUP + heads, top + tl.log2(mass), g < GROUP)


@triton.jit(do_not_specialize=["count"])
def _decode_shared(
    q: tensor, keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr, key_blocks: tensor, value_blocks: tensor,
    table: tensor, shares: tensor, count: tensor, sharers: tensor, partial: tensor, sums: tensor,
    q_stride: tensor, table_stride: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE: constexpr, SM: constexpr,
    BM: constexpr, BD: constexpr, BN: constexpr, TMA: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: for one KV head, one share after another. A share is some whole pages times BM queries."""
    kv_head, share = tl.program_id(0), tl.program_id(1)
    m, d = tl.arange(0, BM), tl.arange(0, BD)[None, :]
    queries = tl.load(shares + share * 8 + 1)
    await_inputs(PDL)
    while queries > 0:
        work = shares + share * 8
        at, live = tl.load(work) + m, m < queries
        row, begin, end, part = tl.load(work + 2), tl.load(work + 3), tl.load(work + 4), tl.load(work + 5)
        heads, sharer = kv_head * GROUP + at % GROUP, sharers + at // GROUP * 2
        tokens, results = tl.load(sharer, live, 0).to(tl.int64), tl.load(sharer + 1, live, 0).to(tl.int64) + part
        wanted = live[:, None] & (d < D)
        total, top, mass = attend(
            tl.load(q + (tokens * q_stride + heads * D)[:, None] + d, wanted, 0), no_state(BM, BD),
            key_blocks, value_blocks, key_scales, value_scales, KEYS, VALUES, SPAN, kv_head, table + row * table_stride,
            begin * (PAGE // BN), end * (PAGE // BN), None, None, end * PAGE, scale,
            None, KV_HEADS, D, PAGE, BN, False, TMA, None, SM,
        )  # fmt: skip
        results = results * (KV_HEADS * GROUP) + heads
        tl.store(partial + results[:, None] * D + d, total * (1 / mass)[:, None], wanted)
        tl.store(sums + results, top + tl.log2(mass), live)
        share += tl.num_programs(1)
        queries = tl.load(shares + share * 8 + 1, share < count, 0)


@triton.jit
def _merge(
    partial: tensor, sums: tensor, merges: tensor, out: tensor,
    HEADS: constexpr, D: constexpr, BP: constexpr, BD: constexpr, SHARED: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BD channels of one head of one token, from its partial results, weighted by their log-sum-exps."""
    head, work = tl.program_id(0), merges + tl.program_id(1) * 4
    token, first, parts = tl.load(work).to(tl.int64), tl.load(work + 1), tl.load(work + (3 if SHARED else 2))
    await_inputs(PDL)
    if parts > 0:
        p, d = tl.arange(0, BP)[:, None], tl.program_id(2) * BD + tl.arange(0, BD)[None, :]
        total, mass, top = tl.zeros((1, BD), tl.float32), 0.0, tl.full((), NO_SCORE, tl.float32)
        for start in range(0, parts, BP):
            at, live = (first + start + p) * HEADS + head, start + p < parts
            logs, results = tl.load(sums + at, live, NO_SCORE), tl.load(partial + at * D + d, live & (d < D), 0)
            higher = tl.maximum(top, tl.max(logs))
            weights, fade, top = tl.exp2(logs - higher), tl.exp2(top - higher), higher
            total, mass = total * fade + tl.sum(results * weights, 0)[None, :], mass * fade + tl.sum(weights)
        tl.store(out + (token * HEADS + head) * D + d, total / mass, d < D)


def decode_tile(group: int, head_dim: int, itemsize: int, tma: bool) -> Tile:
    m, k = max(16, triton.next_power_of_2(group)), max(16, triton.next_power_of_2(head_dim))
    if k == 256 and itemsize == 2:
        return Tile(m, 32, k, 4, 2)
    return Tile(m, 128, k, 4, 2) if tma else Tile(m, 64 if k * itemsize <= 256 else 16, k, 4, 3)


def quantized_decode_tile(group: int, cache: Cache, itemsize: int, alone: bool, gpu_info: DeviceInfo) -> Tile:
    """`n` keys go to each warp. More warps take longer to sum their results, which only a lone request repays."""
    size, slot_bytes = cache.shape[3], sum(data.shape[3] * data.itemsize for data, _ in cache.sides)
    m = max(8, triton.next_power_of_2(group))
    if size * itemsize > 256 or slot_bytes > 256 or not gpu_info.roomy:
        return Tile(m, 16, size, 2, 3 if slot_bytes <= 512 else 2)
    return Tile(m, 32, size, 4 if alone else 2, 3 if slot_bytes <= 128 else 4)


def decode_attention(
    q: Tensor, cache: Cache, tokens: Tokens, work: AttentionWork, scale: float, window: int | None, out: Tensor,
    sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Writes `out` for the tokens of `work.splits`. `q` and `out` are [tokens, heads, size]; the keys are cached."""
    if not len(work.splits):
        return
    (_, heads, size), (_, kv_heads, page_size, _), gpu_info = q.shape, cache.shape, device_info(q.device)
    sums, shapes = q.new_empty(work.results, heads, dtype=torch.float32), shapes_of(q, cache, tokens, scale, window)
    partial, launch = sums.new_empty(work.results, heads, size), dependent_launch(q.device)
    if shared := len(work.shares) > 0 and window is None:
        tile, tma = prefill_tile(tile_sizes(size, q.itemsize)[1], cache, gpu_info), copy_engine_reads(cache)
        _decode_shared[kv_heads, min(len(work.shares), share_target(kv_heads, gpu_info))](
            q, *cache.arguments(), *cache_blocks(cache, tile.n, tma), tokens.page_table, work.shares, len(work.shares),
            work.sharers, partial, sums, *shapes, tile.m, tile.k, tile.n, tma,
            num_warps=tile.warps, num_stages=tile.stages, **launch,
        )  # fmt: skip
    # A lone request has few programs, which gain from large blocks. With more, each one's last block would cost more.
    tma = len(q) == 1 and size <= 128 and gpu_info.roomy and copy_engine_reads(cache)
    if cache.quantized:
        tile = quantized_decode_tile(heads // kv_heads, cache, q.itemsize, len(q) == 1, gpu_info)
    else:
        tile = decode_tile(heads // kv_heads, size, q.itemsize, tma)
    block = min(tile.n, page_size)
    _decode[kv_heads, len(work.splits)](
        q, *cache.arguments(), *cache_blocks(cache, block, tma), tokens.page_table, work.splits, out, partial, sums,
        sinks, *shapes, tile.m, tile.k, block, tile.warps if cache.quantized else 1, tma,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers, **launch,
    )  # fmt: skip
    if len(work.merges):
        # A few contexts have many splits each, which are read at once. With many, starting programs is what costs.
        at_once = triton.next_power_of_2(split_target(kv_heads, gpu_info)) if len(work.merges) <= 16 else 8
        block = min(tile.k, max(16, 4096 // at_once))
        _merge[heads, len(work.merges), triton.cdiv(size, block)](
            partial, sums, work.merges, out, heads, size, at_once, block, shared, **launch
        )


def decode_attention_torch(
    q: Tensor, cache: Cache, tokens: Tokens, work: AttentionWork, scale: float, window: int | None, out: Tensor,
    sinks: Tensor | None = None,
) -> None:  # fmt: skip
    attend_rows_torch(q, cache, tokens, work.splits[work.splits[:, 4] > 0, 1], scale, window, out, sinks)
