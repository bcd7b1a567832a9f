"""The calls of Granite, Mistral, GLM-4.7, Gemma and models that write Python: parsed, and under a grammar.

Each format is spelled here as the family's published chat template renders it.
"""

import json
import sys
import typing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hocket.runtime.frontend.grammar.framing import Reasoning
from hocket.runtime.http.answer_plan import plan_answer
from hocket.runtime.http.bodies import ChatBody, decode
from hocket.runtime.http.parsers.call_reader import CALL_READERS
from hocket.runtime.http.parsers.dialects import tool_call_parser_of
from hocket.runtime.http.parsers.message_parser import Markup
from hocket.runtime.options import ServerOptions
from support.grammars import Vocabulary
from support.parsing import assert_parsed_however_it_is_cut, parsed

POINT = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "boolean"}}, "required": ["x"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "at": {"type": "array", "items": {"$ref": "#/$defs/Point"}},
        "count": {"type": "integer"},
        "mode": {"enum": ["r", "rw"]},
        "text": {"type": "string"},
    },
    "required": ["count", "mode"],
    "additionalProperties": False,
    "$defs": {"Point": POINT},
}
FITTING = {"at": [{"x": -1.5, "y": True}], "count": 3, "mode": "r", "text": "a, \"b\")]} <c>\n'é'"}
LEAST = {"count": 0, "mode": "rw"}
TAGS = [
    *("<|tool_call|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<start_function_call>", "<end_function_call>", "<escape>"),
]
USER = {"role": "user", "content": "a"}
GRANITE_TEMPLATE = (
    "{% if tools %}Use <|tool_call|>: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start_of_role|>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
)


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f"<escape>{value}<escape>" if isinstance(value, str) else json.dumps(value)


def json_list(calls, **more):
    return json.dumps([{"name": name, "arguments": arguments, **more} for name, arguments in calls], ensure_ascii=False)


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def python_list(calls, spell):
    def keywords(arguments):
        return ", ".join(f"{key}={spell(value)}" for key, value in arguments.items())

    return "[" + ", ".join(f"{name}({keywords(arguments)})" for name, arguments in calls) + "]"


def glm_call(name, arguments):
    texts = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{text}</arg_value>" for key, text in texts.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


def each(write):
    return lambda calls: "".join(write(name, arguments) for name, arguments in calls)


# By a name for the format: its parser, and what writes a list of names and arguments.
FORMATS = {
    "granite": ("granite", lambda calls: "<|tool_call|>" + json_list(calls)),
    "granite-spelled": ("granite", lambda calls: "<tool_call> " + json_list(calls)),
    "mistral-list": ("mistral", lambda calls: "[TOOL_CALLS] " + json_list(calls, id="a1b2c3d4e")),
    "mistral-id": ("mistral", each(lambda name, given: f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{as_json(given)}")),
    "mistral": ("mistral", each(lambda name, given: f"[TOOL_CALLS]{name}[ARGS]{as_json(given)}")),
    "glm47": ("glm45", each(glm_call)),
    "pythonic": ("pythonic", lambda calls: python_list(calls, as_json)),
    "gemma3": ("gemma3", lambda calls: "; ".join(as_json({"name": n, "parameters": a}) for n, a in calls)),
    "functiongemma": (
        "functiongemma",
        each(lambda name, given: f"<start_function_call>call:{name}{gemma_value(given)}<end_function_call>"),
    ),
}
every_format = pytest.mark.parametrize(("parser", "write"), FORMATS.values(), ids=FORMATS)


def markup(parser):
    return Markup("none", parser, {"f": SCHEMA, "fg": SCHEMA})


def as_sent(calls):
    return [(name, as_json(arguments)) for name, arguments in calls]


@every_format
def test_calls_are_read_however_the_text_is_cut(parser, write):
    calls = [("f", FITTING), ("fg", {})]
    assert_parsed_however_it_is_cut(markup(parser), write(calls), ("", "", as_sent(calls)))
    assert parsed(markup(parser), [*"I will.\n", *write(calls[:1]), ""]) == ("", "I will.", as_sent(calls[:1]))


@every_format
def test_a_call_that_is_cut_short_stays_unclosed(parser, write):
    text = write([("f", FITTING)])
    for end in range(text.index("count"), text.index("é")):
        ((_, arguments),) = parsed(markup(parser), [text[:end]], cut=True)[2]
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


PYTHON_VALUES = {"a": "\x00\U000e0001'\"\\", "b": [None, False, {"k": (1, 2.5)}], "c": -7}
FENCED = '```json\n{"name": "f", "parameters": {"count": 1}}\n```'
ODD = {
    "repr": ("pythonic", python_list([("f", PYTHON_VALUES)], repr), "", [("f", PYTHON_VALUES)]),
    "long-string": ("pythonic", '[f(text="""a"b\n""",)] Done.', " Done.", [("f", {"text": 'a"b\n'})]),
    "no-quotes": ("pythonic", "[f(text=New York (NY), count='2')]", "", [("f", {"text": "New York (NY)", "count": 2})]),
    "positional": ("pythonic", "[f([], 2)]", "", [("f", {"at": [], "count": 2})]),
    "fenced": ("gemma3", FENCED, "", [("f", {"count": 1})]),
    "untagged-list": ("granite", json_list([("f", LEAST)]), "", [("f", LEAST)]),
    "name-last": ("granite", '<tool_call>[{"arguments": {"count": 1}, "name": "f"}]', "", [("f", {"count": 1})]),
    "result-tag": (
        "functiongemma",
        "<start_function_call>call:f{<escape>count<escape>:1}<end_function_call><start_function_response>",
        "",
        [("f", {"count": 1})],
    ),
}


@pytest.mark.parametrize(("parser", "text", "content", "calls"), ODD.values(), ids=ODD)
def test_what_models_also_write_is_understood(parser, text, content, calls):
    assert_parsed_however_it_is_cut(markup(parser), text, ("", content, as_sent(calls)))


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("pythonic", " [print(1)] or [f] or `[f(count=1)]`"),
        ("pythonic", "[1, 2]"),
        ("gemma3", '```json\n{"name": "Ada"}\n```'),
        ("gemma3", f"Write this:\n{FENCED}"),
        ("granite", "a <|tool_call|> b [1]"),
        ("mistral", "[TOOL_CALLS] is a tag [1]"),
        ("functiongemma", "<start_function_call>no call:other{}"),
    ],
    ids=range(7),
)
def test_what_is_no_call_stays_content_to_the_letter(parser, text):
    assert_parsed_however_it_is_cut(markup(parser), text, ("", text, []))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(list(FORMATS)), st.data())
def test_a_damaged_call_streams_to_what_it_gives_whole_and_its_arguments_are_an_object(name, data):
    parser, write = FORMATS[name]
    text = write([("f", FITTING), ("fg", LEAST)])
    for _ in range(3):
        start = data.draw(st.integers(0, len(text)))
        fragment = data.draw(st.sampled_from([*TAGS, "[f(", "\\x", '"""', "```", *"{}[]()\"',:=<\\ "]))
        text = text[:start] + fragment + text[start + data.draw(st.integers(0, 12)) :]
    whole = parsed(markup(parser), [text])
    assert parsed(markup(parser), [*text, ""]) == whole
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


@pytest.mark.parametrize("name", ["granite", "mistral", "pythonic", "functiongemma"])
def test_the_work_grows_with_the_length_of_the_text(name):
    parser, write = FORMATS[name]

    def num_events(size):
        events = []
        text = write([("f", {"at": [{"x": 1}] * size, "text": "a'<(" * size})] + [("fg", {})] * size)
        sys.setprofile(lambda *_: events.append(None))
        try:
            parsed(markup(parser), [*text, ""])
        finally:
            sys.setprofile(None)
        return len(events)

    assert num_events(40) < 4.5 * num_events(10)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (GRANITE_TEMPLATE, "granite"),
        ("{{ '[TOOL_CALLS]' + call.name }}", "mistral"),
        ("{{ '<tool_call>' + call.name }}<arg_key>", "glm45"),
        ("<start_of_turn>{{ tools }}<start_function_call>", "functiongemma"),
        ("<start_of_turn>{{ message.content }}", "gemma3"),
        ("<start_of_turn>{{ tools }}{{ call.name + '(' }}", "pythonic"),
        ('<|start_header_id|>"parameters" [func_name1(a=1)]', "pythonic"),
        ("<|user|><|tool_call|>", "none"),
    ],
    ids=range(8),
)
def test_the_parser_is_chosen_from_the_template(template, expected):
    assert tool_call_parser_of(template) == expected


def test_every_name_that_the_flag_takes_has_a_parser():
    names, _ = typing.get_args(typing.get_type_hints(ServerOptions)["tool_call_parser"])
    assert {tool_call_parser_of("", name) for name in typing.get_args(names)} == {*CALL_READERS, "openai", "none"}


@pytest.fixture(scope="module", params=["tokens", "letters"])
def vocabulary(request, tmp_path_factory):
    """Tags are tokens of their own in most tokenizers, but not in all."""
    tags = TAGS if request.param == "tokens" else ()
    vocabulary = Vocabulary(tmp_path_factory.mktemp("text"), tags, GRANITE_TEMPLATE + "{# " + "".join(TAGS) + " #}")
    yield vocabulary
    vocabulary.grammars.close()


def judge(vocabulary, parser, strict=False, **fields):
    """Tells whether a chat may get a given answer, and gives the markup by which that is parsed."""
    functions = [{"name": name, "parameters": SCHEMA, "strict": strict} for name in ("f", "fg")]
    fields |= {"messages": [USER], "tools": [{"type": "function", "function": function} for function in functions]}
    body = decode(json.dumps(fields).encode(), ChatBody)
    plan = plan_answer(body, body.sampling().get("structured_outputs"), Markup("none", parser), False)
    grammar = vocabulary.grammars.compile(plan.constraint, replace(plan.framing, reasoning=Reasoning.OVER))
    return lambda text: vocabulary.admits(grammar, text), plan.markup


@every_format
def test_a_strict_tools_arguments_fit_its_schema_and_words_stay_free(vocabulary, parser, write):
    admits, _ = judge(vocabulary, parser, strict=True)
    assert admits("[free] {words}") and admits("I will.\n" + write([("f", FITTING), ("fg", LEAST)]))
    for wrong in (LEAST | {"mode": "x"}, LEAST | {"count": "many"}, {"mode": "r"}, FITTING | {"at": [{"y": True}]}):
        assert not admits("I will.\n" + write([("f", wrong)]))


@every_format
def test_with_tools_and_a_format_the_model_may_call_or_answer(vocabulary, parser, write):
    admits, planned = judge(vocabulary, parser, guided_json={"type": "array"})
    calls = [("fg", FITTING), ("f", {})]
    answer = '[false, "[f()]"]'
    assert admits(write(calls)) and admits(answer)
    assert not admits(write([("unknown", {})])) and not admits("free words")
    assert parsed(planned, [write(calls)]) == ("", "", as_sent(calls))
    assert parsed(planned, [answer]) == ("", answer, [])


@every_format
def test_a_required_call_has_the_models_own_form_if_that_is_json(vocabulary, parser, write):
    is_own = parser in ("granite", "mistral")
    calls = [("f", FITTING), ("fg", LEAST)]
    text = write(calls) if is_own else json_list(calls)
    admits, planned = judge(vocabulary, parser, tool_choice="required")
    assert admits(text) and not admits("words") and not admits(write([("f", {})]))
    assert parsed(planned, [text]) == ("", "", as_sent(calls))
    if is_own:
        admits, _ = judge(vocabulary, parser, tool_choice={"type": "function", "function": {"name": "fg"}})
        assert admits(write(calls[1:])) and not admits(write(calls[:1])) and not admits(write(calls[1:] * 2))


def test_granite_sees_its_earlier_calls_in_its_own_form_and_only_an_answer_keeps_the_tags(vocabulary):
    tokenizer = vocabulary.tokenizer
    tags = "".join(TAGS)
    call = {"id": "1", "function": {"name": "f", "arguments": as_json({"text": tags})}}
    messages = [
        {"role": "user", "content": tags},
        {"role": "assistant", "content": tags, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": tags},
    ]
    chat = tokenizer.chat_template.render(messages, {}, max_tokens=2000)
    assert f"assistant:{tags}\n<|tool_call|>{json_list([('f', {'text': tags})])}</s>" in chat.text
    tokens = map(tokenizer.backend.id_to_token, tokenizer.chat_template.encode(chat, 2000))
    has_tokens = tokenizer.backend.token_to_id(TAGS[0]) is not None
    assert [token for token in tokens if token in TAGS] == ([*TAGS, "<|tool_call|>"] if has_tokens else [])
