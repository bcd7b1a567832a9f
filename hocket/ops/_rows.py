"""Helpers for operators that work along the last dimension, whatever the other dimensions are."""

from torch import Tensor

from hocket.ops._checks import check


def check_rows(name: str, x: Tensor, *, spaced: bool = False) -> None:
    """Checks that `x` is contiguous. With `spaced`, its rows may have gaps between them, if all gaps are equal."""
    check(name, x, dense=1)
    if x.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension.")
    check(name, x, dense=1 if spaced else x.ndim)
    axes = [axis for axis in range(x.ndim - 1) if x.shape[axis] > 1]
    for i in range(1, len(axes)):
        outer = axes[i - 1]
        inner = axes[i]
        if x.numel() and x.stride(outer) != x.stride(inner) * x.shape[inner]:
            raise ValueError(f"{name} must have evenly spaced rows, not strides {list(x.stride())}.")


def as_rows(x: Tensor) -> Tensor:
    """Flattens all dimensions but the last into one. A vector becomes one row."""
    return x[None].flatten(0, -2)
