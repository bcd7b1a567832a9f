"""Every field of OpenAI's and vLLM's requests is applied, is refused by name, or cannot change the answer."""

import json

import openai
import pytest
from openai.types import EmbeddingCreateParams, completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from hocket import RequestError, SamplingParams
from hocket.runtime.http.bodies import ChatBody, CompletionBody, DetokenizeBody, EmbeddingBody, RerankBody, decode
from hocket.runtime.rpc.wire import decode_request, encode_request
from support.http import MODEL, http_server, saying
from support.threads import threaded_llm

MESSAGES = [{"role": "user", "content": "a"}]
REQUIRED = {
    ChatBody: {"messages": MESSAGES},
    CompletionBody: {"prompt": "a"},
    EmbeddingBody: {"input": "a"},
    RerankBody: {"query": "a", "documents": ["b"]},
    DetokenizeBody: {},
}
# These are for billing, logs, caching and speed.
WITHOUT_EFFECT = {
    *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("safety_identifier", "service_tier", "store", "user"),
}


def decoded(kind, **fields):
    return decode(json.dumps(REQUIRED[kind] | fields).encode(), kind)


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (ChatBody, chat_create_params.CompletionCreateParamsStreaming),
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
        (EmbeddingBody, EmbeddingCreateParams),
    ],
    ids=["chat", "completions", "embeddings"],
)
def test_no_field_of_openais_client_is_passed_over(kind, parameters):
    for name in parameters.__annotations__.keys() - WITHOUT_EFFECT:
        with pytest.raises(RequestError, match=name):  # No field that is read takes this value.
            decoded(kind, **{name: [[[{}]]]})


@pytest.mark.parametrize(
    ("kind", "name", "refused", "accepted"),
    [
        (ChatBody, "thinking_token_budget", 0, -1),
        (ChatBody, "web_search_options", {}, None),
        (ChatBody, "verbosity", "low", "medium"),
        (ChatBody, "repetition_detection", {"max_pattern_size": 4}, None),
        (ChatBody, "watermarking", True, False),
        (CompletionBody, "allowed_token_ids", [], None),
        (CompletionBody, "logprob_token_ids", [0], []),
        (CompletionBody, "truncation_side", "right", "left"),
        (CompletionBody, "vllm_xargs", {"a": 1}, {}),
        (EmbeddingBody, "add_special_tokens", False, True),
        (EmbeddingBody, "embed_dtype", "float16", "float32"),
        (EmbeddingBody, "endianness", "big", "little"),
        (EmbeddingBody, "truncation_side", "left", "right"),
        (RerankBody, "instruction", "a", None),
        (RerankBody, "max_tokens_per_doc", 5, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_is_not_applied_is_refused_unless_it_asks_for_nothing(kind, name, refused, accepted):
    with pytest.raises(RequestError, match=f"^{name} is not supported"):
        decoded(kind, **{name: refused})
    assert decoded(kind, **{name: accepted}) == decoded(kind)


def test_an_option_of_a_constraint_is_refused_by_its_name():
    with pytest.raises(RequestError, match="disable_additional_properties"):
        decoded(ChatBody, structured_outputs={"json": {}, "disable_additional_properties": True}).sampling()
    given = decoded(ChatBody, structured_outputs={"regex": "", "disable_any_whitespace": False}).sampling()
    assert given["structured_outputs"].regex == ""


@pytest.mark.parametrize("name", ["use_activation", "normalize"])
def test_an_activation_other_than_the_checkpoints_is_refused(name):
    decoded(EmbeddingBody, **{name: True}).check_activation(has_activation=True)
    with pytest.raises(RequestError, match=f"{name} can only be true"):
        decoded(EmbeddingBody, **{name: False}).check_activation(has_activation=True)


def test_a_list_that_no_context_holds_is_refused_before_it_is_decoded():
    with pytest.raises(RequestError, match="commas"):
        decode(b'{"prompt": [' + b"5," * 2**22 + b"not JSON", CompletionBody)


def test_a_whole_float_is_an_integer_and_a_tools_numbers_stay_as_they_are():
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"minimum": 1.0}}}]
    chat = decoded(ChatBody, max_tokens=6.0, n=2.0, seed=1e3, top_logprobs=1.0, stop_token_ids=[5.0], tools=tools)
    assert repr([chat.max_tokens, chat.n, chat.seed, chat.top_logprobs, chat.stop_token_ids]) == "[6, 2, 1000, 1, [5]]"
    assert repr(chat.tools) == repr(tools)
    assert repr(decoded(CompletionBody, prompt=[[5.0]]).prompt) == "[[5]]"
    assert repr(decoded(DetokenizeBody, tokens=[5.0]).tokens) == "[5]"
    assert repr(decoded(RerankBody, top_n=2.0).top_n) == "2"
    assert repr(SamplingParams(max_tokens=6.0).max_tokens) == "6"


def test_over_grpc_only_a_seed_of_minus_one_is_none():
    def seed_at_the_server(seed):
        *_, given = decode_request(encode_request("a", {"seed": seed}).SerializeToString(), max_model_len=100)
        return SamplingParams(**given).seed

    assert seed_at_the_server(-1) is None
    assert None not in map(seed_at_the_server, (0, -2, 2**64 - 1))


@pytest.fixture(scope="module")
def server(tiny):
    parsers = dict(reasoning_parser="qwen3", tool_call_parser="hermes")
    with threaded_llm(tiny()) as llm, http_server(llm, **parsers) as server:
        yield server


def chat(server, messages=MESSAGES, stream=False, **fields):
    return server.client.chat.completions.create(model=MODEL, messages=messages, stream=stream, extra_body=fields)


def no_reasoning(server):
    """A logit_bias that makes `<t` go on as <tool_call>, not as <think>. A random model would reason without end."""
    return {server.service.frontend.tokenizer.backend.token_to_id("o"): 30}


def test_a_seed_of_minus_one_gives_another_answer_each_time(server):
    def answer(seed):
        return chat(server, seed=seed, max_tokens=8, ignore_eos=True, return_token_ids=True).choices[0].token_ids

    assert answer(-2) == answer(-2) and answer(-1) != answer(-1)


def test_without_include_reasoning_only_the_content_is_sent(server):
    with saying(server, ["<think>secret", "</think>b"]):
        whole = chat(server, include_reasoning=False)
        chunks = list(chat(server, stream=True, include_reasoning=False))
    assert whole.choices[0].message.to_dict() == {"role": "assistant", "content": "b"}
    assert "secret" not in str(chunks) and "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "b"


def test_the_prompts_text_is_returned_on_request(server):
    with saying(server, "b"):
        first, second, *_ = chat(server, stream=True, return_prompt_text=True)
        assert chat(server, return_prompt_text=True).prompt_text == first.prompt_text == "<s>user: a\nassistant:"
    assert "prompt_text" not in second.to_dict()


@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_tokenize_and_a_chat_describe_the_tools_alike_and_only_if_they_may_be_called(server, tool_choice):
    fields = dict(tools=[{"type": "function", "function": {"name": "weather"}}], tool_choice=tool_choice)
    with saying(server, "b"):
        reply = chat(server, return_token_ids=True, return_prompt_text=True, **fields)
    tokenized = server.client.post(f"{server.url}/tokenize", body=fields | {"messages": MESSAGES}, cast_to=object)
    assert tokenized["tokens"] == reply.prompt_token_ids
    assert ("weather" in reply.prompt_text) == (tool_choice == "auto")


def test_allowed_tools_limit_a_required_call(server):
    tools = [{"type": "function", "function": {"name": name}} for name in "fgh"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    settings = dict(parallel_tool_calls=False, n=8, seed=0, temperature=2)
    reply = chat(server, tools=tools, tool_choice=choice, logit_bias=no_reasoning(server), **settings)
    assert {choice.message.tool_calls[0].function.name for choice in reply.choices} == {"g", "h"}


def test_a_stop_string_within_a_call_does_not_end_it_as_a_whole_one(server):
    tools = [
        {
            "type": "function",
            "function": {"name": "f", "parameters": {"properties": {"a": {"const": "xyz"}}, "required": ["a"]}},
        }
    ]
    (choice,) = chat(server, tools=tools, tool_choice=tools[0], stop="y", logit_bias=no_reasoning(server)).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("stop", '{"a": "x')


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"documents": [{"text": "b"}]}, "documents"),
        ({"messages": [*MESSAGES, {"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
    ],
    ids=["documents", "function_call"],
)
def test_what_would_not_reach_the_prompt_is_refused(server, fields, name):
    with pytest.raises(openai.BadRequestError, match=f"{name} is not supported"):
        chat(server, **fields)
