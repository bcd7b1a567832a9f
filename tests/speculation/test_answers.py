"""Answers with each drafter equal those without, greedy and seeded, under every feature of the engine."""

import pytest

from support.engines import cpu_llm
from support.layouts import layout, slow
from support.oracle import assert_greedy
from support.speculation import (
    WRITERS,
    answers,
    assert_accepted_and_rejected,
    assert_same_answers,
    recording_acceptance,
)

SMALL = dict(dtype="float32", page_size=16, kv_cache_tokens=112, max_num_batched_tokens=32, max_num_seqs=8)


@pytest.mark.parametrize(
    ("method", "family", "ranks", "options"),
    [
        ("ngram", "mistral", "", {}),
        ("draft_model", "gpt_oss", "", {}),
        ("eagle3", "qwen3", "", dict(host_cache_gib=0.01)),
        ("mtp", "deepseek_v3", "", {}),
        ("mtp", "qwen3_5_text", "", {}),
        slow("ngram", "qwen3_next", "pp3", {}),
        slow("draft_model", "qwen3_moe", "dp2 pp2", {}),
        slow("draft_model", "llama", "tp2 on", dict(quantization="int8")),
        slow("eagle3", "qwen3", "tp2 pp2", {}),
        slow("mtp", "deepseek_v3", "tp2 dp2 ep", {}),
        slow("mtp", "qwen3_5_moe_text", "pp2", dict(steps_in_flight=1)),
    ],
)
def test_answers_are_those_without_speculation(tmp_path, method, family, ranks, options):
    target, config = WRITERS[method](tmp_path, family)
    options = SMALL | options
    with cpu_llm(target, speculative_config=dict(method="none"), **options) as llm:
        expected = answers(llm)
    config |= dict(num_speculative_tokens=3, adaptive=False)
    with (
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
