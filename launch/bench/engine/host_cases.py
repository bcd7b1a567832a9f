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

RUNNING = 256
STEPS = 256  # A round has this many steps, which is enough for every request to cross into new pages.
ROUNDS = 7
WAITING_PROMPT_TOKENS = 128


def _full_scheduler(context: int, num_waiting: int, max_model_len: int) -> ReplicaScheduler:
    """Returns a scheduler whose first step, which prefills all running requests at once, is in flight."""
    page_size = EngineOptions.page_size
    generation = GenerationScheduler(
        num_pages=RUNNING * max_model_len // page_size,
        page_size=page_size,
        num_slots=RUNNING,
        step_tokens=RUNNING * max_model_len,
        prefix_caching=True,
    )
    scheduler = ReplicaScheduler([generation], pp_size=1, max_steps_in_flight=2)
    for number in range(RUNNING + num_waiting):
        prompt_length = context + number if number < RUNNING else WAITING_PROMPT_TOKENS
        task = Generate(max_tokens=(ROUNDS + 1) * STEPS, sampling=Sampling())
        scheduler.add(NewRequest(id=number, inputs=Inputs([number] * prompt_length), task=task))
    scheduler.schedule()
    return scheduler


def _step_seconds(context: int, num_waiting: int, device: torch.device) -> float:
    """Returns the mean time of a step in the median round."""
    max_model_len = context + 2 * ROUNDS * STEPS
    scheduler = _full_scheduler(context, num_waiting, max_model_len)
    requests = RequestStates(
        num_slots=RUNNING, max_model_len=max_model_len, page_size=EngineOptions.page_size, vocab_size=16, device=device
    )
    batcher = Batcher(
        num_slots=RUNNING,
        step_tokens=RUNNING,
        split_target=split_target(8, device_info(device)),
        tile_sizes=(64, 128),
        device=device,
    )
    encoded_result = msgspec.msgpack.encode(StepResult([1] * RUNNING))
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(STEPS):
            encoded_steps = msgspec.msgpack.encode(scheduler.schedule())
            (step,) = msgspec.msgpack.decode(encoded_steps, type=list[StepPlan])
            requests.apply(step)
            batcher.load(step, for_graph=True)
            result = msgspec.msgpack.decode(encoded_result, type=StepResult)
            msgspec.msgpack.encode(scheduler.retire(0, result))
        rounds.append((time.perf_counter() - start) / STEPS)
    return statistics.median(rounds)


def measure_host(hardware: Hardware) -> Iterator[Figure]:
    for context, num_waiting in ((1024, 0), (32768, 0), (1024, 20000)):
        seconds = _step_seconds(context, num_waiting, torch.device(hardware.kind))
        yield Figure(f"{RUNNING} running requests", f"context {context}, {num_waiting} waiting", seconds * 1e6, "µs")
