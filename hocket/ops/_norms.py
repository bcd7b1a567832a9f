"""Norms. Each adds `residual` first, and applies `activation` last, without rounding in between."""

import torch
from torch import Tensor

from hocket.kernels.activation import ACTIVATIONS
from hocket.kernels.norm import WIDEST, FusedNorm, norm_rows, norm_rows_torch
from hocket.kernels.quant.activations import CODE_NAMES, QuantizedActivations
from hocket.kernels.standalone import group_norm as group_norm_kernels
from hocket.ops._checks import check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._rows import as_rows, check_rows


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    update_residual: bool = False,
    activation: str | None = None,
) -> Tensor:
    """Normalizes over the last dimension. With `update_residual`, `residual` becomes `x + residual`."""
    norm = FusedNorm(weight=weight, bias=None, eps=eps, activation=activation)
    out, _ = _norm(x, norm, residual, update_residual, center=False)
    return out


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    update_residual: bool = False,
    activation: str | None = None,
) -> Tensor:
    """Normalizes over the last dimension. With `update_residual`, `residual` becomes `x + residual`."""
    norm = FusedNorm(weight=weight, bias=bias, eps=eps, activation=activation)
    out, _ = _norm(x, norm, residual, update_residual, center=True)
    return out


def rms_norm_quantized(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    dtype: torch.dtype,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    update_residual: bool = False,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm` as codes of `dtype`, and a float32 scale for each row."""
    check_choice("dtype", dtype, tuple(CODE_NAMES))
    norm = FusedNorm(weight=weight, bias=None, eps=eps, activation=activation)
    return _norm(x, norm, residual, update_residual, center=False, dtype=dtype)


def layer_norm_quantized(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    update_residual: bool = False,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `layer_norm` as codes of `dtype`, and a float32 scale for each row."""
    check_choice("dtype", dtype, tuple(CODE_NAMES))
    norm = FusedNorm(weight=weight, bias=bias, eps=eps, activation=activation)
    return _norm(x, norm, residual, update_residual, center=True, dtype=dtype)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Normalizes [batch, channels, ...], which is contiguous or channels-last. The result is laid out as `x`."""
    check("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must be [batch, channels, ...], not {list(x.shape)}.")
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups must divide the {x.shape[1]} channels, which {num_groups} does not.")
    _check_fused(x, x.shape[1], FusedNorm(weight=weight, bias=bias, eps=eps, activation=activation), residual)
    channel_axis = 1 if x.is_contiguous() else -1
    if not x.movedim(1, channel_axis).is_contiguous():
        raise ValueError(f"x must be contiguous or channels-last, not have strides {list(x.stride())}.")
    if residual is not None and not residual.movedim(1, channel_axis).is_contiguous():
        raise ValueError(f"residual must be laid out as x, not have strides {list(residual.stride())}.")
    return _group_norm(x, residual, weight, bias, num_groups, float(eps), activation)


def _check_fused(x: Tensor, channels: int, norm: FusedNorm, residual: Tensor | None) -> None:
    check("weight", norm.weight, [channels], beside=x, dense=1, optional=True)
    check("bias", norm.bias, [channels], beside=x, dense=1, optional=True)
    check("residual", residual, x.shape, [x.dtype], beside=x, optional=True)
    check_choice("activation", norm.activation, (None, *ACTIVATIONS))


def _norm(
    x: Tensor,
    norm: FusedNorm,
    residual: Tensor | None,
    update_residual: bool,
    center: bool,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result and its scales. Without an 8-bit `dtype`, the scales are empty."""
    check_rows("x", x)
    if not 0 < x.shape[-1] <= WIDEST:
        raise ValueError(f"x must have rows of 1 to {WIDEST} numbers, not {x.shape[-1]}.")
    _check_fused(x, x.shape[-1], norm, residual)
    check("residual", residual, dense=x.ndim, optional=not update_residual)
    # An operator declares once which arguments it writes, so a residual that is only read has an argument of its own.
    read_only = None if update_residual else residual
    updated = residual if update_residual else None
    return _row_norm(x, read_only, updated, norm.weight, norm.bias, float(norm.eps), norm.activation, center, dtype)


def _row_results(x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape, dtype=dtype)
    scales = x.new_empty(*x.shape[:-1], 1 if dtype else 0, dtype=torch.float32)
    return out, scales


@operator(lambda x, *others: _row_results(x, dtype=others[-1]), writes=["updated"])
def _row_norm(
    x: Tensor,
    residual: Tensor | None,
    updated: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
    center: bool,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    out, scales = _row_results(x, dtype)
    if not x.numel():
        return out, scales
    if updated is None:
        rows = as_rows(x)
        add = None if residual is None else as_rows(residual)
    else:  # The kernel writes the sum to its first argument.
        rows = as_rows(updated)
        add = as_rows(x)
    out_rows = as_rows(out)
    destination: Tensor | QuantizedActivations = out_rows
    if dtype:
        destination = QuantizedActivations(
            codes=out_rows.view(torch.int8), scales=as_rows(scales), code=CODE_NAMES[dtype], group=0
        )
    norm = FusedNorm(weight=weight, bias=bias, eps=eps, activation=activation)
    kernel = choose(x, norm_rows, norm_rows_torch)
    kernel(rows, norm, center=center, add=add, keep_sum=updated is not None, out=destination)
    return out, scales


@operator(lambda x, *_: torch.empty_like(x))
def _group_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    activation: str | None,
) -> Tensor:
    out = torch.empty_like(x)
    if not x.numel():
        return out
    shape = (*x.shape[:2], -1)  # [images, channels, pixels]
    add = None if residual is None else residual.view(shape)
    norm = FusedNorm(weight=weight, bias=bias, eps=eps, activation=activation)
    kernel = choose(x, group_norm_kernels.group_norm, group_norm_kernels.group_norm_torch)
    kernel(x.view(shape), num_groups, norm, add, out.view(shape))
    return out
