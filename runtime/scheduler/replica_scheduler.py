"""A replica's steps. Each lane has a scheduler, and all lanes step together, since they share the experts.

In a pipeline, a request's next token can start only when its last has left the final stage. So requests take turns:
a step goes to those that are ripe, having last drawn at least as many steps ago as there are stages.
"""

import itertools
from collections import deque
from collections.abc import Sequence

from hocket.runtime.protocol.frontend_messages import NewRequest, Outputs, Stats
from hocket.runtime.protocol.worker_messages import StepMasks, StepPlan, StepResult
from hocket.runtime.scheduler.joint_step import joint_step
from hocket.runtime.scheduler.pooling import PoolingScheduler
from hocket.runtime.scheduler.scheduler import PipelineSlot, Request, Scheduler


class ReplicaScheduler:
    def __init__(
        self,
        schedulers: Sequence[Scheduler | PoolingScheduler],
        stages: int,
        most_in_flight: int,
        tile_tokens: int | None = None,
    ) -> None:
        """With `tile_tokens`, each step says which graph it takes. Ranks that share collectives need that."""
        self._tile_tokens = tile_tokens
        self._schedulers, self._stages, self._most_in_flight = schedulers, stages, most_in_flight
        self._scheduled, self._retired = 0, [0] * len(schedulers)
        self._unmasked: deque[list[list[Request]]] = deque()  # for steps that await masks: whose, in each lane

    @property
    def steps_in_flight(self) -> int:
        return self._scheduled - min(self._retired)

    @property
    def stats(self) -> Stats:
        return Stats.total([scheduler.stats for scheduler in self._schedulers])

    def add(self, new: NewRequest) -> None:
        """To the lane with most of its prompt cached, among those that are not much busier than the idlest."""
        request, lanes = Request.of(new), self._schedulers
        if len(lanes) > 1:
            least = min(lane.requests for lane in lanes)
            lanes = [lane for lane in lanes if lane.requests <= 1.25 * least + 1]
            # Pages that still lack a snapshot count next, so that one gets made.
            lanes.sort(key=lambda lane: (-lane.cached_pages(request), -request.pages.fork, lane.requests))
        lanes[0].add(request)

    def cancel(self, request_id: int) -> None:
        for scheduler in self._schedulers:
            scheduler.cancel(request_id)

    def add_masks(self, masks: dict[int, bytes]) -> None:
        for scheduler in self._schedulers:
            for request_id, mask in masks.items():
                if request := scheduler.get(request_id):
                    request.mask = mask

    def take_masks(self) -> list[StepMasks] | None:
        """Each lane's, for the oldest step that awaits any, once all have come."""
        if not self._unmasked or any(r.mask is None and not r.finished for lane in self._unmasked[0] for r in lane):
            return None
        lanes = self._unmasked.popleft()
        masks = [StepMasks([request.mask or b"" for request in lane]) for lane in lanes]
        for request in itertools.chain(*lanes):
            request.mask = None
        return masks

    def schedule(self) -> list[StepPlan] | None:
        """A plan for each lane, empty for an idle one. Requests that are not ripe go only if no others can."""
        # A first stage that waits for a masked token reads no plans, and a large one would block the controller.
        if self.steps_in_flight >= self._most_in_flight or (self._unmasked and self._stages > 1):
            return None
        number, ahead = self._scheduled + 1, self._most_in_flight - self._stages + 1
        for ready in range(max(number - self._stages, min(self._retired)), number):
            turn = PipelineSlot(number, ready, self._stages, ahead) if self._stages > 1 else None
            plans = [scheduler.schedule(turn) for scheduler in self._schedulers]
            if any(plans):
                self._scheduled = number
                filled = [plan or lane.idle() for plan, lane in zip(plans, self._schedulers, strict=True)]
                return self._in_step(filled, ready)
        return None

    def retire(self, lane: int, result: StepResult) -> Outputs:
        self._retired[lane] += 1
        outputs = self._schedulers[lane].retire(result)
        outputs.stats = self.stats
        return outputs

    def _in_step(self, plans: list[StepPlan], ready: int) -> list[StepPlan]:
        joint = None
        if self._tile_tokens:
            shared_tokens = max(scheduler.shared_tokens for scheduler in self._schedulers)
            joint = joint_step(plans, self._tile_tokens, shared_tokens)
        for plan in plans:
            plan.number = self._scheduled
            plan.ready = ready
            plan.joint = joint
        if any(plan.masked for plan in plans):
            self._unmasked.append([lane.masked(plan) for lane, plan in zip(self._schedulers, plans, strict=True)])
        return plans
