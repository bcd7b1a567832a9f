"""What the delta rule takes from a layer's input: convolved queries, keys and values, and two gates."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, State, sizes_of
from hocket.kernels.kv_cache.layout import Tokens


@triton.jit
def gates(b: tensor, live: tensor, rates: tensor, HEADS: constexpr) -> tuple[tensor, tensor]:
    """How strongly a token writes, and the logarithm of how much it keeps. Both are 0 where it is not live."""
    strength = tl.sigmoid(tl.load(b, live, 0).to(tl.float32))
    a = tl.load(b + HEADS, live, 0).to(tl.float32) + tl.load(rates + HEADS)
    softplus = tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))
    return tl.where(live, strength, 0), tl.where(live, -tl.exp(tl.load(rates)) * softplus, 0)


@triton.jit
def inverse_length(squares: tensor) -> tensor:
    return tl.rsqrt(squares + 1e-6)


@triton.jit
def part_of(tiles: tensor, tile: tensor, skipped: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """A tile without its first tokens: first token, row, first position, how many tokens."""
    work = tiles + tile * 4
    token, row = tl.load(work).to(tl.int64), tl.load(work + 1).to(tl.int64)
    return token + skipped, row, tl.load(work + 2) + skipped, tl.load(work + 3) - skipped


@triton.jit
def _convolved(
    x: tensor, conv_kernel_size: tensor, recent: tensor, first: tensor, count: tensor, opens: tensor, position: tensor,
    D: constexpr, CHANNELS: constexpr, COLUMNS: constexpr, WIDTH: constexpr, BM: constexpr, BD: constexpr,
) -> tensor:  # fmt: skip
    """[BM, BD]: the D channels from `first`. If these tokens open a chunk, the ones before them are in `recent`."""
    m, d = tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :]
    total, c, earliest = tl.zeros((BM, BD), tl.float32), first + d, tl.where(opens, 0, -WIDTH)
    weights = conv_kernel_size + (first + tl.arange(0, BD)) * WIDTH
    for tap in tl.static_range(WIDTH):
        at = m + (tap + 1 - WIDTH)
        inputs = tl.load(x + (at * COLUMNS + c), (at >= earliest) & (m < count) & (d < D), 0)
        total += inputs.to(tl.float32) * tl.load(weights + tap, tl.arange(0, BD) < D, 0).to(tl.float32)[None, :]
    if opens & (position > 0):
        for tap in tl.static_range(WIDTH - 1):
            inputs = tl.load(recent + ((m + tap) * CHANNELS + c), (m + tap < WIDTH - 1) & (d < D), 0)
            total += inputs.to(tl.float32) * tl.load(weights + tap, tl.arange(0, BD) < D, 0).to(tl.float32)[None, :]
    return total * tl.sigmoid(total)


@triton.jit
def _convolve(
    x: tensor, conv_kernel_size: tensor, recent: tensor, rows: tensor, tiles: tensor, mixed: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, K: constexpr, V: constexpr, CHANNELS: constexpr, COLUMNS: constexpr,
    WIDTH: constexpr, BM: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM tokens of a tile, for one head, be it of queries, keys or values."""
    tl.static_assert(WIDTH - 1 <= BM)
    head = tl.program_id(0)
    token, row, position, count = part_of(tiles, tl.program_id(2), tl.program_id(1) * BM)
    opens = tl.load(rows + token - 1, (count > 0) & (token > 0), -1) != row
    await_inputs(PDL)
    if count > 0:
        x, recent = x + token * COLUMNS, recent + row * ((WIDTH - 1) * CHANNELS)
        m, d = tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :]
        results = mixed + token * CHANNELS + (m * CHANNELS + d)
        if head < 2 * KEY_HEADS:
            y = _convolved(
                x, conv_kernel_size, recent, head * K, count, opens, position, K, CHANNELS, COLUMNS, WIDTH, BM, BD
            )
            scale = inverse_length(tl.sum(y * y, 1)) * tl.where(head < KEY_HEADS, K**-0.5, 1.0)
            tl.store(results + head * K, y * scale[:, None], (m < count) & (d < K))
        else:
            first = 2 * KEY_HEADS * (K - V) + head * V
            y = _convolved(
                x, conv_kernel_size, recent, first, count, opens, position, V, CHANNELS, COLUMNS, WIDTH, BM, BD
            )
            tl.store(results + first, y, (m < count) & (d < V))


def convolve_chunks(x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork) -> Tensor:
    """[tokens, channels], written for the tokens of `work.tiles`. Keys have length 1, and queries are scaled too."""
    sizes, block = sizes_of(layer, state), 32
    mixed = x.new_empty(len(x), sizes.channels)
    _convolve[2 * sizes.key_heads + sizes.heads, triton.cdiv(work.tile_tokens, block), len(work.tiles)](
        x, layer.conv_kernel_size, state.recent, tokens.slots, work.tiles, mixed, *sizes,
        block, triton.next_power_of_2(max(sizes.key, sizes.value)), **dependent_launch(x.device),
    )  # fmt: skip
    return mixed
