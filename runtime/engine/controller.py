"""The controller makes all of a replica's decisions. It brings the workers up, and then runs the engine loop."""

import os

import msgspec

from hocket.runtime.engine.connections import FRONTEND, WorkerConnections
from hocket.runtime.engine.watchdog import SlowestStep, Watchdog
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.planner import EnginePlan, fit_cache, lack_of_room, make_plan
from hocket.runtime.planning.slowest_step import slowest_step_seconds
from hocket.runtime.planning.speculation_costs import SpeculationCosts
from hocket.runtime.protocol.frontend_messages import Cancel, Masks, Outputs, Ready, Submit, WorkerInfo
from hocket.runtime.protocol.worker_messages import (
    Allocate,
    Allocated,
    ControlCall,
    ControlReply,
    Loaded,
    LoadWeights,
    Message,
    StepPlan,
    StepResult,
)
from hocket.runtime.scheduler.draft_policy import DraftPolicy
from hocket.runtime.scheduler.generation import MAX_SCORED_TOKENS, GenerationScheduler
from hocket.runtime.scheduler.page_tables import NO_LOOKAHEAD, Lookahead
from hocket.runtime.scheduler.pooling import PoolingScheduler
from hocket.runtime.scheduler.replica_scheduler import ReplicaScheduler
from hocket.runtime.scheduler.scheduler import Scheduler

# A pooling model has this many more steps in flight. Its vectors take longer to travel than a step takes to run, and no
# step needs the results of another.
POOLING_STEPS_AHEAD = 4


def serve(connections: WorkerConnections) -> None:
    """Serves until the front end leaves or a worker fails, either of which raises."""
    plan, tile_tokens = _start_workers(connections)
    options = connections.deployment.options
    connections.silence_seconds = options.silence_seconds
    scheduler = _make_scheduler(connections, plan, tile_tokens)
    watchdog = Watchdog(connections.liveness, options, _slowest_step(connections, plan))
    EngineLoop(connections, scheduler, watchdog).run()


class EngineLoop:
    def __init__(self, connections: WorkerConnections, scheduler: ReplicaScheduler, watchdog: Watchdog) -> None:
        self._connections = connections
        self._scheduler = scheduler
        self._watchdog = watchdog
        parallel = connections.deployment.options.parallel
        self._dp_rank_of: list[int] = []
        # By dp rank: the ranks that run its steps, and those of them that sample, which are in the last stage.
        self._step_ranks: list[list[int]] = [[] for _ in range(parallel.dp_size)]
        self._sampling_ranks: list[list[int]] = [[] for _ in range(parallel.dp_size)]
        for rank in range(parallel.ranks):
            coords = parallel.coords(rank)
            self._dp_rank_of.append(coords.dp_rank)
            self._step_ranks[coords.dp_rank].append(rank)
            if coords.pp_rank == parallel.pp_size - 1:
                self._sampling_ranks[coords.dp_rank].append(rank)

    def run(self) -> None:
        while True:
            while self._send_masks() or self._send_step():
                pass
            for sender, message in self._connections.receive():
                self._handle(sender, message)
            self._watchdog.check(self._scheduler.steps_in_flight)

    def _send_masks(self) -> bool:
        """Sends the grammar masks that a step is waiting for, if all have arrived. Returns whether it did."""
        masks = self._scheduler.take_masks()
        if not masks:
            return False
        for step_masks, ranks in zip(masks, self._sampling_ranks, strict=True):
            if step_masks.masks:
                self._connections.broadcast(step_masks, ranks)
        self._watchdog.masks_sent()
        return True

    def _send_step(self) -> bool:
        """Sends the next step, if one can start. Returns whether it did."""
        steps = self._scheduler.schedule()
        if not steps:
            return False
        for step, ranks in zip(steps, self._step_ranks, strict=True):
            self._connections.broadcast(step, ranks)
        self._watchdog.step_sent(steps)
        return True

    def _handle(self, sender: int, message: Message) -> None:
        match message:
            case StepResult():
                outputs = self._scheduler.retire(self._dp_rank_of[sender], message)
                self._connections.send(FRONTEND, outputs)
            case Submit():
                for request in message.requests:
                    self._scheduler.add(request)
            case Masks():
                self._scheduler.add_masks(message.masks)
            case Cancel():
                for request_id in message.ids:
                    self._scheduler.cancel(request_id)
                self._connections.send(FRONTEND, Outputs(stats=self._scheduler.stats))
            case ControlCall():
                self._connections.broadcast(message)
            case ControlReply():
                self._connections.send(FRONTEND, message)


def _start_workers(connections: WorkerConnections) -> tuple[EnginePlan, int]:
    """Has the workers connect, load the model and allocate the cache, and then tells the front end.

    Returns the final plan, and the number of tokens in a tile of prefill attention.
    """
    shape = connections.deployment.shape
    options = connections.deployment.options
    hardware = _hardware_by_rank(connections)
    speculation = connections.deployment.speculation
    plan = make_plan(shape, hardware, options, speculation=speculation)
    joined = connections.join(plan.dtype, plan.peer_tokens)
    if joined.unmapped:
        plan = make_plan(shape, hardware, options, mapped=False, speculation=speculation)

    connections.broadcast(LoadWeights(plan))
    loaded = connections.gather(Loaded)
    if plan.drafter and speculation and speculation.automatic:
        room = min(reply.room for reply in loaded.values())
        if reason := loaded[0].drafter_error or lack_of_room(plan, options, room):
            plain = make_plan(shape, hardware, options, mapped=not joined.unmapped)
            plan = msgspec.structs.replace(plain, no_drafter_reason=reason)
            connections.broadcast(LoadWeights(plan))
            loaded = connections.gather(Loaded)
    plan = fit_cache(plan, options, min(reply.room for reply in loaded.values()))

    connections.broadcast(Allocate(plan.pages))
    allocated = connections.gather(Allocated)

    workers = [
        WorkerInfo(
            rank=hello.rank,
            node=hello.endpoint.node,
            pid=hello.pid,
            kind=hello.hardware.kind,
            device=hello.hardware.name,
            ranks_on_device=ranks_on_device,
            graphs=allocated[hello.rank].graphs,
            weight_bytes=loaded[hello.rank].weight_bytes,
            memory_bytes=hello.hardware.memory_bytes,
        )
        for hello, ranks_on_device in zip(connections.hellos, connections.ranks_on_device, strict=True)
    ]
    ready = Ready(
        plan=plan,
        workers=workers,
        parallel=options.parallel,
        unmapped=joined.unmapped,
        pid=os.getpid(),
        transports=joined.transports,
    )
    connections.start_serving(ready)
    return plan, allocated[0].tile_tokens


def _hardware_by_rank(connections: WorkerConnections) -> list[Hardware]:
    """Ranks that share a device get equal fractions of its memory."""
    return [
        msgspec.structs.replace(hello.hardware, memory_bytes=hello.hardware.memory_bytes // ranks_on_device)
        for hello, ranks_on_device in zip(connections.hellos, connections.ranks_on_device, strict=True)
    ]


def _make_scheduler(connections: WorkerConnections, plan: EnginePlan, tile_tokens: int) -> ReplicaScheduler:
    options = connections.deployment.options
    parallel = options.parallel
    max_steps_in_flight = options.most_steps_in_flight
    lookahead = NO_LOOKAHEAD
    draft_policy = None
    speculation = connections.deployment.speculation
    if plan.drafter and speculation:
        lookahead = Lookahead(positions=plan.lookahead, hashed_tokens=int(speculation.spec.reads_next_token))
        hardware = connections.hellos[0].hardware
        costs = SpeculationCosts(connections.deployment.shape, parallel, plan, hardware, speculation)
        draft_policy = DraftPolicy(speculation, plan, parallel.pp_size, costs.step_seconds)
    schedulers: list[Scheduler]
    if connections.deployment.shape.task == "generate":
        schedulers = [
            GenerationScheduler(
                num_pages=plan.pages,
                page_size=options.page_size,
                num_slots=plan.num_slots,
                step_tokens=plan.step_tokens,
                prefix_caching=plan.prefix_caching,
                windows=plan.cache.windows,
                num_host_pages=plan.host_pages,
                num_snapshots=plan.snapshots,
                scored_tokens=MAX_SCORED_TOKENS[connections.hellos[0].hardware.kind],
                lookahead=lookahead,
            )
            for _ in range(parallel.dp_size)
        ]
    else:
        schedulers = [PoolingScheduler(plan.num_slots, plan.step_tokens) for _ in range(parallel.dp_size)]
        max_steps_in_flight += POOLING_STEPS_AHEAD
    has_collectives = parallel.ranks > parallel.pp_size
    return ReplicaScheduler(
        schedulers=schedulers,
        pp_size=parallel.pp_size,
        max_steps_in_flight=max_steps_in_flight,
        tile_tokens=tile_tokens if has_collectives else None,
        draft_policy=draft_policy,
    )


def _slowest_step(connections: WorkerConnections, plan: EnginePlan) -> SlowestStep | None:
    """Returns the watchdog's bound on a step's time, or None on CPUs, whose speeds differ too much for one."""
    shape = connections.deployment.shape
    parallel = connections.deployment.options.parallel
    hardware = connections.hellos[0].hardware
    if hardware.kind == "cpu":
        return None

    def seconds(step: StepPlan) -> float:
        # An encoder's pass over a prompt counts as one more prefill.
        encoder_counts = [new.num_encoder_tokens for new in step.new_slots if new.num_encoder_tokens]
        starts = step.starts + [0] * len(encoder_counts)
        counts = step.counts + encoder_counts
        on_own_device = slowest_step_seconds(shape, parallel, hardware, plan.dtype, starts, counts)
        return on_own_device * max(connections.ranks_on_device)

    return seconds
