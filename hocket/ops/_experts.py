"""A mixture of experts, in steps or whole."""

from typing import Literal

import torch
from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.moe.experts import Experts, follow_grouped_routes_torch
from hocket.kernels.moe.grouped_gemm import follow_grouped_routes
from hocket.kernels.moe.routing import Routes, RoutingRule, route, route_torch
from hocket.kernels.standalone.permute import (
    permute,
    permute_torch,
    sorted_gemm,
    sorted_gemm_torch,
    unpermute,
    unpermute_torch,
)
from hocket.ops._checks import INDICES, check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._weights import FlatWeight, QuantizedWeight, flatten

_GATES = "silu", "gelu", "gelu_tanh"


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Returns each token's weights and experts, best first. `bias` is added to the sigmoids only to choose experts."""
    check("logits", logits, ("tokens", "experts"))
    num_experts = logits.shape[1]
    check_choice("scoring", scoring, ("softmax", "sigmoid") if bias is None else ("sigmoid",))
    check("bias", bias, (num_experts,), [torch.float32], beside=logits, dense=1, optional=True)
    groups_too_small = groups > 1 and num_experts < 2 * groups
    if not 1 <= top_groups <= groups or num_experts % groups or groups_too_small:
        raise ValueError(
            f"groups must split {num_experts} experts evenly, in twos or more, and top_groups be some of them."
        )
    num_candidates = num_experts // groups * top_groups
    if not 1 <= top_k <= num_candidates:
        raise ValueError(f"top_k must be from 1 to {num_candidates}, not {top_k}.")
    if scoring == "sigmoid" and bias is None:  # The kernel scores with sigmoids whenever it has a bias.
        bias = logits.new_zeros(num_experts, dtype=torch.float32)
    return _moe_route(logits, top_k, normalize, bias, groups, top_groups)


def _new_routes(logits: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@operator(_new_routes)
def _moe_route(
    logits: Tensor, top_k: int, normalize: bool, bias: Tensor | None, groups: int, top_groups: int
) -> tuple[Tensor, Tensor]:
    if not len(logits):
        return _new_routes(logits, top_k)
    kernel = choose(logits, route, route_torch)
    routes = kernel(
        logits.contiguous(),
        slots=None,
        top_k=top_k,
        normalize=normalize,
        routed=range(logits.shape[1]),
        choice=RoutingRule(bias=bias, groups=groups, top_groups=top_groups),
    )
    return routes.weights, routes.experts


def moe_permute(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each token once for each of its experts.

    Returns the copies sorted by expert, how many each expert has, and the row of each copy.
    """
    check("x", x, ("tokens", "hidden"))
    check("experts", experts, (x.shape[0], "top_k"), INDICES, beside=x)
    if num_experts < 1:
        raise ValueError(f"num_experts must be positive, not {num_experts}.")
    return _moe_permute(x, experts, num_experts)


def _new_permuted(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.new_empty(experts.numel(), x.shape[1])
    counts = x.new_zeros(num_experts, dtype=torch.int32)
    places = x.new_empty(experts.shape, dtype=torch.int32)
    return rows, counts, places


@operator(_new_permuted)
def _moe_permute(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    if not experts.numel():
        return _new_permuted(x, experts, num_experts)
    kernel = choose(x, permute, permute_torch)
    return kernel(x.contiguous(), experts.int().contiguous(), num_experts)


def grouped_gemm(
    x: Tensor, weight: Tensor | QuantizedWeight, counts: Tensor, bias: Tensor | None = None, *, gate: str | None = None
) -> Tensor:
    """Applies each expert's linear layer to its own run of `counts[expert]` rows.

    With a gate, a weight's rows are all gates and then all ups, and the result is `gate(gates) * ups`.
    """
    check("x", x, ("rows", "inputs"))
    check("counts", counts, ("experts",), INDICES, beside=x)
    flat = flatten("weight", weight, (counts.shape[0], "outputs", x.shape[1]), x)
    check("bias", bias, weight.shape[:2], [x.dtype], beside=x, dense=2, optional=True)
    check_choice("gate", gate, (None, *_GATES))
    if 0 in weight.shape or (gate and weight.shape[1] % 2):
        raise ValueError(f"weight must not be empty, and with a gate has an even number of outputs: {weight.shape}.")
    if isinstance(weight, QuantizedWeight) and weight._packed.order is not None:
        raise ValueError("weight is in act-order, which only fused_moe takes.")
    return _grouped_gemm(x, counts, bias, gate, *flat)


def _new_rows(x: Tensor, counts: Tensor, bias: Tensor | None, gate: str | None, data: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], data.shape[1] // (2 if gate else 1))


@operator(_new_rows)
def _grouped_gemm(
    x: Tensor,
    counts: Tensor,
    bias: Tensor | None,
    gate: str | None,
    # The fields of a `FlatWeight`.
    data: Tensor,
    others: list[Tensor | None],
    code: str,
    sizes: list[int],
) -> Tensor:
    if not len(x):
        return _new_rows(x, counts, bias, gate, data)
    weight = FlatWeight(data, others, code, sizes).weight(x.dtype)
    kernel = choose(x, sorted_gemm, sorted_gemm_torch)
    return kernel(x.contiguous(), Linear(weight, bias, gate=gate), counts.int().contiguous())


def moe_combine(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum of the rows of `x` at its places, times its weights."""
    check("x", x, ("rows", "hidden"))
    check("places", places, ("tokens", "top_k"), INDICES, beside=x)
    check("weights", weights, places.shape, beside=x)
    return _moe_combine(x, places, weights)


@operator(lambda x, places, _: x.new_empty(places.shape[0], x.shape[1]))
def _moe_combine(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    if not (x.numel() and places.numel()):
        return x.new_zeros(len(places), x.shape[1])
    kernel = choose(x, unpermute, unpermute_torch)
    return kernel(x.contiguous(), places.contiguous(), weights.contiguous())


def fused_moe(
    x: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    weights: Tensor,
    experts: Tensor,
    *,
    gate: str = "silu",
) -> Tensor:
    """Runs all the steps that follow `moe_route`, without storing the copies of the tokens."""
    check("x", x, ("tokens", "hidden"))
    check("experts", experts, (x.shape[0], "top_k"), INDICES, beside=x)
    check("weights", weights, experts.shape, beside=x)
    flat_down = flatten("down", down, ("experts", x.shape[1], "inner"), x)
    flat_gate_up = flatten("gate_up", gate_up, (down.shape[0], 2 * down.shape[2], x.shape[1]), x)
    check_choice("gate", gate, _GATES)
    if 0 in down.shape:
        raise ValueError(f"down must not be empty. It is {list(down.shape)}.")
    return _fused_moe(x, weights, experts, gate, *flat_gate_up, *flat_down)


@operator(lambda x, *_: x.new_empty(x.shape))
def _fused_moe(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate: str,
    # The fields of the gate-up `FlatWeight`.
    up_data: Tensor,
    up_others: list[Tensor | None],
    up_code: str,
    up_sizes: list[int],
    # The fields of the down `FlatWeight`.
    down_data: Tensor,
    down_others: list[Tensor | None],
    down_code: str,
    down_sizes: list[int],
) -> Tensor:
    if not experts.numel():
        return x.new_zeros(x.shape)
    gate_up = FlatWeight(up_data, up_others, up_code, up_sizes).weight(x.dtype)
    down = FlatWeight(down_data, down_others, down_code, down_sizes).weight(x.dtype)
    layer = Experts(
        router=Linear(down_data),  # The tokens are already routed, so only its number of outputs is read.
        gate_up=[gate_up],
        down=[down],
        routed=range(len(down)),
        top_k=experts.shape[1],
        normalize=False,
        gate=gate,
    )
    routes = Routes(experts=experts.int().contiguous(), weights=weights.contiguous())
    kernel = choose(x, follow_grouped_routes, follow_grouped_routes_torch)
    return kernel(x.contiguous(), layer, routes)
