"""The pieces that models are made of. Each names the slice of the checkpoint that a rank holds of it."""

import torch
from torch import Tensor

from hocket.kernels.experts import Experts
from hocket.kernels.linear import Linear, Stack
from hocket.kernels.norm import Norm
from hocket.kernels.packed import Weight
from hocket.runtime.model.shape import ExpertsShape, ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.formats.stored import Cut
from hocket.workers.matrices import Matrices
from hocket.workers.weights import Part, Weights


def load_norm(weights: Weights, shape: ModelShape, name: str) -> Norm:
    return Norm(weights.tensor((shape.hidden,), Part(f"{name}.weight", (shape.hidden,))), shape.norm_eps)


def load_table(weights: Weights, shape: ModelShape, shard: Shard, name: str, stored: str) -> Weight:
    """The embedding or the head. A tied head that is quantized at load is made from the stored embedding."""
    part = Part(f"{stored}.weight", (shape.vocabulary, shape.hidden), (shard.vocabulary, range(shape.hidden)))
    return Matrices(weights, shape.quantization).table(part, shard.vocabulary_slots, name)


def split_outputs(
    weights: Weights, shape: ModelShape, bias: bool, *stacked: tuple[str, int, Cut], gate: str | None = None
) -> Linear | Stack:
    """Several layers as one, each given as its name, its number of outputs and those that this rank holds."""
    parts = (Part(f"{name}.weight", (n, shape.hidden), (cut, range(shape.hidden))) for name, n, cut in stacked)
    pieces = Matrices(weights, shape.quantization).stack(*parts)
    sizes, stored = list(map(len, pieces)), (Part(f"{name}.bias", (n,), (cut,)) for name, n, cut in stacked)
    biases = weights.tensor((sum(sizes),), *stored).split(sizes) if bias else [None] * len(pieces)
    return Linear(pieces[0], biases[0], gate) if len(pieces) == 1 else Stack(list(map(Linear, pieces, biases)), gate)


def split_inputs(weights: Weights, shape: ModelShape, bias: bool, name: str, inputs: int, cut: Cut) -> Linear:
    """A layer whose results the ranks sum. The bias must count once, so all ranks but the first hold zeros."""
    hidden, matrices = shape.hidden, Matrices(weights, shape.quantization)
    (weight,) = matrices.stack(Part(f"{name}.weight", (hidden, inputs), (range(hidden), cut)))
    biases = Part(f"{name}.bias", (hidden,), (range(0 if cut[0] else hidden),))
    return Linear(weight, weights.tensor((hidden,), biases) if bias else None, scale=shape.residual_scale)


def load_mlp(weights: Weights, shape: ModelShape, cut: range, prefix: str) -> tuple[Linear | Stack, Linear]:
    hidden, inner, bias = range(shape.hidden), shape.inner, shape.mlp_bias
    gate, up, down = (f"{prefix}{name}_proj" for name in ("gate", "up", "down"))
    sources = (Part(f"{name}.weight", (inner, shape.hidden), (cut, hidden)) for name in (gate, up))
    last = Part(f"{down}.weight", (shape.hidden, inner), (hidden, cut))
    channels = cut if bias else Matrices(weights, shape.quantization).channels(last, *sources)
    gate_up = split_outputs(weights, shape, bias, (gate, inner, channels), (up, inner, channels), gate=shape.gate)
    return gate_up, split_inputs(weights, shape, bias, down, inner, channels)


def load_experts(weights: Weights, shape: ModelShape, experts: ExpertsShape, shard: Shard, prefix: str) -> Experts:
    spellings, hidden, inner, count = experts.spellings, shape.hidden, experts.inner, experts.count
    names = next((n for n in spellings if weights.source.has_matrix(prefix + n.gate.format(0))), spellings[0])
    matrices, cut, everything = Matrices(weights, shape.quantization), shard.expert_inner, range(hidden)

    def part(name: str, expert: int, size: tuple[int, int], *cuts: Cut) -> Part:
        if "{}" in name:
            return Part(prefix + name.format(expert), size, cuts)
        return Part(prefix + name, (count, *size), (range(expert, expert + 1), *cuts))

    def gate_up(expert: int, rows: Cut) -> list[Part]:
        if names.up:
            return [part(name, expert, (inner, hidden), rows, everything) for name in (names.gate, names.up)]
        ups = range(inner + rows.start, inner + rows.stop) if isinstance(rows, range) else inner + rows
        return [part(names.gate, expert, (2 * inner, hidden), half, everything) for half in (rows, ups)]

    def down(expert: int, columns: Cut) -> Part:
        return part(names.down, expert, (hidden, inner), everything, columns)

    channels = {e: matrices.channels(down(e, cut), *gate_up(e, cut)) for e in shard.experts}
    router = matrices.plain(Part(prefix + names.router, (count, hidden), (range(count), everything)))
    return Experts(
        router=Linear(router, float32=True),
        gate_up=matrices.bank([gate_up(*each) for each in channels.items()]),
        down=matrices.bank([[down(*each)] for each in channels.items()]),
        routed=shard.routed,
        top_k=experts.top_k,
        normalize=experts.normalize,
        gate=shape.gate,
        scale=shape.residual_scale,
        load=torch.zeros(count, dtype=torch.int64, device=weights.device),
    )


def rope_angles(shape: ModelShape, positions: int, device: torch.device) -> Tensor:
    """In float32, rounding included, because that is what the models were trained with."""
    exponents = torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size
    frequencies = (1 / shape.rope.theta**exponents * torch.tensor(shape.rope.slowdowns)).to(device)
    angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * shape.rope.gain
