"""Tile sizes for quantized weights: rules drawn from sweeps on an H100."""

import math

import triton

from hocket.kernels.chip import Chip
from hocket.kernels.packed import CHUNK, Packed, depth_of
from hocket.kernels.tiles import Tile


def _within(k: int, weight: Packed) -> int:
    return max(CHUNK, min(k, triton.next_power_of_2(depth_of(weight))))


def _has_nibbles(weight: Packed) -> bool:
    return weight.data.itemsize == 2


def packed_gemv_tile(weight: Packed, chip: Chip) -> Tile:
    k = _within(4096 if _has_nibbles(weight) else 2048, weight)
    return Tile(1, 8, k, max(1, k // (1024 if _has_nibbles(weight) else 512)))


def packed_expert_gemv_tile(weight: Packed, gated: bool) -> Tile:
    if not gated:
        return Tile(1, 4, _within(1024 if _has_nibbles(weight) else 256, weight), 8)
    k = _within(2048, weight)
    return Tile(1, 8, k, max(1, k // (1024 if _has_nibbles(weight) else 512)))


def _split(tile: Tile, tokens: int, weight: Packed, programs: int) -> Tile:
    """Splits the depth until there are about that many programs."""
    tiles = tile.blocks(len(weight)) * triton.cdiv(triton.next_power_of_2(tokens), tile.m)
    splits = 1
    while splits < 8 and 2 * splits * tiles <= programs and depth_of(weight) % (4 * splits * tile.k) == 0:
        splits *= 2
    return tile._replace(splits=splits if tokens <= 1024 else 1)


def packed_tile(tokens: int, weight: Packed, chip: Chip) -> Tile:
    m = min(128 if chip.roomy else 64, max(16, triton.next_power_of_2(tokens)))
    tile = Tile(m, 64, _within(256 // weight.dtype.itemsize, weight), 4, 4 if chip.roomy else 3)
    return _split(tile, tokens, weight, 2 * chip.multiprocessors)


def _eight_bit_depth(k: int, weight: Packed) -> int:
    return math.gcd(_within(k, weight), weight.group)


def eight_bit_tile(tokens: int, weight: Packed, chip: Chip) -> Tile:
    m = min(64, max(16, triton.next_power_of_2(tokens)))
    tile = Tile(m, 64 if tokens <= 64 else 128, _eight_bit_depth(128, weight), 4, 4 if chip.roomy else 3)
    return _split(tile, tokens, weight, 2 * chip.multiprocessors)


def packed_grouped_tile(load: float, weight: Packed, eight_bits: bool, chip: Chip) -> Tile:
    """`load` is the mean number of tokens that an expert gets."""
    k = _eight_bit_depth(128, weight) if eight_bits else _within(256 // weight.dtype.itemsize, weight)
    return Tile(16 if load <= 8 else 32 if load <= 16 else 64, 64 if load <= 16 else 128, k, 4, 3)
