"""GroupNorm of [images, channels, pixels], where either pixels or channels lie side by side.

A group may be far larger than a program can hold. So one pass finds the moments of each channel's pixels, in splits;
a small kernel joins them into a scale and a shift for each channel; and a second pass applies those. Where a group
lies in one piece that L2 holds, `group_norm_one_pass.py` does with one pass.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.activation import activate
from hocket.kernels.device.info import await_inputs, dependent_launch
from hocket.kernels.norm import FusedNorm
from hocket.kernels.standalone.group_norm_one_pass import trailing_block, trailing_norm

MOST_SPLITS = 1024


@triton.jit
def _place(program: tensor, splits: tensor, C: constexpr, BC: constexpr, LAST: constexpr) -> tl.tuple:
    """An image, BC of its channels and a split of its pixels. Programs follow the order of memory."""
    blocks = tl.cdiv(C, BC)
    if LAST:
        block, split = program % blocks, program // blocks % splits
    else:
        block, split = program // splits % blocks, program % splits
    return (program // blocks // splits).to(tl.int64), block * BC + tl.arange(0, BC)[:, None], split.to(tl.int64)


@triton.jit
def _load(
    x: tensor, add: tensor, image: tensor, c: tensor, p: tensor, pixels: tensor, C: constexpr, LAST: constexpr
) -> tl.tuple:
    """Channels `c` at pixels `p`, their offsets, and which of them exist."""
    at = (image * pixels + p) * C + c if LAST else (image * C + c) * pixels + p
    live = (c < C) & (p < pixels)
    value = tl.load(x + at, live, 0).to(tl.float32)
    if add is not None:
        value += tl.load(add + at, live, 0).to(tl.float32)
    return value, at, live


@triton.jit(do_not_specialize=["splits"])
def _channel_moments(
    x: tensor, add: tensor, means: tensor, spreads: tensor, pixels: tensor, span: tensor, splits: tensor,
    C: constexpr, BC: constexpr, BP: constexpr, LAST: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: for BC channels, the mean of `span` pixels and their summed squared distance from it."""
    image, c, split = _place(tl.program_id(0), splits, C, BC, LAST)
    first, count = split * span, tl.minimum(span, pixels - split * span).to(tl.int32)
    await_inputs(PDL)
    # Sums of distances from one of the pixels keep their digits, however far from zero the mean is.
    origin = _load(x, add, image, c, first, pixels, C, LAST)[0]
    sums, squares = tl.zeros((BC, BP), tl.float32), tl.zeros((BC, BP), tl.float32)
    for start in tl.range(0, count, BP, num_stages=3):
        value, _, live = _load(x, add, image, c, first + start + tl.arange(0, BP)[None, :], pixels, C, LAST)
        distance = tl.where(live, value - origin, 0.0)
        sums, squares = sums + distance, squares + distance * distance
    mean, at = tl.sum(sums, 1, keep_dims=True) / count, (image * C + c) * splits + split
    tl.store(means + at, origin + mean, c < C)
    tl.store(spreads + at, tl.sum(squares, 1, keep_dims=True) - count * mean * mean, c < C)


@triton.jit(do_not_specialize=["pixels", "span", "splits"])
def _group_scales(
    means: tensor, spreads: tensor, weight: tensor, bias: tensor, scales: tensor, shifts: tensor, eps: tensor,
    pixels: tensor, span: tensor, splits: tensor, C: constexpr, GROUP: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: the scales and shifts of one image's GROUP channels."""
    first, lanes = tl.program_id(0).to(tl.int64) * GROUP, tl.arange(0, BLOCK)
    await_inputs(PDL)
    origin = tl.load(means + first * splits)
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, GROUP * splits, BLOCK):
        i = start + lanes
        live, count = i < GROUP * splits, tl.minimum(span, pixels - i % splits * span)
        distance = tl.where(live, tl.load(means + first * splits + i, live, 0) - origin, 0.0)
        sums += count * distance
        squares += count * distance * distance + tl.load(spreads + first * splits + i, live, 0)
    mean = tl.sum(sums) / pixels / GROUP
    scale = tl.rsqrt(tl.maximum(tl.sum(squares) / pixels / GROUP - mean * mean, 0.0) + eps)
    for start in range(0, GROUP, BLOCK):
        c = start + lanes
        gain = scale if weight is None else scale * tl.load(weight + first % C + c, c < GROUP, 0).to(tl.float32)
        shift = 0.0 if bias is None else tl.load(bias + first % C + c, c < GROUP, 0).to(tl.float32)
        tl.store(scales + first + c, gain, c < GROUP)
        tl.store(shifts + first + c, shift - (origin + mean) * gain, c < GROUP)


@triton.jit
def _scale_channels(
    x: tensor, add: tensor, scales: tensor, shifts: tensor, out: tensor, pixels: tensor,
    C: constexpr, BC: constexpr, BP: constexpr, LAST: constexpr, ACTIVATION: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BP pixels of BC channels. They run backwards, to start with what L2 still holds."""
    image, c, split = _place(tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(pixels, BP), C, BC, LAST)
    await_inputs(PDL)
    value, at, live = _load(x, add, image, c, split * BP + tl.arange(0, BP)[None, :], pixels, C, LAST)
    value = value * tl.load(scales + image * C + c, c < C, 0) + tl.load(shifts + image * C + c, c < C, 0)
    tl.store(out + at, activate(value, ACTIVATION), live)


def group_norm(x: Tensor, groups: int, norm: FusedNorm, add: Tensor | None, out: Tensor) -> None:
    """Of `x + add`. All three are laid out alike."""
    if block := trailing_block(x, groups):
        return trailing_norm(x, groups, norm, add, out, block)
    (images, channels, pixels), last, launch = x.shape, not x.is_contiguous(), dependent_launch(x.device)
    bc = 64 if last else 4 if pixels >= 1024 else 32
    bp, rows = 4096 // bc, images * triton.cdiv(channels, bc)
    span = bp * max(8, triton.cdiv(pixels, bp * MOST_SPLITS))
    splits = triton.cdiv(pixels, span)
    moments = [x.new_empty(images, channels, splits, dtype=torch.float32) for _ in range(2)]
    scaling = [x.new_empty(images, channels, dtype=torch.float32) for _ in range(2)]
    _channel_moments[(rows * splits,)](
        x, add, *moments, pixels, span, splits, channels, bc, bp, last, num_warps=8, **launch
    )
    _group_scales[(images * groups,)](
        *moments, norm.weight, norm.bias, *scaling, norm.eps, pixels, span, splits, channels, channels // groups, 1024,
        **launch,
    )  # fmt: skip
    _scale_channels[(rows * triton.cdiv(pixels, bp),)](
        x, add, *scaling, out, pixels, channels, bc, bp, last, norm.activation, **launch
    )


def group_norm_torch(x: Tensor, groups: int, norm: FusedNorm, add: Tensor | None, out: Tensor) -> None:
    value = (x.float() if add is None else x.float() + add).reshape(len(x), groups, -1)
    value = F.layer_norm(value, value.shape[2:], eps=norm.eps).view(x.shape)
    out.copy_(norm.finish(value.mT).mT)
