"""Loads a rank's slices of the tensors that a spec describes, into the records that the kernels take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hocket.kernels.gemm.linear import Linear, Stack
from hocket.kernels.norm import Norm
from hocket.kernels.quant.matrix import Weight
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.rope import RopeShape
from hocket.runtime.model.specs.tensors import Matrix, SmallTensor, norm_gains
from hocket.workers.loading.formats.stored import Indices
from hocket.workers.loading.matrices import Matrices
from hocket.workers.loading.weights import TensorSlice, Weights


class ParameterLoader:
    """Loads the parameters whose names start with `prefix`, such as those of one layer."""

    def __init__(self, weights: Weights, shape: ModelShape, prefix: str = "") -> None:
        self.weights = weights
        self.shape = shape
        self.prefix = prefix
        self.matrices = Matrices(weights, shape.quantization)

    def within(self, prefix: str) -> "ParameterLoader":
        return ParameterLoader(self.weights, self.shape, self.prefix + prefix)

    def column_parallel(self, *matrices: Matrix, gate: str | None = None) -> Linear | Stack:
        """Fuses matrices that read the same input. It gives a Stack if they are quantized in different ways."""
        slices = [self._slice(matrix, rows, matrix.columns) for matrix in matrices for rows in matrix.rows]
        pieces = self.matrices.stack(*slices)
        biases: Sequence[Tensor | None] = [None] * len(pieces)
        if matrices[0].bias:
            bias_slices = [self._bias_slice(matrix, rows) for matrix in matrices for rows in matrix.rows]
            sizes = [len(piece) for piece in pieces]
            biases = self.weights.tensor((sum(sizes),), *bias_slices).split(sizes)
        return _fused(pieces, biases, gate)

    def unquantized(self, *matrices: Matrix, gate: str | None = None) -> Linear:
        """The same as `column_parallel`, for a model that is never quantized, so that its matrices always fuse."""
        fused = self.column_parallel(*matrices, gate=gate)
        assert isinstance(fused, Linear)
        return fused

    def row_parallel(self, matrix: Matrix, columns: Indices | None = None) -> Linear:
        """A block's last matrix, whose results the tp ranks sum. `columns` replaces the matrix's own."""
        (rows,) = matrix.rows
        (weight,) = self.matrices.stack(self._slice(matrix, rows, matrix.columns if columns is None else columns))
        bias = None
        if matrix.bias:
            # The bias must count once in the sum, so all ranks but the first hold zeros.
            loaded_rows = rows if matrix.columns.start == 0 else range(0)
            bias = self.weights.tensor((len(rows),), self._bias_slice(matrix, loaded_rows))
        return Linear(weight, bias, scale=self.shape.residual_scale)

    def gated_mlp(self, gate: Matrix, up: Matrix, down: Matrix) -> tuple[Linear | Stack, Linear]:
        """The gate and up projections fused, and the down projection."""
        if down.bias:
            return self.column_parallel(gate, up, gate=self.shape.gate), self.row_parallel(down)
        # With GPTQ's act-order, a rank takes its channels in the order of the down projection's groups.
        channels = self.matrices.channels(self._only_slice(down), self._only_slice(gate), self._only_slice(up))
        pieces = self.matrices.stack(self._slice(gate, channels, gate.columns), self._slice(up, channels, up.columns))
        gate_up = _fused(pieces, [None] * len(pieces), self.shape.gate)
        return gate_up, self.row_parallel(down, channels)

    def dequantized(self, matrix: Matrix) -> Tensor:
        return self.matrices.plain(self._only_slice(matrix))

    def small_matrix(self, tensor: SmallTensor) -> Tensor:
        """A matrix that every rank holds whole in the model's dtype, though a checkpoint may have quantized it."""
        everything = tuple(range(size) for size in tensor.stored_shape)
        return self.matrices.plain(TensorSlice(self.prefix + tensor.name, tensor.stored_shape, everything))

    def tensor(self, *tensors: SmallTensor) -> Tensor:
        """Several tensors of one shape are stacked along a new first dimension."""
        slices = []
        for tensor in tensors:
            name = self.prefix + tensor.name
            if tensor.rows is None:
                slices.append(TensorSlice(name, tensor.stored_shape))
            else:
                slices += [TensorSlice(name, tensor.stored_shape, (rows,)) for rows in tensor.rows]
        first = tensors[0]
        shape = first.shape if len(tensors) == 1 else (len(tensors), *first.shape)
        return self.weights.tensor(shape, *slices, float32=self.shape.in_float32(first))

    def norm(self, *gains: SmallTensor, eps: float | None = None) -> Norm:
        return Norm(self.tensor(*gains).add_(self.shape.norm_offset), eps or self.shape.norm_eps)

    def hidden_norm(self, name: str) -> Norm:
        """The RMSNorm of that name, over the whole hidden state."""
        return self.norm(norm_gains(name, self.shape.hidden_size))

    def vocab_table(self, shard: Shard, name: str, stored_as: str | None = None) -> Weight:
        """The embedding or the head. A tied head that is quantized at load is `stored_as` the embedding."""
        stored_shape = (self.shape.vocab_size, self.shape.hidden_size)
        own = (shard.vocabulary, range(self.shape.hidden_size))
        table = TensorSlice(f"{self.prefix}{stored_as or name}.weight", stored_shape, own)
        return self.matrices.table(table, shard.vocabulary_slots, name)

    def _slice(self, matrix: Matrix, rows: Indices, columns: Indices) -> TensorSlice:
        stored_shape = (matrix.stored_outputs, matrix.stored_inputs)
        return TensorSlice(f"{self.prefix}{matrix.name}.weight", stored_shape, (rows, columns))

    def _only_slice(self, matrix: Matrix) -> TensorSlice:
        (rows,) = matrix.rows
        return self._slice(matrix, rows, matrix.columns)

    def _bias_slice(self, matrix: Matrix, rows: range) -> TensorSlice:
        return TensorSlice(f"{self.prefix}{matrix.name}.bias", (matrix.stored_outputs,), (rows,))


def _fused(pieces: list[Weight], biases: Sequence[Tensor | None], gate: str | None) -> Linear | Stack:
    if len(pieces) == 1:
        return Linear(pieces[0], biases[0], gate=gate)
    return Stack([Linear(weight, bias) for weight, bias in zip(pieces, biases, strict=True)], gate)


def rope_angles(rope: RopeShape, positions: int, device: torch.device) -> Tensor:
    """[positions, rope.size]: the cosines, then the sines.

    They are computed in float32, with its rounding, because that is what the models were trained with.
    """
    if device.type == "meta":  # Arithmetic on meta tensors imports torch's compiler, which adds seconds to a start.
        return torch.empty(positions, rope.size, dtype=torch.float32, device=device)
    exponents = torch.arange(0, rope.size, 2, dtype=torch.float32) / rope.size
    frequencies = (1 / rope.theta**exponents * torch.tensor(rope.frequency_scales)).to(device)
    angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * rope.gain
