"""gpt-oss's format: out of the model's text, and back into its template."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from hocket import SamplingParams, StructuredOutputsParams
from hocket.runtime.http.parsers.message_parser import Markup, MessageParser
from support.checkpoints import VOCABULARY, edited
from support.http import MODEL, http_server, saying
from support.threads import threaded_llm

MARKS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = MARKS
ASSISTANT, NEXT = f"{START}assistant", f"{END}{START}assistant"
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final"))
TO_F, F = f"{CHANNEL}commentary to=functions.f {CONSTRAIN}json{MESSAGE}", [("f", '{"a": 1}')]
HARMONY = Markup("openai_gptoss", "openai", dict.fromkeys("fg"))
# It has the published template's limits.
TEMPLATE = """{{ reasoning_effort }}{% for tool in tools or [] %}{{ "#" + tool.function.description }}
{%- for p in tool.function.parameters.properties.values() if "default" in p %}{{ "=" + p.default }}{% endfor %}
{%- endfor %}{% set last = namespace() %}{% for m in messages %}
{%- if "<|channel|>final" in m.content or (m.tool_calls and m.content and m.thinking) %}{{ raise_exception("no") }}
{%- elif m.tool_calls %}{% set last.call = m.tool_calls[0].function %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
<|start|>assistant to={{ last.call.name }}<|message|>{{ last.call.arguments | tojson }}<|call|>
{%- elif m.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- elif m.role != "system" or loop.first -%}
<|start|>{{ last.call.name if m.role == "tool" else m.role }}<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
SCHEMA = {"properties": {"a": {"enum": [1, 2], "default": 1}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
USER, ASKING = {"role": "user", "content": "a"}, f"{START}user{MESSAGE}a{NEXT}"


def parsed(pieces, markup=HARMONY, prompt=ASKING, cut=False):
    parser = MessageParser(markup, prompt)
    deltas = [parser.add(piece, at == len(pieces), cut and at == len(pieces)) for at, piece in enumerate(pieces, 1)]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    return (
        *("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")),
        [
            (first["function"]["name"], "".join(c["function"]["arguments"] for c in calls if c["index"] == index))
            for index, first in enumerate(call for call in calls if "id" in call)
        ],
    )


def assert_parsed_however_it_is_cut(text, expected, **how):
    for pieces in ([text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))):
        assert parsed(pieces, **how) == expected, pieces


ANSWERS = {
    "final": (f"{ANALYSIS}a < b{NEXT}{FINAL} c <|d\n", ("a < b", " c <|d\n", [])),
    "preamble": (f'{ANALYSIS}a{NEXT}{COMMENTARY}b{NEXT}{TO_F}{{"a": 1}}', ("a", "b", F)),
    "repeated": (f"{ANALYSIS}a{NEXT}{COMMENTARY}b{NEXT}{ANALYSIS}c{NEXT}{FINAL}d", ("a\n\nc", "b\n\nd", [])),
    "recipient-first": (f' to=functions.f{CHANNEL}commentary json{MESSAGE}{{"a": 1}}', ("", "", F)),
    "recipient-in-the-role": (f'{ANALYSIS}a{NEXT} to=functions.f{COMMENTARY}{{"a": 1}}', ("a", "", F)),
    "tight": (f'{CHANNEL}analysis to=functions.f{CONSTRAIN}json{MESSAGE}{{"a": 1}}', ("", "", F)),
    "no-namespace": (f'{CHANNEL}commentary to=f{MESSAGE}{{"a": 1}}', ("", "", F)),
    "two-calls": (f'{TO_F}{{"a": 1}}{CALL}{ASSISTANT} to=functions.g{COMMENTARY}{CALL}', ("", "", [*F, ("g", "{}")])),
    "mark-in-a-string": (f'{TO_F}{{"a": "{END}"}}', ("", "", [("f", f'{{"a": "{END}"}}')])),
    "built-in-tool": (f"{CHANNEL}commentary to=python code{MESSAGE}1 + 1", ("1 + 1", "", [])),
    "typed-final": (f"{CHANNEL}final {CONSTRAIN}json{MESSAGE}{{}}{RETURN}", ("", "{}", [])),
    "start-missing": (f"{ANALYSIS}a{END}{FINAL}b", ("a", "b", [])),
    "end-missing": (f"{ANALYSIS}a{ASSISTANT}{FINAL}b", ("a", "b", [])),
    "message-mark-missing": (f'{CHANNEL}commentary to=functions.f json{{"a": 1}}', ("", "", F)),
    "channel-mark-missing": (f'{ANALYSIS}a{END}commentary to=functions.f{MESSAGE}{{"a": 1}}', ("a", "", F)),
    "call-in-the-analysis": (f"{ANALYSIS}a{TO_F}{{'a': 1,}}", ("a", "", F)),
    "no-header": (" today", ("", " today", [])),
}


@pytest.mark.parametrize(("text", "expected"), ANSWERS.values(), ids=ANSWERS)
def test_channels_become_reasoning_content_and_calls(text, expected):
    assert_parsed_however_it_is_cut(text, expected)


def test_an_answer_that_ends_after_any_token_keeps_its_words_and_leaks_no_header():
    for tokens in (
        [CHANNEL, "analysis", MESSAGE, "A", END, START, "assistant", CHANNEL, "final", MESSAGE, "B"],
        [" to", "=functions", ".f", CHANNEL, "comment", "ary", " ", CONSTRAIN, "json", MESSAGE, '{"a', '":1}'],
    ):
        for said in (tokens[:count] for count in range(1, len(tokens) + 1)):
            calls = [("f", '{"a": 1}' * ('":1}' in said))] if " to" in said and MESSAGE in said else []
            expected = ("A" * ("A" in said), "B" * ("B" in said), calls)
            assert_parsed_however_it_is_cut("".join(said), expected, cut=True)


@given(st.lists(st.sampled_from([*MARKS, ANALYSIS, FINAL, TO_F, " to", "=", *'{}"< a']), max_size=8).map("".join))
def test_any_text_streams_to_what_it_gives_whole_and_shows_no_mark(text):
    assert_parsed_however_it_is_cut(text, whole := parsed([text]))
    assert "<|" not in whole[0] + whole[1]


def test_what_is_not_looked_for_is_kept_in_another_field():
    assert parsed([TO_F + "{}"], Markup("openai_gptoss", "openai")) == ("{}", "", [])
    assert parsed([f"{ANALYSIS}a{NEXT}{FINAL}b"], Markup("none", "openai")) == ("", "a\n\nb", [])


def test_a_message_that_the_prompt_began_goes_on():
    assert_parsed_however_it_is_cut(f" b{NEXT}{FINAL}c", (" b", "c", []), prompt=f"{ASKING}{ANALYSIS}a")


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    source, folder = tiny(vocab_size=VOCABULARY + len(MARKS)), tmp_path_factory.mktemp("harmony")
    edited(source, folder, "tokenizer_config.json", extra_special_tokens=MARKS)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with threaded_llm(folder) as llm, http_server(llm) as server:
        yield server


def answer(server, messages=(USER,), **asked):
    """The prompt's text, and the choice."""
    extra = {"return_token_ids": True}
    reply = server.client.chat.completions.create(model=MODEL, messages=messages, extra_body=extra, **asked)
    return server.service.frontend.tokenizer.decode(reply.prompt_token_ids), reply.choices[0]


def prompt_of(server, *messages, **asked):
    with saying(server, ""):
        return answer(server, messages, **asked)[0]


def functions_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_the_client_gets_the_same_streamed_or_not_and_can_send_it_back(server):
    state, text = ChatCompletionStreamState(), ANSWERS["preamble"][0]
    with saying(server, text):
        for chunk in server.client.chat.completions.create(model=MODEL, messages=[USER], tools=TOOLS, stream=True):
            state.handle_chunk(chunk)
        whole = answer(server, tools=TOOLS)[1]
    for choice in (whole, state.current_completion_snapshot.choices[0]):
        assert (choice.message.reasoning, choice.message.content, functions_of(choice.message)) == ("a", "b", F)
        assert choice.finish_reason == "tool_calls"
    prompt = prompt_of(server, USER, whole.message.model_dump(), {"role": "tool", "content": "7"})
    assert (
        prompt == f'{ASKING}{ANALYSIS}a{NEXT}{COMMENTARY}b{NEXT} to=f{MESSAGE}{{"a": 1}}{CALL}{START}f{MESSAGE}7{NEXT}'
    )


def test_marks_reach_the_parser_and_a_call_ends_the_answer(server):
    token = server.service.frontend.tokenizer.backend.token_to_id
    with saying(server, "") as accept:
        answer(server)
    assert accept.call_args.args[1]["skip_special_tokens"] is False
    _, choice = answer(server, logit_bias={token(CALL): 100}, max_tokens=5)
    assert (choice.token_ids, choice.finish_reason, choice.message.content) == ([token(CALL)], "stop", "")


@pytest.mark.parametrize(
    ("choice", "names"),
    [({"type": "function", "function": {"name": "f"}}, "f"), ("required", "fg")],
    ids=["named", "required"],
)
def test_a_demanded_call_follows_a_header_and_fits_its_schema(server, choice, names):
    prompt, choice = answer(server, tools=TOOLS, tool_choice=choice, reasoning_effort="none", max_tokens=100)
    [(name, arguments)] = functions_of(choice.message)
    assert prompt == f"low#=1#=1{ASKING}{ANALYSIS}{NEXT}"
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert name in names and json.loads(arguments) in ({"a": 1}, {"a": 2})


def test_a_constrained_answer_is_in_the_final_channel(server):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "to"}}}
    prompt, choice = answer(server, response_format=form, reasoning_effort="none")
    assert server.service.frontend.tokenizer.decode(choice.token_ids).startswith(f"{CHANNEL}final")
    assert (prompt, json.loads(choice.message.content)) == (f"low{ASKING}{ANALYSIS}{NEXT}", "to")


def test_a_chat_outside_http_keeps_the_marks_and_opens_the_final_channel_for_a_constraint(server):
    with threaded_llm(server.service.frontend.checkpoint.folder) as llm:
        mark = llm._frontend.tokenizer.backend.token_to_id(CHANNEL)
        (free,) = llm.chat([USER], SamplingParams(max_tokens=2, logit_bias={mark: 100}))
        (bound,) = llm.chat([USER], SamplingParams(structured_outputs=StructuredOutputsParams(choice=["ab"])))
    assert free.outputs[0].text == 2 * CHANNEL
    assert (bound.prompt, bound.outputs[0].text.removesuffix("</s>")) == (ASKING + FINAL, "ab")


def test_effort_and_tool_choice_shape_the_prompt(server):
    assert prompt_of(server, USER, reasoning_effort="high") == f"high{ASKING}"
    assert prompt_of(server, USER, reasoning_effort="none") == f"low{ASKING}{ANALYSIS}{NEXT}"
    assert prompt_of(server, USER, tools=TOOLS, tool_choice="none") == ASKING


def test_history_that_the_template_would_drop_or_refuse_is_rendered(server):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fgh"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    g, f, h = (f" to={name}{MESSAGE}{{}}{CALL}{START}" for name in "gfh")
    prompt = prompt_of(server, USER, {"role": "assistant", "tool_calls": calls}, *results)
    assert prompt == f"{ASKING}{g}g{MESSAGE}G{NEXT}{f}f{MESSAGE}F{NEXT}{h}assistant"
    raw = {"role": "assistant", "content": f"{ANALYSIS}b{NEXT}{FINAL}c"}
    prompt = prompt_of(server, {"role": "system", "content": "x"}, USER, raw, {"role": "developer", "content": "y"})
    assert prompt == f"{START}system{MESSAGE}x\n\ny{END}{ASKING}{FINAL}c{NEXT}"
