"""Decides each step of a model that embeds or reranks: whole requests, in turn, for as long as they fit."""

from collections import deque

import numpy as np

from hocket.runtime.protocol.frontend_messages import Outputs, Stats
from hocket.runtime.protocol.worker_messages import StepPlan, StepResult
from hocket.runtime.scheduler.fair_queue import FairQueue
from hocket.runtime.scheduler.request import Request, RequestState
from hocket.runtime.scheduler.scheduler import PipelineSlot, PrefixHit


class PoolingScheduler:
    """Implements `Scheduler`. A request is a bundle of texts, lasts one step, samples nothing and uses no KV cache."""

    num_shared_tokens = 0

    def __init__(self, max_texts: int, step_tokens: int) -> None:
        self._max_texts = max_texts
        self._step_tokens = step_tokens
        self._queue = FairQueue[Request](turn_size=1)
        self._waiting = self._queue.waiting
        self._in_flight: deque[list[Request]] = deque()

    @property
    def num_requests(self) -> int:
        return len(self._waiting) + self.stats.running

    @property
    def stats(self) -> Stats:
        return Stats(running=sum(map(len, self._in_flight)), waiting=len(self._waiting))

    def prefix_hit(self, request: Request) -> PrefixHit:
        return PrefixHit()

    def add(self, request: Request) -> None:
        self._queue.add(request)

    def get(self, request_id: int) -> Request | None:
        """Finds only waiting requests, since nothing can be done about one whose only step is in flight."""
        return self._waiting.get(request_id)

    def cancel(self, request_id: int) -> None:
        if request := self.get(request_id):
            self._queue.remove(request)
            request.state = RequestState.FINISHED

    def masked_requests(self) -> list[Request]:
        return []

    def schedule(self, pipeline_slot: PipelineSlot | None = None) -> StepPlan | None:
        requests: list[Request] = []
        num_texts = 0
        num_tokens = 0
        while self._waiting:
            request = self._queue.first()
            num_texts += len(request.inputs.texts)
            num_tokens += request.num_tokens
            if num_texts > self._max_texts or num_tokens > self._step_tokens:
                break
            self._queue.start(request)
            request.state = RequestState.RUNNING
            requests.append(request)
        # They count as running while the step is filled, so that groups take turns within it.
        for request in requests:
            self._queue.remove(request)
        return self._step(requests) if requests else None

    def schedule_idle(self) -> StepPlan:
        return self._step([])

    def retire(self, result: StepResult) -> Outputs:
        requests = self._in_flight.popleft()
        outputs = Outputs()
        for index, vectors in result.prompt_states.items():
            request = requests[index]
            request.state = RequestState.FINISHED
            if np.isfinite(np.frombuffer(vectors, np.float32)).all():
                outputs.finished[request.id] = "stop"
                outputs.cached_tokens[request.id] = 0
                outputs.prompt_states[request.id] = vectors
            else:
                outputs.non_finite.append(request.id)
        return outputs

    def _step(self, requests: list[Request]) -> StepPlan:
        self._in_flight.append(requests)
        return StepPlan(
            slots=list(range(len(requests))),
            starts=[0] * len(requests),
            counts=[request.num_tokens for request in requests],
            samples=[],
            bundles=[request.inputs for request in requests],
        )
