"""A replica's one decision maker: it brings the workers up, then runs the engine loop."""

import os

import msgspec

from hocket.runtime.engine.connections import FRONTEND, Crew
from hocket.runtime.engine.watchdog import SlowestStep, Watchdog
from hocket.runtime.planning.planner import Plan, fit_cache, make_plan
from hocket.runtime.planning.slowest_step import slowest_step_seconds
from hocket.runtime.protocol.frontend_messages import Cancel, Masks, Outputs, Ready, Submit, WorkerInfo
from hocket.runtime.protocol.worker_messages import (
    Allocate,
    Allocated,
    AskLoad,
    ExpertLoad,
    Load,
    Loaded,
    StepPlan,
    StepResult,
)
from hocket.runtime.scheduler.pooling import Packer
from hocket.runtime.scheduler.replica_scheduler import Lanes
from hocket.runtime.scheduler.scheduler import MAX_SCORED_TOKENS, Scheduler

POOLING_STEPS_AHEAD = 4  # Its vectors take longer to travel than a step does, and no step needs those of another.


def control(crew: Crew) -> None:
    options = crew.deployment.options
    grid = options.grid
    lanes, engine_plan = _start(crew)
    watchdog = Watchdog(crew.liveness, options, _slowest_step(crew, engine_plan))
    crew.silence_seconds = options.silence_seconds
    lane_of = [grid.place(rank).lane for rank in range(grid.ranks)]
    members = [[rank for rank in range(grid.ranks) if lane_of[rank] == lane] for lane in range(grid.lanes)]
    samplers = [[rank for rank in ranks if grid.place(rank).stage == grid.stages - 1] for ranks in members]
    while True:
        while True:
            if masks := lanes.take_masks():
                for each, ranks in zip(masks, samplers, strict=True):
                    crew.broadcast(each, ranks if each.masks else [])
                watchdog.masks_sent()
            elif plans := lanes.schedule():
                for plan, ranks in zip(plans, members, strict=True):
                    crew.broadcast(plan, ranks)
                watchdog.step_sent(plans)
            else:
                break
        for sender, message in crew.receive():
            match message:
                case StepResult():
                    crew.send(FRONTEND, lanes.retire(lane_of[sender], message))
                case Submit():
                    for request in message.requests:
                        lanes.add(request)
                case Masks():
                    lanes.add_masks(message.masks)
                case Cancel():
                    for request_id in message.ids:
                        lanes.cancel(request_id)
                    crew.send(FRONTEND, Outputs(stats=lanes.stats))
                case AskLoad():  # All parts route the same tokens, so one answers for them.
                    crew.broadcast(message, [ranks[0] for ranks in grid.tensor_groups()])
                case ExpertLoad():
                    crew.send(FRONTEND, message)
        watchdog.check(lanes.steps_in_flight)


def _slowest_step(crew: Crew, plan: Plan) -> SlowestStep | None:
    deployment = crew.deployment
    hardware = crew.hellos[0].hardware
    if hardware.kind == "cpu":
        return None

    def seconds(step: StepPlan) -> float:
        encoded = [new.sampling.encoded for new in step.new_rows if new.sampling.encoded]
        starts = step.starts + [0] * len(encoded)
        counts = step.counts + encoded
        alone = slowest_step_seconds(deployment.shape, deployment.options.grid, hardware, plan.dtype, starts, counts)
        return alone * max(crew.sharers)

    return seconds


def _start(crew: Crew) -> tuple[Lanes, Plan]:
    shape, options, sharers = crew.deployment.shape, crew.deployment.options, crew.sharers
    hardware = [
        msgspec.structs.replace(hello.hardware, memory_bytes=hello.hardware.memory_bytes // count)
        for hello, count in zip(crew.hellos, sharers, strict=True)
    ]
    plan = make_plan(shape, hardware, options)
    connections = crew.join(plan.dtype, plan.peer_tokens)
    if connections.unmapped:
        plan = make_plan(shape, hardware, options, mapped=False)
    crew.broadcast(Load(plan))
    loads = crew.gather(Loaded)
    plan = fit_cache(plan, options, min(reply.room for reply in loads.values()))
    crew.broadcast(Allocate(plan.pages))
    allocations = crew.gather(Allocated)
    workers = [
        WorkerInfo(
            rank, hello.endpoint.node, hello.pid, hello.hardware.kind, hello.hardware.name, sharers[rank],
            reply.graphs, loads[rank].weight_bytes, hello.hardware.memory_bytes,
        )
        for hello, (rank, reply) in zip(crew.hellos, allocations.items(), strict=True)
    ]  # fmt: skip
    crew.send(FRONTEND, Ready(plan, workers, options.grid, connections.unmapped, os.getpid(), connections.transports))
    schedulers = [
        Packer(plan.rows, plan.step_tokens)
        if shape.pooler
        else Scheduler(
            plan.pages,
            options.page_size,
            plan.rows,
            plan.step_tokens,
            plan.prefix_caching,
            plan.cache.windows,
            plan.host_pages,
            plan.snapshots,
            scored_tokens=MAX_SCORED_TOKENS[hardware[0].kind],
        )
        for _ in range(options.grid.lanes)
    ]
    ahead = POOLING_STEPS_AHEAD if shape.pooler else 0
    tile_tokens = allocations[0].tile_tokens if options.grid.ranks > options.grid.stages else None
    return Lanes(schedulers, options.grid.stages, options.most_steps_in_flight + ahead, tile_tokens), plan
