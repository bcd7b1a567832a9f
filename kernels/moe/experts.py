"""A mixture-of-experts layer: `add_to + scale * sum(weight * expert(norm(x)))` over the experts of this rank.

Its twins are here, and its kernels in `gemv.py` and `grouped_gemm.py`.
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

Bank = list[Weight]  # Runs of experts that are held alike. Unless a checkpoint mixes formats, there is one.


class Experts(NamedTuple):
    router: Linear  # over all experts, with float32 results
    gate_up: Bank  # [held, 2 * inner, hidden], gates first
    down: Bank  # [held, hidden, inner]
    routed: range  # those that it sends tokens to: the held ones, and any that other lanes hold for it
    top_k: int
    normalize: bool  # whether the chosen experts' weights are made to sum to one
    gate: str
    scale: float = 1.0
    load: Tensor | None = None  # [all experts] int64: how many tokens were routed to each
    choice: RoutingRule = PLAIN
    gate_up_bias: Tensor | None = None  # [held, 2 * inner]
    down_bias: Tensor | None = None  # [held, hidden]
    up: Bank | None = None  # Where gates and ups cannot be joined, `gate_up` has only the gates, and no bias.

    @property
    def held(self) -> int:
        return sum(map(len, self.down))

    @property
    def uniform(self) -> bool:
        """Whether all of it lies in two weights."""
        return len(self.gate_up) == len(self.down) == 1 and not self.up

    @property
    def eight_bit_weight(self) -> QuantizedMatrix | None:
        """The weight that reads the layer's input, if the whole layer can take 8-bit activations."""
        able = self.uniform and takes_eight_bits(self.gate_up[0]) and takes_eight_bits(self.down[0])
        return weight if able and isinstance(weight := self.gate_up[0], QuantizedMatrix) else None

    def routes(self, logits: Tensor, rows: Tensor, kernel: Callable[..., Routes] = route) -> Routes:
        return kernel(logits, rows, self.top_k, self.normalize, self.routed, self.load, self.choice)


def experts_torch(
    x: Tensor, layer: Experts, rows: Tensor, before: Norm | QuantizedActivations | None = None, add_to: Tensor | None = None,
    eight_bits: bool = False,
) -> Tensor:  # fmt: skip
    """It rounds each expert's tokens for itself."""
    x = rms_norm_torch(x, before) if isinstance(before, Norm) else x
    routes = layer.routes(linear_torch(x, layer.router), rows, route_torch)
    return follow_grouped_routes_torch(x, layer, routes, add_to, eight_bits)


def follow_grouped_routes_torch(
    x: Tensor, layer: Experts, routes: Routes, add_to: Tensor | None = None, eight_bits: bool = False
) -> Tensor:
    groups, total = group_torch(routes.experts, layer.held), x.new_zeros(x.shape, dtype=torch.float32)
    multiply: Callable[..., Tensor] = eight_bit_gemm_torch if eight_bits and layer.eight_bit_weight else linear_torch
    for expert, count in enumerate(groups.counts.tolist()):
        if count:
            pairs = groups.pairs[expert, :count].long()
            first = Linear(*_expert(layer.gate_up, layer.gate_up_bias, expert), layer.gate)
            if layer.up:
                halves = first.weight, _expert(layer.up, None, expert)[0]
                first = first._replace(weight=torch.cat([dense_weight(half, x.dtype) for half in halves]))
            last = Linear(*_expert(layer.down, layer.down_bias, expert), scale=layer.scale, float32=True)
            result = multiply(multiply(x[pairs // layer.top_k], first), last)
            total.index_add_(0, pairs // layer.top_k, result * routes.weights.flatten()[pairs, None])
    return total.to(x.dtype) if add_to is None else add_to.add_(total)


def _expert(bank: Bank, biases: Tensor | None, index: int) -> tuple[Weight, Tensor | None]:
    bias = None if biases is None else biases[index]
    for run in bank:
        if index < len(run):
            break
        index -= len(run)
    return run[index], bias
