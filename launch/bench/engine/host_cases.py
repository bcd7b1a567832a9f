"""What the host spends on a decode step: scheduling it, sending it, applying it, and taking in its result."""

import statistics
import time
from collections.abc import Iterator

import msgspec
import torch

from hocket.kernels.attention.work import split_target
from hocket.kernels.device.info import device_info
from hocket.launch.bench.report.report import Figure
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.protocol.frontend_messages import Generate, NewRequest
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import Sampling, StepPlan, StepResult
from hocket.runtime.scheduler.generation import GenerationScheduler
from hocket.runtime.scheduler.replica_scheduler import ReplicaScheduler
from hocket.workers.runners.batch import Batcher
from hocket.workers.runners.request_states import RequestStates

RUNNING, STEPS, ROUNDS = 256, 256, 7


def _step_seconds(context: int, waiting: int, device: torch.device) -> float:
    """The median round; each is long enough for every request to cross into new pages."""
    page, length = EngineOptions.page_size, context + 2 * ROUNDS * STEPS
    lanes = ReplicaScheduler(
        [GenerationScheduler(RUNNING * length // page, page, RUNNING, RUNNING * length, True)], 1, 2
    )
    rows = RequestStates(RUNNING, length, page, 16, device)
    batcher = Batcher(RUNNING, RUNNING, split_target(8, device_info(device)), (64, 128), device)
    for number in range(RUNNING + waiting):
        prompt = [number] * (context + number if number < RUNNING else 128)
        lanes.add(NewRequest(number, Inputs(prompt), Generate((ROUNDS + 1) * STEPS, Sampling())))
    lanes.schedule()
    result = msgspec.msgpack.encode(StepResult([1] * RUNNING))
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(STEPS):
            (plan,) = msgspec.msgpack.decode(msgspec.msgpack.encode(lanes.schedule()), type=list[StepPlan])
            rows.apply(plan)
            batcher.load(plan, for_graph=True)
            msgspec.msgpack.encode(lanes.retire(0, msgspec.msgpack.decode(result, type=StepResult)))
        rounds.append((time.perf_counter() - start) / STEPS)
    return statistics.median(rounds)


def measure_host(hardware: Hardware) -> Iterator[Figure]:
    for context, waiting in (1024, 0), (32768, 0), (1024, 20000):
        seconds = _step_seconds(context, waiting, torch.device(hardware.kind))
        yield Figure(f"{RUNNING} running requests", f"context {context}, {waiting} waiting", seconds * 1e6, "µs")
