"""Gates, activations and sums, at the widths of an 8B model."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.kernels.activation import ACTIVATIONS
from hocket.launch.bench.kernels.operators.case import Case, Inputs


def cases(inputs: Inputs) -> Iterator[Case]:
    x, bias = inputs.random(8192, 2 * 12288), inputs.random(2 * 12288)

    def gated(gate: str) -> Tensor:
        return ACTIVATIONS[gate](x[:, :12288]) * x[:, 12288:]

    size, moved = "8192 x 24,576", 1.5 * x.nbytes
    yield Case("silu_and_mul", size, partial(ops.silu_and_mul, x), partial(gated, "silu"), moved)
    yield Case("gelu_and_mul", size, partial(ops.gelu_and_mul, x), partial(gated, "gelu"), moved)
    tanh = partial(ops.gelu_and_mul, x, approximate="tanh")
    yield Case("gelu_and_mul", f"{size}, tanh", tanh, partial(gated, "gelu_tanh"), moved)
    gelu = partial(ops.bias_activation, x, bias, activation="gelu")
    yield Case("bias_activation", f"{size}, GELU", gelu, lambda: F.gelu(x + bias), 2 * x.nbytes)
    other = inputs.random(*x.shape)
    yield Case("add", size, lambda: ops.add(x, other), lambda: x + other, 3 * x.nbytes)
    yield Case("add", f"{size}, bias", lambda: ops.add(x, other, bias=bias), lambda: x + bias + other, 3 * x.nbytes)
