"""Reads tool calls that are JSON objects with a name and arguments."""

from collections.abc import Collection

import msgspec

from hocket.runtime.http.message import Message
from hocket.runtime.http.scanner import Reading, Scanner, ignore

CALL, END_CALL = "<tool_call>", "</tool_call>"
_ARGUMENTS = ("arguments", "parameters")


def read_json_calls(scanner: Scanner, message: Message, names: Collection[str] | None = None) -> Reading[bool]:
    """One call, several in a row, or a list of them. Without tags, only `names` tell a call from an answer in JSON."""
    before = message.calls
    yield from scanner.skips("[")
    while (yield from _call(scanner, message, names)):
        for separator in ("}", ",", ";", "]", CALL):
            yield from scanner.skips(separator)
        yield from scanner.drop_blank()
    return message.calls > before


def _call(scanner: Scanner, message: Message, names: Collection[str] | None) -> Reading[bool]:
    named = sent = False
    held: list[str] = []
    more = yield from scanner.skips("{")
    while more and (key := (yield from _string(scanner))) and (yield from scanner.skips(":")):
        if key == "name" and not named:
            name = yield from _string(scanner)
            if not name or not (names is None or name in names):
                break
            named = True
            message.call(name)
        elif key in _ARGUMENTS and not (sent or held):
            sent = named and (yield from scanner.sees("{"))
            yield from scanner.value(message.arguments if sent else held.append)
        elif named or names is None or key == "type":
            yield from scanner.value(ignore)
        else:
            break
        more = yield from scanner.skips(",")
    if named and not sent:  # They came before the name, or as a string, or not at all.
        text = "".join(held)
        message.arguments("{}" if text in ("", "null", '""') else _decoded(text) or text)
    return named


def _string(scanner: Scanner) -> Reading[str | None]:
    pieces: list[str] = []
    yield from scanner.value(pieces.append)
    return _decoded("".join(pieces))


def _decoded(text: str) -> str | None:
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None
