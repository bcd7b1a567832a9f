"""Whole histories and cache salts, through the clients."""

import asyncio
import json
from unittest import mock

import pytest
from transformers import AutoTokenizer

from hocket import AsyncClient, Client, RequestError, SamplingParams
from support.checkpoints import edited
from support.rpc import grpc_server
from support.threads import threaded_llm

TEMPLATE = """{{ tools | tojson }}{% for m in messages %}{{ m.role }} {{ m.name }} {{ m.tool_call_id }} {{ m.mood }}
{{- m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls %}{{ c.id }}{{ c.function | tojson }}{% endfor %}
{% endfor %}"""
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    edited(tiny(), folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with threaded_llm(model) as llm:
        yield llm


@pytest.fixture(scope="module")
def address(llm):
    with grpc_server(llm) as server:
        yield server.address


def history(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "name": "ann", "content": "a", "mood": [1, 2.0]},
        {"role": "assistant", "content": "", "reasoning_content": "b", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "7"},
    ]


def test_a_history_with_calls_and_tools_in_their_order_gives_transformers_ids(address, model):
    arguments = {"z": 2**60, "a": "é"}
    tools = [{"function": {"name": "f", "parameters": dict.fromkeys("qwertyuiop", 1.0)}}]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(history(arguments), tools=tools)["input_ids"]
    with Client(address) as client:
        for form in (arguments, json.dumps(arguments)):
            output = client.chat(history(form), ONE_TOKEN, chat_template_kwargs={"tools": tools})
            assert output.prompt_token_ids == expected


@pytest.mark.parametrize(("num_messages", "num_calls"), [(5000, 0), (1, 5000)])
def test_far_too_many_messages_or_calls_are_refused_before_they_are_converted(address, num_messages, num_calls):
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * num_calls}] * num_messages
    with Client(address) as client, mock.patch("hocket.runtime.rpc.chat_wire._decode_message") as convert:
        with pytest.raises(RequestError, match="maximum context length is 512"):
            client.chat(messages)
        convert.assert_not_called()


def test_only_requests_with_the_same_salt_share_pages(address, llm):
    messages = [{"role": "user", "content": "xyz " * 20}]

    async def ask_async(salt):
        async with AsyncClient(address) as client:
            return await client.chat(messages, ONE_TOKEN, cache_salt=salt)

    with Client(address) as client:
        ways = [
            lambda salt: client.chat(messages, ONE_TOKEN, cache_salt=salt),
            lambda salt: client.generate({"prompt": "zyx " * 20, "cache_salt": salt}, ONE_TOKEN),
            lambda salt: asyncio.run(ask_async(salt)),
            lambda salt: llm.chat(messages, ONE_TOKEN, cache_salt=salt)[0],
            lambda salt: llm.generate({"prompt": "zyx " * 20, "cache_salt": salt}, ONE_TOKEN)[0],
        ]
        for number, ask in enumerate(ways):
            hits = [ask(f"{salt}{number}").num_cached_tokens > 0 for salt in "aba"]
            assert hits == [False, False, True]
        with pytest.raises(RequestError, match="cache_salt"):
            client.chat(messages, ONE_TOKEN, cache_salt="")
