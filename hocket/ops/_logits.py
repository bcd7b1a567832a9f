"""Operators on logits: probabilities, losses and sampling. The vocabulary is the last dimension."""

import math

import torch
from torch import Tensor

from hocket.kernels import sampling
from hocket.kernels.cross_entropy import head_losses, head_losses_torch
from hocket.kernels.standalone import softmax as softmax_kernels
from hocket.ops._checks import FLOATS, INDICES, check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._rows import as_rows, check_rows

_MAX_ROWS_PER_LAUNCH = 65535  # The rows are the second axis of the sampler's grid, which CUDA limits to this.


def softmax(x: Tensor, *, log: bool = False) -> Tensor:
    """Returns the softmax over the last dimension, or with `log` its logarithm."""
    check_rows("x", x, spaced=True)
    return _softmax(as_rows(x), log).view(x.shape)


def cross_entropy(logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """Returns the loss in float32. A target that is neither ignored nor in the vocabulary has a loss of NaN."""
    check_rows("logits", logits, spaced=True)
    vocab_size = logits.shape[-1]
    _check_losses("logits", logits, vocab_size, target, reduction)
    losses = _losses(as_rows(logits), target)
    return _reduce_losses(losses, target, vocab_size, ignore_index, reduction)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`cross_entropy(x @ weight.T, target)`, without ever holding the logits."""
    check_rows("x", x)
    check("weight", weight, ["vocabulary", x.shape[-1]], [x.dtype], beside=x, dense=2)
    _check_losses("weight", x, weight.numel(), target, reduction)
    losses = _head_losses(as_rows(x), weight, target)
    return _reduce_losses(losses, target, weight.shape[0], ignore_index, reduction)


def sample(
    logits: Tensor,
    seeds: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """Samples an int64 token for each row, which depends only on that row's logits, seed and settings.

    Each setting is a number, or a tensor with one for each row. A temperature of 0 is greedy. Min-p filters first,
    then top-k, then top-p.
    """
    check_rows("logits", logits, spaced=True)
    if logits.shape[-1] == 0:
        raise ValueError("logits must have a vocabulary.")
    check("seeds", seeds, logits.shape[:-1], [torch.int64], beside=logits)
    settings = [
        _per_row("temperature", temperature, seeds, maximum=math.inf),
        _per_row("top_p", top_p, seeds, maximum=1),
        _per_row("min_p", min_p, seeds, maximum=1),
        _per_row("top_k", top_k, seeds, maximum=math.inf),
    ]
    return _sample(as_rows(logits), seeds.flatten(), *settings).view(seeds.shape)


def _per_row(name: str, value: float | Tensor, seeds: Tensor, maximum: float) -> Tensor:
    """Checks a sampling setting, and returns it as a vector with one entry for each seed."""
    is_integer = name == "top_k"
    if isinstance(value, Tensor):
        check(name, value, seeds.shape, INDICES if is_integer else FLOATS, beside=seeds)
        return value.flatten()
    if not 0 <= value <= maximum:
        raise ValueError(f"{name} must be from 0 to {maximum}, not {value}.")
    return seeds.new_full([seeds.numel()], value, dtype=torch.int64 if is_integer else torch.float32)


def _check_losses(name: str, x: Tensor, size: int, target: Tensor, reduction: str) -> None:
    if size == 0:
        raise ValueError(f"{name} must have a vocabulary.")
    check("target", target, x.shape[:-1], INDICES, beside=x)
    check_choice("reduction", reduction, ("mean", "sum", "none"))


def _reduce_losses(losses: Tensor, target: Tensor, vocab_size: int, ignore_index: int, reduction: str) -> Tensor:
    is_counted = target != ignore_index
    is_in_vocabulary = (target >= 0) & (target < vocab_size)
    losses = losses.view(target.shape).where(is_in_vocabulary, torch.nan).where(is_counted, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / is_counted.sum()


def _empty_losses(x: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.float32)


@operator(lambda x, _: x.new_empty(x.shape))
def _softmax(x: Tensor, log: bool) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape)
    kernel = choose(x, softmax_kernels.softmax, softmax_kernels.softmax_torch)
    return kernel(x, log)


@operator(_empty_losses)
def _losses(logits: Tensor, target: Tensor) -> Tensor:
    if not len(logits):
        return _empty_losses(logits)
    kernel = choose(logits, softmax_kernels.losses, softmax_kernels.losses_torch)
    return kernel(logits, target.flatten().contiguous())


@operator(_empty_losses)
def _head_losses(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    if not len(x):
        return _empty_losses(x)
    kernel = choose(x, head_losses, head_losses_torch)
    return kernel(x, weight, target.flatten().contiguous())


@operator(lambda _, seeds, *settings: seeds.new_empty(seeds.shape))
def _sample(logits: Tensor, seeds: Tensor, temperature: Tensor, top_p: Tensor, min_p: Tensor, top_k: Tensor) -> Tensor:
    out = seeds.new_empty(seeds.shape)
    state = sampling.plain_states(logits.shape[1], seeds, temperature, top_k, top_p, min_p)
    kernel = choose(logits, sampling.sample, sampling.sample_torch)
    for start in range(0, len(out), _MAX_ROWS_PER_LAUNCH):
        end = min(start + _MAX_ROWS_PER_LAUNCH, len(out))
        slots = torch.arange(start, end, dtype=torch.int32, device=out.device)
        kernel(logits[start:end], state, slots, torch.full_like(slots, -1), out[start:end])
    return out
