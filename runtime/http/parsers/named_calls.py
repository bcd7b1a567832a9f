"""Reads tool calls that are a name, a tag, and the arguments in JSON."""

import re

from hocket.runtime.frontend.chat.tags import (
    DEEPSEEK_END_CALL,
    DEEPSEEK_SEPARATOR,
    KIMI_ARGUMENTS,
    KIMI_END_CALL,
    MISTRAL_ARGUMENTS,
    MISTRAL_ID,
)
from hocket.runtime.http.parsers.arguments import read_json_arguments
from hocket.runtime.http.parsers.json_calls import read_json_calls
from hocket.runtime.http.parsers.message import AssistantMessage
from hocket.runtime.http.parsers.scanner import Reading, Scanner

_MISTRAL_WORD = re.compile(r"[^\s\[{]*")


def read_deepseek_call(scanner: Scanner, message: AssistantMessage) -> Reading[bool]:
    """V3.1 has the name before the tag. V3 has `function` there, then the name, and the JSON in a fence."""
    name = yield from scanner.word()
    separated = yield from scanner.skips(DEEPSEEK_SEPARATOR)
    if name == "function" and separated and not (yield from scanner.sees("{")):
        name = yield from scanner.word()
        separated = yield from scanner.sees("```")
    if not name or not (separated or (yield from _is_call(scanner, message, name, DEEPSEEK_END_CALL))):
        return False
    yield from read_json_arguments(scanner, message.call(name))
    return True


def read_kimi_call(scanner: Scanner, message: AssistantMessage) -> Reading[bool]:
    """The name is in the id, as `functions.NAME:0`. The template writes the id back, so the client must get it."""
    call_id = yield from scanner.word()
    name = call_id.removeprefix("functions.").rsplit(":", 1)[0]
    separated = yield from scanner.skips(KIMI_ARGUMENTS)
    if not name or not (separated or (yield from _is_call(scanner, message, name, KIMI_END_CALL))):
        return False
    yield from read_json_arguments(scanner, message.call(name, call_id))
    return True


def read_mistral_calls(scanner: Scanner, message: AssistantMessage) -> Reading[bool]:
    """Older models write a JSON list. Newer ones write `NAME[ARGS]{...}`, some with `[CALL_ID]ID` after the name."""
    if (yield from scanner.sees("[", "{")):
        return (yield from read_json_calls(scanner, message))
    name = yield from scanner.collect(_MISTRAL_WORD)
    if (yield from scanner.skips(MISTRAL_ID)):  # The client gets an id of ours, which is sure to be unique.
        yield from scanner.blank()
        yield from scanner.collect(_MISTRAL_WORD)
    separated = yield from scanner.skips(MISTRAL_ARGUMENTS)
    if not name or not (separated or (name in message.tools and (yield from scanner.sees("{")))):
        return False
    yield from read_json_arguments(scanner, message.call(name))
    return True


def _is_call(scanner: Scanner, message: AssistantMessage, name: str, end_tag: str) -> Reading[bool]:
    """Whether a name without the tag after it is a call all the same."""
    return name in message.tools and bool((yield from scanner.sees("{", "```", end_tag)))
