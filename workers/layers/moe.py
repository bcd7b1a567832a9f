"""A mixture of experts, and any shared expert beside it."""

import torch
from msgspec.structs import astuple
from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.moe.experts import Experts
from hocket.kernels.moe.routing import RoutingRule
from hocket.kernels.norm import Norm
from hocket.runtime.model.shape import ExpertsShape, ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.layers.parameters import load_mlp
from hocket.workers.layers.residual import Residual, SharedExpertWeights
from hocket.workers.loading.formats.stored import Indices
from hocket.workers.loading.matrices import Matrices
from hocket.workers.loading.weights import TensorSlice, Weights


class MoE:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, prefix: str) -> None:
        assert shape.experts
        self.experts, self.shared = _load_experts(weights, shape, shape.experts, shard, prefix), None
        if shared := shape.experts.shared:
            name, hidden = f"{prefix}mlp.{shared.name}", shape.hidden_size
            gate = TensorSlice(f"{name}_gate.weight", (1, hidden), (range(1), range(hidden)))
            self.shared = SharedExpertWeights(
                *load_mlp(weights, shape, shared.intermediate_size, shard.shared_inner, name + "."),
                Linear(Matrices(weights, shape.quantization).plain(gate)) if shared.gated else None,
            )

    def __call__(self, x: Residual, norm: Norm, after: Norm | None) -> None:
        assert after is None
        x.add_experts(norm, self.experts, self.shared)


def _load_experts(weights: Weights, shape: ModelShape, experts: ExpertsShape, shard: Shard, prefix: str) -> Experts:
    spellings, hidden, inner, count = experts.spellings, shape.hidden_size, experts.intermediate_size, experts.count
    names = next((n for n in spellings if weights.source.has_matrix(prefix + n.gate.format(0))), spellings[0])
    matrices, cut, everything = Matrices(weights, shape.quantization), shard.expert_inner, range(hidden)

    def part(name: str, expert: int, size: tuple[int, int], *cuts: Indices) -> TensorSlice:
        if "{}" in name:
            return TensorSlice(prefix + name.format(expert), size, cuts)
        return TensorSlice(prefix + name, (count, *size), (range(expert, expert + 1), *cuts))

    def gate_up(expert: int, rows: Indices) -> list[TensorSlice]:
        if names.up:
            return [part(name, expert, (inner, hidden), rows, everything) for name in (names.gate, names.up)]
        ups = range(inner + rows.start, inner + rows.stop) if isinstance(rows, range) else inner + rows
        return [part(names.gate, expert, (2 * inner, hidden), half, everything) for half in (rows, ups)]

    def down(expert: int, columns: Indices) -> TensorSlice:
        return part(names.down, expert, (hidden, inner), everything, columns)

    channels = {e: matrices.channels(down(e, cut), *gate_up(e, cut)) for e in shard.experts}
    router = matrices.plain(TensorSlice(prefix + names.router, (count, hidden), (range(count), everything)))
    module = prefix + names.router.removesuffix(".weight")
    stored = TensorSlice(f"{module}.e_score_correction_bias", (count,))
    correction_bias = weights.tensor((count,), stored, float32=True) if experts.sigmoid else None
    router_bias, gate_up_bias, down_bias = (
        _load_biases(weights, shape, experts, shard, prefix) if experts.bias else (None, None, None)
    )
    first, *ups = matrices.banks([gate_up(*each) for each in channels.items()])
    return Experts(
        router=Linear(router, router_bias, float32=True),
        gate_up=first,
        up=ups[0] if ups else None,
        down=matrices.banks([[down(*each)] for each in channels.items()])[0],
        routed=shard.routed,
        top_k=experts.top_k,
        normalize=experts.normalize,
        gate=shape.gate,
        scale=shape.residual_scale * experts.scale,
        load=torch.zeros(count, dtype=torch.int64, device=weights.device),
        choice=RoutingRule(correction_bias, experts.groups, experts.top_groups),
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    )


def _load_biases(
    weights: Weights, shape: ModelShape, experts: ExpertsShape, shard: Shard, prefix: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Of stacked experts. The last must count once, so a rank without an expert's first channel holds zeros."""
    count, held, cut, hidden = experts.count, shard.experts, shard.expert_inner, shape.hidden_size
    router, gate, up, down = (f"{prefix}{name}".replace(".weight", ".bias") for name in astuple(experts.spellings[0]))
    halves = (
        TensorSlice(name, (count, experts.intermediate_size), (range(e, e + 1), cut))
        for e in held
        for name in (gate, up)
    )
    return (
        weights.tensor((count,), TensorSlice(router, (count,))),
        weights.tensor((len(held), 2 * len(cut)), *halves),
        weights.tensor((len(held), hidden), TensorSlice(down, (count, hidden), (range(0) if cut.start else held,))),
    )
