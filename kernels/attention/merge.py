"""Joins the results of attention over separate sets of keys, each weighted by its log-sum-exp (lse).

One kernel does every merge: of the engine's splits and cascade prefixes, for GQA and for MLA, and of `hocket.ops`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E, NO_SCORE, log_sum_exp
from hocket.kernels.attention.work import (
    MERGE_COLUMNS,
    MERGE_FIRST_RESULT,
    MERGE_NUM_RESULTS,
    MERGE_NUM_SPLITS,
    MERGE_TOKEN,
    SHORTEST_SPLIT,
)
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.gemm.tiles import Tile

# Attention's output, [..., head_dim], and its lse in base e, [...] float32. Both are contiguous.
Result = tuple[Tensor, Tensor]


def empty_result(q: Tensor, head_dim: int) -> Result:
    out = q.new_empty(*q.shape[:-1], head_dim)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return out, lse


@triton.jit
def _load_results(
    outputs: tensor, lses: tensor, rows: tensor, mask: tensor, dims: tensor, D: constexpr
) -> tuple[tensor, tensor]:
    """Returns float32 outputs and their lse in base 2. A result that saw no key may hold NaN, and becomes zeros."""
    lse = tl.load(lses + rows, mask, float("-inf"))
    output = tl.load(outputs + rows * D + dims, mask & (dims < D), 0)
    saw_nothing = tl.abs(lse) == float("inf")
    output = tl.where(saw_nothing, 0, output.to(tl.float32))
    lse = tl.where(saw_nothing, float("-inf"), lse * LOG2_E)
    return output, lse


@triton.jit
def _fold_results(
    acc: tensor, row_max: tensor, row_sum: tensor, outputs: tensor, lse: tensor
) -> tuple[tensor, tensor, tensor]:
    """Folds partial results into an online softmax. `outputs` is [heads, results, channels]. `lse` is in base 2."""
    new_max = tl.maximum(row_max, tl.max(lse, 1, keep_dims=True))
    weights = tl.exp2(lse - new_max)
    rescale = tl.exp2(row_max - new_max)
    acc = acc * rescale + tl.sum(outputs * weights, 1, keep_dims=True)
    row_sum = row_sum * rescale + tl.sum(weights, 1, keep_dims=True)
    return acc, new_max, row_sum


@triton.jit
def _load_merge(
    merges: tensor, merge: tensor, num_merges: tensor, out_rows: tensor, num_stacked: tensor, CASCADE: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Returns a merge's row of the output, its first partial result, and how many it has, which is 0 past the last."""
    exists = merge < num_merges
    if merges is None:
        out_row = merge * 0
        first_result = merge * 0
        num_results = tl.where(exists, num_stacked, 0)
    else:
        work = merges + merge * MERGE_COLUMNS
        out_row = tl.load(work + MERGE_TOKEN, exists, 0)
        if out_rows is not None:
            out_row = tl.load(out_rows + out_row, exists, 0)
        first_result = tl.load(work + MERGE_FIRST_RESULT, exists, 0)
        num_results = tl.load(work + (MERGE_NUM_RESULTS if CASCADE else MERGE_NUM_SPLITS), exists, 0)
    return out_row.to(tl.int64), first_result.to(tl.int64), num_results


@triton.jit(do_not_specialize=["num_merges", "num_stacked", "num_heads"])
def _merge(
    # The stack of partial results, [results, heads, D], and optionally one more result that lies elsewhere.
    partial_out: tensor, partial_lse: tensor, extra_out: tensor, extra_lse: tensor,
    # The work. Without a table of `merges` there is one merge, of the `num_stacked` results.
    merges: tensor, num_merges: tensor, out_rows: tensor, num_stacked: tensor, CASCADE: constexpr,
    # The merged output, and optionally its lse. A result's heads fill `queries` consecutive rows of it.
    out: tensor, out_lse: tensor, num_heads: tensor, queries: tensor, D: constexpr,
    # A block has BH heads, BP partial results and BD channels.
    BH: constexpr, BP: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BD channels of BH heads, for one merge after another."""
    head = tl.program_id(0).to(tl.int64) * BH + tl.arange(0, BH)[:, None, None]
    offsets = tl.arange(0, BP)[None, :, None]
    dims = tl.program_id(1) * BD + tl.arange(0, BD)[None, None, :]
    is_head = head < num_heads
    merge = tl.program_id(2)
    out_row, first_result, num_results = _load_merge(merges, merge, num_merges, out_rows, num_stacked, CASCADE)
    await_inputs(PDL)

    while num_results > 0:
        acc = tl.zeros((BH, 1, BD), tl.float32)
        row_max = tl.full((BH, 1, 1), NO_SCORE, tl.float32)
        row_sum = tl.zeros_like(row_max)
        if extra_out is not None:  # It is loaded before the loop, so that the two loads overlap.
            last_output, last_lse = _load_results(extra_out, extra_lse, head, is_head, dims, D)
        for start in range(0, num_results, BP):
            rows = (first_result + start + offsets) * num_heads + head
            is_result = is_head & (start + offsets < num_results)
            outputs, lse = _load_results(partial_out, partial_lse, rows, is_result, dims, D)
            acc, row_max, row_sum = _fold_results(acc, row_max, row_sum, outputs, lse)
        if extra_out is not None:
            acc, row_max, row_sum = _fold_results(acc, row_max, row_sum, last_output, last_lse)

        out_head = out_row * (num_heads // queries) + head
        tl.store(out + out_head * D + dims, acc * (1 / tl.maximum(row_sum, 1e-30)), is_head & (dims < D))
        if out_lse is not None:
            tl.store(out_lse + out_head, log_sum_exp(row_max, row_sum), is_head & (tl.program_id(1) == 0))
        merge += tl.num_programs(2)
        out_row, first_result, num_results = _load_merge(merges, merge, num_merges, out_rows, num_stacked, CASCADE)


def merge_splits(
    partial: Result,
    merges: Tensor,
    out: Tensor,
    tile: Tile,
    merges_at_once: int,
    out_rows: Tensor | None = None,
    cascade: bool = False,
) -> None:
    """Carries out the table of `merges`, with a tile of `m` heads by `n` results by `k` channels.

    A merge writes `out[token]`, or else `out[out_rows[token]]`. `cascade` says whether cascade attention has run.
    The partial outputs are [results, queries, heads, head_dim]. The heads of all queries count as a merge's heads.
    """
    partial_out, partial_lse = partial
    _, queries, query_heads, head_dim = partial_out.shape
    num_heads = queries * query_heads
    _merge[triton.cdiv(num_heads, tile.m), triton.cdiv(head_dim, tile.k), merges_at_once](
        partial_out=partial_out, partial_lse=partial_lse, extra_out=None, extra_lse=None,
        merges=merges, num_merges=len(merges), out_rows=out_rows, num_stacked=0, CASCADE=cascade,
        out=out, out_lse=None, num_heads=num_heads, queries=queries, D=head_dim,
        BH=tile.m, BP=tile.n, BD=tile.k, num_warps=tile.warps, **dependent_launch(out.device),
    )  # fmt: skip


def merge_results(out: Result, a: Result, b: Result | None = None) -> None:
    """Writes the merge of `a` and `b` into `out`. Without `b`, `a` is a stack of results along a new first axis.

    A result whose lse is infinite saw no key, and is left out.
    """
    output, lse = out
    a_output, a_lse = a
    b_output, b_lse = b or (None, None)
    head_dim = output.shape[-1]
    num_queries = lse.numel()  # The kernel sees them all as the heads of one token.
    if b is None:
        tile = Tile(m=1, n=16, k=min(128, triton.next_power_of_2(head_dim)), warps=4)
    else:
        channels = min(512, triton.next_power_of_2(head_dim))
        tile = Tile(m=2048 // channels, n=1, k=channels, warps=4)
    # A fused multiply-add would not cancel the huge lse of a query whose keys all have the least finite bias.
    _merge[triton.cdiv(num_queries, tile.m), triton.cdiv(head_dim, tile.k), 1](
        partial_out=a_output, partial_lse=a_lse, extra_out=b_output, extra_lse=b_lse,
        merges=None, num_merges=1, out_rows=None, num_stacked=a_lse.numel() // num_queries, CASCADE=False,
        out=output, out_lse=lse, num_heads=num_queries, queries=1, D=head_dim,
        BH=tile.m, BP=tile.n, BD=tile.k, num_warps=tile.warps,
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
