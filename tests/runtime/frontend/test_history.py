"""Whatever hocket returned is accepted in a history, and reaches the model."""

import functools
import re
from unittest import mock

import pytest
from jinja2.sandbox import SandboxedEnvironment

from hocket.runtime.frontend.chat.template import ChatTemplate
from support.chats import ALTERNATING, HARMONY, JOINING, SHORT_IDS, SINGLE_CALL, XML, call, chat_tokenizer, turn

TEMPLATES = {
    "xml": XML,
    "joining": JOINING,
    "alternating": ALTERNATING,
    "short-ids": SHORT_IDS,
    "single-call": SINGLE_CALL,
    "harmony": HARMONY,
}
FIRST, SECOND = "call_" + "1" * 24, "call_" + "2" * 24
USER = turn("user", "word1")


def calling(*arguments):
    calls = [call(call_id, "f", text) for call_id, text in zip((FIRST, SECOND), arguments, strict=False)]
    return turn("assistant", None, tool_calls=calls)


def result(call_id, content):
    return turn("tool", content, tool_call_id=call_id)


HISTORIES = {
    "two-instructions": [turn("system", "word2"), turn("developer", "word3"), USER],
    "late-instruction": [USER, turn("assistant", "word2"), turn("system", "word3"), turn("user", "word4")],
    "cut-call": [USER, calling('{"a": "word2'), result(FIRST, "word3"), turn("user", "word4")],
    "arguments-of-another-type": [USER, calling('["word2"]'), result(FIRST, "word3")],
    "null-result": [USER, calling(""), result(FIRST, None)],
    "no-result": [USER, calling('{"a": "word2"}'), turn("user", "word3")],
    "two-calls": [USER, calling('{"word2": 1}', '{"word3": 1}'), result(FIRST, "word4"), result(SECOND, "word5")],
    "cut-in-reasoning": [USER, turn("assistant", None, reasoning="a"), turn("user", "word2")],
}


@functools.cache
def loaded(source):
    return ChatTemplate(chat_tokenizer(source))


def rendered(source, messages):
    return loaded(source).render(messages, {"add_generation_prompt": False}, 100_000).text


@pytest.mark.parametrize("messages", HISTORIES.values(), ids=HISTORIES)
@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_every_word_of_a_history_is_in_the_prompt_once(source, messages):
    before = repr(messages)
    assert sorted(re.findall(r"word\d", rendered(source, messages))) == sorted(re.findall(r"word\d", before))
    assert repr(messages) == before


def test_a_template_without_tools_gets_calls_and_results_as_text():
    assert rendered(ALTERNATING, HISTORIES["two-calls"]) == (
        '[user]word1[assistant]{"name": "f", "parameters": {"word2": 1}}\n{"name": "f", "parameters": {"word3": 1}}'
        "[user]The result of f:\nword4\n\nThe result of f:\nword5"
    )


def test_an_early_deepseek_template_gets_a_call_in_deepseeks_own_form():
    def tag(name):
        return f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")

    # It shows calls only where the content is None, and transformers drops such a key.
    source = "{% for m in messages %}{{ m.content }}{% if m.content is none %}" + tag("sep") + "```json{% endif %}"
    expected = f"{tag('calls begin')}{tag('call begin')}function{tag('sep')}f\n```json\n{{}}\n```{tag('call end')}"
    assert expected in rendered(source + "{% endfor %}", [USER, calling("{}")])


def test_each_result_follows_its_own_call_where_a_turn_holds_one():
    messages = [USER, calling('{"a": 1}', '{"a": 2}'), result(SECOND, "two"), result(FIRST, "one")]
    assert rendered(SINGLE_CALL, messages) == '[user]word1[assistant]f{"a": 2};[tool]two[assistant]f{"a": 1};[tool]one'


def test_shortened_ids_still_pair_calls_with_their_results():
    prompt = rendered(SHORT_IDS, HISTORIES["two-calls"])
    first, second, first_result, second_result = re.findall(r"[0-9a-f]{9}\b", prompt)
    assert first == first_result != second == second_result


def test_a_history_that_the_template_takes_is_left_alone():
    messages = [turn("system", "a"), turn("system", "b"), USER, USER, turn("system", "c")]
    assert rendered(SINGLE_CALL, messages) == chat_tokenizer(SINGLE_CALL).apply_chat_template(messages, tokenize=False)


def test_harmony_gets_a_result_as_it_is():
    text = '{"hour": 12, "note": "a\\nb"}\n'
    assert f"<|message|>{text}<|end|>" in rendered(HARMONY, [USER, calling("{}"), result(FIRST, text)])


def test_harmony_keeps_reasoning_until_a_final_answer_at_a_cost_in_proportion_to_the_history():
    def history(rounds):
        thinking = [calling("{}") | {"reasoning": "why"}, result(FIRST, "a")]
        return [USER, *thinking * rounds, turn("assistant", "b"), USER, *thinking * rounds]

    look_up = SandboxedEnvironment.getattr
    lookups = []
    for rounds in (10, 100):
        with mock.patch.object(SandboxedEnvironment, "getattr", autospec=True, side_effect=look_up) as spy:
            assert rendered(HARMONY, history(rounds)).count("why") == rounds
        lookups.append(spy.call_count)
    assert 0 < lookups[1] <= 10 * lookups[0]
