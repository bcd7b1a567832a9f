"""Matrix products and convolutions. The backend "auto" calls cuBLAS or cuDNN where they should be faster."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.activation import ACTIVATIONS
from hocket.kernels.device.info import device_info
from hocket.kernels.gemm import linear as linear_kernels
from hocket.kernels.gemm import matmul as matmul_kernels
from hocket.kernels.standalone.convolution import convolve, convolve_torch, convolved_shape
from hocket.ops._checks import check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._rows import as_rows
from hocket.runtime.planning.kernel_choice import for_dense_weights

Backend = Literal["auto", "triton"]
BACKENDS = "auto", "triton"


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None, backend: Backend = "auto"
) -> Tensor:
    """`activation(x @ weight.T + bias)`."""
    check("weight", weight, ("outputs", "inputs"))
    outputs, inputs = weight.shape
    check("x", x, dtypes=[weight.dtype], beside=weight)
    check("x", x, (*x.shape[:-1], inputs))
    _check_epilogue(bias, weight, outputs, activation, backend)
    out = _linear(as_rows(x), weight, bias, activation, backend)
    return out.view(*x.shape[:-1], outputs)


def gemv(weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight @ x + bias` for one vector."""
    check("weight", weight, ("outputs", "inputs"), dense=2)
    check("x", x, weight.shape[1:])
    return linear(x, weight, bias)


def _check_epilogue(bias: Tensor | None, weight: Tensor, outputs: int, activation: str | None, backend: str) -> None:
    check("bias", bias, (outputs,), [weight.dtype], beside=weight, dense=1, optional=True)
    check_choice("activation", activation, (None, *ACTIVATIONS))
    check_choice("backend", backend, BACKENDS)


@operator(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, backend: str) -> Tensor:
    if not (len(x) and len(weight)):
        return x.new_empty(len(x), len(weight))
    kernel = choose(x, _planned_linear, _linear_torch)
    return kernel(x, weight, bias, activation, backend)


def _planned_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, backend: str) -> Tensor:
    """Uses the engine's kernels for as many tokens as the engine would."""
    dtype_name = str(x.dtype).removeprefix("torch.")
    _, skinny, _ = for_dense_weights(device_info(x.device).capability, dtype_name)
    has_few_tokens = len(x) <= (skinny.most_tokens or 0)
    if has_few_tokens and weight.is_contiguous() and weight.numel() and not activation:
        kernel = linear_kernels.gemv if len(x) == 1 else linear_kernels.skinny_gemm
        return kernel(x.contiguous(), linear_kernels.Linear(weight, bias, concurrent=True))
    if backend == "auto" and not activation:
        return F.linear(x, weight, bias)
    return matmul_kernels.activated_linear(x, weight, bias, activation)


def _linear_torch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, _: str) -> Tensor:
    return matmul_kernels.activated_linear_torch(x, weight, bias, activation)


def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, activation: str | None = None, backend: Backend = "auto"
) -> Tensor:
    """`activation(a @ b + bias)`. Dimensions before the last two are broadcast."""
    check("a", a)
    check("b", b, dtypes=[a.dtype], beside=a)
    return _multiply(a, b, bias, activation, backend)


def bmm(a: Tensor, b: Tensor, *, backend: Backend = "auto") -> Tensor:
    check("a", a, ("batch", "rows", "depth"))
    check("b", b, (a.shape[0], a.shape[2], "columns"))
    return matmul(a, b, backend=backend)


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in int32. It is fastest when `b` is a transposed view, as a layer's weight is."""
    check("a", a, dtypes=[torch.int8])
    check("b", b, dtypes=[torch.int8], beside=a)
    return _multiply(a, b, None, None, "triton")


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, backend: str) -> Tensor:
    """Checks the shapes, and brings both sides to three dimensions."""
    check("a", a, (*a.shape[:-2], "rows", "depth"), [a.dtype])
    check("b", b, (*b.shape[:-2], a.shape[-1], "columns"), [b.dtype])
    _check_epilogue(bias, b, b.shape[-1], activation, backend)
    if b.ndim == 2:
        out = _matmul(as_rows(a)[None], b[None], bias, activation, backend)
        return out.view(*a.shape[:-1], b.shape[1])
    for a_size, b_size in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False):
        if a_size != b_size and a_size != 1 and b_size != 1:
            raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}, whose batches do not broadcast.")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = a.expand(*batch, -1, -1).reshape(math.prod(batch), *a.shape[-2:])
    b = b.expand(*batch, -1, -1).reshape(math.prod(batch), *b.shape[-2:])
    return _matmul(a, b, bias, activation, backend).view(*batch, a.shape[1], b.shape[2])


def _new_product(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return a.new_empty(*a.shape[:2], b.shape[2], dtype=a.dtype if a.is_floating_point() else torch.int32)


@operator(_new_product)
def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, backend: str) -> Tensor:
    if 0 in (*a.shape[:2], b.shape[2]):
        return _new_product(a, b)
    if backend == "triton" or activation:
        kernel = choose(a, matmul_kernels.matmul, matmul_kernels.matmul_torch)
        return kernel(a, b, bias, activation)
    if len(a) == 1:
        return F.linear(a[0], b[0].T, bias)[None]
    return torch.bmm(a, b) if bias is None else torch.baddbmm(bias, a, b)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Works as torch's `conv2d`. The result is channels-last if `x` or `weight` is."""
    check("weight", weight, ("outputs", "inputs / groups", "height", "width"))
    check("x", x, dtypes=[weight.dtype], beside=weight)
    if x.ndim == 3:
        return conv2d(x[None], weight, bias, stride, padding, dilation, groups, backend=backend)[0]
    if groups < 1 or weight.shape[0] % groups or not weight.numel():
        raise ValueError(f"weight is {list(weight.shape)}, whose filters do not form {groups} equal groups.")
    check("x", x, ("batch", weight.shape[1] * groups, "height", "width"))
    _check_epilogue(bias, weight, weight.shape[0], None, backend)
    strides = _pair("stride", stride, minimum=1)
    dilations = _pair("dilation", dilation, minimum=1)
    paddings = _paddings(padding, weight, strides, dilations)
    if any(size < 1 for size in convolved_shape(x, weight, strides, paddings, dilations)[2:]):
        raise ValueError(f"x is {list(x.shape)}, which even with its padding is smaller than a filter.")
    return _conv2d(x, weight, bias, strides, paddings, dilations, groups, backend)


def _paddings(
    padding: int | Sequence[int] | str, weight: Tensor, strides: list[int], dilations: list[int]
) -> list[int]:
    """Returns the padding at the top, left, bottom and right."""
    if not isinstance(padding, str):
        return _pair("padding", padding, minimum=0) * 2
    check_choice("padding", padding, ("valid", "same") if strides == [1, 1] else ("valid",))
    if padding == "valid":
        return [0, 0, 0, 0]
    vertical = dilations[0] * (weight.shape[2] - 1)
    horizontal = dilations[1] * (weight.shape[3] - 1)
    top = vertical // 2
    left = horizontal // 2
    return [top, left, vertical - top, horizontal - left]


def _pair(name: str, value: int | Sequence[int], minimum: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, 2) or not all(isinstance(n, int) and n >= minimum for n in values):
        raise ValueError(f"{name} must be one or two integers of at least {minimum}, not {value!r}.")
    return [values[0], values[-1]]


def _layout(*tensors: Tensor) -> torch.memory_format:
    for x in tensors:
        if x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous():
            return torch.channels_last
    return torch.contiguous_format


def _new_image(
    x: Tensor, weight: Tensor, _: object, stride: list[int], padding: list[int], dilation: list[int], *rest: object
) -> Tensor:
    shape = convolved_shape(x, weight, stride, padding, dilation)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_layout(x, weight))


@operator(_new_image)
def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    backend: str,
) -> Tensor:
    if not len(x):
        return _new_image(x, weight, bias, stride, padding, dilation)
    kernel = choose(x, convolve, convolve_torch) if backend == "triton" else convolve_torch
    out = kernel(x, weight, bias, stride, padding, dilation, groups)
    return out.contiguous(memory_format=_layout(x, weight))
