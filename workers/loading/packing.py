"""Repacks a rank's slice of a stored matrix, of any format, into the one layout that the kernels read.

No weight changes its value, except that bitsandbytes' nested scales become 15-bit fractions of their row's largest.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.quant.matrix import CHUNK, QuantizedMatrix, Weight, pack_codes
from hocket.runtime.errors import ConfigError
from hocket.workers.loading.formats.stored import Indices, Stored, ceil_div

_INT16_MAX = 32767


class _ColumnLayout(NamedTuple):
    """How a rank's columns are arranged, so that each run of `run_length` neighbours shares a scale."""

    order: Tensor | None  # The rank's input that each column takes, or -1 for padding. None keeps the inputs' order.
    group_of_run: Indices  # The stored group whose scale each run takes.
    run_length: int


def pack(stored: Stored, rows: Indices, columns: Indices, device: torch.device, dtype: torch.dtype) -> QuantizedMatrix:
    """Returns those rows and columns of a stored matrix on the device, for activations of `dtype`."""
    scheme = stored.scheme
    layout = _arrange_columns(stored, columns)
    stored_columns = columns
    if layout.order is not None:
        stored_columns = _as_tensor(columns)[layout.order.clamp(min=0)]
    data = pack_codes(stored.codes.take(rows, stored_columns, device), scheme.code)

    # `span` rows share a scale. A slice that cuts a stored block gets shorter blocks, which repeat its scale.
    stored_span = scheme.span if scheme.group else 1
    span = math.gcd(stored_span, rows.start, len(rows)) if isinstance(rows, range) else 1
    row_blocks = _block_of_each_run(rows, run_length=span, block_size=stored_span)

    def slice_blocks(block_values: Tensor) -> Tensor:
        """Takes this rank's scales or zero points. It copies them, since a view would keep the other ranks' alive."""
        one_row_for_all = len(block_values) <= 1
        values = _select(block_values, 0, range(1) if one_row_for_all else row_blocks).to(device)
        values = _select(values, 1, layout.group_of_run)
        return values.expand(len(row_blocks), -1).clone(memory_format=torch.contiguous_format)

    has_e4m3_scales = scheme.scale == "e4m3" and bool(scheme.group)
    if has_e4m3_scales:
        scales = slice_blocks(stored.scales.to(torch.float8_e4m3fn).view(torch.int8))
    else:
        scales = slice_blocks(stored.scales)
    zeros = None if stored.zeros is None else slice_blocks(stored.zeros)

    gains = None
    if isinstance(stored.gain, Tensor):
        gains = _select(stored.gain, 0, rows)[:, 0].clone()
    elif has_e4m3_scales or stored.gain != 1:
        gains = torch.full((len(rows),), stored.gain, device=device)

    if not scheme.group and zeros is None:
        # A symmetric scale for each row is folded into the row's gain, which the kernels apply last.
        row_scales = scales[:, 0].float()
        return QuantizedMatrix(
            code=scheme.code,
            inputs=len(columns),
            dtype=dtype,
            data=data,
            gains=row_scales * (1 if gains is None else gains),
            activations=scheme.activations,
        )

    if scheme.scale == "e8m0":
        scales = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    elif scheme.span > 1:  # Block scales are few, and cuBLAS takes them only as float32.
        scales = scales.float()
    elif scheme.scale == "fixed":
        # The largest scale is that of the whole row, so that every rank rounds alike.
        largest_scales = _select(stored.scales, 0, rows).abs().amax(dim=1).to(device)
        gains = largest_scales.clamp(min=1e-30) / _INT16_MAX
        scales = (scales / gains[:, None]).round().short()

    runs_suit_w8a8 = layout.run_length >= CHUNK and layout.run_length.bit_count() == 1
    return QuantizedMatrix(
        code=scheme.code,
        inputs=len(columns),
        dtype=dtype,
        data=data,
        scales=scales,
        zeros=zeros,
        gains=gains,
        order=None if layout.order is None else layout.order.to(device, torch.int32),
        group=layout.run_length,
        span=span,
        activations=scheme.activations and zeros is None and layout.order is None and runs_suit_w8a8,
    )


def _arrange_columns(stored: Stored, columns: Indices) -> _ColumnLayout:
    group_size = stored.scheme.group
    if not group_size:  # The whole row is one run.
        padded_length = ceil_div(len(columns), CHUNK) * CHUNK
        return _ColumnLayout(order=None, group_of_run=range(1), run_length=padded_length)
    if stored.groups is not None or not isinstance(columns, range):
        return _arrange_scattered_columns(stored, _as_tensor(columns))

    # A slice that starts inside a group gets runs that are shorter than a group.
    run_length = math.gcd(group_size, columns.start)
    if run_length % min(group_size, CHUNK):
        raise ConfigError(f"Groups of {group_size} weights cannot be cut at input {columns.start}. Try another --tp.")
    group_of_run = _block_of_each_run(columns, run_length=run_length, block_size=group_size)
    return _ColumnLayout(order=None, group_of_run=group_of_run, run_length=run_length)


def _arrange_scattered_columns(stored: Stored, columns: Tensor) -> _ColumnLayout:
    """Under act-order a rank has some columns of each group. They are sorted by group, and padded to whole runs."""
    group_size = stored.scheme.group
    group_of_column = columns // group_size if stored.groups is None else stored.groups[columns].long()
    sorted_groups, sorted_inputs = group_of_column.sort(stable=True)
    groups, columns_per_group = sorted_groups.unique_consecutive(return_counts=True)

    # Only the last group may be short without padding.
    groups_are_whole = bool((columns_per_group[:-1] == group_size).all()) and columns_per_group[-1] <= group_size
    num_stored_groups = len(stored.scales[0])
    run_length = group_size if groups_are_whole else stored.scheme.scattered_run(len(columns), num_stored_groups)
    runs_per_group = (columns_per_group + run_length - 1) // run_length
    group_of_run = groups.repeat_interleave(runs_per_group)

    # Each sorted column moves right by the padding of all the groups before its own.
    padding = runs_per_group * run_length - columns_per_group
    padding_before = F.pad(padding, (1, -1)).cumsum(dim=0)
    positions = torch.arange(len(columns)) + padding_before.repeat_interleave(columns_per_group)
    if torch.equal(positions, sorted_inputs):  # Every input is already in its place.
        return _ColumnLayout(order=None, group_of_run=group_of_run, run_length=run_length)

    order = torch.full((len(group_of_run) * run_length,), -1)
    order[positions] = sorted_inputs
    return _ColumnLayout(order=order, group_of_run=group_of_run, run_length=run_length)


def _as_tensor(indices: Indices) -> Tensor:
    return torch.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def _block_of_each_run(indices: Indices, run_length: int, block_size: int) -> Indices:
    """Divides the indices into runs, and returns the stored block in which each run lies."""
    if isinstance(indices, range) and run_length == block_size:
        return range(indices.start // block_size, ceil_div(indices.stop, block_size))
    return _as_tensor(indices)[::run_length] // block_size


def _select(x: Tensor, axis: int, indices: Indices) -> Tensor:
    if isinstance(indices, range):
        return x.narrow(axis, indices.start, len(indices))
    return x.index_select(axis, indices.to(x.device))


def layout_of(weight: Weight) -> object:
    """Returns a value to compare: weights for which it is equal can be joined."""
    if isinstance(weight, Tensor):
        return None
    tensors = []
    for name, tensor in weight.tensors().items():
        # The only dimension of `gains` is the rows, whose number may differ.
        width = 0 if name == "gains" else tensor.shape[-1]
        tensors.append((name, tensor.dtype, width))
    return weight.code, weight.group, weight.activations, tensors


def join(pieces: Sequence[QuantizedMatrix], bank: bool = False) -> QuantizedMatrix:
    """Concatenates the pieces' rows, for which they must share their `order`. With `bank`, stacks them as experts."""
    span = math.gcd(*(piece.span for piece in pieces))

    def tensor_of(piece: QuantizedMatrix, name: str) -> Tensor:
        tensor: Tensor = getattr(piece, name)
        if piece.span > span and name in ("scales", "zeros"):
            return tensor.repeat_interleave(piece.span // span, dim=0)
        return tensor

    joined = {}
    for name in pieces[0].tensors():
        if bank:
            joined[name] = torch.stack([tensor_of(piece, name) for piece in pieces])
        elif name != "order":
            joined[name] = torch.cat([tensor_of(piece, name) for piece in pieces])
    return replace(pieces[0], span=span, **joined)  # type: ignore[arg-type]


def pad_rows(weight: Weight, num_rows: int) -> Weight:
    """Appends rows of zeros, up to `num_rows` in all."""
    num_missing = num_rows - len(weight)
    if isinstance(weight, Tensor):
        return F.pad(weight, (0, 0, 0, num_missing))
    if not num_missing:
        return weight
    zeros = {name: tensor.new_zeros(num_missing, *tensor.shape[1:]) for name, tensor in weight.tensors().items()}
    return join([weight, replace(weight, span=1, **zeros)])
