"""`LLM` as vLLM's users call it, and `AsyncLLM`."""

import asyncio
import contextlib
import copy
import pickle
from unittest import mock

import pytest
from transformers import AutoTokenizer

from hocket import AsyncLLM, EngineError, RequestError, SamplingParams, TextPrompt, TokensPrompt
from hocket.runtime.rpc import wire
from support.http import LEGACY_COMPLETIONS, MODEL, http_server
from support.threads import threaded_llm, wait_until_idle

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
CHAT = [{"role": "user", "content": "a bad cab"}]


def async_llm_of(llm):
    with mock.patch("hocket.launch.async_llm.LLM", return_value=llm):
        return AsyncLLM("already started")


@pytest.fixture(scope="module")
def llm(tiny):
    with threaded_llm(tiny()) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny())


def test_a_change_is_checked_and_a_clone_is_independent():
    params = SamplingParams(stop="a", logit_bias={1: 2})
    for other in (params.clone(), copy.deepcopy(params), pickle.loads(pickle.dumps(params))):
        assert other == params
        other.stop.append("b")
        other.logit_bias[3] = 4
        other.max_tokens = 99
    assert (params.stop, params.logit_bias, params.max_tokens) == (["a"], {1: 2}, 16)
    with pytest.raises(RequestError, match="temperature must be"):
        params.temperature = -1
    with pytest.raises(RequestError, match="bad_words is not supported"):
        params.bad_words = ["a"]
    with pytest.raises(AttributeError, match="max_token"):
        params.max_token = 5
    assert params.temperature == 1


def test_fields_that_must_agree_are_checked_when_they_are_used(llm):
    params = SamplingParams()
    params.min_tokens = 17
    with pytest.raises(RequestError, match="min_tokens"):
        llm.generate("a", params)
    params.max_tokens = 17
    params.stop.append(5)
    with pytest.raises(RequestError, match="stop takes"):
        llm.generate("a", params)


def test_a_change_does_not_reach_a_running_request(llm):
    expected = llm.generate("a bad cab", GREEDY)[0].outputs
    params = GREEDY.clone()
    submit = llm._frontend.submit

    def change_and_submit(streams):
        params.detokenize = False
        return submit(streams)

    with mock.patch.object(llm._frontend, "submit", change_and_submit):
        assert llm.generate("a bad cab", params)[0].outputs == expected


def test_lm_evals_calls_work_as_they_are(llm):
    scoring = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    generating = SamplingParams(
        max_tokens=4, stop=["</s>"], temperature=0.0, skip_special_tokens=False, spaces_between_special_tokens=False
    )
    prompts = [TokensPrompt(prompt_token_ids=[5, 6, 7])] * 2
    scored, generated = llm.generate(prompts, sampling_params=[scoring, generating], use_tqdm=False, lora_request=None)
    assert 7 in scored.prompt_logprobs[2]
    assert generated.outputs[0].token_ids[:1] == scored.outputs[0].token_ids


def test_every_form_of_a_prompt_gives_the_same_tokens(llm, tokenizer):
    ids = tokenizer.encode("a bad cab")
    results = llm.generate(
        [TextPrompt(prompt="a bad cab"), ids, TokensPrompt(prompt_token_ids=ids, prompt="x")], GREEDY
    )
    results += llm.generate(ids, GREEDY)
    assert [result.prompt_token_ids for result in results] == [ids] * 4
    assert [result.prompt for result in results] == ["a bad cab", None, "x", None]


@pytest.mark.parametrize(
    ("name", "prompt", "arguments"),
    [
        ("multi_modal_data", {"prompt": "a", "multi_modal_data": {"image": b""}}, {}),
        ("lora_request", "a", {"lora_request": object()}),
        ("priority", "a", {"priority": [1]}),
        ("truncation_side", "a", {"tokenization_kwargs": {"truncation_side": "right"}}),
        ("temperature", "a", {"temperature": 0}),
    ],
)
def test_an_argument_that_is_not_applied_is_refused_by_name(llm, name, prompt, arguments):
    with pytest.raises(RequestError, match=f"^{name} is not supported"):
        llm.generate(prompt, **arguments)


def test_a_client_refuses_what_grpc_cannot_carry():
    assert wire.encode_request("a", SamplingParams(top_k=3, skip_clone=True)).sampling.top_k == 3
    with pytest.raises(RequestError, match="truncate_prompt_tokens is not supported over gRPC"):
        wire.encode_request("a", SamplingParams(truncate_prompt_tokens=3))


def test_a_chat_takes_tools_and_continues_a_message(llm, tokenizer):
    tools = [{"type": "function", "function": {"name": "get_tide", "parameters": {"type": "object"}}}]
    assert "get_tide" in llm.chat(CHAT, GREEDY, tools=tools)[0].prompt
    messages = [*CHAT, {"role": "assistant", "content": "a dab"}]
    expected = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert llm.chat(messages, GREEDY, continue_final_message=True)[0].prompt == expected


@LEGACY_COMPLETIONS
def test_truncation_keeps_the_end_of_a_prompt(llm, tiny, tokenizer):
    left = AutoTokenizer.from_pretrained(tiny(), truncation_side="left")
    text = " ".join(map(str, range(1000)))
    for truncate, length in ((9, 9), (-1, 510)):
        params = SamplingParams(max_tokens=2, ignore_eos=True, truncate_prompt_tokens=truncate)
        from_text, from_ids = llm.generate([text, tokenizer.encode(text)], params)
        assert from_text.prompt_token_ids == left.encode(text, truncation=True, max_length=length)
        assert from_ids.prompt_token_ids == tokenizer.encode(text)[-length:]
        assert len(from_text.outputs[0].token_ids) == 2

    messages = [{"role": "user", "content": text}]
    (chat,) = llm.chat(messages, GREEDY, tokenization_kwargs={"truncate_prompt_tokens": 30})
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert chat.prompt_token_ids == tokenizer.encode(rendered)[-30:]
    with http_server(llm) as server:
        extra = {"truncate_prompt_tokens": 9}
        response = server.client.completions.create(model=MODEL, prompt=text, max_tokens=1, extra_body=extra)
    assert response.usage.prompt_tokens == 9


def test_a_stop_string_or_token_can_stay_in_the_text(llm, tokenizer):
    (token,) = tokenizer.encode("a", add_special_tokens=False)
    for stop, expected in (({"stop": "aaa"}, "aaa"), ({"stop_token_ids": [token]}, "a")):
        params = SamplingParams(logit_bias={token: 100}, include_stop_str_in_output=True, **stop)
        assert llm.generate("b", params)[0].outputs[0].text == expected


def test_async_calls_that_run_together_give_the_blocking_answers(llm):
    async_llm = async_llm_of(llm)

    async def streamed():
        return [delta async for delta in async_llm.stream("a bad cab", GREEDY)]

    async def run_together():
        calls = [streamed(), async_llm.generate("a bad cab", GREEDY), async_llm.chat(CHAT, GREEDY)]
        return await asyncio.gather(*calls, async_llm.generate(""), return_exceptions=True)

    deltas, (generated,), (chatted,), error = asyncio.run(run_together())
    assert generated.outputs == llm.generate("a bad cab", GREEDY)[0].outputs
    assert chatted.outputs == llm.chat(CHAT, GREEDY)[0].outputs
    assert "".join(delta.text for delta in deltas) == generated.outputs[0].text
    assert isinstance(error, RequestError)


def test_closing_cancelling_and_timing_out_free_the_request(llm):
    async_llm = async_llm_of(llm)

    async def leave_early():
        async with contextlib.aclosing(async_llm.stream("a", ENDLESS)) as deltas:
            await anext(deltas)
            assert llm._frontend.load == 1
        assert llm._frontend.load == 0

        task = asyncio.create_task(async_llm.generate(["a", "b"], ENDLESS))
        while not llm._frontend.load and not task.done():
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert llm._frontend.load == 0

        with pytest.raises(TimeoutError):
            async for _ in async_llm.stream("a", ENDLESS, timeout=0.02):
                pass
        assert llm._frontend.load == 0

    asyncio.run(leave_early())
    wait_until_idle(llm)


def test_async_embeddings_and_a_closed_engine(encoder):
    texts = ["a bad cab", "a dab"]

    async def embed_and_close(llm):
        expected = llm.embed_array(texts)
        async with async_llm_of(llm) as async_llm:
            assert await async_llm.embed_array(texts) == pytest.approx(expected)
            assert (await async_llm.embed(texts))[1].outputs.embedding == pytest.approx(expected[1])
        with pytest.raises(EngineError, match="closed"):
            await async_llm.embed(texts)

    with threaded_llm(encoder("bert")) as llm:
        asyncio.run(embed_and_close(llm))
