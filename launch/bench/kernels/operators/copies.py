"""Fills and copies. The operator and the baseline each write a tensor of their own."""

from collections.abc import Iterator
from functools import partial

import torch

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs


def cases(inputs: Inputs) -> Iterator[Case]:
    x = inputs.random(8192, 16384)
    our_out = torch.zeros_like(x)
    torch_out = torch.zeros_like(x)
    size = "8192 x 16,384"
    yield Case(
        operator="fill",
        workload=size,
        ours=lambda: ops.fill(our_out, 1),
        baseline=lambda: torch_out.fill_(1),
        num_bytes=x.nbytes,
    )
    sources = {size: x, f"{size}, transposed": x.view(16384, 8192).T}
    for workload, source in sources.items():
        yield Case(
            operator="copy",
            workload=workload,
            ours=partial(ops.copy, our_out, source),
            baseline=partial(torch_out.copy_, source),
            num_bytes=2 * x.nbytes,
        )

    # From here on, each row is a page.
    target_pages = torch.randperm(len(x), device=inputs.device)
    source_pages = torch.randperm(len(x), device=inputs.device)
    size = f"8192 pages of {x[0].nbytes // 1024} KiB"
    yield Case(
        operator="gather_pages",
        workload=size,
        ours=lambda: ops.gather_pages(our_out, x, source_pages),
        baseline=lambda: torch.index_select(x, 0, source_pages, out=torch_out),
        num_bytes=2 * x.nbytes,
    )
    yield Case(
        operator="scatter_pages",
        workload=size,
        ours=lambda: ops.scatter_pages(our_out, x, target_pages),
        baseline=lambda: torch_out.index_copy_(0, target_pages, x),
        num_bytes=2 * x.nbytes,
    )
    yield Case(
        operator="copy_pages",
        workload=size,
        ours=lambda: ops.copy_pages(our_out, x, target_pages, source_pages),
        baseline=lambda: torch_out.index_copy_(0, target_pages, x[source_pages]),
        num_bytes=2 * x.nbytes,
    )
