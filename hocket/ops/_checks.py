"""Checks of arguments. They read no tensor's contents, so they never wait, and `torch.compile` traces them."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = torch.float32, torch.bfloat16, torch.float16
INDICES = torch.int32, torch.int64


def _has_shape(x: Tensor, shape: Sequence[int | str]) -> bool:
    if x.ndim != len(shape):
        return False
    return all(isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, x.shape, strict=True))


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
    """Raises TypeError or ValueError unless the argument `name` is a suitable tensor.

    A string in `shape` stands for any size. `x` must be on the same device as `beside`, and its last `dense`
    dimensions must be contiguous. An `optional` argument may be None.
    """
    if x is None and optional:
        return
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}.")
    if shape is not None and not _has_shape(x, shape):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(x.shape)}.")
    if beside is not None and x.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device}, not on {x.device}.")
    first_dense_axis = max(0, x.ndim - dense)
    stride = 1
    for axis in range(x.ndim - 1, first_dense_axis - 1, -1):
        if x.shape[axis] > 1 and x.stride(axis) != stride and x.numel():
            raise ValueError(f"{name} must have stride {stride} in dimension {axis}, not {x.stride(axis)}.")
        stride *= x.shape[axis]


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
