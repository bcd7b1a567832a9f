"""Ranks whose first steps run under torch's profiler, and the kernels that it saw."""

import contextlib
import itertools
import json
import os
from typing import NamedTuple
from unittest import mock

import torch
from triton import knobs

from hocket.launch.launchers import local
from hocket.launch.launchers.child import Child
from hocket.workers.runners.decoder import DecoderRunner


class Kernel(NamedTuple):
    name: str
    start: float  # µs
    stop: float
    replayed: bool  # from a CUDA graph


@contextlib.contextmanager
def tracing(folder, steps):
    """For an LLM on the local launcher. A rank fails if it compiles anything after its first step has begun."""

    def child(module, orders, fds=()):
        settings = dict(TRACE=str(folder / f"{orders.rank}.json"), TRACED_STEPS=str(steps))
        return Child(module if orders.rank is None else __name__, orders, fds, settings)

    with mock.patch.object(local, "Child", child):
        yield


def kernels_of(folder, rank):
    events = json.loads((folder / f"{rank}.json").read_text())["traceEvents"]
    replays = {event["args"]["correlation"] for event in events if event.get("name") == "cudaGraphLaunch"}
    return [
        Kernel(event["name"], event["ts"], event["ts"] + event["dur"], event["args"]["correlation"] in replays)
        for event in events
        if event.get("cat") == "kernel"
    ]


def _main():
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    run, numbers = DecoderRunner.run, itertools.count(1)

    def refuse(**launch):
        raise AssertionError(f"compiled while serving: {launch['repr']}")

    def traced(self, plan):
        if (number := next(numbers)) == 1:
            knobs.runtime.jit_cache_hook = refuse
            profiler.start()
        result = run(self, plan)
        if number == int(os.environ["TRACED_STEPS"]):
            profiler.stop()
            profiler.export_chrome_trace(os.environ["TRACE"])
        return result

    DecoderRunner.run = traced
    local._main()


if __name__ == "__main__":
    _main()
