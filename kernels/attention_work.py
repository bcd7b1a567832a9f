"""Cuts a step's attention into pieces of similar cost, on the host.

The kernels read their pieces from these lists, so one CUDA graph serves every mix of lengths. A list may end in rows of
zeros, which stand for no work.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hocket.kernels.chip import Chip

Ints = NDArray[np.int32]
SHORTEST_SPLIT = 64
LONG_CONTEXT = 1024  # keys that a step's queries see on average


class AttentionWork(NamedTuple):
    splits: Tensor  # [n, 8]: token, row, context length, which part, of how many. For requests with one new token
    merges: Tensor  # [n, 4]: token, its first split, how many. For those of them that have several parts
    tiles: Tensor  # [n, 4]: first token, row, first position, how many tokens. For all other requests
    tile_tokens: int  # the most that a tile has


def split_target(kv_heads: int, chip: Chip) -> int:
    """How many splits fill the GPU. A step has at most this many more splits than requests, and this many merges."""
    return max(1, 2 * chip.multiprocessors // kv_heads)


def tile_sizes(head_size: int, itemsize: int) -> tuple[int, int]:
    """Queries in a tile for short contexts, where two programs on a multiprocessor hide each other's start and end, and
    for long ones."""
    return (64, 128) if head_size * itemsize <= 256 else (32, 32)


def split_contexts(tokens: Ints, rows: Ints, lengths: Ints, target: int) -> tuple[Ints, Ints]:
    """Gives each context a number of splits in proportion to its length, longest first. Returns splits and merges."""
    splits = np.zeros((len(lengths), 8), np.int32)
    splits[:, 0], splits[:, 1], splits[:, 2], splits[:, 4] = tokens, rows, lengths, 1
    splits, total = splits.take((-lengths).argsort(), axis=0), int(lengths.sum())
    if not total or int(splits[0, 2]) * target < 2 * total:  # usual with many requests
        return splits, np.zeros((0, 4), np.int32)
    lengths = splits[:, 2].astype(np.int64)
    parts = np.maximum(1, np.minimum(lengths * target // total, -(-lengths // SHORTEST_SPLIT)))
    firsts, merges = parts.cumsum() - parts, np.zeros((len(parts), 4), np.int32)
    merges[:, 0], merges[:, 1], merges[:, 2] = splits[:, 0], firsts, parts
    splits[:, 3], splits[:, 4] = -firsts, parts
    splits = splits.repeat(parts, axis=0)
    splits[:, 3] += np.arange(len(splits), dtype=np.int32)
    return splits, merges[parts > 1]


def tile_chunks(tokens: Ints, rows: Ints, starts: Ints, counts: Ints, size: int) -> Ints:
    """Cuts chunks of prompts into tiles of `size` queries. Those that see the most keys come first."""
    tiles = [
        (token + offset, row, start + offset, min(size, count - offset))
        for token, row, start, count in np.stack([tokens, rows, starts, counts], 1).tolist()
        for offset in range(0, count, size)
    ]
    return np.array(sorted(tiles, key=lambda tile: -tile[2]), np.int32).reshape(-1, 4)
