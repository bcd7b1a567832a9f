"""Softmax and cross-entropy over rows of any length, which lie `stride` apart."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E
from hocket.kernels.device.info import await_inputs, dependent_launch

LONGEST_HELD = 32768  # A longer row does not fit in a program's registers, and is read twice.
_LOW, _LOWEST_FINITE = constexpr(float("-inf")), constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _shares(below_peak: tensor, total: tensor, LOG: constexpr) -> tensor:
    return below_peak - tl.log(total) if LOG else tl.exp(below_peak) * (1 / total)


@triton.jit(do_not_specialize=["count"])
def _softmax(
    x: tensor, out: tensor, count: tensor, width: tensor, stride: tensor,
    ROWS: constexpr, BLOCK: constexpr, LOG: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: ROWS whole rows."""
    row, n = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    await_inputs(PDL)
    value = tl.load(x + tl.minimum(row, count - 1) * stride + n, n < width, _LOW).to(tl.float32)
    value -= tl.max(value, 1, keep_dims=True)
    total = tl.sum(tl.exp(value), 1, keep_dims=True)
    tl.store(out + row * width + n, _shares(value, total, LOG), (row < count) & (n < width))


@triton.jit
def _peak_and_total(row: tensor, width: tensor, BLOCK: constexpr) -> tuple[tensor, tensor]:
    """The highest number, and the sum of exponentials below it. Each lane has its own until the end, so none waits."""
    LANES: constexpr = BLOCK // 4
    n = tl.arange(0, 4)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    peaks, totals = tl.full((1, LANES), _LOWEST_FINITE, tl.float32), tl.zeros((1, LANES), tl.float32)
    for start in range(0, width, BLOCK):
        value = tl.load(row + start + n, start + n < width, _LOW).to(tl.float32)
        higher = tl.maximum(peaks, tl.max(value, 0, keep_dims=True))
        terms = tl.exp2((value - higher) * LOG2_E)  # `tl.exp` would spend more on denormals than on the power.
        peaks, totals = higher, totals * tl.exp2((peaks - higher) * LOG2_E) + tl.sum(terms, 0, keep_dims=True)
    peak = tl.max(peaks)
    return peak, tl.sum(totals * tl.exp(peaks - peak))


@triton.jit
def _long_softmax(
    x: tensor, out: tensor, width: tensor, stride: tensor, BLOCK: constexpr, LOG: constexpr, PDL: constexpr
) -> None:
    """One program: one row. The second pass runs backwards, to start with what L2 still holds."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    await_inputs(PDL)
    peak, total = _peak_and_total(x + row * stride, width, BLOCK)
    for block in range(blocks):
        n = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + row * stride + n, n < width, _LOW, eviction_policy="evict_first").to(tl.float32)
        tl.store(out + row * width + n, _shares(value - peak, total, LOG), n < width, eviction_policy="evict_first")


def softmax(x: Tensor, log: bool) -> Tensor:
    (count, width), out, launch = x.shape, x.new_empty(x.shape), dependent_launch(x.device)
    if width > LONGEST_HELD:
        _long_softmax[(count,)](x, out, width, x.stride(0), 32768, log, num_warps=32, **launch)
    else:
        block = max(32, triton.next_power_of_2(width))
        rows = max(1, 2048 // block)
        _softmax[(triton.cdiv(count, rows),)](
            x, out, count, width, x.stride(0), rows, block, log, num_warps=min(16, max(4, block // 1024)), **launch
        )
    return out


def softmax_torch(x: Tensor, log: bool) -> Tensor:
    return (torch.log_softmax if log else torch.softmax)(x.float(), -1).to(x.dtype)


@triton.jit
def _losses(
    x: tensor, targets: tensor, out: tensor, width: tensor, stride: tensor, BLOCK: constexpr, PDL: constexpr
) -> None:
    """One program: one row's loss."""
    row = tl.program_id(0).to(tl.int64)
    await_inputs(PDL)
    target = tl.load(targets + row)
    chosen = tl.load(x + row * stride + target, (target >= 0) & (target < width), 0).to(tl.float32)
    peak, total = _peak_and_total(x + row * stride, width, BLOCK)
    tl.store(out + row, peak - chosen + tl.log(total))


def losses(logits: Tensor, targets: Tensor) -> Tensor:
    """In float32. That of a target outside its row is undefined."""
    (count, width), out = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    block = 1024 if width <= 4096 else 8192
    _losses[(count,)](
        logits, targets, out, width, logits.stride(0), block, num_warps=block // 1024, **dependent_launch(out.device)
    )
    return out


def losses_torch(logits: Tensor, targets: Tensor) -> Tensor:
    return -logits.float().log_softmax(1).gather(1, targets.long().clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
