"""Flash attention over keys and values of any strides: in a batch, packed end to end (varlen), or in pages.

Encoders and `hocket.ops` use it. Queries are [batch, tokens, heads, head_dim]. Keys and values are
[batch or pages, tokens, kv heads, head_dim], or laid out in runs as `kv_cache/layout.py` says. Packed sequences are a
batch of one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E, NO_SCORE, add_sink, empty_state, fold_block, log_sum_exp
from hocket.kernels.attention.merge import Result, empty_result, merge_results, plan_splits
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.layout import channel_offsets, channel_run


class Sequences(NamedTuple):
    """Where the queries and keys of each sequence lie. By default, a sequence is one entry of the batch."""

    cu_seqlens_q: Tensor | None = None  # [sequences + 1]: cumulative lengths
    cu_seqlens_k: Tensor | None = None
    page_table: Tensor | None = None  # [slots, most pages]
    slots: Tensor | None = None  # [sequences]: the sequence's row of the page table, or -1 for no keys
    kv_starts: Tensor | None = None  # [sequences]: the first cached position that it sees
    context_lens: Tensor | None = None  # [sequences]: how many tokens it has cached


class Scoring(NamedTuple):
    """How scores are scaled, biased and masked.

    A sequence's last query has the position of its last key. With `top_left`, its first has that of its first key.
    """

    scale: float
    window_left: int | None = None  # how many keys before its own position a query sees
    window_right: int | None = None  # how many keys after it, which is 0 for causal attention
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # [heads]
    sinks: Tensor | None = None  # [heads]
    relative_bias: Tensor | None = None  # [heads, 2 * max_distance + 1], by key position less query position
    bias: Tensor | None = (
        None  # [sequences, heads, queries, keys]. It is added or, if it is bool, says what is visible.
    )
    top_left: bool = False


@triton.jit
def _find_sequence(
    cu_seqlens: tensor, num_sequences: tensor, tile: tensor, group: tensor, BM: constexpr
) -> tuple[tensor, tensor]:
    """Returns the packed sequence that a tile belongs to, by binary search, and the tile's index within it.

    Each sequence has one tile to spare, so its first tile follows from its first token alone.
    """
    low = num_sequences * 0
    high = num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(cu_seqlens + middle) * group // BM + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    first_tile = tl.load(cu_seqlens + low).to(tl.int32) * group // BM + low
    return low, tile - first_tile


@triton.jit
def _sequence_range(cu_seqlens: tensor, sequence: tensor, num_tokens: tensor) -> tuple[tensor, tensor]:
    """Returns a packed sequence's first token and its length, clamped to the tokens that exist."""
    start = tl.maximum(tl.load(cu_seqlens + sequence).to(tl.int32), 0)
    end = tl.minimum(tl.load(cu_seqlens + sequence + 1).to(tl.int32), num_tokens)
    return start, end - start


@triton.jit
def _load_kv(
    base: tensor, offsets: tensor, token_stride: tensor, valid_page: tensor, wanted: tensor,
    D: constexpr, PAGE_SIZE: constexpr, RUN: constexpr,
) -> tensor:  # fmt: skip
    """Loads a block of keys or values, with zeros for tokens that are not `wanted`. A valid page may be read whole."""
    dims = tl.arange(0, block_of(D))[None, :]
    rows = base + offsets.to(tl.int64) * (token_stride if RUN is None else RUN)
    pointers = rows + channel_offsets(dims, PAGE_SIZE, RUN)
    if RUN == 1:  # Tokens lie side by side, and a mask that told them apart would have them loaded one by one.
        block = tl.where(wanted, tl.load(pointers, valid_page & (dims < D), 0), 0)
    else:
        block = tl.load(pointers, wanted & (dims < D), 0)
    return block


@triton.jit(
    do_not_specialize=[
        *(f"{x}_{axis}_stride" for x in ("q", "k", "v", "out") for axis in ("batch", "token", "head")),
        *Sequences._fields,
        *("window_left", "window_right", "max_distance", "bias_queries", "table_rows", "table_stride", "num_pages"),
        *("num_sequences", "num_tiles", "max_queries", "max_keys", "split_stride", "kv_heads"),
    ]
)
def _flash(
    q: tensor, k: tensor, v: tensor, out: tensor, lse: tensor,
    # The strides of q, k and v count UNITs, which tells the compiler their alignment. Those of the results count heads.
    q_batch_stride: tensor, q_token_stride: tensor, q_head_stride: tensor,
    k_batch_stride: tensor, k_token_stride: tensor, k_head_stride: tensor,
    v_batch_stride: tensor, v_token_stride: tensor, v_head_stride: tensor,
    out_batch_stride: tensor, out_token_stride: tensor, out_head_stride: tensor, split_stride: tensor,
    # The fields of `Sequences`, and the page table's sizes.
    cu_seqlens_q: tensor, cu_seqlens_k: tensor, page_table: tensor, slots: tensor,
    kv_starts: tensor, context_lens: tensor, table_rows: tensor, table_stride: tensor, num_pages: tensor,
    # From `_scoring_arguments`.
    scale: tensor, window_left: tensor, window_right: tensor, softcap: tensor, alibi_slopes: tensor, sinks: tensor,
    relative_bias: tensor, max_distance: tensor, TOP_LEFT: constexpr, SCALE_FIRST: constexpr,
    bias: tensor, bias_queries: tensor, bias_keys: tensor,
    bias_batch_stride: tensor, bias_head_stride: tensor, bias_query_stride: tensor, bias_key_stride: tensor,
    # The sizes. DV is the values' head_dim.
    num_sequences: tensor, num_tiles: tensor, max_queries: tensor, max_keys: tensor, kv_heads: tensor, group: tensor,
    D: constexpr, DV: constexpr, PAGE_SIZE: constexpr, K_RUN: constexpr, V_RUN: constexpr, UNIT: constexpr,
    # A block has BM queries and BN keys.
    BM: constexpr, BN: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM queries of one sequence and KV head, with a token's heads adjacent, over one split of keys."""
    tile = num_tiles - 1 - tl.program_id(0) % num_tiles  # Late tiles see the most keys, so they start first.
    kv_head = (tl.program_id(0) // num_tiles % kv_heads).to(tl.int64)
    batch = (tl.program_id(0) // num_tiles // kv_heads).to(tl.int64)

    # Find the sequence's queries and keys.
    sequence = batch
    first_token = 0
    query_len = max_queries
    kv_len = max_keys
    if cu_seqlens_q is not None:
        sequence, tile = _find_sequence(cu_seqlens_q, num_sequences, tile, group, BM)
        first_token, query_len = _sequence_range(cu_seqlens_q, sequence, max_queries)
    k += kv_head * k_head_stride * UNIT
    v += kv_head * v_head_stride * UNIT
    if page_table is not None:
        slot = sequence if slots is None else tl.load(slots + sequence)
        page_table += slot.to(tl.int64) * table_stride
    elif cu_seqlens_k is not None:
        first_key, kv_len = _sequence_range(cu_seqlens_k, sequence, max_keys)
        k += first_key.to(tl.int64) * k_token_stride * UNIT
        v += first_key.to(tl.int64) * v_token_stride * UNIT
    else:
        k += batch * k_batch_stride * UNIT
        v += batch * v_batch_stride * UNIT
    await_inputs(PDL)

    if tile >= 0 and tile * BM < query_len * group:
        rows = tile * BM + tl.arange(0, BM)
        query_index = rows // group  # in its sequence
        heads = kv_head * group + rows % group
        is_query = query_index < query_len
        tokens = (first_token + query_index).to(tl.int64)
        q_offsets = (batch * q_batch_stride + tokens * q_token_stride + heads * q_head_stride) * UNIT
        queries = load_rows(q + q_offsets[:, None], is_query[:, None], D)
        if page_table is not None:
            kv_len = tl.load(context_lens + sequence, (slot >= 0) & (slot < table_rows), 0).to(tl.int32)
            kv_len = tl.minimum(kv_len, max_keys)

        # Some query sees each key from `kv_start` to `kv_end`. All see those from `unmasked_start` to `unmasked_end`.
        shift = 0 if TOP_LEFT else kv_len - query_len
        query_positions = shift + query_index[:, None]
        first_position = shift + tile * BM // group
        last_position = shift + tl.minimum((tile * BM + BM - 1) // group, query_len - 1)
        kv_start = kv_len * 0 if kv_starts is None else tl.maximum(tl.load(kv_starts + sequence), 0)
        kv_end = kv_len
        unmasked_start = kv_start
        unmasked_end = kv_len
        if window_left is not None:
            kv_start = tl.maximum(kv_start, first_position - window_left)
            unmasked_start = tl.maximum(unmasked_start, last_position - window_left)
        if window_right is not None:
            kv_end = tl.minimum(kv_end, last_position + window_right + 1)
            unmasked_end = tl.minimum(unmasked_end, first_position + window_right + 1)
        split = tl.program_id(1)
        num_splits = tl.num_programs(1)
        num_blocks = tl.maximum(tl.cdiv(kv_end, BN) - kv_start // BN, 0)

        if alibi_slopes is not None:
            slope = tl.load(alibi_slopes + heads)[:, None].to(tl.float32) * LOG2_E
        if bias is not None:
            head_offsets = sequence.to(tl.int64) * bias_batch_stride + heads * bias_head_stride
            bias_rows = bias + (head_offsets + query_index.to(tl.int64) * bias_query_stride)
        state = empty_state(BM, block_of(DV))
        first_block = kv_start // BN + num_blocks * split // num_splits
        end_block = kv_start // BN + num_blocks * (split + 1) // num_splits
        for block in range(first_block, end_block):
            key_rows = block * BN + tl.arange(0, BN)[:, None]
            key_positions = block * BN + tl.arange(0, BN)[None, :]
            wanted = (key_rows >= kv_start) & (key_rows < kv_end)
            if page_table is None:
                keys = _load_kv(k, key_rows, k_token_stride * UNIT, None, wanted, D, None, None)
                values = _load_kv(v, key_rows, v_token_stride * UNIT, None, wanted, DV, None, None)
            else:
                page_index = key_rows // PAGE_SIZE
                page = tl.load(page_table + page_index, page_index * PAGE_SIZE < kv_end, 0).to(tl.int64)
                valid_page = (page >= 0) & (page < num_pages)
                offsets = key_rows % PAGE_SIZE
                wanted &= valid_page
                k_pages = k + page * k_batch_stride * UNIT
                keys = _load_kv(k_pages, offsets, k_token_stride * UNIT, valid_page, wanted, D, PAGE_SIZE, K_RUN)
                v_pages = v + page * v_batch_stride * UNIT
                values = _load_kv(v_pages, offsets, v_token_stride * UNIT, valid_page, wanted, DV, PAGE_SIZE, V_RUN)

            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if SCALE_FIRST:
                scores *= scale * LOG2_E
            if softcap is not None:  # softcap * tanh(scores / softcap), in base 2
                scores = (softcap * LOG2_E) * (1 - 2 / (1 + tl.exp2(tl.minimum(scores * (2 / softcap), 64))))
            if alibi_slopes is not None:
                scores -= slope * tl.abs(key_positions - query_positions)
            if relative_bias is not None:
                distance = tl.minimum(tl.maximum(key_positions - query_positions, -max_distance), max_distance)
                centres = heads * (2 * max_distance + 1) + max_distance
                scores += tl.load(relative_bias + centres[:, None] + distance) * LOG2_E
            if bias is not None:
                in_bias = (query_index < bias_queries)[:, None] & (key_positions < bias_keys)
                added = tl.load(bias_rows[:, None] + key_positions.to(tl.int64) * bias_key_stride, in_bias, 0)
                if added.dtype.is_floating():  # A finite bias, however low, must stay above NO_SCORE.
                    added = added.to(tl.float32)
                    scores += tl.where(added == float("-inf"), added, tl.maximum(added, NO_SCORE / 2)) * LOG2_E
                else:
                    scores = tl.where(added != 0, scores, float("-inf"))
            if block * BN < unmasked_start or block * BN + BN > unmasked_end:
                visible = (key_positions >= kv_start) & (key_positions < kv_end)
                if window_left is not None:
                    visible = visible & (key_positions >= query_positions - window_left)
                if window_right is not None:
                    visible = visible & (key_positions <= query_positions + window_right)
                scores = tl.where(visible, scores, float("-inf"))
            state = fold_block(state, scores, values, 1.0 if SCALE_FIRST else scale * LOG2_E)

        acc, row_max, row_sum = state
        if sinks is not None:  # Only the first split counts the sink.
            sink = tl.load(sinks + heads, split == 0, float("-inf"))
            acc, row_max, row_sum = add_sink(acc, row_max, row_sum, sink.to(tl.float32))
        first_row = split.to(tl.int64) * split_stride + batch * out_batch_stride
        out_rows = first_row + tokens * out_token_stride + heads * out_head_stride
        dims = tl.arange(0, block_of(DV))[None, :]
        out_pointers = out + out_rows[:, None] * DV + dims
        inv_sum = 1 / tl.maximum(row_sum, 1e-30)
        tl.store(out_pointers, acc * inv_sum[:, None], is_query[:, None] & (dims < DV))
        tl.store(lse + out_rows, log_sum_exp(row_max, row_sum), is_query)


def flash_tile(num_queries: int, head_dim: int, itemsize: int, unbiased: bool, gpu_info: DeviceInfo) -> Tile:
    """Chooses `m` queries by `n` keys, where a sequence has `num_queries` for each KV head.

    Scores are `unbiased` if nothing is loaded for each of them.
    """
    row_bytes = block_of(head_dim) * itemsize
    if row_bytes > 512:
        return Tile(m=16, n=16, k=0, warps=4, stages=2)
    if num_queries <= 16 and row_bytes == 512:
        return Tile(m=16, n=32, k=0, warps=4, stages=2)
    if num_queries <= 16:
        return Tile(m=16, n=64, k=0, warps=4, stages=3)
    if itemsize == 4:
        return Tile(m=32, n=32 if row_bytes <= 256 else 16, k=0, warps=4, stages=2)
    if row_bytes == 512:
        return Tile(m=64, n=32, k=0, warps=4, stages=2)
    if num_queries >= 1024 and unbiased and gpu_info.roomy:
        return Tile(m=128, n=64, k=0, warps=8, stages=3)
    third_stage_fits = unbiased and (gpu_info.roomy or row_bytes <= 128)
    return Tile(m=64, n=64, k=0, warps=4, stages=3 if third_stage_fits else 2)


def _input_strides(q: Tensor, k: Tensor, v: Tensor) -> dict[str, int]:
    """Returns the strides by their names in the kernel. Those that it does not need are zero, and so are aligned."""
    strides = {}
    for name, x in ("q", q), ("k", k), ("v", v):
        for axis, axis_name in enumerate(("batch", "token", "head")):
            unused = x.shape[axis] == 1 or (axis_name == "token" and channel_run(x))
            strides[f"{name}_{axis_name}_stride"] = 0 if unused else x.stride(axis)
    return strides


def _scoring_arguments(scoring: Scoring) -> dict[str, Any]:
    bias = scoring.bias
    relative_bias = scoring.relative_bias
    bias_shape = (0, 0, 0, 0) if bias is None else bias.shape
    bias_strides = (0, 0, 0, 0) if bias is None else bias.stride()
    # The softmax applies the scale for free, but only a positive one, and only if nothing else changes the scores.
    adds_bias = relative_bias is not None or (bias is not None and bias.dtype != torch.bool)
    changes_scores = adds_bias or scoring.softcap is not None or scoring.alibi_slopes is not None
    return dict(
        scale=scoring.scale, window_left=scoring.window_left, window_right=scoring.window_right,
        softcap=scoring.softcap, alibi_slopes=scoring.alibi_slopes, sinks=scoring.sinks,
        relative_bias=relative_bias, max_distance=0 if relative_bias is None else relative_bias.shape[1] // 2,
        bias=bias, bias_queries=bias_shape[2], bias_keys=bias_shape[3],
        bias_batch_stride=bias_strides[0], bias_head_stride=bias_strides[1],
        bias_query_stride=bias_strides[2], bias_key_stride=bias_strides[3],
        TOP_LEFT=scoring.top_left, SCALE_FIRST=scoring.scale <= 0 or changes_scores,
    )  # fmt: skip


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    scoring: Scoring,
    out: Result,
    typical_query_len: int | None = None,
) -> None:
    """Writes `out`, which may have its tokens and heads swapped in memory. A query that sees no key gets zeros.

    Given `typical_query_len`, the number of tokens never decides which kernels run, so nothing compiles while serving.
    """
    output, lse = out
    batch_size, max_queries, num_heads, head_dim = q.shape
    kv_heads = k.shape[2]
    value_dim = output.shape[3]
    group = num_heads // kv_heads
    page_table = sequences.page_table
    num_sequences = batch_size if sequences.cu_seqlens_q is None else len(sequences.cu_seqlens_q) - 1
    max_keys = k.shape[1] if page_table is None else k.shape[1] * page_table.shape[1]

    strides = _input_strides(q, k, v)
    aligned = math.gcd(*strides.values(), head_dim, value_dim) * q.itemsize % 16 == 0
    unit = 16 // q.itemsize if aligned else 1
    # Hopper's large products are kept to operands that are copied straight into shared memory: see `attend_latents`.
    copied_straight = unit > 1 and all(not channel_run(x) and x.storage_offset() % unit == 0 for x in (k, v))
    query_len = typical_query_len or triton.cdiv(batch_size * max_queries, num_sequences)
    num_queries = query_len * group if copied_straight else 1
    unbiased = scoring.bias is None and scoring.relative_bias is None
    tile = flash_tile(num_queries, max(head_dim, value_dim), q.itemsize, unbiased, device_info(q.device))
    stages = tile.stages if page_table is None else 2 * tile.stages - 1  # Looking up pages takes half of them.

    if sequences.cu_seqlens_q is None:
        num_tiles = triton.cdiv(max_queries * group, tile.m)
    else:
        num_tiles = max_queries * group // tile.m + num_sequences
    num_programs = batch_size * kv_heads * num_tiles
    may_split = not typical_query_len and num_queries <= 64
    num_splits, (partial_out, partial_lse) = plan_splits(out, num_programs, max_keys if may_split else 0)

    _flash[num_programs, num_splits](
        q=q, k=k, v=v, **{name: stride // unit for name, stride in strides.items()},
        out=partial_out, lse=partial_lse, split_stride=lse.numel(),
        out_batch_stride=lse.stride(0), out_token_stride=lse.stride(1), out_head_stride=lse.stride(2),
        **sequences._asdict(), num_pages=len(k),
        table_rows=0 if page_table is None else len(page_table),
        table_stride=0 if page_table is None else page_table.stride(0),
        **_scoring_arguments(scoring),
        num_sequences=num_sequences, num_tiles=num_tiles, max_queries=max_queries, max_keys=max_keys,
        kv_heads=kv_heads, group=group, D=head_dim, DV=value_dim, PAGE_SIZE=None if page_table is None else k.shape[1],
        K_RUN=channel_run(k), V_RUN=channel_run(v), UNIT=unit, BM=tile.m, BN=tile.n,
        num_warps=tile.warps, num_stages=stages, **dependent_launch(q.device),
    )  # fmt: skip
    if num_splits > 1:
        merge_results(out, (partial_out, partial_lse))


def _attend_torch(
    q: Tensor, k: Tensor, v: Tensor, query_index: Tensor, distance: Tensor, sequence: int, scoring: Scoring
) -> Result:
    """Attends with some queries of one sequence. `distance` is [queries, keys]: key position less query position."""
    num_keys, kv_heads, _ = k.shape
    grouped_q = q.unflatten(1, (kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped_q, k).flatten(0, 1) * scoring.scale  # [heads, queries, keys]
    if scoring.softcap is not None:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    if scoring.alibi_slopes is not None:
        scores -= scoring.alibi_slopes[:, None, None] * distance.abs()
    if scoring.relative_bias is not None:
        max_distance = scoring.relative_bias.shape[1] // 2
        scores += scoring.relative_bias[:, distance.clamp(-max_distance, max_distance) + max_distance]
    if scoring.bias is not None:
        bias = scoring.bias[sequence, :, query_index, :num_keys]
        scores += torch.where(bias, 0, -torch.inf) if bias.dtype == torch.bool else bias
    if scoring.window_left is not None:
        scores.masked_fill_(distance < -scoring.window_left, -torch.inf)
    if scoring.window_right is not None:
        scores.masked_fill_(distance > scoring.window_right, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks[:, None, None].expand(-1, len(q), 1)], 2)

    lse = scores.logsumexp(2)
    saw_nothing = lse[:, :, None] == -torch.inf
    weights = scores.softmax(2)[:, :, :num_keys].masked_fill(saw_nothing, 0)
    output = torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, (kv_heads, -1)), v).flatten(1, 2)
    return output, lse.T


def flash_attention_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    scoring: Scoring,
    out: Result,
    typical_query_len: int | None = None,
) -> None:
    cu_seqlens_q, cu_seqlens_k, page_table, slots, kv_starts, context_lens = sequences
    output, lse = out
    output.zero_()
    lse.fill_(-torch.inf)
    num_sequences = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    for sequence in range(num_sequences):
        if cu_seqlens_q is None:
            batch = sequence
            first_token = 0
            query_len = q.shape[1]
        else:
            batch = 0
            first_token, end_token = cu_seqlens_q[sequence : sequence + 2].tolist()
            query_len = end_token - first_token
        if query_len <= 0:
            continue

        if page_table is not None and context_lens is not None:
            page_size = k.shape[1]
            slot = sequence if slots is None else int(slots[sequence])
            kv_len = 0
            if 0 <= slot < len(page_table):
                kv_len = min(int(context_lens[sequence]), page_table.shape[1] * page_size)
            kv_start = 0 if kv_starts is None else max(int(kv_starts[sequence]), 0)
            if scoring.window_left is not None:
                kv_start = max(kv_start, kv_len - query_len - scoring.window_left)
            key_positions = torch.arange(kv_start, max(kv_start, kv_len), device=q.device)
            pages = page_table[slot if kv_len else 0, key_positions // page_size]
            keys = k[pages, key_positions % page_size].flatten(2)
            values = v[pages, key_positions % page_size].flatten(2)
        else:
            key_range = slice(None) if cu_seqlens_k is None else slice(*cu_seqlens_k[sequence : sequence + 2].tolist())
            keys = k[batch, key_range]
            values = v[batch, key_range]
            kv_len = len(keys)
            key_positions = torch.arange(kv_len, device=q.device)

        shift = 0 if scoring.top_left else kv_len - query_len
        for query_index in torch.arange(query_len, device=q.device).split(256):
            tokens = first_token + query_index
            distance = key_positions - query_index[:, None] - shift
            chunk_output, chunk_lse = _attend_torch(
                q[batch, tokens].float(), keys.float(), values.float(), query_index, distance, sequence, scoring
            )
            output[batch, tokens] = chunk_output.to(q.dtype)
            lse[batch, tokens] = chunk_lse


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    scale: float,
    relative: Tensor | None = None,
    attend: Callable[..., None] = flash_attention,
) -> Tensor:
    """An encoder's attention, in which each token sees all of its own sequence.

    `q`, `k` and `v` are [tokens, heads, head_dim], and `bounds` are the sequences' cumulative lengths. The tokens after
    the last sequence are padding. `relative` is a relative position bias, as in `Scoring`.
    """
    output, lse = empty_result(q[None], v.shape[2])
    sequences = Sequences(cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    scoring = Scoring(scale, relative_bias=relative)
    attend(q[None], k[None], v[None], sequences, scoring, (output, lse), typical_query_len=64)
    return output[0]


def span_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    rows: Tensor,
    starts: Tensor,
    stops: Tensor,
    scale: float,
    relative: Tensor | None = None,
    attend: Callable[..., None] = flash_attention,
) -> Tensor:
    """Attention over a `Cache`, in which each token sees one span of positions and has the last of them itself.

    Token i sees the positions from `starts[i]` up to `stops[i]`, in the pages of `page_table[rows[i]]`.
    """
    output, lse = empty_result(q[:, None], values.shape[3])
    sequences = Sequences(page_table=page_table, slots=rows, kv_starts=starts, context_lens=stops)
    scoring = Scoring(scale, relative_bias=relative)
    k = keys.transpose(1, 2)
    v = values.transpose(1, 2)
    attend(q[:, None], k, v, sequences, scoring, (output, lse), typical_query_len=1)
    return output[:, 0]


def varlen_attention_torch(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, relative: Tensor | None = None
) -> Tensor:
    return varlen_attention(q, k, v, bounds, scale, relative, flash_attention_torch)


def span_attention_torch(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    rows: Tensor,
    starts: Tensor,
    stops: Tensor,
    scale: float,
    relative: Tensor | None = None,
) -> Tensor:
    return span_attention(q, keys, values, page_table, rows, starts, stops, scale, relative, flash_attention_torch)
