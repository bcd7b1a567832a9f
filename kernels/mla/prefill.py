"""Latent attention for chunks of prompts: first to what was cached before a chunk, then from there on to itself."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.attention.inner_loops import NO_SCORE, fold
from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.mla.decode import latent_tile
from hocket.kernels.mla.inner_loop import attend_latents, copy_engine_fits, latent_arguments
from hocket.kernels.mla.layer import MLAWeights, load_turned


@triton.jit
def _tile(tiles: tensor, tile: tensor, count: tensor) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Its four fields, and the position at which its chunk starts."""
    work, i = tiles + tile * 4, tl.arange(0, 256)
    row, position = tl.load(work + 1), tl.load(work + 2)
    cached = position + tl.zeros_like(i)
    for start in range(0, count, 256):
        others, listed = tiles + (start + i) * 4, start + i < count
        alike = (tl.load(others + 1, listed, 0) == row) & (tl.load(others + 3, listed, 0) > 0)
        cached = tl.where(alike, tl.minimum(cached, tl.load(others + 2, listed, 0)), cached)
    return tl.load(work), row, position, tl.load(work + 3), tl.min(cached)


@triton.jit(do_not_specialize=["tile_count"])
def _latent_prefix(
    q: tensor, up: tensor, angles: tensor, latents: tensor, ropes: tensor, scales: tensor,
    CODE: constexpr, SPAN: constexpr, latent_blocks: tensor, table: tensor, table_stride: tensor,
    tiles: tensor, tile_count: tensor, out: tensor, sums: tensor, q_stride: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    PAGE: constexpr, BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM queries of a tile, for one head, over all that was cached before their chunk."""
    BW: constexpr = min(BN, 32)  # rows of weights at a time: too few for Hopper's instruction and its swizzles
    head, skipped = (tl.program_id(0) % HEADS).to(tl.int64), tl.program_id(0) // HEADS * BM
    token, row, position, count, cached = _tile(tiles, tl.program_id(1), tile_count)
    await_inputs(PDL)
    if cached > 0 and skipped < count:
        m, w, up = skipped + tl.arange(0, BM)[:, None], tl.arange(0, BW), up + head * (NOPE + VALUE) * RANK
        live, tokens = m < count, (token + m).to(tl.int64)
        source, results = q + tokens * q_stride + head * (NOPE + ROPE), tokens * HEADS + head
        absorbed = tl.zeros((BM, block_of(RANK)), tl.float32)
        for start in range(0, NOPE, BW):
            queries = tl.load(source + start + w[None, :], live & (start + w[None, :] < NOPE), 0)
            weights = load_rows(up + (start + w[:, None]) * RANK, start + w[:, None] < NOPE, RANK)
            absorbed = tl.dot(queries, weights, absorbed, input_precision="ieee")
        turned = load_turned(source + NOPE, live, angles, position + m, ROPE, INTERLEAVED)
        mean, log = attend_latents(
            absorbed.to(turned.dtype), turned, latents, ropes, scales, CODE, SPAN, latent_blocks,
            table + row * table_stride, cached * 0, cached, scale, RANK, ROPE, PAGE, BN, SM,
        )  # fmt: skip
        tl.store(sums + results, log[:, None], live)
        for start in range(0, VALUE, BW):
            weights = load_rows(up + (NOPE + start + w[:, None]) * RANK, start + w[:, None] < VALUE, RANK)
            values = tl.dot(mean, tl.trans(weights), input_precision="ieee")
            tl.store(out + results * VALUE + start + w[None, :], values, live & (start + w[None, :] < VALUE))


@triton.jit
def _fold_expanded(
    q: tensor, turned: tensor, k: tensor, r: tensor, v: tensor, state: tl.tuple, start: tensor, places: tensor,
    masked: tensor, scale: tensor,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    scores = tl.dot(q, tl.trans(k), tl.dot(turned, tl.trans(r), input_precision="ieee"), input_precision="ieee")
    if masked:
        scores = tl.where(start + tl.arange(0, k.shape[0])[None, :] <= places, scores, float("-inf"))
    total, top, mass = fold(state, scores, v, scale)
    return total, top, mass


@triton.jit(do_not_specialize=["tile_count"])
def _latent_chunk(
    q: tensor, angles: tensor, expanded: tensor, fresh: tensor, key_blocks: tensor, rope_blocks: tensor,
    value_blocks: tensor, tiles: tensor, tile_count: tensor, out: tensor, sums: tensor, q_stride: tensor, scale: tensor,
    HEADS: constexpr, RANK: constexpr, NOPE: constexpr, ROPE: constexpr, VALUE: constexpr, INTERLEAVED: constexpr,
    BM: constexpr, BN: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: a tile of up to BM queries, for one head, over their own chunk."""
    token, _, position, count, cached = _tile(tiles, tl.program_id(1), tile_count)
    await_inputs(PDL)
    if count > 0:
        head, m, before = tl.program_id(0), tl.arange(0, BM), position - cached
        live, tokens, places = m[:, None] < count, (token + m).to(tl.int64), before + m[:, None]
        source, results = q + tokens[:, None] * q_stride + head * (NOPE + ROPE), tokens * HEADS + head
        queries = load_rows(source, live, NOPE)
        turned = load_turned(source + NOPE, live, angles, cached + places, ROPE, INTERLEAVED)
        total = load_rows(out + results[:, None] * VALUE, live & (cached > 0), VALUE).to(tl.float32)
        state = total, tl.load(sums + results, (m < count) & (cached > 0), NO_SCORE), tl.full((BM,), 1, tl.float32)
        first, column, whole, stop = token - before, head * (NOPE + VALUE), before * 0, before + count
        if key_blocks is not None:  # Only whole blocks, since the tokens after the chunk may hold NaN.
            whole = stop // BN * BN
            for start in range(0, whole, BN):
                k, r = key_blocks.load([first + start, column]), rope_blocks.load([first + start, RANK])
                v = value_blocks.load([first + start, column + NOPE])
                state = _fold_expanded(queries, turned, k, r, v, state, start, places, start + BN > before, scale)
        for start in tl.range(whole, stop, BN, num_stages=None if key_blocks is None else 1):
            seen = start + tl.arange(0, BN)[:, None]
            at = (first + seen).to(tl.int64)
            keys = expanded + at * (HEADS * (NOPE + VALUE)) + column
            k, v = load_rows(keys, seen < stop, NOPE), load_rows(keys + NOPE, seen < stop, VALUE)
            r = load_rows(fresh + at * (RANK + ROPE) + RANK, seen < stop, ROPE)
            state = _fold_expanded(queries, turned, k, r, v, state, start, places, True, scale)
        total, _top, mass = state
        d = tl.arange(0, block_of(VALUE))[None, :]
        tl.store(out + results[:, None] * VALUE + d, total * (1 / mass)[:, None], live & (d < VALUE))


def chunk_tile(queries: int, gpu_info: DeviceInfo) -> Tile:
    if queries == 128:
        return Tile(queries, 64, 0, 8, 3) if gpu_info.roomy else Tile(queries, 32, 0, 8, 2)
    return Tile(queries, 64, 0, 4, 2) if queries == 64 else Tile(queries, 16, 0, 4, 2)


def latent_prefill(
    q: Tensor, fresh: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork, out: Tensor
) -> None:
    """Writes `out` for the tokens of `work.tiles`. `fresh` has the step's latents and turned rope keys."""
    (heads, rank, nope, rope, value), gpu_info, launch = layer.sizes, device_info(q.device), dependent_launch(q.device)
    expanded, sums = fresh[:, :rank] @ layer.up.flatten(0, 1).T, q.new_empty(len(q), heads, dtype=torch.float32)
    scale, tile = layer.scale * math.log2(math.e), latent_tile(work.tile_tokens, cache, gpu_info)
    both = work.tiles, len(work.tiles), out, sums, q.stride(0), scale, *layer.sizes, layer.interleaved
    _latent_prefix[heads * triton.cdiv(work.tile_tokens, tile.m), len(work.tiles)](
        q, layer.up, layer.angles, *latent_arguments(cache, tile), tokens.page_table, tokens.page_table.stride(0),
        *both, cache.shape[2], tile.m, tile.n, gpu_info.capability,
        num_warps=tile.warps, num_stages=tile.stages, **launch,
    )  # fmt: skip
    tile, tma = chunk_tile(work.tile_tokens, gpu_info), copy_engine_fits(q, rank, nope, rope, value)
    sides = (expanded, nope), (fresh, rope), (expanded, value)
    blocks = (TensorDescriptor.from_tensor(x, [tile.n, size]) if tma else None for x, size in sides)
    _latent_chunk[heads, len(work.tiles)](
        q, layer.angles, expanded, fresh, *blocks, *both, tile.m, tile.n,
        num_warps=tile.warps, num_stages=tile.stages, **launch,
    )  # fmt: skip
