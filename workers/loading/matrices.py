"""Loads a rank's matrices. Each is read as the checkpoint quantized it, quantized as it loads, or left dense."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hocket.kernels.moe.experts import Bank
from hocket.kernels.quant.matrix import QuantizedMatrix, Weight, dense_weight
from hocket.runtime.model.quantization.resolved import Quantization
from hocket.workers.loading.formats.stored import Indices, Stored
from hocket.workers.loading.formats.table import read
from hocket.workers.loading.packing import join, layout_of, pack, pad_rows
from hocket.workers.loading.quantizers import quantize
from hocket.workers.loading.weights import SafetensorsSource, TensorSlice, Weights

_AT_ONCE = 2**25  # This many weights are repacked together, which bounds the scratch memory.
_ROW_ALIGNMENT = 128  # Rows are repacked in multiples of this, so that no block of scales is cut.


class Matrices:
    """Loads slices of matrices. A slice's last two ranges are its rows and its columns.

    Where a checkpoint stacks all experts in one tensor, a range for the one expert comes before those.
    """

    def __init__(self, weights: Weights, quantization: Quantization | None) -> None:
        self._weights = weights
        self._quantization = quantization

    def stack(self, *slices: TensorSlice) -> list[Weight]:
        """Concatenates the slices' rows, as for a fused QKV. Slices that are quantized differently stay apart."""
        if not self._quantization:
            return [self._weights.tensor(_stacked_shape(slices), *slices)]
        return [self._weights.keep(piece) for piece in self._load_stacked(slices)]

    def table(self, vocab_slice: TensorSlice, rows: int, name: str) -> Weight:
        """Loads a slice of the vocabulary for the module `name`, padded with zeros to `rows` rows."""
        weight = self._load_quantized(vocab_slice, self._read_stored(vocab_slice), name)
        if weight is None:
            return self._weights.tensor((rows, vocab_slice.shape[1]), vocab_slice)
        return self._weights.keep(pad_rows(weight, rows))

    def plain(self, matrix: TensorSlice) -> Tensor:
        """Loads a matrix and dequantizes it. This is for one too small to be worth keeping quantized."""
        return self._weights.keep(dense_weight(self._load(matrix), self._weights.dtype))

    def banks(self, experts: Sequence[Sequence[TensorSlice]]) -> list[Bank]:
        """Loads experts, each of which is given as the slices to concatenate, such as its gate and up projections.

        That usually makes one bank. If any expert's slices cannot be concatenated, each projection gets its own.
        """
        if not self._quantization:
            shape = (len(experts), *_stacked_shape(experts[0]))
            return [[self._weights.tensor(shape, *itertools.chain(*experts))]]

        expert_weights: list[Weight] = []
        for slices in experts:
            pieces = self._load_stacked(slices)
            if len(pieces) > 1:
                return self._bank_for_each_projection(experts)
            expert_weights += pieces
        # Neighbouring experts that have the same layout are stacked into one tensor.
        runs = itertools.groupby(expert_weights, key=layout_of)
        return [[self._weights.keep(_join_any(list(run), bank=True)) for _, run in runs]]

    def channels(self, down: TensorSlice, *sources: TensorSlice) -> Indices:
        """Chooses this rank's channels of an MLP. `sources` are the gate and up projections that feed `down`.

        If `down` has act-order, the channels are taken in that order. Then its input needs no permutation, and its
        groups stay whole.
        """
        channels: range = down.ranges[-1]
        stored = self._read_stored(down)
        if stored is None or stored.groups is None:
            return channels
        # Only a quantized matrix can be read by a list of rows.
        if any(self._read_stored(source) is None for source in sources):
            return channels
        return stored.groups.argsort(stable=True)[channels.start : channels.stop]

    def _bank_for_each_projection(self, experts: Sequence[Sequence[TensorSlice]]) -> list[Bank]:
        banks = []
        for projection in zip(*experts, strict=True):
            banks += self.banks([[expert_slice] for expert_slice in projection])
        return banks

    def _load_stacked(self, slices: Sequence[TensorSlice]) -> list[Weight]:
        weights = (self._load(matrix) for matrix in slices)
        return [_join_any(list(run)) for _, run in itertools.groupby(weights, key=_layout_and_order)]

    def _load(self, matrix: TensorSlice) -> Weight:
        """Loads one slice, whose bytes are not counted until the caller keeps it."""
        weight = self._load_quantized(matrix, self._read_stored(matrix))
        return self._weights.scratch(matrix) if weight is None else weight

    def _read_stored(self, matrix: TensorSlice) -> Stored | None:
        """Describes the matrix's tensors if the checkpoint holds it quantized, and returns None otherwise."""
        if not self._quantization:
            return None
        scheme = self._quantization.stored_scheme(matrix.name.removesuffix(".weight"))
        source = self._weights.source
        if scheme and scheme.reader and isinstance(source, SafetensorsSource):
            return read(source.module(matrix), scheme)
        return None

    def _load_quantized(self, matrix: TensorSlice, stored: Stored | None, name: str | None = None) -> Weight | None:
        """Repacks `stored`, or else quantizes the dense matrix. Returns None if the matrix is to stay dense."""
        weights = self._weights
        rows, columns = matrix.ranges[-2:]
        module_name = name or matrix.name.removesuffix(".weight")
        scheme = self._quantization.scheme(module_name) if self._quantization else None
        from_checkpoint = isinstance(weights.source, SafetensorsSource)

        if from_checkpoint and weights.device.type == "meta":  # A dry run only checks names and shapes.
            if stored is None:
                return None
            return torch.empty(len(rows), len(columns), device="meta", dtype=weights.dtype)
        if stored is None:
            # A scheme with a reader is the checkpoint's own, so its tool chose to leave this matrix dense.
            left_dense = scheme is not None and from_checkpoint and bool(scheme.reader)
            if scheme is None or left_dense:
                return None
        if not len(rows):  # A vocabulary can run out before the last rank.
            return torch.empty(0, len(columns), device=weights.device, dtype=weights.dtype)

        num_inputs = matrix.shape[-1]
        rows_at_once = max(1, _AT_ONCE // num_inputs // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        pieces = []
        for start in range(0, len(rows), rows_at_once):
            piece_rows = rows[start : start + rows_at_once]
            if stored:
                pieces.append(pack(stored, piece_rows, columns, weights.device, weights.dtype))
            elif scheme:
                # Whole rows are quantized, so that the scales do not depend on how the columns are sharded.
                whole_rows = matrix._replace(ranges=(*matrix.ranges[:-2], piece_rows, range(num_inputs)))
                quantized = quantize(weights.scratch(whole_rows), scheme, weights.dtype)
                pieces.append(pack(quantized, range(len(piece_rows)), columns, weights.device, weights.dtype))
        weight = pieces[0] if len(pieces) == 1 else join(pieces)
        return replace(weight, activations=weight.activations and weight.code in weights.eight_bit)


def _stacked_shape(slices: Sequence[TensorSlice]) -> tuple[int, int]:
    num_rows = sum(len(matrix.ranges[-2]) for matrix in slices)
    num_columns = len(slices[0].ranges[-1])
    return num_rows, num_columns


def _layout_and_order(weight: Weight) -> object:
    """Returns a value to compare: the rows of weights for which it is equal can be concatenated."""
    order = weight.order if isinstance(weight, QuantizedMatrix) else None
    if order is None or order.is_meta:
        return layout_of(weight), None
    return layout_of(weight), order.tolist()


def _join_any(pieces: list[Any], bank: bool = False) -> Weight:
    """Like `join`, for pieces that are all quantized or all dense."""
    if isinstance(pieces[0], QuantizedMatrix):
        return join(pieces, bank)
    return torch.stack(pieces) if bank else torch.cat(pieces)
