"""Describes a checkpoint's tensors, and one rank's slices of them.

The planner adds up the sizes of these descriptions, and the workers load them. So both see the same tensors.
"""

import math
from typing import Literal, NamedTuple

# What a quantization config's patterns take a matrix for. A delicate matrix is never quantized at load, though a
# checkpoint may hold it quantized.
ModuleKind = Literal["projection", "delicate", "router"]


class Matrix(NamedTuple):
    """A linear layer, whose weight is stored as [outputs, inputs] and may be quantized."""

    name: str  # The module's name within its layer, without ".weight".
    stored_outputs: int
    stored_inputs: int
    rows: tuple[range, ...]  # The outputs that the rank holds, in the order in which its kernels read them.
    columns: range  # The inputs that the rank holds.
    bias: bool = False
    kind: ModuleKind = "projection"
    dequantized: bool = False  # Whether it is held in the model's dtype, however it is stored.

    @property
    def outputs(self) -> int:
        return sum(len(rows) for rows in self.rows)

    @property
    def inputs(self) -> int:
        return len(self.columns)


def column_parallel(name: str, outputs: int, inputs: int, *rows: range, bias: bool = False) -> Matrix:
    """A matrix of which each tp rank holds some outputs."""
    return Matrix(name, stored_outputs=outputs, stored_inputs=inputs, rows=rows, columns=range(inputs), bias=bias)


def row_parallel(name: str, outputs: int, inputs: int, columns: range, bias: bool = False) -> Matrix:
    """A matrix of which each tp rank holds some inputs, so that the ranks must sum their results."""
    rows = (range(outputs),)
    return Matrix(name, stored_outputs=outputs, stored_inputs=inputs, rows=rows, columns=columns, bias=bias)


def replicated(name: str, outputs: int, inputs: int) -> Matrix:
    """A matrix that every rank holds whole."""
    return column_parallel(name, outputs, inputs, range(outputs))


class SmallTensor(NamedTuple):
    """A parameter that is never held quantized, such as the gains of a norm or a router's weight."""

    name: str  # The tensor's whole name within its layer.
    stored_shape: tuple[int, ...]
    rows: tuple[range, ...] | None = None  # The rank's slices of the first dimension, unless it holds all of it.
    dtype: Literal["model", "float32", "norm"] = "model"  # "norm" is the dtype of the model's own norms.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of what the rank holds."""
        if self.rows is None:
            return self.stored_shape
        return sum(len(rows) for rows in self.rows), *self.stored_shape[1:]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def norm_gains(name: str, size: int) -> SmallTensor:
    """The weight of the RMSNorm module of that name."""
    return SmallTensor(f"{name}.weight", (size,), dtype="norm")
