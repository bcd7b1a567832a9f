"""GroupNorm in one pass over memory: programs normalize tiles that others measured just before, and L2 still holds.

A tile's moments travel in one 64-bit word, so they need no fence. The low half is its mean. The high half is its M2,
the sum of squared distances from the mean, with the sign bit set to say that the word has been written. A program
waits only for those that started before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import activate
from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.norm import FusedNorm

LAG_BYTES = 2**23  # A group is normalized this far behind the end of its measurement, so that programs seldom wait.
_ARRIVED = constexpr(-(2**63))


@triton.jit
def _load_tile(
    x: tensor,
    add: tensor,
    tile: tensor,
    exists: tensor,
    num_pixels: tensor,
    SPLITS: constexpr,
    BP: constexpr,
    EVICT: constexpr,
) -> tl.tuple:
    """Returns `x + add` at BP pixels of one channel, their offsets, and which of them exist."""
    pixels = tile % SPLITS * BP + tl.arange(0, BP)
    offsets = (tile // SPLITS).to(tl.int64) * num_pixels + pixels
    live = (pixels < num_pixels) & exists
    value = tl.load(x + offsets, live, 0, eviction_policy=EVICT)
    if add is not None:
        value = value.to(tl.float32) + tl.load(add + offsets, live, 0, eviction_policy=EVICT)
    return value, offsets, live


@triton.jit
def _await_moments(pointers: tensor, live: tensor) -> tuple[tensor, tensor]:
    """Spins until all the words are written, and returns their means and M2s.

    Each thread must have words of its own, or one might keep an old copy of a word that another saw arrive.
    """
    words = tl.load(pointers, live, _ARRIVED, volatile=True)
    while tl.max((words >> 32).to(tl.int32)) >= 0:
        words = tl.load(pointers, live, _ARRIVED, volatile=True)
    means = words.to(tl.int32).to(tl.float32, bitcast=True)
    m2s = -(words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return means, m2s


@triton.jit(do_not_specialize=["num_tiles", "lag"])
def _trailing_norm(
    x: tensor,
    add: tensor,
    out: tensor,
    moments: tensor,  # [num_tiles] int64, zero at the start
    # The norm.
    weight: tensor,
    bias: tensor,
    eps: tensor,
    ACTIVATION: constexpr,
    # Sizes. A tile is BP pixels, one of the SPLITS of a channel.
    num_pixels: tensor,
    num_tiles: tensor,
    lag: tensor,
    C: constexpr,
    GROUP: constexpr,
    SPLITS: constexpr,
    BP: constexpr,
    BLOCK_TILES: constexpr,
    PDL: constexpr,
) -> None:
    """One program: measures one tile and, while that one loads, normalizes the tile `lag` before it."""
    GROUP_TILES: constexpr = GROUP * SPLITS
    new_tile = tl.program_id(0)
    old_tile = tl.program_id(0) - lag
    await_inputs(PDL)
    new_value, _, new_live = _load_tile(x, add, new_tile, new_tile < num_tiles, num_pixels, SPLITS, BP, "")
    value, offsets, live = _load_tile(x, add, old_tile, old_tile >= 0, num_pixels, SPLITS, BP, "evict_first")

    if old_tile >= 0:
        i = tl.arange(0, BLOCK_TILES)
        channel = old_tile // SPLITS % C
        gain = 1.0 if weight is None else tl.load(weight + channel).to(tl.float32)
        shift = 0.0 if bias is None else tl.load(bias + channel).to(tl.float32)
        first_tile = old_tile // GROUP_TILES * GROUP_TILES
        means, m2s = _await_moments(moments + first_tile + i, i < GROUP_TILES)
        counts = tl.where(i < GROUP_TILES, tl.minimum(BP, num_pixels - i % SPLITS * BP), 0)
        mean = tl.sum(counts * means) / (num_pixels * GROUP)
        variance = tl.sum(counts * (means - mean) * (means - mean) + m2s) / (num_pixels * GROUP)
        gain *= tl.rsqrt(variance + eps)
        result = activate((value.to(tl.float32) - mean) * gain + shift, ACTIVATION)
        tl.store(out + offsets, result, live, eviction_policy="evict_first")

    if new_tile < num_tiles:
        tile_mean = tl.sum(new_value.to(tl.float32)) / tl.minimum(BP, num_pixels - new_tile % SPLITS * BP)
        distance = tl.where(new_live, new_value.to(tl.float32) - tile_mean, 0.0)
        high = tl.sum(distance * distance).to(tl.int32, bitcast=True).to(tl.int64) << 32
        destination = moments + new_tile
        low = tile_mean.to(tl.uint32, bitcast=True).to(tl.int64)
        tl.atomic_xchg(destination, low | high | _ARRIVED, sem="relaxed")


def trailing_block(x: Tensor, groups: int) -> int | None:
    """Returns a tile's pixels, if one pass pays. It does for large inputs whose groups have few tiles."""
    if not x.is_contiguous() or x.nbytes <= 2 * LAG_BYTES:
        return None
    _, num_channels, num_pixels = x.shape
    for block in (1024, 2048, 4096, 8192):
        tiles_per_group = num_channels // groups * triton.cdiv(num_pixels, block)
        if block <= num_pixels and tiles_per_group <= 256:
            return block
    return None


def trailing_norm(x: Tensor, groups: int, norm: FusedNorm, add: Tensor | None, out: Tensor, block: int) -> None:
    num_images, num_channels, num_pixels = x.shape
    num_warps = block // 1024
    group_size = num_channels // groups
    num_splits = triton.cdiv(num_pixels, block)
    num_tiles = num_images * num_channels * num_splits
    tiles_per_group = group_size * num_splits
    lag = tiles_per_group + LAG_BYTES // (block * x.itemsize)
    _trailing_norm[(num_tiles + lag,)](
        x=x,
        add=add,
        out=out,
        moments=x.new_zeros(num_tiles, dtype=torch.int64),
        weight=norm.weight,
        bias=norm.bias,
        eps=norm.eps,
        ACTIVATION=norm.activation,
        num_pixels=num_pixels,
        num_tiles=num_tiles,
        lag=lag,
        C=num_channels,
        GROUP=group_size,
        SPLITS=num_splits,
        BP=block,
        BLOCK_TILES=max(32 * num_warps, triton.next_power_of_2(tiles_per_group)),
        num_warps=num_warps,
        **dependent_launch(x.device),
    )
