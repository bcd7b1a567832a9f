"""What the gated delta rule takes from a layer's input: convolved queries, keys and values, and two gates."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import (
    TILE_COLUMNS,
    TILE_NUM_TOKENS,
    TILE_POSITION,
    TILE_SLOT,
    TILE_TOKEN,
    AttentionWork,
)
from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, State, sizes_of
from hocket.kernels.kv_cache.layout import Tokens

_BLOCK_TOKENS = 32


@triton.jit
def load_gates(b: tensor, mask: tensor, rates: tensor, HEADS: constexpr) -> tuple[tensor, tensor]:
    """Returns beta and the logarithm of the decay, both 0 outside the mask. `b` and `rates` point at one head's."""
    beta = tl.sigmoid(tl.load(b, mask, 0).to(tl.float32))
    a = tl.load(b + HEADS, mask, 0).to(tl.float32)
    dt = a + tl.load(rates + HEADS)
    softplus = tl.maximum(dt, 0) + tl.log(1 + tl.exp(-tl.abs(dt)))
    beta = tl.where(mask, beta, 0)
    log_decay = tl.where(mask, -tl.exp(tl.load(rates)) * softplus, 0)
    return beta, log_decay


@triton.jit
def inverse_l2_norm(sum_of_squares: tensor) -> tensor:
    return tl.rsqrt(sum_of_squares + 1e-6)


@triton.jit
def load_tile(tiles: tensor, tile: tensor, skipped: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns the four columns of a tile, without its first `skipped` tokens."""
    work = tiles + tile * TILE_COLUMNS
    token = tl.load(work + TILE_TOKEN).to(tl.int64) + skipped
    slot = tl.load(work + TILE_SLOT).to(tl.int64)
    position = tl.load(work + TILE_POSITION) + skipped
    num_tokens = tl.load(work + TILE_NUM_TOKENS) - skipped
    return token, slot, position, num_tokens


@triton.jit
def _convolve_block(
    x: tensor, conv_weight: tensor, conv_state: tensor,
    first_channel: tensor, num_tokens: tensor, opens_chunk: tensor, position: tensor,
    D: constexpr, CHANNELS: constexpr, INPUT_SIZE: constexpr, CONV_SIZE: constexpr, BM: constexpr, BD: constexpr,
) -> tensor:  # fmt: skip
    """Returns D channels of the tokens at `x`, after the convolution and SiLU, as [BM, BD].

    If these tokens open a chunk, the inputs before them are in `conv_state`. Otherwise they are in `x`.
    """
    rows = tl.arange(0, BM)[:, None]
    dims = tl.arange(0, BD)
    channels = first_channel + dims[None, :]
    is_channel = dims[None, :] < D
    acc = tl.zeros((BM, BD), tl.float32)
    earliest_row = tl.where(opens_chunk, 0, -CONV_SIZE)
    weights = conv_weight + (first_channel + dims) * CONV_SIZE
    for tap in tl.static_range(CONV_SIZE):
        input_rows = rows + (tap + 1 - CONV_SIZE)
        mask = (input_rows >= earliest_row) & (rows < num_tokens) & is_channel
        inputs = tl.load(x + (input_rows * INPUT_SIZE + channels), mask, 0).to(tl.float32)
        acc += inputs * tl.load(weights + tap, dims < D, 0).to(tl.float32)[None, :]
    if opens_chunk & (position > 0):
        for tap in tl.static_range(CONV_SIZE - 1):
            mask = (rows + tap < CONV_SIZE - 1) & is_channel
            inputs = tl.load(conv_state + ((rows + tap) * CHANNELS + channels), mask, 0).to(tl.float32)
            acc += inputs * tl.load(weights + tap, dims < D, 0).to(tl.float32)[None, :]
    return acc * tl.sigmoid(acc)


@triton.jit
def _convolve(
    x: tensor, conv_weight: tensor, conv_state: tensor, slots: tensor, tiles: tensor, qkv: tensor,
    # From `GatedDeltaSizes`.
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr,
    CHANNELS: constexpr, INPUT_SIZE: constexpr, CONV_SIZE: constexpr,
    # A block has BM tokens and BD channels.
    BM: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM tokens of a tile, for one head of the queries, the keys or the values."""
    tl.static_assert(CONV_SIZE - 1 <= BM)
    head = tl.program_id(0)
    token, slot, position, num_tokens = load_tile(tiles, tl.program_id(2), tl.program_id(1) * BM)
    previous_slot = tl.load(slots + token - 1, (num_tokens > 0) & (token > 0), -1)
    opens_chunk = previous_slot != slot
    await_inputs(PDL)

    if num_tokens > 0:
        inputs = x + token * INPUT_SIZE
        history = conv_state + slot * ((CONV_SIZE - 1) * CHANNELS)
        rows = tl.arange(0, BM)[:, None]
        dims = tl.arange(0, BD)[None, :]
        out = qkv + token * CHANNELS + (rows * CHANNELS + dims)
        if head < 2 * KEY_HEADS:
            first_channel = head * K
            y = _convolve_block(
                inputs, conv_weight, history, first_channel, num_tokens, opens_chunk, position,
                D=K, CHANNELS=CHANNELS, INPUT_SIZE=INPUT_SIZE, CONV_SIZE=CONV_SIZE, BM=BM, BD=BD,
            )  # fmt: skip
            scale = inverse_l2_norm(tl.sum(y * y, 1)) * tl.where(head < KEY_HEADS, K**-0.5, 1.0)
            tl.store(out + first_channel, y * scale[:, None], (rows < num_tokens) & (dims < K))
        else:
            first_channel = 2 * KEY_HEADS * (K - V) + head * V
            y = _convolve_block(
                inputs, conv_weight, history, first_channel, num_tokens, opens_chunk, position,
                D=V, CHANNELS=CHANNELS, INPUT_SIZE=INPUT_SIZE, CONV_SIZE=CONV_SIZE, BM=BM, BD=BD,
            )  # fmt: skip
            tl.store(out + first_channel, y, (rows < num_tokens) & (dims < V))


def convolve_chunks(x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork) -> Tensor:
    """Returns q | k | v after the convolution, [tokens, channels], written only for the tokens of `work.tiles`.

    Queries and keys are normalized to length 1, and queries are then scaled.
    """
    sizes = sizes_of(layer, state)
    qkv = x.new_empty(len(x), sizes.channels)
    all_heads = 2 * sizes.key_heads + sizes.value_heads
    block_channels = triton.next_power_of_2(max(sizes.key_dim, sizes.value_dim))
    _convolve[all_heads, triton.cdiv(work.tile_tokens, _BLOCK_TOKENS), len(work.tiles)](
        x=x, conv_weight=layer.conv_weight, conv_state=state.conv, slots=tokens.slots, tiles=work.tiles, qkv=qkv,
        **sizes.kernel_arguments(), BM=_BLOCK_TOKENS, BD=block_channels, **dependent_launch(x.device),
    )  # fmt: skip
    return qkv
