"""Cuts a step's attention into pieces of similar cost, on the host.

The kernels read their pieces from these lists, so one CUDA graph serves every mix of lengths. A list may end in rows of
zeros, which stand for no work.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hocket.kernels.device.info import DeviceInfo

Ints = NDArray[np.int32]
SHORTEST_SPLIT = 64
LONG_CONTEXT = 1024  # keys that a step's queries see on average


class AttentionWork(NamedTuple):
    # For requests with one new token:
    splits: Tensor  # [n, 8]: token, row, context length, which part, of how many, tokens skipped, its result or -1
    merges: Tensor  # [n, 4]: token, its first result, how many are of splits, how many in all. Where there are several
    shares: Tensor  # [n, 8]: first query of a KV head among the sharers', how many, row, first page, end, which share
    sharers: Tensor  # [n, 2]: token, the result of its first share
    results: int  # room for partial results
    # For all others:
    tiles: Tensor  # [n, 4]: first token, row, first position, how many tokens
    tile_tokens: int  # the most that a tile has


def split_target(kv_heads: int, gpu_info: DeviceInfo) -> int:
    """How many splits fill the GPU. A step has at most this many more splits than requests, and this many merges."""
    return max(1, 2 * gpu_info.multiprocessors // kv_heads)


def share_target(kv_heads: int, gpu_info: DeviceInfo) -> int:
    """The same for shares, each of which takes a whole multiprocessor."""
    return max(1, gpu_info.multiprocessors // kv_heads)


def tile_sizes(head_dim: int, itemsize: int) -> tuple[int, int]:
    """Queries in a tile for short contexts, where two programs on a multiprocessor hide each other's start and end, and
    for long ones."""
    return (64, 128) if itemsize == 2 or head_dim <= 64 else (32, 32)


def split_contexts(
    tokens: Ints, rows: Ints, lengths: Ints, target: int, skipped: Ints | None = None, shares: Ints | None = None
) -> tuple[Ints, Ints]:
    """Gives each context a number of splits in proportion to its length, longest first. Returns splits and merges.

    A context's first `skipped` tokens are left to its `shares`, whose results follow those of its splits.
    """
    splits, own = np.zeros((len(lengths), 8), np.int32), lengths if skipped is None else lengths - skipped
    splits[:, 0], splits[:, 1], splits[:, 2], splits[:, 4], splits[:, 6] = tokens, rows, lengths, 1, -1
    order, total = (-own).argsort(), int(own.sum())
    if skipped is None and (not total or int(own[order[0]]) * target < 2 * total):  # usual with many requests
        return splits.take(order, axis=0), np.zeros((0, 4), np.int32)
    splits[:, 5] = 0 if skipped is None else skipped
    splits, own = splits.take(order, axis=0), own[order].astype(np.int64)
    parts = np.maximum(1, np.minimum(own * target // total, -(-own // SHORTEST_SPLIT)))
    results = parts if shares is None else parts + shares[order]
    merges = np.stack([splits[:, 0], results.cumsum() - results, parts, results], 1).astype(np.int32)
    splits[:, 3], splits[:, 4], splits[:, 6] = parts - parts.cumsum(), parts, np.where(results > 1, merges[:, 1], -1)
    splits = splits.repeat(parts, axis=0)
    splits[:, 3] += np.arange(len(splits), dtype=np.int32)
    splits[:, 6] += splits[:, 3]
    return splits, merges[results > 1]


def tile_chunks(tokens: Ints, rows: Ints, starts: Ints, counts: Ints, size: int) -> Ints:
    """Cuts chunks of prompts into tiles of `size` queries. Those that see the most keys come first."""
    tiles = [
        (token + offset, row, start + offset, min(size, count - offset))
        for token, row, start, count in np.stack([tokens, rows, starts, counts], 1).tolist()
        for offset in range(0, count, size)
    ]
    return np.array(sorted(tiles, key=lambda tile: -tile[2]), np.int32).reshape(-1, 4)
