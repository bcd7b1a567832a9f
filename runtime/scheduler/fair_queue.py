"""The order in which waiting requests start, and which running ones make way, so that calls take turns.

A group is the requests of one call: its `n` choices, for each of its prompts. They start in order. A turn is a few of
them, which start together because they share their prompt's pages.

- Small groups fit in one turn. They are served first come, first served.
- Among large groups, those with the fewest turns running go first, and equals alternate.
- Small groups go before large ones, as long as the large ones keep a quarter of the running requests.

So a large group that is alone has the whole engine, and no kind of group starves.
"""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

LARGE_GROUPS_SHARE = 0.25
_SMALL = 0  # Small groups have this level, and large ones have higher levels.


def turn_size(num_slots: int) -> int:
    """A turn is a sixteenth of the scheduler's slots, but from 1 to 16 requests."""
    return min(max(num_slots // 16, 1), 16)


class Grouped(Protocol):
    id: int
    group: int


R = TypeVar("R", bound=Grouped)


@dataclass(slots=True, eq=False)
class _Group(Generic[R]):
    waiting: OrderedDict[int, R] = field(default_factory=OrderedDict)
    running: dict[int, R] = field(default_factory=dict)  # oldest first
    is_large: bool = False
    num_started: int = 0
    level: int | None = None  # The level of the queue that it is in, while any of its requests waits.


class FairQueue(Generic[R]):
    """No operation takes longer when more requests wait."""

    def __init__(self, turn_size: int) -> None:
        self.waiting: dict[int, R] = {}
        self.running: dict[int, R] = {}  # oldest first
        self._turn_size = turn_size
        self._groups: dict[int, _Group[R]] = {}
        self._queues: dict[int, OrderedDict[_Group[R], None]] = {}  # by level; none is empty
        self._running_large_groups: dict[_Group[R], None] = {}
        self._num_running_in_large_groups = 0

    def add(self, request: R) -> None:
        if request.group not in self._groups:
            self._groups[request.group] = _Group()
        group = self._groups[request.group]
        group.waiting[request.id] = request
        self.waiting[request.id] = request
        if not group.is_large and len(group.waiting) + len(group.running) > self._turn_size:
            group.is_large = True
            self._count_running(group, len(group.running))
        self._requeue(group)

    def first(self, passed_over: Container[int] = ()) -> R:
        """Returns the waiting request whose turn it is, leaving out those with the given ids. There must be one."""
        levels = sorted(self._queues)
        if len(levels) > 1 and levels[0] == _SMALL and self._is_below_share(self._num_running_in_large_groups):
            levels.append(levels.pop(0))  # The small groups go last.
        for level in levels:
            for group in self._queues[level]:
                for request in group.waiting.values():
                    if request.id not in passed_over:
                        return request
        raise LookupError("No other request is waiting.")

    def pass_turn(self, request: R) -> None:
        """Puts the request's group behind its equals."""
        group = self._groups[request.group]
        if group.level is not None:
            self._queues[group.level].move_to_end(group)

    def start(self, request: R) -> None:
        group = self._groups[request.group]
        group.running[request.id] = group.waiting.pop(request.id)
        self.running[request.id] = self.waiting.pop(request.id)
        self._count_running(group, 1)
        self._requeue(group)
        group.num_started += 1
        if group.is_large and group.num_started % self._turn_size == 0:
            self.pass_turn(request)

    def preempt(self, request: R) -> None:
        """Puts a running request back at the front of its group, and its group in front of its equals."""
        group = self._groups[request.group]
        self._stop(request, group)
        self.add(request)
        group.waiting.move_to_end(request.id, last=False)
        assert group.level is not None
        self._queues[group.level].move_to_end(group, last=False)

    def remove(self, request: R) -> None:
        group = self._groups[request.group]
        if request.id in self.running:
            self._stop(request, group)
        else:
            del group.waiting[request.id]
            del self.waiting[request.id]
        self._requeue(group)
        if not group.waiting and not group.running:
            del self._groups[request.group]

    def surplus(self) -> R | None:
        """The newest request of the group that runs most, if that is a large group and can spare it."""
        if not self._running_large_groups or self._is_below_share(self._num_running_in_large_groups - 1):
            return None
        largest = max(reversed(self._running_large_groups), key=lambda group: len(group.running))
        return next(reversed(largest.running.values())) if len(largest.running) > 1 else None

    def gives_way(self, running: R, waiting: R) -> bool:
        """Whether the waiting request would still go first, once the running one had been preempted."""
        giver = self._groups[running.group]
        taker = self._groups[waiting.group]
        return self._level(taker, len(taker.running)) < self._level(giver, len(giver.running) - 1)

    def _is_below_share(self, num_running: int) -> bool:
        return num_running < LARGE_GROUPS_SHARE * len(self.running)

    def _level(self, group: _Group[R], num_running: int) -> int:
        """Lower levels go first."""
        return 1 + num_running // self._turn_size if group.is_large else _SMALL

    def _stop(self, request: R, group: _Group[R]) -> None:
        del group.running[request.id]
        del self.running[request.id]
        self._count_running(group, -1)

    def _count_running(self, group: _Group[R], change: int) -> None:
        if not group.is_large:
            return
        self._num_running_in_large_groups += change
        if group.running:
            self._running_large_groups[group] = None
        else:
            self._running_large_groups.pop(group, None)

    def _requeue(self, group: _Group[R]) -> None:
        """A group whose level has not changed keeps its place."""
        level = self._level(group, len(group.running)) if group.waiting else None
        if level == group.level:
            return
        if group.level is not None:
            del self._queues[group.level][group]
            if not self._queues[group.level]:
                del self._queues[group.level]
        if level is not None:
            self._queues.setdefault(level, OrderedDict())[group] = None
        group.level = level
