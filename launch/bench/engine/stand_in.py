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
    core: int  # the front end's only one


def pretend(worker: "WorkerContext") -> None:
    channel, tokens, due = worker.channel, range(worker.deployment.shape.vocab_size), 0.0
    channel.send(Loaded(channel.receive().plan.cache_tokens, 0))
    channel.receive()
    channel.send(Allocated(0))
    while True:
        plan = channel.receive()
        if isinstance(plan, StepPlan):
            now = time.monotonic()  # The clients may take its core for a while, so it makes up for lost time.
            due = (now if plan.new_slots else due) + STEP_SECONDS
            time.sleep(max(0, due - now))
            channel.send(StepResult(random.choices(tokens, k=len(plan.samples))))


def _main() -> None:
    orders = read_orders(Orders)
    checkpoint = open_checkpoint(orders.options)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, rope_theta=1e4)
    sizes |= dict(vocab_size=checkpoint.shape.vocab_size, max_position_embeddings=checkpoint.shape.max_positions)
    tiny = dataclasses.replace(checkpoint, shape=llama(ConfigFile("The stand-in", sizes)))  # whose cache fits anywhere
    with start_engine(orders.options, tiny, "bench frontend") as frontend:
        for thread in os.listdir("/proc/self/task"):  # Those that start later inherit it.
            with contextlib.suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(int(thread), {orders.core})
        uvloop.run(serve(frontend, orders.options, orders.server))


if __name__ == "__main__":
    _main()
