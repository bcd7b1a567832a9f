"""Sampling options, stops and bad requests, through `LLM`."""

import collections
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from transformers import AutoTokenizer

from hocket import EngineError, RequestError, SamplingParams
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.outputs import join_deltas
from hocket.workers.runners.decoder import DecoderRunner
from support import oracle
from support.checkpoints import BOS, EOS, VOCABULARY, edited
from support.oracle import PRESSURE, assert_greedy, generate, greedy, random_prompts
from support.processes import wait_for
from support.threads import threaded_llm

PROMPT, OTHER = random_prompts(40, 7)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen3")


@pytest.fixture(scope="module")
def llm(model):
    with threaded_llm(model) as llm:
        yield llm


def answer(llm, **settings):
    return generate(llm, [PROMPT], **settings)[0].outputs[0]


def test_text_and_chat_are_tokenized_and_decoded_as_transformers_does(llm, model):
    tokenizer, params = AutoTokenizer.from_pretrained(model), SamplingParams(temperature=0, ignore_eos=True)
    messages = [{"role": "user", "content": "abc 漢"}]
    chat_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, name="bot")["input_ids"]
    chats = llm.chat([messages, messages], params, chat_template_kwargs={"name": "bot"})
    for result, ids in (llm.generate("abc 漢", params)[0], tokenizer("abc 漢").input_ids), (chats[1], chat_ids):
        assert result.prompt_token_ids == ids and ids.count(BOS) == 1
        assert result.outputs[0].token_ids == greedy(model, ids, 16)
        assert result.outputs[0].text == tokenizer.decode(greedy(model, ids, 16), skip_special_tokens=True)


@pytest.mark.parametrize(
    "settings",
    [dict(temperature=1e-4), dict(temperature=1e-30), dict(top_p=1e-4), dict(top_k=1), dict(min_p=1.0)],
    ids=str,
)
def test_extreme_settings_give_the_greedy_tokens_in_half_precision(model, settings):
    with threaded_llm(model, dtype="float16", enable_prefix_caching=False) as llm:
        assert answer(llm, **{"temperature": 1} | settings).token_ids == answer(llm).token_ids


def test_top_k_beyond_the_vocabulary_is_no_limit(llm):
    answers = {tuple(answer(llm, temperature=1, seed=1, top_k=k).token_ids) for k in (0, -1, VOCABULARY, 10**30)}
    assert len(answers) == 1


def test_seeded_choices_differ_from_each_other_and_repeat_whatever_runs_beside_them(llm, model):
    settings = dict(n=4, temperature=1, seed=5, max_tokens=30, frequency_penalty=1.5, repetition_penalty=1.2)
    alone = [choice.token_ids for choice in generate(llm, [PROMPT], **settings)[0].outputs]
    with threaded_llm(model, **PRESSURE) as crowded:
        assert [choice.token_ids for choice in generate(crowded, [OTHER, PROMPT], **settings)[1].outputs] == alone
        assert crowded._frontend.stats.preemptions > 0
    assert len(set(map(tuple, alone))) == 4
    assert answer(llm, temperature=1).token_ids != answer(llm, temperature=1).token_ids


def test_each_choice_runs_to_its_own_end(llm):
    settings = dict(n=3, temperature=1, seed=5, max_tokens=12)
    first, *others = generate(llm, [PROMPT], **settings)[0].outputs
    stopped, *rest = generate(llm, [PROMPT], stop_token_ids=first.token_ids[1:2], **settings)[0].outputs
    assert stopped.token_ids == first.token_ids[:2]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", first.token_ids[1])
    assert rest == others


def test_repetition_penalty_and_bias_match_transformers(llm, model):
    penalized = greedy(model, PROMPT, 60, repetition_penalty=5.0)
    assert answer(llm, repetition_penalty=5, max_tokens=60).token_ids == penalized != greedy(model, PROMPT, 60)
    banned = greedy(model, PROMPT, 1)[0]
    expected = greedy(model, PROMPT, 16, sequence_bias=None, suppress_tokens=(banned,))
    assert answer(llm, logit_bias={banned: -100}).token_ids == expected
    assert answer(llm, logit_bias={77: 100}).token_ids == [77] * 16


def test_presence_and_frequency_penalties_count_only_the_answer(llm, model):
    bias, expected = {PROMPT[3]: 6.0, 9: 6.0}, []
    for _ in range(16):
        scores = oracle.logprobs(model, PROMPT + expected)[-1]
        scores[list(bias)] += 6
        for token, count in collections.Counter(expected).items():
            scores[token] -= 0.5 * count + 1.0
        expected.append(int(scores.argmax()))
    assert answer(llm, logit_bias=bias, frequency_penalty=0.5, presence_penalty=1.0).token_ids == expected
    assert expected != answer(llm, logit_bias=bias).token_ids


def test_min_tokens_holds_back_the_end_and_ignore_eos_passes_it(llm):
    eager = dict(logit_bias={EOS: 100}, ignore_eos=False)
    assert (answer(llm, **eager).token_ids, answer(llm, **eager).finish_reason) == ([EOS], "stop")
    assert answer(llm, min_tokens=5, **eager).token_ids.index(EOS) == 5
    assert answer(llm, logit_bias={EOS: 100}, max_tokens=3, skip_special_tokens=False).text == "</s>" * 3


def test_any_eos_of_the_generation_config_ends_the_answer_and_its_defaults_apply(model, tmp_path):
    changes = dict(eos_token_id=[500, 600], temperature=0.5, top_k=1)
    with threaded_llm(edited(model, tmp_path, "generation_config.json", **changes)) as llm:
        for token in (EOS, 500, 600):
            got = answer(llm, logit_bias={token: 100}, ignore_eos=False)
            assert (got.token_ids, got.text, got.finish_reason, got.stop_reason) == ([token], "", "stop", None)
        assert llm.generate({"prompt_token_ids": PROMPT})[0].outputs[0].token_ids == greedy(model, PROMPT, 16)


def test_a_stop_string_over_three_tokens_is_cut_with_the_late_token_and_sent_if_unfinished(llm):
    words = {token: 100 for token in range(900, 1000)}
    full = answer(llm, logit_bias=words, frequency_penalty=2)
    texts = [llm.get_tokenizer().decode([token]) for token in full.token_ids]
    stop, settings = texts[2][1:] + texts[3] + texts[4][:1], dict(logit_bias=words, frequency_penalty=2, logprobs=0)
    cut = answer(llm, stop=["never", stop], **settings)
    assert (cut.text, cut.finish_reason, cut.stop_reason) == ("".join(texts[:2]) + texts[2][0], "stop", stop)
    assert cut.token_ids == full.token_ids[:5] and len(cut.logprobs) == 5
    short = answer(llm, stop=stop, max_tokens=4, **settings)
    assert (short.text, short.finish_reason) == ("".join(texts[:4]), "length")
    assert answer(llm, stop=stop, min_tokens=6, **settings).text == full.text


@pytest.mark.parametrize("ending", ["length", "stop string", "stop token", "stop string before min_tokens"])
def test_steps_that_pile_up_come_as_one_delta_with_the_same_answer(llm, ending):
    settings = dict(logit_bias=dict.fromkeys(range(900, 1000), 100), frequency_penalty=2, logprobs=1, temperature=0)
    ids, frontend, deltas = answer(llm, **settings).token_ids, llm._frontend, []
    settings |= dict(stop=llm.get_tokenizer().decode(ids[7:9])[1:-1]) if "string" in ending else {}
    settings |= dict(stop_token_ids=ids[8:9]) if "token" in ending.split() else {}
    settings |= dict(min_tokens=11) if "min_tokens" in ending else {}
    expected = answer(llm, **settings)
    assert expected.token_ids == ids[: 9 if ending in ("stop string", "stop token") else 16]
    request = frontend.input_processor.accept({"prompt_token_ids": PROMPT}, SamplingParams(**settings))
    with mock.patch.object(DecoderRunner, "run", autospec=True, side_effect=DecoderRunner.run) as run, frontend.lock:
        frontend.submit([Stream(request, deltas.append)])
        wait_for(lambda: run.call_count >= len(expected.token_ids))
    wait_for(lambda: deltas and deltas[-1].finish_reason)
    assert max(len(delta.token_ids) for delta in deltas) > 2
    assert join_deltas("", None, deltas).outputs == [expected]
    assert deltas[-1].usage.completion_tokens == len(expected.token_ids)


def test_logprobs_are_the_models_own_with_ranks(llm, model):
    got = answer(llm, temperature=1.5, seed=3, logprobs=3, repetition_penalty=1.5)
    expected = oracle.logprobs(model, PROMPT + got.token_ids)[len(PROMPT) - 1 :]
    for entry, token, row in zip(got.logprobs, got.token_ids, expected, strict=False):
        assert list(entry) == list(dict.fromkeys([token, *row.topk(3).indices.tolist()]))
        for candidate, value in entry.items():
            assert value.logprob == pytest.approx(float(row[candidate]), abs=1e-4)
            assert value.rank == (row >= row[candidate]).sum()
            assert value.decoded_token == llm.get_tokenizer().decode([candidate])
    assert got.cumulative_logprob == pytest.approx(float(expected[range(16), got.token_ids].sum()), abs=1e-3)


def test_prompt_logprobs_are_whole_on_a_cached_prompt_and_in_chunks(llm, model):
    (prompt,) = random_prompts(100)
    expected = oracle.logprobs(model, prompt)[range(99), prompt[1:]].tolist()
    with threaded_llm(model, **PRESSURE) as chunking:
        for engine in (llm, llm, chunking, chunking):
            first, *entries = generate(engine, [prompt], prompt_logprobs=1, max_tokens=2, n=2)[0].prompt_logprobs
            got = [entry[token].logprob for entry, token in zip(entries, prompt[1:], strict=True)]
            assert first is None and got == pytest.approx(expected, abs=1e-4)


def test_an_answer_ends_with_the_context(llm):
    for max_tokens in (None, 10**30):
        got = generate(llm, [np.arange(509)], max_tokens=max_tokens, detokenize=False)[0].outputs[0]
        assert (len(got.token_ids), got.finish_reason, got.text) == (3, "length", "")


BAD_SETTINGS = [
    *(dict(n=n) for n in (0, 1.5, 10**6)),
    *(dict(temperature=t) for t in (-1, math.nan, math.inf, "hot", None)),
    *(dict(top_p=p) for p in (0, 1.1)),
    *(dict(logit_bias=bias) for bias in ({-1: 1}, {VOCABULARY: 1}, {1: math.nan}, {"1": 1}, [1])),
    *(dict(stop_token_ids=ids) for ids in ([-1], [VOCABULARY], 5, ["a"])),
    *(dict(stop=stop) for stop in ("", [1], ["a"] * 999, 7)),
    dict(max_tokens=0), dict(min_tokens=17), dict(top_k=-2), dict(min_p=2), dict(seed=2**70), dict(logprobs=999),
    dict(prompt_logprobs=-1), dict(presence_penalty=3), dict(frequency_penalty=-3), dict(repetition_penalty=0),
    dict(stop="a", detokenize=False),
]  # fmt: skip
BAD_PROMPTS = [
    ("", "empty"),
    ({"prompt_token_ids": []}, "empty"),
    ({"prompt_token_ids": [-1]}, "prompt_token_ids holds token id -1"),
    ({"prompt_token_ids": [VOCABULARY]}, "prompt_token_ids holds token id 1003"),
    ({"prompt_token_ids": [1.0]}, "integers"),
    ({"prompt_token_ids": [5] * 512}, "maximum context length is 512 tokens.* 512 tokens"),
    ("z" * 600, "601 tokens"),
    ("z" * 10**7, "maximum context length is 512 tokens.* characters"),
    ("a\ud800", "not valid Unicode"),
    ({"prompt": "a", "messages": []}, "exactly one"),
    ({"prompt": 5}, "must be a string"),
    ([None], "exactly one"),
]


def test_a_bad_request_names_its_field_and_harms_no_neighbour(llm, model):
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(answer, llm, max_tokens=200)
        for settings in BAD_SETTINGS:
            with pytest.raises(RequestError, match=next(iter(settings))):
                answer(llm, **settings)
        for prompt, message in BAD_PROMPTS:
            with pytest.raises(RequestError, match=message):
                llm.generate(prompt)
        with pytest.raises(RequestError, match="2 prompts and 1 sampling_params"):
            llm.generate(["a", "b"], [SamplingParams()])
    assert_greedy(model, PROMPT, neighbour.result().token_ids, 200)


def test_a_closed_engine_says_so(model):
    with threaded_llm(model, skip_tokenizer_init=True) as llm, pytest.raises(RequestError, match="tokenizer"):
        llm.generate("a")
    with pytest.raises(EngineError, match="closed"):
        answer(llm)
