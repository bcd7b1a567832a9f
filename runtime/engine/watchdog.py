"""Notices a step that hangs although all its ranks still send heartbeats."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hocket.runtime.engine.liveness import Liveness
from hocket.runtime.errors import EngineError
from hocket.runtime.options import EngineOptions
from hocket.runtime.protocol.worker_messages import StepPlan

# Gives the most seconds that a working GPU could need for one dp rank's step.
SlowestStep = Callable[[StepPlan], float]


@dataclass(slots=True)
class _Step:
    by_dp_rank: Sequence[StepPlan]
    awaits_masks: bool


class Watchdog:
    """Times the oldest step in flight.

    A GPU spins while it waits, so its step gets a deadline that follows from its size. CPUs differ too much in speed
    for that, and show their progress instead: their step may go on for as long as some rank computes.
    """

    def __init__(self, liveness: Liveness, options: EngineOptions, slowest_step: SlowestStep | None) -> None:
        """`slowest_step` is None on CPUs."""
        self._liveness = liveness
        self._options = options
        self._slowest_step = slowest_step
        self._in_flight: deque[_Step] = deque()
        self._oldest_since = 0.0
        # A frozen rank holds up its step too. Its silence is the better report, so that must be noticed first.
        self._least_seconds = options.step_timeout or options.silence_seconds + 2 * options.beat_seconds

    def step_sent(self, by_dp_rank: Sequence[StepPlan]) -> None:
        if not self._in_flight:
            self._oldest_since = self._liveness.now
        awaits_masks = any(step.masked for step in by_dp_rank)
        self._in_flight.append(_Step(by_dp_rank, awaits_masks))

    def masks_sent(self) -> None:
        oldest = next(step for step in self._in_flight if step.awaits_masks)
        oldest.awaits_masks = False

    def check(self, steps_in_flight: int) -> None:
        """Raises if the oldest step is overdue."""
        now = self._liveness.now
        while len(self._in_flight) > steps_in_flight:
            self._in_flight.popleft()
            self._oldest_since = now
        if not self._in_flight:
            return
        if self._in_flight[0].awaits_masks:  # The front end holds it up, and no rank is at fault.
            self._oldest_since = now
        if now - self._oldest_since > self._least_seconds:
            self._check_long_step(self._in_flight[0], now - self._oldest_since)

    def _check_long_step(self, step: _Step, seconds: float) -> None:
        allowed = self._least_seconds
        if self._options.step_timeout:
            symptom = f"A step took over {allowed:g} s (--step-timeout)"
        elif self._slowest_step:
            allowed += max(map(self._slowest_step, step.by_dp_rank))
            if seconds <= allowed:
                return
            tokens = max(sum(each.counts) for each in step.by_dp_rank)
            symptom = f"A step of {tokens} tokens took over {allowed:.0f} s"
        else:
            if self._liveness.seconds_without_progress <= allowed:
                return
            symptom = f"In a step, no rank computed anything for {allowed:g} s"
        raise EngineError(f"{symptom}: a rank is stuck or cut off.")
