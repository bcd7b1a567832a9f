"""Checks of arguments. They read no tensor's contents, so they never wait, and `torch.compile` traces them."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = torch.float32, torch.bfloat16, torch.float16
INDICES = torch.int32, torch.int64


def check(
    name: str,
    x: Tensor | None,
    shape: Sequence[int | str] | None = None,
    dtypes: Sequence[torch.dtype] = FLOATS,
    *,
    beside: Tensor | None = None,
    dense: int = 0,
    optional: bool = False,
) -> None:
    """A string in `shape` names a size that may be any. `x` must be on the device of `beside`, and its last `dense`
    dimensions must be contiguous."""
    if x is None and optional:
        return
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}.")
    if shape is not None and (
        x.ndim != len(shape) or any(not isinstance(n, str) and n != m for n, m in zip(shape, x.shape, strict=True))
    ):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(x.shape)}.")
    if beside is not None and x.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device}, not on {x.device}.")
    step = 1
    for axis in range(x.ndim - 1, max(0, x.ndim - dense) - 1, -1):
        if x.shape[axis] > 1 and x.stride(axis) != step and x.numel():
            raise ValueError(f"{name} must have stride {step} in dimension {axis}, not {x.stride(axis)}.")
        step *= x.shape[axis]


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
