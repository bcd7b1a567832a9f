"""Plans cascade attention on the host: finds the prefixes that a step's decoding requests have in common.

The pages of such a prefix are read once for all its requests, in the work items that `work.py` calls prefix tiles.
"""

import itertools
from typing import NamedTuple

import numpy as np

from hocket.kernels.attention.work import PREFIX_END_PAGE, PREFIX_FIRST_PAGE, Ints

MOST_LEVELS = 4  # Prefixes nest at most this deep, because each level costs its requests another partial result.
# These costs count keys that a request would read by itself.
PREFIX_COST = 512  # of starting on a prefix
LAUNCH_COST = 4096  # of launching the kernel


class PrefixGroups(NamedTuple):
    """The cascade plan of one step. `skipped` and `counts` are in the order in which the requests were given."""

    skipped: Ints  # how many of each request's leading tokens the prefix tiles cover
    counts: Ints  # how many prefix tiles cover them
    members: Ints  # the requests' indices, sorted so that those with a common prefix are adjacent
    prefix_tiles: Ints  # [n, PREFIX_COLUMNS]


class CascadeFinder(NamedTuple):
    """Finds prefix groups for one model and GPU."""

    group: int  # the queries that a request has for one KV head
    queries: int  # the most queries in a prefix tile
    programs: int  # how many prefix tiles fill the GPU
    page_size: int
    cost: float  # of a key in a prefix tile, in keys that a request reads by itself

    def room(self, requests: int) -> tuple[int, int]:
        """Returns the most prefix tiles that so many requests can have, and the most partial results from them."""
        most_tiles = requests + MOST_LEVELS * requests * self.group // self.queries + self.programs
        requests_per_tile = -(-self.queries // self.group)
        most_results = MOST_LEVELS * requests + self.programs * requests_per_tile
        return most_tiles, most_results

    def find(self, page_table: Ints, slots: Ints, positions: Ints) -> PrefixGroups | None:
        """Plans for requests that each compute the token at one position. Only full pages before it can be shared.

        Returns None if cascade attention would not pay.
        """
        full_pages = positions // self.page_size
        _, first_page_ids, num_users = np.unique(page_table[slots, 0], return_inverse=True, return_counts=True)
        candidates = np.flatnonzero((num_users[first_page_ids] > 1) & (full_pages > 0))
        if len(candidates) < 2:
            return None

        # After its full pages, each row is filled with a negative number of its own, so that any two rows differ.
        width = int(full_pages[candidates].max()) + 1
        pages = np.empty((len(candidates), width), np.int32)
        pages[:, :-1] = page_table[slots[candidates], : width - 1]
        unshared = np.arange(width) >= full_pages[candidates, None]
        np.copyto(pages, -1 - candidates[:, None], where=unshared)

        # Sorting the rows as strings of bytes makes those with a common prefix adjacent.
        order = pages.view(f"V{4 * width}").ravel().argsort()
        pages = pages[order]
        members = candidates[order].astype(np.int32)
        common_pages = (pages[1:] != pages[:-1]).argmax(1).tolist()
        prefixes = self._prefixes(common_pages)
        if not prefixes:
            return None
        return self._cut_into_tiles(prefixes, members, slots)

    def _query_blocks(self, num_requests: int) -> int:
        return -(-num_requests * self.group // self.queries)

    def _prefixes(self, common_pages: list[int]) -> list[tuple[int, int, int, int]]:
        """Returns the prefixes that repay sharing, outer ones first.

        Each is a range of the sorted requests, then a range of their pages. `common_pages` says how many pages each
        request has in common with the next.
        """
        prefixes = []
        total_saving = 0.0
        pending = [(0, len(common_pages) + 1, 0, 0)]
        while pending:
            start, stop, first_page, level = pending.pop()
            end_page = min(common_pages[start : stop - 1])
            num_requests = stop - start
            saving_per_key = num_requests - self.cost * self._query_blocks(num_requests)
            saving = (end_page - first_page) * self.page_size * saving_per_key
            if saving > PREFIX_COST:
                prefixes.append((start, stop, first_page, end_page))
                total_saving += saving - PREFIX_COST
                first_page = end_page
                level += 1
            if level < MOST_LEVELS:  # Go on with each run of requests that has more than these pages in common.
                cuts = [i + 1 for i in range(start, stop - 1) if common_pages[i] == end_page]
                runs = itertools.pairwise([start, *cuts, stop])
                pending += [(low, high, first_page, level) for low, high in runs if high - low > self.cost]
        return prefixes if total_saving > LAUNCH_COST else []

    def _cut_into_tiles(self, prefixes: list[tuple[int, int, int, int]], members: Ints, slots: Ints) -> PrefixGroups:
        """Splits each prefix's pages in proportion to their work, so that all the tiles together fill the GPU."""
        skipped = np.zeros(len(slots), np.int32)
        counts = np.zeros(len(slots), np.int32)
        total_work = sum(self._query_blocks(stop - start) * (end - first) for start, stop, first, end in prefixes)
        tiles = []
        for start, stop, first_page, end_page in prefixes:
            group_members = members[start:stop]
            slot = int(slots[group_members[0]])
            outer_tiles = int(counts[group_members[0]])
            num_pages = end_page - first_page
            num_splits = min(max(1, num_pages * self.programs // total_work), num_pages)
            page_bounds = (first_page + num_pages * split // num_splits for split in range(num_splits + 1))
            end_query = stop * self.group
            for index, (low, high) in enumerate(itertools.pairwise(page_bounds), outer_tiles):
                for first_query in range(start * self.group, end_query, self.queries):
                    num_queries = min(self.queries, end_query - first_query)
                    # This is the order of the PREFIX_ columns, of which the last two are padding.
                    tiles.append((first_query, num_queries, slot, low, high, index, 0, 0))
            skipped[group_members] = end_page * self.page_size
            counts[group_members] = outer_tiles + num_splits

        tiles.sort(key=lambda tile: tile[PREFIX_FIRST_PAGE.value] - tile[PREFIX_END_PAGE.value])  # longest first
        return PrefixGroups(skipped=skipped, counts=counts, members=members, prefix_tiles=np.array(tiles, np.int32))
