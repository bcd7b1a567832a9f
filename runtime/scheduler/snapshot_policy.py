"""Decides when a request's recurrent state is saved in a snapshot, and when a request starts from one.

A request takes snapshots in three places, each at the end of a page:

- At a fork, where its prompt leaves a cached prefix, or the prompt of a waiting request.
- After the last full page of its prompt.
- After the last full page of its answer so far. This one snapshot moves on with each page.
"""

import bisect
from collections.abc import Iterable

from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.runtime.scheduler.page_tables import PageTables
from hocket.runtime.scheduler.request import Request
from hocket.runtime.scheduler.snapshots import SnapshotOwner, Snapshots, UnhashedSnapshot

# A chat template may end a prompt with this many tokens that the next turn's prompt drops, such as empty reasoning.
MAX_DROPPED_TOKENS = 4


class SnapshotPolicy:
    def __init__(self, snapshots: Snapshots, tables: PageTables, page_size: int) -> None:
        self._snapshots = snapshots
        self._tables = tables
        self._page_size = page_size
        # The rest is about the step that is being planned.
        self._prompt_saves: dict[bytes, tuple[int, SnapshotOwner | None]] = {}  # the request's slot, and the owner
        self._answer_saves: list[tuple[Request, int]] = []  # Each has the number of pages that the state will cover.
        self._coming: set[bytes] = set()  # The step's requests will take these snapshots, now or in a later chunk.

    def must_wait(self, request: Request, num_cached: int) -> bool:
        """Whether a running request is about to take a snapshot that lets this one skip more than it can now."""
        if not self._coming:
            return False
        num_pages = self._num_skippable_pages(request)
        hashes = self._tables.page_hashes(request.pages, num_pages)
        return not self._coming.isdisjoint(hashes[num_cached:num_pages])

    def start(self, request: Request, num_cached: int, step: StepPlan) -> None:
        """Has the step start a request's recurrent layers from the snapshot of its cached prefix."""
        if not num_cached:
            return
        owner = self._owner(request)
        page_hash = self._hash_at(request, num_cached)
        holder = self._snapshots.owner_of(page_hash)
        if holder is not None and holder is not owner:
            if not holder.is_continued and holder.is_continued_by(request.token_ids):
                holder.is_continued = True
                owner.previous = holder
            else:
                holder = None  # It has become a fork.
        is_end_of_prompt = num_cached == self._num_prompt_pages(request)
        if is_end_of_prompt and holder is not None:
            holder = owner
            owner.prompt_hash = page_hash
        step.restores.append((request.slot, self._snapshots.use(page_hash, holder)))
        if is_end_of_prompt:
            self._supersede_previous(owner)

    def end_of_chunk(self, request: Request, start: int, stop: int, waiting: Iterable[Request]) -> int:
        """Returns where a chunk of prefill should end: at `stop`, or earlier to take a snapshot."""
        num_done = start // self._page_size
        num_full = (request.num_tokens - 1) // self._page_size
        if num_full <= num_done or request.num_tokens_in_flight:
            return stop
        owner = self._owner(request)
        forks = {self._num_common_pages(request, other, num_done, num_full) for other in waiting}
        if owner.previous is None:  # Otherwise the cached pages are its own conversation's, and nothing forks there.
            forks.add(request.pages.num_matched)
        prompt_end = self._num_prompt_pages(request)
        ahead = [num_pages for num_pages in (*forks, prompt_end) if num_pages > num_done]
        self._coming.update(self._hash_at(request, num_pages) for num_pages in ahead)
        if not ahead or min(ahead) * self._page_size > stop:
            return stop

        num_pages = min(ahead)
        page_hash = self._hash_at(request, num_pages)
        self._prompt_saves[page_hash] = (request.slot, None if num_pages in forks else owner)
        if num_pages == prompt_end:
            owner.prompt_hash = page_hash
            self._supersede_previous(owner)
        return num_pages * self._page_size

    def save_answer(self, request: Request) -> None:
        """Moves the request's snapshot to the end of this step, which computes all its tokens and fills a page."""
        self._answer_saves.append((request, request.num_tokens // self._page_size))

    def add_saves(self, step: StepPlan) -> None:
        """This comes last in planning a step, as a step restores before it runs and saves after."""
        source_of = {}
        for page_hash, (request_slot, owner) in self._prompt_saves.items():
            if page_hash in self._snapshots:
                self._snapshots.use(page_hash, owner)
            elif (slot := self._snapshots.take_slot(for_answer=False)) is not None:
                self._snapshots.add_prompt(page_hash, slot, owner)
                source_of[slot] = request_slot
        for request, num_pages in self._answer_saves:
            owner = self._owner(request)
            if (slot := self._slot_for_answer(owner)) is not None:
                owner.unhashed = UnhashedSnapshot(slot=slot, num_pages=num_pages, step=step)
                source_of[slot] = request.slot
        step.saves = list(source_of.items())
        self._prompt_saves = {}
        self._answer_saves = []
        self._coming = set()

    def publish(self, request: Request) -> None:
        """Lets other requests find the snapshot of an answer and its pages, if their tokens have all arrived."""
        owner = request.snapshot_owner
        if owner is None or owner.unhashed is None:
            return
        slot, num_pages, step = owner.unhashed
        num_tokens = num_pages * self._page_size
        if self._tables.num_hashable_pages(request.pages, num_tokens) < num_pages:
            return
        owner.unhashed = None
        page_hash = self._hash_at(request, num_pages)
        # A step gets its drafts after it has been planned. If it verified any, the saved state lacks its token.
        if step.num_drafts or page_hash in self._snapshots:
            self._snapshots.free(slot)
            return
        self._tables.publish(request.pages, num_tokens)
        self._snapshots.add_answer(page_hash, slot, owner)
        owner.answer_hash = page_hash

    def release(self, request: Request) -> None:
        """Call this before a request gives up its pages. A snapshot that still cannot be hashed is dropped."""
        self.publish(request)
        owner = request.snapshot_owner
        if owner is not None and owner.unhashed is not None:
            self._snapshots.free(owner.unhashed.slot)
            owner.unhashed = None

    def _slot_for_answer(self, owner: SnapshotOwner) -> int | None:
        if owner.unhashed is not None:
            return owner.unhashed.slot
        if owner.answer_hash and self._snapshots.owner_of(owner.answer_hash) is owner:
            return self._snapshots.remove(owner.answer_hash)
        return self._snapshots.take_slot(for_answer=True)

    def _supersede_previous(self, owner: SnapshotOwner) -> None:
        previous = owner.previous
        if previous is None:
            return
        owner.previous = None
        for page_hash in (previous.answer_hash, previous.prompt_hash):
            if page_hash and self._snapshots.owner_of(page_hash) is previous:
                self._snapshots.supersede(page_hash)

    def _owner(self, request: Request) -> SnapshotOwner:
        if request.snapshot_owner is None:
            tail_stop = max(0, request.num_prompt_tokens - MAX_DROPPED_TOKENS)
            tail_start = max(0, tail_stop - self._page_size)
            request.snapshot_owner = SnapshotOwner(
                num_prompt_tokens=request.num_prompt_tokens,
                tail_start=tail_start,
                tail=request.token_ids[tail_start:tail_stop],
            )
        return request.snapshot_owner

    def _num_common_pages(self, request: Request, other: Request, num_done: int, num_full: int) -> int:
        """Returns how many pages `other` could take over from `request`, or 0 if that is no more than `num_done`."""
        limit = min(num_full, self._num_skippable_pages(other))
        if limit <= num_done or self._hash_at(request, num_done + 1) != self._hash_at(other, num_done + 1):
            return 0
        hashes = self._tables.page_hashes(request.pages, limit)
        other_hashes = self._tables.page_hashes(other.pages, limit)
        return bisect.bisect_left(range(limit), True, key=lambda index: hashes[index] != other_hashes[index])

    def _num_prompt_pages(self, request: Request) -> int:
        """A request that repeats the prompt must still compute its last token."""
        return (request.num_prompt_tokens - 1) // self._page_size

    def _num_skippable_pages(self, request: Request) -> int:
        return self._tables.num_hashable_pages(request.pages, request.num_skippable_tokens)

    def _hash_at(self, request: Request, num_pages: int) -> bytes:
        return self._tables.page_hashes(request.pages, num_pages)[num_pages - 1]
