"""RMSNorm and LayerNorm, fused with the residual add before them, and an activation or rounding to 8 bits after."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import activate, activate_torch
from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.quant.activations import (
    QuantizedActivations,
    in_groups,
    round_rows,
    round_rows_torch,
    rounding_arguments,
    store_rounded,
    store_rounded_torch,
)
from hocket.kernels.quant.matrix import CHUNK

WIDEST = 32768  # row that a program can hold


class Norm(NamedTuple):
    weight: Tensor
    eps: float


@triton.jit
def normalized(value: tensor, gain: tensor, eps: tensor, N: constexpr, AXIS: constexpr = None) -> tensor:
    return value * tl.rsqrt(tl.sum(value * value, AXIS, keep_dims=AXIS is not None) / N + eps) * gain


def row_launch(width: int, device: torch.device) -> dict[str, Any]:
    """For a kernel whose programs each hold a whole token."""
    block = max(CHUNK, triton.next_power_of_2(width))
    return dict(BLOCK=block, num_warps=min(8, max(1, block // 512)), **dependent_launch(device))


@triton.jit(do_not_specialize=["room"])
def _norm(
    x: tensor, add: tensor, weight: tensor, out: tensor, eps: tensor, N: constexpr, BLOCK: constexpr,
    codes: tensor, scales: tensor, room: tensor, GROUP: constexpr, LARGEST: constexpr, SM: constexpr, PDL: constexpr,
    bias: tensor = None, ROWS: constexpr = None, CENTER: constexpr = False, KEEP: constexpr = True,
    ACTIVATION: constexpr = None,
) -> None:  # fmt: skip
    """One program: one token, whose codes come in groups; or else ROWS of the `room` tokens, each with one scale."""
    token, n = tl.program_id(0).to(tl.int64), in_groups(BLOCK, GROUP)
    live = n < N
    if ROWS is not None:
        token, n = token * ROWS + tl.arange(0, ROWS)[:, None], n[None, :].broadcast_to(ROWS, BLOCK)
        live = (n < N) & (token < room)
    at = token * N + n
    gain = 1.0 if weight is None else tl.load(weight + n, n < N, 0).to(tl.float32)
    shift = None if bias is None else tl.load(bias + n, n < N, 0).to(tl.float32)
    await_inputs(PDL)
    value = tl.load(x + at, live, 0).to(tl.float32)
    if add is not None:
        value += tl.load(add + at, live, 0).to(tl.float32)
        if KEEP:
            tl.store(x + at, value, live)
    if CENTER:
        value = tl.where(n < N, value - tl.sum(value, 1, keep_dims=True) / N, 0.0)
    value = normalized(value, gain, eps, N, None if ROWS is None else 1)
    if bias is not None:
        value += shift
    value = activate(value, ACTIVATION)
    if out is not None:
        tl.store(out + at, value, live)
    if codes is not None:
        if ROWS is None:
            store_rounded(value, token, 0, codes, scales, room, N, GROUP, LARGEST, SM)
        else:
            code, scale = round_rows(tl.where(n < N, value, 0.0), LARGEST, SM)
            tl.store(codes + at, code, live)
            tl.store(scales + token, scale, token < room)


def rms_norm(x: Tensor, norm: Norm, add: Tensor | None = None, rounded: QuantizedActivations | None = None) -> Tensor:
    """Adds `add` to `x` in place, if given, and returns the normalized `x`, which also fills `rounded`."""
    out = torch.empty_like(x)
    _norm[(len(x),)](
        x, add, norm.weight, out, norm.eps, x.shape[1],
        **rounding_arguments(rounded), **row_launch(x.shape[1], x.device),
    )  # fmt: skip
    return out


def rms_norm_torch(
    x: Tensor, norm: Norm, add: Tensor | None = None, rounded: QuantizedActivations | None = None
) -> Tensor:
    value = x.float()
    if add is not None:
        value = value + add
        x.copy_(value)
    value = value * torch.rsqrt(value.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    if rounded:
        store_rounded_torch(value, rounded)
    return value.to(x.dtype)


class FusedNorm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    activation: str | None = None

    def finish(self, value: Tensor) -> Tensor:
        """For twins: all that follows the division, along the last dimension."""
        value = value if self.weight is None else value * self.weight
        return activate_torch(value if self.bias is None else value + self.bias, self.activation)


def norm_rows(
    x: Tensor, norm: FusedNorm, center: bool, add: Tensor | None, keep: bool, out: Tensor | QuantizedActivations
) -> None:
    """Normalizes `x + add`, and may `keep` that sum in `x`. Codes have no padding here, and a scale for each token."""
    (tokens, width), rounded = x.shape, out if isinstance(out, QuantizedActivations) else None
    block = triton.next_power_of_2(width)
    rows = max(1, 2048 // block)
    _norm[(triton.cdiv(tokens, rows),)](
        x, add, norm.weight, None if rounded else out, norm.eps, width, block,
        bias=norm.bias, ROWS=rows, CENTER=center, KEEP=keep, ACTIVATION=norm.activation,
        **rounding_arguments(rounded) | dict(room=tokens, GROUP=0),
        num_warps=min(16, rows * block // 512), **dependent_launch(x.device),
    )  # fmt: skip


def norm_rows_torch(
    x: Tensor, norm: FusedNorm, center: bool, add: Tensor | None, keep: bool, out: Tensor | QuantizedActivations
) -> None:
    value = x.float() if add is None else x.float() + add
    if keep:
        x.copy_(value)
    if center:
        value = value - value.mean(-1, keepdim=True)
    value = norm.finish(value * torch.rsqrt(value.square().mean(-1, keepdim=True) + norm.eps))
    if isinstance(out, QuantizedActivations):
        out.codes[:], out.scales[:] = round_rows_torch(value, out.code)
    else:
        out.copy_(value)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add: Tensor | None = None) -> Tensor:
    """Of `x + add`, which both stay as they are."""
    norm_rows(x, FusedNorm(weight, bias, eps), True, add, False, out := torch.empty_like(x))
    return out


def layer_norm_torch(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add: Tensor | None = None) -> Tensor:
    norm_rows_torch(x, FusedNorm(weight, bias, eps), True, add, False, out := torch.empty_like(x))
    return out
