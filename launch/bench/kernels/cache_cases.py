"""Attention in each format of the cache, at the shapes of Qwen3-8B, and the copy kernels beside torch's."""

import functools
from collections.abc import Iterator

import torch

from hocket import ops
from hocket.launch.bench.kernels.graph_timing import DEVICE, figure_of, random_tensor, seconds_of
from hocket.launch.bench.kernels.kernel_cases import AttentionStep, measure_attention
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
ATTENTION_STEPS = [
    AttentionStep(num_requests=1, query_len=1, context_len=32768),
    AttentionStep(num_requests=64, query_len=1, context_len=4096),
    AttentionStep(num_requests=256, query_len=1, context_len=1024),
    AttentionStep(num_requests=1, query_len=8192, context_len=8192),
]


def _measure_copies() -> Iterator[Figure]:
    side = 2**14
    x, out = random_tensor(2, side, side)
    float32_out = torch.empty(side, side, device=DEVICE)
    copies = {"contiguous": (out, x), "transposed": (out, x.T), "to float32": (float32_out, x)}
    for workload, (target, source) in copies.items():
        num_bytes = target.nbytes + source.nbytes
        for subject, copy in (("ops.copy", ops.copy), ("torch's copy_", torch.Tensor.copy_)):
            seconds = seconds_of(functools.partial(copy, target, source))
            yield Figure(subject=subject, workload=workload, value=num_bytes / seconds / 1e12, unit="TB/s")

    seconds = seconds_of(lambda: ops.fill(out, 1))
    yield Figure(subject="ops.fill", workload="contiguous", value=out.nbytes / seconds / 1e12, unit="TB/s")

    num_pages = 2**12
    host = torch.empty(num_pages, side, dtype=out.dtype, pin_memory=True)
    pages = torch.randperm(num_pages, device=DEVICE)
    transfers = {
        "to the host": lambda: ops.gather_pages(host, x, pages),
        "from the host": lambda: ops.scatter_pages(out, host, pages),
    }
    for workload, transfer in transfers.items():
        seconds = seconds_of(transfer)
        yield Figure(subject="ops.copy_pages", workload=workload, value=host.nbytes / seconds / 1e9, unit="GB/s")


def measure_cache(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    yield from _measure_copies()
    for step in ATTENTION_STEPS:
        for name, cache_format in FORMATS.items():
            yield figure_of(hardware, name, step.name, measure_attention(step, cache_format))
