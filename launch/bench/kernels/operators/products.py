"""Dense GEMMs at the sizes of Qwen3-8B and BERT-base, and a convolution of ResNet-50."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs
from hocket.ops._products import Backend

HIDDEN_SIZE = 4096
INTERMEDIATE_SIZE = 12288
NUM_TOKENS = 4096


def _backends(library: str) -> list[tuple[Backend, str | None]]:
    """Each backend, with the library that it calls. "auto" calls `library` for inputs this large."""
    return [("auto", library), ("triton", None)]


def cases(inputs: Inputs) -> Iterator[Case]:
    yield from _linears(inputs)
    yield from _with_epilogues(inputs)
    yield from _batched(inputs)
    yield from _int8(inputs)
    yield from _convolutions(inputs)


def _linears(inputs: Inputs) -> Iterator[Case]:
    weight = inputs.random(2 * INTERMEDIATE_SIZE, HIDDEN_SIZE, scale=0.02)
    x = inputs.random(NUM_TOKENS, HIDDEN_SIZE)
    size = f"{HIDDEN_SIZE} x {2 * INTERMEDIATE_SIZE}"
    yield Case(
        operator="gemv",
        workload=size,
        ours=partial(ops.gemv, weight, x[0]),
        baseline=partial(torch.mv, weight, x[0]),
        num_bytes=weight.nbytes,
    )
    yield Case(
        operator="linear",
        workload=f"16 x {size}",
        ours=partial(ops.linear, x[:16], weight),
        baseline=partial(F.linear, x[:16], weight),
        num_bytes=weight.nbytes,
    )
    output_bytes = NUM_TOKENS * len(weight) * x.itemsize
    for backend, library in _backends("cuBLAS"):
        yield Case(
            operator="linear",
            workload=f"{NUM_TOKENS} x {size}, {backend}",
            ours=partial(ops.linear, x, weight, backend=backend),
            baseline=partial(F.linear, x, weight),
            num_bytes=weight.nbytes + x.nbytes + output_bytes,
            flops=2 * NUM_TOKENS * weight.numel(),
            library=library,
        )


def _with_epilogues(inputs: Inputs) -> Iterator[Case]:
    x = inputs.random(2 * NUM_TOKENS, 768)
    weight = inputs.random(3072, 768, scale=0.04)
    bias = inputs.random(3072)
    transposed_weight = weight.T.contiguous()
    workload = f"{len(x)} x 768 x 3072, bias and GELU"
    output_bytes = len(x) * len(weight) * x.itemsize
    num_bytes = x.nbytes + weight.nbytes + output_bytes
    flops = 2 * len(x) * weight.numel()
    yield Case(
        operator="linear",
        workload=workload,
        ours=partial(ops.linear, x, weight, bias, activation="gelu"),
        baseline=lambda: F.gelu(F.linear(x, weight, bias)),
        num_bytes=num_bytes,
        flops=flops,
    )
    yield Case(
        operator="matmul",
        workload=workload,
        ours=partial(ops.matmul, x, transposed_weight, bias, activation="gelu"),
        baseline=lambda: F.gelu(torch.addmm(bias, x, transposed_weight)),
        num_bytes=num_bytes,
        flops=flops,
    )


def _batched(inputs: Inputs) -> Iterator[Case]:
    side = HIDDEN_SIZE // 4
    a = inputs.random(32, side, side)
    b = inputs.random(32, side, side)
    for backend, library in _backends("cuBLAS"):
        yield Case(
            operator="bmm",
            workload=f"32 of {side} cubed, {backend}",
            ours=partial(ops.bmm, a, b, backend=backend),
            baseline=partial(torch.bmm, a, b),
            num_bytes=3 * a.nbytes,
            flops=2 * a.numel() * side,
            library=library,
        )


def _int8(inputs: Inputs) -> Iterator[Case]:
    a = inputs.random(NUM_TOKENS, HIDDEN_SIZE, scale=20).to(torch.int8)
    b = inputs.random(INTERMEDIATE_SIZE, HIDDEN_SIZE, scale=20).to(torch.int8)
    output_bytes = NUM_TOKENS * INTERMEDIATE_SIZE * torch.int32.itemsize
    yield Case(
        operator="int8_matmul",
        workload=f"{NUM_TOKENS} x {HIDDEN_SIZE} x {INTERMEDIATE_SIZE}",
        ours=partial(ops.int8_matmul, a, b.T),
        baseline=partial(torch._int_mm, a, b.T),
        num_bytes=a.nbytes + b.nbytes + output_bytes,
        flops=NUM_TOKENS * b.numel(),
        tolerance=1e-9,
    )


def _convolutions(inputs: Inputs) -> Iterator[Case]:
    # Both are laid out with their channels last.
    x = inputs.random(256, 28, 28, 128).permute(0, 3, 1, 2)
    weight = inputs.random(128, 3, 3, 128, scale=0.03).permute(0, 3, 1, 2)
    for backend, library in _backends("cuDNN"):
        yield Case(
            operator="conv2d",
            workload=f"{len(x)} x 128 x 28 x 28, 3 x 3, {backend}",
            ours=partial(ops.conv2d, x, weight, padding=1, backend=backend),
            baseline=partial(F.conv2d, x, weight, padding=1),
            num_bytes=2 * x.nbytes,
            flops=2 * x.numel() * weight[0].numel(),
            library=library,
        )
