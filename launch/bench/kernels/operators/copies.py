"""Copies. Each side writes a tensor of its own."""

from collections.abc import Iterator
from functools import partial

import torch

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs


def cases(inputs: Inputs) -> Iterator[Case]:
    x, size = inputs.random(8192, 16384), "8192 x 16,384"
    ours, torchs = torch.zeros_like(x), torch.zeros_like(x)
    yield Case("fill", size, lambda: ops.fill(ours, 1), lambda: torchs.fill_(1), x.nbytes)
    for name, source in (size, x), (f"{size}, transposed", x.view(16384, 8192).T):
        yield Case("copy", name, partial(ops.copy, ours, source), partial(torchs.copy_, source), 2 * x.nbytes)
    to, at = (torch.randperm(len(x), device=inputs.device) for _ in range(2))
    size = f"8192 pages of {x[0].nbytes // 1024} KiB"
    yield Case(
        "gather_pages", size, lambda: ops.gather_pages(ours, x, at), lambda: torch.index_select(x, 0, at, out=torchs),
        2 * x.nbytes,
    )  # fmt: skip
    yield Case(
        "scatter_pages", size, lambda: ops.scatter_pages(ours, x, to), lambda: torchs.index_copy_(0, to, x),
        2 * x.nbytes,
    )  # fmt: skip
    yield Case(
        "copy_pages", size, lambda: ops.copy_pages(ours, x, to, at), lambda: torchs.index_copy_(0, to, x[at]),
        2 * x.nbytes,
    )  # fmt: skip
