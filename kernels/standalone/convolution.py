"""A 2D convolution as an implicit GEMM: its left matrix, a window of the image for each pixel, is never stored."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.gemm.matmul import matmul_tile

# The kernel is compiled once for all values of these arguments.
_SIZES = [
    "num_pixels",
    "height",
    "width",
    "out_height",
    "out_width",
    "filter_width",
    "groups",
    "stride_y",
    "stride_x",
    "pad_top",
    "pad_left",
    "dilation_y",
    "dilation_x",
]


@triton.jit(do_not_specialize=_SIZES)
def _convolve(
    image: tensor,  # [batch, height, width, groups * inputs]
    weight: tensor,  # [groups * outputs, filter height, filter_width, inputs]
    bias: tensor,
    out: tensor,  # [batch, out_height, out_width, groups * outputs]
    # The product of one group: [num_pixels, depth] by [depth, outputs].
    inputs: tensor,
    outputs: tensor,
    depth: tensor,
    num_pixels: tensor,
    # The geometry.
    height: tensor,
    width: tensor,
    out_height: tensor,
    out_width: tensor,
    filter_width: tensor,
    groups: tensor,
    stride_y: tensor,
    stride_x: tensor,
    pad_top: tensor,
    pad_left: tensor,
    dilation_y: tensor,
    dilation_x: tensor,
    # The tile.
    BM: constexpr,
    BN: constexpr,
    BK: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BM output pixels by BN output channels of one group."""
    num_blocks = tl.cdiv(outputs, BN)
    tile = tl.program_id(0) // (groups * num_blocks)
    group = tl.program_id(0) // num_blocks % groups
    m = tile * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) % num_blocks * BN + tl.arange(0, BN)[None, :]

    # Each window's top left corner may lie in the padding.
    y0 = m // out_width % out_height * stride_y - pad_top
    x0 = m % out_width * stride_x - pad_left
    batch = (m % num_pixels // (out_height * out_width)).to(tl.int64)
    corner = (batch * height + y0) * width + x0
    windows = image + (corner * groups + group) * inputs
    filters = weight + (group * outputs + n % outputs).to(tl.int64) * depth
    acc = tl.zeros((BM, BN), tl.float32)
    await_inputs(PDL)
    for step in range(tl.cdiv(depth, BK)):
        k = step * BK + tl.arange(0, BK)
        filter_position = k[None, :] // inputs
        dy = filter_position // filter_width * dilation_y
        dx = filter_position % filter_width * dilation_x
        inside = (k[None, :] < depth) & (y0 + dy >= 0) & (y0 + dy < height) & (x0 + dx >= 0) & (x0 + dx < width)
        offsets = (dy * width + dx).to(tl.int64) * groups * inputs + k[None, :] % inputs
        values = tl.load(windows + offsets, inside, 0)
        w = tl.load(filters + k[:, None], k[:, None] < depth, 0)
        acc = tl.dot(values, w, acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + group * outputs + n, n < outputs, 0).to(tl.float32)
    tl.store(out + (m.to(tl.int64) * groups + group) * outputs + n, acc, (m < num_pixels) & (n < outputs))


def convolved_shape(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> tuple[int, ...]:
    """Returns [batch, channels, height, width] of the result. `padding` is (top, left, bottom, right)."""
    sizes = []
    for axis in range(2):
        padded_size = x.shape[2 + axis] + padding[axis] + padding[2 + axis]
        filter_extent = dilation[axis] * (weight.shape[2 + axis] - 1) + 1
        sizes.append((padded_size - filter_extent) // stride[axis] + 1)
    return x.shape[0], weight.shape[0], *sizes


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    batch, channels, out_height, out_width = convolved_shape(x, weight, stride, padding, dilation)
    # The kernel wants the channels last.
    x = x.permute(0, 2, 3, 1).contiguous()
    weight = weight.permute(0, 2, 3, 1).contiguous()
    out = x.new_empty(batch, out_height, out_width, channels)
    num_pixels = batch * out_height * out_width
    outputs = channels // groups
    depth = weight[0].numel()
    tile = matmul_tile(groups, num_pixels, outputs, depth, x.itemsize, device_info(x.device))
    _convolve[(triton.cdiv(num_pixels, tile.m) * groups * tile.blocks(outputs),)](
        image=x,
        weight=weight,
        bias=bias,
        out=out,
        inputs=weight.shape[3],
        outputs=outputs,
        depth=depth,
        num_pixels=num_pixels,
        height=x.shape[1],
        width=x.shape[2],
        out_height=out_height,
        out_width=out_width,
        filter_width=weight.shape[2],
        groups=groups,
        stride_y=stride[0],
        stride_x=stride[1],
        pad_top=padding[0],
        pad_left=padding[1],
        dilation_y=dilation[0],
        dilation_x=dilation[1],
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        num_warps=8 if tile.m == 128 else 4,
        num_stages=tile.stages,
        **dependent_launch(x.device),
    )
    return out.permute(0, 3, 1, 2)


def convolve_torch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """On a GPU this is cuDNN, which pads both sides alike."""
    top, left, bottom, right = padding
    if (top, left) != (bottom, right):
        x = F.pad(x, (0, right - left, 0, bottom - top))
    return torch.conv2d(x, weight, bias, stride, (top, left), dilation, groups)
