"""Paged attention for requests with one new token, or a few that verify drafts. It is bound by reading the cache.

Up to three kernels run. `_decode_prefixes` reads each common prefix once for all its requests (cascade attention),
`_decode` reads the rest of each context in splits, and `merge.py` joins the partial results. `work.py` describes the
tables that direct them. A partial result is a normalized output and its log-sum-exp (lse).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import (
    NO_SCORE,
    add_sink,
    attend_blocks,
    attend_quantized,
    cache_slot_of,
    empty_state,
    log_sum_exp,
    query_and_head,
)
from hocket.kernels.attention.merge import merge_splits
from hocket.kernels.attention.prefill import attend_slots_torch, block_readers, prefill_tile, shape_arguments, tma_reads
from hocket.kernels.attention.work import (
    MEMBER_COLUMNS,
    MEMBER_FIRST_RESULT,
    MEMBER_TOKEN,
    PREFIX_COLUMNS,
    PREFIX_END_PAGE,
    PREFIX_FIRST_PAGE,
    PREFIX_FIRST_QUERY,
    PREFIX_INDEX,
    PREFIX_NUM_QUERIES,
    PREFIX_SLOT,
    SPLIT_COLUMNS,
    SPLIT_CONTEXT_LEN,
    SPLIT_COUNT,
    SPLIT_INDEX,
    SPLIT_KV_START,
    SPLIT_RESULT,
    SPLIT_SLOT,
    SPLIT_TOKEN,
    AttentionWork,
    prefix_tile_target,
    split_target,
    tile_sizes,
)
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, prefetch
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.dequantize import num_planes
from hocket.kernels.kv_cache.layout import Cache, Tokens


@triton.jit
def _decode(
    q: tensor,
    # The cache, from `Cache.kernel_arguments` and `block_readers`.
    keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr, key_blocks: tensor, value_blocks: tensor,
    # The work.
    page_table: tensor, splits: tensor, QUERIES: constexpr, CAUSAL: constexpr,
    # The results.
    out: tensor, partial_out: tensor, partial_lse: tensor,
    sinks: tensor,
    # From `shape_arguments`.
    q_stride: tensor, table_stride: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE_SIZE: constexpr, SM: constexpr,
    # A block has BG rows, BD channels and BN keys. `attend_quantized` runs if WARPS > 1, on so many blocks at once.
    BG: constexpr, BD: constexpr, BN: constexpr, WARPS: constexpr, TMA: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one split of one context, for BG rows of one KV head. A row is one query head of one token.

    If the rows take several programs, those are neighbors in the grid, so all but one find the cache in L2.
    """
    ROWS: constexpr = QUERIES * GROUP
    ROW_BLOCKS: constexpr = (ROWS + BG - 1) // BG
    HEADS: constexpr = KV_HEADS * GROUP
    kv_head = tl.program_id(0) // ROW_BLOCKS
    first_row = tl.program_id(0) % ROW_BLOCKS * BG
    work = splits + tl.program_id(1) * SPLIT_COLUMNS
    token = tl.load(work + SPLIT_TOKEN).to(tl.int64)
    slot = tl.load(work + SPLIT_SLOT)
    context_len = tl.load(work + SPLIT_CONTEXT_LEN)
    split = tl.load(work + SPLIT_INDEX)
    num_splits = tl.load(work + SPLIT_COUNT)
    result = tl.load(work + SPLIT_RESULT).to(tl.int64)
    pages = page_table + slot * table_stride

    # The splits of a context divide its visible blocks evenly.
    if WINDOW is None:
        kv_start = tl.load(work + SPLIT_KV_START)
    else:
        kv_start = tl.maximum(context_len - (QUERIES - 1 + WINDOW), 0)
    skipped_blocks = kv_start // BN
    num_blocks = tl.cdiv(context_len, BN) - skipped_blocks
    divisor = tl.maximum(num_splits, 1)
    first_block = skipped_blocks + num_blocks * split // divisor
    end_block = skipped_blocks + num_blocks * (split + 1) // divisor

    if PDL:  # noqa: SIM102
        if first_block < end_block:  # Start moving the first blocks into L2 while the previous kernel still runs.
            early_blocks = tl.minimum(first_block + tl.arange(0, WARPS), end_block - 1)
            early_slots = cache_slot_of(pages, early_blocks * BN, kv_head, KV_HEADS, PAGE_SIZE)
            KEY_WORDS: constexpr = D // num_planes(KEYS)
            VALUE_WORDS: constexpr = D // num_planes(VALUES)
            prefetch(keys + early_slots.to(tl.int64) * KEY_WORDS, BN * KEY_WORDS)
            prefetch(values + early_slots.to(tl.int64) * VALUE_WORDS, BN * VALUE_WORDS)
    await_inputs(PDL)

    if num_splits > 0:
        rows = first_row + tl.arange(0, BG)
        query, in_group = query_and_head(rows, QUERIES, GROUP)
        dims = tl.arange(0, BD)[None, :]
        heads = kv_head * GROUP + in_group
        mask = (rows[:, None] < ROWS) & (dims < D)
        if WARPS == 1:
            queries = tl.load(q + token * q_stride + query[:, None] * q_stride + heads[:, None] * D + dims, mask, 0)
            positions = context_len - QUERIES
            if QUERIES > 1:
                positions += query[:, None]
            state = empty_state(BG, BD)
            if TMA:  # TMA cannot leave out unwritten cache slots, so it gets only the full blocks.
                full_end = tl.maximum(first_block, tl.minimum(end_block, context_len // BN))
                state = attend_blocks(
                    queries, state,
                    keys=key_blocks, values=value_blocks, key_scales=None, value_scales=None,
                    KEYS=None, VALUES=None, SPAN=SPAN,
                    kv_head=kv_head, pages=pages, first_block=first_block, end_block=full_end,
                    first_masked_block=None, query_positions=positions, context_len=context_len, scale=scale,
                    WINDOW=WINDOW, KV_HEADS=KV_HEADS, D=D, PAGE_SIZE=PAGE_SIZE, BN=BN,
                    RAGGED=False, TMA=True, STAGES=None, SM=SM, CAUSAL=CAUSAL,
                )  # fmt: skip
                first_block = full_end
            acc, row_max, row_sum = attend_blocks(
                queries, state,
                keys=keys, values=values, key_scales=key_scales, value_scales=value_scales,
                KEYS=KEYS, VALUES=VALUES, SPAN=SPAN,
                kv_head=kv_head, pages=pages, first_block=first_block, end_block=end_block,
                first_masked_block=None, query_positions=positions, context_len=context_len, scale=scale,
                WINDOW=WINDOW, KV_HEADS=KV_HEADS, D=D, PAGE_SIZE=PAGE_SIZE, BN=BN,
                RAGGED=True, TMA=False, STAGES=1 if TMA else None, SM=SM, CAUSAL=CAUSAL,
            )  # fmt: skip
        else:
            acc, row_max, row_sum = attend_quantized(
                q + token * q_stride + kv_head * GROUP * D,
                q_stride=q_stride, first_row=first_row, QUERIES=QUERIES, CAUSAL=CAUSAL,
                keys=keys, values=values, key_scales=key_scales, value_scales=value_scales,
                KEYS=KEYS, VALUES=VALUES, SPAN=SPAN,
                kv_head=kv_head, pages=pages, first_block=first_block, end_block=end_block,
                context_len=context_len, scale=scale,
                WINDOW=WINDOW, KV_HEADS=KV_HEADS, GROUP=GROUP, D=D, PAGE_SIZE=PAGE_SIZE,
                BG=BG, BN=BN, WARPS=WARPS, SM=SM,
            )  # fmt: skip
        if sinks is not None:  # Only the first split counts the sink.
            sink = tl.load(sinks + heads, (rows < ROWS) & (split == 0), NO_SCORE)
            acc, row_max, row_sum = add_sink(acc, row_max, row_sum, sink)

        acc /= tl.maximum(row_sum, 1e-30)[:, None]  # A query may see no key of a split.
        out_rows = query * HEADS + heads
        if result < 0:
            tl.store(out + (token * HEADS + out_rows[:, None]) * D + dims, acc, mask)
        else:
            first_result_row = result * (QUERIES * HEADS)
            tl.store(partial_out + (first_result_row + out_rows[:, None]) * D + dims, acc, mask)
            tl.store(partial_lse + first_result_row + out_rows, log_sum_exp(row_max, row_sum), rows < ROWS)


@triton.jit(do_not_specialize=["num_prefix_tiles"])
def _decode_prefixes(
    q: tensor,
    # The cache, from `Cache.kernel_arguments` and `block_readers`.
    keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr, key_blocks: tensor, value_blocks: tensor,
    # The work.
    page_table: tensor, prefix_tiles: tensor, num_prefix_tiles: tensor, members: tensor,
    # The results.
    partial_out: tensor, partial_lse: tensor,
    # From `shape_arguments`.
    q_stride: tensor, table_stride: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE_SIZE: constexpr, SM: constexpr,
    # A block has BM queries, BD channels and BN keys.
    BM: constexpr, BD: constexpr, BN: constexpr, TMA: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: cascade attention for one KV head, one prefix tile after another."""
    BLOCKS_PER_PAGE: constexpr = PAGE_SIZE // BN
    kv_head = tl.program_id(0)
    tile = tl.program_id(1)
    rows = tl.arange(0, BM)
    dims = tl.arange(0, BD)[None, :]
    num_queries = tl.load(prefix_tiles + tile * PREFIX_COLUMNS + PREFIX_NUM_QUERIES)
    await_inputs(PDL)

    while num_queries > 0:
        work = prefix_tiles + tile * PREFIX_COLUMNS
        query_index = tl.load(work + PREFIX_FIRST_QUERY) + rows
        is_query = rows < num_queries
        slot = tl.load(work + PREFIX_SLOT)
        first_page = tl.load(work + PREFIX_FIRST_PAGE)
        end_page = tl.load(work + PREFIX_END_PAGE)
        tile_index = tl.load(work + PREFIX_INDEX)

        # Each member has GROUP consecutive queries, one for each of its heads.
        heads = kv_head * GROUP + query_index % GROUP
        member = members + query_index // GROUP * MEMBER_COLUMNS
        tokens = tl.load(member + MEMBER_TOKEN, is_query, 0).to(tl.int64)
        results = tl.load(member + MEMBER_FIRST_RESULT, is_query, 0).to(tl.int64) + tile_index
        mask = is_query[:, None] & (dims < D)
        queries = tl.load(q + (tokens * q_stride + heads * D)[:, None] + dims, mask, 0)

        state = empty_state(BM, BD)
        acc, row_max, row_sum = attend_blocks(
            queries, state,
            keys=key_blocks, values=value_blocks, key_scales=key_scales, value_scales=value_scales,
            KEYS=KEYS, VALUES=VALUES, SPAN=SPAN,
            kv_head=kv_head, pages=page_table + slot * table_stride,
            first_block=first_page * BLOCKS_PER_PAGE, end_block=end_page * BLOCKS_PER_PAGE,
            first_masked_block=None, query_positions=None, context_len=end_page * PAGE_SIZE, scale=scale,
            WINDOW=None, KV_HEADS=KV_HEADS, D=D, PAGE_SIZE=PAGE_SIZE, BN=BN,
            RAGGED=False, TMA=TMA, STAGES=None, SM=SM,
        )  # fmt: skip
        result_rows = results * (KV_HEADS * GROUP) + heads
        tl.store(partial_out + result_rows[:, None] * D + dims, acc * (1 / row_sum)[:, None], mask)
        tl.store(partial_lse + result_rows, log_sum_exp(row_max, row_sum), is_query)

        tile += tl.num_programs(1)
        in_table = tile < num_prefix_tiles
        num_queries = tl.load(prefix_tiles + tile * PREFIX_COLUMNS + PREFIX_NUM_QUERIES, in_table, 0)


def decode_tile(group: int, queries: int, cache: Cache, itemsize: int, tma: bool, gpu_info: DeviceInfo) -> Tile:
    """Chooses `m` rows by `n` keys by `k` channels for `attend_blocks`."""
    head_dim = cache.shape[3]
    channels = block_of(head_dim)
    rows = block_of(group * queries)
    short_tile_rows, _ = tile_sizes(head_dim, itemsize)
    if queries > 1 and rows >= short_tile_rows:  # So many rows are the same work as a tile of prefill.
        return prefill_tile(short_tile_rows, cache, gpu_info)
    if channels == 256 and itemsize == 2:
        return Tile(m=rows, n=32, k=channels, warps=4, stages=2)
    if tma:
        return Tile(m=rows, n=128, k=channels, warps=4, stages=2)
    num_keys = 64 if channels * itemsize <= 256 else 16
    return Tile(m=rows, n=num_keys, k=channels, warps=4, stages=3)


def quantized_decode_tile(
    group: int, queries: int, cache: Cache, itemsize: int, single_request: bool, gpu_info: DeviceInfo
) -> Tile | None:
    """Chooses `m` rows by `n` keys for each warp of `attend_quantized`. Returns None if the rows are too many for it.

    More warps take longer to sum their results, which only a single request repays.
    """
    head_dim = cache.shape[3]
    slot_bytes = sum(data.shape[3] * data.itemsize for data, _ in cache.sides)
    rows = max(8, triton.next_power_of_2(group * queries))
    if queries > 1:
        most_rows = 16 if head_dim <= 128 else 8  # Each warp keeps the sums of all rows in its own registers.
        if rows > 2 * most_rows:  # Each block of rows would dequantize the cache again.
            return None
        rows = min(rows, most_rows)
    if head_dim * itemsize > 256 or slot_bytes > 256 or not gpu_info.roomy:
        stages = 3 if slot_bytes <= 512 else 2
        return Tile(m=rows, n=16, k=head_dim, warps=2, stages=stages)
    warps = 4 if single_request else 2
    stages = 3 if slot_bytes <= 128 else 4
    return Tile(m=rows, n=32, k=head_dim, warps=warps, stages=stages)


def _merge_tile(num_merges: int, queries: int, channels: int, most_splits: int) -> Tile:
    """Chooses `m` heads by `n` results by `k` channels.

    A few contexts have many splits each, which are read at once. With many, starting programs is what costs.
    """
    if queries > 1 and num_merges > 2:
        return Tile(m=4, n=8, k=min(channels, 128), warps=4)
    results = triton.next_power_of_2(most_splits) if num_merges <= 16 else 8
    return Tile(m=1, n=results, k=min(channels, max(16, 4096 // results)), warps=4)


def decode_attention(
    q: Tensor,
    cache: Cache,
    tokens: Tokens,
    work: AttentionWork,
    scale: float,
    window: int | None,
    out: Tensor,
    sinks: Tensor | None = None,
) -> None:
    """Writes `out` for the tokens of `work.splits`, whose own keys and values are already cached.

    `q` and `out` are [tokens, heads, head_dim].
    """
    if not len(work.splits):
        return
    num_tokens, num_heads, head_dim = q.shape
    _, kv_heads, page_size, _ = cache.shape
    gpu_info = device_info(q.device)
    partial_lse = q.new_empty(work.results, work.queries, num_heads, dtype=torch.float32)
    partial_out = partial_lse.new_empty(*partial_lse.shape, head_dim)
    shapes = shape_arguments(q, cache, tokens, scale, window)
    launch = dependent_launch(q.device)

    cascade = len(work.prefix_tiles) > 0 and window is None
    if cascade:
        _, long_tile_tokens = tile_sizes(head_dim, q.itemsize)
        tile = prefill_tile(long_tile_tokens, cache, gpu_info)
        tma = tma_reads(cache)
        num_programs = min(len(work.prefix_tiles), prefix_tile_target(kv_heads, gpu_info))
        _decode_prefixes[kv_heads, num_programs](
            q=q, **cache.kernel_arguments(), **block_readers(cache, tile.n, tma),
            page_table=tokens.page_table, members=work.members,
            prefix_tiles=work.prefix_tiles, num_prefix_tiles=len(work.prefix_tiles),
            partial_out=partial_out, partial_lse=partial_lse,
            **shapes,
            BM=tile.m, BD=tile.k, BN=tile.n, TMA=tma,
            num_warps=tile.warps, num_stages=tile.stages, **launch,
        )  # fmt: skip

    # A single request has few programs, which gain from TMA's large blocks. With more programs, each one's ragged
    # last block would cost more than that saves.
    single_request = num_tokens == work.queries
    tma = single_request and head_dim <= 128 and gpu_info.roomy and tma_reads(cache)
    group = num_heads // kv_heads
    warp_tile = None
    if cache.quantized:
        warp_tile = quantized_decode_tile(group, work.queries, cache, q.itemsize, single_request, gpu_info)
    tile = warp_tile or decode_tile(group, work.queries, cache, q.itemsize, tma, gpu_info)
    blocks_at_once = warp_tile.warps if warp_tile else 1
    block_keys = min(tile.n, page_size)
    row_blocks = triton.cdiv(group * work.queries, tile.m)
    _decode[kv_heads * row_blocks, len(work.splits)](
        q=q, **cache.kernel_arguments(), **block_readers(cache, block_keys, tma),
        page_table=tokens.page_table, splits=work.splits, QUERIES=work.queries, CAUSAL=work.causal,
        out=out, partial_out=partial_out, partial_lse=partial_lse, sinks=sinks,
        **shapes,
        BG=tile.m, BD=tile.k, BN=block_keys, WARPS=blocks_at_once, TMA=tma,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers, **launch,
    )  # fmt: skip

    if len(work.merges):
        merge_tile = _merge_tile(len(work.merges), work.queries, tile.k, split_target(kv_heads, gpu_info))
        merge_splits((partial_out, partial_lse), work.merges, out, merge_tile, len(work.merges), cascade=cascade)


def decode_attention_torch(
    q: Tensor,
    cache: Cache,
    tokens: Tokens,
    work: AttentionWork,
    scale: float,
    window: int | None,
    out: Tensor,
    sinks: Tensor | None = None,
) -> None:
    used = work.splits[:, SPLIT_COUNT.value] > 0
    slots = work.splits[used, SPLIT_SLOT.value]
    attend_slots_torch(q, cache, tokens, slots, scale, window, out, sinks, work.causal)
