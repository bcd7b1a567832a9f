"""Decides each step of a model that only encodes: whole requests, in turns, for as long as they fit."""

from collections import deque

import numpy as np

from hocket.runtime.protocol.frontend_messages import Outputs, Stats
from hocket.runtime.protocol.worker_messages import StepPlan, StepResult
from hocket.runtime.scheduler.fair_queue import FairQueue
from hocket.runtime.scheduler.scheduler import PipelineSlot, Request


class PoolingScheduler:
    """Takes a Scheduler's place. A request is a bundle of texts, and lasts one step."""

    shared_tokens = 0

    def __init__(self, rows: int, step_tokens: int) -> None:
        self._rows, self._step_tokens = rows, step_tokens
        self._queue = FairQueue[Request](turn_size=1)
        self._waiting = self._queue.waiting
        self._in_flight: deque[list[Request]] = deque()

    @property
    def requests(self) -> int:
        return len(self._waiting) + self.stats.running

    @property
    def stats(self) -> Stats:
        return Stats(sum(map(len, self._in_flight)), len(self._waiting))

    def add(self, request: Request) -> None:
        self._queue.add(request)

    def cached_pages(self, request: Request) -> int:
        return 0

    def get(self, request_id: int) -> Request | None:
        return self._waiting.get(request_id)

    def masked(self, plan: StepPlan) -> list[Request]:
        return []

    def cancel(self, request_id: int) -> None:
        if request := self.get(request_id):
            self._queue.remove(request)

    def schedule(self, turn: PipelineSlot | None = None) -> StepPlan | None:
        taken, rows, tokens = list[Request](), self._rows, self._step_tokens
        while self._waiting:
            request = self._queue.first()
            rows, tokens = rows - len(request.inputs.texts), tokens - request.length
            if min(rows, tokens) < 0:
                break
            self._queue.start(request)
            taken.append(request)
        for request in taken:
            self._queue.remove(request)
        return self._step(taken) if taken else None

    def idle(self) -> StepPlan:
        return self._step([])

    def retire(self, result: StepResult) -> Outputs:
        ids = [request.id for request in self._in_flight.popleft()]
        outputs = Outputs()
        for index, vectors in result.prompt_states.items():
            if np.isfinite(np.frombuffer(vectors, np.float32)).all():
                outputs.finished[ids[index]] = "stop"
                outputs.cached_tokens[ids[index]] = 0
                outputs.prompt_states[ids[index]] = vectors
            else:
                outputs.non_finite.append(ids[index])
        return outputs

    def _step(self, requests: list[Request]) -> StepPlan:
        self._in_flight.append(requests)
        counts = [request.length for request in requests]
        bundles = [request.inputs for request in requests]
        return StepPlan(list(range(len(counts))), [0] * len(counts), counts, [], bundles=bundles)
