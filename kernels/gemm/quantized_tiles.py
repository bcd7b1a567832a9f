"""Tile sizes for quantized weights. The rules come from sweeps over Qwen3's and gpt-oss's shapes on an H100."""

import functools
import itertools
from typing import NamedTuple

import triton

from hocket.kernels.device.info import DeviceInfo
from hocket.kernels.gemm.tiles import Tile
from hocket.kernels.quant.matrix import CHUNK, QuantizedMatrix, depth_of


def _clamp_depth(k: int, weight: QuantizedMatrix) -> int:
    """Limits a tile's depth to what the weight needs, and to at least one chunk."""
    return max(CHUNK, min(k, triton.next_power_of_2(depth_of(weight))))


def _has_nibbles(weight: QuantizedMatrix) -> bool:
    return weight.data.itemsize == 2


def _vector_tile(n: int, k: int, weight: QuantizedMatrix) -> Tile:
    """Chooses the warps so that a thread takes 16 bytes of each row."""
    k = _clamp_depth(k, weight)
    columns_per_warp = 1024 if _has_nibbles(weight) else 512
    return Tile(m=1, n=n, k=k, warps=max(1, k // columns_per_warp))


def quantized_gemv_tile(weight: QuantizedMatrix, gpu_info: DeviceInfo) -> Tile:
    if not _has_nibbles(weight):
        return _vector_tile(4, 2048, weight)
    # With few rows, four warps for every eight rows can all run at once.
    has_few_rows = len(weight) <= 32 * gpu_info.multiprocessors
    tile = _vector_tile(8, 4096 if has_few_rows else 2048, weight)
    return tile._replace(registers=128) if depth_of(weight) > tile.k else tile


def quantized_expert_gemv_tile(weight: QuantizedMatrix, gated: bool) -> Tile:
    if gated:
        return _vector_tile(8, 4096, weight) if _has_nibbles(weight) else _vector_tile(4, 1024, weight)
    k = 1024 if _has_nibbles(weight) else 256
    return Tile(m=1, n=4, k=_clamp_depth(k, weight), warps=8)


def _num_programs(tile: Tile, tokens: int, weight: QuantizedMatrix) -> int:
    token_tiles = max(1, int(triton.next_power_of_2(tokens)) // tile.m)
    return tile.blocks(len(weight)) * token_tiles * tile.splits


def _split_depth(tile: Tile, tokens: int, weight: QuantizedMatrix, max_programs: float) -> Tile:
    """Splits the depth among at most `max_programs` programs, each of which keeps at least three slices."""
    depth = depth_of(weight)
    while tile.splits < 8 and 2 * _num_programs(tile, tokens, weight) <= max_programs:
        splits = 2 * tile.splits
        if depth % (splits * tile.k) or depth < 3 * splits * tile.k:
            break
        tile = tile._replace(splits=splits)
    return tile


def _slice_depth(m: int, weight: QuantizedMatrix, gpu_info: DeviceInfo) -> int:
    """The depth of a slice, when weights are unpacked. A program waits for each, so they are as deep as fits."""
    if gpu_info.roomy and m <= 64 and weight.code != "fp8+4":
        bytes_per_token = 512
    elif gpu_info.roomy or m <= 32:
        bytes_per_token = 256
    else:
        bytes_per_token = 128
    return _clamp_depth(bytes_per_token // weight.dtype.itemsize, weight)


def quantized_tile(tokens: int, weight: QuantizedMatrix, gpu_info: DeviceInfo) -> Tile:
    """The tile of `skinny_gemm`, where weights are unpacked and activations are not quantized."""
    wave = gpu_info.multiprocessors
    max_m = 128 if gpu_info.roomy else 64
    m = min(max_m, max(16, triton.next_power_of_2(tokens)))
    tile = Tile(m=m, n=64, k=_slice_depth(m, weight, gpu_info), warps=4, stages=3)
    if m > 32 or not _has_nibbles(weight):
        needs_three_waves = 2 * wave < _num_programs(tile, tokens, weight) <= 3 * wave
        if weight.dtype.itemsize == 2 and m == 128 and needs_three_waves:
            return tile._replace(k=min(tile.k, 64), stages=4)  # Three fit on a multiprocessor, which saves a wave.
        return _split_depth(tile, tokens, weight, max_programs=2 * wave)
    tile = _split_depth(tile, tokens, weight, max_programs=4 * wave)
    if _num_programs(tile, tokens, weight) > 3 * wave:
        return tile._replace(registers=128 if gpu_info.roomy else None)
    return tile._replace(stages=4 if m == 16 else 3)


def eight_bit_tile(tokens: int, weight: QuantizedMatrix, gpu_info: DeviceInfo) -> Tile:
    wave = gpu_info.multiprocessors
    m = max(16, triton.next_power_of_2(tokens))
    k = 256 if gpu_info.roomy else 128
    if m > 128:
        return Tile(m=128, n=128, k=_clamp_depth(k // 2, weight), warps=8, stages=3)
    tile = Tile(m=min(m, 64), n=64, k=_clamp_depth(k, weight), warps=4, stages=3, ahead=1024 if m <= 32 else 0)
    tile = _split_depth(tile, tokens, weight, max_programs=1.5 * wave)
    # A program that has a multiprocessor to itself may take most of the shared memory.
    runs_alone = _num_programs(tile, tokens, weight) <= wave
    if gpu_info.roomy and runs_alone and m <= 32 and depth_of(weight) % (1024 * tile.splits) == 0:
        return tile._replace(k=512)
    return tile


def quantized_grouped_tile(
    tokens_per_expert: float, weight: QuantizedMatrix, eight_bits: bool, gpu_info: DeviceInfo
) -> Tile:
    if tokens_per_expert <= 8:
        m = 16
    elif tokens_per_expert <= 16:
        m = 32
    else:
        m = 64

    if eight_bits:
        if m == 64:
            return Tile(m=m, n=128, k=_clamp_depth(128, weight), warps=4, stages=4 if gpu_info.roomy else 3)
        ahead = 1024 if tokens_per_expert >= 1 else 0  # Prefetching pays only when most experts are used.
        return Tile(m=m, n=64, k=_clamp_depth(256, weight), warps=4, stages=3, ahead=ahead)

    if m == 16 or not gpu_info.roomy or weight.dtype.itemsize == 4:
        return Tile(m=m, n=64, k=_slice_depth(m, weight, gpu_info), warps=4, stages=3)
    if m == 32:
        return Tile(m=m, n=128, k=_clamp_depth(128, weight), warps=4, stages=4)
    if tokens_per_expert > 32:
        return Tile(m=128, n=128, k=_clamp_depth(64, weight), warps=8, stages=4)
    return Tile(m=m, n=128, k=_clamp_depth(64, weight), warps=4, stages=4)


class Teams(NamedTuple):
    """The shape of a job of the streamed kernel: `pieces` times m tokens, by 64 weight rows for each team."""

    m: int
    pieces: int
    teams: int
    splits: int

    def tiles(self, tokens: int) -> int:
        return -(-tokens // (self.m * self.pieces))

    def jobs(self, tokens: int, rows: int) -> int:
        blocks = -(-rows // (64 * self.teams))
        return self.tiles(tokens) * blocks * self.splits

    def stages(self, gpu_info: DeviceInfo) -> int:
        """As many stages as fit in shared memory, beside what the teams need to transpose their results."""
        transpose_bytes = 128 * self.m * self.teams
        stage_bytes = 256 * self.m * self.pieces + 4096 * self.teams
        free_bytes = gpu_info.shared_bytes - transpose_bytes - 1024
        return min(6, free_bytes // stage_bytes)


@functools.cache
def streamed_teams(tokens: int, rows: int, depth: int, gpu_info: DeviceInfo) -> Teams:
    """Chooses the fastest shape of job, by a cost model that was fitted to a sweep. `tokens` is one of a few sizes."""
    steps = -(-depth // 128)

    def microseconds(job: Teams) -> float:
        job_tokens = job.m * job.pieces
        step_time = 0.0025 * job.teams * max(job_tokens, 88) + 0.06 * job.pieces
        multiply_time = steps / job.splits * step_time
        sum_time = 0.0
        if job.splits > 1:
            sum_time = 1.5 + job_tokens * job.teams * (0.005 if job.splits == 2 else 0.0135)
        waves = -(-job.jobs(tokens, rows) // gpu_info.multiprocessors)
        return waves * (multiply_time + sum_time + 1)

    candidates = []
    for (m, pieces), teams, splits in itertools.product(((64, 1), (128, 1), (64, 3)), (2, 3), (1, 2, 4)):
        job = Teams(m=m, pieces=pieces, teams=teams, splits=splits)
        fits_one_wave = job.jobs(tokens, rows) <= gpu_info.multiprocessors
        if steps % splits == 0 and (splits == 1 or fits_one_wave):
            candidates.append(job)
    return min(candidates, key=microseconds)
