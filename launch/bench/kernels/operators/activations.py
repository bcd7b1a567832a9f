"""Gates, activations and sums, at the widths of an 8B model."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.kernels.activation import ACTIVATIONS
from hocket.launch.bench.kernels.operators.case import Case, Inputs

NUM_TOKENS = 8192
INTERMEDIATE_SIZE = 12288


def cases(inputs: Inputs) -> Iterator[Case]:
    x = inputs.random(NUM_TOKENS, 2 * INTERMEDIATE_SIZE)
    bias = inputs.random(2 * INTERMEDIATE_SIZE)
    size = f"{NUM_TOKENS} x {2 * INTERMEDIATE_SIZE:,}"

    def gated(activation: str) -> Tensor:
        return ACTIVATIONS[activation](x[:, :INTERMEDIATE_SIZE]) * x[:, INTERMEDIATE_SIZE:]

    gated_bytes = 1.5 * x.nbytes  # The output is half as wide as the input.
    yield Case(
        operator="silu_and_mul",
        workload=size,
        ours=partial(ops.silu_and_mul, x),
        baseline=partial(gated, "silu"),
        num_bytes=gated_bytes,
    )
    yield Case(
        operator="gelu_and_mul",
        workload=size,
        ours=partial(ops.gelu_and_mul, x),
        baseline=partial(gated, "gelu"),
        num_bytes=gated_bytes,
    )
    yield Case(
        operator="gelu_and_mul",
        workload=f"{size}, tanh",
        ours=partial(ops.gelu_and_mul, x, approximate="tanh"),
        baseline=partial(gated, "gelu_tanh"),
        num_bytes=gated_bytes,
    )
    yield Case(
        operator="bias_activation",
        workload=f"{size}, GELU",
        ours=partial(ops.bias_activation, x, bias, activation="gelu"),
        baseline=lambda: F.gelu(x + bias),
        num_bytes=2 * x.nbytes,
    )

    other = inputs.random(*x.shape)
    yield Case(
        operator="add",
        workload=size,
        ours=lambda: ops.add(x, other),
        baseline=lambda: x + other,
        num_bytes=3 * x.nbytes,
    )
    yield Case(
        operator="add",
        workload=f"{size}, bias",
        ours=lambda: ops.add(x, other, bias=bias),
        baseline=lambda: x + bias + other,
        num_bytes=3 * x.nbytes,
    )
