"""Finds, on the host, the pages that a step's decoding requests share, and cuts them into work for all at once."""

import itertools
from typing import NamedTuple

import numpy as np

from hocket.kernels.attention.work import Ints

MOST_LEVELS = 4  # of prefixes within prefixes. Each costs its requests another partial result.
# In keys that a request would read alone: what starting on a prefix costs, and what the kernel's launch does.
PREFIX_COST, LAUNCH_COST = 512, 4096


class PrefixGroups(NamedTuple):
    """`skipped` and `counts` are in the order in which the requests were given."""

    skipped: Ints  # leading tokens that shares cover
    counts: Ints  # of the shares that cover them
    sharers: Ints  # the requests, with those of one prefix side by side
    shares: Ints  # as in `AttentionWork`


class CascadeFinder(NamedTuple):
    """A share is up to `queries` queries of one KV head, times some pages."""

    group: int  # the queries that a request has for a KV head
    queries: int
    programs: int  # shares that fill the GPU
    page_size: int
    cost: float  # of a key in a share, in keys that a request reads alone

    def room(self, requests: int) -> tuple[int, int]:
        """The most shares, and the most partial results that they give."""
        shares = requests + MOST_LEVELS * requests * self.group // self.queries + self.programs
        return shares, MOST_LEVELS * requests + self.programs * -(-self.queries // self.group)

    def find(self, page_table: Ints, rows: Ints, positions: Ints) -> PrefixGroups | None:
        """For requests that each compute the token at one position. Only whole pages before it count."""
        whole = positions // self.page_size
        _, kinds, users = np.unique(page_table[rows, 0], return_inverse=True, return_counts=True)
        if len(some := np.flatnonzero((users[kinds] > 1) & (whole > 0))) < 2:
            return None
        width = int(whole[some].max()) + 1
        pages = np.empty((len(some), width), np.int32)
        pages[:, :-1], unshared = page_table[rows[some], : width - 1], np.arange(width) >= whole[some, None]
        np.copyto(pages, -1 - some[:, None], where=unshared)
        order = pages.view(f"V{4 * width}").ravel().argsort()
        pages, sharers = pages[order], some[order].astype(np.int32)
        if not (prefixes := self._prefixes((pages[1:] != pages[:-1]).argmax(1).tolist())):
            return None
        skipped, counts, shares = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.int32), []
        total = sum(self._tiles(stop - start) * (end - begin) for start, stop, begin, end in prefixes)
        for start, stop, begin, end in prefixes:
            parts, members = min(max(1, (end - begin) * self.programs // total), end - begin), sharers[start:stop]
            cuts = itertools.pairwise(begin + (end - begin) * part // parts for part in range(parts + 1))
            row, before, last = int(rows[members[0]]), int(counts[members[0]]), stop * self.group
            shares += [
                (first, min(self.queries, last - first), row, *cut, part, 0, 0)
                for part, cut in enumerate(cuts, before)
                for first in range(start * self.group, last, self.queries)
            ]
            skipped[members], counts[members] = end * self.page_size, before + parts
        shares.sort(key=lambda share: share[3] - share[4])
        return PrefixGroups(skipped, counts, sharers, np.array(shares, np.int32))

    def _tiles(self, requests: int) -> int:
        return -(-requests * self.group // self.queries)

    def _prefixes(self, common: list[int]) -> list[tuple[int, int, int, int]]:
        """Those that repay sharing, outer ones first: a range of the sorted requests, and a range of their pages.

        `common` has how many pages each request shares with the next.
        """
        found, saved, left = [], 0.0, [(0, len(common) + 1, 0, 0)]
        while left:
            start, stop, begin, level = left.pop()
            end = min(common[start : stop - 1])
            saving = (end - begin) * self.page_size * (stop - start - self.cost * self._tiles(stop - start))
            if saving > PREFIX_COST:
                found.append((start, stop, begin, end))
                saved, begin, level = saved + saving - PREFIX_COST, end, level + 1
            if level < MOST_LEVELS:
                cuts = [start, *(i + 1 for i in range(start, stop - 1) if common[i] == end), stop]
                left += [(a, b, begin, level) for a, b in itertools.pairwise(cuts) if b - a > self.cost]
        return found if saved > LAUNCH_COST else []
