"""Whole engines on the checkpoints that each format's own tool wrote, against transformers on the tool's values."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import ConfigError
from hocket.runtime.planning import planner
from hocket.runtime.planning.hardware import PROFILES
from support.checkpoints import edited
from support.engines import cpu_llm
from support.layouts import layout, slow
from support.quantized import FIXTURES, SMALL, assert_gives, expected, logprob_errors
from support.tensors import GPU
from support.threads import threaded_llm

MIXTURES = [name for name in FIXTURES if "moe" in name]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, ranks) for name in FIXTURES for ranks in ("tp1", "tp2")),
        *((name, ranks) for name in MIXTURES for ranks in ("tp2 ep", "dp2 on")),
        # Three ranks cut inside groups and blocks, and leave the last no vocabulary.
        *(slow(name, "tp3 on") for name in FIXTURES),
    ],
)
def test_a_tools_checkpoint_gives_the_logprobs_of_transformers_on_its_values(name, ranks):
    with threaded_llm(FIXTURES[name], **layout(ranks), **SMALL) as llm:
        assert_gives(llm, *expected(name))


def test_both_stages_of_a_pipeline_hold_a_packed_embedding_that_is_tied(tmp_path):
    """The fixture's layer becomes the second. The first is a copy with norms of zero, so it adds nothing."""
    name, first, second = "mlx-mixed-tied", "layers.0.", "layers.1."
    said = json.loads((FIXTURES[name] / "config.json").read_text())["quantization"]
    said |= {key.replace(first, second): value for key, value in said.items()}
    model = edited(FIXTURES[name], tmp_path, drop=["layer_types"], num_hidden_layers=2, quantization=said)
    tensors = load_file(FIXTURES[name] / "model.safetensors")
    tensors |= {key.replace(first, second): tensor.clone() for key, tensor in tensors.items()}
    tensors |= {key: tensor * 0 for key, tensor in tensors.items() if first in key and "layernorm" in key}
    save_file(tensors, model / "model.safetensors")
    with cpu_llm(model, pipeline_parallel_size=2, **SMALL) as llm:
        assert_gives(llm, *expected(name))


@pytest.mark.parametrize(
    ("name", "ranks", "bound"),
    [
        ("ct-int8-smoothquant", "tp2", 0.03),
        ("ct-int8-moe", "dp2", 0.03),
        ("ct-fp8-tensor", "tp1", 0.08),
        ("ct-fp8-block-edges", "tp3", 0.08),
        ("fp8-block-moe", "tp2", 0.08),
    ],
)
def test_8_bit_activations_cost_a_little(name, ranks, bound):
    with threaded_llm(FIXTURES[name], quantize_activations="on", **layout(ranks), **SMALL) as llm:
        together, alone = logprob_errors(llm, *expected(name))
    assert bound / 10 < together.median() < bound and bound / 10 < alone.min() < bound


@pytest.mark.skipif(GPU, reason="on a GPU the kernels are not interpreted")
@pytest.mark.parametrize(
    ("name", "activations", "bound", "gemv_error"),
    [
        ("ct-int8-smoothquant", "on", 0.05, 0),
        slow("awq-moe", "auto", 1e-4, 1e-4),  # with a plain expert
        slow("ct-int-mixed", "auto", 1e-4, 0),
        slow("mlx-mixed-tied", "auto", 1e-4, 5e-4),  # A tied head makes larger logits.
        slow("gptq-act-order", "auto", 1e-4, 0),
        slow("fp8-block-moe", "on", 0.2, 0),
    ],
)
def test_a_gpus_plan_gives_them_in_the_interpreter(name, activations, bound, gemv_error):
    """GEMVs on 4-bit codes round their vector, which costs each product 5e-5 of its size."""
    choose = planner.choose_kernels
    with (
        mock.patch.object(planner, "choose_kernels", lambda shape, _, *rest: choose(shape, PROFILES["h100"], *rest)),
        threaded_llm(FIXTURES[name], quantize_activations=activations, **SMALL) as llm,
    ):
        assert llm._frontend.ready.plan.kernel("packed", 1) == "gemv"
        assert_gives(llm, *expected(name), bound, activations == "on" and name in MIXTURES, gemv_error)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("awq", "model.layers.0.self_attn.v_proj.scales"),
        ("fp8-block-moe", "model.layers.0.mlp.experts.3.down_proj.weight_scale_inv"),
        ("modelopt-nvfp4", "model.layers.0.mlp.up_proj.weight_scale_2"),
        ("mlx-4-moe", "model.layers.0.mlp.switch_mlp.gate_proj.scales"),
        ("ct-int-mixed", "lm_head.weight_scale"),
    ],
)
@pytest.mark.parametrize("missing", [True, False], ids=["missing", "misshapen"])
def test_a_missing_or_misshapen_scale_fails_the_start_by_name(tmp_path, name, tensor, missing):
    model, tensors = shutil.copytree(FIXTURES[name], tmp_path / name), load_file(FIXTURES[name] / "model.safetensors")
    scale = torch.atleast_1d(tensors.pop(tensor))
    save_file(tensors | ({} if missing else {tensor: torch.cat([scale, scale])}), model / "model.safetensors")
    message = f"lacks the tensor {tensor.removesuffix('_inv')}" if missing else f"{tensor} has shape"
    with pytest.raises(ConfigError, match=message):
        threaded_llm(model, **SMALL)


def test_a_scale_beside_a_plain_weight_fails_the_start_by_name(tmp_path):
    """As when codes were widened by a tool that knew nothing of their scales."""
    source, name = FIXTURES["ct-fp8-tensor"], "model.layers.0.mlp.up_proj.weight"
    model, tensors = shutil.copytree(source, tmp_path / "model"), load_file(source / "model.safetensors")
    save_file(tensors | {name: tensors[name].bfloat16()}, model / "model.safetensors")
    with pytest.raises(ConfigError, match=f"holds {name}_scale"):
        threaded_llm(model, **SMALL)
