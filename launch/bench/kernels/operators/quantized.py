"""Quantized layers beside torch's dense one, and the passes to and from 8 bits."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.kernels.device.info import device_info
from hocket.kernels.quant.matrix import dense_weight
from hocket.launch.bench.kernels.operators.case import Case, Inputs
from hocket.ops._products import Backend

HIDDEN_SIZE = 8192
NUM_OUTPUTS = 16384
NUM_WIDE_OUTPUTS = 57344
NUM_PREFILL_TOKENS = 2048


def cases(inputs: Inputs) -> Iterator[Case]:
    yield from _scaling(inputs)
    capability = device_info(inputs.device).capability
    is_hopper = capability == 90
    yield from _layer(inputs, "int4", is_w8a8=False, prefill_library=None if is_hopper else "cuBLAS")
    yield _wide_gemv(inputs)
    yield from _layer(inputs, "int8", is_w8a8=True, prefill_library=None)
    if capability >= 89:
        yield from _layer(inputs, "fp8", is_w8a8=True, prefill_library="cuBLAS" if is_hopper else None)


def torch_quantize(x: Tensor, dtype: torch.dtype, dim: int = -1) -> tuple[Tensor, Tensor]:
    max_code = 127 if dtype == torch.int8 else 448
    scales = x.abs().amax(dim, keepdim=True).float() / max_code
    codes = x / scales
    if dtype == torch.int8:
        codes = codes.round()
    return codes.to(dtype), scales


def _scaling(inputs: Inputs) -> Iterator[Case]:
    x = inputs.random(4 * HIDDEN_SIZE, HIDDEN_SIZE // 2)
    size = f"{len(x)} x {x.shape[1]}"
    for name, dim in (("rows", 1), ("columns", 0)):
        yield Case(
            operator="absmax",
            workload=f"{size}, {name}",
            ours=partial(ops.absmax, x, dim),
            baseline=partial(torch.linalg.vector_norm, x, torch.inf, dim, keepdim=True, dtype=torch.float32),
            num_bytes=x.nbytes,
        )

    variants = [("int8 rows", torch.int8, 1), ("FP8 rows", torch.float8_e4m3fn, 1), ("int8 columns", torch.int8, 0)]
    for name, dtype, dim in variants:
        num_reads = 2 if dim == 0 else 1  # A column's scale is known only after a whole pass.
        yield Case(
            operator="quantize",
            workload=f"{size}, {name}",
            ours=partial(ops.quantize, x, dtype, dim=dim),
            baseline=partial(torch_quantize, x, dtype, dim),
            num_bytes=num_reads * x.nbytes + x.numel(),
        )

    codes, scales = torch_quantize(x, torch.int8, dim=1)
    yield Case(
        operator="dequantize",
        workload=f"{size}, int8 rows",
        ours=partial(ops.dequantize, codes, scales, inputs.dtype),
        baseline=lambda: (codes * scales).to(inputs.dtype),
        num_bytes=x.nbytes + codes.nbytes,
    )


def _wide_gemv(inputs: Inputs) -> Case:
    """Llama 3 70B's gate and up. Unlike the other layer in 4 bits, it is several times what L2 holds."""
    x = inputs.random(1, HIDDEN_SIZE)
    weight = ops.QuantizedWeight.from_dense(inputs.random(NUM_WIDE_OUTPUTS, HIDDEN_SIZE, scale=0.02), "int4")
    return Case(
        operator="quantized_linear",
        workload=f"1 x {HIDDEN_SIZE} x {NUM_WIDE_OUTPUTS}, int4, auto",
        ours=partial(ops.quantized_linear, x, weight),
        baseline=partial(F.linear, x, dense_weight(weight._packed, inputs.dtype)),
        num_bytes=weight.nbytes,
    )


def _layer(inputs: Inputs, scheme: str, is_w8a8: bool, prefill_library: str | None) -> Iterator[Case]:
    """`prefill_library` is what the "auto" backend calls for many tokens. If it calls one, Triton is timed too."""
    weight = ops.QuantizedWeight.from_dense(inputs.random(NUM_OUTPUTS, HIDDEN_SIZE, scale=0.02), scheme)
    dequantize_torch = partial(dense_weight, weight._packed, inputs.dtype)
    dense = dequantize_torch()
    runs: list[tuple[int, Backend]] = [(1, "auto"), (16, "auto"), (NUM_PREFILL_TOKENS, "auto")]
    if prefill_library:
        runs.append((NUM_PREFILL_TOKENS, "triton"))

    for num_tokens, backend in runs:
        x = inputs.random(num_tokens, HIDDEN_SIZE)
        is_prefill = num_tokens == NUM_PREFILL_TOKENS
        quantize_activations = is_w8a8 and num_tokens > 1
        formats = f"{scheme} by {scheme}" if quantize_activations else scheme
        flops_per_weight = 1 if quantize_activations else 2
        output_bytes = num_tokens * NUM_OUTPUTS * x.itemsize
        yield Case(
            operator="quantized_linear",
            workload=f"{num_tokens} x {HIDDEN_SIZE} x {NUM_OUTPUTS}, {formats}, {backend}",
            ours=partial(ops.quantized_linear, x, weight, quantize_activations=quantize_activations, backend=backend),
            baseline=partial(F.linear, x, dense),
            num_bytes=weight.nbytes + x.nbytes + output_bytes,
            flops=flops_per_weight * num_tokens * dense.numel() if is_prefill else 0,
            library=prefill_library if is_prefill and backend == "auto" else None,
            tolerance=0.05 if quantize_activations else 0.02,
        )
    if not is_w8a8:
        yield Case(
            operator="dequantize_weight",
            workload=f"{NUM_OUTPUTS} x {HIDDEN_SIZE}, {scheme}",
            ours=partial(ops.dequantize_weight, weight),
            baseline=dequantize_torch,
            num_bytes=weight.nbytes + dense.nbytes,
        )
