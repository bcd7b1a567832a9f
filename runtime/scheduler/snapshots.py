"""Which prefixes have a snapshot: a copy of the recurrent layers' state. Their cached pages are useless without one.

The workers keep recurrent states in slots. The running requests' slots come first, and the snapshots' slots follow. A
snapshot is found by the hash of its prefix's last page.
"""

from collections import OrderedDict

from hocket.runtime.protocol.worker_messages import StepPlan


class Snapshots:
    def __init__(self, slots: range) -> None:
        self._blank = list(slots)
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # The next to be overwritten comes first.
        self._wanted: dict[bytes, int] = {}  # The step that is being planned takes these from those requests' slots.

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._slot_of

    def restore(self, page_hash: bytes, request_slot: int, step: StepPlan) -> None:
        self._slot_of.move_to_end(page_hash)
        step.restores.append((request_slot, self._slot_of[page_hash]))

    def forget(self, page_hash: bytes) -> None:
        if page_hash in self._slot_of:
            self._blank.append(self._slot_of.pop(page_hash))

    def want(self, page_hash: bytes, request_slot: int) -> None:
        self._wanted[page_hash] = request_slot

    def save(self, step: StepPlan) -> None:
        """Adds the wanted snapshots to a step. It comes last, as a step restores before it runs and saves after."""
        source_of = {}
        for page_hash, request_slot in self._wanted.items():
            if page_hash not in self._slot_of:
                slot = self._take_slot()
                self._slot_of[page_hash] = slot
                source_of[slot] = request_slot
        step.saves = list(source_of.items())
        self._wanted = {}

    def _take_slot(self) -> int:
        if self._blank:
            return self._blank.pop()
        _, slot = self._slot_of.popitem(last=False)
        return slot
