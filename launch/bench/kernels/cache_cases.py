"""Attention in each format of the cache, at the shapes of Qwen3-8B, and the copy kernels beside torch's."""

import functools
from collections.abc import Iterator

import torch

from hocket import ops
from hocket.launch.bench.kernels.graph_timing import DEVICE, random_tensor, seconds_of
from hocket.launch.bench.kernels.kernel_cases import attention_case
from hocket.launch.bench.report.report import Figure
from hocket.runtime.model.cache_layout import CacheFormat
from hocket.runtime.planning.hardware import Hardware

FORMATS = {
    "bfloat16": CacheFormat(),
    "fp8": CacheFormat("fp8", "fp8", 128),
    "int8": CacheFormat("int8", "int8", 128),
    "k8v4": CacheFormat("int8", "int4", 128),
    "int4": CacheFormat("int4", "int4", 128),
}
ATTENTION = [(1, 1, 32768), (64, 1, 4096), (256, 1, 1024), (1, 8192, 8192)]


def _copies() -> Iterator[Figure]:
    source, out, wide = *random_tensor(2, 2**14, 2**14), torch.empty(2**14, 2**14, device=DEVICE)
    for workload, to, at in ("contiguous", out, source), ("transposed", out, source.T), ("to float32", wide, source):
        for subject, copy in ("ops.copy", ops.copy), ("torch's copy_", torch.Tensor.copy_):
            seconds = seconds_of(functools.partial(copy, to, at))
            yield Figure(subject, workload, (to.nbytes + at.nbytes) / seconds / 1e12, "TB/s")
    yield Figure("ops.fill", "contiguous", out.nbytes / seconds_of(lambda: ops.fill(out, 1)) / 1e12, "TB/s")
    host, pages = torch.empty(2**12, 2**14, dtype=out.dtype, pin_memory=True), torch.randperm(2**12, device=DEVICE)
    for workload, run in {
        "to the host": lambda: ops.gather_pages(host, source, pages),
        "from the host": lambda: ops.scatter_pages(out, host, pages),
    }.items():
        yield Figure("ops.copy_pages", workload, host.nbytes / seconds_of(run) / 1e9, "GB/s")


def measure_cache(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    yield from _copies()
    for requests, new, context in ATTENTION:
        for name, held in FORMATS.items():
            yield attention_case(hardware, name, requests, new, context, held)
