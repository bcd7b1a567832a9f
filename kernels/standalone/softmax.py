"""Softmax and cross-entropy over rows of any length, which lie `stride` apart."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E
from hocket.kernels.device.info import await_inputs, dependent_launch

LONGEST_HELD = 32768  # A longer row does not fit in a program's registers, and is read twice.
_MINUS_INF = constexpr(float("-inf"))


_LOWEST_FINITE = constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _normalize(shifted: tensor, row_sum: tensor, LOG: constexpr) -> tensor:
    """Returns the softmax, or its logarithm, from values less their row's maximum."""
    return shifted - tl.log(row_sum) if LOG else tl.exp(shifted) * (1 / row_sum)


@triton.jit(do_not_specialize=["num_rows"])
def _softmax(
    x: tensor,
    out: tensor,
    num_rows: tensor,
    width: tensor,
    stride: tensor,
    ROWS: constexpr,
    BLOCK: constexpr,
    LOG: constexpr,
    PDL: constexpr,
) -> None:
    """One program: ROWS whole rows."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    await_inputs(PDL)
    x_rows = x + tl.minimum(rows, num_rows - 1) * stride
    value = tl.load(x_rows + columns, columns < width, _MINUS_INF).to(tl.float32)
    value -= tl.max(value, 1, keep_dims=True)
    row_sum = tl.sum(tl.exp(value), 1, keep_dims=True)
    tl.store(out + rows * width + columns, _normalize(value, row_sum, LOG), (rows < num_rows) & (columns < width))


@triton.jit
def _max_and_sum(x_row: tensor, width: tensor, BLOCK: constexpr) -> tuple[tensor, tensor]:
    """Returns a row's maximum, and the sum of `exp(value - maximum)`.

    Each lane keeps its own maximum and sum until the end, so the loop needs no exchange between threads.
    """
    LANES: constexpr = BLOCK // 4
    columns = tl.arange(0, 4)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    lane_max = tl.full((1, LANES), _LOWEST_FINITE, tl.float32)
    lane_sum = tl.zeros((1, LANES), tl.float32)
    for start in range(0, width, BLOCK):
        value = tl.load(x_row + start + columns, start + columns < width, _MINUS_INF).to(tl.float32)
        new_max = tl.maximum(lane_max, tl.max(value, 0, keep_dims=True))
        terms = tl.exp2((value - new_max) * LOG2_E)  # `tl.exp` would spend more on denormals than on the power.
        lane_sum = lane_sum * tl.exp2((lane_max - new_max) * LOG2_E) + tl.sum(terms, 0, keep_dims=True)
        lane_max = new_max
    row_max = tl.max(lane_max)
    return row_max, tl.sum(lane_sum * tl.exp(lane_max - row_max))


@triton.jit
def _long_softmax(
    x: tensor, out: tensor, width: tensor, stride: tensor, BLOCK: constexpr, LOG: constexpr, PDL: constexpr
) -> None:
    """One program: one row. The second pass runs backwards, to start with what L2 still holds."""
    row = tl.program_id(0).to(tl.int64)
    num_blocks = tl.cdiv(width, BLOCK)
    await_inputs(PDL)
    x_row = x + row * stride
    row_max, row_sum = _max_and_sum(x_row, width, BLOCK)
    for block in range(num_blocks):
        columns = (num_blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x_row + columns, columns < width, _MINUS_INF, eviction_policy="evict_first").to(tl.float32)
        destination = out + row * width + columns
        result = _normalize(value - row_max, row_sum, LOG)
        tl.store(destination, result, columns < width, eviction_policy="evict_first")


def softmax(x: Tensor, log: bool) -> Tensor:
    num_rows, width = x.shape
    out = x.new_empty(x.shape)
    common = dict(x=x, out=out, width=width, stride=x.stride(0), LOG=log, **dependent_launch(x.device))
    if width > LONGEST_HELD:
        _long_softmax[(num_rows,)](BLOCK=32768, num_warps=32, **common)
    else:
        block = max(32, triton.next_power_of_2(width))
        rows_per_program = max(1, 2048 // block)
        num_warps = min(16, max(4, block // 1024))
        grid = (triton.cdiv(num_rows, rows_per_program),)
        _softmax[grid](num_rows=num_rows, ROWS=rows_per_program, BLOCK=block, num_warps=num_warps, **common)
    return out


def softmax_torch(x: Tensor, log: bool) -> Tensor:
    function = torch.log_softmax if log else torch.softmax
    return function(x.float(), -1).to(x.dtype)


@triton.jit
def _losses(
    x: tensor, targets: tensor, out: tensor, width: tensor, stride: tensor, BLOCK: constexpr, PDL: constexpr
) -> None:
    """One program: one row's loss."""
    row = tl.program_id(0).to(tl.int64)
    await_inputs(PDL)
    target = tl.load(targets + row)
    x_row = x + row * stride
    target_logit = tl.load(x_row + target, (target >= 0) & (target < width), 0).to(tl.float32)
    row_max, row_sum = _max_and_sum(x_row, width, BLOCK)
    tl.store(out + row, row_max - target_logit + tl.log(row_sum))


def losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns each row's cross-entropy in float32. The loss of a target outside its row is undefined."""
    num_rows, width = logits.shape
    out = logits.new_empty(num_rows, dtype=torch.float32)
    block = 1024 if width <= 4096 else 8192
    _losses[(num_rows,)](
        x=logits,
        targets=targets,
        out=out,
        width=width,
        stride=logits.stride(0),
        BLOCK=block,
        num_warps=block // 1024,
        **dependent_launch(out.device),
    )
    return out


def losses_torch(logits: Tensor, targets: Tensor) -> Tensor:
    logprobs = logits.float().log_softmax(1)
    target_ids = targets.long().clamp(0, logits.shape[1] - 1)
    return -logprobs.gather(1, target_ids[:, None])[:, 0]
