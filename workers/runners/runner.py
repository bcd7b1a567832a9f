"""The interface through which a worker drives its model. `table.py` picks the implementation."""

from collections.abc import Callable
from typing import Protocol

from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.runners.results import PendingResult

ReportProgress = Callable[[int, int], None]  # It is told how many items are done, and how many there are.


class Runner(Protocol):
    """A worker calls the methods in this order, and `run` once for each step."""

    tile_tokens: int  # A tile of prefill attention has this many tokens. The controller needs it to choose graphs.

    def warm_up_steps(self) -> None:
        """Runs steps of padding that launch every variant of every kernel, and reach the peak of memory use."""

    def prepare(self, num_pages: int, barrier: Callable[[], None], progress: ReportProgress) -> int:
        """Does the rest of the start, once the size of the KV cache is known. Returns the number of CUDA graphs."""

    def run(self, step: StepPlan) -> PendingResult:
        """Launches a step, without waiting for the device."""
