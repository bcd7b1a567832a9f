"""Cuts a step's attention into work items of similar cost, on the host.

The kernels read their items from int32 tables on the device, so one CUDA graph serves every mix of lengths. A table may
end in rows of zeros, which stand for no work. The constants below name the columns for both the host and the kernels.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from triton.language import constexpr

from hocket.kernels.device.info import DeviceInfo

Ints = NDArray[np.int32]
SHORTEST_SPLIT = 64  # keys
LONG_CONTEXT = 1024  # A step is long if its queries see this many keys on average.

# A split is a range of the context of a decoding request, as in flash decoding.
SPLIT_TOKEN = constexpr(0)  # the index of the new token in the step
SPLIT_SLOT = constexpr(1)  # the request's slot
SPLIT_CONTEXT_LEN = constexpr(2)
SPLIT_INDEX = constexpr(3)  # which of the context's splits this is
SPLIT_COUNT = constexpr(4)  # how many splits the context has
SPLIT_KV_START = constexpr(5)  # The keys before this position are left to cascade attention.
SPLIT_RESULT = constexpr(6)  # the index of its partial result, or -1 if it writes the output itself
SPLIT_COLUMNS = constexpr(8)

# A merge joins the partial results of a token that has several. They are consecutive, with those of splits first.
MERGE_TOKEN = constexpr(0)
MERGE_FIRST_RESULT = constexpr(1)
MERGE_NUM_SPLITS = constexpr(2)
MERGE_NUM_RESULTS = constexpr(3)  # of splits and prefix tiles together
MERGE_COLUMNS = constexpr(4)

# A prefix tile is a work item of cascade attention: some pages of a common prefix, times some of their queries.
PREFIX_FIRST_QUERY = constexpr(0)  # This counts the queries that the members have for one KV head.
PREFIX_NUM_QUERIES = constexpr(1)
PREFIX_SLOT = constexpr(2)  # any request whose page table holds the prefix
PREFIX_FIRST_PAGE = constexpr(3)
PREFIX_END_PAGE = constexpr(4)
PREFIX_INDEX = constexpr(5)  # which of each member's prefix tiles this is
PREFIX_COLUMNS = constexpr(8)

# A member is a request in a prefix group. The requests of one group are adjacent.
MEMBER_TOKEN = constexpr(0)
MEMBER_FIRST_RESULT = constexpr(1)  # the index of the partial result of its first prefix tile
MEMBER_COLUMNS = constexpr(2)

# A tile is a run of consecutive queries from one chunk of a prompt.
TILE_TOKEN = constexpr(0)  # the index of its first token in the step
TILE_SLOT = constexpr(1)
TILE_POSITION = constexpr(2)  # of its first token
TILE_NUM_TOKENS = constexpr(3)
TILE_COLUMNS = constexpr(4)


class AttentionWork(NamedTuple):
    """The work tables of one step. `tiles` and `tile_tokens` are for prefill, and the other fields for decode."""

    splits: Tensor  # [n, SPLIT_COLUMNS]
    merges: Tensor  # [n, MERGE_COLUMNS]
    prefix_tiles: Tensor  # [n, PREFIX_COLUMNS]
    members: Tensor  # [n, MEMBER_COLUMNS]
    results: int  # how many partial results to make room for
    tiles: Tensor  # [n, TILE_COLUMNS]
    tile_tokens: int  # the most tokens that a tile has
    # A step that verifies drafts has this many consecutive tokens of every request, and no prefill or prefix tiles.
    # A split then names the first of them, its context ends with the last, and a partial result holds all of them.
    queries: int = 1
    causal: bool = True  # Otherwise a request's queries all see its whole context, as in a block of drafts.

    @property
    def is_empty(self) -> bool:
        return not len(self.splits) and not len(self.tiles)

    def emptied(self) -> "AttentionWork":
        """Returns tables without rows. With them, a paged layer only writes its cache, and its output is undefined."""
        return self._replace(
            splits=self.splits[:0],
            merges=self.merges[:0],
            prefix_tiles=self.prefix_tiles[:0],
            members=self.members[:0],
            tiles=self.tiles[:0],
        )


def split_target(kv_heads: int, gpu_info: DeviceInfo) -> int:
    """Returns how many splits fill the GPU.

    A step has at most this many more splits than requests, and at most this many merges.
    """
    return max(1, 2 * gpu_info.multiprocessors // kv_heads)


def prefix_tile_target(kv_heads: int, gpu_info: DeviceInfo) -> int:
    """Returns how many prefix tiles fill the GPU. Each takes a whole multiprocessor."""
    return max(1, gpu_info.multiprocessors // kv_heads)


def tile_sizes(head_dim: int, itemsize: int) -> tuple[int, int]:
    """Returns the number of queries in a prefill tile, for short contexts and for long ones.

    Short contexts take smaller tiles, so that two programs on a multiprocessor hide each other's start and end.
    """
    if itemsize == 2 or head_dim <= 64:
        return 64, 128
    return 32, 32


def split_contexts(
    tokens: Ints, slots: Ints, lengths: Ints, target: int, skipped: Ints | None = None, prefix_tiles: Ints | None = None
) -> tuple[Ints, Ints]:
    """Returns the splits, longest context first, and the merges. Contexts get splits in proportion to their lengths.

    With cascade attention, the first `skipped` keys of a context are left to as many tiles as `prefix_tiles` says.
    """
    splits = np.zeros((len(lengths), SPLIT_COLUMNS.value), np.int32)
    splits[:, SPLIT_TOKEN.value] = tokens
    splits[:, SPLIT_SLOT.value] = slots
    splits[:, SPLIT_CONTEXT_LEN.value] = lengths
    splits[:, SPLIT_COUNT.value] = 1
    splits[:, SPLIT_RESULT.value] = -1

    num_keys = lengths if skipped is None else lengths - skipped
    order = (-num_keys).argsort()
    total_keys = int(num_keys.sum())
    if skipped is not None:
        splits[:, SPLIT_KV_START.value] = skipped
    elif total_keys == 0 or int(num_keys[order[0]]) * target < 2 * total_keys:
        # Even the longest context gets only one split, which is usual with many requests.
        return splits.take(order, axis=0), np.zeros((0, MERGE_COLUMNS.value), np.int32)

    splits = splits.take(order, axis=0)
    sorted_keys = num_keys[order].astype(np.int64)
    most_splits = -(-sorted_keys // SHORTEST_SPLIT)
    num_splits = np.maximum(1, np.minimum(sorted_keys * target // total_keys, most_splits))
    num_results = num_splits if prefix_tiles is None else num_splits + prefix_tiles[order]
    first_result = num_results.cumsum() - num_results
    needs_merge = num_results > 1

    merges = np.empty((len(splits), MERGE_COLUMNS.value), np.int32)
    merges[:, MERGE_TOKEN.value] = splits[:, SPLIT_TOKEN.value]
    merges[:, MERGE_FIRST_RESULT.value] = first_result
    merges[:, MERGE_NUM_SPLITS.value] = num_splits
    merges[:, MERGE_NUM_RESULTS.value] = num_results

    # Each context's row is repeated for its splits. A split's index is its row less that of the context's first.
    splits[:, SPLIT_INDEX.value] = num_splits - num_splits.cumsum()
    splits[:, SPLIT_COUNT.value] = num_splits
    splits[:, SPLIT_RESULT.value] = np.where(needs_merge, first_result, -1)
    splits = splits.repeat(num_splits, axis=0)
    splits[:, SPLIT_INDEX.value] += np.arange(len(splits), dtype=np.int32)
    splits[:, SPLIT_RESULT.value] += splits[:, SPLIT_INDEX.value]
    return splits, merges[needs_merge]


def tile_chunks(tokens: Ints, slots: Ints, starts: Ints, counts: Ints, size: int) -> Ints:
    """Cuts chunks of prompts into tiles of `size` queries. The tiles that see the most keys come first."""
    tiles = []
    for token, slot, start, count in np.stack([tokens, slots, starts, counts], 1).tolist():
        for offset in range(0, count, size):
            num_tokens = min(size, count - offset)
            tiles.append((token + offset, slot, start + offset, num_tokens))  # in the order of the TILE_ columns
    position = TILE_POSITION.value
    tiles.sort(key=lambda tile: -tile[position])
    return np.array(tiles, np.int32).reshape(-1, TILE_COLUMNS.value)
