"""A model sees the tools even if its chat template leaves them out."""

import json

import pytest

from support.calls import DEEPSEEK, written_call
from support.grammars import Vocabulary

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
USER = {"role": "user", "content": "Rain?"}
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
WITHOUT_SYSTEM_ROLE = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS


def rendered(tokenizer, messages, tools=TOOLS):
    return tokenizer.chat_template.render(messages, {"tools": tools}, max_tokens=1000)


@pytest.mark.parametrize("template", [TURNS, WITHOUT_SYSTEM_ROLE, "{# no tools #}" + TURNS], ids=range(3))
def test_the_tools_come_after_the_instructions_and_before_the_question(tmp_path, template):
    tokenizer = Vocabulary(tmp_path, template=template).tokenizer
    prompt = rendered(tokenizer, [SYSTEM, USER]).text
    assert prompt.index("Be brief.") < prompt.index(json.dumps(FUNCTION)) < prompt.index("Rain?")
    assert json.dumps(FUNCTION) in rendered(tokenizer, [USER]).text
    assert rendered(tokenizer, [USER], tools=None).text == "[user]Rain?"


def test_a_template_that_shows_the_tools_gets_no_description(tmp_path):
    tokenizer = Vocabulary(tmp_path, template="{{ tools[0].function.name }}" + TURNS).tokenizer
    assert rendered(tokenizer, [USER]).text == "weather[user]Rain?"


@pytest.mark.parametrize(("parser", "fence"), [("deepseek_v3", "```json"), ("deepseek_v31", "")])
def test_deepseek_is_shown_its_own_form_of_a_call_in_its_own_tokens(tmp_path, parser, fence):
    separator = DEEPSEEK[2]
    tokenizer = Vocabulary(tmp_path, DEEPSEEK, template=f"{{# {separator}{fence} #}}{TURNS}").tokenizer
    chat = rendered(tokenizer, [USER], tools=[{"function": FUNCTION | {"description": separator}}])
    assert chat.text.startswith("[system]## Tools") and json.dumps(PARAMETERS) in chat.text
    assert written_call(parser, "NAME", "ARGUMENTS") in chat.text
    # The one in the tool's description stays text.
    assert tokenizer.chat_template.encode(chat, 1000).count(tokenizer.backend.token_to_id(separator)) == 1
