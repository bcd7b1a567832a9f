"""Times kernels on random data, replayed from a CUDA graph."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor

DEVICE = torch.device("cuda", 0)


def random_tensor(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, scale)


def seconds_of(run: Callable[[], object]) -> float:
    run()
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
