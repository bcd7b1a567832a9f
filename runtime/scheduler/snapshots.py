"""Which prefixes have a snapshot: a copy of the recurrent layers' state. Their cached pages are useless without one.

The workers keep recurrent states in slots. The running requests' slots come first, and the snapshots' slots follow. A
snapshot is found by the hash of its prefix's last page.

A snapshot belongs to the request that took it, until a request of another conversation uses it too. It is then a fork,
which has no owner and is never superseded.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from hocket.runtime.planning.memory import FORK_SNAPSHOTS
from hocket.runtime.protocol.worker_messages import StepPlan


class UnhashedSnapshot(NamedTuple):
    """A snapshot of an answer whose last tokens have not reached the controller, so that nothing can find it yet."""

    slot: int
    num_pages: int
    step: StepPlan  # The step that saves it.


@dataclass(slots=True, eq=False)
class SnapshotOwner:
    """One request's snapshots. This outlives the request, so that its conversation's next request can be recognized."""

    num_prompt_tokens: int
    tail_start: int
    tail: list[int]  # The next request's prompt repeats these tokens, from position `tail_start` on.
    prompt_hash: bytes | None = None
    answer_hash: bytes | None = None
    unhashed: UnhashedSnapshot | None = None
    previous: "SnapshotOwner | None" = None  # The conversation's last request, until its snapshots are superseded.
    is_continued: bool = False

    def is_continued_by(self, token_ids: list[int]) -> bool:
        tail_stop = self.tail_start + len(self.tail)
        return len(token_ids) > self.num_prompt_tokens and token_ids[self.tail_start : tail_stop] == self.tail


class Snapshots:
    def __init__(self, num_request_slots: int, num_snapshots: int) -> None:
        self._blank = list(range(num_request_slots, num_request_slots + num_snapshots))
        # Each of these maps page hashes to slots, with the next to be overwritten first.
        self._superseded: OrderedDict[bytes, int] = OrderedDict()
        self._answers: OrderedDict[bytes, int] = OrderedDict()
        self._prompts: OrderedDict[bytes, int] = OrderedDict()  # Forks are among these.
        self._owner_of: dict[bytes, SnapshotOwner | None] = {}
        # A prompt's snapshot serves the next turn even if a chat template rewrites the answer. So this many of the
        # latest ones never make way for an answer's.
        self._num_protected = num_request_slots + FORK_SNAPSHOTS

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._owner_of

    def owner_of(self, page_hash: bytes | None) -> SnapshotOwner | None:
        return self._owner_of.get(page_hash) if page_hash else None

    def use(self, page_hash: bytes, owner: SnapshotOwner | None) -> int:
        """Makes a snapshot the last to be evicted, gives it to `owner`, and returns its slot."""
        slot = self.remove(page_hash)
        self.add_prompt(page_hash, slot, owner)
        return slot

    def add_prompt(self, page_hash: bytes, slot: int, owner: SnapshotOwner | None) -> None:
        self._prompts[page_hash] = slot
        self._owner_of[page_hash] = owner

    def add_answer(self, page_hash: bytes, slot: int, owner: SnapshotOwner) -> None:
        self._answers[page_hash] = slot
        self._owner_of[page_hash] = owner

    def supersede(self, page_hash: bytes) -> None:
        self._superseded[page_hash] = self.remove(page_hash)
        self._owner_of[page_hash] = None

    def remove(self, page_hash: bytes) -> int:
        """Returns the snapshot's slot, which the caller must fill again or free."""
        del self._owner_of[page_hash]
        if page_hash in self._prompts:
            return self._prompts.pop(page_hash)
        if page_hash in self._answers:
            return self._answers.pop(page_hash)
        return self._superseded.pop(page_hash)

    def free(self, slot: int) -> None:
        self._blank.append(slot)

    def forget(self, page_hash: bytes) -> None:
        if page_hash in self:
            self.free(self.remove(page_hash))

    def take_slot(self, for_answer: bool) -> int | None:
        """Returns a slot for a new snapshot, or None if no other may make way for it."""
        if self._blank:
            return self._blank.pop()
        if self._superseded:
            victims = self._superseded
        elif len(self._prompts) > self._num_protected:
            victims = self._prompts
        elif self._answers or for_answer:
            victims = self._answers
        else:
            victims = self._prompts
        return self.remove(next(iter(victims))) if victims else None
