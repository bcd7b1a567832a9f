"""The interface of the scheduler that each dp rank has.

`GenerationScheduler` implements it for models that generate, and `PoolingScheduler` for models that embed or rerank.
"""

from typing import NamedTuple, Protocol

from hocket.runtime.protocol.frontend_messages import Outputs, Stats
from hocket.runtime.protocol.worker_messages import StepPlan, StepResult
from hocket.runtime.scheduler.request import Request


class PipelineSlot(NamedTuple):
    """A step's place in a pipeline, which decides the requests that may decode in it."""

    number: int
    ready: int  # A request that has sampled in a later step than this one sits out.
    pp_size: int
    max_tokens_in_flight: int  # for one request


class PrefixHit(NamedTuple):
    """How much of a request is in a prefix cache. The greater of two is the better."""

    num_pages: int = 0  # The request can skip this many pages.
    num_pages_with_snapshot: int = 0  # It could skip this many, if there were a snapshot of their recurrent state.


class Scheduler(Protocol):
    @property
    def num_requests(self) -> int:
        """The running and the waiting requests together."""

    @property
    def num_shared_tokens(self) -> int:
        """The tokens in pages that several running requests use, counted once for each user but the first."""

    @property
    def stats(self) -> Stats: ...

    def prefix_hit(self, request: Request) -> PrefixHit:
        """Looks up a request, which need not have been added."""

    def add(self, request: Request) -> None: ...

    def get(self, request_id: int) -> Request | None: ...

    def cancel(self, request_id: int) -> None:
        """Does nothing if the request has ended, or belongs to another dp rank."""

    def schedule(self, pipeline_slot: PipelineSlot | None = None) -> StepPlan | None:
        """Plans the next step, which is in flight from then on. Returns None if no request can run."""

    def schedule_idle(self) -> StepPlan:
        """Plans an empty step, for when only other dp ranks have work."""

    def masked_requests(self) -> list[Request]:
        """The requests of the newest step that need a grammar mask, in the order of that step's `masked`."""

    def retire(self, result: StepResult) -> Outputs:
        """Takes in the result of the oldest step in flight."""
