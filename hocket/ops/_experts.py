"""A mixture of experts, in steps or whole."""

from typing import Literal

import torch
from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.moe.experts import Experts, follow_grouped_routes_torch
from hocket.kernels.moe.grouped_gemm import follow_grouped_routes
from hocket.kernels.moe.routing import Routes, RoutingRule, route, route_torch
from hocket.kernels.standalone import permute as permuting
from hocket.ops._checks import INDICES, check, check_choice
from hocket.ops._operator import choose, operator
from hocket.ops._weights import Flat, QuantizedWeight, flatten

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
    """Each token's weights and experts, best first. `bias` is added to sigmoids for the choice alone."""
    check("logits", logits, ("tokens", "experts"))
    count = logits.shape[1]
    check_choice("scoring", scoring, ("softmax", "sigmoid") if bias is None else ("sigmoid",))
    check("bias", bias, (count,), [torch.float32], beside=logits, dense=1, optional=True)
    if not 1 <= top_groups <= groups or count % groups or (groups > 1 and count < 2 * groups):
        raise ValueError(f"groups must split {count} experts evenly, in twos or more, and top_groups be some of them.")
    if not 1 <= top_k <= count // groups * top_groups:
        raise ValueError(f"top_k must be from 1 to {count // groups * top_groups}, not {top_k}.")
    if scoring == "sigmoid" and bias is None:
        bias = logits.new_zeros(count, dtype=torch.float32)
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
    held, choice = range(logits.shape[1]), RoutingRule(bias, groups, top_groups)
    routes = choose(logits, route, route_torch)(logits.contiguous(), None, top_k, normalize, held, None, choice)
    return routes.weights, routes.experts


def moe_permute(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A copy of each token for each of its experts, sorted by expert; how many each has; and where each copy is."""
    check("x", x, ("tokens", "hidden"))
    check("experts", experts, (x.shape[0], "top_k"), INDICES, beside=x)
    if num_experts < 1:
        raise ValueError(f"num_experts must be positive, not {num_experts}.")
    return _moe_permute(x, experts, num_experts)


def _new_permuted(x: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    counts, places = x.new_zeros(count, dtype=torch.int32), x.new_empty(experts.shape, dtype=torch.int32)
    return x.new_empty(experts.numel(), x.shape[1]), counts, places


@operator(_new_permuted)
def _moe_permute(x: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    if not experts.numel():
        return _new_permuted(x, experts, count)
    return choose(x, permuting.permute, permuting.permute_torch)(x.contiguous(), experts.int().contiguous(), count)


def grouped_gemm(
    x: Tensor, weight: Tensor | QuantizedWeight, counts: Tensor, bias: Tensor | None = None, *, gate: str | None = None
) -> Tensor:
    """A linear layer for each expert, on its own run of `counts[expert]` rows. With a gate, a weight's rows are all
    gates and then all ups, and the result is `gate(gates) * ups`."""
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
    x: Tensor, counts: Tensor, bias: Tensor | None, gate: str | None,
    data: Tensor, others: list[Tensor | None], code: str, sizes: list[int],
) -> Tensor:  # fmt: skip
    if not len(x):
        return _new_rows(x, counts, bias, gate, data)
    bank = Linear(Flat(data, others, code, sizes).weight(x.dtype), bias, gate)
    return choose(x, permuting.sorted_gemm, permuting.sorted_gemm_torch)(
        x.contiguous(), bank, counts.int().contiguous()
    )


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
    kernel = choose(x, permuting.unpermute, permuting.unpermute_torch)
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
    """All that follows `moe_route`, without storing the copies of the tokens."""
    check("x", x, ("tokens", "hidden"))
    check("experts", experts, (x.shape[0], "top_k"), INDICES, beside=x)
    check("weights", weights, experts.shape, beside=x)
    second = flatten("down", down, ("experts", x.shape[1], "inner"), x)
    first = flatten("gate_up", gate_up, (down.shape[0], 2 * down.shape[2], x.shape[1]), x)
    check_choice("gate", gate, _GATES)
    if 0 in down.shape:
        raise ValueError(f"down must not be empty. It is {list(down.shape)}.")
    return _fused_moe(x, weights, experts, gate, *first, *second)


@operator(lambda x, *_: x.new_empty(x.shape))
def _fused_moe(
    x: Tensor, weights: Tensor, experts: Tensor, gate: str,
    up_data: Tensor, up_others: list[Tensor | None], up_code: str, up_sizes: list[int],
    data: Tensor, others: list[Tensor | None], code: str, sizes: list[int],
) -> Tensor:  # fmt: skip
    if not experts.numel():
        return x.new_zeros(x.shape)
    gate_up = Flat(up_data, up_others, up_code, up_sizes).weight(x.dtype)
    down, router = Flat(data, others, code, sizes).weight(x.dtype), Linear(data)  # Only the router's size is read.
    layer = Experts(router, [gate_up], [down], range(len(down)), experts.shape[1], False, gate)
    routes = Routes(experts.int().contiguous(), weights.contiguous())
    return choose(x, follow_grouped_routes, follow_grouped_routes_torch)(x.contiguous(), layer, routes)
