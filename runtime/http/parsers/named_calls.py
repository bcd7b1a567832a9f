"""Reads tool calls that are a name, a tag, and the arguments in JSON."""

from hocket.runtime.frontend.chat.tags import DEEPSEEK_END_CALL, DEEPSEEK_SEPARATOR, KIMI_ARGUMENTS, KIMI_END_CALL
from hocket.runtime.http.parsers.arguments import read_json_arguments
from hocket.runtime.http.parsers.message import AssistantMessage
from hocket.runtime.http.parsers.scanner import Reading, Scanner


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


def _is_call(scanner: Scanner, message: AssistantMessage, name: str, end_tag: str) -> Reading[bool]:
    """Whether a name without the tag after it is a call all the same."""
    return name in message.tools and bool((yield from scanner.sees("{", "```", end_tag)))
