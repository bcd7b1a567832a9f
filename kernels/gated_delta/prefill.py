"""The gated delta rule over chunks of prompts, a block of tokens at a time.

Token i fades the memory S, then adds `w_i k_i^T` to it, where `w_i = strength_i (v_i - S k_i)`. Within a block the
writes w depend on each other through a triangular system that S has no part in. So all blocks invert theirs at once,
and what remains in sequence is a few products a block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.gated_delta.inputs import convolve_chunks, gates, part_of
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, State, sizes_of
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.layout import Tokens


@triton.jit
def _inverse(lower: tensor, BM: constexpr) -> tensor:
    """Of the identity plus what `lower` has below its diagonal, by joining diagonal blocks in pairs.

    A series in powers of `lower` would take as many products, but its terms grow huge where keys repeat.
    """
    i, j = tl.arange(0, BM)[:, None], tl.arange(0, BM)[None, :]
    apart = tl.where(i >= j, i ^ j, BM)
    inverse = tl.where(apart == 1, -lower, (apart == 0).to(lower.dtype))
    for level in tl.static_range(1, BM.bit_length() - 1):
        joints = tl.where(apart >> level == 1, -lower, 0)
        half = tl.dot(inverse, joints, input_precision="ieee").to(lower.dtype)
        inverse += tl.dot(half, inverse, input_precision="ieee").to(lower.dtype)
    return inverse


@triton.jit(do_not_specialize=["room"])
def _solve(
    x: tensor, rates: tensor, mixed: tensor, tiles: tensor, squares: tensor, fades: tensor, room: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr, CHANNELS: constexpr, COLUMNS: constexpr,
    WIDTH: constexpr, BM: constexpr, BK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one block of a tile, for one value head."""
    head, m, d = tl.program_id(0), tl.arange(0, BM), tl.arange(0, BK)[None, :]
    token, _, _, count = part_of(tiles, tl.program_id(2), tl.program_id(1) * BM)
    await_inputs(PDL)
    if count > 0:
        i, j = m[:, None], m[None, :]
        queries = mixed + token * CHANNELS + head // (HEADS // KEY_HEADS) * K + (i * CHANNELS + d)
        q, k = tl.load(queries, (i < count) & (d < K), 0), tl.load(queries + KEY_HEADS * K, (i < count) & (d < K), 0)
        strength, decay = gates(x + (token + m + 1) * COLUMNS - 2 * HEADS + head, m < count, rates + head, HEADS)
        # After a strong decay, one float32 would lose the differences between the sums.
        logs = tl.cumsum(decay.to(tl.float64), 0)
        high = logs.to(tl.float32)
        low, rest = (logs - high).to(tl.float32), (tl.sum(decay.to(tl.float64)) - logs).to(tl.float32)
        at = head * room.to(tl.int64) + token
        tl.store(fades + (at + m) * 2, tl.exp(high), m < count)
        tl.store(fades + (at + m) * 2 + 1, tl.exp(rest), m < count)
        between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        between = tl.exp(tl.where(i >= j, between, -float("inf")))
        results = squares + at * (2 * BM) + (i * (2 * BM) + j)
        tl.store(results + BM, tl.dot(q, tl.trans(k), input_precision="ieee") * between, i < count)
        lower = tl.dot(k, tl.trans(k), input_precision="ieee") * between * strength[:, None]
        # Nothing in the system or its inverse is large, so float16 serves bfloat16 too, with three more bits.
        inverse = _inverse(lower if k.dtype == tl.float32 else lower.to(tl.float16), BM)
        tl.store(results, inverse * strength[None, :], i < count)


@triton.jit
def _chunk(tiles: tensor, listed: tensor, rows: tensor, which: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """The same as a tile has, for a whole chunk. Past the last chunk there are no tokens."""
    seen, found, length = 0, -1, 0
    for start in range(0, listed, 128):
        t = start + tl.arange(0, 128)
        used = tl.load(tiles + t * 4 + 3, t < listed, 0) > 0
        firsts, owners = tl.load(tiles + t * 4, used, 0), tl.load(tiles + t * 4 + 1, used, -1)
        opens = (tl.load(rows + firsts - 1, firsts > 0, -1) != owners).to(tl.int32)
        found = tl.maximum(found, tl.max(tl.where((opens > 0) & (seen + tl.cumsum(opens, 0) == which + 1), t, -1)))
        seen += tl.sum(opens)
    token, row, position, _ = part_of(tiles, tl.maximum(found, 0), 0)
    for start in range(0, tl.where(found < 0, 0, listed), 128):
        t = start + tl.arange(0, 128)
        length += tl.sum(tl.load(tiles + t * 4 + 3, tl.load(tiles + t * 4 + 1, t < listed, -1) == row, 0))
    return token, row, position, length


@triton.jit(do_not_specialize=["listed", "room"])
def _scan(
    mixed: tensor, squares: tensor, fades: tensor, memory: tensor, rows: tensor, tiles: tensor, out: tensor,
    listed: tensor, room: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr, CHANNELS: constexpr, COLUMNS: constexpr,
    WIDTH: constexpr, BM: constexpr, BV: constexpr, BK: constexpr, STAGES: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BV rows of one head's memory, through one chunk after another.

    Tokens are columns, so each product's result is the next one's left side, which stays in registers.
    """
    head, which = tl.program_id(1), tl.program_id(2)
    m, d, e = tl.arange(0, BM), tl.arange(0, BK)[None, :], tl.program_id(0) * BV + tl.arange(0, BV)[:, None]
    i, j, f = m[:, None], m[None, :], tl.program_id(0) * BV + tl.arange(0, BV)[None, :]
    first, row, position, length = _chunk(tiles, listed, rows, which)
    await_inputs(PDL)
    while length > 0:
        slot, held = memory + (row * HEADS + head) * (V * K) + (e * K + d), (e < V) & (d < K)
        state = tl.load(slot, held & (position > 0), 0)
        for start in tl.range(0, length, BM, num_stages=STAGES):
            token, count = first + start, length - start
            at, inputs = head * room.to(tl.int64) + token, mixed + token * CHANNELS
            queries, live = inputs + head // (HEADS // KEY_HEADS) * K + (i * CHANNELS + d), (i < count) & (d < K)
            q, k = tl.load(queries, live, 0), tl.load(queries + KEY_HEADS * K, live, 0)
            v = tl.load(inputs + 2 * KEY_HEADS * K + head * V + (i * CHANNELS + f), (i < count) & (f < V), 0)
            square = squares + at * (2 * BM) + (i * (2 * BM) + j)
            inverse, scores = tl.load(square, i < count, 0), tl.load(square + BM, i < count, 0)
            since, until = tl.split(tl.load(fades + at * 2 + (i * 2 + tl.arange(0, 2)[None, :]), i < count, 0))
            kept = tl.load(fades + (at + tl.minimum(count, BM) - 1) * 2)
            rounded = state.to(k.dtype)
            wrong = tl.dot(rounded, tl.trans(k), input_precision="ieee") * -since[None, :]
            read = tl.dot(rounded, tl.trans(q), input_precision="ieee") * since[None, :]
            # Unlike a sum, a product takes `v` straight from shared memory.
            writes = tl.dot(tl.trans(v), tl.trans(inverse), input_precision="ieee")
            writes = tl.dot(wrong.to(k.dtype), tl.trans(inverse), writes, input_precision="ieee")
            state = tl.dot((writes * until[None, :]).to(k.dtype), k, state * kept, input_precision="ieee")
            read = tl.dot(writes.to(k.dtype), tl.trans(scores), read, input_precision="ieee")
            tl.store(out + (token * HEADS + head) * V + (j * (HEADS * V) + e), read, (j < count) & (e < V))
        tl.store(slot, state, held)
        which += tl.num_programs(2)
        first, row, position, length = _chunk(tiles, listed, rows, which)


def scan_tile(tile_tokens: int, key: int, value: int, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    """m tokens in a block, and n rows of a memory in a program."""
    n, k = (max(16, triton.next_power_of_2(size)) for size in (value, key))
    if k * itemsize > 256:
        return Tile(16, 16, k, 4, 1)
    if itemsize > 2:
        return Tile(min(tile_tokens, 32), min(n, 32), k, 4, 1)
    return Tile(min(tile_tokens, 64), min(n, 64 if gpu_info.roomy else 32), k, 4, 3 if gpu_info.roomy else 2)


def prefill_delta(
    x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork, out: Tensor
) -> None:
    """Writes `out` for the tokens of `work.tiles`, before its norm, and advances their memories."""
    if not len(work.tiles):
        return
    sizes, gpu_info, launch = sizes_of(layer, state), device_info(x.device), dependent_launch(x.device)
    tile = scan_tile(work.tile_tokens, sizes.key, sizes.value, x.itemsize, gpu_info)
    mixed = convolve_chunks(x, layer, state, tokens, work)
    # A token's row of its block's two matrices: from errors to writes, and from writes to results.
    squares = x.new_empty(sizes.heads, len(x), 2, tile.m)
    # What is kept of a memory from the block's start through the token, and from there to the block's end.
    fades = x.new_empty(sizes.heads, len(x), 2, dtype=torch.float32)
    _solve[sizes.heads, work.tile_tokens // tile.m, len(work.tiles)](
        x, layer.rates, mixed, work.tiles, squares, fades, len(x), *sizes, tile.m, tile.k, **launch
    )
    slices = triton.cdiv(sizes.value, tile.n)
    at_once = min(len(work.tiles), triton.cdiv(gpu_info.multiprocessors, slices * sizes.heads))
    _scan[slices, sizes.heads, at_once](
        mixed, squares, fades, state.memory, tokens.slots, work.tiles, out, len(work.tiles), len(x),
        *sizes, tile.m, tile.n, tile.k, tile.stages, num_warps=tile.warps, **launch,
    )  # fmt: skip
