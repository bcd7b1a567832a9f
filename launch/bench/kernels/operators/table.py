"""Times every public operator beside torch, once their results are seen to agree."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from hocket.launch.bench.kernels.graph_timing import DEVICE, Measurement, figure_of, seconds_of
from hocket.launch.bench.kernels.operators import (
    activations,
    attention,
    copies,
    experts,
    logits,
    norms,
    products,
    quantized,
)
from hocket.launch.bench.kernels.operators.case import Case, Inputs
from hocket.launch.bench.report.report import Figure
from hocket.runtime.errors import EngineError
from hocket.runtime.planning.hardware import Hardware

FAMILIES = (activations, norms, products, quantized, attention, experts, logits, copies)


def _float32_copies(result: Any) -> list[torch.Tensor]:
    tensors = result if isinstance(result, tuple) else (result,)
    return [tensor.to(torch.float32, copy=True) for tensor in tensors]


def _check_agreement(case: Case) -> None:
    for ours, expected in zip(_float32_copies(case.ours()), _float32_copies(case.baseline()), strict=True):
        error = float(torch.dist(ours, expected) / expected.norm().clamp(min=1e-30))
        if not error <= case.tolerance:  # Written so, it also refuses NaN.
            raise EngineError(f"{case.operator} on {case.workload} differs from torch by {error:.1%}.")


def measure_case(hardware: Hardware, case: Case) -> Figure:
    _check_agreement(case)
    workload = f"{case.workload}, through {case.library}" if case.library else case.workload
    measurement = Measurement(seconds=seconds_of(case.ours), num_bytes=case.num_bytes, flops=case.flops)
    figure = figure_of(hardware, case.operator, workload, measurement)
    return msgspec.structs.replace(figure, torch=seconds_of(case.baseline) * 1e6)


def measure_operators(hardware: Hardware) -> Iterator[Figure]:
    for family in FAMILIES:
        for case in family.cases(Inputs(DEVICE)):
            yield measure_case(hardware, case)
