"""What is particular to some families: other parts in their checkpoints, their formats, and their states."""

import logging
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hocket import ConfigError
from hocket.workers.kv_cache.recurrent_states import States
from support import oracle
from support.cache import logprobs_through
from support.checkpoints import edited
from support.layouts import DEVICES, layout, slow
from support.oracle import PRESSURE, assert_matches, generate, random_prompts
from support.threads import threaded_llm


def rewritten(source, folder, change, **config):
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    save_file(change(tensors), edited(source, folder, **config) / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("gemma3", "gemma3_text", dict(num_hidden_layers=1, num_attention_heads=1, image_size=16, patch_size=1)),
        ("qwen3_5_moe", "qwen3_5_moe_text", dict(depth=1, num_heads=1, out_hidden_size=64)),
    ],
)
def test_a_model_with_a_vision_tower_runs_its_text_model_and_says_so(tiny, tmp_path, caplog, kind, text, vision):
    alone, vision = AutoModelForCausalLM.from_pretrained(tiny(text)), vision | dict(hidden_size=8, intermediate_size=8)
    config = AutoConfig.for_model(kind, text_config=alone.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(alone.model.state_dict())
    whole.lm_head.load_state_dict(alone.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    with caplog.at_level(logging.WARNING), threaded_llm(tmp_path, skip_tokenizer_init=True) as llm:
        assert_matches(llm, tiny(text), random_prompts(30), 3)
    assert "Only the text model is loaded, without the checkpoint's vision tower." in caplog.text


@pytest.mark.parametrize(("family", "name"), [("deepseek_v3", "model.layers.2.eh_proj"), ("qwen3_next", "mtp.fc")])
def test_draft_layers_are_left_out_and_a_layer_beyond_them_is_refused(tiny, tmp_path, caplog, family, name):
    model = rewritten(tiny(family), tmp_path / "a", lambda tensors: tensors | {f"{name}.weight": torch.ones(2)})
    with caplog.at_level(logging.WARNING), threaded_llm(model, skip_tokenizer_init=True) as llm:
        assert_matches(llm, tiny(family), random_prompts(9), 2)
    assert "without the checkpoint's draft layers" in caplog.text
    model = rewritten(model, tmp_path / "b", lambda tensors: tensors | {"model.layers.3.enorm.weight": torch.ones(2)})
    with pytest.raises(ConfigError, match=r"holds model\.layers\.3"):
        threaded_llm(model, skip_tokenizer_init=True)


def test_gemmas_older_spelling_of_its_two_ropes_gives_the_same(tiny, tmp_path):
    old = dict(rope_theta=1e5, rope_local_base_freq=500, rope_scaling=dict(rope_type="linear", factor=8.0))
    model = edited(
        tiny("gemma3_text"), tmp_path, drop=["rope_parameters", "layer_types"], sliding_window_pattern=2, **old
    )
    with threaded_llm(model, skip_tokenizer_init=True) as llm:
        assert_matches(llm, tiny("gemma3_text"), random_prompts(60), 2)


@pytest.mark.parametrize(
    ("name", "device"), [("tp2", "cpu"), slow("dp2 ep", "cpu"), pytest.param("", "cuda", marks=DEVICES[1].marks)]
)
def test_mxfp4_experts_are_those_that_transformers_unpacks(tiny, tmp_path, name, device):
    source, packed, unpacked = tiny("gpt_oss", intermediate_size=96), {}, {}
    for key, weight in load_file(source / "model.safetensors").items():
        if key.endswith("_proj"):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
            packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            unpacked[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    plain = rewritten(source, tmp_path / "plain", lambda tensors: tensors | unpacked)
    model = rewritten(
        source, tmp_path / "packed", lambda tensors: {k: x for k, x in tensors.items() if k not in unpacked} | packed,
        quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"]),
    )  # fmt: skip
    with threaded_llm(model, device=device, skip_tokenizer_init=True, **PRESSURE, **layout(name)) as llm:
        assert "MXFP4" in llm._frontend.checkpoint.shape.quantization.name
        assert_matches(llm, plain, random_prompts(40, 3), 5, tolerance=2e-4 if device == "cpu" else 5e-3)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        (
            "deepseek_v3",
            dict(kv_lora_rank=256, q_lora_rank=160, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128),
        ),
        slow("qwen3_next", dict(head_dim=128, linear_key_head_dim=64, linear_value_head_dim=64)),
    ],
    ids=["deepseek_v3", "qwen3_next"],
)
def test_block_fp8_with_blocks_cut_short_matches_its_values_on_two_ranks(tiny, tmp_path, family, sizes):
    inners = dict(intermediate_size=192, moe_intermediate_size=160, shared_expert_intermediate_size=160)
    source, stored, values = tiny(family, **sizes | inners), {}, {}
    for key, weight in load_file(source / "model.safetensors").items():
        if "proj" in key and "in_proj_ba" not in key:
            (rows, columns), name = weight.shape, key.removesuffix(".weight")
            scales = torch.rand(-(-rows // 128), -(-columns // 128)) / 200 + 1e-3
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
            codes = (weight / spread / 2).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored |= {key: codes, f"{name}.weight_scale_inv": scales}
            values[key] = codes.float() * spread
    method = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
    model = rewritten(source, tmp_path / "fp8", lambda tensors: tensors | stored, quantization_config=method)
    plain = rewritten(source, tmp_path / "plain", lambda tensors: tensors | values)
    with threaded_llm(model, skip_tokenizer_init=True, **layout("tp2 ep")) as llm:
        assert_matches(llm, plain, random_prompts(30), 4, tolerance=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_snapshot_makes_a_prefix_hit_until_newer_ones_push_it_out(tiny, device):
    """All slots start as NaN. There are 20 snapshots, and pages to spare."""
    model, start = tiny("qwen3_5_text"), States.__init__

    def poisoned(self, *arguments, **keywords):
        start(self, *arguments, **keywords)
        for tensor in self.tensors:
            tensor.fill_(torch.nan)

    first, tail, *others = random_prompts(50, 20, *[17] * 20)
    with (
        mock.patch.object(States, "__init__", poisoned),
        threaded_llm(model, device=device, **PRESSURE | dict(kv_cache_tokens=1024)) as llm,
    ):
        results = [assert_matches(llm, model, [prompt], 3)[0] for prompt in (first, first + tail, first + tail)]
        generate(llm, others, max_tokens=1)
        results += assert_matches(llm, model, [first], 3)
    assert [result.num_cached_tokens for result in results] == [0, 48, 64, 0]


def scored(model, prompt, **options):
    with threaded_llm(model, skip_tokenizer_init=True, **PRESSURE, **options) as llm:
        entries = generate(llm, [prompt], max_tokens=1, prompt_logprobs=0)[0].prompt_logprobs[1:]
    return torch.tensor([entry[token].logprob for entry, token in zip(entries, prompt[1:], strict=True)])


@pytest.mark.parametrize(
    ("family", "sizes", "cache"),
    [
        ("deepseek_v3", dict(kv_lora_rank=64), "int8"),
        slow("deepseek_v2", dict(kv_lora_rank=64), "fp8"),
        ("gpt_oss", dict(head_dim=64), "int8"),
        slow("qwen3_5_text", dict(head_dim=64), "int8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("device", DEVICES)
def test_an_8_bit_cache_stays_near(tiny, family, sizes, cache, device):
    model, (prompt,) = tiny(family, **sizes), random_prompts(60)
    expected = oracle.logprobs(model, prompt)[range(59), prompt[1:]]
    error = (scored(model, prompt, device=device, kv_cache_dtype=cache) - expected).abs().median()
    assert 1e-4 < error < dict(int8=0.015, fp8=0.05)[cache]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_gemma_loses_to_an_8_bit_cache_what_it_does_in_transformers(tiny, device):
    """Its norms after attention magnify the rounding, whoever does it."""
    model, (prompt,) = tiny("gemma3_text", head_dim=64, query_pre_attn_scalar=1024), random_prompts(60)
    exact, theirs = (
        logprobs[range(59), prompt[1:]]
        for logprobs in (oracle.logprobs(model, prompt), logprobs_through(model, prompt, ["int8 int8"] * 2, 64))
    )
    plain, rotated = (scored(model, prompt, device=device, kv_cache_dtype="int8", rotate_keys=r) for r in (False, True))
    loss = (theirs - exact).abs().median()
    assert (plain - theirs).abs().median() < loss / 10 and 1e-4 < (rotated - exact).abs().median() < 2 * loss


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("deepseek_v3", dict(n_group=5), {}, "n_group and topk_group"),
        ("deepseek_v3", dict(scoring_func="softmax"), {}, "scoring_func"),
        ("deepseek_v3", dict(kv_lora_rank=1024), {}, "kv_lora_rank of at most 512"),
        ("deepseek_v3", dict(kv_lora_rank=64), dict(kv_cache_dtype="int4"), "may be fp8 or int8"),
        ("gpt_oss", dict(swiglu_limit=5), {}, "swiglu_limit"),
        ("gemma3_text", dict(final_logit_softcapping=30.0), {}, "final_logit_softcapping"),
        ("qwen3_next", dict(layer_types=["mamba"] * 3), {}, "'mamba'"),
        ("qwen3_next", dict(layer_types=["linear_attention"] * 3), {}, "at least one layer"),
        ("qwen3_next", {}, dict(tensor_parallel_size=4), "3 key heads"),
        ("llama", dict(partial_rotary_factor=0.5), {}, "partial_rotary_factor"),
    ],
    ids=str,
)
def test_a_variant_that_would_run_wrongly_is_refused_by_name(tiny, tmp_path, family, changes, options, message):
    with pytest.raises(ConfigError, match=message):
        threaded_llm(edited(tiny(family), tmp_path, **changes), **options)
