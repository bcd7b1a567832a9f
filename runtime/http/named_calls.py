"""Reads tool calls that are a name, a tag, and the arguments in JSON."""

from collections.abc import Mapping
from typing import Any

from hocket.runtime.http.message import Message
from hocket.runtime.http.scanner import Reading, Scanner


def deepseek_tag(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def read_deepseek_call(scanner: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[bool]:
    """V3.1 has the name before the tag. V3 has `function` there, then the name, and the JSON in a fence."""
    name = yield from scanner.word()
    if not name or not (yield from scanner.skips(deepseek_tag("tool sep"))):
        return False
    if name == "function" and not (yield from scanner.sees("{")):
        name = yield from scanner.word()
        if not name or not (yield from scanner.skips("```json")):
            return False
    message.call(name)
    yield from _arguments(scanner, message)
    return True


def read_kimi_call(scanner: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[bool]:
    """The name is in the id, as `functions.NAME:0`. The template writes the id back, so the client must get it."""
    call_id = yield from scanner.word()
    name = call_id.removeprefix("functions.").rsplit(":", 1)[0]
    if not name or not (yield from scanner.skips("<|tool_call_argument_begin|>")):
        return False
    message.call(name, call_id)
    yield from _arguments(scanner, message)
    return True


def _arguments(scanner: Scanner, message: Message) -> Reading[None]:
    if (yield from scanner.sees("{")):
        yield from scanner.value(message.arguments)
    else:
        message.arguments("{}")
