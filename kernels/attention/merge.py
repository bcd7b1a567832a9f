"""Joins attention's results over separate keys, each weighted by its log-sum-exp."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.attention.inner_loops import LOG2_E, NO_SCORE
from hocket.kernels.attention.work import SHORTEST_SPLIT
from hocket.kernels.device.info import await_inputs, dependent_launch, device_info

Result = tuple[Tensor, Tensor]  # [..., size], and its log-sum-exps in base e, [...] float32. Both contiguous


def empty_result(q: Tensor, size: int) -> Result:
    return q.new_empty(*q.shape[:-1], size), q.new_empty(q.shape[:-1], dtype=torch.float32)


@triton.jit
def fold_results(
    total: tensor, top: tensor, mass: tensor, means: tensor, logs: tensor
) -> tuple[tensor, tensor, tensor]:
    """`means` is [queries, parts, channels], and `logs` are in base 2."""
    higher = tl.maximum(top, tl.max(logs, 1, keep_dims=True))
    weights, fade = tl.exp2(logs - higher), tl.exp2(top - higher)
    total = total * fade + tl.sum(means * weights, 1, keep_dims=True)
    return total, higher, mass * fade + tl.sum(weights, 1, keep_dims=True)


@triton.jit
def log_sum_exp(top: tensor, mass: tensor) -> tensor:
    return tl.where(mass == 0, float("-inf"), (top + tl.log2(tl.maximum(mass, 1e-30))) * (1 / LOG2_E))


@triton.jit
def _load_result(
    means: tensor, logs: tensor, at: tensor, live: tensor, d: tensor, D: constexpr
) -> tuple[tensor, tensor]:
    log, mean = tl.load(logs + at, live, float("-inf")), tl.load(means + at * D + d, live & (d < D), 0)
    empty = tl.abs(log) == float("inf")
    return tl.where(empty, 0, mean.to(tl.float32)), tl.where(empty, float("-inf"), log * LOG2_E)


@triton.jit(do_not_specialize=["count", "parts"])
def _merge_results(
    a: tensor, a_logs: tensor, b: tensor, b_logs: tensor, out: tensor, out_logs: tensor, count: tensor, parts: tensor,
    D: constexpr, BM: constexpr, BP: constexpr, BD: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BD channels of BM queries, from `a` and `b`, or else from the `parts` that are stacked in `a`."""
    m = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None, None]
    d, live = tl.program_id(1) * BD + tl.arange(0, BD)[None, None, :], m < count
    total, top = tl.zeros((BM, 1, BD), tl.float32), tl.full((BM, 1, 1), NO_SCORE, tl.float32)
    mass = tl.zeros_like(top)
    await_inputs(PDL)
    if b is None:
        for start in range(0, parts, BP):
            p = start + tl.arange(0, BP)[None, :, None].to(tl.int64)
            means, logs = _load_result(a, a_logs, p * count + m, live & (p < parts), d, D)
            total, top, mass = fold_results(total, top, mass, means, logs)
    else:
        first, second = _load_result(a, a_logs, m, live, d, D), _load_result(b, b_logs, m, live, d, D)
        total, top, mass = fold_results(total, top, mass, first[0], first[1])
        total, top, mass = fold_results(total, top, mass, second[0], second[1])
    tl.store(out + m * D + d, total * (1 / tl.maximum(mass, 1e-30)), live & (d < D))
    tl.store(out_logs + m, log_sum_exp(top, mass), live & (tl.program_id(1) == 0))


def merge_results(out: Result, a: Result, b: Result | None = None) -> None:
    """Without `b`, `a` is a stack of results. One whose log-sum-exp is infinite saw no key, and is left out."""
    size, count = out[0].shape[-1], out[1].numel()
    k = min(512 if b else 128, triton.next_power_of_2(size))
    m, n = (2048 // k, 1) if b else (1, 16)
    # A fused multiply-add would not cancel the huge logs of queries whose keys all have the least finite bias.
    _merge_results[triton.cdiv(count, m), triton.cdiv(size, k)](
        *a, *(b or (None, None)), *out, count, a[1].numel() // count, size, m, n, k,
        enable_fp_fusion=False, **dependent_launch(out[0].device),
    )  # fmt: skip


def merge_results_torch(out: Result, a: Result, b: Result) -> None:
    means, logs = (torch.stack(pair).float() for pair in zip(a, b, strict=True))
    empty = logs.isinf()
    logs = logs.masked_fill(empty, -torch.inf)
    out[0].copy_((means * logs.softmax(0)[..., None]).masked_fill(empty[..., None], 0).sum(0))
    out[1].copy_(logs.logsumexp(0))


def split_results(out: Result, programs: int, most_keys: int) -> tuple[int, Result]:
    """Into how many splits to cut the keys, so that all `programs` fill the GPU, and where their results go."""
    splits = min(2 * device_info(out[0].device).multiprocessors // programs, most_keys // SHORTEST_SPLIT)
    if splits < 2:
        return 1, out
    return splits, (out[1].new_empty(splits, *out[0].shape), out[1].new_empty(splits, *out[1].shape))
