"""Joins the results of attention over separate sets of keys, each weighted by its log-sum-exp (lse)."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E, NO_SCORE
from hocket.kernels.attention.work import SHORTEST_SPLIT
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info

# Attention's output, [..., head_dim], and its lse in base e, [...] float32. Both are contiguous.
Result = tuple[Tensor, Tensor]


def empty_result(q: Tensor, head_dim: int) -> Result:
    out = q.new_empty(*q.shape[:-1], head_dim)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return out, lse


@triton.jit
def fold_results(
    acc: tensor, row_max: tensor, row_sum: tensor, outputs: tensor, lse: tensor
) -> tuple[tensor, tensor, tensor]:
    """Folds partial results into an online softmax. `outputs` is [queries, results, channels]. `lse` is in base 2."""
    new_max = tl.maximum(row_max, tl.max(lse, 1, keep_dims=True))
    weights = tl.exp2(lse - new_max)
    rescale = tl.exp2(row_max - new_max)
    acc = acc * rescale + tl.sum(outputs * weights, 1, keep_dims=True)
    row_sum = row_sum * rescale + tl.sum(weights, 1, keep_dims=True)
    return acc, new_max, row_sum


@triton.jit
def log_sum_exp(row_max: tensor, row_sum: tensor) -> tensor:
    """Returns the lse of a softmax state in base e. It is minus infinity for a query that saw no key."""
    saw_nothing = row_sum == 0
    lse_base_2 = row_max + tl.log2(tl.maximum(row_sum, 1e-30))
    return tl.where(saw_nothing, float("-inf"), lse_base_2 * (1 / LOG2_E))


@triton.jit
def _load_result(
    outputs: tensor, lses: tensor, rows: tensor, mask: tensor, dims: tensor, D: constexpr
) -> tuple[tensor, tensor]:
    """Returns float32 outputs and their lse in base 2. A result that saw no key may hold NaN, and becomes zeros."""
    lse = tl.load(lses + rows, mask, float("-inf"))
    output = tl.load(outputs + rows * D + dims, mask & (dims < D), 0)
    saw_nothing = tl.abs(lse) == float("inf")
    output = tl.where(saw_nothing, 0, output.to(tl.float32))
    lse = tl.where(saw_nothing, float("-inf"), lse * LOG2_E)
    return output, lse


@triton.jit(do_not_specialize=["num_queries", "num_stacked"])
def _merge_results(
    a: tensor, a_lse: tensor, b: tensor, b_lse: tensor, out: tensor, out_lse: tensor,
    num_queries: tensor, num_stacked: tensor, D: constexpr,
    # A block has BM queries, BP results and BD channels.
    BM: constexpr, BP: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BD channels of BM queries, from `a` and `b`, or else from the results that are stacked in `a`."""
    query = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None, None]
    dims = tl.program_id(1) * BD + tl.arange(0, BD)[None, None, :]
    is_query = query < num_queries
    acc = tl.zeros((BM, 1, BD), tl.float32)
    row_max = tl.full((BM, 1, 1), NO_SCORE, tl.float32)
    row_sum = tl.zeros_like(row_max)
    await_inputs(PDL)

    if b is None:
        for start in range(0, num_stacked, BP):
            result = start + tl.arange(0, BP)[None, :, None].to(tl.int64)
            rows = result * num_queries + query
            outputs, lse = _load_result(a, a_lse, rows, is_query & (result < num_stacked), dims, D)
            acc, row_max, row_sum = fold_results(acc, row_max, row_sum, outputs, lse)
    else:
        first_output, first_lse = _load_result(a, a_lse, query, is_query, dims, D)
        second_output, second_lse = _load_result(b, b_lse, query, is_query, dims, D)
        acc, row_max, row_sum = fold_results(acc, row_max, row_sum, first_output, first_lse)
        acc, row_max, row_sum = fold_results(acc, row_max, row_sum, second_output, second_lse)
    tl.store(out + query * D + dims, acc * (1 / tl.maximum(row_sum, 1e-30)), is_query & (dims < D))
    tl.store(out_lse + query, log_sum_exp(row_max, row_sum), is_query & (tl.program_id(1) == 0))


def merge_results(out: Result, a: Result, b: Result | None = None) -> None:
    """Writes the merge of `a` and `b` into `out`. Without `b`, `a` is a stack of results along a new first axis.

    A result whose lse is infinite saw no key, and is left out.
    """
    output, lse = out
    a_output, a_lse = a
    b_output, b_lse = b or (None, None)
    head_dim = output.shape[-1]
    num_queries = lse.numel()
    if b is None:
        block_channels = min(128, triton.next_power_of_2(head_dim))
        block_queries = 1
        block_results = 16
    else:
        block_channels = min(512, triton.next_power_of_2(head_dim))
        block_queries = 2048 // block_channels
        block_results = 1
    # A fused multiply-add would not cancel the huge lse of a query whose keys all have the least finite bias.
    _merge_results[triton.cdiv(num_queries, block_queries), triton.cdiv(head_dim, block_channels)](
        a=a_output, a_lse=a_lse, b=b_output, b_lse=b_lse, out=output, out_lse=lse,
        num_queries=num_queries, num_stacked=a_lse.numel() // num_queries, D=head_dim,
        BM=block_queries, BP=block_results, BD=block_channels,
        enable_fp_fusion=False, **dependent_launch(output.device),
    )  # fmt: skip


def merge_results_torch(out: Result, a: Result, b: Result) -> None:
    output, lse = out
    outputs, lses = (torch.stack(pair).float() for pair in zip(a, b, strict=True))
    saw_nothing = lses.isinf()
    lses = lses.masked_fill(saw_nothing, -torch.inf)
    weighted = outputs * lses.softmax(0)[..., None]
    output.copy_(weighted.masked_fill(saw_nothing[..., None], 0).sum(0))
    lse.copy_(lses.logsumexp(0))


def plan_splits(out: Result, num_programs: int, most_keys: int) -> tuple[int, Result]:
    """Returns into how many splits to cut the keys, so that a kernel of `num_programs` programs fills the GPU.

    It also returns where the splits write: `out` itself if there is one split, and a new float32 stack otherwise.
    """
    output, lse = out
    programs_that_fit = 2 * device_info(output.device).multiprocessors
    num_splits = min(programs_that_fit // num_programs, most_keys // SHORTEST_SPLIT)
    if num_splits < 2:
        return 1, out
    partial_out = lse.new_empty(num_splits, *output.shape)
    partial_lse = lse.new_empty(num_splits, *lse.shape)
    return num_splits, (partial_out, partial_lse)
