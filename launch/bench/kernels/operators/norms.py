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
    for width in 384, 768, 4096:
        yield from _layer_norms(inputs, width)
    yield _group_norm(inputs, (8, 320, 128, 128), torch.contiguous_format)
    yield _group_norm(inputs, (1, 128, 1024, 1024), torch.channels_last)


def _rms_norms(inputs: Inputs) -> Iterator[Case]:
    x, stream, weight = inputs.random(32768, 4096), inputs.random(32768, 4096), inputs.random(4096)
    size, torchs_stream, fp8 = "32,768 x 4096", stream.clone(), torch.float8_e4m3fn

    def norm(rows: Tensor) -> Tensor:
        return F.rms_norm(rows, [4096], weight, 1e-6)

    yield Case("rms_norm", size, lambda: ops.rms_norm(x, weight), lambda: norm(x), 2 * x.nbytes)
    yield Case(
        "rms_norm", f"{size}, residual updated", lambda: ops.rms_norm(x, weight, residual=stream, update_residual=True),
        lambda: norm(torchs_stream.add_(x)), 4 * x.nbytes,
    )  # fmt: skip
    yield Case(
        "rms_norm_quantized", f"{size}, FP8", lambda: ops.rms_norm_quantized(x, weight, dtype=fp8),
        lambda: torch_quantize(norm(x), fp8), x.nbytes + x.numel(), tolerance=0.05,
    )  # fmt: skip


def _layer_norms(inputs: Inputs, width: int) -> Iterator[Case]:
    (x, other), weight, bias = inputs.random(2, 3 * 2**25 // width, width), inputs.random(width), inputs.random(width)
    size = f"{len(x):,} x {width}, residual"

    def torchs() -> Tensor:
        return F.layer_norm(x + other, [width], weight, bias)

    yield Case("layer_norm", size, lambda: ops.layer_norm(x, weight, bias, residual=other), torchs, 3 * x.nbytes)
    if width == 4096:
        yield Case(
            "layer_norm_quantized", f"{size}, int8",
            lambda: ops.layer_norm_quantized(x, weight, bias, residual=other, dtype=torch.int8),
            lambda: torch_quantize(torchs(), torch.int8), 2 * x.nbytes + x.numel(), tolerance=0.05,
        )  # fmt: skip


def _group_norm(inputs: Inputs, shape: tuple[int, ...], layout: torch.memory_format) -> Case:
    x, weight, bias = inputs.random(*shape).contiguous(memory_format=layout), *inputs.random(2, shape[1])
    # With channels last, every group spans the whole image, which is too large for L2.
    way, passes = ("SiLU", 2) if x.is_contiguous() else ("channels-last, SiLU, limit of two reads", 3)
    size = " x ".join(map(str, shape))
    return Case(
        "group_norm", f"{size}, {way}", lambda: ops.group_norm(x, 32, weight, bias, activation="silu"),
        lambda: F.silu(F.group_norm(x, 32, weight, bias)), passes * x.nbytes,
    )  # fmt: skip
