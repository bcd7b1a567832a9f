"""The pieces that models are made of. Each names the slice of the checkpoint that a rank holds of it."""

import functools

import torch
from torch import Tensor

from hocket.kernels.gemm.linear import Linear, Stack
from hocket.kernels.norm import Norm
from hocket.kernels.quant.matrix import Weight
from hocket.runtime.model.shape import ModelShape, RopeShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.loading.formats.stored import Indices
from hocket.workers.loading.matrices import Matrices
from hocket.workers.loading.weights import TensorSlice, Weights

Rows = tuple[str, int, Indices]  # a layer's name, its number of outputs, and some of them


def load_norm(weights: Weights, shape: ModelShape, *names: str, size: int | None = None) -> Norm:
    """Several are stacked. Gains with an offset are held in float32, where adding it loses nothing."""
    size = size or shape.hidden_size
    parts = (TensorSlice(f"{name}.weight", (size,)) for name in names)
    gains = weights.tensor((len(names), size), *parts, float32=bool(shape.norm_offset)).squeeze(0)
    return Norm(gains.add_(shape.norm_offset), shape.norm_eps)


def load_norms(weights: Weights, shape: ModelShape, prefix: str) -> list[tuple[Norm, Norm | None]]:
    """For each of a layer's two blocks: the one before it, and any after it."""
    load = functools.partial(load_norm, weights, shape)
    first, second = load(prefix + "input_layernorm"), load(prefix + "post_attention_layernorm")
    if not shape.norms_after:
        return [(first, None), (second, None)]
    return [(first, second), (load(prefix + "pre_feedforward_layernorm"), load(prefix + "post_feedforward_layernorm"))]


def scaled(heads: range, size: int, first: int = 0) -> range:
    """Their channels."""
    return range(first + heads.start * size, first + heads.stop * size)


def load_table(weights: Weights, shape: ModelShape, shard: Shard, name: str, stored: str) -> Weight:
    """The embedding or the head. A tied head that is quantized at load is made from the stored embedding."""
    part = TensorSlice(
        f"{stored}.weight", (shape.vocab_size, shape.hidden_size), (shard.vocabulary, range(shape.hidden_size))
    )
    return Matrices(weights, shape.quantization).table(part, shard.vocabulary_slots, name)


def column_parallel(
    weights: Weights, shape: ModelShape, bias: bool, *stacked: Rows, gate: str | None = None, inputs: int | None = None
) -> Linear | Stack:
    """The rows that this rank holds of several layers, as one."""
    inputs = inputs or shape.hidden_size
    parts = (TensorSlice(f"{name}.weight", (n, inputs), (cut, range(inputs))) for name, n, cut in stacked)
    pieces = Matrices(weights, shape.quantization).stack(*parts)
    sizes, stored = list(map(len, pieces)), (TensorSlice(f"{name}.bias", (n,), (cut,)) for name, n, cut in stacked)
    biases = weights.tensor((sum(sizes),), *stored).split(sizes) if bias else [None] * len(pieces)
    return Linear(pieces[0], biases[0], gate) if len(pieces) == 1 else Stack(list(map(Linear, pieces, biases)), gate)


def row_parallel(weights: Weights, shape: ModelShape, bias: bool, name: str, inputs: int, cut: Indices) -> Linear:
    """A layer whose results the ranks sum. The bias must count once, so all ranks but the first hold zeros."""
    hidden, matrices = shape.hidden_size, Matrices(weights, shape.quantization)
    (weight,) = matrices.stack(TensorSlice(f"{name}.weight", (hidden, inputs), (range(hidden), cut)))
    biases = TensorSlice(f"{name}.bias", (hidden,), (range(0 if cut[0] else hidden),))
    return Linear(weight, weights.tensor((hidden,), biases) if bias else None, scale=shape.residual_scale)


def load_mlp(weights: Weights, shape: ModelShape, inner: int, cut: range, prefix: str) -> tuple[Linear | Stack, Linear]:
    hidden, bias = range(shape.hidden_size), shape.mlp_bias
    gate, up, down = (f"{prefix}{name}_proj" for name in ("gate", "up", "down"))
    sources = (TensorSlice(f"{name}.weight", (inner, shape.hidden_size), (cut, hidden)) for name in (gate, up))
    last = TensorSlice(f"{down}.weight", (shape.hidden_size, inner), (hidden, cut))
    channels = cut if bias else Matrices(weights, shape.quantization).channels(last, *sources)
    gate_up = column_parallel(weights, shape, bias, (gate, inner, channels), (up, inner, channels), gate=shape.gate)
    return gate_up, row_parallel(weights, shape, bias, down, inner, channels)


def rope_angles(rope: RopeShape, positions: int, device: torch.device) -> Tensor:
    """In float32, rounding included, because that is what the models were trained with."""
    exponents = torch.arange(0, rope.size, 2, dtype=torch.float32) / rope.size
    frequencies = (1 / rope.theta**exponents * torch.tensor(rope.slowdowns)).to(device)
    angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * rope.gain
