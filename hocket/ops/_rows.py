"""For operators that work along the last dimension, whatever the others are."""

from torch import Tensor

from hocket.ops._checks import check


def check_rows(name: str, x: Tensor, *, spaced: bool = False) -> None:
    """`x` must be contiguous, except that `spaced` rows may lie at any one distance from each other."""
    check(name, x, dense=1)
    if x.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension.")
    check(name, x, dense=1 if spaced else x.ndim)
    axes = [axis for axis in range(x.ndim - 1) if x.shape[axis] > 1]
    for i in range(1, len(axes)):
        if x.numel() and x.stride(axes[i - 1]) != x.stride(axes[i]) * x.shape[axes[i]]:
            raise ValueError(f"{name} must have evenly spaced rows, not strides {list(x.stride())}.")


def as_rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)
