"""Conversations with a model that has recurrent layers: their answers are transformers', and little is recomputed."""

import itertools
from unittest import mock

import pytest

from hocket.runtime.scheduler.draft_policy import DraftPolicy
from support.drafters import write_mtp
from support.engines import cpu_llm
from support.oracle import assert_greedy, generate, random_prompts

PAGE = 16
OPTIONS = dict(dtype="float32", page_size=PAGE, kv_cache_tokens=2048, max_model_len=256, skip_tokenizer_init=True)


def converse(llm, model, histories, turn, max_tokens):
    """Gives each conversation one more turn. Returns the new histories, and how much of each prompt was cached."""
    questions = random_prompts(*(3 + 5 * user for user in range(len(histories))), seed=turn)
    prompts = [history + question for history, question in zip(histories, questions, strict=True)]
    results = generate(llm, prompts, max_tokens=max_tokens)
    answers = [result.outputs[0].token_ids for result in results]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer, max_tokens)
    histories = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    return histories, [result.num_cached_tokens for result in results]


def test_each_later_turn_computes_its_new_tokens_and_at_most_a_page_more(tiny):
    model = tiny("qwen3_5_text")
    (system,) = random_prompts(2 * PAGE, seed=9)
    with cpu_llm(model, max_num_seqs=5, **OPTIONS) as llm:
        histories, cached = converse(llm, model, [system] * 5, turn=0, max_tokens=20)
        assert cached == [0] + [len(system)] * 4
        for turn in (1, 2):
            longer, cached = converse(llm, model, histories, turn, max_tokens=18)
            assert all(len(history) - count <= PAGE for history, count in zip(histories, cached, strict=True))
            histories = longer


@pytest.mark.slow
def test_turns_resume_from_exact_states_with_a_drafter(tmp_path):
    """The first turn always drafts, the second does in some steps, and the third never does."""
    model, config = write_mtp(tmp_path, "qwen3_5_text")
    config |= dict(num_speculative_tokens=3)
    draft_counts = [[3], [3, 0, 0, 0, 1, 0, 3, 3, 0, 0], [0]]
    histories = random_prompts(20, 30, 25, seed=9)
    with cpu_llm(model, max_num_seqs=3, speculative_config=config, **OPTIONS) as llm:
        for turn, counts in enumerate(draft_counts):
            with mock.patch.object(DraftPolicy, "_best_count", side_effect=itertools.cycle(counts)):
                histories, cached = converse(llm, model, histories, turn, max_tokens=20)
            assert all(cached) or not turn
        _, cached = converse(llm, model, histories, turn=3, max_tokens=2)
    assert all(len(history) - count <= PAGE for history, count in zip(histories, cached, strict=True))
