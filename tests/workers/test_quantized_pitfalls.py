"""Checkpoints of two layers, made here of random codes, that have the traits which other runtimes have misread."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support import oracle
from support.checkpoints import edited
from support.quantized import SMALL, TABLES, assert_gives, is_projection, rounded
from support.threads import threaded_llm

SIZES = dict(vocab_size=64, hidden_size=128, intermediate_size=384, head_dim=64, num_hidden_layers=2)
FAMILIES = {
    "llama": dict(num_attention_heads=6, num_key_value_heads=2, hidden_size=384),  # with biases
    "qwen3": {},
    "qwen3_moe": dict(num_experts=4, moe_intermediate_size=384),  # whose second layer is dense
}
SCALES = dict(q_proj=2, k_proj=0.5, gate_proj=2)  # against 1 for the others


def words(codes, order=range(8)):
    """Eight nibbles of each row to an int32."""
    return sum(codes[:, source::8] << 4 * place for place, source in enumerate(order)).int().contiguous()


def fp8(outputs, inputs, size):
    codes = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
    return dict(weight=codes, weight_scale=torch.tensor(size)), codes.float() * size


def nvfp4(outputs, inputs, size):
    codes, scales = (
        torch.randint(16, (outputs, inputs)),
        (torch.rand(outputs, inputs // 16) / 2).to(torch.float8_e4m3fn),
    )
    values = torch.tensor(TABLES["e2m1"])[codes]
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    tensors = dict(weight=packed, weight_scale=scales, weight_scale_2=torch.tensor(size))
    return tensors, values * scales.float().repeat_interleave(16, 1) * size


def integers(outputs, size, groups):
    """Codes, zeros and scales, with the outputs last; and the weight."""
    codes, zeros = torch.randint(16, (len(groups), outputs)), torch.randint(6, 10, (len(groups) // 128, outputs))
    scales = ((0.5 + torch.rand(zeros.shape)) * size / 5).half()
    return codes, zeros, scales, ((codes - zeros[groups]) * scales[groups].float()).T


def awq(outputs, inputs, size):
    codes, zeros, scales, values = integers(outputs, size, torch.arange(inputs) // 128)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return dict(qweight=words(codes, order), qzeros=words(zeros, order), scales=scales), values


def gptq(outputs, inputs, size, order=torch.arange):
    groups = order(inputs) // 128
    codes, zeros, scales, values = integers(outputs, size, groups)
    return dict(qweight=words(codes.T).T, qzeros=words(zeros - 1), scales=scales, g_idx=groups.int()), values


def act_order(outputs, inputs, size):
    """Each matrix has an order of its own, where the tools' fixtures give one to all that read the same input."""
    return gptq(outputs, inputs, size, torch.randperm)


CONFIGS = {
    fp8: dict(quant_method="fp8"),
    nvfp4: dict(quant_method="modelopt", quant_algo="NVFP4"),
    awq: dict(quant_method="awq", bits=4, group_size=128, zero_point=True),
    gptq: dict(quant_method="gptq", bits=4, group_size=128, sym=False),
    act_order: dict(quant_method="gptq", bits=4, group_size=128, sym=False, desc_act=True),
}


def logprobs_with_fp8_activations(folder, prompt, modules):
    """What transformers gives if each of these modules rounds every token of its input to FP8."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name in modules:
        model.get_submodule(name).register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], "fp8"))
    with torch.no_grad():
        return model(torch.tensor([prompt])).logits[0].log_softmax(-1)


@pytest.fixture
def check(tiny, tmp_path):
    """Compares an engine with transformers on each matrix's own values. Those that match `plain` are in bfloat16."""

    def check(family, write, ranks=1, plain="^$", activations="auto", **config):
        source, stored, dense = tiny(family, **SIZES | FAMILIES[family]), {}, {}
        for name, tensor in load_file(source / "model.safetensors").items():
            module = name.removesuffix(".weight")
            if is_projection(name, tensor) and not re.search(plain, module):
                size = SCALES.get(module.rpartition(".")[2], 1) * tensor.shape[1] ** -0.5
                tensors, dense[name] = write(*tensor.shape, size)
                stored |= {f"{module}.{suffix}": value for suffix, value in tensors.items()}
            else:
                stored[name] = dense[name] = tensor.bfloat16()
        model = edited(source, tmp_path / "model", quantization_config=CONFIGS[write] | config)
        for folder, tensors in (model, stored), (edited(source, tmp_path / "dense"), dense):
            tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(tensors, folder / "model.safetensors", dict(format="pt"))
        (prompt,) = oracle.random_prompts(20, vocabulary=64)
        if activations == "on":
            quantized = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
            expected = logprobs_with_fp8_activations(tmp_path / "dense", prompt, quantized)
            bounds = dict(tolerance=0.01, rerouted=True)  # An activation near a tie may round the other way.
        else:
            expected = oracle.logprobs(tmp_path / "dense", prompt)
            bounds = {}
        with threaded_llm(model, tensor_parallel_size=ranks, quantize_activations=activations, **SMALL) as llm:
            assert_gives(llm, prompt, expected, **bounds)
            return llm._frontend.ready

    return check


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_act_order_with_a_shuffled_g_idx_matches_the_dequantized_model(check, family, ranks):
    check(family, act_order, ranks)


def test_experts_whose_gates_and_ups_differ_in_order_stay_packed(check, tmp_path):
    (worker,) = check("qwen3_moe", act_order).workers
    stored = load_file(tmp_path / "model/model.safetensors").values()
    assert worker.weight_bytes <= 1.05 * sum(x.nbytes * (1 + (x.dtype == torch.bfloat16)) for x in stored)  # float32


def test_act_order_matches_where_the_mlps_channels_cannot_be_sorted_for_a_plain_gate(check):
    check("qwen3", act_order, 2, plain="gate_proj", dynamic={"-:.*gate_proj": {}})


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("write", [fp8, nvfp4])
def test_fused_matrices_whose_tensor_scales_differ_twofold_match_each_dequantized_alone(check, write, family):
    check(family, write)


@pytest.mark.parametrize(("write", "key"), [(fp8, "ignored_layers"), (awq, "modules_to_not_convert")])
@pytest.mark.parametrize(
    ("listed", "plain"),
    [
        pytest.param("model.layers.1.mlp.gate_proj", r"1\.mlp\.gate_proj", id="full path"),
        pytest.param("k_proj", "k_proj", id="short name"),
        pytest.param("model.layers.0.self_attn.qkv_proj", r"0\.self_attn\.[qkv]_proj", id="fused name"),
        pytest.param("model.layers.1", r"layers\.1\.", id="layer"),
        pytest.param("model.layers.0.mlp.experts.0", r"experts\.0\.", id="expert"),
        pytest.param("experts.2.up_proj", r"experts\.2\.up_proj", id="part of an expert"),
    ],
)
def test_what_is_listed_as_left_in_bfloat16_stays_so_and_is_planned_so(check, write, key, listed, plain):
    ready = check("qwen3_moe", write, 2, plain, **{key: [listed]})
    assert [worker.weight_bytes for worker in ready.workers] == [rank.weights for rank in ready.plan.memory]


def test_a_plain_gate_reaches_a_down_that_takes_8_bit_activations(check):
    check("qwen3", fp8, plain="gate_proj", activations="on", ignored_layers=["gate_proj"])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("write", [awq, gptq])
def test_384_channels_in_groups_of_128_match_on_two_ranks(check, write, family):
    """Llama's heads are cut at 192, inside a group."""
    check(family, write, 2)
