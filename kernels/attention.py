"""Causal attention over the paged cache, with grouped queries and an optional sliding window."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.attention_work import AttentionWork, split_target
from hocket.kernels.chip import Chip, await_inputs, chip_of, dependent_launch
from hocket.kernels.paging import Cache, Tokens
from hocket.kernels.products import load_within, prefetch
from hocket.kernels.tiles import Tile

# Finite, so that a query that has seen no key yet subtracts it from itself without a NaN.
NO_SCORE = constexpr(-1e30)


@triton.jit
def _slot(pages: tensor, first: tensor, kv_head: tensor, KV_HEADS: constexpr, PAGE: constexpr) -> tensor:
    """Where the keys from position `first` on lie, in a cache seen as [slots, head size]."""
    return (tl.load(pages + first // PAGE) * KV_HEADS + kv_head) * PAGE + first % PAGE


@triton.jit
def _attend(
    q: tensor, total: tensor, top: tensor, mass: tensor, keys: tensor, values: tensor, kv_head: tensor, pages: tensor,
    begin: tensor, end: tensor, masked_from: tensor, positions: tensor, length: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, D: constexpr, PAGE: constexpr, BN: constexpr,
    RAGGED: constexpr, TMA: constexpr, STAGES: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Folds key blocks `begin` to `end` into a running softmax in base 2: the weighted values, the highest score, the
    sum of weights. Only RAGGED blocks may reach past `length`. With TMA, `keys` and `values` are descriptors."""
    BD: constexpr = q.shape[1]
    n, d = tl.arange(0, BN), tl.arange(0, BD)
    if TMA:  # Looking up each page a turn early leaves all of the pipeline's stages to the copies.
        slot = _slot(pages, tl.minimum(begin * BN, (length - 1) // BN * BN), kv_head, KV_HEADS, PAGE)
    for block in tl.range(begin, end, num_stages=STAGES):
        seen = block * BN + n
        if TMA:
            k, v = keys.load([slot, 0]), values.load([slot, 0])
            slot = _slot(pages, tl.minimum(block + 1, end - 1) * BN, kv_head, KV_HEADS, PAGE)
        else:
            at = _slot(pages, block * BN, kv_head, KV_HEADS, PAGE).to(tl.int64) * D + (n[:, None] * D + d[None, :])
            if RAGGED:
                written = (seen[:, None] < length) & (d[None, :] < D)
                k, v = tl.load(keys + at, written, 0), tl.load(values + at, written, 0)
            else:
                k, v = load_within(keys + at, d[None, :], D, BD), load_within(values + at, d[None, :], D, BD)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if masked_from is None:  # noqa: SIM114
            scores = _visible(scores, seen, positions, WINDOW)
        elif block >= masked_from:
            scores = _visible(scores, seen, positions, WINDOW)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        top, mass = new_top, mass * decay + tl.sum(weights, 1)
    return total, top, mass


@triton.jit
def _visible(scores: tensor, seen: tensor, positions: tensor, WINDOW: constexpr) -> tensor:
    visible = seen[None, :] <= positions
    if WINDOW is not None:
        visible &= seen[None, :] > positions - WINDOW
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _decode(
    q: tensor, keys: tensor, values: tensor, key_blocks: tensor, value_blocks: tensor, table: tensor, splits: tensor,
    out: tensor, partial: tensor, sums: tensor, q_stride: tensor, table_stride: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE: constexpr,
    BG: constexpr, BD: constexpr, BN: constexpr, TMA: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one context, for all the query heads of one KV head."""
    kv_head, split = tl.program_id(0), tl.program_id(1)
    work = splits + split * 8
    token, row, length = tl.load(work).to(tl.int64), tl.load(work + 1), tl.load(work + 2)
    part, parts = tl.load(work + 3), tl.load(work + 4)
    pages = table + row * table_stride
    first = 0 if WINDOW is None else tl.maximum(length - WINDOW, 0) // BN
    blocks, divisor = tl.cdiv(length, BN) - first, tl.maximum(parts, 1)
    begin, end = first + blocks * part // divisor, first + blocks * (part + 1) // divisor
    if PDL:  # noqa: SIM102
        if begin < end:
            ahead = _slot(pages, begin * BN + tl.arange(0, 1), kv_head, KV_HEADS, PAGE).to(tl.int64) * D
            prefetch(keys + ahead, BN * D)
            prefetch(values + ahead, BN * D)
    await_inputs(PDL)
    if parts > 0:
        g, d = tl.arange(0, BG), tl.arange(0, BD)[None, :]
        heads, live = kv_head * GROUP + g, (g[:, None] < GROUP) & (d < D)
        queries = tl.load(q + token * q_stride + heads[:, None] * D + d, live, 0)
        total, mass = tl.zeros((BG, BD), tl.float32), tl.zeros((BG,), tl.float32)
        top = tl.full((BG,), NO_SCORE, tl.float32)
        if TMA:  # The copy engine cannot leave out unwritten slots, so it gets only the whole blocks.
            whole = tl.maximum(begin, tl.minimum(end, length // BN))
            total, top, mass = _attend(
                queries, total, top, mass, key_blocks, value_blocks, kv_head, pages, begin, whole,
                None, length - 1, length, scale, WINDOW, KV_HEADS, D, PAGE, BN, False, True, None,
            )  # fmt: skip
            begin = whole
        total, top, mass = _attend(
            queries, total, top, mass, keys, values, kv_head, pages, begin, end,
            None, length - 1, length, scale, WINDOW, KV_HEADS, D, PAGE, BN, True, False, 1 if TMA else None,
        )  # fmt: skip
        mass = tl.maximum(mass, 1e-30)  # a split of a short window may be empty
        total /= mass[:, None]
        if parts == 1:
            tl.store(out + (token * KV_HEADS * GROUP + heads[:, None]) * D + d, total, live)
        else:
            tl.store(partial + (split * KV_HEADS * GROUP + heads[:, None]) * D + d, total, live)
            tl.store(sums + split * KV_HEADS * GROUP + heads, top + tl.log2(mass), g < GROUP)


@triton.jit
def _merge(
    partial: tensor, sums: tensor, merges: tensor, out: tensor,
    HEADS: constexpr, D: constexpr, BP: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BD channels of one head of one token, from its splits, weighted by their log-sum-exps."""
    head, work = tl.program_id(0), merges + tl.program_id(1) * 4
    token, first, parts = tl.load(work).to(tl.int64), tl.load(work + 1), tl.load(work + 2)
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


@triton.jit
def _prefill(
    q: tensor, keys: tensor, values: tensor, key_blocks: tensor, value_blocks: tensor, table: tensor, tiles: tensor,
    out: tensor, q_stride: tensor, table_stride: tensor, scale: tensor, WINDOW: constexpr, KV_HEADS: constexpr,
    GROUP: constexpr, D: constexpr, PAGE: constexpr, BM: constexpr, BD: constexpr, BN: constexpr, TMA: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """One program: up to BM consecutive queries of one request, for one head."""
    head, work = tl.program_id(0), tiles + tl.program_id(1) * 4
    token, row, start, count = tl.load(work).to(tl.int64), tl.load(work + 1), tl.load(work + 2), tl.load(work + 3)
    await_inputs(PDL)
    if count > 0:
        m, d = tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :]
        live, length = (m < count) & (d < D), start + count
        queries = tl.load(q + token * q_stride + head * D + (m * q_stride + d), live, 0)
        pages, kv_head = table + row * table_stride, head // GROUP
        total, mass = tl.zeros((BM, BD), tl.float32), tl.zeros((BM,), tl.float32)
        top = tl.full((BM,), NO_SCORE, tl.float32)
        # Whole blocks run in one pipelined loop. Only the last block may hold slots that were never written.
        begin, whole = 0 if WINDOW is None else tl.maximum(start + 1 - WINDOW, 0) // BN, length // BN
        total, top, mass = _attend(
            queries, total, top, mass, key_blocks, value_blocks, kv_head, pages, begin, whole,
            start // BN if WINDOW is None else None, start + m, length, scale,
            WINDOW, KV_HEADS, D, PAGE, BN, False, TMA, None,
        )  # fmt: skip
        total, top, mass = _attend(
            queries, total, top, mass, keys, values, kv_head, pages, whole, tl.cdiv(length, BN),
            None, start + m, length, scale, WINDOW, KV_HEADS, D, PAGE, BN, True, False, 1,
        )  # fmt: skip
        results = out + (token * KV_HEADS * GROUP + head) * D + (m * KV_HEADS * GROUP * D + d)
        tl.store(results, total * (1 / tl.maximum(mass, 1e-30))[:, None], live)


def _shapes(q: Tensor, cache: Cache, tokens: Tokens, scale: float, window: int | None) -> tuple[object, ...]:
    _, kv_heads, page_size, size = cache.keys.shape
    strides = q.stride(0), tokens.page_table.stride(0)
    return *strides, scale * math.log2(math.e), window, kv_heads, q.shape[1] // kv_heads, size, page_size


def _copy_engine_reads(cache: Cache) -> bool:
    size = cache.keys.shape[3]
    whole = size == max(16, triton.next_power_of_2(size))
    return chip_of(cache.keys.device).capability >= 90 and whole and cache.keys.itemsize == 2


def _blocks(cache: Cache, block: int, tma: bool) -> Sequence[object]:
    size = cache.keys.shape[3]
    return [TensorDescriptor.from_tensor(part.view(-1, size), [block, size]) for part in cache] if tma else cache


def prefill_tile(queries: int, head_size: int, chip: Chip) -> Tile:
    k = max(16, triton.next_power_of_2(head_size))
    if queries == 128:
        return Tile(queries, 128 if chip.roomy else 32, k, 8, 3)
    return Tile(queries, 64, k, 4, 3 if chip.roomy else 2) if queries == 64 else Tile(queries, 16, k, 4, 2)


def prefill_attention(
    q: Tensor, cache: Cache, tokens: Tokens, work: AttentionWork, scale: float, window: int | None, out: Tensor
) -> None:
    """Writes `out` for the tokens of `work.tiles`. `q` and `out` are [tokens, heads, size]; the keys are cached."""
    if not len(work.tiles):
        return
    (_, heads, size), chip = q.shape, chip_of(q.device)
    tile = prefill_tile(work.tile_tokens, size, chip)
    block, tma = min(tile.n, cache.keys.shape[2]), _copy_engine_reads(cache)
    _prefill[heads, len(work.tiles)](
        q, *cache, *_blocks(cache, block, tma), tokens.page_table, work.tiles, out,
        *_shapes(q, cache, tokens, scale, window), tile.m, tile.k, block, tma,
        num_warps=tile.warps, num_stages=tile.stages, **dependent_launch(q.device),
    )  # fmt: skip


def decode_tile(group: int, head_size: int, itemsize: int, tma: bool) -> Tile:
    m, k = max(16, triton.next_power_of_2(group)), max(16, triton.next_power_of_2(head_size))
    return Tile(m, 128, k, 4, 2) if tma else Tile(m, 64 if k * itemsize <= 256 else 16, k, 4, 3)


def decode_attention(
    q: Tensor, cache: Cache, tokens: Tokens, work: AttentionWork, scale: float, window: int | None, out: Tensor
) -> None:
    """The same, for the tokens of `work.splits`."""
    if not len(work.splits):
        return
    (_, heads, size), (_, kv_heads, page_size, _), chip = q.shape, cache.keys.shape, chip_of(q.device)
    # A lone request has few programs, which gain from large blocks. With more, each one's last block would cost more.
    tma = len(q) == 1 and size <= 128 and chip.roomy and _copy_engine_reads(cache)
    tile = decode_tile(heads // kv_heads, size, q.itemsize, tma)
    block = min(tile.n, page_size)
    sums = q.new_empty(len(work.splits), heads, dtype=torch.float32)
    partial = sums.new_empty(len(work.splits), heads, size)
    _decode[kv_heads, len(work.splits)](
        q, *cache, *_blocks(cache, block, tma), tokens.page_table, work.splits, out, partial, sums,
        *_shapes(q, cache, tokens, scale, window), tile.m, tile.k, block, tma,
        num_warps=tile.warps, num_stages=tile.stages, **dependent_launch(q.device),
    )  # fmt: skip
    if len(work.merges):
        # A few contexts have many splits each, which are read at once. With many, starting programs is what costs.
        at_once = triton.next_power_of_2(split_target(kv_heads, chip)) if len(work.merges) <= 16 else 8
        block = min(tile.k, max(16, 4096 // at_once))
        _merge[heads, len(work.merges), triton.cdiv(size, block)](
            partial, sums, work.merges, out, heads, size, at_once, block, **dependent_launch(q.device)
        )


def prefill_attention_twin(
    q: Tensor, cache: Cache, tokens: Tokens, work: AttentionWork, scale: float, window: int | None, out: Tensor
) -> None:
    _twin(q, cache, tokens, work.tiles[work.tiles[:, 3] > 0, 1], scale, window, out)


def decode_attention_twin(
    q: Tensor, cache: Cache, tokens: Tokens, work: AttentionWork, scale: float, window: int | None, out: Tensor
) -> None:
    _twin(q, cache, tokens, work.splits[work.splits[:, 4] > 0, 1], scale, window, out)


def _twin(q: Tensor, cache: Cache, tokens: Tokens, rows: Tensor, scale: float, window: int | None, out: Tensor) -> None:
    """Takes only the rows from the work lists, so comparing it with the kernels checks the rest of those too."""
    page_size = cache.keys.shape[2]
    for row in rows.unique().tolist():
        for mine in (tokens.rows == row).nonzero()[:, 0].split(1024):
            positions = tokens.positions[mine, None]
            seen = torch.arange(int(positions[-1]) + 1, device=q.device)
            pages = tokens.page_table[row, seen // page_size]
            k, v = (part[pages, :, seen % page_size].transpose(0, 1)[None] for part in cache)
            visible = (seen <= positions) & (seen > positions - (window or len(seen)))
            queries = q[mine].transpose(0, 1)[None]
            result = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale, enable_gqa=True)
            out[mine] = result[0].transpose(0, 1)
