"""A mixture-of-experts layer: `add_to + scale * sum(weight * expert(norm(x)))` over the experts of this rank.

This file has the layer's record and its torch reference. The kernels are in `gemv.py` and `grouped_gemm.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hocket.kernels.gemm.linear import Linear, eight_bit_gemm_torch, linear_torch
from hocket.kernels.moe.routing import PLAIN, Routes, RoutingRule, group_torch, route, route_torch
from hocket.kernels.norm import Norm, rms_norm_torch
from hocket.kernels.quant.activations import QuantizedActivations
from hocket.kernels.quant.matrix import QuantizedMatrix, Weight, dense_weight, takes_eight_bits

# The experts' weights, stacked in runs of one format. Only a checkpoint of mixed formats has several.
Bank = list[Weight]


class Experts(NamedTuple):
    router: Linear  # over all experts, with float32 results
    gate_up: Bank  # [local experts, 2 * intermediate_size, hidden_size], gate rows first
    down: Bank  # [local experts, hidden_size, intermediate_size]
    routed: range  # the experts that this rank sends tokens to: its own, and those of its expert-parallel peers
    top_k: int
    normalize: bool  # whether the chosen experts' weights are made to sum to one
    gate: str
    scale: float = 1.0
    load: Tensor | None = None  # [all experts] int64: how many tokens were routed to each
    choice: RoutingRule = PLAIN
    gate_up_bias: Tensor | None = None  # [local experts, 2 * intermediate_size]
    down_bias: Tensor | None = None  # [local experts, hidden_size]
    up: Bank | None = None  # Where gate and up weights cannot be fused, `gate_up` has only the gates, and no bias.

    @property
    def held(self) -> int:
        """The number of experts on this rank."""
        return sum(len(run) for run in self.down)

    @property
    def uniform(self) -> bool:
        """Whether the whole layer is one fused gate-up weight and one down weight."""
        return len(self.gate_up) == len(self.down) == 1 and not self.up

    @property
    def eight_bit_weight(self) -> QuantizedMatrix | None:
        """The weight that reads the layer's input, if the whole layer can take 8-bit activations."""
        if not self.uniform:
            return None
        gate_up = self.gate_up[0]
        if isinstance(gate_up, QuantizedMatrix) and takes_eight_bits(gate_up) and takes_eight_bits(self.down[0]):
            return gate_up
        return None

    def routes(self, logits: Tensor, slots: Tensor, kernel: Callable[..., Routes] = route) -> Routes:
        """`slots` has each token's request slot, which is negative for padding."""
        return kernel(logits, slots, self.top_k, self.normalize, self.routed, self.load, self.choice)


def experts_torch(
    x: Tensor,
    layer: Experts,
    slots: Tensor,
    before: Norm | QuantizedActivations | None = None,
    add_to: Tensor | None = None,
    eight_bits: bool = False,
) -> Tensor:
    """Activations that are already quantized are ignored, because each expert quantizes its own tokens here."""
    if isinstance(before, Norm):
        x = rms_norm_torch(x, before)
    routes = layer.routes(linear_torch(x, layer.router), slots, route_torch)
    return follow_grouped_routes_torch(x, layer, routes, add_to, eight_bits)


def follow_grouped_routes_torch(
    x: Tensor, layer: Experts, routes: Routes, add_to: Tensor | None = None, eight_bits: bool = False
) -> Tensor:
    groups = group_torch(routes.experts, layer.held)
    total = x.new_zeros(x.shape, dtype=torch.float32)
    multiply: Callable[..., Tensor] = eight_bit_gemm_torch if eight_bits and layer.eight_bit_weight else linear_torch
    for expert, count in enumerate(groups.counts.tolist()):
        if not count:
            continue
        pairs = groups.pairs[expert, :count].long()
        tokens = pairs // layer.top_k
        gate_up, down = _expert_layers(layer, expert, x.dtype)
        result = multiply(multiply(x[tokens], gate_up), down)
        total.index_add_(0, tokens, result * routes.weights.flatten()[pairs, None])
    return total.to(x.dtype) if add_to is None else add_to.add_(total)


def _expert_layers(layer: Experts, expert: int, dtype: torch.dtype) -> tuple[Linear, Linear]:
    """Returns the two dense layers of one expert."""
    gate_up_weight = _expert_weight(layer.gate_up, expert)
    if layer.up:
        up_weight = _expert_weight(layer.up, expert)
        gate_up_weight = torch.cat([dense_weight(gate_up_weight, dtype), dense_weight(up_weight, dtype)])
    gate_up_bias = None if layer.gate_up_bias is None else layer.gate_up_bias[expert]
    down_bias = None if layer.down_bias is None else layer.down_bias[expert]
    gate_up = Linear(gate_up_weight, gate_up_bias, gate=layer.gate)
    down = Linear(_expert_weight(layer.down, expert), down_bias, scale=layer.scale, float32=True)
    return gate_up, down


def _expert_weight(bank: Bank, index: int) -> Weight:
    for run in bank:
        if index < len(run):
            break
        index -= len(run)
    return run[index]
