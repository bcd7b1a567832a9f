"""A server whose worker computes nothing: it answers each step with random tokens, at a GPU's pace."""

import contextlib
import dataclasses
import os
import random
import time
from typing import TYPE_CHECKING

import uvloop
from msgspec import Struct

from hocket.launch.cli.serve import serve
from hocket.launch.engine import start_engine
from hocket.launch.launchers.child import read_orders
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.llama import llama
from hocket.runtime.options import EngineOptions, ServerOptions
from hocket.runtime.protocol.worker_messages import Allocated, Loaded, StepPlan, StepResult

if TYPE_CHECKING:
    from hocket.workers.context import WorkerContext

STEP_SECONDS = 0.008


class Orders(Struct):
    options: EngineOptions
    server: ServerOptions
    core: int  # The front end runs on this core alone.


def pretend(worker: "WorkerContext") -> None:
    """A worker's job. It answers the start's messages at once, and each step after STEP_SECONDS."""
    channel = worker.channel
    vocabulary = range(worker.deployment.shape.vocab_size)
    load_weights = channel.receive()
    channel.send(Loaded(room=load_weights.plan.cache_tokens, weight_bytes=0))
    channel.receive()  # Allocate
    channel.send(Allocated(graphs=0))
    due = 0.0
    while True:
        step = channel.receive()
        if not isinstance(step, StepPlan):
            continue
        now = time.monotonic()
        # The clients may take this core for a while, so decoding keeps to a timetable and makes up for lost time.
        if step.new_slots:
            due = now
        due += STEP_SECONDS
        time.sleep(max(0, due - now))
        channel.send(StepResult(random.choices(vocabulary, k=len(step.samples))))


def _main() -> None:
    orders = read_orders(Orders)
    checkpoint = open_checkpoint(orders.options)
    # The model is replaced by one so small that its KV cache fits anywhere.
    config = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "rope_theta": 1e4,
        "vocab_size": checkpoint.shape.vocab_size,
        "max_position_embeddings": checkpoint.shape.max_positions,
    }
    tiny = dataclasses.replace(checkpoint, shape=llama(ConfigFile("The stand-in", config)), speculation=None)
    with start_engine(orders.options, tiny, "bench frontend") as frontend:
        for thread in os.listdir("/proc/self/task"):  # Threads that start later inherit the affinity.
            with contextlib.suppress(ProcessLookupError):  # The thread has just ended.
                os.sched_setaffinity(int(thread), {orders.core})
        uvloop.run(serve(frontend, orders.options, orders.server))


if __name__ == "__main__":
    _main()
