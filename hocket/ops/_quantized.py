"""Dense layers whose weights are quantized."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from hocket.kernels.device.info import device_info
from hocket.kernels.gemm import linear as linear_kernels
from hocket.kernels.quant.matrix import QuantizedMatrix, dense_weight, depth_of, takes_eight_bits
from hocket.kernels.quant.prologue import dequantize, reorder
from hocket.ops._checks import check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._products import BACKENDS, Backend
from hocket.ops._rows import as_rows
from hocket.ops._weights import FlatWeight, QuantizedWeight, flatten
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.specs.protocols import KernelChoice
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.kernel_choice import for_eight_bits, for_packed_weights


def quantized_linear(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    quantize_activations: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`x @ weight.T + bias`. With `quantize_activations`, `x` is first rounded to the weight's 8-bit type."""
    check("x", x)
    flat = _flatten_matrix(weight, x)
    check("x", x, (*x.shape[:-1], weight.shape[1]))
    check("bias", bias, weight.shape[:1], [x.dtype], beside=x, dense=1, optional=True)
    check_choice("backend", backend, BACKENDS)
    if quantize_activations and not takes_eight_bits(weight._packed):
        raise ValueError("quantize_activations needs a weight in FP8, or in int8 without groups and zeros.")
    out = _quantized_linear(as_rows(x), bias, quantize_activations, backend, *flat)
    return out.view(*x.shape[:-1], weight.shape[0])


def dequantize_weight(weight: QuantizedWeight) -> Tensor:
    """Returns the dense [outputs, inputs] matrix that `weight` stands for, in its activations' dtype."""
    flat = _flatten_matrix(weight)
    return _dequantize_weight(weight.dtype, *flat)


def _flatten_matrix(weight: QuantizedWeight, x: Tensor | None = None) -> FlatWeight:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"weight must be a QuantizedWeight, not {type(weight).__name__}.")
    return flatten("weight", weight, ("outputs", "inputs"), x)


@operator(lambda x, bias, eight_bits, backend, data, *_: x.new_empty(x.shape[0], data.shape[0]))
def _quantized_linear(
    x: Tensor,
    bias: Tensor | None,
    eight_bits: bool,
    backend: str,
    # The fields of a `FlatWeight`.
    data: Tensor,
    others: list[Tensor | None],
    code: str,
    sizes: list[int],
) -> Tensor:
    if not len(x):
        return x.new_empty(0, len(data))
    weight = FlatWeight(data, others, code, sizes).weight(x.dtype)
    planned = functools.partial(_planned_linear, eight_bits=eight_bits, backend=backend)
    torch_reference = linear_kernels.eight_bit_gemm_torch if eight_bits else linear_kernels.linear_torch
    kernel: Callable[..., Tensor] = choose(x, planned, torch_reference)
    return kernel(x, linear_kernels.Linear(weight, bias, concurrent=True))


def _planned_linear(x: Tensor, layer: linear_kernels.Linear, eight_bits: bool, backend: str) -> Tensor:
    """Runs the kernel that the engine would choose for this weight and this many tokens."""
    weight = layer.weight
    assert isinstance(weight, QuantizedMatrix)
    capability = device_info(x.device).capability
    if eight_bits and weight.code == "fp8" and 0 < capability < 89:
        raise ValueError(f"quantize_activations needs sm_89 for FP8, and this GPU is sm_{capability}.")
    scheme = None if depth_of(weight) % 8 else Scheme(weight.code, weight.group)  # type: ignore[arg-type]
    *bounded, unbounded = _choices(capability, scheme, x.dtype, eight_bits, backend)
    chosen = next((choice for choice in bounded if len(x) <= (choice.most_tokens or 0)), unbounded)
    if not x.is_contiguous() or x.data_ptr() % 16:  # TMA needs contiguous rows at an aligned address.
        x = x.clone(memory_format=torch.contiguous_format)
    x = x.as_strided(x.shape, (x.shape[1], 1))  # A single row counts as contiguous whatever its stride is.
    kernel: Callable[..., Tensor] = getattr(linear_kernels, chosen.kernel)
    return kernel(x, layer)


@functools.cache
def _choices(
    capability: int, scheme: Scheme | None, dtype: torch.dtype, eight_bits: bool, backend: str
) -> list[KernelChoice]:
    gpu = Hardware("cuda", "", 0, capability)
    if eight_bits:
        choices = for_eight_bits({}, gpu, always=True)["eight_bit"]
    else:
        choices = for_packed_weights(gpu, scheme, str(dtype).removeprefix("torch."))["packed"]
    return [choice for choice in choices if backend == "auto" or not choice.kernel.startswith("cublas")]


@operator(lambda dtype, data, others, code, sizes: data.new_empty(data.shape[0], sizes[0], dtype=dtype))
def _dequantize_weight(
    dtype: torch.dtype, data: Tensor, others: list[Tensor | None], code: str, sizes: list[int]
) -> Tensor:
    weight = FlatWeight(data, others, code, sizes).weight(dtype)
    assert isinstance(weight, QuantizedMatrix)
    kernel = choose(data, _unpack, _unpack_torch)
    return kernel(weight)


def _unpack(weight: QuantizedMatrix) -> Tensor:
    dense = dequantize(weight)
    if weight.order is None:
        return dense
    # Columns that take no input are -1 in the order, so they sort first and are cut off.
    inverse_order = weight.order.argsort()[-weight.inputs :].int()
    return reorder(dense, dataclasses.replace(weight, order=inverse_order))


def _unpack_torch(weight: QuantizedMatrix) -> Tensor:
    return dense_weight(weight, weight.dtype).contiguous()
