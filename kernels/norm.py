"""RMSNorm, fused with the residual add before it and with any rounding to 8 bits after it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.chip import await_inputs, dependent_launch
from hocket.kernels.packed import CHUNK
from hocket.kernels.rounding import Rounded, in_groups, rounding_arguments, store_rounded, store_rounded_twin


class Norm(NamedTuple):
    weight: Tensor
    eps: float


@triton.jit
def normalized(value: tensor, gain: tensor, eps: tensor, N: constexpr) -> tensor:
    return value * tl.rsqrt(tl.sum(value * value) / N + eps) * gain


def row_launch(width: int, device: torch.device) -> dict[str, Any]:
    """For a kernel whose programs each hold a whole token."""
    block = max(CHUNK, triton.next_power_of_2(width))
    return dict(BLOCK=block, num_warps=min(8, max(1, block // 512)), **dependent_launch(device))


@triton.jit(do_not_specialize=["room"])
def _rms_norm(
    x: tensor, add: tensor, weight: tensor, out: tensor, eps: tensor, N: constexpr, BLOCK: constexpr,
    codes: tensor, scales: tensor, room: tensor, GROUP: constexpr, LARGEST: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: one token."""
    token, n = tl.program_id(0).to(tl.int64), in_groups(BLOCK, GROUP)
    at = token * N + n
    gain = tl.load(weight + n, n < N, 0).to(tl.float32)
    await_inputs(PDL)
    value = tl.load(x + at, n < N, 0).to(tl.float32)
    if add is not None:
        value += tl.load(add + at, n < N, 0).to(tl.float32)
        tl.store(x + at, value, n < N)
    value = normalized(value, gain, eps, N)
    tl.store(out + at, value, n < N)
    if codes is not None:
        store_rounded(value, token, 0, codes, scales, room, N, GROUP, LARGEST, SM)


def rms_norm(x: Tensor, norm: Norm, add: Tensor | None = None, rounded: Rounded | None = None) -> Tensor:
    """Adds `add` to `x` in place, if given, and returns the normalized `x`, which also fills `rounded`."""
    out = torch.empty_like(x)
    _rms_norm[(len(x),)](
        x, add, norm.weight, out, norm.eps, x.shape[1],
        **rounding_arguments(rounded), **row_launch(x.shape[1], x.device),
    )  # fmt: skip
    return out


def rms_norm_twin(x: Tensor, norm: Norm, add: Tensor | None = None, rounded: Rounded | None = None) -> Tensor:
    value = x.float()
    if add is not None:
        value = value + add
        x.copy_(value)
    value = value * torch.rsqrt(value.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    if rounded:
        store_rounded_twin(value, rounded)
    return value.to(x.dtype)
