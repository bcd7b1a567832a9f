"""The Responses and Messages APIs, driven by OpenAI's and Anthropic's own clients, and the small routes."""

import json
import time
import urllib.error
import urllib.request
from unittest import mock

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from hocket import Delta, EngineError
from support.checkpoints import edited
from support.http import KEY, MODEL, dictating, http_server, posted, saying
from support.threads import threaded_llm

TEMPLATE = """{% for tool in tools or [] %}[{{ tool.function.name }}: {{ tool.function.description }}]{% endfor %}
{%- for m in messages %}({{ m.role }}{% if m.tool_call_id %} {{ m.tool_call_id }}{% endif %})
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}{% endfor %}{% if add_generation_prompt %}(assistant){% endif %}
{%- if enable_thinking is false %}<think></think>{% endif %}"""
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
OSLO = {"city": "Oslo"}
FUNCTION = {"type": "function", "name": "weather", "description": "d", "parameters": SCHEMA, "strict": False}
TOOL = {"name": "weather", "description": "d", "input_schema": SCHEMA}
ASK = [{"role": "user", "content": "Rain?"}]
RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
MESSAGE_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def tagged(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLING = f"<think>Hm.</think>I will look.{tagged('weather', OSLO)}{tagged('weather', {})}"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    edited(tiny(max_position_embeddings=2048), folder, "tokenizer_config.json")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with (
        threaded_llm(folder) as llm,
        http_server(llm, version="1.2.3") as server,
        anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as server.anthropic,
    ):
        yield server


def prompt_of(server, ask, **asked):
    """The prompt that the template renders for this request."""
    with saying(server, ["No."]) as accept:
        ask(server, False, **asked)
    (prompt,), sampling_args, *_ = accept.call_args.args
    frontend = server.service.frontend
    return frontend.input_processor.accept(prompt, frontend.sampling_params(**sampling_args)).text


def respond(server, stream, **asked):
    """Validates all that the server sends. In a stream, each item must also be the sum of its deltas."""
    asked = {"model": MODEL, "input": ASK} | asked
    if not stream:
        return Response.model_validate_json(server.client.responses.with_raw_response.create(**asked).text)
    events = [
        RESPONSE_EVENT.validate_python(event.to_dict())
        for event in server.client.responses.create(**asked, stream=True)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    indices = [event.output_index for event in events[2:-1]]
    assert indices == sorted(indices)
    for index, item in enumerate(response.output):
        added, *middle, done = [event for event in events[2:-1] if event.output_index == index]
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        assert {event.item_id for event in middle} == {item.id}
        assert "".join(event.delta for event in middle if event.type.endswith(".delta")) == text_of(item)
    return response


def text_of(item):
    if item.type in ("reasoning", "message"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def message(server, stream, **asked):
    """Validates all that the server sends. Anthropic's client puts a stream together."""
    asked = {"model": MODEL, "messages": ASK, "max_tokens": 200} | asked
    if not stream:
        return Message.model_validate_json(server.anthropic.messages.with_raw_response.create(**asked).read())
    open_block = None
    for event in server.anthropic.messages.create(**asked, stream=True):
        MESSAGE_EVENT.validate_python(event.to_dict())
        if event.type == "content_block_start":
            assert open_block is None
            open_block = event.index
        assert getattr(event, "index", None) == open_block
        if event.type == "content_block_stop":
            open_block = None
    assert event.type == "message_stop"
    with server.anthropic.messages.stream(**asked) as events:
        return events.get_final_message()


@both_ways
def test_responses_drive_a_tool_loop(server, stream):
    with saying(server, CALLING):
        first = respond(server, stream, tools=[FUNCTION])
    assert first.status == "completed"
    assert [(item.type, text_of(item)) for item in first.output] == [
        ("reasoning", "Hm."),
        ("message", "I will look."),
        ("function_call", '{"city": "Oslo"}'),
        ("function_call", "{}"),
    ]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens <= len("Hm.")
    a, b = (item.call_id for item in first.output[2:])
    results = [
        {"type": "function_call_output", "call_id": a, "output": "wet"},
        {"type": "function_call_output", "call_id": b, "output": [{"type": "input_text", "text": "dry"}]},
    ]
    history = [*ASK, *(item.to_dict() for item in first.output), *results]
    prompt = prompt_of(server, respond, input=history, tools=[FUNCTION], instructions="Be brief.")
    assert (
        prompt == f"[weather: d](system)Be brief.(user)Rain?(assistant){CALLING}(tool {a})wet(tool {b})dry(assistant)"
    )


@both_ways
def test_messages_drive_a_tool_loop(server, stream):
    with saying(server, CALLING):
        first = message(server, stream, tools=[TOOL])
    thinking, text, a, b = first.content
    assert (thinking.thinking, text.text, a.name, a.input, b.input) == ("Hm.", "I will look.", "weather", OSLO, {})
    assert first.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": a.id, "content": [{"type": "text", "text": "wet"}]},
        {"type": "tool_result", "tool_use_id": b.id, "content": "no city", "is_error": True},
        {"type": "text", "text": "So?"},
    ]
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert prompt_of(server, message, messages=history, tools=[TOOL]) == (
        f"[weather: d](user)Rain?(assistant){CALLING}(tool {a.id})wet(tool {b.id})Error: no city(user)So?(assistant)"
    )


def test_openais_stream_helper_follows_a_delta_that_ends_one_call_and_starts_more(server):
    whole = tagged("weather", OSLO)
    pieces = [whole[:-18], whole[-18:] + "And:" + whole]
    with saying(server, pieces), server.client.responses.stream(model=MODEL, input=ASK, tools=[FUNCTION]) as events:
        output = events.get_final_response().output
    assert [text_of(item) for item in output] == [json.dumps(OSLO), "And:", json.dumps(OSLO)]


@both_ways
def test_custom_and_namespace_tools_come_back_as_codex_sent_them(server, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "sky", "description": "Above.", "tools": [FUNCTION]},
    ]
    patch = '*** Begin\n+print("é")\n'
    calls = tagged("apply_patch", {"input": patch}) + tagged("sky__weather", OSLO)
    history = [{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Go."}]}, *ASK]
    asked = dict(tools=tools, store=False, include=["reasoning.encrypted_content"], prompt_cache_key="a")
    with saying(server, calls):
        custom, function = respond(server, stream, input=history, **asked).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.type, function.namespace, function.name) == ("function_call", "sky", "weather")
    history += [custom.to_dict(), function.to_dict()]
    history.append({"type": "custom_tool_call_output", "call_id": "c", "output": "ok"})
    prompt = prompt_of(server, respond, input=history, **asked)
    assert grammar["definition"] in prompt
    shown_calls = calls.replace("\\u00e9", "é")
    assert prompt.endswith(f"Above.\n\nd](system)Go.(user)Rain?(assistant){shown_calls}(tool c)ok(assistant)")


@both_ways
def test_what_claude_code_sends_hits_the_prefix_cache(server, stream):
    def asked(number):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={number};"},
            {"type": "text", "text": f"{stream} " * 20, "cache_control": {"type": "ephemeral"}},
        ]
        edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
        return dict(
            system=system,
            messages=[*ASK, {"role": "system", "content": "Late."}],
            thinking={"type": "adaptive"},
            extra_body={"context_management": {"edits": edits}},
        )

    prompt = prompt_of(server, message, **asked(0))
    assert prompt == "(system)" + f"{stream} " * 20 + "(user)Rain?(system)Late.(assistant)"
    assert message(server, False, max_tokens=1, **asked(1)).usage.cache_read_input_tokens == 0
    usage = message(server, stream, max_tokens=1, **asked(2)).usage
    num_tokens = len(server.service.frontend.tokenizer.backend.encode(prompt, add_special_tokens=False))
    assert usage.cache_read_input_tokens > num_tokens / 2
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (num_tokens, 1)
    assert server.anthropic.beta.messages.count_tokens(model=MODEL, **asked(3)).input_tokens == num_tokens


def test_responses_count_cached_tokens(server):
    usages = [respond(server, stream, input="b " * 50, max_output_tokens=1).usage for stream in (False, True)]
    assert usages[0].input_tokens_details.cached_tokens == 0
    assert usages[1].input_tokens_details.cached_tokens > usages[1].input_tokens / 2
    assert usages[1].total_tokens == usages[1].input_tokens + 1


def test_formats_and_required_calls_are_enforced_on_a_random_model(server):
    asked = dict(reasoning={"effort": "none"}, max_output_tokens=200, temperature=0)
    text = {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA}}
    assert json.loads(respond(server, False, text=text, **asked).output_text) == OSLO
    (call,) = respond(
        server, False, tools=[FUNCTION], tool_choice={"type": "function", "name": "weather"}, **asked
    ).output
    assert json.loads(call.arguments) == OSLO

    asked = dict(thinking={"type": "disabled"}, extra_body={"temperature": 0})
    (block,) = message(
        server, False, output_config={"format": {"type": "json_schema", "schema": SCHEMA}}, **asked
    ).content
    assert json.loads(block.text) == OSLO
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (block,) = message(server, False, tools=[TOOL], tool_choice=choice, **asked).content
    assert block.input == OSLO


def test_a_last_message_of_the_assistant_is_continued(server):
    history = [*ASK, {"role": "assistant", "content": "It is"}]
    assert prompt_of(server, message, messages=history) == "(user)Rain?(assistant)It is"


@both_ways
def test_a_call_that_is_cut_short_does_not_look_whole(server, stream):
    half = tagged("weather", {"input": "a long text"})[:-20]
    with saying(server, half, "length"):
        for tool in (FUNCTION, {"type": "custom", "name": "weather"}):
            response = respond(server, stream, tools=[tool])
            (item,) = response.output
            assert (response.status, item.status) == ("incomplete", "incomplete")
            assert not text_of(item).endswith("}")
        assert item.input == ""
        reply = message(server, stream, tools=[TOOL], max_tokens=len(half) + 1)
        assert reply.stop_reason == "max_tokens"
        assert stream or reply.content == []
        assert message(server, stream, tools=[TOOL]).stop_reason == "model_context_window_exceeded"


def test_a_stop_sequence_is_named(server):
    asked = dict(max_tokens=8, extra_body={"temperature": 0, "structured_outputs": {"choice": ["ab;cd"]}})
    reply = message(server, True, stop_sequences=[";"], thinking={"type": "disabled"}, **asked)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("ab", "stop_sequence", ";")


def test_a_failure_ends_a_stream_in_its_apis_way(server):
    with dictating(server, lambda: [[(0, Delta(0, "a", [5]))], EngineError("It broke.")]):
        response = respond(server, True)
        assert (response.status, response.error.code, response.error.message) == ("failed", "server_error", "It broke.")
        with pytest.raises(anthropic.APIStatusError) as failure:
            message(server, True)
        assert failure.value.body == {"type": "error", "error": {"type": "overloaded_error", "message": "It broke."}}


@pytest.mark.parametrize(
    ("asked", "param", "words"),
    [
        (dict(previous_response_id="resp_1"), "previous_response_id", "nothing is stored"),
        (dict(truncation="auto"), "truncation", "not supported"),
        (dict(tools=[{"type": "web_search"}]), "tools", "'web_search'"),
        (dict(tools=[FUNCTION, FUNCTION]), "tools", "twice"),
        (dict(tool_choice={"type": "custom", "name": "f"}), "tool_choice", "not in tools"),
        (dict(input=[{"role": "user", "content": [{"type": "input_image"}]}]), "input", "input[0].content[0]"),
        (dict(input=[{"type": "function_call", "name": "f"}]), "input", "call_id"),
        (dict(input=[{"type": ["message"]}]), "input", "not supported"),
        (dict(input="a " * 9999), "input", "This model's maximum context length is"),
        (dict(extra_body={"n": 2}), "n", "not supported"),
    ],
)
def test_responses_refuse_by_name(server, asked, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(server, True, **asked)
    assert refusal.value.param == param
    assert words in refusal.value.body["message"]


@pytest.mark.parametrize(
    ("asked", "status", "error_type", "words"),
    [
        (dict(model="claude"), 404, "not_found_error", MODEL),
        (dict(max_tokens=0), 400, "invalid_request_error", "max_tokens"),
        (dict(system="a " * 9999), 400, "invalid_request_error", "prompt is too long"),
        (dict(system=[{"type": "image"}]), 400, "invalid_request_error", "system[0] has the type 'image'"),
        (dict(tools=[{"type": "web_search_20250305"}]), 400, "invalid_request_error", "tools[0]"),
        (dict(extra_body={"context_management": {"edits": [{}]}}), 400, "invalid_request_error", "context_management"),
    ],
)
def test_messages_refuse_in_anthropics_shape(server, asked, status, error_type, words):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        message(server, True, **asked)
    assert refusal.value.status_code == status
    assert refusal.value.body == {"type": "error", "error": {"type": error_type, "message": mock.ANY}}
    assert words in refusal.value.body["error"]["message"]
    assert refusal.value.request_id


def test_messages_take_the_key_as_x_api_key(server):
    def count(key):
        client = server.anthropic.with_options(api_key="wrong")
        return client.messages.count_tokens(model=MODEL, messages=ASK, extra_headers={"x-api-key": key})

    assert count(KEY).input_tokens
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        count("wrong too")
    assert refusal.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(("path", "field"), [("/v1/responses", "input"), ("/v1/messages", "messages")])
def test_closing_the_connection_cancels_the_request(server, path, field):
    def num_aborted():
        lines = server.service.metrics().decode().splitlines()
        (line,) = (line for line in lines if line.startswith('hocket_requests_total{outcome="abort"'))
        return float(line.split()[-1])

    before = num_aborted()
    with posted(server, {field: ASK, "max_tokens": 2000, "ignore_eos": True, "stream": True}, path) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    deadline = time.monotonic() + 60
    while num_aborted() == before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert num_aborted() == before + 1


def test_ping_version_and_request_ids(server):
    def fetch(path, method="GET", **headers):
        with urllib.request.urlopen(urllib.request.Request(server.url + path, None, headers, method=method)) as reply:
            return reply.headers["x-request-id"], reply.read()

    assert fetch("/ping")[0] != fetch("/ping", "POST")[0]
    assert fetch("/version", **{"x-api-key": KEY, "X-Request-Id": "mine-1"}) == ("mine-1", b'{"version":"1.2.3"}')
    with pytest.raises(urllib.error.HTTPError) as refusal:
        fetch("/version", **{"X-Request-Id": "a" * 201})
    with refusal.value as reply:
        assert (reply.code, len(reply.headers["x-request-id"])) == (401, 32)
