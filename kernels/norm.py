"""RMSNorm and LayerNorm, fused with the residual add before them, and with an activation or quantization after."""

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

WIDEST = 32768  # One program holds a whole row, which can have at most this many numbers.


class Norm(NamedTuple):
    weight: Tensor
    eps: float


@triton.jit
def normalized(value: tensor, gain: tensor, eps: tensor, N: constexpr, AXIS: constexpr = None) -> tensor:
    """Applies RMSNorm to N numbers along AXIS, or to the whole block. Any padding must be zero."""
    mean_square = tl.sum(value * value, AXIS, keep_dims=AXIS is not None) / N
    return value * tl.rsqrt(mean_square + eps) * gain


def row_launch(width: int, device: torch.device) -> dict[str, Any]:
    """Returns the launch arguments of a kernel whose programs each hold a whole token."""
    block = max(CHUNK, triton.next_power_of_2(width))
    num_warps = min(8, max(1, block // 512))
    return dict(BLOCK=block, num_warps=num_warps, **dependent_launch(device))


@triton.jit(do_not_specialize=["room"])
def _norm(
    x: tensor,  # [tokens, N]
    add: tensor,  # [tokens, N] or None
    weight: tensor,
    out: tensor,  # [tokens, N] or None
    eps: tensor,
    N: constexpr,
    BLOCK: constexpr,
    # The 8-bit result, from `rounding_arguments`. With ROWS, `room` is the number of tokens.
    codes: tensor,
    scales: tensor,
    room: tensor,
    GROUP: constexpr,
    LARGEST: constexpr,
    SM: constexpr,
    PDL: constexpr,
    # Only `norm_rows` sets these.
    bias: tensor = None,
    ROWS: constexpr = None,
    CENTER: constexpr = False,  # whether to subtract the mean, as LayerNorm does
    KEEP_SUM: constexpr = True,  # whether to write `x + add` back to `x`
    ACTIVATION: constexpr = None,
) -> None:
    """One program: one token, with a scale for each group of its codes; or ROWS tokens, with one scale each."""
    token = tl.program_id(0).to(tl.int64)
    columns = in_groups(BLOCK, GROUP)
    live = columns < N
    if ROWS is not None:
        token = token * ROWS + tl.arange(0, ROWS)[:, None]
        columns = columns[None, :].broadcast_to(ROWS, BLOCK)
        live = (columns < N) & (token < room)
    offsets = token * N + columns
    gain = 1.0 if weight is None else tl.load(weight + columns, columns < N, 0).to(tl.float32)
    shift = None if bias is None else tl.load(bias + columns, columns < N, 0).to(tl.float32)
    await_inputs(PDL)

    value = tl.load(x + offsets, live, 0).to(tl.float32)
    if add is not None:
        value += tl.load(add + offsets, live, 0).to(tl.float32)
        if KEEP_SUM:
            tl.store(x + offsets, value, live)
    if CENTER:
        value = tl.where(columns < N, value - tl.sum(value, 1, keep_dims=True) / N, 0.0)
    value = normalized(value, gain, eps, N, AXIS=None if ROWS is None else 1)
    if bias is not None:
        value += shift
    value = activate(value, ACTIVATION)

    if out is not None:
        tl.store(out + offsets, value, live)
    if codes is not None:
        if ROWS is None:
            store_rounded(value, token, 0, codes, scales, room, N, GROUP, LARGEST, SM)
        else:
            code, scale = round_rows(tl.where(columns < N, value, 0.0), LARGEST, SM)
            tl.store(codes + offsets, code, live)
            tl.store(scales + token, scale, token < room)


def rms_norm(x: Tensor, norm: Norm, add: Tensor | None = None, rounded: QuantizedActivations | None = None) -> Tensor:
    """Adds `add` to `x` in place, if given, and returns the normalized `x`. `rounded` gets the same in 8 bits."""
    num_tokens, width = x.shape
    out = torch.empty_like(x)
    _norm[(num_tokens,)](
        x=x,
        add=add,
        weight=norm.weight,
        out=out,
        eps=norm.eps,
        N=width,
        **rounding_arguments(rounded),
        **row_launch(width, x.device),
    )
    return out


def rms_norm_torch(
    x: Tensor, norm: Norm, add: Tensor | None = None, rounded: QuantizedActivations | None = None
) -> Tensor:
    value = x.float()
    if add is not None:
        value = value + add
        x.copy_(value)
    mean_square = value.square().mean(-1, keepdim=True)
    value = value * torch.rsqrt(mean_square + norm.eps) * norm.weight
    if rounded:
        store_rounded_torch(value, rounded)
    return value.to(x.dtype)


class FusedNorm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    activation: str | None = None

    def finish(self, value: Tensor) -> Tensor:
        """Applies the weight, the bias and the activation along the last dimension, for the torch references."""
        if self.weight is not None:
            value = value * self.weight
        if self.bias is not None:
            value = value + self.bias
        return activate_torch(value, self.activation)


def norm_rows(
    x: Tensor, norm: FusedNorm, center: bool, add: Tensor | None, keep_sum: bool, out: Tensor | QuantizedActivations
) -> None:
    """Normalizes `x + add` into `out`. With `keep_sum`, that sum is also written to `x`.

    A quantized `out` has no padding here, and one scale for each token.
    """
    num_tokens, width = x.shape
    quantized = out if isinstance(out, QuantizedActivations) else None
    quantization = rounding_arguments(quantized) | dict(room=num_tokens, GROUP=0)
    block = triton.next_power_of_2(width)
    rows_per_program = max(1, 2048 // block)
    _norm[(triton.cdiv(num_tokens, rows_per_program),)](
        x=x,
        add=add,
        weight=norm.weight,
        out=None if quantized else out,
        eps=norm.eps,
        N=width,
        BLOCK=block,
        **quantization,
        bias=norm.bias,
        ROWS=rows_per_program,
        CENTER=center,
        KEEP_SUM=keep_sum,
        ACTIVATION=norm.activation,
        num_warps=min(16, rows_per_program * block // 512),
        **dependent_launch(x.device),
    )


def norm_rows_torch(
    x: Tensor, norm: FusedNorm, center: bool, add: Tensor | None, keep_sum: bool, out: Tensor | QuantizedActivations
) -> None:
    value = x.float()
    if add is not None:
        value = value + add
    if keep_sum:
        x.copy_(value)
    if center:
        value = value - value.mean(-1, keepdim=True)
    mean_square = value.square().mean(-1, keepdim=True)
    value = norm.finish(value * torch.rsqrt(mean_square + norm.eps))
    if isinstance(out, QuantizedActivations):
        codes, scales = round_rows_torch(value, out.code)
        out.codes[:] = codes
        out.scales[:] = scales
    else:
        out.copy_(value)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add: Tensor | None = None) -> Tensor:
    """Returns the LayerNorm of `x + add`, and changes neither."""
    out = torch.empty_like(x)
    norm_rows(x, FusedNorm(weight, bias, eps), center=True, add=add, keep_sum=False, out=out)
    return out


def layer_norm_torch(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x)
    norm_rows_torch(x, FusedNorm(weight, bias, eps), center=True, add=add, keep_sum=False, out=out)
    return out
