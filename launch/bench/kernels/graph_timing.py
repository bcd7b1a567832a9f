"""Times kernels on random data, replayed from a CUDA graph, and sets the time against the GPU's roofline."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hocket.launch.bench.report.report import Figure
from hocket.runtime.planning.hardware import Hardware

DEVICE = torch.device("cuda", 0)
_NUM_SAMPLES = 5
_REPLAYS_PER_SAMPLE = 3
_RELEASED_BYTES_PER_SECOND = 50e9


class Measurement(NamedTuple):
    """A kernel's time, and the least work that any kernel must do for the same result."""

    seconds: float
    num_bytes: float
    flops: float


def random_tensor(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, scale)


def seconds_of(run: Callable[[], object]) -> float:
    """Returns the median time of `run` in a CUDA graph."""
    run()  # This compiles the kernels.
    _release_cached_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    samples = []
    for _ in range(_NUM_SAMPLES):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        graph.replay()  # This keeps the GPU busy while the timed replays are launched.
        start.record()
        for _ in range(_REPLAYS_PER_SAMPLE):
            graph.replay()
        end.record()
        end.synchronize()
        milliseconds = start.elapsed_time(end) / _REPLAYS_PER_SAMPLE
        samples.append(milliseconds / 1e3)
    return float(statistics.median(samples))


def figure_of(hardware: Hardware, subject: str, workload: str, measurement: Measurement) -> Figure:
    memory_seconds = measurement.num_bytes / (hardware.bandwidth or torch.inf)
    compute_seconds = measurement.flops / (hardware.flops or torch.inf)
    roofline_seconds = max(memory_seconds, compute_seconds)
    return Figure(
        subject=subject,
        workload=workload,
        value=measurement.seconds * 1e6,
        unit="µs",
        limit=roofline_seconds * 1e6 or None,
    )


def _release_cached_memory() -> None:
    """Releases what a capture would, and waits: kernels that run soon after a large release are up to 25% slower."""
    reserved_before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    released = reserved_before - torch.cuda.memory_reserved()
    time.sleep(released / _RELEASED_BYTES_PER_SECOND)
