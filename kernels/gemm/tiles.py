"""Tile sizes that were measured. Each kernel has a rule, beside it, for all other shapes and chips.

An entry is the fastest of about a dozen tiles inside a whole step's CUDA graph, in 16 bits. Timing a kernel alone would
miss how it overlaps with its neighbours.
"""

from typing import NamedTuple

from hocket.kernels.device.info import DeviceInfo


class Tile(NamedTuple):
    """What one program multiplies at a time: m tokens by n weight rows, k columns deep."""

    m: int
    n: int
    k: int
    warps: int
    stages: int = 1
    ahead: int = 0  # how many columns of each weight row to fetch into L2 while the previous kernel still runs
    splits: int = 1  # how many programs share the depth (split-K)
    registers: int | None = None  # a cap for each thread, so that one more program fits on a multiprocessor

    def blocks(self, weight_rows: int) -> int:
        """The number of tiles that cover that many weight rows."""
        return -(-weight_rows // self.n)


# capability -> (tokens, weight rows, depth) -> tile
MEASURED: dict[int, dict[tuple[int, int, int], Tile]] = {
    90: {
        # Qwen3-0.6B
        (1, 4096, 1024): Tile(1, 8, 1024, 2),
        (1, 1024, 2048): Tile(1, 8, 2048, 4),
        (1, 6144, 1024): Tile(1, 8, 1024, 2),
        (1, 1024, 3072): Tile(1, 4, 1024, 4),
        (1, 151936, 1024): Tile(1, 8, 1024, 2),
        (16, 4096, 1024): Tile(16, 64, 256, 4, 3, 512, 2),
        (16, 6144, 1024): Tile(16, 64, 64, 4, 6, 512),
        (16, 1024, 3072): Tile(16, 64, 128, 4, 4, 512, 4),
        (32, 4096, 1024): Tile(32, 32, 256, 4, 4, 512),
        (64, 4096, 1024): Tile(64, 32, 256, 4, 4, 512),
        (64, 1024, 2048): Tile(64, 32, 256, 4, 4, 512),
        (64, 1024, 3072): Tile(64, 64, 128, 4, 4, 0, 4),
        (64, 151936, 1024): Tile(64, 128, 128, 4, 3),
        # Qwen3-8B
        (1, 4096, 4096): Tile(1, 4, 2048, 8),
        (1, 4096, 12288): Tile(1, 8, 1024, 4),
        (16, 4096, 4096): Tile(16, 64, 256, 4, 3, 512, 2),
        (16, 4096, 12288): Tile(16, 64, 128, 4, 4, 0, 4),
        (32, 4096, 12288): Tile(32, 64, 128, 4, 4, 0, 4),
        (64, 4096, 4096): Tile(64, 32, 256, 4, 4, 512),
        (64, 4096, 12288): Tile(64, 32, 256, 4, 4, 512),
        (64, 151936, 4096): Tile(64, 128, 128, 4, 3),
        # Qwen3-30B-A3B
        (16, 2048, 4096): Tile(16, 64, 128, 4, 4, 512, 2),
        (16, 128, 2048): Tile(16, 64, 256, 4, 3, 512, 4),
        (64, 151936, 2048): Tile(64, 128, 128, 4, 3),
        (1, 2048, 4096): Tile(1, 4, 1024, 4),
        (1, 128, 2048): Tile(1, 4, 2048, 8),
    },
}


def measured_tile(tokens: int, rows: int, depth: int, itemsize: int, gpu_info: DeviceInfo) -> Tile | None:
    if itemsize != 2:
        return None
    return MEASURED.get(gpu_info.capability, {}).get((tokens, rows, depth))
