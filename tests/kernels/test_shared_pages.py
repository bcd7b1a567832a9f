import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hocket.kernels.attention import cascade
from hocket.kernels.attention.cascade import CascadeFinder
from support.attention import check
from support.layouts import slow
from support.tensors import every_dtype, on_gpu

NESTED = [(slice(0, 9), 2), (slice(2, 7), 5), (slice(10, 13), 4)]


@every_dtype
@pytest.mark.parametrize(("codes", "window"), [("auto auto", None), slow("auto auto", 50), slow("int4 int4", None)])
def test_nested_prefixes_match_the_reference_beside_a_prompt(codes, window, dtype, monkeypatch):
    monkeypatch.setattr(cascade, "LAUNCH_COST", 0)
    monkeypatch.setattr(cascade, "PREFIX_COST", 0)
    requests = [(80 + i, 1) for i in range(14)] + [(3, 9)]
    requests[4] = (40, 1)  # It is still within a page that others share.
    work = check(requests, 5, 1, 64, 16, window, dtype, shared=NESTED, codes=codes, target=5)
    assert set(work.splits[:, 5].tolist()) == {0, 32, 64, 80}


@pytest.mark.parametrize(
    ("codes", "size", "count"), [on_gpu("auto auto", 128, 64), on_gpu("int4 int4", 128, 64), on_gpu("fp8 fp8", 256, 9)]
)
def test_a_long_prefix_matches_the_reference(codes, size, count):
    requests = [(8192 + 3 * i, 1) for i in range(count)]
    work = check(requests, 32, 8, size, 128, None, torch.bfloat16, shared=[(slice(0, count), 64)], codes=codes)
    assert (work.splits[:count, 5] == 8192).all()


def test_requests_that_share_a_prefix_read_it_once_for_each_tile_of_queries():
    table = np.tile(np.arange(66, dtype=np.int32), (64, 1))
    table[:, 64] = 100 + np.arange(64)
    found = CascadeFinder(4, 128, 16, 128, 1.5).find(table, np.arange(64), np.full(64, 8200))
    assert (found.prefix_tiles[:, 4] - found.prefix_tiles[:, 3]).sum() == 2 * 64 and len(found.prefix_tiles) == 16
    assert CascadeFinder(4, 128, 16, 128, 1.5).find(table, np.arange(2), np.full(2, 130)) is None


paths = st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=7), st.integers(0, 40)), min_size=2, max_size=60)


@given(paths, st.integers(1, 9), st.integers(1, 20), st.integers(1, 5))
def test_prefix_tiles_cover_just_the_skipped_pages_once_within_the_room_that_graphs_have(
    requests, group, programs, run
):
    names, table = collections.defaultdict(lambda: len(names)), np.zeros((len(requests), 40), np.int32)
    for row, (path, _) in enumerate(requests):  # What follows a row's own pages is stale, and looks shared.
        table[row, : run * len(path)] = [names[(*path[: place // run + 1], place)] for place in range(run * len(path))]
    pages = CascadeFinder(group, 32, programs, 256, 1.5)
    positions = np.array([256 * run * len(path) + more for path, more in requests])
    if not (found := pages.find(table, np.arange(len(requests)), positions)):
        return
    assert (
        len(found.prefix_tiles) <= pages.room(len(requests))[0] and found.counts.sum() <= pages.room(len(requests))[1]
    )
    read, parts = collections.defaultdict(list), collections.defaultdict(list)
    for first, count, row, begin, end, part, *_ in found.prefix_tiles.tolist():
        for query in range(first, first + count):
            read[found.members[query // group], query % group] += table[row, begin:end].tolist()
            parts[found.members[query // group], query % group].append(part)
    for row, position in enumerate(positions):
        for head in range(group):
            assert sorted(read[row, head]) == sorted(table[row, : found.skipped[row] // 256])
            assert sorted(parts[row, head]) == list(range(found.counts[row])) and found.skipped[row] <= position
