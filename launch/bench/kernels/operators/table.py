"""Times every public operator beside torch, once their results are seen to agree."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from hocket.launch.bench.kernels.graph_timing import DEVICE, seconds_of
from hocket.launch.bench.kernels.kernel_cases import figure_of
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

FAMILIES = activations, norms, products, quantized, attention, experts, logits, copies


def _tensors(result: Any) -> list[torch.Tensor]:
    return [x.to(torch.float32, copy=True) for x in (result if isinstance(result, tuple) else (result,))]


def measure_case(hardware: Hardware, case: Case) -> Figure:
    for ours, torchs in zip(_tensors(case.ours()), _tensors(case.torchs()), strict=True):
        if not (error := float(torch.dist(ours, torchs) / torchs.norm().clamp(min=1e-30))) <= case.tolerance:
            raise EngineError(f"{case.operator} on {case.workload} differs from torch by {error:.1%}.")
    workload = f"{case.workload}, through {case.library}" if case.library else case.workload
    figure = figure_of(hardware, case.operator, workload, (seconds_of(case.ours), case.moved, case.operations))
    return msgspec.structs.replace(figure, torch=seconds_of(case.torchs) * 1e6)


def measure_operators(hardware: Hardware) -> Iterator[Figure]:
    for family in FAMILIES:
        for case in family.cases(Inputs(DEVICE)):
            yield measure_case(hardware, case)
