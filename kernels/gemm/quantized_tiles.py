"""Tile sizes for quantized weights: rules drawn from sweeps over Qwen3's and gpt-oss's shapes on an H100."""

import functools
import itertools
from typing import NamedTuple

import triton

from hocket.kernels.device.info import DeviceInfo
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.quant.matrix import CHUNK, QuantizedMatrix, depth_of


def _within(k: int, weight: QuantizedMatrix) -> int:
    return max(CHUNK, min(k, triton.next_power_of_2(depth_of(weight))))


def _has_nibbles(weight: QuantizedMatrix) -> bool:
    return weight.data.itemsize == 2


def _vector_tile(n: int, k: int, weight: QuantizedMatrix) -> Tile:
    """A thread takes 16 bytes of each row."""
    k = _within(k, weight)
    return Tile(1, n, k, max(1, k // (1024 if _has_nibbles(weight) else 512)))


def packed_gemv_tile(weight: QuantizedMatrix, gpu_info: DeviceInfo) -> Tile:
    if not _has_nibbles(weight):
        return _vector_tile(4, 2048, weight)
    few = len(weight) <= 32 * gpu_info.multiprocessors  # so that four warps for every 8 rows all run at once
    tile = _vector_tile(8, 4096 if few else 2048, weight)
    return tile._replace(registers=128) if depth_of(weight) > tile.k else tile


def packed_expert_gemv_tile(weight: QuantizedMatrix, gated: bool) -> Tile:
    if gated:
        return _vector_tile(8, 4096, weight) if _has_nibbles(weight) else _vector_tile(4, 1024, weight)
    return Tile(1, 4, _within(1024 if _has_nibbles(weight) else 256, weight), 8)


def _programs(tile: Tile, tokens: int, weight: QuantizedMatrix) -> int:
    return tile.blocks(len(weight)) * max(1, int(triton.next_power_of_2(tokens)) // tile.m) * tile.splits


def _split(tile: Tile, tokens: int, weight: QuantizedMatrix, most: float) -> Tile:
    """Splits the depth among at most that many programs, each with several slices."""
    while tile.splits < 8 and 2 * _programs(tile, tokens, weight) <= most:
        if depth_of(weight) % (2 * tile.splits * tile.k) or depth_of(weight) < 6 * tile.splits * tile.k:
            break
        tile = tile._replace(splits=2 * tile.splits)
    return tile


def _slice(m: int, weight: QuantizedMatrix, gpu_info: DeviceInfo) -> int:
    """The depth of a slice, when weights are unpacked. A program waits for each, so they are as deep as fits."""
    deep = gpu_info.roomy and m <= 64 and weight.code != "fp8+4"
    return _within((512 if deep else 256 if gpu_info.roomy or m <= 32 else 128) // weight.dtype.itemsize, weight)


def packed_tile(tokens: int, weight: QuantizedMatrix, gpu_info: DeviceInfo) -> Tile:
    m, wave = min(128 if gpu_info.roomy else 64, max(16, triton.next_power_of_2(tokens))), gpu_info.multiprocessors
    tile = Tile(m, 64, _slice(m, weight, gpu_info), 4, 3)
    if m > 32 or not _has_nibbles(weight):
        if weight.dtype.itemsize == 2 and m == 128 and 2 * wave < _programs(tile, tokens, weight) <= 3 * wave:
            return tile._replace(k=min(tile.k, 64), stages=4)  # Three fit on a multiprocessor, which saves a wave.
        return _split(tile, tokens, weight, 2 * wave)
    tile = _split(tile, tokens, weight, 4 * wave)
    if _programs(tile, tokens, weight) > 3 * wave:
        return tile._replace(registers=128 if gpu_info.roomy else None)
    return tile._replace(stages=4 if m == 16 else 3)


def eight_bit_tile(tokens: int, weight: QuantizedMatrix, gpu_info: DeviceInfo) -> Tile:
    m, wave, k = max(16, triton.next_power_of_2(tokens)), gpu_info.multiprocessors, 256 if gpu_info.roomy else 128
    if m > 128:
        return Tile(128, 128, _within(k // 2, weight), 8, 3)
    tile = Tile(min(m, 64), 64, _within(k, weight), 4, 3, ahead=1024 if m <= 32 else 0)
    tile = _split(tile, tokens, weight, 1.5 * wave)
    alone = _programs(tile, tokens, weight) <= wave  # so that a program may take most of the shared memory
    deeper = gpu_info.roomy and alone and m <= 32 and depth_of(weight) % (1024 * tile.splits) == 0
    return tile._replace(k=512) if deeper else tile


def packed_grouped_tile(load: float, weight: QuantizedMatrix, eight_bits: bool, gpu_info: DeviceInfo) -> Tile:
    """`load` is the mean number of tokens that an expert gets."""
    m = 16 if load <= 8 else 32 if load <= 16 else 64
    if not eight_bits:
        if m == 16 or not gpu_info.roomy or weight.dtype.itemsize == 4:
            return Tile(m, 64, _slice(m, weight, gpu_info), 4, 3)
        if m == 32:
            return Tile(m, 128, _within(128, weight), 4, 4)
        return Tile(128, 128, _within(64, weight), 8, 4) if load > 32 else Tile(m, 128, _within(64, weight), 4, 4)
    if m == 64:
        return Tile(m, 128, _within(128, weight), 4, 4 if gpu_info.roomy else 3)
    return Tile(m, 64, _within(256, weight), 4, 3, ahead=1024 if load >= 1 else 0)  # then most experts are used


class Teams(NamedTuple):
    """A job of the streamed kernel: `pieces` of m tokens, times 64 rows for each team."""

    m: int
    pieces: int
    teams: int
    splits: int

    def tiles(self, tokens: int) -> int:
        return -(-tokens // (self.m * self.pieces))

    def jobs(self, tokens: int, rows: int) -> int:
        return self.tiles(tokens) * -(-rows // (64 * self.teams)) * self.splits

    def stages(self, gpu_info: DeviceInfo) -> int:
        """As many as fit beside what the teams need to turn their results round."""
        room = gpu_info.shared_bytes - 128 * self.m * self.teams - 1024
        return min(6, room // (256 * self.m * self.pieces + 4096 * self.teams))


@functools.cache
def streamed_teams(tokens: int, rows: int, depth: int, gpu_info: DeviceInfo) -> Teams:
    """The fastest by a model, in µs, that was fitted to a sweep. `tokens` is one of a few sizes."""
    steps = -(-depth // 128)

    def time(job: Teams) -> float:
        wide = job.m * job.pieces
        multiplying = steps / job.splits * (0.0025 * job.teams * max(wide, 88) + 0.06 * job.pieces)
        summing = 0 if job.splits == 1 else 1.5 + wide * job.teams * (0.005 if job.splits == 2 else 0.0135)
        return -(-job.jobs(tokens, rows) // gpu_info.multiprocessors) * (multiplying + summing + 1)

    tiles = itertools.product(((64, 1), (128, 1), (64, 3)), (2, 3), (1, 2, 4))
    jobs = (Teams(*tile, teams, splits) for tile, teams, splits in tiles if steps % splits == 0)
    return min((job for job in jobs if job.splits == 1 or job.jobs(tokens, rows) <= gpu_info.multiprocessors), key=time)
