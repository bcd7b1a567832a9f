"""Loads a layer's router and a rank's routed experts, in whichever of the family's spellings the checkpoint has."""

from typing import NamedTuple

import torch
from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.moe.experts import Experts
from hocket.kernels.moe.routing import RoutingRule
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.moe import ExpertNames, MoESpec
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.loading.formats.stored import Indices
from hocket.workers.loading.weights import TensorSlice


def load_experts(spec: MoESpec, load: ParameterLoader, shard: Shard) -> Experts:
    names = _stored_spelling(spec, load)
    slices = _ExpertSlices(spec, names, load.prefix)
    # With GPTQ's act-order, each expert has its own order of intermediate channels.
    own = shard.expert_inner
    channels = {
        expert: load.matrices.channels(slices.down(expert, own), *slices.gate_up(expert, own))
        for expert in shard.experts
    }

    router_weight = load.small_matrix(spec.router(names))
    correction_bias = spec.correction_bias(names)
    rule = RoutingRule(load.tensor(correction_bias) if correction_bias else None, spec.groups, spec.top_groups)
    router_bias = spec.router_bias(names)
    router = Linear(router_weight, load.tensor(router_bias) if router_bias else None, float32=True)
    gate_up_bias = _gate_up_biases(spec, load, shard) if spec.bias else None
    down_bias = _down_biases(spec, load, shard) if spec.bias else None

    # Gates and ups make one bank of weights, or two if they are quantized in different ways.
    gate_up, *separate_up = load.matrices.banks([slices.gate_up(expert, rows) for expert, rows in channels.items()])
    (down,) = load.matrices.banks([[slices.down(expert, columns)] for expert, columns in channels.items()])
    return Experts(
        router=router,
        gate_up=gate_up,
        up=separate_up[0] if separate_up else None,
        down=down,
        routed=shard.routed,
        top_k=spec.top_k,
        normalize=spec.normalize,
        gate=load.shape.gate,
        scale=load.shape.residual_scale * spec.scale,
        load=torch.zeros(spec.count, dtype=torch.int64, device=load.weights.device),
        choice=rule,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    )


def _stored_spelling(spec: MoESpec, load: ParameterLoader) -> ExpertNames:
    """If the checkpoint has none of the spellings, loading the first one reports what is missing."""
    for names in spec.spellings:
        if load.weights.source.has_matrix(load.prefix + names.gate.format(0)):
            return names
    return spec.spellings[0]


class _ExpertSlices(NamedTuple):
    """Finds one expert's weights among a layer's stored tensors."""

    spec: MoESpec
    names: ExpertNames
    prefix: str

    def gate_up(self, expert: int, rows: Indices) -> list[TensorSlice]:
        size = self.spec.intermediate_size
        hidden = self.spec.hidden_size
        if self.names.up:
            names = (self.names.gate, self.names.up)
            return [self._slice(name, expert, (size, hidden), rows, range(hidden)) for name in names]
        up_rows = range(size + rows.start, size + rows.stop) if isinstance(rows, range) else size + rows
        return [self._slice(self.names.gate, expert, (2 * size, hidden), own, range(hidden)) for own in (rows, up_rows)]

    def down(self, expert: int, columns: Indices) -> TensorSlice:
        hidden = self.spec.hidden_size
        return self._slice(self.names.down, expert, (hidden, self.spec.intermediate_size), range(hidden), columns)

    def _slice(self, name: str, expert: int, shape: tuple[int, int], rows: Indices, columns: Indices) -> TensorSlice:
        if "{}" in name:
            return TensorSlice(self.prefix + name.format(expert), shape, (rows, columns))
        return TensorSlice(self.prefix + name, (self.spec.count, *shape), (range(expert, expert + 1), rows, columns))


def _gate_up_biases(spec: MoESpec, load: ParameterLoader, shard: Shard) -> Tensor:
    """[held experts, 2 * held channels]. Experts' biases are always stored stacked."""
    gate, up, _ = spec.expert_matrices(shard)
    stored_shape = (spec.count, spec.intermediate_size)
    slices = [
        TensorSlice(f"{load.prefix}{matrix.name}.bias", stored_shape, (range(expert, expert + 1), shard.expert_inner))
        for expert in shard.experts
        for matrix in (gate, up)
    ]
    return load.weights.tensor((len(shard.experts), gate.outputs + up.outputs), *slices)


def _down_biases(spec: MoESpec, load: ParameterLoader, shard: Shard) -> Tensor:
    """[held experts, hidden]. A bias must count once, so a rank without an expert's first channel holds zeros."""
    _, _, down = spec.expert_matrices(shard)
    loaded_experts = shard.experts if down.columns.start == 0 else range(0)
    biases = TensorSlice(f"{load.prefix}{down.name}.bias", (spec.count, spec.hidden_size), (loaded_experts,))
    return load.weights.tensor((len(shard.experts), spec.hidden_size), biases)
