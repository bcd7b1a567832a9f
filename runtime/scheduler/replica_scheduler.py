"""Plans a replica's steps. Each dp rank has its own scheduler, and all step together, since they share the experts.

In a pipeline, a request's next token can start only when its last one has left the final stage. So requests take
turns: a step goes to those that are ready, which last sampled at least `pp_size` steps ago.
"""

import itertools
from collections import deque
from collections.abc import Sequence

from hocket.runtime.protocol.frontend_messages import NewRequest, Outputs, Stats
from hocket.runtime.protocol.worker_messages import StepMasks, StepPlan, StepResult
from hocket.runtime.scheduler.draft_policy import DraftPolicy
from hocket.runtime.scheduler.joint_step import joint_step
from hocket.runtime.scheduler.request import Request, RequestState
from hocket.runtime.scheduler.scheduler import PipelineSlot, Scheduler

# A dp rank takes no new request while it has more than this many times the idlest one's requests, plus the slack.
LOAD_RATIO = 1.25
LOAD_SLACK = 1


class ReplicaScheduler:
    def __init__(
        self,
        schedulers: Sequence[Scheduler],
        pp_size: int,
        max_steps_in_flight: int,
        tile_tokens: int | None = None,
        draft_policy: DraftPolicy | None = None,
    ) -> None:
        """`schedulers` are by dp rank.

        With `tile_tokens`, each step carries a JointStep, which ranks that share collectives need to choose a graph.
        """
        self._schedulers = schedulers
        self._pp_size = pp_size
        self._max_steps_in_flight = max_steps_in_flight
        self._tile_tokens = tile_tokens
        self._draft_policy = draft_policy
        self._num_scheduled = 0
        self._num_retired = [0] * len(schedulers)  # by dp rank
        # For each step whose grammar masks have not been sent: the requests that need one, by dp rank.
        self._awaiting_masks: deque[list[list[Request]]] = deque()

    @property
    def steps_in_flight(self) -> int:
        return self._num_scheduled - min(self._num_retired)

    @property
    def stats(self) -> Stats:
        return Stats.total([scheduler.stats for scheduler in self._schedulers])

    def add(self, new: NewRequest) -> None:
        request = Request.of(new)
        self._choose_scheduler(request).add(request)

    def cancel(self, request_id: int) -> None:
        for scheduler in self._schedulers:
            scheduler.cancel(request_id)

    def add_masks(self, masks: dict[int, list[bytes]]) -> None:
        for scheduler in self._schedulers:
            for request_id, own_masks in masks.items():
                if request := scheduler.get(request_id):
                    request.masks = own_masks

    def take_masks(self) -> list[StepMasks] | None:
        """Returns each dp rank's masks for the oldest step that awaits any, once all of them have arrived."""
        if not self._awaiting_masks:
            return None
        requests = list(itertools.chain(*self._awaiting_masks[0]))
        if any(request.masks is None and request.state is not RequestState.FINISHED for request in requests):
            return None
        by_dp_rank = self._awaiting_masks.popleft()
        masks = [StepMasks([request.masks or [] for request in masked]) for masked in by_dp_rank]
        for request in requests:
            request.masks = None
        return masks

    def schedule(self) -> list[StepPlan] | None:
        """Returns the next step of each dp rank, which is empty for an idle one, or None if no step can start."""
        if self.steps_in_flight >= self._max_steps_in_flight:
            return None
        if self._awaiting_masks and self._pp_size > 1:
            # A first stage that waits for a masked token reads no steps, and a large one would block the controller.
            return None
        number = self._num_scheduled + 1
        # A request is ready if it last sampled in step `ready` or earlier. If none is, the step waits for a later one.
        earliest_ready = max(number - self._pp_size, min(self._num_retired))
        for ready in range(earliest_ready, number):
            pipeline_slot = self._pipeline_slot(number, ready)
            steps = [scheduler.schedule(pipeline_slot) for scheduler in self._schedulers]
            if any(steps):
                self._num_scheduled = number
                return self._complete(steps, ready)
        return None

    def retire(self, dp_rank: int, result: StepResult) -> Outputs:
        self._num_retired[dp_rank] += 1
        outputs = self._schedulers[dp_rank].retire(result)
        outputs.stats = self.stats
        if self._draft_policy and outputs.acceptance:
            self._draft_policy.record(outputs.acceptance)
        return outputs

    def _choose_scheduler(self, request: Request) -> Scheduler:
        """Picks the dp rank that has most of the prompt cached, among those not much busier than the idlest."""
        if len(self._schedulers) == 1:
            return self._schedulers[0]
        max_load = LOAD_RATIO * min(scheduler.num_requests for scheduler in self._schedulers) + LOAD_SLACK
        candidates = [scheduler for scheduler in self._schedulers if scheduler.num_requests <= max_load]
        return max(candidates, key=lambda scheduler: (scheduler.prefix_hit(request), -scheduler.num_requests))

    def _pipeline_slot(self, number: int, ready: int) -> PipelineSlot | None:
        if self._pp_size == 1:
            return None
        return PipelineSlot(
            number=number,
            ready=ready,
            pp_size=self._pp_size,
            max_tokens_in_flight=self._max_steps_in_flight - self._pp_size + 1,
        )

    def _complete(self, planned: list[StepPlan | None], ready: int) -> list[StepPlan]:
        """Gives idle dp ranks an empty step, and fills in what the steps of all dp ranks have in common."""
        steps = [step or scheduler.schedule_idle() for step, scheduler in zip(planned, self._schedulers, strict=True)]
        num_shared_tokens = max(scheduler.num_shared_tokens for scheduler in self._schedulers)
        joint = joint_step(steps, self._tile_tokens, num_shared_tokens) if self._tile_tokens else None
        if self._draft_policy:
            self._draft_policy.set_draft_counts(steps, num_shared_tokens)
        for step in steps:
            step.number = self._num_scheduled
            step.needs_tokens_through = ready
            step.joint = joint
        if any(step.masked for step in steps):
            self._awaiting_masks.append([scheduler.masked_requests() for scheduler in self._schedulers])
        return steps
