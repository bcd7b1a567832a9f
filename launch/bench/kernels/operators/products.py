"""Dense products at the sizes of Qwen3-8B and BERT-base, and a convolution of ResNet-50."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs
from hocket.ops._products import Backend

HIDDEN, INNER, TOKENS = 4096, 12288, 4096


def backends(library: str) -> list[tuple[Backend, str | None]]:
    return [("auto", library), ("triton", None)]


def cases(inputs: Inputs) -> Iterator[Case]:
    for family in _layers, _activated, _batches, _integers, _convolutions:
        yield from family(inputs)


def _layers(inputs: Inputs) -> Iterator[Case]:
    weight, x = inputs.random(2 * INNER, HIDDEN, scale=0.02), inputs.random(TOKENS, HIDDEN)
    size, operands = f"{HIDDEN} x {2 * INNER}", (weight, x[0])
    yield Case("gemv", size, partial(ops.gemv, *operands), partial(torch.mv, *operands), weight.nbytes)
    operands = x[:16], weight
    yield Case("linear", f"16 x {size}", partial(ops.linear, *operands), partial(F.linear, *operands), weight.nbytes)
    moved, operations = weight.nbytes + x.nbytes * (1 + len(weight) / HIDDEN), 2 * TOKENS * weight.numel()
    for backend, library in backends("cuBLAS"):
        ours, torchs = partial(ops.linear, x, weight, backend=backend), partial(F.linear, x, weight)
        yield Case("linear", f"{TOKENS} x {size}, {backend}", ours, torchs, moved, operations, library)


def _activated(inputs: Inputs) -> Iterator[Case]:
    x, weight, bias = inputs.random(2 * TOKENS, 768), inputs.random(3072, 768, scale=0.04), inputs.random(3072)
    workload, b = f"{len(x)} x 768 x 3072, bias and GELU", weight.T.contiguous()
    costs = 5 * x.nbytes + weight.nbytes, 2 * len(x) * weight.numel()
    ours = partial(ops.linear, x, weight, bias, activation="gelu")
    yield Case("linear", workload, ours, lambda: F.gelu(F.linear(x, weight, bias)), *costs)
    ours = partial(ops.matmul, x, b, bias, activation="gelu")
    yield Case("matmul", workload, ours, lambda: F.gelu(torch.addmm(bias, x, b)), *costs)


def _batches(inputs: Inputs) -> Iterator[Case]:
    a, b = (inputs.random(32, HIDDEN // 4, HIDDEN // 4) for _ in range(2))
    for backend, library in backends("cuBLAS"):
        workload, ours = f"32 of {HIDDEN // 4} cubed, {backend}", partial(ops.bmm, a, b, backend=backend)
        yield Case("bmm", workload, ours, partial(torch.bmm, a, b), 3 * a.nbytes, 2 * a.numel() * b.shape[2], library)


def _integers(inputs: Inputs) -> Iterator[Case]:
    a, b = (inputs.random(rows, HIDDEN, scale=20).to(torch.int8) for rows in (TOKENS, INNER))
    ours, torchs = partial(ops.int8_matmul, a, b.T), partial(torch._int_mm, a, b.T)
    moved = a.nbytes + b.nbytes + 4 * TOKENS * INNER
    yield Case("int8_matmul", f"{TOKENS} x {HIDDEN} x {INNER}", ours, torchs, moved, TOKENS * b.numel(), None, 1e-9)


def _convolutions(inputs: Inputs) -> Iterator[Case]:
    x = inputs.random(TOKENS // 16, 28, 28, 128).permute(0, 3, 1, 2)
    weight = inputs.random(128, 3, 3, 128, scale=0.03).permute(0, 3, 1, 2)
    torchs, costs = partial(F.conv2d, x, weight, padding=1), (2 * x.nbytes, 2 * x.numel() * weight[0].numel())
    for backend, library in backends("cuDNN"):
        ours = partial(ops.conv2d, x, weight, padding=1, backend=backend)
        yield Case("conv2d", f"{len(x)} x 128 x 28 x 28, 3 x 3, {backend}", ours, torchs, *costs, library)
