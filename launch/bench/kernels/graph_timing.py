"""Times kernels on random data, replayed from a CUDA graph."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

DEVICE = torch.device("cuda", 0)


def random_tensor(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, scale)


def _let_go_of_memory() -> None:
    """A capture would too. Kernels that run soon after a large release are up to a quarter slower."""
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((held - torch.cuda.memory_reserved()) / 50e9)


def seconds_of(run: Callable[[], object]) -> float:
    run()
    _let_go_of_memory()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        run()
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        for _ in range(3):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 3e3)
    return float(statistics.median(times))
