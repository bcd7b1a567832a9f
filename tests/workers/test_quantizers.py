"""Weights that are quantized as they load, against transformers on weights that plain torch has rounded."""

import json
import math
from unittest import mock

import pytest
import torch

from hocket.kernels.quant.matrix import dense_weight
from hocket.runtime.model.quantization.schemes import AT_LOAD
from hocket.workers.loading import matrices
from hocket.workers.loading.packing import pack
from hocket.workers.loading.quantizers import quantize
from support import oracle
from support.layouts import layout
from support.quantized import FIXTURES, SMALL, assert_gives, logprob_errors, write_rounded
from support.threads import threaded_llm

KINDS = ["fp8", "int8", "int4", "nvfp4", "fp8-residual"]
(PROMPT,) = oracle.random_prompts(20)


@pytest.fixture
def source(tiny):
    """No width is a whole number of groups, or even of chunks."""
    return lambda family: tiny(family, head_dim=32, **(dict(moe_intermediate_size=72) if family == "qwen3_moe" else {}))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("kind", KINDS)
def test_projections_are_rounded_to_the_nearest_code_on_any_number_of_ranks(source, tmp_path, kind, family):
    logprobs = oracle.logprobs(write_rounded(source(family), tmp_path, kind), PROMPT)
    for ranks in (1, 2):
        with threaded_llm(source(family), quantization=kind, tensor_parallel_size=ranks, **SMALL) as llm:
            assert_gives(llm, PROMPT, logprobs)


@pytest.mark.parametrize(
    ("family", "kind", "ranks"),
    [
        ("llama", "int4", "tp2"),
        ("llama", "fp8-residual", "tp1"),
        ("qwen2", "fp8", "tp1"),  # tied
        ("qwen2", "nvfp4", "tp2"),
        ("granitemoe", "int8", "tp2"),  # tied, with stacked experts
        ("granitemoe", "int4", "dp2"),
    ],
)
def test_the_head_is_rounded_on_request_and_an_embedding_tied_to_it_is_not(source, tmp_path, family, kind, ranks):
    logprobs = oracle.logprobs(write_rounded(source(family), tmp_path, kind, head=True), PROMPT)
    with (
        mock.patch.object(matrices, "_AT_ONCE", 1),  # A real head is made in several pieces too.
        threaded_llm(source(family), quantization=kind, quantize_head=True, **layout(ranks), **SMALL) as llm,
    ):
        assert_gives(llm, PROMPT, logprobs)


@pytest.mark.parametrize("kind", ["fp8", "int8", "int4"])
def test_activations_are_rounded_only_on_request_and_only_for_8_bit_weights(source, tmp_path, kind):
    """Rounding them costs about as much as rounding the weights did."""
    model, errors = source("qwen3"), {}
    exact, logprobs = oracle.logprobs(model, PROMPT), oracle.logprobs(write_rounded(model, tmp_path, kind), PROMPT)
    for activations in ("on", "off"):
        with threaded_llm(model, quantization=kind, quantize_activations=activations, **SMALL) as llm:
            errors[activations] = torch.cat(logprob_errors(llm, PROMPT, logprobs)).mean()
    cost = (logprobs - exact).abs().mean()
    assert errors["off"] < 1e-4
    assert errors["on"] < 1e-4 if kind == "int4" else cost / 2 < errors["on"] < 2 * cost


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "error"), [("fp8", 2**-4), ("int8", 1 / 254), ("int4", 1 / 14), ("nvfp4", 0.18), ("fp8-residual", 2**-8)]
)
def test_no_row_is_off_by_over_half_a_step_whatever_its_size_or_sign(kind, error, dtype):
    rows = torch.randn(8, 200) * torch.tensor([0, 1e-3, 1, 1, 1, 1, 1, 1e4])[:, None]
    rows[2], rows[3], rows[4], rows[5, :128], rows[6, 0] = rows[2].abs(), -rows[3].abs(), 0.3, 0, 1e4
    rows = rows.to(dtype)
    packed = pack(quantize(rows, AT_LOAD[kind], dtype), range(8), range(200), rows.device, dtype)
    errors = (dense_weight(packed, torch.float32) - rows).abs().amax(1)
    assert (errors <= 1.001 * error * rows.float().abs().amax(1)).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, "tp1") for name in ("awq", "bnb-nf4-double-moe", "ct-int-mixed", "ct-mxfp4-moe", "mlx-mixed-tied")),
        *((name, "tp2") for name in ("ct-fp8-block-edges", "gptq-v2-act-order-moe", "modelopt-nvfp4-moe")),
    ],
)
def test_dummy_weights_need_only_a_quantized_checkpoints_config(tmp_path, name, options):
    (tmp_path / "config.json").write_bytes((FIXTURES[name] / "config.json").read_bytes())
    with threaded_llm(tmp_path, load_format="dummy", dtype="bfloat16", **layout(options), **SMALL) as llm:
        held = sum(worker.weight_bytes for worker in llm._frontend.ready.workers)
        answer = oracle.generate(llm, [[5, 6, 7]], max_tokens=4, logprobs=0)[0].outputs[0]
    assert held == pytest.approx((FIXTURES[name] / "model.safetensors").stat().st_size, rel=0.15)
    # Nearly uniform, unless the head is the embedding, which then predicts the last token again.
    vocab_size = json.loads((tmp_path / "config.json").read_text())["vocab_size"]
    expected = 0 if "tied" in name else 4 * math.log(1 / vocab_size)
    assert answer.cumulative_logprob == pytest.approx(expected, abs=0.4)
