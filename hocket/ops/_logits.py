"""What becomes of logits: probabilities, losses and tokens. The vocabulary is the last dimension."""

import math

import torch
from torch import Tensor

from hocket.kernels import sampling
from hocket.kernels.cross_entropy import head_losses, head_losses_torch
from hocket.kernels.standalone import softmax as rows
from hocket.ops._checks import FLOATS, INDICES, check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._rows import as_rows, check_rows

_MOST_DRAWS = 65535  # in one launch, as they are its grid's second axis


def softmax(x: Tensor, *, log: bool = False) -> Tensor:
    """Over the last dimension."""
    check_rows("x", x, spaced=True)
    return _softmax(as_rows(x), log).view(x.shape)


def cross_entropy(logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """In float32. A target that is neither ignored nor in the vocabulary has a loss of NaN."""
    check_rows("logits", logits, spaced=True)
    _check_losses("logits", logits, logits.shape[-1], target, reduction)
    return _reduced(_losses(as_rows(logits), target), target, logits.shape[-1], ignore_index, reduction)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`cross_entropy(x @ weight.T, target)`, without ever holding the logits."""
    check_rows("x", x)
    check("weight", weight, ["vocabulary", x.shape[-1]], [x.dtype], beside=x, dense=2)
    _check_losses("weight", x, weight.numel(), target, reduction)
    return _reduced(_head_losses(as_rows(x), weight, target), target, weight.shape[0], ignore_index, reduction)


def sample(
    logits: Tensor, seeds: Tensor, *, temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0, top_p: float | Tensor = 1.0, min_p: float | Tensor = 0.0,
) -> Tensor:  # fmt: skip
    """An int64 token for each row, which depends only on that row's logits, seed and settings.

    Each setting is a number, or a tensor with one for each row. A temperature of 0 is greedy. Min-p filters first,
    then top-k, then top-p.
    """
    check_rows("logits", logits, spaced=True)
    if logits.shape[-1] == 0:
        raise ValueError("logits must have a vocabulary.")
    check("seeds", seeds, logits.shape[:-1], [torch.int64], beside=logits)
    settings = [
        _setting("temperature", temperature, math.inf, seeds),
        _setting("top_p", top_p, 1, seeds),
        _setting("min_p", min_p, 1, seeds),
        _setting("top_k", top_k, math.inf, seeds),
    ]
    return _sample(as_rows(logits), seeds.flatten(), *settings).view(seeds.shape)


def _setting(name: str, value: float | Tensor, most: float, seeds: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        check(name, value, seeds.shape, INDICES if name == "top_k" else FLOATS, beside=seeds)
        return value.flatten()
    if not 0 <= value <= most:
        raise ValueError(f"{name} must be from 0 to {most}, not {value}.")
    return seeds.new_full([seeds.numel()], value, dtype=torch.int64 if name == "top_k" else torch.float32)


def _check_losses(name: str, x: Tensor, size: int, target: Tensor, reduction: str) -> None:
    if size == 0:
        raise ValueError(f"{name} must have a vocabulary.")
    check("target", target, x.shape[:-1], INDICES, beside=x)
    check_choice("reduction", reduction, ("mean", "sum", "none"))


def _reduced(losses: Tensor, target: Tensor, vocabulary: int, ignore_index: int, reduction: str) -> Tensor:
    counted = target != ignore_index
    losses = losses.view(target.shape).where((target >= 0) & (target < vocabulary), torch.nan).where(counted, 0)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counted.sum()


def _empty_losses(x: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.float32)


@operator(lambda x, _: x.new_empty(x.shape))
def _softmax(x: Tensor, log: bool) -> Tensor:
    return choose(x, rows.softmax, rows.softmax_torch)(x, log) if x.numel() else x.new_empty(x.shape)


@operator(_empty_losses)
def _losses(logits: Tensor, target: Tensor) -> Tensor:
    run = choose(logits, rows.losses, rows.losses_torch)
    return run(logits, target.flatten().contiguous()) if len(logits) else _empty_losses(logits)


@operator(_empty_losses)
def _head_losses(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    run = choose(x, head_losses, head_losses_torch)
    return run(x, weight, target.flatten().contiguous()) if len(x) else _empty_losses(x)


@operator(lambda _, seeds, *settings: seeds.new_empty(seeds.shape))
def _sample(logits: Tensor, seeds: Tensor, temperature: Tensor, top_p: Tensor, min_p: Tensor, top_k: Tensor) -> Tensor:
    out = seeds.new_empty(seeds.shape)
    state = sampling.plain_rows(logits.shape[1], seeds, temperature, top_k, top_p, min_p)
    for start in range(0, len(out), _MOST_DRAWS):
        end = min(start + _MOST_DRAWS, len(out))
        numbers = torch.arange(start, end, dtype=torch.int32, device=out.device)
        choose(logits, sampling.sample, sampling.sample_torch)(
            logits[start:end], state, numbers, torch.full_like(numbers, -1), out[start:end]
        )
    return out
