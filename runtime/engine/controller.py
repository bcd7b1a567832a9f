"""A replica's one decision maker: it brings the workers up, then runs the engine loop."""

import os

import msgspec

from hocket.runtime.engine.connections import FRONTEND, WorkerConnections
from hocket.runtime.engine.watchdog import SlowestStep, Watchdog
from hocket.runtime.planning.planner import EnginePlan, fit_cache, make_plan
from hocket.runtime.planning.slowest_step import slowest_step_seconds
from hocket.runtime.protocol.frontend_messages import Cancel, Masks, Outputs, Ready, Submit, WorkerInfo
from hocket.runtime.protocol.worker_messages import (
    Allocate,
    Allocated,
    ControlCall,
    ControlReply,
    Loaded,
    LoadWeights,
    StepPlan,
    StepResult,
)
from hocket.runtime.scheduler.pooling import PoolingScheduler
from hocket.runtime.scheduler.replica_scheduler import ReplicaScheduler
from hocket.runtime.scheduler.scheduler import MAX_SCORED_TOKENS, Scheduler

POOLING_STEPS_AHEAD = 4  # Its vectors take longer to travel than a step does, and no step needs those of another.


def control(connections: WorkerConnections) -> None:
    options = connections.deployment.options
    parallel = options.parallel
    lanes, engine_plan = _start(connections)
    watchdog = Watchdog(connections.liveness, options, _slowest_step(connections, engine_plan))
    connections.silence_seconds = options.silence_seconds
    lane_of = [parallel.coords(rank).dp_rank for rank in range(parallel.ranks)]
    members = [[rank for rank in range(parallel.ranks) if lane_of[rank] == lane] for lane in range(parallel.dp_size)]
    samplers = [[rank for rank in ranks if parallel.coords(rank).pp_rank == parallel.pp_size - 1] for ranks in members]
    while True:
        while True:
            if masks := lanes.take_masks():
                for each, ranks in zip(masks, samplers, strict=True):
                    connections.broadcast(each, ranks if each.masks else [])
                watchdog.masks_sent()
            elif plans := lanes.schedule():
                for plan, ranks in zip(plans, members, strict=True):
                    connections.broadcast(plan, ranks)
                watchdog.step_sent(plans)
            else:
                break
        for sender, message in connections.receive():
            match message:
                case StepResult():
                    connections.send(FRONTEND, lanes.retire(lane_of[sender], message))
                case Submit():
                    for request in message.requests:
                        lanes.add(request)
                case Masks():
                    lanes.add_masks(message.masks)
                case Cancel():
                    for request_id in message.ids:
                        lanes.cancel(request_id)
                    connections.send(FRONTEND, Outputs(stats=lanes.stats))
                case ControlCall():
                    connections.broadcast(message)
                case ControlReply():
                    connections.send(FRONTEND, message)
        watchdog.check(lanes.steps_in_flight)


def _slowest_step(connections: WorkerConnections, plan: EnginePlan) -> SlowestStep | None:
    deployment = connections.deployment
    hardware = connections.hellos[0].hardware
    if hardware.kind == "cpu":
        return None

    def seconds(step: StepPlan) -> float:
        encoded = [new.num_encoder_tokens for new in step.new_slots if new.num_encoder_tokens]
        starts = step.starts + [0] * len(encoded)
        counts = step.counts + encoded
        alone = slowest_step_seconds(
            deployment.shape, deployment.options.parallel, hardware, plan.dtype, starts, counts
        )
        return alone * max(connections.sharers)

    return seconds


def _start(connections: WorkerConnections) -> tuple[ReplicaScheduler, EnginePlan]:
    shape, options, sharers = connections.deployment.shape, connections.deployment.options, connections.sharers
    hardware = [
        msgspec.structs.replace(hello.hardware, memory_bytes=hello.hardware.memory_bytes // count)
        for hello, count in zip(connections.hellos, sharers, strict=True)
    ]
    plan = make_plan(shape, hardware, options)
    joined = connections.join(plan.dtype, plan.peer_tokens)
    if joined.unmapped:
        plan = make_plan(shape, hardware, options, mapped=False)
    connections.broadcast(LoadWeights(plan))
    loads = connections.gather(Loaded)
    plan = fit_cache(plan, options, min(reply.room for reply in loads.values()))
    connections.broadcast(Allocate(plan.pages))
    allocations = connections.gather(Allocated)
    workers = [
        WorkerInfo(
            rank, hello.endpoint.node, hello.pid, hello.hardware.kind, hello.hardware.name, sharers[rank],
            reply.graphs, loads[rank].weight_bytes, hello.hardware.memory_bytes,
        )
        for hello, (rank, reply) in zip(connections.hellos, allocations.items(), strict=True)
    ]  # fmt: skip
    connections.send(FRONTEND, Ready(plan, workers, options.parallel, joined.unmapped, os.getpid(), joined.transports))
    schedulers = [
        PoolingScheduler(plan.rows, plan.step_tokens)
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
        for _ in range(options.parallel.dp_size)
    ]
    ahead = POOLING_STEPS_AHEAD if shape.pooler else 0
    tile_tokens = allocations[0].tile_tokens if options.parallel.ranks > options.parallel.pp_size else None
    return ReplicaScheduler(
        schedulers, options.parallel.pp_size, options.most_steps_in_flight + ahead, tile_tokens
    ), plan
