import pytest
import torch

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.moe.experts import Experts, experts_torch
from hocket.kernels.moe.gemv import experts_gemv
from hocket.kernels.moe.grouped_gemm import experts_grouped
from hocket.kernels.moe.routing import RoutingRule, group, group_torch, route, route_torch
from hocket.kernels.norm import Norm
from support.tensors import DEVICE, assert_close, every_dtype, exact, ints, on_gpu, randn


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k", "held"), [(128, 8, range(128)), (6, 3, range(2, 5)), (3, 3, range(3))])
def test_routes_match_the_reference_with_ties_and_padding(experts, top_k, held, normalize):
    logits, rows = randn(5, experts, dtype=torch.float32), ints([0, 3, -1, 1, 2])
    logits[1], logits[3] = 0.5, -logits[3].abs()
    got, expected = (kernel(logits, rows, top_k, normalize, held) for kernel in (route, route_torch))
    assert torch.equal(got.experts, expected.experts)
    assert_close(got.weights, expected.weights, torch.float32)


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(256, 8, 4), (15, 3, 2), (160, 1, 1)])
def test_routes_by_group_match_the_reference(experts, groups, top_groups, sigmoid):
    logits, bias = randn(6, experts, dtype=torch.float32), randn(experts, dtype=torch.float32) - 2
    logits[1], choice = 0.5, RoutingRule(bias if sigmoid else None, groups, top_groups)
    got, expected = (
        kernel(logits, ints(range(6)), 6, sigmoid, range(experts), None, choice) for kernel in (route, route_torch)
    )
    assert torch.equal(got.experts, expected.experts)
    assert_close(got.weights, expected.weights, torch.float32)


def test_nan_logits_still_route_to_distinct_experts_that_exist():
    routes = route(torch.full((1, 6), torch.nan, device=DEVICE), ints([0]), 3, True, range(6))
    chosen = [expert for expert in routes.experts[0].tolist() if expert != -1]
    assert len(set(chosen)) == len(chosen) and set(chosen) <= set(range(6))


@pytest.mark.parametrize("tokens", [1, 200, 1500])
def test_groups_match_the_reference(tokens):
    experts = (torch.rand(tokens, 6, device=DEVICE).argsort()[:, :3] - 1).int()
    got, expected = group(experts, 6), group_torch(experts, 6)
    assert torch.equal(got.counts, expected.counts)
    for expert, count in enumerate(expected.counts.tolist()):
        assert torch.equal(got.pairs[expert, :count], expected.pairs[expert, :count])


def check(kernel, tokens, count, held, top_k, hidden, inner, dtype, fused, biased=False):
    router = Linear(randn(count, hidden, dtype=dtype, scale=hidden**-0.5), float32=True)
    gate_up = randn(len(held), 2 * inner, hidden, dtype=dtype, scale=hidden**-0.5)
    down = randn(len(held), hidden, inner, dtype=dtype, scale=inner**-0.5)
    layer = Experts(router, [gate_up], [down], held, top_k, fused, "silu", 0.5)
    if biased:
        biases = randn(len(held), 2 * inner, dtype=dtype, scale=5), randn(len(held), hidden, dtype=dtype, scale=5)
        layer = layer._replace(gate="clamped", gate_up_bias=biases[0], down_bias=biases[1])
    rows = ints(range(tokens))
    rows[1:2] = -1
    # Signs normalize to themselves, so no rounding can send a token to another expert than the reference's.
    arguments = (
        randn(tokens, hidden, dtype=dtype).sign() * 2,
        layer,
        rows,
        Norm(randn(hidden, dtype=dtype), 0.0) if fused else None,
        randn(tokens, hidden, dtype=dtype, scale=0.05) if fused else None,
    )
    logits = (arguments[0].float() / 2 * (arguments[3].weight if fused else 1)) @ router.weight.float().T
    gaps = logits.topk(top_k + 1).values.diff()[:, -1]
    rows[gaps > -1e-4] = -1
    expected = experts_torch(*map(exact, arguments))
    assert expected.abs().sum() > 0
    assert_close(kernel(*arguments), expected, dtype)


@every_dtype
@pytest.mark.parametrize("held", [range(6), range(1, 4)], ids=["whole", "sharded"])
@pytest.mark.parametrize(("kernel", "tokens"), [(experts_gemv, 3), (experts_grouped, 5), (experts_grouped, 140)])
def test_ragged_shapes_match_the_reference(kernel, tokens, held, dtype):
    check(kernel, tokens, 6, held, 3, 40, 20, dtype, fused=len(held) == 6)


@every_dtype
@pytest.mark.parametrize(("kernel", "tokens"), [(experts_gemv, 3), (experts_grouped, 20)])
def test_biases_and_the_clamped_gate_match_the_reference(kernel, tokens, dtype):
    check(kernel, tokens, 6, range(1, 4), 3, 40, 20, dtype, fused=False, biased=True)


@pytest.mark.parametrize(
    ("kernel", "tokens"),
    [on_gpu(experts_gemv, 1), *(on_gpu(experts_grouped, tokens) for tokens in (16, 256, 900, 8192))],
)
def test_real_shapes_match_the_reference(kernel, tokens):
    check(kernel, tokens, 128, range(128), 8, 2048, 768, torch.bfloat16, fused=True)
