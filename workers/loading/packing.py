"""From a rank's slices of stored matrices to the layout that the kernels read. No weight changes its value, except
that bitsandbytes' nested scales become 15-bit shares of their row's largest."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.quant.matrix import CHUNK, QuantizedMatrix, Weight, pack_codes
from hocket.runtime.errors import ConfigError
from hocket.workers.loading.formats.stored import Indices, Stored


def pack(stored: Stored, rows: Indices, columns: Indices, device: torch.device, dtype: torch.dtype) -> QuantizedMatrix:
    scheme, gains = stored.scheme, None
    order, groups, group = _arrange(stored, columns)
    wanted = columns if order is None else _numbers(columns)[order.clamp(min=0)]
    data = pack_codes(stored.codes.take(rows, wanted, device), scheme.code)
    span = math.gcd(scheme.span, rows.start, len(rows)) if isinstance(rows, range) and scheme.group else 1
    blocks = _every(rows, span, scheme.span if scheme.group else 1)

    def cut(x: Tensor) -> Tensor:
        """One row may stand for all. The result is a copy, since a view would keep what other ranks hold."""
        mine = _take(_take(x, 0, blocks if len(x) > 1 else range(1)).to(device), 1, groups)
        return mine.expand(len(blocks), -1).clone(memory_format=torch.contiguous_format)

    e4m3 = scheme.scale == "e4m3" and bool(scheme.group)
    scales = cut(stored.scales.to(torch.float8_e4m3fn).view(torch.int8) if e4m3 else stored.scales)
    zeros = None if stored.zeros is None else cut(stored.zeros)
    if isinstance(stored.gain, Tensor):
        gains = _take(stored.gain, 0, rows)[:, 0].clone()
    elif e4m3 or stored.gain != 1:
        gains = torch.full((len(rows),), stored.gain, device=device)
    if not scheme.group and zeros is None:
        gains = scales[:, 0].float() * (1 if gains is None else gains)
        return QuantizedMatrix(scheme.code, len(columns), dtype, data, gains=gains, activations=scheme.activations)
    if scheme.scale == "e8m0":
        scales = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    elif scheme.span > 1:  # Scales of blocks are few, and cuBLAS takes no others.
        scales = scales.float()
    elif scheme.scale == "fixed":
        gains = _take(stored.scales, 0, rows).abs().amax(1).to(device).clamp(min=1e-30) / 32767
        scales = (scales / gains[:, None]).round().short()
    eight_bits = scheme.activations and zeros is None and order is None and group >= CHUNK and group.bit_count() == 1
    order = None if order is None else order.to(device, torch.int32)
    return QuantizedMatrix(scheme.code, len(columns), dtype, data, scales, zeros, gains, order, group, span, eight_bits)


def _arrange(stored: Stored, columns: Indices) -> tuple[Tensor | None, Indices, int]:
    """An order for the columns in which equal runs of them share a scale; each run's stored group; and their length.

    A cut inside a group shortens the runs. Act-order scatters groups, so a rank has some of each, padded to runs.
    """
    size = stored.scheme.group
    if not size:
        return None, range(1), -(-len(columns) // CHUNK) * CHUNK
    if stored.groups is None and isinstance(columns, range):
        run = math.gcd(size, columns.start)
        if run % min(size, CHUNK):
            raise ConfigError(f"Groups of {size} weights cannot be cut at input {columns.start}. Try another --tp.")
        return None, _every(columns, run, size), run
    numbers = _numbers(columns)
    groups, order = (numbers // size if stored.groups is None else stored.groups[numbers].long()).sort(stable=True)
    present, counts = groups.unique_consecutive(return_counts=True)
    whole = bool((counts[:-1] == size).all()) and counts[-1] <= size
    run = size if whole else stored.scheme.scattered_run(len(columns), len(stored.scales[0]))
    runs = -(-counts // run)
    places = torch.arange(len(order)) + (F.pad(runs * run - counts, (1, -1)).cumsum(0)).repeat_interleave(counts)
    if torch.equal(places, order):
        return None, present.repeat_interleave(runs), run
    order = torch.full((int(runs.sum()) * run,), -1).index_put_((places,), order)
    return order, present.repeat_interleave(runs), run


def _numbers(cut: Indices) -> Tensor:
    return torch.arange(cut.start, cut.stop) if isinstance(cut, range) else cut


def _every(cut: Indices, step: int, size: int) -> Indices:
    """The block of `size` in which each run of `step` lies."""
    if isinstance(cut, range) and step == size:
        return range(cut.start // size, -(-cut.stop // size))
    return _numbers(cut)[::step] // size


def _take(x: Tensor, axis: int, cut: Indices) -> Tensor:
    return x.narrow(axis, cut.start, len(cut)) if isinstance(cut, range) else x.index_select(axis, cut.to(x.device))


def layout_of(weight: Weight) -> object:
    """Weights that agree in this can be joined."""
    if isinstance(weight, Tensor):
        return None
    tensors = [(name, x.dtype, x.shape[-1] * (name != "gains")) for name, x in weight.tensors().items()]
    return weight.code, weight.group, weight.activations, tensors


def join(pieces: Sequence[QuantizedMatrix], bank: bool = False) -> QuantizedMatrix:
    """One below the other, when they must share their order too; or as a bank."""
    span = math.gcd(*(piece.span for piece in pieces))

    def part(piece: QuantizedMatrix, name: str) -> Tensor:
        x: Tensor = getattr(piece, name)
        return x.repeat_interleave(piece.span // span, 0) if piece.span > span and name in ("scales", "zeros") else x

    names = (name for name in pieces[0].tensors() if bank or name != "order")
    tensors = {name: (torch.stack if bank else torch.cat)([part(piece, name) for piece in pieces]) for name in names}
    return replace(pieces[0], span=span, **tensors)  # type: ignore[arg-type]


def with_empty_rows(weight: Weight, rows: int) -> Weight:
    if isinstance(weight, Tensor):
        return F.pad(weight, (0, 0, 0, rows - len(weight)))
    if len(weight) == rows:
        return weight
    tensors = {name: x.new_zeros(rows - len(weight), *x.shape[1:]) for name, x in weight.tensors().items()}
    return join([weight, replace(weight, span=1, **tensors)])
