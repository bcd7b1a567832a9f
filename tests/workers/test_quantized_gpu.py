"""Whole engines on quantized weights in 16 bits. The CPU's cases show that rounding alone stays within each bound."""

from unittest import mock

import pytest
import torch

from hocket.runtime.planning import planner
from support import oracle
from support.layouts import DEVICES
from support.quantized import FIXTURES, SMALL, assert_gives, expected, write_rounded
from support.threads import threaded_llm

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]

# Three or four times the worst position on a CPU. Logprobs spread by about 1, which is what a misread matrix costs.
BOUNDS = {"float16": 0.005, "bfloat16": 0.04, "int8": 0.08, "fp8": 0.25}


@pytest.mark.parametrize(
    ("name", "dtype", "activations", "bound"),
    [
        ("ct-int8-smoothquant", "bfloat16", "on", BOUNDS["int8"]),
        ("ct-int8-moe", "float16", "auto", BOUNDS["int8"]),
        ("fp8-block-moe", "bfloat16", "on", BOUNDS["fp8"]),
        ("fp8-block-moe", "float16", "off", BOUNDS["float16"]),
        ("ct-fp8-tensor", "bfloat16", "auto", BOUNDS["fp8"]),  # biases, and a plain v_proj
        ("gptq-act-order", "bfloat16", "auto", BOUNDS["bfloat16"]),
        ("gptq-v2-act-order-moe", "float16", "auto", BOUNDS["float16"]),
        ("awq-moe", "float16", "auto", BOUNDS["float16"]),  # with a plain expert
        ("ct-nvfp4", "bfloat16", "auto", BOUNDS["bfloat16"]),
        ("ct-mxfp4-moe", "bfloat16", "auto", BOUNDS["bfloat16"]),
        ("bnb-nf4-double-moe", "float16", "auto", BOUNDS["float16"]),
        ("mlx-mixed-tied", "float16", "auto", 5 * BOUNDS["float16"]),  # A tied head makes larger logits.
        ("ct-int-mixed", "bfloat16", "auto", BOUNDS["bfloat16"]),
    ],
)
def test_a_tools_checkpoint_stays_near_its_float32_logprobs(device, name, dtype, activations, bound):
    activations = "on" if (device, activations) == ("cpu", "auto") else activations  # There, auto rounds none.
    with threaded_llm(FIXTURES[name], device=device, dtype=dtype, quantize_activations=activations, **SMALL) as llm:
        assert bool(llm._frontend.ready.workers[0].graphs) == (device == "cuda")
        assert_gives(llm, *expected(name), bound, rerouted="moe" in name)


@pytest.mark.parametrize(
    ("name", "bound"), [("awq", "float16"), ("ct-w4a16-act-order", "float16"), ("ct-fp8-tensor", "fp8")]
)
def test_so_it_does_with_the_kernels_for_the_longest_steps(device, name, bound):
    choose = planner.choose_kernels

    def for_long_steps(*arguments):
        return {role: choices[-1:] for role, choices in choose(*arguments).items()}

    with (
        mock.patch.object(planner, "choose_kernels", for_long_steps),
        threaded_llm(FIXTURES[name], device=device, dtype="float16", **SMALL) as llm,
    ):
        assert_gives(llm, *expected(name), BOUNDS[bound])


@pytest.mark.parametrize(
    ("family", "kind", "head", "bound"),
    [  # Of 16-bit weights, some lie halfway between two codes. Either is right, and the coarser the codes the dearer.
        ("qwen3", "fp8", True, 0.03),
        ("qwen3_moe", "int8", False, 0.015),
        ("qwen3_moe", "int4", True, 0.03),
        ("qwen3", "nvfp4", True, 0.09),
        ("qwen3", "fp8-residual", False, 0.015),
    ],
)
def test_weights_quantized_at_load_are_those_that_torch_rounds(tiny, tmp_path, device, family, kind, head, bound):
    sizes = dict(vocab_size=64, hidden_size=128, intermediate_size=384, head_dim=64, num_hidden_layers=1)
    source = tiny(family, **sizes, **(dict(moe_intermediate_size=128) if "moe" in family else {}))
    (prompt,) = oracle.random_prompts(20, vocabulary=64)
    logprobs = oracle.logprobs(write_rounded(source, tmp_path, kind, head, torch.float16), prompt)
    options = dict(quantization=kind, quantize_head=head, quantize_activations="off")
    with threaded_llm(source, device=device, dtype="float16", **options, **SMALL) as llm:
        assert llm._frontend.ready.workers[0].weight_bytes < 0.42 * (source / "model.safetensors").stat().st_size
        assert_gives(llm, prompt, logprobs, bound, rerouted="moe" in family)
