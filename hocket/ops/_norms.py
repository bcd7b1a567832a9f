"""Norms. Each adds `residual` first, and applies `activation` last, without rounding in between."""

import torch
from torch import Tensor

from hocket.kernels.activation import ACTIVATIONS
from hocket.kernels.norm import WIDEST, FusedNorm, norm_rows, norm_rows_torch
from hocket.kernels.quant.activations import CODE_NAMES, QuantizedActivations
from hocket.kernels.standalone import group_norm as groups
from hocket.ops._checks import check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._rows import as_rows, check_rows


def rms_norm(
    x: Tensor, weight: Tensor | None = None, *,
    eps: float = 1e-6, residual: Tensor | None = None, update_residual: bool = False, activation: str | None = None,
) -> Tensor:  # fmt: skip
    """Over the last dimension. With `update_residual`, `residual` becomes `x + residual`."""
    return _norm(x, FusedNorm(weight, None, eps, activation), False, residual, update_residual, None)[0]


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *,
    eps: float = 1e-5, residual: Tensor | None = None, update_residual: bool = False, activation: str | None = None,
) -> Tensor:  # fmt: skip
    """Over the last dimension. With `update_residual`, `residual` becomes `x + residual`."""
    return _norm(x, FusedNorm(weight, bias, eps, activation), True, residual, update_residual, None)[0]


def rms_norm_quantized(
    x: Tensor, weight: Tensor | None = None, *, dtype: torch.dtype,
    eps: float = 1e-6, residual: Tensor | None = None, update_residual: bool = False, activation: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`rms_norm` as codes of `dtype` times a float32 scale for each row."""
    check_choice("dtype", dtype, tuple(CODE_NAMES))
    return _norm(x, FusedNorm(weight, None, eps, activation), False, residual, update_residual, dtype)


def layer_norm_quantized(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, dtype: torch.dtype,
    eps: float = 1e-5, residual: Tensor | None = None, update_residual: bool = False, activation: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`layer_norm` as codes of `dtype` times a float32 scale for each row."""
    check_choice("dtype", dtype, tuple(CODE_NAMES))
    return _norm(x, FusedNorm(weight, bias, eps, activation), True, residual, update_residual, dtype)


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *,
    eps: float = 1e-5, residual: Tensor | None = None, activation: str | None = None,
) -> Tensor:  # fmt: skip
    """Of [batch, channels, ...], contiguous or channels-last. The result is laid out as `x`."""
    check("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must be [batch, channels, ...], not {list(x.shape)}.")
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups must divide the {x.shape[1]} channels, which {num_groups} does not.")
    _check_fused(x, x.shape[1], FusedNorm(weight, bias, eps, activation), residual)
    axis = 1 if x.is_contiguous() else -1
    if not x.movedim(1, axis).is_contiguous():
        raise ValueError(f"x must be contiguous or channels-last, not have strides {list(x.stride())}.")
    if residual is not None and not residual.movedim(1, axis).is_contiguous():
        raise ValueError(f"residual must be laid out as x, not have strides {list(residual.stride())}.")
    return _group_norm(x, residual, weight, bias, num_groups, float(eps), activation)


def _check_fused(x: Tensor, channels: int, norm: FusedNorm, residual: Tensor | None) -> None:
    check("weight", norm.weight, [channels], beside=x, dense=1, optional=True)
    check("bias", norm.bias, [channels], beside=x, dense=1, optional=True)
    check("residual", residual, x.shape, [x.dtype], beside=x, optional=True)
    check_choice("activation", norm.activation, (None, *ACTIVATIONS))


def _norm(
    x: Tensor, norm: FusedNorm, center: bool, residual: Tensor | None, update: bool, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    check_rows("x", x)
    if not 0 < x.shape[-1] <= WIDEST:
        raise ValueError(f"x must have rows of 1 to {WIDEST} numbers, not {x.shape[-1]}.")
    _check_fused(x, x.shape[-1], norm, residual)
    check("residual", residual, dense=x.ndim, optional=not update)
    read, updated = (None, residual) if update else (residual, None)
    return _row_norm(x, read, updated, norm.weight, norm.bias, float(norm.eps), norm.activation, center, dtype)


def _row_results(x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(*x.shape[:-1], 1 if dtype else 0, dtype=torch.float32)


@operator(lambda x, *others: _row_results(x, others[-1]), writes=["updated"])
def _row_norm(
    x: Tensor, residual: Tensor | None, updated: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, activation: str | None, center: bool, dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, scales = _row_results(x, dtype)
    if x.numel():
        first, second = (x, residual) if updated is None else (updated, x)
        choose(x, norm_rows, norm_rows_torch)(
            as_rows(first), FusedNorm(weight, bias, eps, activation), center,
            None if second is None else as_rows(second), updated is not None,
            QuantizedActivations(as_rows(out).view(torch.int8), as_rows(scales), CODE_NAMES[dtype], 0) if dtype else as_rows(out),
        )  # fmt: skip
    return out, scales


@operator(lambda x, *_: torch.empty_like(x))
def _group_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    num_groups: int, eps: float, activation: str | None,
) -> Tensor:  # fmt: skip
    out, shape = torch.empty_like(x), (*x.shape[:2], -1)
    if x.numel():
        choose(x, groups.group_norm, groups.group_norm_torch)(
            x.view(shape), num_groups, FusedNorm(weight, bias, eps, activation),
            None if residual is None else residual.view(shape), out.view(shape),
        )  # fmt: skip
    return out
