"""Converts tensors to and from int8 and FP8, where a value is its code times a scale."""

import torch
from torch import Tensor

from hocket.kernels.quant.activations import CODE_NAMES
from hocket.kernels.standalone import scaling
from hocket.ops._checks import FLOATS, check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._rows import as_rows

_CODES = tuple(CODE_NAMES)


def absmax(x: Tensor, dim: int | None = -1) -> Tensor:
    """Returns the largest magnitude in each row, in each column of a matrix, or with None in all. Dimensions stay."""
    check("x", x)
    axis, shape = _reduction(x, dim)
    return _absmax(as_rows(x), axis).view(shape)


def quantize(
    x: Tensor, dtype: torch.dtype = torch.int8, *, dim: int | None = -1, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the codes and their scales. Unless scales are given, each maps `absmax(x, dim)` to the largest code."""
    check("x", x)
    check_choice("dtype", dtype, _CODES)
    if scales is not None:
        return _rescaled(x, scales, dtype), scales
    axis, shape = _reduction(x, dim)
    codes, scales = _quantize(as_rows(x), axis, dtype)
    return codes.view(x.shape), scales.view(shape)


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`codes * scales`."""
    check("codes", codes, dtypes=(*_CODES, torch.int32))
    check_choice("dtype", dtype, FLOATS)
    return _rescaled(codes, scales, dtype)


def _reduction(x: Tensor, dim: int | None) -> tuple[int | None, tuple[int, ...]]:
    """Returns the axis of `as_rows(x)` that `dim` stands for, and the shape of the reduced tensor."""
    check("x", x, (*x.shape[:-1], "columns"))
    row_dims = (-1, x.ndim - 1)
    column_dims = (-2, 0) if x.ndim == 2 else ()
    check_choice("dim", dim, (None, *row_dims, *column_dims))
    if dim is None:
        return None, (1,) * x.ndim
    if dim in row_dims:
        return 1, (*x.shape[:-1], 1)
    return 0, (1, x.shape[1])


def _rescaled(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    check("scales", scales, dtypes=[torch.float32], beside=x)
    num_scales = scales.numel()
    per_row = scales.shape == (*x.shape[:-1], 1)
    per_column = x.ndim > 0 and scales.shape[-1:] == x.shape[-1:] and num_scales == x.shape[-1]
    if not x.ndim or not (num_scales == 1 or per_row or per_column):
        raise ValueError(f"scales is {list(scales.shape)}: not one for each row or column of {list(x.shape)}, or all.")
    matrix = scales.reshape(num_scales, 1) if per_row else scales.reshape(1, num_scales)
    return _rescale(as_rows(x), matrix, dtype).view(x.shape)


def _new_scales(x: Tensor, dim: int | None) -> Tensor:
    rows = x.shape[0] if dim == 1 else 1
    columns = x.shape[1] if dim == 0 else 1
    return x.new_empty(rows, columns, dtype=torch.float32)


@operator(_new_scales)
def _absmax(x: Tensor, dim: int | None) -> Tensor:
    if not x.numel():
        return _new_scales(x, dim).zero_()
    kernel = choose(x, scaling.absmax, scaling.absmax_torch)
    return kernel(x.contiguous(), dim)


@operator(lambda x, dim, dtype: (x.new_empty(x.shape, dtype=dtype), _new_scales(x, dim)))
def _quantize(x: Tensor, dim: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return x.new_empty(x.shape, dtype=dtype), _new_scales(x, dim).zero_()
    kernel = choose(x, scaling.scale_to_fit, scaling.scale_to_fit_torch)
    return kernel(x.contiguous(), dim, dtype)


@operator(lambda x, scales, dtype: x.new_empty(x.shape, dtype=dtype))
def _rescale(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape, dtype=dtype)
    kernel = choose(x, scaling.rescale, scaling.rescale_torch)
    return kernel(x.contiguous(), scales.contiguous(), dtype)
