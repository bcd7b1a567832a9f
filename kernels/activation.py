"""Activations: plain, between a bias and a residual, or gated, where a row holds all gates and then all ups."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E
from hocket.kernels.device.info import await_inputs, dependent_launch

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
_TORCH_GATES = ACTIVATIONS | {"clamped": lambda x: x.clamp(max=7) * torch.sigmoid(1.702 * x.clamp(max=7))}


@triton.jit
def _gelu(x: tensor) -> tensor:
    """Within 1e-6, in a third of erf's instructions. The polynomial is fitted to log2 of the normal tail."""
    size = tl.abs(x)
    power = ((2.97952542e-5 * size - 7.22799473e-4) * size + 7.86705344e-3) * size - 0.052993871
    power = ((power * size - 0.459127853) * size - 1.15108546) * size - 1.00000229
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - tl.where(size < 6, size * tl.exp2(power), 0.0)


@triton.jit
def apply_gate(gate: tensor, up: tensor, GATE: constexpr) -> tensor:
    if GATE == "silu":
        root = tl.rsqrt(1 + tl.exp2(gate * -LOG2_E))  # in a third of `tl.sigmoid`'s instructions
        gate *= root * root
    elif GATE == "clamped":
        gate, up = tl.minimum(gate, 7.0), tl.clamp(up, -7.0, 7.0) + 1
        gate *= tl.sigmoid(1.702 * gate)
    elif GATE == "gelu":
        gate = _gelu(gate)
    else:
        tl.static_assert(GATE == "gelu_tanh")
        gate *= tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    return gate * up


@triton.jit
def activate(x: tensor, ACTIVATION: constexpr) -> tensor:
    """On float32. None changes nothing."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "tanh":  # Near zero the difference would lose its digits.
        series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
        x = tl.where(tl.abs(x) < 0.125, series, 2 * tl.sigmoid(2 * x) - 1)
    elif ACTIVATION is not None:
        x = apply_gate(x, 1.0, ACTIVATION)
    return x


def activate_torch(x: Tensor, activation: str | None) -> Tensor:
    return ACTIVATIONS[activation](x) if activation else x


@triton.jit(do_not_specialize=["count"])
def _activated(
    x: tensor, bias: tensor, residual: tensor, out: tensor, count: tensor,
    N: constexpr, BLOCK: constexpr, ACTIVATION: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BLOCK numbers of `count` rows, which may span several."""
    first, lanes = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    at = first + lanes
    live = at < count.to(tl.int64) * N
    await_inputs(PDL)
    value = tl.load(x + at, live, 0).to(tl.float32)
    if bias is not None:
        column = tl.multiple_of((first % N).to(tl.int32), min(N & -N, BLOCK))
        value += tl.load(bias + (column + lanes) % N).to(tl.float32)
    value = activate(value, ACTIVATION)
    if residual is not None:
        value += tl.load(residual + at, live, 0).to(tl.float32)
    tl.store(out + at, value, live)


def activated(x: Tensor, activation: str | None, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """`activation(x + bias) + residual`."""
    out, block = torch.empty_like(x), 2048
    # Without a bias, the width matters only for how wide an access may be.
    width = math.gcd(x.shape[1], 16) if bias is None else x.shape[1]
    _activated[(triton.cdiv(x.numel(), block),)](
        x, bias, residual, out, x.numel() // width, width, block, activation, **dependent_launch(x.device)
    )
    return out


def activated_torch(
    x: Tensor, activation: str | None, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    value = activate_torch(x.float() + (0 if bias is None else bias), activation)
    return (value if residual is None else value + residual).to(x.dtype)


@triton.jit
def _gated(x: tensor, out: tensor, N: constexpr, BLOCK: constexpr, GATE: constexpr, PDL: constexpr) -> None:
    """One program: BLOCK outputs of one token."""
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    gate = tl.load(x + token * 2 * N + n, n < N, 0).to(tl.float32)
    up = tl.load(x + token * 2 * N + N + n, n < N, 0).to(tl.float32)
    tl.store(out + token * N + n, apply_gate(gate, up, GATE), n < N)


def gated(x: Tensor, gate: str) -> Tensor:
    tokens, width, block = len(x), x.shape[1] // 2, 1024
    out = x.new_empty(tokens, width)
    _gated[tokens, triton.cdiv(width, block)](x, out, width, block, gate, **dependent_launch(x.device))
    return out


def gated_torch(x: Tensor, gate: str) -> Tensor:
    gates, ups = torch.chunk(x.float(), 2, dim=-1)
    return (_TORCH_GATES[gate](gates) * (ups.clamp(-7, 7) + 1 if gate == "clamped" else ups)).to(x.dtype)


@triton.jit
def _sigmoid_gated(
    x: tensor, gates: tensor, N: constexpr, STRIDE: constexpr, STEP: constexpr, BLOCK: constexpr, PDL: constexpr
) -> None:
    """One program: BLOCK channels of one token."""
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    share = tl.sigmoid(tl.load(gates + token * STRIDE + n * STEP, n < N, 0).to(tl.float32))
    tl.store(x + token * N + n, tl.load(x + token * N + n, n < N, 0).to(tl.float32) * share, n < N)


def sigmoid_gated(x: Tensor, gates: Tensor) -> Tensor:
    """In place. A token has a gate for each channel, or one for all."""
    (tokens, width), block = x.shape, 1024
    _sigmoid_gated[tokens, triton.cdiv(width, block)](
        x, gates, width, gates.stride(0), int(gates.shape[1] > 1), block, **dependent_launch(x.device)
    )
    return x


def sigmoid_gated_torch(x: Tensor, gates: Tensor) -> Tensor:
    return x.mul_(gates.float().sigmoid())
