"""Causal attention of prompts over the paged cache, with grouped queries, and optionally a sliding window and sinks."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.attention.inner_loops import add_sink, attend_blocks, empty_state
from hocket.kernels.attention.work import (
    TILE_COLUMNS,
    TILE_NUM_TOKENS,
    TILE_POSITION,
    TILE_SLOT,
    TILE_TOKEN,
    AttentionWork,
)
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.dequantize import load_heads_torch
from hocket.kernels.kv_cache.layout import Cache, Tokens, kernel_view


@triton.jit
def _prefill(
    q: tensor,
    # The cache, from `Cache.kernel_arguments` and `block_readers`.
    keys: tensor, values: tensor, key_scales: tensor, value_scales: tensor,
    KEYS: constexpr, VALUES: constexpr, SPAN: constexpr, key_blocks: tensor, value_blocks: tensor,
    # The work.
    page_table: tensor, tiles: tensor,
    out: tensor, sinks: tensor,
    # From `shape_arguments`.
    q_stride: tensor, table_stride: tensor, scale: tensor,
    WINDOW: constexpr, KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, PAGE_SIZE: constexpr, SM: constexpr,
    # A block has BM queries, BD channels and BN keys.
    BM: constexpr, BD: constexpr, BN: constexpr, TMA: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: up to BM consecutive queries of one request, for one head."""
    head = tl.program_id(0)
    work = tiles + tl.program_id(1) * TILE_COLUMNS
    token = tl.load(work + TILE_TOKEN).to(tl.int64)
    slot = tl.load(work + TILE_SLOT)
    position = tl.load(work + TILE_POSITION)
    num_tokens = tl.load(work + TILE_NUM_TOKENS)
    await_inputs(PDL)

    if num_tokens > 0:
        rows = tl.arange(0, BM)[:, None]
        dims = tl.arange(0, BD)[None, :]
        mask = (rows < num_tokens) & (dims < D)
        context_len = position + num_tokens
        queries = tl.load(q + token * q_stride + head * D + (rows * q_stride + dims), mask, 0)
        pages = page_table + slot * table_stride
        kv_head = head // GROUP

        # Full blocks run in one pipelined loop. Only the last block may hold cache slots that were never written.
        first_block = 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0) // BN
        full_end = context_len // BN
        state = empty_state(BM, BD)
        first_masked_block = position // BN if WINDOW is None else None  # A window masks every block.
        state = attend_blocks(
            queries, state,
            keys=key_blocks, values=value_blocks, key_scales=key_scales, value_scales=value_scales,
            KEYS=KEYS, VALUES=VALUES, SPAN=SPAN,
            kv_head=kv_head, pages=pages, first_block=first_block, end_block=full_end,
            first_masked_block=first_masked_block, query_positions=position + rows,
            context_len=context_len, scale=scale,
            WINDOW=WINDOW, KV_HEADS=KV_HEADS, D=D, PAGE_SIZE=PAGE_SIZE, BN=BN,
            RAGGED=False, TMA=TMA, STAGES=None, SM=SM,
        )  # fmt: skip
        acc, row_max, row_sum = attend_blocks(
            queries, state,
            keys=keys, values=values, key_scales=key_scales, value_scales=value_scales,
            KEYS=KEYS, VALUES=VALUES, SPAN=SPAN,
            kv_head=kv_head, pages=pages, first_block=full_end, end_block=tl.cdiv(context_len, BN),
            first_masked_block=None, query_positions=position + rows,
            context_len=context_len, scale=scale,
            WINDOW=WINDOW, KV_HEADS=KV_HEADS, D=D, PAGE_SIZE=PAGE_SIZE, BN=BN,
            RAGGED=True, TMA=False, STAGES=1, SM=SM,
        )  # fmt: skip
        if sinks is not None:
            acc, row_max, row_sum = add_sink(acc, row_max, row_sum, tl.load(sinks + head))

        out_pointers = out + (token * KV_HEADS * GROUP + head) * D + (rows * KV_HEADS * GROUP * D + dims)
        inv_sum = 1 / tl.maximum(row_sum, 1e-30)
        tl.store(out_pointers, acc * inv_sum[:, None], mask)


def shape_arguments(q: Tensor, cache: Cache, tokens: Tokens, scale: float, window: int | None) -> dict[str, Any]:
    """Returns the strides and sizes that the prefill and decode kernels all take."""
    _, kv_heads, page_size, head_dim = cache.shape
    return dict(
        q_stride=q.stride(0),
        table_stride=tokens.page_table.stride(0),
        scale=scale * math.log2(math.e),  # for a softmax in base 2
        WINDOW=window,
        KV_HEADS=kv_heads,
        GROUP=q.shape[1] // kv_heads,  # query heads for each KV head
        D=head_dim,
        PAGE_SIZE=page_size,
        SM=device_info(q.device).capability,
    )


def tma_reads(cache: Cache) -> bool:
    """Says whether the kernels can read this cache through TMA."""
    head_dim = cache.shape[3]
    fills_block = head_dim == max(16, triton.next_power_of_2(head_dim))
    is_16_bit = not cache.quantized and cache.keys.itemsize == 2
    return device_info(cache.keys.device).capability >= 90 and fills_block and is_16_bit


def block_readers(cache: Cache, block_keys: int, tma: bool) -> dict[str, Any]:
    """Returns the arguments through which a kernel reads full blocks: TMA descriptors, or else the cache itself."""
    if not tma:
        return dict(key_blocks=kernel_view(cache.keys), value_blocks=kernel_view(cache.values))
    block_shape = [block_keys, cache.shape[3]]
    return dict(
        key_blocks=TensorDescriptor.from_tensor(cache.keys.flatten(0, 2), block_shape),
        value_blocks=TensorDescriptor.from_tensor(cache.values.flatten(0, 2), block_shape),
    )


def prefill_tile(num_queries: int, cache: Cache, gpu_info: DeviceInfo) -> Tile:
    """Chooses `m` queries by `n` keys by `k` channels. A block of keys never crosses a page."""
    _, _, page_size, head_dim = cache.shape
    channels = max(16, triton.next_power_of_2(head_dim))
    warps = 4
    stages = 2
    if channels == 256 and num_queries > 32:
        warps = num_queries // 16
        if not gpu_info.roomy:
            num_keys = 16
        elif num_queries == 128 and not cache.quantized:
            num_keys = 64
        else:
            num_keys = 32
    elif num_queries == 128:
        num_keys = 128 if gpu_info.roomy else 32
        warps = 8
        stages = 3
    elif num_queries == 64:
        num_keys = 64
        stages = 3 if gpu_info.roomy else 2
    else:
        num_keys = 16
    return Tile(m=num_queries, n=min(num_keys, page_size), k=channels, warps=warps, stages=stages)


def prefill_attention(
    q: Tensor,
    cache: Cache,
    tokens: Tokens,
    work: AttentionWork,
    scale: float,
    window: int | None,
    out: Tensor,
    sinks: Tensor | None = None,
) -> None:
    """Writes `out` for the tokens of `work.tiles`, whose own keys and values are already cached.

    `q` and `out` are [tokens, heads, head_dim].
    """
    if not len(work.tiles):
        return
    tile = prefill_tile(work.tile_tokens, cache, device_info(q.device))
    tma = tma_reads(cache)
    num_heads = q.shape[1]
    _prefill[num_heads, len(work.tiles)](
        q=q, **cache.kernel_arguments(), **block_readers(cache, tile.n, tma),
        page_table=tokens.page_table, tiles=work.tiles, out=out, sinks=sinks,
        **shape_arguments(q, cache, tokens, scale, window),
        BM=tile.m, BD=tile.k, BN=tile.n, TMA=tma,
        num_warps=tile.warps, num_stages=tile.stages, **dependent_launch(q.device),
    )  # fmt: skip


def prefill_attention_torch(
    q: Tensor,
    cache: Cache,
    tokens: Tokens,
    work: AttentionWork,
    scale: float,
    window: int | None,
    out: Tensor,
    sinks: Tensor | None = None,
) -> None:
    used = work.tiles[:, TILE_NUM_TOKENS.value] > 0
    slots = work.tiles[used, TILE_SLOT.value]
    attend_slots_torch(q, cache, tokens, slots, scale, window, out, sinks)


def attend_slots_torch(
    q: Tensor,
    cache: Cache,
    tokens: Tokens,
    slots: Tensor,
    scale: float,
    window: int | None,
    out: Tensor,
    sinks: Tensor | None = None,
    causal: bool = True,
) -> None:
    """Writes `out` for all tokens of the requests in `slots`.

    It takes nothing else from the work tables, so comparing it with the kernels checks their other columns too.
    """
    page_size = cache.shape[2]
    for slot in slots.unique().tolist():
        request_tokens = (tokens.slots == slot).nonzero()[:, 0]
        for chunk in request_tokens.split(1024):
            query_positions = tokens.positions[chunk, None]
            last_token = chunk[-1] if causal else request_tokens[-1]
            context_len = int(tokens.positions[last_token]) + 1
            max_distance = window or context_len
            kv_start = max(0, int(query_positions[0]) + 1 - max_distance)
            key_positions = torch.arange(kv_start, context_len, device=q.device)
            pages = tokens.page_table[slot, key_positions // page_size]
            offsets = key_positions % page_size
            k = load_heads_torch(cache.keys, cache.key_scales, pages, offsets)
            v = load_heads_torch(cache.values, cache.value_scales, pages, offsets)

            # Torch wants [1, heads, tokens, head_dim].
            queries = q[chunk].transpose(0, 1)[None]
            k = k.to(q.dtype).transpose(0, 1)[None]
            v = v.to(q.dtype).transpose(0, 1)[None]
            mask = key_positions > query_positions - max_distance
            if causal:
                mask &= key_positions <= query_positions
            if sinks is not None:  # A sink is one more key and value of zeros, whose score comes from the mask.
                k = F.pad(k, (0, 0, 0, 1))
                v = F.pad(v, (0, 0, 0, 1))
                key_bias = torch.where(mask, 0, -torch.inf).expand(len(sinks), -1, -1)
                sink_bias = sinks[:, None, None].expand(-1, len(chunk), 1)
                mask = torch.cat([key_bias, sink_bias], 2).to(q.dtype)
            result = F.scaled_dot_product_attention(queries, k, v, mask, scale=scale, enable_gqa=True)
            out[chunk] = result[0].transpose(0, 1)
