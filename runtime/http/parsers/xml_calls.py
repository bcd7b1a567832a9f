"""Reads tool calls with tags around each argument, whose type only the tool's schema tells.

Nothing in a value is escaped, so a value may hold the very tags that end it. It is first read as if the model had made
no slip. If no end is found that way, it is read again, and ends at the first place where it can.
"""

import contextlib
from typing import Any, NamedTuple

import msgspec

from hocket.runtime.frontend.chat import tags
from hocket.runtime.frontend.grammar.subschema import Subschema
from hocket.runtime.http.parsers import lenient_json
from hocket.runtime.http.parsers.arguments import ArgumentWriter, read_json_arguments
from hocket.runtime.http.parsers.json_calls import read_json_calls
from hocket.runtime.http.parsers.message import AssistantMessage
from hocket.runtime.http.parsers.scanner import Reading, Scanner

# The first reading gives up after this many keys within a value, which bounds how often a text is read.
MAX_QUOTED_KEYS = 32
_LONGEST_KEY = 128
_CALL_ENDS = (tags.QWEN_END_FUNCTION, tags.END_CALL)
_AFTER_A_CALL = (*_CALL_ENDS, tags.CALL, tags.QWEN_FUNCTION)
_PYTHON_WORDS = ("True", "False", "None")  # as Qwen's template writes them


class _Form(NamedTuple):
    begin_key: str
    end_key: str
    begin_value: str
    end_value: str
    padding: str  # on each side of a value


_QWEN = _Form(tags.QWEN_PARAMETER, ">", begin_value="", end_value=tags.QWEN_END_PARAMETER, padding="\n")
_GLM = _Form(tags.GLM_KEY, tags.GLM_END_KEY, begin_value=tags.GLM_VALUE, end_value=tags.GLM_END_VALUE, padding="")


def read_qwen_call(scanner: Scanner, message: AssistantMessage) -> Reading[bool]:
    """Qwen's models write calls in XML or in JSON, and sometimes not in the form that their template asks for."""
    if not (yield from scanner.skips(tags.QWEN_FUNCTION)):
        return (yield from read_json_calls(scanner, message))
    name = yield from scanner.word()
    if not name or not ((yield from scanner.skips(">")) or (yield from scanner.sees(_QWEN.begin_key))):
        return False
    yield from _read_arguments(scanner, message.call(name), _QWEN)
    return True


def read_glm_call(scanner: Scanner, message: AssistantMessage) -> Reading[bool]:
    name = yield from scanner.word()
    if not name:
        return (yield from read_json_calls(scanner, message))
    followers = [_GLM.begin_key, tags.END_CALL]
    if name in message.tools:
        followers.append("{")
    if not (yield from scanner.sees(*followers)):
        return False
    yield from _read_arguments(scanner, message.call(name), _GLM)
    return True


def _read_arguments(scanner: Scanner, writer: ArgumentWriter, form: _Form) -> Reading[None]:
    if (yield from scanner.sees("{")):
        return (yield from read_json_arguments(scanner, writer))
    while (yield from scanner.skips(form.begin_key)):
        closed, key = yield from scanner.between(form.end_key)
        if not closed:
            break
        key = key.strip().strip("\"'")
        if form.begin_value:
            yield from scanner.skips(form.begin_value)
        text = yield from _read_well_formed_value(scanner, form)
        if text is None:
            text = yield from _read_sloppy_value(scanner, form, set(writer.schema.keys) - writer.keys - {key})
        text = text.removeprefix(form.padding).removesuffix(form.padding)
        writer.add(key, _value_of(text, writer.schema.member(key)))
    if not (scanner.cut and scanner.ends_within(form.begin_key, *_CALL_ENDS)):
        writer.close()


def _read_well_formed_value(scanner: Scanner, form: _Form) -> Reading[str | None]:
    """Tags within the value come in pairs, or stand where the call cannot go on. Returns None, unread, otherwise."""
    padded = bool(form.padding) and (yield from scanner.ahead(1)) == form.padding
    pieces = [""]
    num_keys = 0
    depth = 0
    while num_keys <= MAX_QUOTED_KEYS:
        tag, text = yield from scanner.between(form.begin_key, form.end_value)
        starts_a_line = (text or pieces[-1]).endswith("\n")
        pieces.append(text)
        if not tag:
            if scanner.cut:
                return "".join(pieces)
            break
        if tag == form.begin_key:
            num_keys += 1
            depth += 1
        elif depth:
            depth -= 1
        elif (starts_a_line or not padded) and (yield from _goes_on(scanner, form.begin_key)):
            return "".join(pieces)
        pieces.append(tag + scanner.taken())
    scanner.unread("".join(pieces))
    return None


def _read_sloppy_value(scanner: Scanner, form: _Form, missing_keys: set[str]) -> Reading[str]:
    """The value's end tag may be misplaced. If it is left out, one of `missing_keys` or the call's end takes over."""
    pieces: list[str] = []
    while True:
        tag, text = yield from scanner.between(form.begin_key, form.end_value, *_CALL_ENDS)
        pieces.append(text)
        if not tag:
            value, end_tag, rest = "".join(pieces).rpartition(form.end_value)
            if not end_tag:
                return rest
            scanner.unread(rest)
            return value
        if tag == form.begin_key:
            key = (yield from scanner.ahead(_LONGEST_KEY)).partition(form.end_key)[0]
            ends = key in missing_keys and text.endswith(form.padding)
        elif tag == form.end_value:
            ends_its_line = text.endswith(form.padding) and (yield from scanner.ahead(1)) == "\n"
            ends = ends_its_line or (yield from _goes_on(scanner, form.begin_key))
        else:
            ends = yield from _goes_on(scanner)
        read = tag + scanner.taken()
        if ends:
            if tag != form.end_value:
                scanner.unread(read)
            return "".join(pieces)
        pieces.append(read)


def _goes_on(scanner: Scanner, *more_tags: str) -> Reading[bool]:
    """Whether the markup of calls comes next, or the end of the answer."""
    followers = (*more_tags, *_AFTER_A_CALL)
    return bool((yield from scanner.sees(*followers))) or scanner.ends_within(*followers)


def _value_of(text: str, schema: Subschema) -> Any:
    """The text is a string, unless it is the JSON of another type that the schema allows."""
    value: Any = text
    if text.strip() in _PYTHON_WORDS:
        value = lenient_json.loads(text)
    elif schema.types != {"string"}:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            msgspec.json.decode(text, type=msgspec.Raw)  # Prose that only resembles JSON fails here.
            value = lenient_json.loads(text)
    return value if schema.allows(value) and not isinstance(value, str) else text
