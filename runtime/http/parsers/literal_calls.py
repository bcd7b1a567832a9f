"""Reads tool calls whose arguments are literals: Python's `[f(a="b")]`, and FunctionGemma's `call:f{a:1}`.

Nothing is evaluated. A value that is no literal, such as `1 + 2`, is passed on as a string.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

from hocket.runtime.frontend.chat import tags
from hocket.runtime.http.parsers import lenient_json
from hocket.runtime.http.parsers.arguments import ArgumentWriter
from hocket.runtime.http.parsers.message import AssistantMessage
from hocket.runtime.http.parsers.scanner import Reading, Scanner

# Reads a string if one is next, and otherwise returns None.
_StringReader = Callable[[Scanner], Reading[str | None]]
_NAME = re.compile(r"[\w.-]*")
_BARE_KEY = re.compile(r"[^:,)\]}<]*")
_BARE_VALUE = re.compile(r"[^,()\]}<]*")
_IN_A_STRING = re.compile(r"""[^"'\\]*""")
_PYTHON_QUOTES = ('"""', "'''", '"', "'")
_CODE_POINT = re.compile(r"\\x[0-9a-fA-F]{2}|\\U[0-9a-fA-F]{8}")
_CODE_POINT_LENGTHS = {"\\x": 4, "\\U": 10}
_SURROGATES = range(0xD800, 0xE000)
_CLOSERS = (")", "]", "}")
_TAGS_AFTER_A_CALL = (tags.GEMMA_END_CALL, tags.GEMMA_CALL)


def read_python_calls(scanner: Scanner, message: AssistantMessage) -> Reading[bool]:
    """A list of calls. Only the name of an offered tool tells it from other text in brackets."""
    yield from scanner.skips("[")
    name = yield from _python_name(scanner)
    if name not in message.tools:
        return False
    while name:
        yield from _read_python_arguments(scanner, message.call(name))
        yield from scanner.skips(",")
        scanner.taken()
        name = yield from _python_name(scanner)
    scanner.unread(scanner.taken())
    return True


def read_gemma_call(scanner: Scanner, message: AssistantMessage) -> Reading[bool]:
    yield from scanner.skips(tags.GEMMA_NAME)
    name = yield from scanner.word()
    if not name or not (yield from scanner.skips("{")):
        return False
    writer = message.call(name)
    while (yield from _has_more(scanner)):
        key = yield from _read_key(scanner, _gemma_string)
        value = yield from _read_value(scanner, _gemma_string)
        if not scanner.is_cut_off:
            writer.add(key, value)
    yield from _close(scanner, writer)
    return True


def _python_name(scanner: Scanner) -> Reading[str]:
    """Reads a function's name and its opening parenthesis. Returns "" if something else is next."""
    yield from scanner.blank()
    name = yield from scanner.collect(_NAME)
    return name if name and (yield from scanner.skips("(")) else ""


def _read_python_arguments(scanner: Scanner, writer: ArgumentWriter) -> Reading[None]:
    position = 0
    while (yield from _has_more(scanner)):
        scanner.taken()
        key = yield from scanner.collect(_NAME)
        if not (yield from scanner.skips("=")):
            scanner.unread(scanner.taken())
            # A surplus argument goes under its position, so that the tool can name the fault.
            declared = writer.schema.keys
            key = declared[position] if position < len(declared) else str(position)
        value = yield from _read_value(scanner, _python_string)
        if not scanner.is_cut_off:
            writer.add(key, value)
        position += 1
    yield from _close(scanner, writer)


def _close(scanner: Scanner, writer: ArgumentWriter) -> Reading[None]:
    if (yield from scanner.skips(*_CLOSERS)) or not scanner.is_cut_off:
        writer.close()


def _has_more(scanner: Scanner) -> Reading[bool]:
    """Reads commas, and tells whether the arguments, the list or the mapping go on."""
    while (yield from scanner.skips(",")):
        pass
    if (yield from scanner.sees(*_CLOSERS, *_TAGS_AFTER_A_CALL)):
        return False
    return bool((yield from scanner.peek()))


def _read_key(scanner: Scanner, read_string: _StringReader) -> Reading[str]:
    key = yield from read_string(scanner)
    if key is None:
        key = (yield from scanner.collect(_BARE_KEY)).strip()
    yield from scanner.skips(":")
    return key


def _read_value(scanner: Scanner, read_string: _StringReader, depth: int = 0) -> Reading[Any]:
    string = yield from read_string(scanner)
    if string is not None:
        return string
    opener = (yield from scanner.skips("{", "[", "(")) if depth < lenient_json.MAX_DEPTH else ""
    if not opener:
        return (yield from _read_bare_value(scanner))
    members = {}
    items = []
    while (yield from _has_more(scanner)):
        if opener == "{":
            key = yield from _read_key(scanner, read_string)
            members[key] = yield from _read_value(scanner, read_string, depth + 1)
        else:
            items.append((yield from _read_value(scanner, read_string, depth + 1)))
    yield from scanner.skips(*_CLOSERS)
    return members if opener == "{" else items


def _read_bare_value(scanner: Scanner) -> Reading[Any]:
    """A number, a word such as `True`, or else text, within which parentheses come in pairs."""
    pieces: list[str] = []
    depth = 0
    while True:
        yield from scanner.run(_BARE_VALUE, pieces.append)
        character = yield from scanner.ahead(1)
        if not character or (yield from scanner.sees(*_TAGS_AFTER_A_CALL)):
            break
        if character not in "(<" and not depth:
            break
        depth += {"(": 1, ")": -1}.get(character, 0)
        pieces.append(scanner.skip(1))
    return lenient_json.bare_value("".join(pieces).strip() or "null")


def _gemma_string(scanner: Scanner) -> Reading[str | None]:
    if not (yield from scanner.skips(tags.GEMMA_QUOTE)):
        return None
    _, text = yield from scanner.between(tags.GEMMA_QUOTE)
    return text


def _python_string(scanner: Scanner) -> Reading[str | None]:
    quote = yield from scanner.skips(*_PYTHON_QUOTES)
    if not quote:
        return None
    pieces: list[str] = []
    while True:
        yield from scanner.run(_IN_A_STRING, pieces.append)
        following = yield from scanner.ahead(len(quote))
        if following in ("", quote):
            scanner.skip(len(following))
            return "".join(pieces)
        if following.startswith("\\"):
            pieces.append((yield from _read_python_escape(scanner)))
        else:
            pieces.append(scanner.skip(1))


def _read_python_escape(scanner: Scanner) -> Reading[str]:
    """Python has two ways to give a character's number that JSON lacks."""
    length = _CODE_POINT_LENGTHS.get((yield from scanner.ahead(2)), 0)
    escape = yield from scanner.ahead(length)
    if not _CODE_POINT.fullmatch(escape):
        return (yield from lenient_json.read_escape(scanner))
    number = int(scanner.skip(length)[2:], 16)
    return chr(number) if number <= sys.maxunicode and number not in _SURROGATES else escape
