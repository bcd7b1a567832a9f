"""Which prefixes have a copy of the recurrent layers' state. Their cached pages are of no use without one.

States lie in slots: one for each row, and then these.
"""

from collections import OrderedDict

from hocket.runtime.protocol.worker_messages import StepPlan


class Snapshots:
    def __init__(self, slots: range) -> None:
        self._blank = list(slots)
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the next to be overwritten first
        self._wanted: dict[bytes, int] = {}  # by the step that is being planned: the row to take each from

    def __contains__(self, name: bytes) -> bool:
        return name in self._slots

    def restore(self, name: bytes, row: int, plan: StepPlan) -> None:
        self._slots.move_to_end(name)
        plan.restores.append((row, self._slots[name]))

    def forget(self, name: bytes) -> None:
        if name in self._slots:
            self._blank.append(self._slots.pop(name))

    def want(self, name: bytes, row: int) -> None:
        self._wanted[name] = row

    def save(self, plan: StepPlan) -> None:
        """Last, since a step restores before it runs and saves after."""
        rows = {}
        for name, row in self._wanted.items():
            if name not in self._slots:
                self._slots[name] = self._blank.pop() if self._blank else self._slots.popitem(last=False)[1]
                rows[self._slots[name]] = row
        plan.saves, self._wanted = list(rows.items()), {}
