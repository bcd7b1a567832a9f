"""The gated delta rule over chunks of prompts, a block of tokens at a time.

Token i decays the recurrent state S, then adds `w_i k_i^T` to it, where its write is `w_i = beta_i (v_i - S k_i)`.
Within a block, the writes depend on each other through a triangular system that S has no part in. So `_solve` inverts
the systems of all blocks at once, and what `_scan` must do in sequence is a few products for each block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import TILE_COLUMNS, TILE_NUM_TOKENS, TILE_SLOT, TILE_TOKEN, AttentionWork
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.gated_delta.inputs import convolve_chunks, load_gates, load_tile
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, State, sizes_of
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.kv_cache.layout import Tokens


@triton.jit
def _invert_unit_lower(lower: tensor, BM: constexpr) -> tensor:
    """Inverts the identity plus what `lower` has below its diagonal, by joining diagonal blocks in pairs.

    A series in powers of `lower` would take as many products, but its terms grow huge where keys repeat.
    """
    i = tl.arange(0, BM)[:, None]
    j = tl.arange(0, BM)[None, :]
    # The highest bit in which i and j differ is the level at which their diagonal blocks are joined.
    differing_bits = tl.where(i >= j, i ^ j, BM)
    inverse = tl.where(differing_bits == 1, -lower, (differing_bits == 0).to(lower.dtype))
    for level in tl.static_range(1, BM.bit_length() - 1):
        off_diagonal = tl.where((differing_bits >> level) == 1, -lower, 0)
        left = tl.dot(inverse, off_diagonal, input_precision="ieee").to(lower.dtype)
        inverse += tl.dot(left, inverse, input_precision="ieee").to(lower.dtype)
    return inverse


@triton.jit(do_not_specialize=["step_tokens"])
def _solve(
    x: tensor, rates: tensor, qkv: tensor, tiles: tensor,
    # The results, whose layouts `prefill_delta` describes.
    matrices: tensor, decays: tensor, step_tokens: tensor,
    # From `GatedDeltaSizes`.
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr,
    CHANNELS: constexpr, INPUT_SIZE: constexpr, CONV_SIZE: constexpr,
    # A block has BM tokens and BK key channels.
    BM: constexpr, BK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one block of a tile, for one value head."""
    head = tl.program_id(0)
    offsets = tl.arange(0, BM)
    key_dims = tl.arange(0, BK)[None, :]
    token, _, _, num_tokens = load_tile(tiles, tl.program_id(2), tl.program_id(1) * BM)
    await_inputs(PDL)

    if num_tokens > 0:
        i = offsets[:, None]
        j = offsets[None, :]
        q_pointers = qkv + token * CHANNELS + head // (HEADS // KEY_HEADS) * K + (i * CHANNELS + key_dims)
        mask = (i < num_tokens) & (key_dims < K)
        q = tl.load(q_pointers, mask, 0)
        k = tl.load(q_pointers + KEY_HEADS * K, mask, 0)
        b_pointers = x + (token + offsets + 1) * INPUT_SIZE - 2 * HEADS + head
        beta, log_decay = load_gates(b_pointers, offsets < num_tokens, rates + head, HEADS)

        # After a strong decay, one float32 would lose the differences between the sums, so each is kept as two.
        cumulative = tl.cumsum(log_decay.to(tl.float64), 0)
        high = cumulative.to(tl.float32)
        low = (cumulative - high).to(tl.float32)
        until_end = (tl.sum(log_decay.to(tl.float64)) - cumulative).to(tl.float32)
        first_row = head * step_tokens.to(tl.int64) + token
        tl.store(decays + (first_row + offsets) * 2, tl.exp(high), offsets < num_tokens)
        tl.store(decays + (first_row + offsets) * 2 + 1, tl.exp(until_end), offsets < num_tokens)
        log_between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        decay_between = tl.exp(tl.where(i >= j, log_between, -float("inf")))

        matrix_pointers = matrices + first_row * (2 * BM) + (i * (2 * BM) + j)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * decay_between
        tl.store(matrix_pointers + BM, scores, i < num_tokens)
        system = tl.dot(k, tl.trans(k), input_precision="ieee") * decay_between * beta[:, None]
        # Nothing in the system or its inverse is large, so float16 serves bfloat16 too, with three more bits.
        inverse = _invert_unit_lower(system if k.dtype == tl.float32 else system.to(tl.float16), BM)
        tl.store(matrix_pointers, inverse * beta[None, :], i < num_tokens)


@triton.jit
def _load_chunk(
    tiles: tensor, num_tiles: tensor, slots: tensor, chunk: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns the first token, slot, first position and length of the step's chunk of that index.

    Past the last chunk, the length is 0.
    """
    BLOCK: constexpr = 128
    chunks_before = 0
    first_tile = -1
    length = 0
    # Find the tile that opens the chunk. A tile opens one if the token before it belongs to another request.
    for start in range(0, num_tiles, BLOCK):
        tile = start + tl.arange(0, BLOCK)
        work = tiles + tile * TILE_COLUMNS
        used = tl.load(work + TILE_NUM_TOKENS, tile < num_tiles, 0) > 0
        tile_tokens = tl.load(work + TILE_TOKEN, used, 0)
        tile_slots = tl.load(work + TILE_SLOT, used, -1)
        previous_slots = tl.load(slots + tile_tokens - 1, tile_tokens > 0, -1)
        opens = (previous_slots != tile_slots).to(tl.int32)
        opens_wanted = (opens > 0) & (chunks_before + tl.cumsum(opens, 0) == chunk + 1)
        first_tile = tl.maximum(first_tile, tl.max(tl.where(opens_wanted, tile, -1)))
        chunks_before += tl.sum(opens)
    token, slot, position, _ = load_tile(tiles, tl.maximum(first_tile, 0), 0)

    # Add up the tokens of all the request's tiles.
    for start in range(0, tl.where(first_tile < 0, 0, num_tiles), BLOCK):
        tile = start + tl.arange(0, BLOCK)
        work = tiles + tile * TILE_COLUMNS
        same_slot = tl.load(work + TILE_SLOT, tile < num_tiles, -1) == slot
        length += tl.sum(tl.load(work + TILE_NUM_TOKENS, same_slot, 0))
    return token, slot, position, length


@triton.jit(do_not_specialize=["num_tiles", "step_tokens"])
def _scan(
    # The results of `_convolve` and `_solve`.
    qkv: tensor, matrices: tensor, decays: tensor,
    recurrent_state: tensor, slots: tensor, tiles: tensor, out: tensor, num_tiles: tensor, step_tokens: tensor,
    # From `GatedDeltaSizes`.
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr,
    CHANNELS: constexpr, INPUT_SIZE: constexpr, CONV_SIZE: constexpr,
    # A block has BM tokens, BV value channels and BK key channels.
    BM: constexpr, BV: constexpr, BK: constexpr, STAGES: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BV rows of one head's recurrent state, through one chunk after another.

    Tokens are columns, so each product's result is the next one's left operand, which stays in registers.
    """
    head = tl.program_id(1)
    chunk = tl.program_id(2)
    offsets = tl.arange(0, BM)
    key_dims = tl.arange(0, BK)[None, :]
    value_rows = tl.program_id(0) * BV + tl.arange(0, BV)[:, None]
    i = offsets[:, None]
    j = offsets[None, :]
    value_columns = tl.program_id(0) * BV + tl.arange(0, BV)[None, :]
    first_token, slot, position, length = _load_chunk(tiles, num_tiles, slots, chunk)
    await_inputs(PDL)

    while length > 0:
        state_pointers = recurrent_state + (slot * HEADS + head) * (V * K) + (value_rows * K + key_dims)
        state_mask = (value_rows < V) & (key_dims < K)
        state = tl.load(state_pointers, state_mask & (position > 0), 0)  # [BV, BK]
        for start in tl.range(0, length, BM, num_stages=STAGES):
            token = first_token + start
            remaining = length - start
            first_row = head * step_tokens.to(tl.int64) + token
            inputs = qkv + token * CHANNELS
            q_pointers = inputs + head // (HEADS // KEY_HEADS) * K + (i * CHANNELS + key_dims)
            is_token = i < remaining
            key_mask = is_token & (key_dims < K)
            q = tl.load(q_pointers, key_mask, 0)
            k = tl.load(q_pointers + KEY_HEADS * K, key_mask, 0)
            v_pointers = inputs + 2 * KEY_HEADS * K + head * V + (i * CHANNELS + value_columns)
            v = tl.load(v_pointers, is_token & (value_columns < V), 0)

            matrix_pointers = matrices + first_row * (2 * BM) + (i * (2 * BM) + j)
            inverse = tl.load(matrix_pointers, is_token, 0)
            scores = tl.load(matrix_pointers + BM, is_token, 0)
            decay_pairs = tl.load(decays + first_row * 2 + (i * 2 + tl.arange(0, 2)[None, :]), is_token, 0)
            decay_since_start, decay_until_end = tl.split(decay_pairs)
            block_decay = tl.load(decays + (first_row + tl.minimum(remaining, BM) - 1) * 2)

            # What the state at the block's start gives for each key, negated, and for each query.
            old_state = state.to(k.dtype)
            negated_prediction = tl.dot(old_state, tl.trans(k), input_precision="ieee") * -decay_since_start[None, :]
            result = tl.dot(old_state, tl.trans(q), input_precision="ieee") * decay_since_start[None, :]
            # `v` gets a product of its own, which takes it straight from shared memory, as a sum would not.
            writes = tl.dot(tl.trans(v), tl.trans(inverse), input_precision="ieee")
            writes = tl.dot(negated_prediction.to(k.dtype), tl.trans(inverse), writes, input_precision="ieee")
            decayed_writes = (writes * decay_until_end[None, :]).to(k.dtype)
            state = tl.dot(decayed_writes, k, state * block_decay, input_precision="ieee")
            result = tl.dot(writes.to(k.dtype), tl.trans(scores), result, input_precision="ieee")
            out_pointers = out + (token * HEADS + head) * V + (j * (HEADS * V) + value_rows)
            tl.store(out_pointers, result, (j < remaining) & (value_rows < V))
        tl.store(state_pointers, state, state_mask)
        chunk += tl.num_programs(2)
        first_token, slot, position, length = _load_chunk(tiles, num_tiles, slots, chunk)


def scan_tile(tile_tokens: int, key_dim: int, value_dim: int, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    """Chooses `m` tokens in a block, by `n` rows of a recurrent state, by `k` key channels."""
    value_channels = max(16, triton.next_power_of_2(value_dim))
    key_channels = max(16, triton.next_power_of_2(key_dim))
    if key_channels * itemsize > 256:
        return Tile(m=16, n=16, k=key_channels, warps=4, stages=1)
    if itemsize > 2:
        return Tile(m=min(tile_tokens, 32), n=min(value_channels, 32), k=key_channels, warps=4, stages=1)
    if gpu_info.roomy:
        return Tile(m=min(tile_tokens, 64), n=min(value_channels, 64), k=key_channels, warps=4, stages=3)
    return Tile(m=min(tile_tokens, 64), n=min(value_channels, 32), k=key_channels, warps=4, stages=2)


def prefill_delta(
    x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork, out: Tensor
) -> None:
    """Writes `out` for the tokens of `work.tiles`, before its norm, and advances their recurrent states."""
    num_tiles = len(work.tiles)
    if not num_tiles:
        return
    sizes = sizes_of(layer, state)
    gpu_info = device_info(x.device)
    tile = scan_tile(work.tile_tokens, sizes.key_dim, sizes.value_dim, x.itemsize, gpu_info)
    qkv = convolve_chunks(x, layer, state, tokens, work)
    # Each token has its row of its block's two matrices: the one from errors to writes, and from writes to results.
    matrices = x.new_empty(sizes.value_heads, len(x), 2, tile.m)
    # Each token has two decays: from the block's start through the token, and from there to the block's end.
    decays = x.new_empty(sizes.value_heads, len(x), 2, dtype=torch.float32)
    common = dict(
        qkv=qkv, matrices=matrices, decays=decays, step_tokens=len(x), tiles=work.tiles,
        **sizes.kernel_arguments(), BM=tile.m, BK=tile.k, **dependent_launch(x.device),
    )  # fmt: skip
    _solve[sizes.value_heads, work.tile_tokens // tile.m, num_tiles](**common, x=x, rates=layer.rates)

    row_blocks = triton.cdiv(sizes.value_dim, tile.n)
    chunks_at_once = min(num_tiles, triton.cdiv(gpu_info.multiprocessors, row_blocks * sizes.value_heads))
    _scan[row_blocks, sizes.value_heads, chunks_at_once](
        **common, recurrent_state=state.recurrent, slots=tokens.slots, num_tiles=num_tiles, out=out,
        BV=tile.n, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
