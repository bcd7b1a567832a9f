"""Norms of a decoder, of BERT, and of a diffusion model's images."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket import ops
from hocket.launch.bench.kernels.operators.case import Case, Inputs
from hocket.launch.bench.kernels.operators.quantized import torch_quantize


def cases(inputs: Inputs) -> Iterator[Case]:
    yield from _rms_norms(inputs)
    for width in (384, 768, 4096):
        yield from _layer_norms(inputs, width)
    yield _group_norm(inputs, (8, 320, 128, 128), torch.contiguous_format)
    yield _group_norm(inputs, (1, 128, 1024, 1024), torch.channels_last)


def _rms_norms(inputs: Inputs) -> Iterator[Case]:
    x = inputs.random(32768, 4096)
    our_residual = inputs.random(32768, 4096)
    torch_residual = our_residual.clone()
    weight = inputs.random(4096)
    size = "32,768 x 4096"

    def norm(rows: Tensor) -> Tensor:
        return F.rms_norm(rows, [4096], weight, 1e-6)

    yield Case(
        operator="rms_norm",
        workload=size,
        ours=lambda: ops.rms_norm(x, weight),
        baseline=lambda: norm(x),
        num_bytes=2 * x.nbytes,
    )
    yield Case(
        operator="rms_norm",
        workload=f"{size}, residual updated",
        ours=lambda: ops.rms_norm(x, weight, residual=our_residual, update_residual=True),
        baseline=lambda: norm(torch_residual.add_(x)),
        num_bytes=4 * x.nbytes,
    )
    yield Case(
        operator="rms_norm_quantized",
        workload=f"{size}, FP8",
        ours=lambda: ops.rms_norm_quantized(x, weight, dtype=torch.float8_e4m3fn),
        baseline=lambda: torch_quantize(norm(x), torch.float8_e4m3fn),
        num_bytes=x.nbytes + x.numel(),
        tolerance=0.05,
    )


def _layer_norms(inputs: Inputs, width: int) -> Iterator[Case]:
    num_rows = 3 * 2**25 // width  # Every width gets the same number of elements.
    x, residual = inputs.random(2, num_rows, width)
    weight = inputs.random(width)
    bias = inputs.random(width)
    size = f"{num_rows:,} x {width}, residual"

    def baseline() -> Tensor:
        return F.layer_norm(x + residual, [width], weight, bias)

    yield Case(
        operator="layer_norm",
        workload=size,
        ours=lambda: ops.layer_norm(x, weight, bias, residual=residual),
        baseline=baseline,
        num_bytes=3 * x.nbytes,
    )
    if width == 4096:
        yield Case(
            operator="layer_norm_quantized",
            workload=f"{size}, int8",
            ours=lambda: ops.layer_norm_quantized(x, weight, bias, residual=residual, dtype=torch.int8),
            baseline=lambda: torch_quantize(baseline(), torch.int8),
            num_bytes=2 * x.nbytes + x.numel(),
            tolerance=0.05,
        )


def _group_norm(inputs: Inputs, shape: tuple[int, ...], layout: torch.memory_format) -> Case:
    x = inputs.random(*shape).contiguous(memory_format=layout)
    weight, bias = inputs.random(2, shape[1])
    size = " x ".join(str(length) for length in shape)
    if x.is_contiguous():
        workload = f"{size}, SiLU"
        num_passes = 2
    else:
        # With channels last, every group spans the whole image, which is too large for L2. So it is read twice.
        workload = f"{size}, channels-last, SiLU, limit of two reads"
        num_passes = 3
    return Case(
        operator="group_norm",
        workload=workload,
        ours=lambda: ops.group_norm(x, 32, weight, bias, activation="silu"),
        baseline=lambda: F.silu(F.group_norm(x, 32, weight, bias)),
        num_bytes=num_passes * x.nbytes,
    )
