"""Answers with each drafter equal those without, greedy and seeded, under every feature of the engine."""

import itertools
from unittest import mock

import pytest

from hocket.runtime.scheduler.draft_policy import DraftPolicy
from support.collectives import recorded_llm
from support.engines import cpu_llm
from support.layouts import layout, slow
from support.oracle import assert_greedy, generate, random_prompts
from support.speculation import (
    SMALL,
    WRITERS,
    answers,
    assert_accepted_and_rejected,
    assert_same_answers,
    poisoning_caches,
    recording_acceptance,
)


@pytest.mark.parametrize(
    ("method", "family", "ranks", "options"),
    [
        ("ngram", "mistral", "", {}),
        ("eagle3", "qwen3", "", dict(host_cache_gib=0.01)),
        ("mtp", "qwen3_5_text", "", {}),
        slow("draft_model", "gpt_oss", "", {}),
        slow("mtp", "deepseek_v3", "", {}),
        slow("dflash", "qwen3", "", {}),
        slow("dspark", "qwen3", "", {}),
        slow("ngram", "qwen3_next", "pp3", {}),
        slow("draft_model", "qwen3_moe", "dp2 pp2", {}),
        slow("draft_model", "llama", "tp2 on", dict(quantization="int8")),
        slow("eagle3", "qwen3", "tp2 pp2", {}),
        slow("mtp", "deepseek_v3", "tp2 dp2 ep", {}),
        slow("mtp", "qwen3_5_moe_text", "pp2", dict(steps_in_flight=1)),
        slow("dflash", "qwen3", "dp2 pp2", {}),
        slow("dspark", "qwen3", "tp2", {}),
    ],
)
def test_answers_are_those_without_speculation(tmp_path, method, family, ranks, options):
    target, config = WRITERS[method](tmp_path, family)
    options = SMALL | options
    with cpu_llm(target, speculative_config=dict(method="none"), **options) as llm:
        expected = answers(llm)
    config |= dict(num_speculative_tokens=3, adaptive=False)
    with (
        poisoning_caches(),
        recording_acceptance() as record,
        cpu_llm(target, speculative_config=config, **options, **layout(ranks)) as llm,
    ):
        results = answers(llm)
        assert llm._frontend.stats.preemptions > 0 or "dp" in ranks
    assert_same_answers(results, expected)
    assert_accepted_and_rejected(record)
    assert results[1].num_cached_tokens == 64
    if "quantization" not in options:
        assert_greedy(target, results[0].prompt_token_ids, results[0].outputs[0].token_ids, 30)


def test_the_number_of_drafts_may_change_from_step_to_step(tmp_path):
    target, config = WRITERS["mtp"](tmp_path, "qwen3_5_text")
    choices = itertools.cycle([7, 7, 0, 1, 3, 0, 0, 7, 1])
    prompts = random_prompts(5, 19)
    with (
        mock.patch.object(DraftPolicy, "_best_count", lambda *_: next(choices)),
        recording_acceptance() as record,
        cpu_llm(target, speculative_config=config | dict(num_speculative_tokens=7), **SMALL) as llm,
    ):
        results = generate(llm, prompts, max_tokens=30)
    assert {len(call.args[1].drafted) for call in record.call_args_list} == {1, 3, 7}
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(target, prompt, result.outputs[0].token_ids, 30)


@pytest.mark.parametrize(("method", "cached_tokens"), [("eagle3", 16), ("ngram", 32)])
def test_a_page_is_reused_only_before_the_token_that_the_drafter_read_with_it(tmp_path, method, cached_tokens):
    target, config = WRITERS[method](tmp_path, "qwen3")
    (prompt,) = random_prompts(40)
    with cpu_llm(target, speculative_config=config, **SMALL) as llm:
        generate(llm, [prompt], max_tokens=1)
        (forked,) = generate(llm, [[*prompt[:32], prompt[32] + 1]], max_tokens=1)
        (same,) = generate(llm, [prompt[:33]], max_tokens=1)
    assert (forked.num_cached_tokens, same.num_cached_tokens) == (cached_tokens, 32)


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_a_request_may_fill_the_whole_context_and_the_whole_cache(tmp_path, method):
    target, config = WRITERS[method](tmp_path, "qwen3")
    (prompt,) = random_prompts(20)
    options = SMALL | dict(kv_cache_tokens=32, max_model_len=32)
    config |= dict(num_speculative_tokens=15, adaptive=False)
    with recorded_llm(target, speculative_config=config, **options) as (llm, _):  # It plans cascade attention too.
        (result,) = generate(llm, [prompt], max_tokens=12)
    assert_greedy(target, prompt, result.outputs[0].token_ids, 12)
    assert result.outputs[0].num_accepted_draft_tokens > 0


def test_a_quantized_cache_gives_the_answers_that_it_gives_without_a_drafter(tmp_path):
    target, config = WRITERS["eagle3"](tmp_path, "qwen3", head_dim=64)
    results = []
    for speculative_config in (dict(method="none"), config | dict(adaptive=False)):
        with cpu_llm(target, speculative_config=speculative_config, kv_cache_dtype="int8", **SMALL) as llm:
            results.append(generate(llm, random_prompts(5, 19), max_tokens=16, temperature=1.0, seed=0))
    plain, speculative = results
    assert_same_answers(speculative, plain)
    assert 0 < speculative[0].outputs[0].num_accepted_draft_tokens < 11
