"""Gives requests their pages: cached ones for a known prefix, new ones as they grow, and none behind a sliding window.

A request has one page table for each group of layers with the same window. A table maps a page index, which is a
token's position divided by the page size, to a page of the pool.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hocket.runtime.model.cache_layout import window_pages
from hocket.runtime.protocol.inputs import ExtraKey
from hocket.runtime.protocol.worker_messages import Copies
from hocket.runtime.scheduler.page_hashes import extend_hashes
from hocket.runtime.scheduler.page_pool import PagePool
from hocket.runtime.scheduler.snapshots import Snapshots

# This many tokens are copied to or from the host beside one step, which takes about as long as a step of decoding.
COPIED_TOKENS = 1024


class Lookahead(NamedTuple):
    """How far a drafter makes a request's pages reach beyond its tokens."""

    positions: int = 0  # A request holds pages for this many more positions than it is known to have.
    hashed_tokens: int = 0  # A page's contents depend on this many tokens after its end.


NO_LOOKAHEAD = Lookahead()


@dataclass(slots=True)
class RequestPages:
    """The page tables and page hashes of one request."""

    token_ids: list[int]  # This is the request's own list, which grows with its answer.
    extra_keys: tuple[ExtraKey, ...] = ()
    hashes: list[bytes] = field(default_factory=list)  # by page index; computed when first needed
    tables: list[list[int]] = field(default_factory=list)
    first_held: list[int] = field(default_factory=list)  # For each table, the first index whose page is still held.
    num_published: int = 0  # The pages below this index have been offered to the prefix cache.
    num_matched: int = 0  # The last lookup matched this many pages, whether or not they had a snapshot.


class PageTables:
    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        step_tokens: int,
        windows: Sequence[int | None],
        prefix_caching: bool,
        snapshots: Snapshots | None = None,
        lookahead: Lookahead = NO_LOOKAHEAD,
    ) -> None:
        self.has_sliding_window = any(windows)
        self._pool = pool
        self._page_size = page_size
        self._step_tokens = step_tokens
        self._windows = windows
        self._prefix_caching = prefix_caching
        self._snapshots = snapshots
        self._lookahead = lookahead
        # A table with a sliding window holds at most this many pages at once.
        self._max_held = [window_pages(window, step_tokens + lookahead.positions, page_size) for window in windows]

    @property
    def num_used_pages(self) -> int:
        """Counts in the unit that users see, in which a page holds its tokens for all layers."""
        return math.ceil((self._pool.size - self._pool.num_free) / len(self._windows))

    def find(self, pages: RequestPages, num_tokens: int) -> int:
        """Returns how many pages a request can skip, within its first `num_tokens`.

        It can skip to any page boundary at which every table has cached all the pages that the next token attends to.
        """
        pages.num_matched = 0
        if not self._prefix_caching:
            return 0
        num_cached = 0
        run_lengths = [0] * len(self._windows)  # For each table, how many pages in a row were found up to here.
        for num_pages in range(1, self.num_hashable_pages(pages, num_tokens) + 1):
            is_complete = True
            for table, window in enumerate(self._windows):
                if self._hash(pages, table, num_pages - 1) in self._pool:
                    run_lengths[table] += 1
                else:
                    run_lengths[table] = 0
                num_visible = num_pages - self._first_visible(window, num_pages * self._page_size)
                if run_lengths[table] < num_visible:
                    if window is None:
                        return num_cached  # Full attention needs the missing page at every later boundary too.
                    is_complete = False
            if is_complete:
                pages.num_matched = num_pages
                if self._snapshots is None or pages.hashes[num_pages - 1] in self._snapshots:
                    num_cached = num_pages
        return num_cached

    def page_hashes(self, pages: RequestPages, num_pages: int) -> list[bytes]:
        """Returns the request's page hashes, of which there are then at least `num_pages`."""
        if len(pages.hashes) < num_pages:
            tokens_after = self._lookahead.hashed_tokens
            extend_hashes(pages.hashes, pages.token_ids, self._page_size, num_pages, pages.extra_keys, tokens_after)
        return pages.hashes

    def num_hashable_pages(self, pages: RequestPages, num_tokens: int) -> int:
        """Returns how many pages within `num_tokens` are full, and have all the tokens that their hashes cover."""
        return min(num_tokens, len(pages.token_ids) - self._lookahead.hashed_tokens) // self._page_size

    def num_pages_needed(self, pages: RequestPages, num_cached: int, num_tokens: int) -> int:
        """Returns how many of the pool's free pages `open` would use up."""
        ends = self._table_ends(num_cached * self._page_size, num_tokens)
        num_new = sum(end - num_cached for end in ends)
        return self._pool.num_needed(self._prefix_hashes(pages, num_cached), num_new)

    def bring_back(self, pages: RequestPages, num_cached: int) -> bool:
        """Loads a step's worth of the prefix from the host. Returns whether the request must wait for any of it."""
        if not self._pool.host.size:
            return False
        return self._pool.bring_back(self._prefix_hashes(pages, num_cached), self._pool_pages_for(COPIED_TOKENS))

    def open(self, pages: RequestPages, num_cached: int, num_tokens: int) -> None:
        """Takes all the pages that a starting request can hold at once, so that no prompt gets stuck half read."""
        start = num_cached * self._page_size
        ends = self._table_ends(start, num_tokens)
        num_new = sum(end - num_cached for end in ends)
        taken = iter(self._pool.take(self._prefix_hashes(pages, num_cached), num_new))
        pages.num_published = num_cached
        pages.first_held = [self._first_visible(window, start) for window in self._windows]
        pages.tables = [[0] * first for first in pages.first_held]  # The entries behind a window are never read.
        for index in range(min(pages.first_held), max(ends)):
            for table, first, end in zip(pages.tables, pages.first_held, ends, strict=True):
                if first <= index < end:
                    table.append(next(taken))

    def advance(self, pages: RequestPages, start: int, num_tokens: int) -> list[tuple[int, int, int]] | None:
        """Prepares the tables for a step that computes from position `start` on.

        Returns the table, page index and page of each new entry, or None if too few pages are free.
        """
        self._release_behind_windows(pages, start)
        wanted = [
            (table, index)
            for table, end in enumerate(self._table_ends(start, num_tokens))
            for index in range(len(pages.tables[table]), end)
        ]
        if len(wanted) > self._pool.num_free:
            return None
        entries = []
        for (table, index), page in zip(wanted, self._pool.take((), len(wanted)), strict=True):
            pages.tables[table].append(page)
            entries.append((table, index, page))
        return entries

    def most_tokens_held(self, num_tokens: int) -> int:
        """Returns how long a request of `num_tokens` can grow before it needs another page."""
        ahead = self._lookahead.positions
        return math.ceil((num_tokens + ahead) / self._page_size) * self._page_size - ahead

    def publish(self, pages: RequestPages, num_computed_tokens: int) -> None:
        """Offers the pages that have become full to the prefix cache."""
        num_full = self.num_hashable_pages(pages, num_computed_tokens)
        if not self._prefix_caching or num_full <= pages.num_published:
            return
        for table, entries in enumerate(pages.tables):
            first = max(pages.first_held[table], pages.num_published)
            for index in range(first, min(num_full, len(entries))):
                self._pool.publish(entries[index], self._hash(pages, table, index))
        pages.num_published = num_full

    def close(self, pages: RequestPages) -> None:
        """Releases all of a request's pages, in the order of their indices.

        Pages that fell behind a window and are still cached are released again among them. Otherwise they would be
        evicted first, and no shorter prefix would survive.
        """
        held: list[tuple[int, int]] = []  # page index, page
        for table, entries in enumerate(pages.tables):
            first = pages.first_held[table]
            for index in range(min(first, pages.num_published)):
                page = self._pool.hold(self._hash(pages, table, index))
                if page is not None:
                    held.append((index, page))
            held += enumerate(entries[first:], first)
        self._pool.release(page for _, page in sorted(held))
        pages.tables = []
        pages.first_held = []

    def forget(self, pages: RequestPages) -> None:
        """Takes all that a request has read or written out of the prefix cache."""
        for index, page_hash in enumerate(pages.hashes):
            for table in range(len(self._windows)):
                self._pool.forget(self._hash(pages, table, index))
            if self._snapshots is not None:
                self._snapshots.forget(page_hash)

    def take_copies(self, counts: Sequence[int]) -> Copies | None:
        """Returns the copies to and from the host for a step with those token counts.

        Saving keeps pace with the step, and stays two steps ahead of eviction.
        """
        pool = self._pool
        if pool.host.size:
            num_spare = min(self._pool_pages_for(2 * self._step_tokens), pool.size // 4, pool.host.size // 4)
            max_pages = self._pool_pages_for(max(COPIED_TOKENS, sum(counts)))
            pool.save_ahead(num_spare, max_pages)
        return pool.host.take_copies()

    def _release_behind_windows(self, pages: RequestPages, start: int) -> None:
        for table, window in enumerate(self._windows):
            first = self._first_visible(window, start)
            if first > pages.first_held[table]:
                self._pool.release(reversed(pages.tables[table][pages.first_held[table] : first]))
                pages.first_held[table] = first

    def _pool_pages_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self._page_size) * len(self._windows)

    def _first_visible(self, window: int | None, position: int) -> int:
        """Returns the index of the first page that the token at `position` attends to."""
        if not window:
            return 0
        return max(0, position + 1 - window) // self._page_size

    def _table_ends(self, start: int, num_tokens: int) -> list[int]:
        """Returns how long each table must be for a step that computes from position `start` on."""
        num_pages = math.ceil((num_tokens + self._lookahead.positions) / self._page_size)
        return [
            min(num_pages, self._first_visible(window, start) + max_held) if max_held else num_pages
            for window, max_held in zip(self._windows, self._max_held, strict=True)
        ]

    def _prefix_hashes(self, pages: RequestPages, num_cached: int) -> list[bytes]:
        """Returns the hashes of the cached pages that a request reads after skipping `num_cached`, by page index."""
        firsts = [self._first_visible(window, num_cached * self._page_size) for window in self._windows]
        return [
            self._hash(pages, table, index)
            for index in range(num_cached)
            for table, first in enumerate(firsts)
            if first <= index
        ]

    def _hash(self, pages: RequestPages, table: int, index: int) -> bytes:
        """The pool holds the pages of all tables, so it knows a page by its hash and its table's number."""
        if index >= len(pages.hashes):
            self.page_hashes(pages, index + 1)
        return pages.hashes[index] + bytes([table])
