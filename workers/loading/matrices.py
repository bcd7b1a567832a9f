"""Makes a rank's matrices, each quantized or not as its tensors and the model's quantization say."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hocket.kernels.moe.experts import Bank
from hocket.kernels.quant.matrix import QuantizedMatrix, Weight, dense_weight
from hocket.runtime.model.quantization.resolved import Quantization
from hocket.workers.loading.formats.stored import Indices, Stored
from hocket.workers.loading.formats.table import read
from hocket.workers.loading.packing import join, layout_of, pack, with_empty_rows
from hocket.workers.loading.quantizers import quantize
from hocket.workers.loading.weights import SafetensorsSource, TensorSlice, Weights

_AT_ONCE = 2**25  # weights that are repacked together, which bounds the scratch memory


class Matrices:
    """A part of a matrix has cuts for its rows and its columns, after one for a single expert if it is stacked."""

    def __init__(self, weights: Weights, quantization: Quantization | None) -> None:
        self._weights, self._quantization = weights, quantization

    def stack(self, *parts: TensorSlice) -> list[Weight]:
        """The parts one below the other: in one piece, unless the checkpoint holds them in different ways."""
        if not self._quantization:
            return [
                self._weights.tensor((sum(len(part.ranges[-2]) for part in parts), len(parts[0].ranges[-1])), *parts)
            ]
        return [self._weights.keep(piece) for piece in self._stack(parts)]

    def table(self, part: TensorSlice, rows: int, name: str) -> Weight:
        """A slice of the vocabulary for the module `name`, padded with empty rows."""
        if (weight := self._quantized(part, self._stored(part), name)) is not None:
            return self._weights.keep(with_empty_rows(weight, rows))
        return self._weights.tensor((rows, part.shape[1]), part)

    def plain(self, part: TensorSlice) -> Tensor:
        """For a matrix too small to be worth keeping packed."""
        return self._weights.keep(dense_weight(self._piece(part), self._weights.dtype))

    def banks(self, experts: Sequence[Sequence[TensorSlice]]) -> list[Bank]:
        """Each expert is a stack. They make one bank; or, if any stack's parts are held differently, one for each."""
        if not self._quantization:
            rows, inputs = sum(len(part.ranges[-2]) for part in experts[0]), len(experts[0][0].ranges[-1])
            return [[self._weights.tensor((len(experts), rows, inputs), *itertools.chain(*experts))]]
        each: list[Weight] = []
        for parts in experts:
            if len(pieces := self._stack(parts)) > 1:
                return [self.banks([[part] for part in same])[0] for same in zip(*experts, strict=True)]
            each += pieces
        return [[self._weights.keep(_joined(list(run), True)) for _, run in itertools.groupby(each, layout_of)]]

    def channels(self, down: TensorSlice, *sources: TensorSlice) -> Indices:
        """An MLP's channels for this rank. Taken in act-order, they spare `down` a shuffle and keep groups whole."""
        cut: range = down.ranges[-1]
        stored = self._stored(down)
        if stored is None or stored.groups is None or not all(map(self._stored, sources)):
            return cut
        return stored.groups.argsort(stable=True)[cut.start : cut.stop]

    def _stack(self, parts: Sequence[TensorSlice]) -> list[Weight]:
        def kind(weight: Weight) -> object:
            order = weight.order if isinstance(weight, QuantizedMatrix) else None
            return layout_of(weight), None if order is None or order.is_meta else order.tolist()

        return [_joined(list(run)) for _, run in itertools.groupby(map(self._piece, parts), kind)]

    def _piece(self, part: TensorSlice) -> Weight:
        weight = self._quantized(part, self._stored(part))
        return self._weights.scratch(part) if weight is None else weight

    def _stored(self, part: TensorSlice) -> Stored | None:
        source, name = self._weights.source, part.name.removesuffix(".weight")
        scheme = self._quantization.stored_scheme(name) if self._quantization else None
        if scheme and scheme.reader and isinstance(source, SafetensorsSource):
            return read(source.module(part), scheme)
        return None

    def _quantized(self, part: TensorSlice, stored: Stored | None, name: str | None = None) -> Weight | None:
        weights, (rows, columns) = self._weights, part.ranges[-2:]
        scheme = self._quantization.scheme(name or part.name.removesuffix(".weight")) if self._quantization else None
        real = isinstance(weights.source, SafetensorsSource)
        if real and weights.device.type == "meta":  # a dry run, which checks names and shapes
            return torch.empty(len(rows), len(columns), device="meta", dtype=weights.dtype) if stored else None
        if not (stored or (scheme and not (real and scheme.reader))):
            return None
        if not len(rows):  # the end of a vocabulary that runs out before the last rank
            return torch.empty(0, len(columns), device=weights.device, dtype=weights.dtype)
        pieces, step = [], max(1, _AT_ONCE // part.shape[-1] // 128) * 128
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            if stored:
                pieces.append(pack(stored, some, columns, weights.device, weights.dtype))
            elif scheme:
                whole = weights.scratch(part._replace(ranges=(*part.ranges[:-2], some, range(part.shape[-1]))))
                made = quantize(whole, scheme, weights.dtype)
                pieces.append(pack(made, range(len(some)), columns, weights.device, weights.dtype))
        weight = pieces[0] if len(pieces) == 1 else join(pieces)
        return replace(weight, activations=weight.activations and weight.code in weights.eight_bit)


def _joined(pieces: list, bank: bool = False) -> Weight:  # type: ignore[type-arg]
    return (
        join(pieces, bank) if isinstance(pieces[0], QuantizedMatrix) else (torch.stack if bank else torch.cat)(pieces)
    )
