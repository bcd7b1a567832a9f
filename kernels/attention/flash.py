"""Attention over keys and values of any strides: in a batch, packed end to end, or in pages.

Queries are [batch, tokens, heads, size]. Keys and values are [batch or pages, tokens, kv heads, size], or laid out in
runs as `kv_cache/layout.py` says. Packed sequences are a batch of one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E, NO_SCORE, fold, no_state, with_sink
from hocket.kernels.attention.merge import Result, empty_result, log_sum_exp, merge_results, split_results
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.layout import channels_of, run_of


class Sequences(NamedTuple):
    """Where the queries and keys of each sequence lie, if not in its own entry of the batch."""

    query_bounds: Tensor | None = None  # [sequences + 1]: cumulative lengths
    key_bounds: Tensor | None = None
    page_table: Tensor | None = None  # [rows, most pages]
    rows: Tensor | None = None  # [sequences]: its row of the table, or -1 for no keys
    starts: Tensor | None = None  # [sequences]: the first cached position that it sees
    stops: Tensor | None = None  # [sequences]: how many tokens it has cached


class Scoring(NamedTuple):
    """A sequence's last query stands at its last key, or with `top_left` its first at its first."""

    scale: float
    behind: int | None = None  # how far a query sees
    ahead: int | None = None
    cap: float | None = None
    slopes: Tensor | None = None  # [heads]: what a score loses for each step between query and key
    sinks: Tensor | None = None  # [heads]
    relative: Tensor | None = None  # [heads, 2 * reach + 1]: a bias for each key position less query position
    bias: Tensor | None = None  # [sequences, heads, queries, keys]: added, or if it is bool, what may be seen
    top_left: bool = False


@triton.jit
def _find_sequence(bounds: tensor, count: tensor, tile: tensor, group: tensor, BM: constexpr) -> tuple[tensor, tensor]:
    """And which of its tiles this is. Each sequence has one tile to spare, so its first follows from its bound."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(bounds + middle) * group // BM + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, tile - (tl.load(bounds + low).to(tl.int32) * group // BM + low)


@triton.jit
def _extent(bounds: tensor, sequence: tensor, most: tensor) -> tuple[tensor, tensor]:
    first = tl.maximum(tl.load(bounds + sequence).to(tl.int32), 0)
    return first, tl.minimum(tl.load(bounds + sequence + 1).to(tl.int32), most) - first


@triton.jit
def _load_keys(
    pages: tensor, places: tensor, stride: tensor, mapped: tensor, wanted: tensor,
    D: constexpr, PAGE: constexpr, RUN: constexpr,
) -> tensor:  # fmt: skip
    """Or values. A page that is `mapped` may be read whole."""
    d = tl.arange(0, block_of(D))[None, :]
    pointers = pages + places.to(tl.int64) * (stride if RUN is None else RUN) + channels_of(d, PAGE, RUN)
    if RUN == 1:  # Tokens lie side by side, and a mask that told them apart would have them loaded one by one.
        block = tl.where(wanted, tl.load(pointers, mapped & (d < D), 0), 0)
    else:
        block = tl.load(pointers, wanted & (d < D), 0)
    return block


@triton.jit(
    do_not_specialize=[
        *(f"{x}_{axis}" for x in ("q", "k", "v", "out") for axis in ("batch", "token", "head")),
        *("query_bounds", "key_bounds", "table", "rows", "starts", "stops", "behind", "ahead", "reach", "bias_queries"),
        *("table_rows", "table_stride", "page_count", "sequences", "tiles", "query_count", "key_count", "results"),
        "kv_heads",
    ]
)
def _flash(
    q: tensor, k: tensor, v: tensor, out: tensor, logs: tensor,
    q_batch: tensor, q_token: tensor, q_head: tensor, k_batch: tensor, k_token: tensor, k_head: tensor,
    v_batch: tensor, v_token: tensor, v_head: tensor, out_batch: tensor, out_token: tensor, out_head: tensor,
    query_bounds: tensor, key_bounds: tensor, table: tensor, rows: tensor, starts: tensor, stops: tensor,
    scale: tensor, behind: tensor, ahead: tensor, cap: tensor, slopes: tensor, sinks: tensor, relative: tensor,
    bias: tensor, TOP_LEFT: constexpr, SCALE_FIRST: constexpr, max_distance: tensor, bias_queries: tensor, bias_keys: tensor,
    bias_batch: tensor, bias_head: tensor, bias_query: tensor, bias_key: tensor,
    table_rows: tensor, table_stride: tensor, page_count: tensor, sequences: tensor, tiles: tensor,
    query_count: tensor, key_count: tensor, results: tensor, kv_heads: tensor, group: tensor,
    D: constexpr, DV: constexpr, PAGE: constexpr, K_RUN: constexpr, V_RUN: constexpr, UNIT: constexpr,
    BM: constexpr, BN: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM queries of one sequence and KV head, with a token's heads side by side, over one split of keys.

    The strides of `q`, `k` and `v` count UNITs, which tells the compiler their alignment. Those of `out` count heads.
    """
    tile, kv_head = tiles - 1 - tl.program_id(0) % tiles, (tl.program_id(0) // tiles % kv_heads).to(tl.int64)
    entry = (tl.program_id(0) // tiles // kv_heads).to(tl.int64)
    sequence, token, count, length = entry, 0, query_count, key_count
    if query_bounds is not None:
        sequence, tile = _find_sequence(query_bounds, sequences, tile, group, BM)
        token, count = _extent(query_bounds, sequence, query_count)
    k, v = k + kv_head * k_head * UNIT, v + kv_head * v_head * UNIT
    if table is not None:
        row = sequence if rows is None else tl.load(rows + sequence)
        table += row.to(tl.int64) * table_stride
    elif key_bounds is not None:
        key, length = _extent(key_bounds, sequence, key_count)
        k, v = k + key.to(tl.int64) * k_token * UNIT, v + key.to(tl.int64) * v_token * UNIT
    else:
        k, v = k + entry * k_batch * UNIT, v + entry * v_batch * UNIT
    await_inputs(PDL)
    if tile >= 0 and tile * BM < count * group:
        m = tile * BM + tl.arange(0, BM)
        i, heads = m // group, kv_head * group + m % group
        live, tokens = i < count, (token + i).to(tl.int64)
        queries = load_rows(
            q + ((entry * q_batch + tokens * q_token + heads * q_head) * UNIT)[:, None], live[:, None], D
        )
        if table is not None:
            length = tl.load(stops + sequence, (row >= 0) & (row < table_rows), 0).to(tl.int32)
            length = tl.minimum(length, key_count)

        # Some query sees each key from `begin` to `end`, and all see those from `all_begin` to `all_end`.
        shift = 0 if TOP_LEFT else length - count
        positions = shift + i[:, None]
        first, last = shift + tile * BM // group, shift + tl.minimum((tile * BM + BM - 1) // group, count - 1)
        begin = length * 0 if starts is None else tl.maximum(tl.load(starts + sequence), 0)
        end, all_begin, all_end = length, begin, length
        if behind is not None:
            begin, all_begin = tl.maximum(begin, first - behind), tl.maximum(begin, last - behind)
        if ahead is not None:
            end, all_end = tl.minimum(end, last + ahead + 1), tl.minimum(end, first + ahead + 1)
        split, splits, blocks = tl.program_id(1), tl.num_programs(1), tl.maximum(tl.cdiv(end, BN) - begin // BN, 0)

        if slopes is not None:
            slope = tl.load(slopes + heads)[:, None].to(tl.float32) * LOG2_E
        if bias is not None:
            biases = bias + (sequence.to(tl.int64) * bias_batch + heads * bias_head + i.to(tl.int64) * bias_query)
        state = no_state(BM, block_of(DV))
        for block in range(begin // BN + blocks * split // splits, begin // BN + blocks * (split + 1) // splits):
            down, seen = block * BN + tl.arange(0, BN)[:, None], block * BN + tl.arange(0, BN)[None, :]
            wanted = (down >= begin) & (down < end)
            if table is None:
                keys = _load_keys(k, down, k_token * UNIT, None, wanted, D, None, None)
                values = _load_keys(v, down, v_token * UNIT, None, wanted, DV, None, None)
            else:
                page = tl.load(table + down // PAGE, down // PAGE * PAGE < end, 0).to(tl.int64)
                mapped, places = (page >= 0) & (page < page_count), down % PAGE
                wanted &= mapped
                keys = _load_keys(k + page * k_batch * UNIT, places, k_token * UNIT, mapped, wanted, D, PAGE, K_RUN)
                values = _load_keys(v + page * v_batch * UNIT, places, v_token * UNIT, mapped, wanted, DV, PAGE, V_RUN)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if SCALE_FIRST:
                scores *= scale * LOG2_E
            if cap is not None:
                scores = (cap * LOG2_E) * (1 - 2 / (1 + tl.exp2(tl.minimum(scores * (2 / cap), 64))))
            if slopes is not None:
                scores -= slope * tl.abs(seen - positions)
            if relative is not None:
                apart = tl.minimum(tl.maximum(seen - positions, -max_distance), max_distance)
                scores += tl.load(relative + (heads * (2 * max_distance + 1) + max_distance)[:, None] + apart) * LOG2_E
            if bias is not None:
                held = (i < bias_queries)[:, None] & (seen < bias_keys)
                added = tl.load(biases[:, None] + seen.to(tl.int64) * bias_key, held, 0)
                if added.dtype.is_floating():  # A finite bias, however low, must stay above NO_SCORE.
                    added = added.to(tl.float32)
                    scores += tl.where(added == float("-inf"), added, tl.maximum(added, NO_SCORE / 2)) * LOG2_E
                else:
                    scores = tl.where(added != 0, scores, float("-inf"))
            if block * BN < all_begin or block * BN + BN > all_end:
                visible = (seen >= begin) & (seen < end)
                if behind is not None:
                    visible = visible & (seen >= positions - behind)
                if ahead is not None:
                    visible = visible & (seen <= positions + ahead)
                scores = tl.where(visible, scores, float("-inf"))
            state = fold(state, scores, values, 1.0 if SCALE_FIRST else scale * LOG2_E)
        total, top, mass = state
        if sinks is not None:
            sink = tl.load(sinks + heads, split == 0, float("-inf"))
            total, top, mass = with_sink(total, top, mass, sink.to(tl.float32))
        at = split.to(tl.int64) * results + entry * out_batch + tokens * out_token + heads * out_head
        d = tl.arange(0, block_of(DV))[None, :]
        tl.store(out + at[:, None] * DV + d, total * (1 / tl.maximum(mass, 1e-30))[:, None], live[:, None] & (d < DV))
        tl.store(logs + at, log_sum_exp(top, mass), live)


def flash_tile(queries: int, size: int, itemsize: int, plain: bool, gpu_info: DeviceInfo) -> Tile:
    """For so many `queries` of a sequence and KV head. Scores are `plain` if nothing is loaded for each."""
    width = block_of(size) * itemsize
    if queries <= 16 or width > 512:
        return Tile(16, 64 if width <= 256 else 32 if width == 512 else 16, 0, 4, 3 if width <= 256 else 2)
    if itemsize == 4:
        return Tile(32, 32 if width <= 256 else 16, 0, 4, 2)
    if width == 512:
        return Tile(64, 32, 0, 4, 2)
    if queries >= 1024 and plain and gpu_info.roomy:
        return Tile(128, 64, 0, 8, 3)
    return Tile(64, 64, 0, 4, 3 if plain and (gpu_info.roomy or width <= 128) else 2)


def _strides(x: Tensor) -> list[int]:
    """Zero where the kernel needs none."""
    return [0 if x.shape[axis] == 1 or (axis == 1 and run_of(x)) else x.stride(axis) for axis in range(3)]


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, where: Sequences, scoring: Scoring, out: Result, typical: int | None = None
) -> None:
    """`out` may have its tokens and heads swapped in memory. A query that sees no key gets zeros.

    Given the `typical` number of queries in a sequence, no size decides which kernels run.
    """
    (batch, count, heads, size), kv_heads, value_size = q.shape, k.shape[2], out[0].shape[3]
    group, table, bias, relative = heads // kv_heads, where.page_table, scoring.bias, scoring.relative
    sequences = batch if where.query_bounds is None else len(where.query_bounds) - 1
    runs, key_count = (run_of(k), run_of(v)), k.shape[1] * (1 if table is None else table.shape[1])
    strides = [step for x in (q, k, v) for step in _strides(x)]
    unit = 1 if math.gcd(*strides, size, value_size) * q.itemsize % 16 else 16 // q.itemsize
    # Hopper's large products are kept to operands that are copied straight into shared memory: see `attend_latents`.
    straight = unit > 1 and not any(runs) and not any(x.storage_offset() % unit for x in (k, v))
    queries = (typical or triton.cdiv(batch * count, sequences)) * group if straight else 1
    plain = bias is None and relative is None
    tile = flash_tile(queries, max(size, value_size), q.itemsize, plain, device_info(q.device))
    tiles = triton.cdiv(count * group, tile.m) if where.query_bounds is None else count * group // tile.m + sequences
    programs = batch * kv_heads * tiles
    splits, parts = split_results(out, programs, 0 if typical or queries > 64 else key_count)
    added = scoring.cap, scoring.slopes, relative, None if bias is None or bias.dtype == torch.bool else bias
    stages = tile.stages if table is None else 2 * tile.stages - 1  # Looking up pages takes half of them.
    _flash[programs, splits](
        q, k, v, *parts, *(stride // unit for stride in strides), *out[1].stride(), *where, *scoring,
        scoring.scale <= 0 or any(each is not None for each in added),
        0 if relative is None else relative.shape[1] // 2,
        *((0,) * 6 if bias is None else (*bias.shape[2:], *bias.stride())),
        *((0, 0) if table is None else (len(table), table.stride(0))), len(k), sequences, tiles,
        count, key_count, out[1].numel(), kv_heads, group,
        size, value_size, None if table is None else k.shape[1], *runs, unit, tile.m, tile.n,
        num_warps=tile.warps, num_stages=stages, **dependent_launch(q.device),
    )  # fmt: skip
    if splits > 1:
        merge_results(out, parts)


def _attend_torch(q: Tensor, k: Tensor, v: Tensor, i: Tensor, apart: Tensor, sequence: int, scoring: Scoring) -> Result:
    """For the queries `i` of a sequence. `apart` is [queries, keys]: key position less query position."""
    scale, behind, ahead, cap, slopes, sinks, relative, bias, _ = scoring
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k).flatten(0, 1) * scale
    if cap is not None:
        scores = cap * (scores / cap).tanh()
    if slopes is not None:
        scores -= slopes[:, None, None] * apart.abs()
    if relative is not None:
        max_distance = relative.shape[1] // 2
        scores += relative[:, apart.clamp(-max_distance, max_distance) + max_distance]
    if bias is not None:
        bias = bias[sequence, :, i, : len(k)]
        scores += torch.where(bias, 0, -torch.inf) if bias.dtype == torch.bool else bias
    if behind is not None:
        scores.masked_fill_(apart < -behind, -torch.inf)
    if ahead is not None:
        scores.masked_fill_(apart > ahead, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    logs = scores.logsumexp(2)
    weights = scores.softmax(2)[:, :, : len(k)].masked_fill(logs[:, :, None] == -torch.inf, 0)
    return torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, (k.shape[1], -1)), v).flatten(1, 2), logs.T


def flash_attention_torch(
    q: Tensor, k: Tensor, v: Tensor, where: Sequences, scoring: Scoring, out: Result, typical: int | None = None
) -> None:
    query_bounds, key_bounds, table, rows, starts, stops = where
    out[0].zero_()
    out[1].fill_(-torch.inf)
    for s in range(len(q) if query_bounds is None else len(query_bounds) - 1):
        entry, (token, stop) = (s, (0, q.shape[1])) if query_bounds is None else (0, query_bounds[s : s + 2].tolist())
        if table is not None and stops is not None:
            row = s if rows is None else int(rows[s])
            length = min(int(stops[s]), table.shape[1] * k.shape[1]) if 0 <= row < len(table) else 0
            begin = 0 if scoring.behind is None else length - (stop - token) - scoring.behind
            begin = max(begin, 0 if starts is None else int(starts[s]), 0)
            seen = torch.arange(begin, max(begin, length), device=q.device)
            pages = table[row if length else 0, seen // k.shape[1]]
            keys, values = (x[pages, seen % k.shape[1]].flatten(2) for x in (k, v))
        else:
            mine = slice(None) if key_bounds is None else slice(*key_bounds[s : s + 2].tolist())
            keys, values = k[entry, mine], v[entry, mine]
            length, seen = len(keys), torch.arange(len(keys), device=q.device)
        for i in torch.arange(stop - token, device=q.device).split(256) if stop > token else ():
            apart = seen - i[:, None] - (0 if scoring.top_left else length - (stop - token))
            means, logs = _attend_torch(q[entry, token + i].float(), keys.float(), values.float(), i, apart, s, scoring)
            out[0][entry, token + i], out[1][entry, token + i] = means.to(q.dtype), logs


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, relative: Tensor | None = None,
    attend: Callable[..., None] = flash_attention,
) -> Tensor:  # fmt: skip
    """Each token sees all of its own sequence. `q`, `k` and `v` are [tokens, heads, size], and `bounds` are cumulative
    lengths. The tokens after the last are padding."""
    out = empty_result(q[None], v.shape[2])
    attend(q[None], k[None], v[None], Sequences(bounds, bounds), Scoring(scale, relative=relative), out, 64)
    return out[0][0]


def span_attention(
    q: Tensor, keys: Tensor, values: Tensor, page_table: Tensor, rows: Tensor, starts: Tensor, stops: Tensor,
    scale: float, relative: Tensor | None = None, attend: Callable[..., None] = flash_attention,
) -> Tensor:  # fmt: skip
    """Each token sees the positions from its start to its stop in its row of a `Cache`, and stands at the last."""
    out, where = empty_result(q[:, None], values.shape[3]), Sequences(None, None, page_table, rows, starts, stops)
    attend(q[:, None], keys.transpose(1, 2), values.transpose(1, 2), where, Scoring(scale, relative=relative), out, 1)
    return out[0][:, 0]


def varlen_attention_torch(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, relative: Tensor | None = None
) -> Tensor:
    return varlen_attention(q, k, v, bounds, scale, relative, flash_attention_torch)


def span_attention_torch(
    q: Tensor, keys: Tensor, values: Tensor, page_table: Tensor, rows: Tensor, starts: Tensor, stops: Tensor,
    scale: float, relative: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return span_attention(q, keys, values, page_table, rows, starts, stops, scale, relative, flash_attention_torch)
