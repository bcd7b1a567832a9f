"""Whole engines, against transformers in float32."""

from unittest import mock

import pytest
import torch

from hocket.runtime.planning import planner
from hocket.runtime.planning.hardware import PROFILES
from hocket.workers.runners import decoder as runner
from support import oracle
from support.checkpoints import BEYOND_PLAIN, FAMILIES, edited
from support.layouts import layout, slow
from support.oracle import PRESSURE, assert_matches, assert_matches_under_pressure, generate, random_prompts
from support.tensors import GPU
from support.threads import threaded_llm


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_with_chunked_prefill_prefix_hits_and_preemption(tiny, family):
    with threaded_llm(tiny(family), **PRESSURE) as llm:
        assert_matches_under_pressure(llm, tiny(family))


@pytest.mark.parametrize("name", ["tp2", "dp2 on"])
@pytest.mark.parametrize("family", [*BEYOND_PLAIN[:1], *map(slow, BEYOND_PLAIN[1:])])
def test_so_they_do_on_two_ranks(tiny, family, name):
    """With several dp ranks, any experts are spread over them."""
    with threaded_llm(tiny(family), skip_tokenizer_init=True, **PRESSURE, **layout(name)) as llm:
        assert_matches_under_pressure(llm, tiny(family))


@pytest.mark.parametrize(
    "options", [dict(), dict(steps_in_flight=1), dict(enable_prefix_caching=False), dict(max_num_seqs=1)], ids=str
)
def test_scheduling_options_change_no_token(tiny, options):
    with threaded_llm(tiny(), **options) as llm:
        prompts = random_prompts(1, 16, 17, 90)
        assert_matches(llm, tiny(), prompts, 20)
        cached = assert_matches(llm, tiny(), prompts, 20)[-1].num_cached_tokens
        assert cached == (80 if options.get("enable_prefix_caching", True) else 0)


@pytest.mark.skipif(GPU, reason="on a GPU the kernels are not interpreted")
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", *map(slow, ("deepseek_v3", "gpt_oss", "qwen3_5_moe_text"))])
def test_a_gpus_plan_matches_in_the_interpreter_with_padded_steps(tiny, family):
    choose, load = planner.choose_kernels, runner.Batcher.load
    with (
        mock.patch.object(planner, "choose_kernels", lambda shape, _, *rest: choose(shape, PROFILES["h100"], *rest)),
        mock.patch.object(runner.Batcher, "load", lambda self, plan, for_graph: load(self, plan, True)),
        threaded_llm(tiny(family, vocab_size=64), max_num_batched_tokens=32, max_num_seqs=4) as llm,
    ):
        assert llm._frontend.ready.plan.kernels["dense"][0].kernel == "gemv"
        assert_matches(llm, tiny(family, vocab_size=64), random_prompts(3, 2, 35, vocabulary=64), 3)


def test_a_cache_full_of_nan_changes_nothing(tiny):
    allocate = runner.DecoderRunner.allocate_cache

    def poisoned(self, pages):
        allocate(self, pages)
        for tensor in self.cache.tensors:
            tensor.fill_(torch.nan)

    with mock.patch.object(runner.DecoderRunner, "allocate_cache", poisoned), threaded_llm(tiny(), **PRESSURE) as llm:
        assert_matches(llm, tiny(), random_prompts(5, 19), 6)


SCALINGS = {
    "linear": dict(factor=4.0),
    "llama3": dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    "yarn": dict(factor=4.0, original_max_position_embeddings=128),
    "yarn-tuned": dict(
        factor=4.0, original_max_position_embeddings=128, beta_fast=8, mscale=1.0, mscale_all_dim=0.5, truncate=False
    ),
}


@pytest.mark.parametrize("spelling", ["type", "rope_type", "both", "rope_parameters"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_scaling_matches_at_long_positions_however_it_is_spelled(tiny, tmp_path, scaling, spelling):
    kind, settings = scaling.split("-")[0], SCALINGS[scaling]
    model = source = tiny("qwen3", rope_parameters=dict(rope_type=kind, rope_theta=5000.0, **settings))
    if spelling != "rope_parameters":
        names = dict.fromkeys(["type", "rope_type"] if spelling == "both" else [spelling], kind)
        model = edited(source, tmp_path, drop=["rope_parameters"], rope_theta=5000, rope_scaling=settings | names)
    with threaded_llm(model) as llm:
        assert_matches(llm, source, random_prompts(400), 3, tolerance=1e-3)


def test_rope_theta_counts_at_the_top_level_and_nested(tiny, tmp_path):
    source = tiny(rope_parameters=dict(rope_type="default", rope_theta=1e6))
    for model in source, edited(source, tmp_path, drop=["rope_parameters"], rope_theta=1000000, rope_scaling=None):
        with threaded_llm(model) as llm:
            assert_matches(llm, source, random_prompts(100), 3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", dict(save=(("max_shard_size", "100KB"),))),
        ("llama", dict(hidden_act="gelu_pytorch_tanh")),
        ("qwen3", dict(attention_bias=True, use_sliding_window=True, sliding_window=9, max_window_layers=1)),
        ("qwen3_moe", dict(norm_topk_prob=True, decoder_sparse_step=3, use_sliding_window=True, sliding_window=9)),
        *((family, dict(save=(("save_original_format", False),))) for family in ("qwen3_moe", "mixtral", "granitemoe")),
    ],
    ids=str,
)
def test_other_layouts_and_settings_match(tiny, family, changes):
    with threaded_llm(tiny(family, **changes)) as llm:
        assert_matches(llm, tiny(family, **changes), random_prompts(30), 5)


def test_a_prefix_longer_than_the_window_is_reused_after_some_eviction(tiny):
    prompt, other = random_prompts(90, 50)
    with threaded_llm(tiny("qwen2"), **PRESSURE) as llm:
        generate(llm, [prompt, other], max_tokens=1)
        assert 21 < assert_matches(llm, tiny("qwen2"), [prompt], 8)[0].num_cached_tokens < 80


@pytest.mark.parametrize("dtype", ["bfloat16", "half", torch.bfloat16], ids=str)
def test_half_precision_stays_near(tiny, dtype):
    (prompt,) = random_prompts(40)
    with threaded_llm(tiny("mistral"), dtype=dtype) as llm:
        entries = generate(llm, [prompt], max_tokens=1, prompt_logprobs=0)[0].prompt_logprobs
    expected = oracle.logprobs(tiny("mistral"), prompt)
    errors = [abs(entries[i][prompt[i]].logprob - expected[i - 1, prompt[i]]) for i in range(1, 40)]
    assert 1e-5 < sum(errors) / len(errors) < 0.05


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny("qwen3_moe") / "config.json").read_bytes())
    with threaded_llm(tmp_path, load_format="dummy", skip_tokenizer_init=True) as llm:
        answer = generate(llm, random_prompts(9), max_tokens=4, logprobs=0)[0].outputs[0]
    assert answer.text == "" and answer.cumulative_logprob == pytest.approx(-4 * 6.91, abs=0.4)  # nearly uniform
