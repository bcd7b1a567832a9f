"""Causal attention of prompts over the paged cache, with grouped queries, and optionally a sliding window and sinks."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.attention.inner_loops import attend, no_state, with_sink
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.dequantize import load_heads_torch
from hocket.kernels.kv_cache.layout import Cache, Tokens


@triton.jit
def _prefill(
    q: tensor, keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr, key_blocks: tensor, value_blocks: tensor,
    table: tensor, tiles: tensor, out: tensor, sinks: tensor, q_stride: tensor, table_stride: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE: constexpr, SM: constexpr,
    BM: constexpr, BD: constexpr, BN: constexpr, TMA: constexpr, PDL: constexpr,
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
        # Whole blocks run in one pipelined loop. Only the last block may hold slots that were never written.
        begin, whole = 0 if WINDOW is None else tl.maximum(start + 1 - WINDOW, 0) // BN, length // BN
        state = attend(
            queries, no_state(BM, BD), key_blocks, value_blocks, key_scales, value_scales, KEYS, VALUES, SPAN,
            kv_head, pages, begin, whole, start // BN if WINDOW is None else None, start + m, length, scale,
            WINDOW, KV_HEADS, D, PAGE, BN, False, TMA, None, SM,
        )  # fmt: skip
        total, top, mass = attend(
            queries, state, keys, values, key_scales, value_scales, KEYS, VALUES, SPAN,
            kv_head, pages, whole, tl.cdiv(length, BN), None, start + m, length, scale,
            WINDOW, KV_HEADS, D, PAGE, BN, True, False, 1, SM,
        )  # fmt: skip
        if sinks is not None:
            total, top, mass = with_sink(total, top, mass, tl.load(sinks + head))
        results = out + (token * KV_HEADS * GROUP + head) * D + (m * KV_HEADS * GROUP * D + d)
        tl.store(results, total * (1 / tl.maximum(mass, 1e-30))[:, None], live)


def shapes_of(q: Tensor, cache: Cache, tokens: Tokens, scale: float, window: int | None) -> tuple[object, ...]:
    _, kv_heads, page_size, size = cache.shape
    strides, sizes = (q.stride(0), tokens.page_table.stride(0)), (kv_heads, q.shape[1] // kv_heads, size, page_size)
    return *strides, scale * math.log2(math.e), window, *sizes, device_info(q.device).capability


def copy_engine_reads(cache: Cache) -> bool:
    size = cache.shape[3]
    whole = size == max(16, triton.next_power_of_2(size)) and not cache.quantized
    return device_info(cache.keys.device).capability >= 90 and whole and cache.keys.itemsize == 2


def cache_blocks(cache: Cache, block: int, tma: bool) -> Sequence[object]:
    if not tma:
        return cache.arguments()[:2]
    return [TensorDescriptor.from_tensor(data.flatten(0, 2), [block, cache.shape[3]]) for data, _ in cache.sides]


def prefill_tile(queries: int, cache: Cache, gpu_info: DeviceInfo) -> Tile:
    _, _, page_size, size = cache.shape
    k = max(16, triton.next_power_of_2(size))
    if k == 256 and queries > 32:
        n = (64 if queries == 128 and not cache.quantized else 32) if gpu_info.roomy else 16
        tile = Tile(queries, n, k, queries // 16, 2)
    elif queries == 128:
        tile = Tile(queries, 128 if gpu_info.roomy else 32, k, 8, 3)
    else:
        tile = Tile(queries, 64, k, 4, 3 if gpu_info.roomy else 2) if queries == 64 else Tile(queries, 16, k, 4, 2)
    return tile._replace(n=min(tile.n, page_size))


def prefill_attention(
    q: Tensor, cache: Cache, tokens: Tokens, work: AttentionWork, scale: float, window: int | None, out: Tensor,
    sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Writes `out` for the tokens of `work.tiles`. `q` and `out` are [tokens, heads, size]; the keys are cached."""
    if not len(work.tiles):
        return
    tile, tma = prefill_tile(work.tile_tokens, cache, device_info(q.device)), copy_engine_reads(cache)
    _prefill[q.shape[1], len(work.tiles)](
        q, *cache.arguments(), *cache_blocks(cache, tile.n, tma), tokens.page_table, work.tiles, out, sinks,
        *shapes_of(q, cache, tokens, scale, window), tile.m, tile.k, tile.n, tma,
        num_warps=tile.warps, num_stages=tile.stages, **dependent_launch(q.device),
    )  # fmt: skip


def prefill_attention_torch(
    q: Tensor, cache: Cache, tokens: Tokens, work: AttentionWork, scale: float, window: int | None, out: Tensor,
    sinks: Tensor | None = None,
) -> None:  # fmt: skip
    attend_rows_torch(q, cache, tokens, work.tiles[work.tiles[:, 3] > 0, 1], scale, window, out, sinks)


def attend_rows_torch(
    q: Tensor, cache: Cache, tokens: Tokens, rows: Tensor, scale: float, window: int | None, out: Tensor,
    sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """Takes only the rows from the work lists, so comparing it with the kernels checks the rest of those too."""
    page_size = cache.shape[2]
    for row in rows.unique().tolist():
        for mine in (tokens.slots == row).nonzero()[:, 0].split(1024):
            positions = tokens.positions[mine, None]
            stop = int(positions[-1]) + 1
            seen = torch.arange(max(0, int(positions[0]) + 1 - (window or stop)), stop, device=q.device)
            where = tokens.page_table[row, seen // page_size], seen % page_size
            k, v = (load_heads_torch(*side, *where).to(q.dtype).transpose(0, 1)[None] for side in cache.sides)
            visible = (seen <= positions) & (seen > positions - (window or stop))
            queries = q[mine].transpose(0, 1)[None]
            if sinks is not None:  # as a key and a value of zeros, whose score the mask gives
                k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
                masks = torch.where(visible, 0, -torch.inf).expand(len(sinks), -1, -1)
                visible = torch.cat([masks, sinks[:, None, None].expand(-1, len(mine), 1)], 2).to(q.dtype)
            result = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale, enable_gqa=True)
            out[mine] = result[0].transpose(0, 1)
