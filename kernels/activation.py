"""Activations: plain ones, between a bias and a residual, and gated ones, whose rows hold gates and then ups."""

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


def _clamped_swish(gates: Tensor) -> Tensor:
    gates = gates.clamp(max=7)
    return gates * torch.sigmoid(1.702 * gates)


@triton.jit
def _gelu(x: tensor) -> tensor:
    """GELU within 1e-6, in a third of erf's instructions. The polynomial is fitted to log2 of the normal tail."""
    size = tl.abs(x)
    log2_tail = ((2.97952542e-5 * size - 7.22799473e-4) * size + 7.86705344e-3) * size - 0.052993871
    log2_tail = ((log2_tail * size - 0.459127853) * size - 1.15108546) * size - 1.00000229
    relu = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return relu - tl.where(size < 6, size * tl.exp2(log2_tail), 0.0)


@triton.jit
def apply_gate(gate: tensor, up: tensor, GATE: constexpr) -> tensor:
    if GATE == "silu":
        # The square of this root is the sigmoid, in a third of `tl.sigmoid`'s instructions.
        root = tl.rsqrt(1 + tl.exp2(gate * -LOG2_E))
        gate *= root * root
    elif GATE == "clamped":
        gate = tl.minimum(gate, 7.0)
        up = tl.clamp(up, -7.0, 7.0) + 1
        gate *= tl.sigmoid(1.702 * gate)
    elif GATE == "gelu":
        gate = _gelu(gate)
    else:
        tl.static_assert(GATE == "gelu_tanh")
        gate *= tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    return gate * up


@triton.jit
def activate(x: tensor, ACTIVATION: constexpr) -> tensor:
    """Applies an activation to float32 values. None changes nothing."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        # Near zero, `2 * sigmoid - 1` would lose its digits, so a Taylor series takes over.
        series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
        x = tl.where(tl.abs(x) < 0.125, series, 2 * tl.sigmoid(2 * x) - 1)
    elif ACTIVATION is not None:
        x = apply_gate(x, 1.0, ACTIVATION)
    return x


def activate_torch(x: Tensor, activation: str | None) -> Tensor:
    return ACTIVATIONS[activation](x) if activation else x


@triton.jit(do_not_specialize=["num_rows"])
def _activated(
    x: tensor,  # [num_rows, N]
    bias: tensor,  # [N] or None
    residual: tensor,  # [num_rows, N] or None
    out: tensor,
    num_rows: tensor,
    N: constexpr,
    BLOCK: constexpr,
    ACTIVATION: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BLOCK consecutive numbers, which may span several rows."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    in_block = tl.arange(0, BLOCK)
    offsets = start + in_block
    live = offsets < num_rows.to(tl.int64) * N
    await_inputs(PDL)
    value = tl.load(x + offsets, live, 0).to(tl.float32)
    if bias is not None:
        # `N & -N` is the largest power of two that divides N.
        first_column = tl.multiple_of((start % N).to(tl.int32), min(N & -N, BLOCK))
        value += tl.load(bias + (first_column + in_block) % N).to(tl.float32)
    value = activate(value, ACTIVATION)
    if residual is not None:
        value += tl.load(residual + offsets, live, 0).to(tl.float32)
    tl.store(out + offsets, value, live)


def activated(x: Tensor, activation: str | None, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """Returns `activation(x + bias) + residual`."""
    out = torch.empty_like(x)
    block = 2048
    # Without a bias, the width matters only for how wide an access may be.
    width = math.gcd(x.shape[1], 16) if bias is None else x.shape[1]
    _activated[(triton.cdiv(x.numel(), block),)](
        x=x,
        bias=bias,
        residual=residual,
        out=out,
        num_rows=x.numel() // width,
        N=width,
        BLOCK=block,
        ACTIVATION=activation,
        **dependent_launch(x.device),
    )
    return out


def activated_torch(
    x: Tensor, activation: str | None, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    value = x.float() + (0 if bias is None else bias)
    value = activate_torch(value, activation)
    if residual is not None:
        value = value + residual
    return value.to(x.dtype)


@triton.jit
def _gated(x: tensor, out: tensor, N: constexpr, BLOCK: constexpr, GATE: constexpr, PDL: constexpr) -> None:
    """One program: BLOCK outputs of one token."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    x_row = x + token * 2 * N
    gate = tl.load(x_row + columns, columns < N, 0).to(tl.float32)
    up = tl.load(x_row + N + columns, columns < N, 0).to(tl.float32)
    tl.store(out + token * N + columns, apply_gate(gate, up, GATE), columns < N)


def gated(x: Tensor, gate: str) -> Tensor:
    """Returns `gate(gates) * ups`, where each row of `x` holds all gates and then all ups."""
    num_tokens = len(x)
    width = x.shape[1] // 2
    block = 1024
    out = x.new_empty(num_tokens, width)
    grid = (num_tokens, triton.cdiv(width, block))
    _gated[grid](x, out, N=width, BLOCK=block, GATE=gate, **dependent_launch(x.device))
    return out


def gated_torch(x: Tensor, gate: str) -> Tensor:
    gates, ups = torch.chunk(x.float(), 2, dim=-1)
    if gate == "clamped":
        out = _clamped_swish(gates) * (ups.clamp(-7, 7) + 1)
    else:
        out = ACTIVATIONS[gate](gates) * ups
    return out.to(x.dtype)


@triton.jit
def _sigmoid_gated(
    x: tensor,
    gates: tensor,
    N: constexpr,
    TOKEN_STRIDE: constexpr,
    CHANNEL_STRIDE: constexpr,
    BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BLOCK channels of one token. The strides are those of `gates`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    gate = tl.load(gates + token * TOKEN_STRIDE + columns * CHANNEL_STRIDE, columns < N, 0).to(tl.float32)
    factor = tl.sigmoid(gate)
    pointers = x + token * N + columns
    value = tl.load(pointers, columns < N, 0).to(tl.float32)
    tl.store(pointers, value * factor, columns < N)


def sigmoid_gated(x: Tensor, gates: Tensor) -> Tensor:
    """Multiplies `x` in place by the sigmoid of `gates`. A token has a gate for each channel, or one for all."""
    num_tokens, width = x.shape
    block = 1024
    _sigmoid_gated[num_tokens, triton.cdiv(width, block)](
        x=x,
        gates=gates,
        N=width,
        TOKEN_STRIDE=gates.stride(0),
        CHANNEL_STRIDE=1 if gates.shape[1] > 1 else 0,
        BLOCK=block,
        **dependent_launch(x.device),
    )
    return x


def sigmoid_gated_torch(x: Tensor, gates: Tensor) -> Tensor:
    return x.mul_(gates.float().sigmoid())
