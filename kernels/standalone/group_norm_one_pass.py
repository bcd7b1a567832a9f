"""GroupNorm in one pass over memory: programs normalize tiles that others measured just before, and L2 still holds.

A tile's moments travel in one word, so they need no fence: its mean, and above that its summed squared distance from
the mean, with the sign bit set to say that it has come. A program waits only for those that started before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import activate
from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.norm import FusedNorm

LAG_BYTES = 2**23  # between a group's end and its results, so that programs seldom wait
_ARRIVED = constexpr(-(2**63))


@triton.jit
def _load_tile(
    x: tensor, add: tensor, tile: tensor, wanted: tensor, pixels: tensor,
    SPLITS: constexpr, BP: constexpr, EVICT: constexpr,
) -> tl.tuple:  # fmt: skip
    """BP pixels of one channel, their offsets, and which of them exist."""
    p = tile % SPLITS * BP + tl.arange(0, BP)
    at, live = (tile // SPLITS).to(tl.int64) * pixels + p, (p < pixels) & wanted
    value = tl.load(x + at, live, 0, eviction_policy=EVICT)
    if add is not None:
        value = value.to(tl.float32) + tl.load(add + at, live, 0, eviction_policy=EVICT)
    return value, at, live


@triton.jit
def _await_moments(words: tensor, live: tensor) -> tuple[tensor, tensor]:
    """Each thread must have words of its own, or one might keep an old copy of what another saw come."""
    both = tl.load(words, live, _ARRIVED, volatile=True)
    while tl.max((both >> 32).to(tl.int32)) >= 0:
        both = tl.load(words, live, _ARRIVED, volatile=True)
    return both.to(tl.int32).to(tl.float32, bitcast=True), -(both >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["tiles", "lag"])
def _trailing_norm(
    x: tensor, add: tensor, weight: tensor, bias: tensor, out: tensor, moments: tensor, eps: tensor, pixels: tensor,
    tiles: tensor, lag: tensor, C: constexpr, GROUP: constexpr, SPLITS: constexpr, BP: constexpr, BT: constexpr,
    ACTIVATION: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: the moments of one tile and, while that is on its way, the result of the tile `lag` before it."""
    TILES: constexpr = GROUP * SPLITS
    new, old = tl.program_id(0), tl.program_id(0) - lag
    await_inputs(PDL)
    fresh, _, real = _load_tile(x, add, new, new < tiles, pixels, SPLITS, BP, "")
    value, at, live = _load_tile(x, add, old, old >= 0, pixels, SPLITS, BP, "evict_first")
    if old >= 0:
        i, c = tl.arange(0, BT), old // SPLITS % C
        gain = 1.0 if weight is None else tl.load(weight + c).to(tl.float32)
        shift = 0.0 if bias is None else tl.load(bias + c).to(tl.float32)
        means, spreads = _await_moments(moments + old // TILES * TILES + i, i < TILES)
        counts = tl.where(i < TILES, tl.minimum(BP, pixels - i % SPLITS * BP), 0)
        mean = tl.sum(counts * means) / (pixels * GROUP)
        gain *= tl.rsqrt(tl.sum(counts * (means - mean) * (means - mean) + spreads) / (pixels * GROUP) + eps)
        result = activate((value.to(tl.float32) - mean) * gain + shift, ACTIVATION)
        tl.store(out + at, result, live, eviction_policy="evict_first")
    if new < tiles:
        center = tl.sum(fresh.to(tl.float32)) / tl.minimum(BP, pixels - new % SPLITS * BP)
        distance = tl.where(real, fresh.to(tl.float32) - center, 0.0)
        high = tl.sum(distance * distance).to(tl.int32, bitcast=True).to(tl.int64) << 32
        tl.atomic_xchg(moments + new, center.to(tl.uint32, bitcast=True).to(tl.int64) | high | _ARRIVED, sem="relaxed")


def trailing_block(x: Tensor, groups: int) -> int | None:
    """The pixels in a tile, if this way pays: for large inputs whose groups have few tiles."""
    _, channels, pixels = x.shape
    sizes = (n for n in (1024, 2048, 4096, 8192) if n <= pixels)
    fitting = (n for n in sizes if channels // groups * triton.cdiv(pixels, n) <= 256)
    return next(fitting, None) if x.is_contiguous() and x.nbytes > 2 * LAG_BYTES else None


def trailing_norm(x: Tensor, groups: int, norm: FusedNorm, add: Tensor | None, out: Tensor, block: int) -> None:
    (images, channels, pixels), warps = x.shape, block // 1024
    group, splits = channels // groups, triton.cdiv(pixels, block)
    tiles, lag = images * channels * splits, group * splits + LAG_BYTES // (block * x.itemsize)
    _trailing_norm[(tiles + lag,)](
        x, add, norm.weight, norm.bias, out, x.new_zeros(tiles, dtype=torch.int64), norm.eps, pixels, tiles, lag,
        channels, group, splits, block, max(32 * warps, triton.next_power_of_2(group * splits)), norm.activation,
        num_warps=warps, **dependent_launch(x.device),
    )  # fmt: skip
