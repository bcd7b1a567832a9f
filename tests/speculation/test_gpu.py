"""Speculation with the compiled kernels, replayed from CUDA graphs."""

from unittest import mock

import pytest

from hocket import LLM
from hocket.workers.runners.proposer import Proposer
from hocket.workers.runners.speculative import SpeculativeRunner
from support.compiles import compiling_nothing
from support.layouts import layout
from support.speculation import (
    SMALL,
    WRITERS,
    answers,
    assert_accepted_and_rejected,
    assert_same_answers,
    poisoning_caches,
    recording_acceptance,
)
from support.threads import threaded_llm

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

FIXED = dict(num_speculative_tokens=3, adaptive=False)


def answers_on_a_cpu(target):
    with threaded_llm(target, device="cpu", speculative_config=dict(method="none"), **SMALL) as llm:
        return answers(llm)


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("ngram", "mistral"),
        ("draft_model", "llama"),
        ("eagle3", "qwen3"),
        ("mtp", "deepseek_v3"),
        ("mtp", "qwen3_5_text"),
        ("dflash", "qwen3"),
        ("dspark", "qwen3"),
    ],
)
def test_float32_answers_are_those_without_speculation_with_all_replayed_and_nothing_compiled(tmp_path, method, family):
    target, config = WRITERS[method](tmp_path, family)
    outside_graphs = AssertionError("a pass ran outside its graph")
    with (
        poisoning_caches(),
        recording_acceptance() as record,
        threaded_llm(target, device="cuda", speculative_config=config | FIXED, **SMALL) as llm,
        mock.patch.object(SpeculativeRunner, "_forward", side_effect=outside_graphs),
        mock.patch.object(SpeculativeRunner, "_verify", side_effect=outside_graphs),
        mock.patch.object(Proposer, "observe", side_effect=outside_graphs),
        mock.patch.object(Proposer, "propose", side_effect=outside_graphs),
        compiling_nothing("cuda"),
    ):
        results = answers(llm)
    assert_same_answers(results, answers_on_a_cpu(target))
    assert_accepted_and_rejected(record)


@pytest.mark.parametrize(("method", "family", "ranks"), [("eagle3", "qwen3", "tp2 pp2"), ("mtp", "deepseek_v3", "dp2")])
def test_so_they_are_on_several_ranks(tmp_path, method, family, ranks):
    target, config = WRITERS[method](tmp_path, family)
    options = dict(device="cuda", launcher="local", **SMALL, **layout(ranks))
    with LLM(target, speculative_config=config | FIXED, **options) as llm:
        results = answers(llm)
    assert_same_answers(results, answers_on_a_cpu(target))
    assert sum(output.num_accepted_draft_tokens for result in results for output in result.outputs) > 10
