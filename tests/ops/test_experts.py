import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import DeepseekV3Config, Qwen3MoeConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from hocket import ops
from support.ops import both_ways, triton_kernels
from support.rows import few
from support.tensors import DEVICE, GPU, assert_close, every_dtype, ints, on_gpu, randn

HALF = torch.bfloat16 if GPU else torch.float32


def in_steps(x, gate_up, down, weights, experts):
    rows, counts, places = ops.moe_permute(x, experts, down.shape[0])
    rows = ops.grouped_gemm(ops.grouped_gemm(rows, gate_up, counts, gate="silu"), down, counts)
    return ops.moe_combine(rows, places, weights)


@every_dtype
@few(6, on_gpu=2)
@given(st.integers(1, 5), st.integers(4, 70), st.integers(1, 4), st.booleans(), st.sampled_from(["softmax", "sigmoid"]))
def test_routes_match_torch(dtype, tokens, count, top_k, normalize, scoring):
    logits = (torch.rand(count, tokens, device=DEVICE).argsort(0).T / 16 - 2).to(dtype)  # without ties
    best, expected = (logits.float().softmax(1) if scoring == "softmax" else logits.float().sigmoid()).cpu().topk(top_k)
    for weights, experts in both_ways(ops.moe_route, logits, top_k, scoring=scoring, normalize=normalize):
        assert experts.dtype == torch.int32 and experts.tolist() == expected.tolist()
        assert_close(weights.cpu(), best / best.sum(1, keepdim=True) if normalize else best, torch.float32)


@every_dtype
@few(6, on_gpu=2)
@given(st.integers(1, 9), st.integers(8, 1100), st.integers(1, 6), st.integers(1, 3))
@example(5, 1040, 6, 3)
def test_permuting_sorts_by_expert_and_combining_undoes_it(dtype, tokens, hidden, count, top_k):
    x, weights = randn(hidden, tokens, dtype=dtype).T, torch.rand(tokens, top_k, device=DEVICE)
    experts = torch.rand(tokens, count + 2, device=DEVICE).argsort()[:, :top_k] - 1  # Some name no expert.
    pairs = [(experts.cpu() == expert).nonzero() for expert in range(count)]
    order, live = torch.cat(pairs), (experts >= 0) & (experts < count)
    for rows, counts, places in both_ways(ops.moe_permute, x, experts, count):
        assert counts.tolist() == list(map(len, pairs))
        assert torch.equal(rows[: len(order)].cpu(), x.cpu()[order[:, 0]])
        assert places.cpu()[*order.T].tolist() == list(range(len(order))) and (places.cpu()[~live.cpu()] == -1).all()
    rows[len(order) :] = torch.nan
    for got in both_ways(ops.moe_combine, rows.to(DEVICE), places.to(DEVICE), weights):
        assert_close(got.cpu(), (x.float() * (weights * live).sum(1, keepdim=True)).cpu(), dtype)


@every_dtype
@few(6, on_gpu=2)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.integers(16, 70), st.integers(8, 70), st.booleans())
@example([70, 0, 3], 16, 48, True)
def test_a_grouped_gemm_matches_a_linear_for_each_run(dtype, counts, outputs, inputs, gated):
    x, weight = (
        randn(sum(counts) + 2, inputs, dtype=dtype),
        randn(len(counts), 2 * outputs, inputs, dtype=dtype, scale=0.2),
    )
    bias, runs = randn(*weight.shape[:2], dtype=dtype), x[:-2].float().split(counts)
    expected = torch.cat(list(map(F.linear, runs, weight.float(), bias.float()))).cpu()
    expected = F.gelu(expected[:, :outputs]) * expected[:, outputs:] if gated else expected
    for got in both_ways(ops.grouped_gemm, x, weight, ints(counts), bias, gate="gelu" if gated else None):
        assert_close(got[:-2].cpu().reshape(1, -1), expected.reshape(1, -1), dtype)


def test_counts_and_places_that_are_too_large_stay_within_the_rows():
    x, weight = torch.ones(20, 16, device=DEVICE), torch.ones(2, 16, 16, device=DEVICE)
    x[3:] = torch.nan
    for got in both_ways(ops.grouped_gemm, x[:3], weight, ints([2, 900])):
        assert got.unique().tolist() == [16]
    for got in both_ways(ops.moe_combine, x[:3], ints([[2, 3]]), x[:1, :2]):
        assert got.unique().tolist() == [1]


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(("tokens", "hidden"), [(3, 32), on_gpu(700, 512)])
@torch.no_grad()
def test_a_layer_in_steps_or_whole_matches_transformers(sigmoid, tokens, hidden):
    sizes = dict(hidden_size=hidden, moe_intermediate_size=hidden // 2, num_experts_per_tok=3, norm_topk_prob=True)
    if sigmoid:
        config = DeepseekV3Config(**sizes, n_routed_experts=12, n_group=4, topk_group=2, routed_scaling_factor=1.0)
    else:
        config = Qwen3MoeConfig(**sizes, num_experts=6)
    config._experts_implementation = "eager"
    block, x = (DeepseekV3MoE if sigmoid else Qwen3MoeSparseMoeBlock)(config), torch.randn(tokens, hidden).to(HALF)
    for values in block.state_dict().values():
        values.copy_((torch.randn(values.shape) * hidden**-0.5).to(HALF))
    expected, logits = block(x.float()[None])[0], F.linear(x.float(), block.gate.weight)
    options = dict(normalize=True)
    if sigmoid:
        expected -= block.shared_experts(x.float())
        options |= dict(scoring="sigmoid", bias=block.gate.e_score_correction_bias.to(DEVICE), groups=4, top_groups=2)
    given = [each.to(DEVICE, HALF) for each in (x, block.experts.gate_up_proj, block.experts.down_proj)]
    for layer in in_steps, ops.fused_moe:

        def run(logits, *given, layer=layer, **options):
            return layer(*given, *ops.moe_route(logits, 3, **options))

        for got in both_ways(run, logits.to(DEVICE), *given, **options):
            assert_close(got.cpu(), expected, HALF)


@pytest.mark.parametrize("layer", [in_steps, ops.fused_moe])
def test_quantized_experts_match_torch_on_their_values(layer):
    stacks = [
        [ops.QuantizedWeight.from_dense(randn(rows, 64, dtype=HALF, scale=0.1), "int4") for _ in range(2)]
        for rows in (128, 64)
    ]
    gate_up, down = (torch.stack([ops.dequantize_weight(w.to("cpu")).float() for w in stack]) for stack in stacks)
    x, weights, experts = randn(3, 64, dtype=HALF), torch.rand(3, 1, device=DEVICE), [1, 0, 1]
    gates, ups = (gate_up[experts] @ x.cpu().float()[:, :, None]).chunk(2, 1)
    with triton_kernels():
        got = layer(x, *map(ops.QuantizedWeight.stack, stacks), weights, ints(experts)[:, None])
    assert_close(got.cpu(), (down[experts] @ (F.silu(gates) * ups))[:, :, 0] * weights.cpu(), HALF)


@pytest.mark.parametrize("layer", [in_steps, ops.fused_moe])
def test_a_layer_traces_and_takes_no_tokens(layer):
    gate_up, down = randn(4, 64, 32, dtype=HALF), ops.QuantizedWeight.from_dense(randn(4, 32, 32, dtype=HALF), "fp8")

    def run(x):
        return layer(x, gate_up, down, *ops.moe_route(x[:, :4], 2))

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(x := randn(3, 32, dtype=HALF)), run(x))
    with triton_kernels():
        assert run(x[:0]).shape == (0, 32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, w: ops.moe_route(x, 7), ValueError, "top_k must be from 1 to 6"),
        (lambda x, w: ops.moe_route(x, 4, groups=2), ValueError, "top_k must be from 1 to 3"),
        (lambda x, w: ops.moe_route(x, 1, groups=4), ValueError, "groups must split 6"),
        (lambda x, w: ops.moe_route(x, 1, bias=x[0]), ValueError, "scoring must be 'sigmoid'"),
        (lambda x, w: ops.moe_permute(x, x, 2), TypeError, "experts must be torch.int32"),
        (lambda x, w: ops.grouped_gemm(x, w, x[0].int()), ValueError, r"weight must be \[6, outputs, 6\]"),
        (lambda x, w: ops.grouped_gemm(x, w.mT, x[:, 0].int()), ValueError, "weight must have stride 1"),
        (lambda x, w: ops.moe_combine(x, x.int(), x.T), ValueError, r"weights must be \[2, 6\]"),
        (lambda x, w: ops.fused_moe(x, w, w, x, x.int()), ValueError, r"gate_up must be \[2, 12, 6\]"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(2, 6), torch.ones(2, 6, 6))
