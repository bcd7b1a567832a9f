"""Gives requests their pages: cached ones for a known prefix, new ones as they grow, and none behind a window."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hocket.runtime.model.cache_layout import window_pages
from hocket.runtime.protocol.inputs import ExtraKey
from hocket.runtime.protocol.worker_messages import Copies, StepPlan
from hocket.runtime.scheduler.page_hashes import extend_hashes
from hocket.runtime.scheduler.page_pool import PagePool
from hocket.runtime.scheduler.snapshots import Snapshots

COPIED_TOKENS = 1024  # to or from the host beside one step, which takes about as long as a step of decoding


@dataclass(slots=True)
class Pages:
    """One request's."""

    token_ids: list[int]
    extra_keys: tuple[ExtraKey, ...] = ()
    hashes: list[bytes] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)  # in each table, the first place whose page is still held
    published: int = 0  # places
    fork: int = 0  # the places that it could have skipped, were there a snapshot for them


class PageTables:
    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        step_tokens: int,
        windows: Sequence[int | None],
        prefix_caching: bool,
        snapshots: Snapshots | None = None,
    ) -> None:
        self._snapshots = snapshots
        self._pool, self._size, self._step_tokens, self._caching = pool, page_size, step_tokens, prefix_caching
        self._windows, self._spans = windows, [window_pages(window, step_tokens, page_size) for window in windows]
        self.slide = any(windows)

    @property
    def used(self) -> int:
        """Counted in pages that hold their tokens for all layers."""
        return -((self._pool.free - self._pool.size) // len(self._windows))

    def find(self, pages: Pages, tokens: int) -> int:
        """After how many places, within the first `tokens`, every table has all that the next token will see."""
        found, pages.fork, runs = 0, 0, [0] * len(self._windows)
        for place in range(1, tokens // self._size + 1 if self._caching else 0):
            enough = True
            for table, window in enumerate(self._windows):
                runs[table] = runs[table] + 1 if self._name(pages, table, place - 1) in self._pool else 0
                if runs[table] < place - self._first(window, place * self._size):
                    if window is None:
                        return found
                    enough = False
            if enough:
                pages.fork = place
                found = place if self._snapshots is None or pages.hashes[place - 1] in self._snapshots else found
        return found

    def restore_state(self, pages: Pages, found: int, row: int, plan: StepPlan) -> None:
        if self._snapshots is not None and found:
            self._snapshots.restore(pages.hashes[found - 1], row, plan)

    def stop_for_snapshot(self, pages: Pages, row: int, start: int, stop: int, length: int) -> int:
        """Where a chunk ends. A state is kept where the request leaves a known prefix, and at its last whole page."""
        if self._snapshots is not None and length == len(pages.token_ids):
            for place in pages.fork, (length - 1) // self._size:
                if start < place * self._size <= stop:
                    extend_hashes(pages.hashes, pages.token_ids, self._size, place, pages.extra_keys)
                    self._snapshots.want(pages.hashes[place - 1], row)
                    return place * self._size
        return stop

    def fits(self, pages: Pages, found: int, length: int) -> bool:
        ends = self._ends(found * self._size, length)
        return self._pool.fits(self._names(pages, found), sum(ends) - found * len(ends))

    def bring_back(self, pages: Pages, found: int) -> bool:
        """Moves a step's worth of the prefix from the host, if any of it is there."""
        return bool(self._pool.host.size) and self._pool.bring_back(
            self._names(pages, found), self._in_pages(COPIED_TOKENS)
        )

    def open(self, pages: Pages, found: int, length: int) -> None:
        """Takes all the pages that the request can hold at once, so that no prompt sticks half-read."""
        start = found * self._size
        pages.firsts, ends = [self._first(window, start) for window in self._windows], self._ends(start, length)
        taken = iter(self._pool.take(self._names(pages, found), sum(ends) - found * len(ends)))
        pages.tables, pages.published = [[0] * first for first in pages.firsts], found
        for place in range(min(pages.firsts), max(ends)):
            for table, first, end in zip(pages.tables, pages.firsts, ends, strict=True):
                if first <= place < end:
                    table.append(next(taken))

    def advance(self, pages: Pages, start: int, length: int) -> list[tuple[int, int, int]] | None:
        """For a step from position `start`: the table, place and page of each new entry, or None if pages are short."""
        for index, (table, window) in enumerate(zip(pages.tables, self._windows, strict=True)):
            if (first := self._first(window, start)) > pages.firsts[index]:
                self._pool.release(reversed(table[pages.firsts[index] : first]))
                pages.firsts[index] = first
        ends = zip(pages.tables, self._ends(start, length), strict=True)
        wanted = [(index, place) for index, (table, end) in enumerate(ends) for place in range(len(table), end)]
        if len(wanted) > self._pool.free:
            return None
        entries = [(*where, page) for where, page in zip(wanted, self._pool.take((), len(wanted)), strict=True)]
        for index, _, page in entries:
            pages.tables[index].append(page)
        return entries

    def publish(self, pages: Pages, computed: int) -> None:
        if self._caching and (full := computed // self._size) > pages.published:
            for index, (table, first) in enumerate(zip(pages.tables, pages.firsts, strict=True)):
                for place in range(max(first, pages.published), min(full, len(table))):
                    self._pool.publish(table[place], self._name(pages, index, place))
            pages.published = full

    def close(self, pages: Pages) -> None:
        """Pages that fell behind a window and are still cached take their turn again, so a shorter prefix survives."""
        held: list[tuple[int, int]] = []
        for index, (table, first) in enumerate(zip(pages.tables, pages.firsts, strict=True)):
            behind = (self._pool.hold(self._name(pages, index, place)) for place in range(min(first, pages.published)))
            held += [(place, page) for place, page in enumerate(behind) if page is not None]
            held += enumerate(table[first:], first)
        self._pool.release(page for _, page in sorted(held))
        pages.tables, pages.firsts = [], []

    def forget(self, pages: Pages) -> None:
        """Takes all that a request has read or written out of the prefix cache."""
        for place, page_hash in enumerate(pages.hashes):
            for table in range(len(self._windows)):
                self._pool.forget(self._name(pages, table, place))
            if self._snapshots is not None:
                self._snapshots.forget(page_hash)

    def take_copies(self, counts: Sequence[int]) -> Copies | None:
        """For a step of those tokens. Saving keeps pace with it, and two steps ahead of eviction."""
        pool = self._pool
        if pool.host.size:
            spare = min(self._in_pages(2 * self._step_tokens), pool.size // 4, pool.host.size // 4)
            pool.save_ahead(spare, self._in_pages(max(COPIED_TOKENS, sum(counts))))
        return pool.host.take_copies()

    def _in_pages(self, tokens: int) -> int:
        return -(-tokens // self._size) * len(self._windows)

    def _first(self, window: int | None, start: int) -> int:
        return max(0, start + 1 - window) // self._size if window else 0

    def _ends(self, start: int, length: int) -> list[int]:
        end, limits = -(-length // self._size), zip(self._windows, self._spans, strict=True)
        return [min(end, self._first(window, start) + span) if span else end for window, span in limits]

    def _names(self, pages: Pages, found: int) -> list[bytes]:
        """Of the cached pages that a request reads if it starts after `found` places, place by place."""
        firsts = list(enumerate(self._first(window, found * self._size) for window in self._windows))
        return [self._name(pages, table, place) for place in range(found) for table, first in firsts if first <= place]

    def _name(self, pages: Pages, table: int, place: int) -> bytes:
        if place >= len(pages.hashes):
            extend_hashes(pages.hashes, pages.token_ids, self._size, place + 1, pages.extra_keys)
        return pages.hashes[place] + bytes([table])
