"""The order in which waiting requests start, so that calls take turns.

A group is the requests of one call: its `n` choices, for each of its prompts. Within a group, requests start in order
of arrival. Among groups, the one with the fewest running requests goes first, and equals take turns. So a group that is
alone gets the whole engine, and groups of one request each are served first come, first served.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


class Grouped(Protocol):
    id: int
    group: int


R = TypeVar("R", bound=Grouped)


@dataclass(slots=True, eq=False)
class _Group(Generic[R]):
    waiting: OrderedDict[int, R] = field(default_factory=OrderedDict)
    running: dict[int, R] = field(default_factory=dict)  # oldest first


class FairQueue(Generic[R]):
    """No operation takes longer when more requests wait."""

    def __init__(self) -> None:
        self.waiting: dict[int, R] = {}
        self.running: dict[int, R] = {}  # oldest first
        self._groups: dict[int, _Group[R]] = {}
        # The groups that have a waiting request, by how many of their requests run.
        self._queues: dict[int, OrderedDict[_Group[R], None]] = {}
        self._running_several: dict[_Group[R], None] = {}

    @property
    def num_groups(self) -> int:
        return len(self._groups)

    def add(self, request: R) -> None:
        if request.group not in self._groups:
            self._groups[request.group] = _Group()
        group = self._groups[request.group]
        group.waiting[request.id] = request
        self.waiting[request.id] = request
        self._enqueue(group)

    def first(self) -> R:
        """The waiting request whose turn it is. There must be one."""
        queue = self._queues[min(self._queues)]
        group = next(iter(queue))
        return next(iter(group.waiting.values()))

    def pass_turn(self, request: R) -> None:
        """Puts a waiting request's group behind its equals."""
        group = self._groups[request.group]
        self._queues[len(group.running)].move_to_end(group)

    def start(self, request: R) -> None:
        group = self._groups[request.group]
        self._dequeue(group)
        group.running[request.id] = group.waiting.pop(request.id)
        self.running[request.id] = self.waiting.pop(request.id)
        if len(group.running) > 1:
            self._running_several[group] = None
        self._enqueue(group)

    def preempt(self, request: R) -> None:
        """Puts a running request back, at the front of its group, and its group in front of its equals."""
        group = self._groups[request.group]
        self._stop(request, group)
        self.add(request)
        group.waiting.move_to_end(request.id, last=False)
        self._queues[len(group.running)].move_to_end(group, last=False)

    def remove(self, request: R) -> None:
        group = self._groups[request.group]
        if request.id in self.running:
            self._stop(request, group)
            self._enqueue(group)
        else:
            if len(group.waiting) == 1:
                self._dequeue(group)
            del group.waiting[request.id]
            del self.waiting[request.id]
        if not group.waiting and not group.running:
            del self._groups[request.group]

    def num_running_in_group(self, request: R) -> int:
        return len(self._groups[request.group].running)

    def newest_of_largest_group(self) -> R | None:
        """Of the group with the most running requests. None if no group has several."""
        if not self._running_several:
            return None
        largest = max(reversed(self._running_several), key=lambda group: len(group.running))
        return next(reversed(largest.running.values()))

    def _stop(self, request: R, group: _Group[R]) -> None:
        self._dequeue(group)
        del group.running[request.id]
        del self.running[request.id]
        if len(group.running) == 1:
            del self._running_several[group]

    def _enqueue(self, group: _Group[R]) -> None:
        """A group that is in its queue already keeps its place."""
        if group.waiting:
            self._queues.setdefault(len(group.running), OrderedDict())[group] = None

    def _dequeue(self, group: _Group[R]) -> None:
        if group.waiting:
            queue = self._queues[len(group.running)]
            del queue[group]
            if not queue:
                del self._queues[len(group.running)]
