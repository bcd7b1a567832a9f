"""The parsers survive the slips that models make, and give the same result however the text is cut into pieces."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hocket.runtime.frontend.grammar.framing import Reasoning
from hocket.runtime.http.parsers.message_parser import Markup
from support.calls import DEEPSEEK, JSON_PARSERS, KIMI, PARSERS, XML_PARSERS, call_pieces, written_call
from support.parsing import assert_parsed_however_it_is_cut, parsed

PROPERTIES = {
    "text": {"type": "string"},
    "path": {"type": "string"},
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "sizes": {"type": "array", "items": {"$ref": "#/$defs/Size"}},
    "options": {"type": "object"},
}
TOOLS = {"save": {"properties": PROPERTIES, "$defs": {"Size": {"type": "number"}}}}
PATH = {"path": "a"}


def markup(parser):
    return Markup("qwen3", parser, TOOLS)


def check(parser, text, *calls, reasoned="", content="", **how):
    expected = [("save", json.dumps(arguments, ensure_ascii=False)) for arguments in calls]
    assert_parsed_however_it_is_cut(markup(parser), text, (reasoned, content, expected), **how)


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize(
    "text",
    [
        "<job>\n <parameter>a</parameter>\n</job>",
        "a\n</parameter>\nb </arg_value> c</parameter>",
        "</function></tool_call>",
        "Write <parameter=KEY> or <arg_key>, then it.",
        None,
    ],
    ids=["end-tag", "end-tags", "call-end", "unpaired", "whole-call"],
)
def test_an_argument_may_hold_the_markup_of_calls(parser, text):
    arguments = {"text": text or f"As in\n{written_call(parser, 'save', {'path': 'b', 'count': 1})}\nOK"} | PATH
    check(parser, written_call(parser, "save", arguments), arguments)


@pytest.mark.parametrize("parser", PARSERS)
def test_a_call_of_an_offered_tool_needs_none_of_its_tags(parser):
    begin, call, end = call_pieces(parser, "save", PATH)
    check(parser, f"Saving.\n\n{call}{end}", PATH, content="Saving.")
    check(parser, f"{call}\n{call}", PATH, PATH)
    check(parser, f"{begin}{call}\n{call}{end}", PATH, PATH)
    check(
        parser,
        f"{begin}{call}\nDone.",
        PATH,
        content="Done." if parser in ("hermes", "llama3_json", "glm45") else "\nDone.",
    )


@pytest.mark.parametrize("parser", PARSERS)
def test_without_its_tag_a_quoted_call_or_one_of_an_unknown_tool_stays_content(parser):
    for text in (f"See {call_pieces(parser, 'other', PATH)[1]}.", f"```\n{call_pieces(parser, 'save', PATH)[1]}\n```"):
        check(parser, text, content=text)


@pytest.mark.parametrize("parser", PARSERS)
def test_a_call_in_the_reasoning_counts_if_it_ends_the_turn_and_is_a_draft_otherwise(parser):
    call = written_call(parser, "save", PATH)
    draft = f"Perhaps {written_call(parser, 'save', {'path': 'b'})} but no."
    opened = dict(reasoning=Reasoning.OPEN)
    check(parser, f"Hm.\n{call}", PATH, reasoned="Hm.", **opened)
    check(parser, f"<think>Hm.\n{call}\n</think>\n", PATH, reasoned="Hm.")
    check(parser, f"{draft}\n{call}", PATH, reasoned=draft, **opened)
    check(parser, f"{draft}</think>{call}", PATH, reasoned=draft, **opened)
    check(parser, f"{call}</think>No.", reasoned=call, content="No.", **opened)
    check(parser, draft, reasoned=draft, **opened)
    check(parser, call, reasoned=call, cut=True, **opened)


@pytest.mark.parametrize(
    ("parser", "old", "new"),
    [
        ("qwen3_coder", "x\n</parameter>", "x"),
        ("qwen3_coder", "a\n</parameter>", "a"),
        ("qwen3_coder", "\n</parameter>", "</parameter>"),
        ("qwen3_coder", "</function>", ""),
        ("qwen3_coder", "\n", ""),
        ("qwen3_coder", "=save>", "=save"),
        ("qwen3_coder", "=path>", '="path">'),
        ("glm45", "x</arg_value>\n", "x"),
        ("glm45", "a</arg_value>\n", "a"),
        ("glm45", "\n", ""),
        ("deepseek_v31", DEEPSEEK[2], ""),
        ("kimi_k2", KIMI[2], ""),
    ],
    ids=range(12),
)
def test_a_tag_within_a_call_may_be_missing_or_misplaced(parser, old, new):
    arguments = {"text": "x"} | PATH
    check(parser, 2 * written_call(parser, "save", arguments).replace(old, new), arguments, arguments)


@pytest.mark.parametrize(
    ("parser", "form"), [("hermes", "qwen3_coder"), ("qwen3_coder", "hermes"), ("glm45", "hermes")]
)
def test_a_call_in_a_related_form_is_understood(parser, form):
    check(parser, written_call(form, "save", PATH), PATH)


@pytest.mark.parametrize("parser", JSON_PARSERS)
@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"text": "a\n\tb", "sizes": [1, 2,],}', {"text": "a\n\tb", "sizes": [1, 2]}),
        (
            "{'text': 'it's', force: True, 'options': {'a': None}}",
            {"text": "it's", "force": True, "options": {"a": None}},
        ),
        (r'{"text": "say "hi" \d \ud83c\udf89\ud800"}', {"text": 'say "hi" \\d 🎉\ufffd'}),
        ('{"sizes": [1, 2}', {"sizes": [1, 2]}),
        (json.dumps('{"count": 1}'), {"count": 1}),
        ('{"count": "3", "text": 1.50, "path": null, "sizes": ["2"]}', {"count": 3, "text": "1.50", "sizes": [2]}),
    ],
    ids=["control-and-commas", "python", "escapes", "bracket", "in-a-string", "types"],
)
def test_arguments_in_broken_json_come_out_valid_and_in_the_schemas_types(parser, text, arguments):
    check(parser, written_call(parser, "save", text), arguments)


@pytest.mark.parametrize("parser", XML_PARSERS)
def test_arguments_in_xml_are_read_as_the_schemas_types(parser):
    written = {
        "count": "3.0",
        "force": "TRUE",
        "sizes": "5",
        "options": "{'a': [True,]}",
        "text": "1e5",
        "path": "null",
    }
    meant = {"count": 3, "force": True, "sizes": [5], "options": {"a": [True]}, "text": "1e5", "path": "null"}
    check(parser, written_call(parser, "save", written), meant)
    check(parser, written_call(parser, "save", {"count": '"007"', "force": "None"}), {"count": 7})


@pytest.mark.parametrize("parser", PARSERS)
def test_a_call_that_was_cut_short_never_passes_for_whole(parser):
    arguments = {"text": "abc", "count": 12}
    text = written_call(parser, "save", arguments)
    for length in range(text.index("12") + 2):
        for _, sent in parsed(markup(parser), [text[:length]], cut=True)[2]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(sent)


@pytest.mark.parametrize("parser", PARSERS)
def test_the_start_of_a_next_calls_tag_is_no_content(parser):
    call = written_call(parser, "save", PATH)
    check(parser, call + call[:5], PATH, cut=True)


def test_a_constrained_answer_may_quote_a_call_and_keeps_its_leading_space():
    text = " " + json.dumps({"example": written_call("qwen3_coder", "save", PATH)})
    constrained = Markup("qwen3", "qwen3_coder", TOOLS, constrained=True)
    assert_parsed_however_it_is_cut(constrained, f"<think>a</think>\n\n{text}", ("a", text, []))


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<function=save>", "</function>", "<parameter=count>"),
    *("</parameter>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", '{"name": "save", "arguments": '),
    *("save", '"text":', "\\u00", "```", *DEEPSEEK, *KIMI, *"{}[]\"',:<\\ \n1"),
]


@pytest.mark.parametrize("parser", PARSERS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.data())
def test_a_damaged_call_streams_to_what_it_gives_whole_and_its_arguments_are_an_object(parser, data):
    text = "<think>a</think>" + written_call(parser, "save", {"text": "b", "sizes": [1]})
    for _ in range(3):
        start = data.draw(st.integers(0, len(text)))
        end = start + data.draw(st.integers(0, 12))
        text = text[:start] + data.draw(st.sampled_from(FRAGMENTS)) + text[end:]
    whole = parsed(markup(parser), [text])
    assert parsed(markup(parser), [*text, ""]) == whole
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


def num_python_calls(parser, pieces):
    count = 0

    def count_one(*_):
        nonlocal count
        count += 1

    sys.setprofile(count_one)
    try:
        parsed(markup(parser), pieces)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("parser", "start", "repeated"),
    [
        ("qwen3_coder", "", "<function=save><parameter=text>\na</parameter></function>"),
        ("qwen3_coder", "<function=save><parameter=text>", "a</parameter>"),
        ("hermes", "<think>", written_call("hermes", "save", PATH) + " or "),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"sizes": ', "[" * 10),
    ],
    ids=["misplaced-ends", "end-tags", "drafts", "nesting"],
)
def test_the_work_grows_no_faster_than_the_answer(parser, start, repeated):
    small, large = (num_python_calls(parser, [start, *[repeated] * count]) for count in (64, 192))
    assert large < 4 * small
