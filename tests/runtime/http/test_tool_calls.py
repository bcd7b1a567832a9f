"""Tool calls and reasoning: out of a model's text, and back into its template."""

import json

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import AutoTokenizer

from hocket.runtime.frontend.grammar.framing import Reasoning
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.http.parsers.dialects import reasoning_parser_of, tool_call_parser_of
from hocket.runtime.http.parsers.message_parser import Markup, MessageParser
from support.checkpoints import TEMPLATE, VOCABULARY, byte_level_tokenizer, edited
from support.http import MODEL, http_server, saying
from support.parsing import assert_parsed_however_it_is_cut, parsed
from support.threads import threaded_llm

END_THINK = VOCABULARY  # a special token, added to the tiny tokenizer
NAMES = dict.fromkeys("fg")
HERMES, LLAMA = Markup("qwen3", "hermes", NAMES), Markup("none", "llama3_json", NAMES)
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": {"type": "object"}}}
    for name in "fg"
]
ASKED = dict(model=MODEL, messages=[{"role": "user", "content": "a"}], tools=TOOLS)
TOOL_TEMPLATE = """{{ tools | tojson }}{% for m in messages %}{{ m.role }} {{ m.tool_call_id }}:
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{% if 'tool_calls' in m %}{% for call in m.tool_calls %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{% endfor %}.{% endif %}{% endfor %}{% if open %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}"""


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": "b", "c": 12}',
        '{"a": -0.12345678901234567890}',
        '{"a": {"b": [1, {}]}}',
        "{}",
        None,
        r'{"a": "}\"</tool_call>\\", "é": "🎉"}',
    ],
    ids=["number", "long-number", "nested", "empty", "absent", "markup-in-a-string"],
)
@pytest.mark.parametrize("form", ["hermes", "llama", "llama-tagged"])
def test_calls_cut_at_every_position_join_to_the_whole_ones_and_leak_no_markup(form, arguments):
    key = "arguments" if form == "hermes" else "parameters"
    calls = ['{"name": "' + name + '"' + (f', "{key}": {arguments}}}' if arguments else "}") for name in "fg"]
    text = (
        "\n".join(map(tagged, calls)) if form == "hermes" else "<|python_tag|>" * (form != "llama") + "; ".join(calls)
    )
    expected = [(name, arguments or "{}") for name in "fg"]
    assert_parsed_however_it_is_cut(HERMES if form == "hermes" else LLAMA, text + "\n", ("", "", expected))


F = [("f", '{"a": 1}')]
CALL = '{"name": "f", "arguments": {"a": 1}}'
ODD = {
    "words-around": (HERMES, f"I will.\n{tagged(CALL)}\nDone.", ("", "I will.\nDone.", F)),
    "after-reasoning": (HERMES, f"<think>\na {tagged(CALL)}\n</think>\n\n{tagged(CALL)}", (f"a {tagged(CALL)}", "", F)),
    "name-last": (HERMES, tagged('{"arguments": {"a": 1}, "x": [], "name": "f"}'), ("", "", F)),
    "arguments-in-a-string": (HERMES, tagged(json.dumps({"name": "f", "arguments": '{"a": 1}'})), ("", "", F)),
    "null-arguments": (HERMES, tagged('{"name": "f", "arguments": null}'), ("", "", [("f", "{}")])),
    "brace-missing": (HERMES, tagged(CALL[:-1]), ("", "", F)),
    "brace-extra": (HERMES, tagged(CALL + "}"), ("", "", F)),
    "end-tag-missing": (HERMES, f"<tool_call>{CALL}<tool_call>{CALL}", ("", "", F + F)),
    "cut-in-the-end-tag": (HERMES, tagged(CALL)[:-4], ("", "", F)),
    "list": (LLAMA, f"[{CALL},\n {CALL}]", ("", "", F + F)),
    "typed": (LLAMA, '{"type": "function", ' + CALL[1:], ("", "", F)),
    "only-the-first": (Markup("none", "hermes", NAMES, False), tagged(CALL) + tagged('{"name": "g"}'), ("", "", F)),
    "reasoning": (HERMES, "\n<think>\na < b\n\nc\n</think>\n\nd </think> ", ("a < b\n\nc", "d </think> ", [])),
    "cut-in-the-reasoning": (HERMES, "<think>a </th", ("a </th", "", [])),
}


@pytest.mark.parametrize(("markup", "text", "expected"), ODD.values(), ids=ODD)
def test_what_models_also_write_is_understood(markup, text, expected):
    assert_parsed_however_it_is_cut(markup, text, expected)


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (HERMES, " a <tool> b <think> <tool_call"),
        (HERMES, f"a \n{tagged('not json')} b\n"),
        (HERMES, tagged('{"arguments": {}, "name": 5}')),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, ' [{"a": 1}, {"name": "f"}]'),
        (LLAMA, f"Call `{CALL}`"),
        (Markup(), f"<think>a</think>{tagged(CALL)}"),
    ],
    ids=range(7),
)
def test_what_is_no_call_stays_content_to_the_letter(markup, text):
    assert_parsed_however_it_is_cut(markup, text, ("", text, []))


def test_a_prompt_that_opens_or_closes_the_reasoning_is_heeded():
    assert_parsed_however_it_is_cut(HERMES, "a</think>b", ("a", "b", []), reasoning=Reasoning.OPEN)
    assert_parsed_however_it_is_cut(HERMES, "a", ("", "a", []), reasoning=Reasoning.OVER)


def test_reasoning_and_arguments_are_sent_before_they_end():
    parser = MessageParser(HERMES, "")
    assert parser.add("<think>a", False)["reasoning"] == "a"
    (call,) = parser.add('</think><tool_call>{"name": "f", "arguments": {"a": "b', False)["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"a": "b'}


BEGIN_ALL, BEGIN, SEPARATOR, END, END_ALL = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
KIMI = "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>%s<|tool_call_end|>"
FORMS = {  # around the calls, a call with an argument, and one without
    "qwen3_coder": (
        "%s",
        tagged("<function=f>\n<parameter=a>\n1\n</parameter>\n</function>"),
        tagged("<function=f>\n</function>"),
    ),
    "glm45": ("%s", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", tagged("f")),
    "deepseek_v3": (
        f"{BEGIN_ALL}%s{END_ALL}",
        *(f"{BEGIN}function{SEPARATOR}f\n```json\n{text}\n```{END}" for text in ('{"a": 1}', "{}")),
    ),
    "deepseek_v31": (f"{BEGIN_ALL}%s{END_ALL}", *(f"{BEGIN}f{SEPARATOR}{text}{END}" for text in ('{"a": 1}', ""))),
    "kimi_k2": ("<|tool_calls_section_begin|>%s<|tool_calls_section_end|>", KIMI % '{"a": 1}', KIMI % "{}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_familys_calls_are_read_and_those_without_a_name_stay_content(form):
    markup, (around, call, bare) = Markup("qwen3", form, NAMES), FORMS[form]
    text = "<think>a</think>b\n" + around % f"{call}\n{bare}"
    assert_parsed_however_it_is_cut(markup, text, ("a", "b", [*F, ("f", "{}")]))
    assert_parsed_however_it_is_cut(markup, prose := call[: call.index(">") + 1] + " is a tag.", ("", prose, []))
    [(_, cut)] = parsed(markup, [call[: call.rindex("1") + 1]], cut=True)[2]
    assert cut == '{"a": 1'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '\n "é" </tool_call>\n', '\n "é" </tool_call>\n'),
        ({"type": "number"}, "12", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, '{"b": [null]}', {"b": [None]}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"$ref": "#/$defs/X"}, "1", "1"),
        ({"$ref": "#/properties/a", "type": {}, "anyOf": 5}, "[1]", [1]),
    ],
    ids=range(10),
)
def test_an_argument_in_xml_has_the_type_that_its_schema_gives(schema, text, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"X": {"enum": ["1"]}}}}
    qwen = f"<function=f><parameter=a>\n{text}\n</parameter><parameter=b>\nc\n</parameter></function>"
    glm = f"f<arg_key>a</arg_key><arg_value>{text}</arg_value><arg_key>b</arg_key><arg_value>c</arg_value>"
    for form, call in (("qwen3_coder", qwen), ("glm45", glm)):
        _, content, [(_, arguments)] = parsed(Markup("none", form, tools), tagged(call))
        assert (content, json.dumps(json.loads(arguments))) == ("", json.dumps({"a": value, "b": "c"}))


def test_kimis_call_keeps_its_id():
    (call,) = MessageParser(Markup("none", "kimi_k2", NAMES), "").add(KIMI % "{}", True)["tool_calls"]
    assert call["id"] == "functions.f:0"


def test_a_template_gets_arguments_as_text_and_thinking_by_that_name_if_it_wants_them(tmp_path):
    byte_level_tokenizer().save_pretrained(tmp_path)
    template = "{{ messages[0].tool_calls[0].function['arguments'] + '.' }}{{ not thinking is defined or thinking }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": "é"}'}}]}
    assert (
        Tokenizer(tmp_path).chat_template.render([message], {"enable_thinking": False}, 99).text == '{"a": "é"}.False'
    )


FRAGMENTS = ["<tool_call>", "</tool_call>", "<think>", "</think>", '{"name":"f"', '"arguments":', *'{}[]",:;<\\ a1']
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(FRAGMENTS),
    lambda v: st.lists(v) | st.dictionaries(st.sampled_from(FRAGMENTS), v),
    max_leaves=6,
)


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join), st.sampled_from([HERMES, LLAMA]))
def test_any_text_streams_to_what_it_gives_whole(text, markup):
    assert_parsed_however_it_is_cut(markup, text, parsed(markup, [text]))


@given(st.dictionaries(st.sampled_from(FRAGMENTS), VALUES, max_size=3), st.sampled_from([None, 1]))
def test_any_arguments_come_out_as_they_went_in(arguments, indent):
    _, content, [(name, text)] = parsed(
        HERMES, tagged(json.dumps({"name": "f", "arguments": arguments}, indent=indent))
    )
    assert (content, name, json.loads(text)) == ("", "f", arguments)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, ("none", "none")),
        (TOOL_TEMPLATE, ("hermes", "qwen3")),
        (r'{{ "<tool_call>{\"name\": N, \"arguments\": A}" }}', ("hermes", "none")),
        ("<tool_call><function={{ call.name }}>{{ call.arguments }}</think>", ("qwen3_coder", "qwen3")),
        ('<tool_call>{{ call.name }}<arg_key>{{ call["arguments"] }}', ("glm45", "none")),
        ("<|tool_call_argument_begin|>", ("kimi_k2", "none")),
        (SEPARATOR + "```json</think>", ("deepseek_v3", "qwen3")),
        (SEPARATOR + "```json{{ tools }}", ("deepseek_v3", "none")),
        (SEPARATOR + "{{ tools }}", ("deepseek_v31", "none")),
        ('<|start_header_id|>{"name": {{ call.name }}, "parameters": {{ call.arguments }}}', ("llama3_json", "none")),
        ("<|start_header_id|>{{ message.content }}", ("none", "none")),
    ],
    ids=range(11),
)
def test_parsers_are_chosen_only_where_the_template_shows_their_form(template, expected):
    assert (tool_call_parser_of(template), reasoning_parser_of(template)) == expected


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    source, folder = tiny(vocab_size=END_THINK + 1, max_position_embeddings=2048), tmp_path_factory.mktemp("tools")
    edited(source, folder, "tokenizer_config.json", extra_special_tokens=["</think>"])
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with threaded_llm(model) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with http_server(llm) as server:
        yield server


def both_ways(server, text, reason="stop", **asked):
    """The choice as it comes whole, and as OpenAI's client puts it together from a stream of characters."""
    state = ChatCompletionStreamState()
    with saying(server, text, reason):
        for chunk in server.client.chat.completions.create(**ASKED | asked, stream=True):
            state.handle_chunk(chunk)
        whole = server.client.chat.completions.create(**ASKED | asked)
    return whole.choices[0], state.current_completion_snapshot.choices[0]


def test_the_client_gets_the_same_calls_and_reasoning_streamed_or_not(server):
    text = f"<think>\nHm.\n</think>\n\n{tagged(CALL)}\n" + tagged('{"name": "g"}')
    for choice in both_ways(server, text):
        message, calls = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.content or None) == ("tool_calls", None)
        assert message.reasoning == message.reasoning_content == "Hm."
        assert [(call.function.name, call.function.arguments) for call in calls] == [*F, ("g", "{}")]
        assert {call.type for call in calls} == {"function"} and len({call.id for call in calls}) == 2
    assert [choice.finish_reason for choice in both_ways(server, text[:70], "length")] == ["length"] * 2


@pytest.mark.parametrize("asked", [dict(tool_choice="none"), dict(tools=[])], ids=["none", "no-tools"])
def test_calls_are_not_looked_for_unless_they_may_be_made(server, asked):
    for choice in both_ways(server, f"<think>a</think>{tagged(CALL)}", **asked):
        assert (choice.message.content, choice.finish_reason) == (tagged(CALL), "stop")
        assert (choice.message.reasoning, choice.message.tool_calls) == ("a", None)


def test_reasoning_that_the_template_opened_is_split_off_even_by_a_special_token(server):
    for choice in both_ways(server, "a</think>b", extra_body={"chat_template_kwargs": {"open": True}}):
        assert (choice.message.reasoning, choice.message.content) == ("a", "b")
    extra = dict(logit_bias={END_THINK: 100}, chat_template_kwargs={"open": True})
    twice = server.client.chat.completions.create(**ASKED, max_tokens=2, extra_body=extra)
    assert twice.choices[0].message.content == "</think>"


def test_named_parsers_override_the_template_and_without_one_auto_is_refused(llm):
    with http_server(llm, tool_call_parser="llama3_json", reasoning_parser="none") as server:
        assert [choice.message.tool_calls[0].function.name for choice in both_ways(server, CALL)] == ["f", "f"]
        assert [choice.message.content for choice in both_ways(server, "<think>a")] == ["<think>a"] * 2
    with http_server(llm, tool_call_parser="none") as server, pytest.raises(openai.BadRequestError, match="parser"):
        server.client.chat.completions.create(**ASKED)


def test_a_reply_sent_back_as_history_renders_as_transformers_expects(server, model):
    (call,) = (message := both_ways(server, f"<think>a</think>{tagged(CALL)}")[0].message).tool_calls
    result, last = {"role": "tool", "tool_call_id": call.id, "content": "7"}, {"role": "assistant", "content": "b"}
    sent = [*ASKED["messages"], message.model_dump(exclude={"reasoning_content"}), result, last | {"tool_calls": None}]
    calls = [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
    plain = [
        *ASKED["messages"],
        dict(role="assistant", content="", reasoning_content="a", tool_calls=calls),
        result,
        last,
    ]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(plain[:], tools=TOOLS, tokenize=False)
    reply = server.client.post(f"{server.url}/tokenize", body=ASKED | {"messages": sent}, cast_to=object)
    assert AutoTokenizer.from_pretrained(model).decode(reply["tokens"]) == expected and '{"a": 1}' in expected
    reply = server.client.post(f"{server.url}/tokenize", body=ASKED | {"reasoning_effort": "none"}, cast_to=object)
    assert AutoTokenizer.from_pretrained(model).decode(reply["tokens"]).endswith("<think></think>")


def tool(name, values):
    """Each has its own definition under the same name."""
    schema = {"$defs": {"X": {"enum": values}}, "properties": {"x": {"$ref": "#/$defs/X"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "parameters": schema | {"additionalProperties": False}}}


@pytest.mark.parametrize(
    ("asked", "names", "several"),
    [
        (dict(tool_choice="required"), "fgh", True),
        (dict(tool_choice="required", parallel_tool_calls=False), "fgh", False),
        (dict(tool_choice={"type": "function", "function": {"name": "g"}}), "g", False),
    ],
    ids=["required", "one", "named"],
)
def test_a_demanded_call_fits_its_tools_schema_even_from_a_random_model(server, asked, names, several):
    tools = [tool("f", [1, 2]), tool("g", ["</tool_call>", {"y": []}]), {"type": "function", "function": {"name": "h"}}]
    schemas = {one["function"]["name"]: one["function"].get("parameters", {"const": {}}) for one in tools}
    asked, state = ASKED | asked | dict(tools=tools, n=6, seed=0, temperature=100), ChatCompletionStreamState()
    asked["reasoning_effort"] = "none"  # A random model would reason without end.
    for chunk in server.client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    choices = state.current_completion_snapshot.choices
    assert {(choice.finish_reason, choice.message.content or None) for choice in choices} == {("tool_calls", None)}
    functions = [call.function for choice in choices for call in choice.message.tool_calls]
    called = {function.name for function in functions}
    assert called <= set(names) and len(called) >= min(2, len(names)) and (len(functions) > len(choices)) == several
    for function in functions:
        jsonschema.validate(json.loads(function.arguments), schemas[function.name])
