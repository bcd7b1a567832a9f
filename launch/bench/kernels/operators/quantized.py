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

HIDDEN, OUTPUTS, WIDE, TOKENS = 8192, 16384, 57344, 2048


def cases(inputs: Inputs) -> Iterator[Case]:
    yield from _scaling(inputs)
    capability = device_info(inputs.device).capability
    yield from _layer(inputs, "int4", False, None if capability == 90 else "cuBLAS")
    yield _wide_gemv(inputs)
    yield from _layer(inputs, "int8", True, None)
    if capability >= 89:
        yield from _layer(inputs, "fp8", True, "cuBLAS" if capability == 90 else None)


def torch_quantize(x: Tensor, dtype: torch.dtype, dim: int = -1) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(dim, keepdim=True).float() / (127 if dtype == torch.int8 else 448)
    return ((x / scales).round() if dtype == torch.int8 else x / scales).to(dtype), scales


def _scaling(inputs: Inputs) -> Iterator[Case]:
    x = inputs.random(4 * HIDDEN, HIDDEN // 2)
    size = f"{len(x)} x {x.shape[1]}"
    for dim, name in (1, "rows"), (0, "columns"):
        torchs = partial(torch.linalg.vector_norm, x, torch.inf, dim, True, dtype=torch.float32)
        yield Case("absmax", f"{size}, {name}", partial(ops.absmax, x, dim), torchs, x.nbytes)
    for name, dim in ("int8 rows", 1), ("FP8 rows", 1), ("int8 columns", 0):
        dtype = torch.int8 if "int8" in name else torch.float8_e4m3fn
        moved = x.nbytes * (2 - dim) + x.numel()  # A column's scale is known only after a whole pass.
        ours, torchs = partial(ops.quantize, x, dtype, dim=dim), partial(torch_quantize, x, dtype, dim)
        yield Case("quantize", f"{size}, {name}", ours, torchs, moved)
    codes, scales = torch_quantize(x, torch.int8, 1)
    restore, moved = partial(ops.dequantize, codes, scales, inputs.dtype), x.nbytes + codes.nbytes
    yield Case("dequantize", f"{size}, int8 rows", restore, lambda: (codes * scales).to(inputs.dtype), moved)


def _wide_gemv(inputs: Inputs) -> Case:
    """Llama 3 70B's gate and up. Unlike the other layer in 4 bits, it is several times what L2 holds."""
    x = inputs.random(1, HIDDEN)
    weight = ops.QuantizedWeight.from_dense(inputs.random(WIDE, HIDDEN, scale=0.02), "int4")
    ours = partial(ops.quantized_linear, x, weight)
    torchs = partial(F.linear, x, dense_weight(weight._packed, inputs.dtype))
    return Case("quantized_linear", f"1 x {HIDDEN} x {WIDE}, int4, auto", ours, torchs, weight.nbytes)


def _layer(inputs: Inputs, scheme: str, eight_bits: bool, library: str | None) -> Iterator[Case]:
    """`library` multiplies many tokens."""
    weight = ops.QuantizedWeight.from_dense(inputs.random(OUTPUTS, HIDDEN, scale=0.02), scheme)
    unpack = partial(dense_weight, weight._packed, inputs.dtype)
    dense = unpack()
    runs: list[tuple[int, Backend]] = [(1, "auto"), (16, "auto"), (TOKENS, "auto"), (TOKENS, "triton")]
    for tokens, backend in runs if library else runs[:-1]:
        x, rounds = inputs.random(tokens, HIDDEN), eight_bits and tokens > 1
        yield Case(
            "quantized_linear",
            f"{tokens} x {HIDDEN} x {OUTPUTS}, {scheme}{' by ' + scheme if rounds else ''}, {backend}",
            partial(ops.quantized_linear, x, weight, quantize_activations=rounds, backend=backend),
            partial(F.linear, x, dense),
            weight.nbytes + x.nbytes * (1 + OUTPUTS / HIDDEN),
            (2 - rounds) * tokens * dense.numel() if tokens == TOKENS else 0,
            library if (tokens, backend) == (TOKENS, "auto") else None,
            0.05 if rounds else 0.02,
        )
    if not eight_bits:
        workload, moved = f"{OUTPUTS} x {HIDDEN}, {scheme}", weight.nbytes + dense.nbytes
        yield Case("dequantize_weight", workload, partial(ops.dequantize_weight, weight), unpack, moved)
