"""A convolution as a matrix product whose left side, a window of the image for each pixel, is never stored."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.gemm.matmul import matmul_tile

_SIZES = "pixels height width rows columns taps_x stride_y stride_x top left dilation_y dilation_x groups"


@triton.jit(do_not_specialize=_SIZES.split())
def _convolve(
    image: tensor, weight: tensor, bias: tensor, out: tensor, inputs: tensor, outputs: tensor, depth: tensor,
    pixels: tensor, height: tensor, width: tensor, rows: tensor, columns: tensor, taps_x: tensor, groups: tensor,
    stride_y: tensor, stride_x: tensor, top: tensor, left: tensor, dilation_y: tensor, dilation_x: tensor,
    BM: constexpr, BN: constexpr, BK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM pixels by BN outputs of one group. Channels come last, and are counted within a group."""
    blocks = tl.cdiv(outputs, BN)
    tile, group = tl.program_id(0) // (groups * blocks), tl.program_id(0) // blocks % groups
    m, n = tile * BM + tl.arange(0, BM)[:, None], tl.program_id(0) % blocks * BN + tl.arange(0, BN)[None, :]
    y0, x0 = m // columns % rows * stride_y - top, m % columns * stride_x - left
    corner = ((m % pixels // (rows * columns)).to(tl.int64) * height + y0) * width + x0
    windows = image + (corner * groups + group) * inputs
    filters = weight + (group * outputs + n % outputs).to(tl.int64) * depth
    total = tl.zeros((BM, BN), tl.float32)
    await_inputs(PDL)
    for step in range(tl.cdiv(depth, BK)):
        k = step * BK + tl.arange(0, BK)
        tap = k[None, :] // inputs
        dy, dx = tap // taps_x * dilation_y, tap % taps_x * dilation_x
        inside = (k[None, :] < depth) & (y0 + dy >= 0) & (y0 + dy < height) & (x0 + dx >= 0) & (x0 + dx < width)
        values = tl.load(windows + ((dy * width + dx).to(tl.int64) * groups * inputs + k[None, :] % inputs), inside, 0)
        total = tl.dot(values, tl.load(filters + k[:, None], k[:, None] < depth, 0), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + group * outputs + n, n < outputs, 0).to(tl.float32)
    tl.store(out + (m.to(tl.int64) * groups + group) * outputs + n, total, (m < pixels) & (n < outputs))


def convolved_shape(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> tuple[int, ...]:
    """`padding` is top and left, and then bottom and right."""
    max_distance = [dilation[i] * (weight.shape[2 + i] - 1) + 1 - padding[i] - padding[2 + i] for i in range(2)]
    return x.shape[0], weight.shape[0], *[(x.shape[2 + i] - max_distance[i]) // stride[i] + 1 for i in range(2)]


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], groups: int,
) -> Tensor:  # fmt: skip
    batch, channels, rows, columns = convolved_shape(x, weight, stride, padding, dilation)
    x, weight = (each.permute(0, 2, 3, 1).contiguous() for each in (x, weight))
    out = x.new_empty(batch, rows, columns, channels)
    pixels, outputs, depth = batch * rows * columns, channels // groups, weight[0].numel()
    tile = matmul_tile(groups, pixels, outputs, depth, x.itemsize, device_info(x.device))
    _convolve[(triton.cdiv(pixels, tile.m) * groups * tile.blocks(outputs),)](
        x, weight, bias, out, weight.shape[3], outputs, depth, pixels, *x.shape[1:3], rows, columns, weight.shape[2],
        groups, *stride, *padding[:2], *dilation, tile.m, tile.n, tile.k,
        num_warps=8 if tile.m == 128 else 4, num_stages=tile.stages, **dependent_launch(x.device),
    )  # fmt: skip
    return out.permute(0, 3, 1, 2)


def convolve_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], groups: int,
) -> Tensor:  # fmt: skip
    """On a GPU this is cuDNN."""
    top, left, bottom, right = padding
    x = x if (top, left) == (bottom, right) else F.pad(x, (0, right - left, 0, bottom - top))
    return torch.conv2d(x, weight, bias, stride, (top, left), dilation, groups)
