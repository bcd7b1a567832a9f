"""MLA for chunks of prompts, in two kernels.

`_latent_prefix` attends to what was cached before a chunk, with absorbed queries. `_latent_chunk` continues from that
result over the chunk itself, with expanded keys and values.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.attention.inner_loops import NO_SCORE, fold_block
from hocket.kernels.attention.work import (
    TILE_COLUMNS,
    TILE_NUM_TOKENS,
    TILE_POSITION,
    TILE_SLOT,
    TILE_TOKEN,
    AttentionWork,
)
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.mla.decode import latent_tile
from hocket.kernels.mla.inner_loop import attend_latents, latent_arguments, tma_fits
from hocket.kernels.mla.layer import MLAWeights, load_with_rope


@triton.jit
def _load_tile(tiles: tensor, tile: tensor, num_tiles: tensor) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Returns a tile's four columns, and how many tokens were cached before its chunk.

    That number is the least position among all tiles of the same request.
    """
    BLOCK: constexpr = 256
    work = tiles + tile * TILE_COLUMNS
    offsets = tl.arange(0, BLOCK)
    slot = tl.load(work + TILE_SLOT)
    position = tl.load(work + TILE_POSITION)
    least = position + tl.zeros_like(offsets)
    for start in range(0, num_tiles, BLOCK):
        others = tiles + (start + offsets) * TILE_COLUMNS
        in_table = start + offsets < num_tiles
        same_slot = tl.load(others + TILE_SLOT, in_table, 0) == slot
        same_chunk = same_slot & (tl.load(others + TILE_NUM_TOKENS, in_table, 0) > 0)
        positions = tl.load(others + TILE_POSITION, in_table, 0)
        least = tl.where(same_chunk, tl.minimum(least, positions), least)
    token = tl.load(work + TILE_TOKEN)
    num_tokens = tl.load(work + TILE_NUM_TOKENS)
    return token, slot, position, num_tokens, tl.min(least)


@triton.jit(do_not_specialize=["num_tiles"])
def _latent_prefix(
    q: tensor, up: tensor, angles: tensor,
    # The cache, from `latent_arguments`.
    latents: tensor, ropes: tensor, scales: tensor, CODE: constexpr, SPAN: constexpr, PAGE_SIZE: constexpr,
    latent_blocks: tensor,
    # The work and the results.
    page_table: tensor, table_stride: tensor, tiles: tensor, num_tiles: tensor, out: tensor, prefix_lse: tensor,
    q_stride: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    # A block has BM queries and BN keys.
    BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM queries of a tile, for one head, over all that was cached before their chunk."""
    # So many rows of `up` are read at a time. They are too few for Hopper's instruction, which avoids its swizzles.
    BW: constexpr = min(BN, 32)
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    first_row = tl.program_id(0) // HEADS * BM
    token, slot, position, num_tokens, num_cached = _load_tile(tiles, tl.program_id(1), num_tiles)
    await_inputs(PDL)

    if num_cached > 0 and first_row < num_tokens:
        rows = first_row + tl.arange(0, BM)[:, None]
        offsets = tl.arange(0, BW)
        head_up = up + head * (NOPE + VALUE) * RANK
        is_query = rows < num_tokens
        tokens = (token + rows).to(tl.int64)
        q_rows = q + tokens * q_stride + head * (NOPE + ROPE)
        out_rows = tokens * HEADS + head

        # Absorb the keys' weights into the queries.
        absorbed = tl.zeros((BM, block_of(RANK)), tl.float32)
        for start in range(0, NOPE, BW):
            q_nope = tl.load(q_rows + start + offsets[None, :], is_query & (start + offsets[None, :] < NOPE), 0)
            up_rows = start + offsets[:, None]
            weights = load_rows(head_up + up_rows * RANK, up_rows < NOPE, RANK)
            absorbed = tl.dot(q_nope, weights, absorbed, input_precision="ieee")
        q_rope = load_with_rope(q_rows + NOPE, is_query, angles, position + rows, ROPE, INTERLEAVED)
        q_latent = absorbed.to(q_rope.dtype)

        mean, lse = attend_latents(
            q_latent, q_rope,
            latents=latents, ropes=ropes, scales=scales, CODE=CODE, SPAN=SPAN, latent_blocks=latent_blocks,
            pages=page_table + slot * table_stride, kv_start=num_cached * 0, kv_end=num_cached,
            scale=scale, RANK=RANK, ROPE=ROPE, PAGE_SIZE=PAGE_SIZE, BN=BN, SM=SM,
        )  # fmt: skip
        tl.store(prefix_lse + out_rows, lse[:, None], is_query)

        # Make values of the weighted means.
        for start in range(0, VALUE, BW):
            weight_rows = head_up + (NOPE + start + offsets[:, None]) * RANK
            weights = load_rows(weight_rows, start + offsets[:, None] < VALUE, RANK)
            values = tl.dot(mean, tl.trans(weights), input_precision="ieee")
            out_pointers = out + out_rows * VALUE + start + offsets[None, :]
            tl.store(out_pointers, values, is_query & (start + offsets[None, :] < VALUE))


@triton.jit
def _fold_expanded(
    q_nope: tensor, q_rope: tensor, k_nope: tensor, k_rope: tensor, v: tensor, state: tl.tuple,
    first_key: tensor, query_offsets: tensor, masked: tensor, scale: tensor,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Folds a block of expanded keys and values into `state`. Keys and queries count from the start of the chunk."""
    k_nope = tl.trans(k_nope)
    scores = tl.dot(q_rope, tl.trans(k_rope), input_precision="ieee")
    scores = tl.dot(q_nope, k_nope, scores, input_precision="ieee")
    if masked:
        key_offsets = first_key + tl.arange(0, v.shape[0])[None, :]
        scores = tl.where(key_offsets <= query_offsets, scores, float("-inf"))
    acc, row_max, row_sum = fold_block(state, scores, v, scale)
    return acc, row_max, row_sum


@triton.jit(do_not_specialize=["num_tiles"])
def _latent_chunk(
    q: tensor, angles: tensor,
    # The step's keys and values. With TMA, they also come as descriptors, which are None otherwise.
    expanded: tensor, new_kv: tensor, key_blocks: tensor, rope_blocks: tensor, value_blocks: tensor,
    # The work and the results, which `_latent_prefix` has begun.
    tiles: tensor, num_tiles: tensor, out: tensor, prefix_lse: tensor,
    q_stride: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    # A block has BM queries and BN keys.
    BM: constexpr, BN: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: a tile of up to BM queries, for one head, over their own chunk."""
    token, _, position, num_tokens, num_cached = _load_tile(tiles, tl.program_id(1), num_tiles)
    await_inputs(PDL)

    if num_tokens > 0:
        head = tl.program_id(0)
        rows = tl.arange(0, BM)
        tile_offset = position - num_cached  # from the start of the chunk
        is_query = rows[:, None] < num_tokens
        tokens = (token + rows).to(tl.int64)
        query_offsets = tile_offset + rows[:, None]
        q_rows = q + tokens[:, None] * q_stride + head * (NOPE + ROPE)
        out_rows = tokens * HEADS + head
        q_nope = load_rows(q_rows, is_query, NOPE)
        q_rope = load_with_rope(q_rows + NOPE, is_query, angles, num_cached + query_offsets, ROPE, INTERLEAVED)

        # The prefix's result is normalized, so it is a softmax state whose maximum is its lse and whose sum is 1.
        acc = load_rows(out + out_rows[:, None] * VALUE, is_query & (num_cached > 0), VALUE).to(tl.float32)
        row_max = tl.load(prefix_lse + out_rows, (rows < num_tokens) & (num_cached > 0), NO_SCORE)
        state = (acc, row_max, tl.full((BM,), 1, tl.float32))

        chunk_token = token - tile_offset
        column = head * (NOPE + VALUE)
        tma_end = tile_offset * 0
        kv_end = tile_offset + num_tokens
        if key_blocks is not None:  # TMA reads only full blocks, since the tokens after the chunk may hold NaN.
            tma_end = kv_end // BN * BN
            for start in range(0, tma_end, BN):
                k_nope = key_blocks.load([chunk_token + start, column])
                k_rope = rope_blocks.load([chunk_token + start, RANK])
                v = value_blocks.load([chunk_token + start, column + NOPE])
                masked = start + BN > tile_offset
                state = _fold_expanded(q_nope, q_rope, k_nope, k_rope, v, state, start, query_offsets, masked, scale)
        for start in tl.range(tma_end, kv_end, BN, num_stages=None if key_blocks is None else 1):
            key_offsets = start + tl.arange(0, BN)[:, None]
            key_tokens = (chunk_token + key_offsets).to(tl.int64)
            key_rows = expanded + key_tokens * (HEADS * (NOPE + VALUE)) + column
            is_key = key_offsets < kv_end
            k_nope = load_rows(key_rows, is_key, NOPE)
            v = load_rows(key_rows + NOPE, is_key, VALUE)
            k_rope = load_rows(new_kv + key_tokens * (RANK + ROPE) + RANK, is_key, ROPE)
            state = _fold_expanded(q_nope, q_rope, k_nope, k_rope, v, state, start, query_offsets, True, scale)

        acc, row_max, row_sum = state
        dims = tl.arange(0, block_of(VALUE))[None, :]
        tl.store(out + out_rows[:, None] * VALUE + dims, acc * (1 / row_sum)[:, None], is_query & (dims < VALUE))


def chunk_tile(num_queries: int, gpu_info: DeviceInfo) -> Tile:
    """Chooses `m` queries by `n` keys for `_latent_chunk`."""
    if num_queries == 128 and gpu_info.roomy:
        return Tile(m=num_queries, n=64, k=0, warps=8, stages=3)
    if num_queries == 128:
        return Tile(m=num_queries, n=32, k=0, warps=8, stages=2)
    return Tile(m=num_queries, n=64 if num_queries == 64 else 16, k=0, warps=4, stages=2)


def latent_prefill(
    q: Tensor, new_kv: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork, out: Tensor
) -> None:
    """Writes `out` for the tokens of `work.tiles`. `new_kv` has the step's normalized latents and its RoPE keys."""
    num_heads, rank, nope_dim, rope_dim, value_dim = layer.sizes
    gpu_info = device_info(q.device)
    expanded = new_kv[:, :rank] @ layer.up.flatten(0, 1).T  # [tokens, heads * (nope_dim + value_dim)]
    prefix_lse = q.new_empty(len(q), num_heads, dtype=torch.float32)
    common = dict(
        q=q, q_stride=q.stride(0), angles=layer.angles, scale=layer.scale * math.log2(math.e),
        tiles=work.tiles, num_tiles=len(work.tiles), out=out, prefix_lse=prefix_lse,
        **layer.size_arguments(), INTERLEAVED=layer.interleaved, **dependent_launch(q.device),
    )  # fmt: skip

    tile = latent_tile(work.tile_tokens, cache, gpu_info)
    _latent_prefix[num_heads * triton.cdiv(work.tile_tokens, tile.m), len(work.tiles)](
        **common, up=layer.up, **latent_arguments(cache, tile),
        page_table=tokens.page_table, table_stride=tokens.page_table.stride(0),
        BM=tile.m, BN=tile.n, SM=gpu_info.capability, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip

    tile = chunk_tile(work.tile_tokens, gpu_info)
    key_blocks = rope_blocks = value_blocks = None
    if tma_fits(q, rank, nope_dim, rope_dim, value_dim):
        key_blocks = TensorDescriptor.from_tensor(expanded, [tile.n, nope_dim])
        rope_blocks = TensorDescriptor.from_tensor(new_kv, [tile.n, rope_dim])
        value_blocks = TensorDescriptor.from_tensor(expanded, [tile.n, value_dim])
    _latent_chunk[num_heads, len(work.tiles)](
        **common, expanded=expanded, new_kv=new_kv,
        key_blocks=key_blocks, rope_blocks=rope_blocks, value_blocks=value_blocks,
        BM=tile.m, BN=tile.n, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
