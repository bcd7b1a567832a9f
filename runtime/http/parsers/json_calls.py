"""Reads tool calls that are JSON objects with a name and arguments."""

from typing import Any

from hocket.runtime.http.parsers.arguments import ArgumentWriter, read_json_arguments
from hocket.runtime.http.parsers.lenient_json import QUOTES, dumps, read_string, read_value
from hocket.runtime.http.parsers.message import AssistantMessage
from hocket.runtime.http.parsers.scanner import Reading, Scanner, finish

_ARGUMENTS = ("arguments", "parameters")
_CALL_KEYS = (*_ARGUMENTS, "name", "type", "id")


def read_json_calls(scanner: Scanner, message: AssistantMessage, tagged: bool = True) -> Reading[bool]:
    """One call, several in a row, or a list of them.

    Without a tag before it, only the name of an offered tool tells a call from an answer in JSON.
    """
    before = message.calls
    yield from scanner.skips("```json", "```")
    yield from scanner.skips("[")
    while (yield from _call(scanner, message, tagged)):
        while (yield from scanner.skips("}", "]", ",", ";")):
            pass
        scanner.taken()
    return message.calls > before


def _call(scanner: Scanner, message: AssistantMessage, tagged: bool) -> Reading[bool]:
    if not (yield from scanner.skips("{")):
        return False
    writer: ArgumentWriter | None = None
    sent = False
    held: dict[str, Any] = {}  # the members that could not be sent as they came
    while (yield from scanner.peek()) in QUOTES:
        key = yield from read_string(scanner)
        if not (yield from scanner.skips(":")) or not (tagged or writer or key in _CALL_KEYS):
            break
        if key == "name" and not writer:
            name = yield from read_value(scanner)
            if not name or not isinstance(name, str) or scanner.is_cut_off:
                break
            if not tagged and name not in message.tools:
                break
            writer = message.call(name)
        elif key in _ARGUMENTS and writer and not sent:
            yield from read_json_arguments(scanner, writer)
            sent = True
        else:
            held[key] = yield from read_value(scanner)
        yield from scanner.skips(",")
    if writer and not sent and not scanner.is_cut_off:
        # The arguments came before the name, or stand beside it, or there are none.
        beside = {key: value for key, value in held.items() if key in writer.schema.keys}
        arguments = next((held[key] for key in _ARGUMENTS if key in held), beside)
        finish(read_json_arguments(Scanner.of(dumps(arguments)), writer))
    return writer is not None
