"""Gates, activations and sums. Inputs are contiguous, and the result is a new tensor."""

from torch import Tensor

from hocket.kernels.activation import ACTIVATIONS, activated, activated_torch, gated, gated_torch
from hocket.ops._checks import check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._rows import as_rows, check_rows


def silu_and_mul(x: Tensor) -> Tensor:
    """`silu(gate) * up`, where the last dimension holds all gates and then all ups."""
    return _gate(x, "silu")


def gelu_and_mul(x: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`, where the last dimension holds all gates and then all ups."""
    check_choice("approximate", approximate, ("none", "tanh"))
    return _gate(x, "gelu" if approximate == "none" else "gelu_tanh")


def bias_activation(x: Tensor, bias: Tensor | None = None, *, activation: str | None) -> Tensor:
    """`activation(x + bias)`."""
    check_rows("x", x)
    check("bias", bias, x.shape[-1:], beside=x, dense=1, optional=True)
    check_choice("activation", activation, (None, *ACTIVATIONS))
    return _activated(x, bias, None, activation)


def add(x: Tensor, other: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """`x + bias + other`, rounded once."""
    check_rows("x", x)
    check("other", other, x.shape, [x.dtype], beside=x, dense=x.ndim)
    check("bias", bias, x.shape[-1:], beside=x, dense=1, optional=True)
    return _activated(x, bias, other, None)


def _gate(x: Tensor, gate: str) -> Tensor:
    check_rows("x", x)
    if x.shape[-1] % 2:
        raise ValueError(f"x must hold as many ups as gates, but its last dimension is {x.shape[-1]}.")
    return _gated(as_rows(x), gate).view(*x.shape[:-1], x.shape[-1] // 2)


def _new_gated(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // 2)


@operator(_new_gated)
def _gated(x: Tensor, gate: str) -> Tensor:
    if not x.numel():
        return _new_gated(x)
    kernel = choose(x, gated, gated_torch)
    return kernel(x, gate)


@operator(lambda x, *_: x.new_empty(x.shape))
def _activated(x: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape)
    if residual is not None:
        residual = as_rows(residual)
    kernel = choose(x, activated, activated_torch)
    return kernel(as_rows(x), activation, bias, residual).view(x.shape)
