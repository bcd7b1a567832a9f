"""Tensors to and from int8 and FP8, where a value is its code times a scale."""

import torch
from torch import Tensor

from hocket.kernels.quant.activations import CODE_NAMES
from hocket.kernels.standalone import scaling
from hocket.ops._checks import FLOATS, check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._rows import as_rows

_CODES = tuple(CODE_NAMES)


def absmax(x: Tensor, dim: int | None = -1) -> Tensor:
    """The largest size in each row, in each column of a matrix, or with None in all. Dimensions are kept."""
    check("x", x)
    axis, shape = _reduction(x, dim)
    return _absmax(as_rows(x), axis).view(shape)


def quantize(
    x: Tensor, dtype: torch.dtype = torch.int8, *, dim: int | None = -1, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The codes and their scales. Unless those are given, each makes the `absmax` along `dim` the largest code."""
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
    """The axis among `as_rows(x)`, and the shape of the result."""
    check("x", x, (*x.shape[:-1], "columns"))
    check_choice("dim", dim, (None, -1, x.ndim - 1, *((-2, 0) if x.ndim == 2 else ())))
    if dim is None:
        return None, (1,) * x.ndim
    return (1, (*x.shape[:-1], 1)) if dim % x.ndim == x.ndim - 1 else (0, (1, x.shape[1]))


def _rescaled(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    check("scales", scales, dtypes=[torch.float32], beside=x)
    by_row, by_column = scales.shape == (*x.shape[:-1], 1), scales.shape[-1:] == x.shape[-1:]
    if not x.ndim or not (scales.numel() == 1 or by_row or (by_column and scales.numel() == x.shape[-1])):
        raise ValueError(f"scales is {list(scales.shape)}: not one for each row or column of {list(x.shape)}, or all.")
    matrix = scales.reshape(scales.numel(), 1) if by_row else scales.reshape(1, scales.numel())
    return _rescale(as_rows(x), matrix, dtype).view(x.shape)


def _new_scales(x: Tensor, dim: int | None) -> Tensor:
    return x.new_empty(x.shape[0] if dim == 1 else 1, x.shape[1] if dim == 0 else 1, dtype=torch.float32)


@operator(_new_scales)
def _absmax(x: Tensor, dim: int | None) -> Tensor:
    if not x.numel():
        return _new_scales(x, dim).zero_()
    return choose(x, scaling.absmax, scaling.absmax_torch)(x.contiguous(), dim)


@operator(lambda x, dim, dtype: (x.new_empty(x.shape, dtype=dtype), _new_scales(x, dim)))
def _quantize(x: Tensor, dim: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return x.new_empty(x.shape, dtype=dtype), _new_scales(x, dim).zero_()
    return choose(x, scaling.scale_to_fit, scaling.scale_to_fit_torch)(x.contiguous(), dim, dtype)


@operator(lambda x, scales, dtype: x.new_empty(x.shape, dtype=dtype))
def _rescale(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape, dtype=dtype)
    return choose(x, scaling.rescale, scaling.rescale_torch)(x.contiguous(), scales.contiguous(), dtype)
