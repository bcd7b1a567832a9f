"""GroupNorm of [images, channels, pixels], where either the pixels or the channels are contiguous.

A group may be far larger than a program can hold, so there are three kernels. The first finds the moments of each
channel's pixels, in splits. The second merges them into a scale and a shift for each channel. The third applies those.
Where a group is contiguous and fits in L2, `group_norm_one_pass.py` needs only one pass.

"M2" is the sum of squared distances from the mean.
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

MAX_SPLITS = 1024


@triton.jit
def _locate(program: tensor, num_splits: tensor, C: constexpr, BC: constexpr, CHANNELS_LAST: constexpr) -> tl.tuple:
    """Returns a program's image, its channels [BC, 1] and its split of the pixels, in the order of memory."""
    num_blocks = tl.cdiv(C, BC)
    if CHANNELS_LAST:
        block = program % num_blocks
        split = program // num_blocks % num_splits
    else:
        block = program // num_splits % num_blocks
        split = program % num_splits
    image = (program // num_blocks // num_splits).to(tl.int64)
    channels = block * BC + tl.arange(0, BC)[:, None]
    return image, channels, split.to(tl.int64)


@triton.jit
def _load(
    x: tensor,
    add: tensor,
    image: tensor,
    channels: tensor,
    pixels: tensor,
    num_pixels: tensor,
    C: constexpr,
    CHANNELS_LAST: constexpr,
) -> tl.tuple:
    """Returns `x + add` at those channels and pixels, their offsets, and which of them exist."""
    if CHANNELS_LAST:
        offsets = (image * num_pixels + pixels) * C + channels
    else:
        offsets = (image * C + channels) * num_pixels + pixels
    live = (channels < C) & (pixels < num_pixels)
    value = tl.load(x + offsets, live, 0).to(tl.float32)
    if add is not None:
        value += tl.load(add + offsets, live, 0).to(tl.float32)
    return value, offsets, live


@triton.jit(do_not_specialize=["num_splits"])
def _channel_moments(
    x: tensor,
    add: tensor,
    means: tensor,  # result [images, C, splits]
    m2s: tensor,  # result [images, C, splits]
    num_pixels: tensor,
    split_size: tensor,
    num_splits: tensor,
    C: constexpr,
    BC: constexpr,
    BP: constexpr,
    CHANNELS_LAST: constexpr,
    PDL: constexpr,
) -> None:
    """One program: the mean and M2 of one split of the pixels, for BC channels."""
    image, channels, split = _locate(tl.program_id(0), num_splits, C, BC, CHANNELS_LAST)
    first_pixel = split * split_size
    count = tl.minimum(split_size, num_pixels - first_pixel).to(tl.int32)
    await_inputs(PDL)
    # Sums of distances from one of the pixels keep their digits, however far from zero the mean is.
    origin = _load(x, add, image, channels, first_pixel, num_pixels, C, CHANNELS_LAST)[0]
    sums = tl.zeros((BC, BP), tl.float32)
    squares = tl.zeros((BC, BP), tl.float32)
    for start in tl.range(0, count, BP, num_stages=3):
        pixels = first_pixel + start + tl.arange(0, BP)[None, :]
        value, _, live = _load(x, add, image, channels, pixels, num_pixels, C, CHANNELS_LAST)
        distance = tl.where(live, value - origin, 0.0)
        sums += distance
        squares += distance * distance
    mean = tl.sum(sums, 1, keep_dims=True) / count
    offsets = (image * C + channels) * num_splits + split
    tl.store(means + offsets, origin + mean, channels < C)
    tl.store(m2s + offsets, tl.sum(squares, 1, keep_dims=True) - count * mean * mean, channels < C)


@triton.jit(do_not_specialize=["num_pixels", "split_size", "num_splits"])
def _group_scales(
    means: tensor,
    m2s: tensor,
    # The norm.
    weight: tensor,
    bias: tensor,
    eps: tensor,
    # The results, each [images, C].
    scales: tensor,
    shifts: tensor,
    # Sizes.
    num_pixels: tensor,
    split_size: tensor,
    num_splits: tensor,
    C: constexpr,
    GROUP: constexpr,
    BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: the scales and shifts of one image's GROUP channels."""
    first_channel = tl.program_id(0).to(tl.int64) * GROUP  # counted across all images
    in_block = tl.arange(0, BLOCK)
    await_inputs(PDL)
    origin = tl.load(means + first_channel * num_splits)
    sums = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, GROUP * num_splits, BLOCK):
        i = start + in_block
        live = i < GROUP * num_splits
        count = tl.minimum(split_size, num_pixels - i % num_splits * split_size)
        split_mean = tl.load(means + first_channel * num_splits + i, live, 0)
        distance = tl.where(live, split_mean - origin, 0.0)
        sums += count * distance
        squares += count * distance * distance + tl.load(m2s + first_channel * num_splits + i, live, 0)
    mean = tl.sum(sums) / num_pixels / GROUP
    variance = tl.sum(squares) / num_pixels / GROUP - mean * mean
    inverse_std = tl.rsqrt(tl.maximum(variance, 0.0) + eps)
    for start in range(0, GROUP, BLOCK):
        c = start + in_block
        if weight is None:
            gain = inverse_std
        else:
            gain = inverse_std * tl.load(weight + first_channel % C + c, c < GROUP, 0).to(tl.float32)
        shift = 0.0 if bias is None else tl.load(bias + first_channel % C + c, c < GROUP, 0).to(tl.float32)
        tl.store(scales + first_channel + c, gain, c < GROUP)
        tl.store(shifts + first_channel + c, shift - (origin + mean) * gain, c < GROUP)


@triton.jit
def _scale_channels(
    x: tensor,
    add: tensor,
    scales: tensor,
    shifts: tensor,
    out: tensor,
    num_pixels: tensor,
    C: constexpr,
    BC: constexpr,
    BP: constexpr,
    CHANNELS_LAST: constexpr,
    ACTIVATION: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BP pixels of BC channels. Programs run backwards, to start with what L2 still holds."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    image, channels, split = _locate(program, tl.cdiv(num_pixels, BP), C, BC, CHANNELS_LAST)
    await_inputs(PDL)
    pixels = split * BP + tl.arange(0, BP)[None, :]
    value, offsets, live = _load(x, add, image, channels, pixels, num_pixels, C, CHANNELS_LAST)
    value *= tl.load(scales + image * C + channels, channels < C, 0)
    value += tl.load(shifts + image * C + channels, channels < C, 0)
    tl.store(out + offsets, activate(value, ACTIVATION), live)


def group_norm(x: Tensor, groups: int, norm: FusedNorm, add: Tensor | None, out: Tensor) -> None:
    """Normalizes `x + add` into `out`. All three have the same layout."""
    one_pass_block = trailing_block(x, groups)
    if one_pass_block:
        trailing_norm(x, groups, norm, add, out, one_pass_block)
        return

    num_images, num_channels, num_pixels = x.shape
    channels_last = not x.is_contiguous()
    if channels_last:
        block_channels = 64
    elif num_pixels >= 1024:
        block_channels = 4
    else:
        block_channels = 32
    block_pixels = 4096 // block_channels
    channel_blocks = num_images * triton.cdiv(num_channels, block_channels)
    split_size = block_pixels * max(8, triton.cdiv(num_pixels, block_pixels * MAX_SPLITS))
    num_splits = triton.cdiv(num_pixels, split_size)

    means = x.new_empty(num_images, num_channels, num_splits, dtype=torch.float32)
    m2s = torch.empty_like(means)
    scales = x.new_empty(num_images, num_channels, dtype=torch.float32)
    shifts = torch.empty_like(scales)
    common = dict(num_pixels=num_pixels, C=num_channels, **dependent_launch(x.device))
    splits = dict(means=means, m2s=m2s, split_size=split_size, num_splits=num_splits)
    tile = dict(BC=block_channels, BP=block_pixels, CHANNELS_LAST=channels_last)
    _channel_moments[(channel_blocks * num_splits,)](x=x, add=add, num_warps=8, **splits, **tile, **common)
    _group_scales[(num_images * groups,)](
        weight=norm.weight,
        bias=norm.bias,
        eps=norm.eps,
        scales=scales,
        shifts=shifts,
        GROUP=num_channels // groups,
        BLOCK=1024,
        **splits,
        **common,
    )
    _scale_channels[(channel_blocks * triton.cdiv(num_pixels, block_pixels),)](
        x=x, add=add, scales=scales, shifts=shifts, out=out, ACTIVATION=norm.activation, **tile, **common
    )


def group_norm_torch(x: Tensor, groups: int, norm: FusedNorm, add: Tensor | None, out: Tensor) -> None:
    value = x.float()
    if add is not None:
        value = value + add
    by_group = value.reshape(len(x), groups, -1)
    value = F.layer_norm(by_group, by_group.shape[2:], eps=norm.eps).view(x.shape)
    out.copy_(norm.finish(value.mT).mT)
