"""Reads JSON as models write it: with Python's quotes and words, raw line breaks, stray commas and missing brackets."""

import re
from decimal import Decimal
from typing import Any

import msgspec

from hocket.runtime.http.parsers.scanner import Emit, Reading, Scanner, finish

QUOTES = ('"', "'")
MAX_DEPTH = 100  # What is nested deeper is read as text.
# The end of the text, a tag or a code fence ends whatever the model left open.
_ENDS = ("", "<", "`")
_AFTER_A_STRING = (*_ENDS, ",", ":", "}", "]")
_IN_A_STRING = re.compile(r"""[^"'\\]*""")
_BARE_KEY = re.compile(r"[^\s:=,}\]<`]*")
_BARE_VALUE = re.compile(r"[^\n,}\]<`]*")
_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "\\": "\\", "/": "/", '"': '"', "'": "'"}
_UNICODE_ESCAPE = re.compile(r"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u[0-9a-fA-F]{4}")
_LONGEST_ESCAPE = 12  # a surrogate pair
_ENCODER = msgspec.json.Encoder(decimal_format="number")


def dumps(value: Any) -> str:
    """Valid JSON for a value that was read here. Fractions are Decimals, so that they keep all their digits."""
    return msgspec.json.format(_ENCODER.encode(value), indent=0).decode()


def loads(text: str) -> Any:
    """The value that all of `text` spells. If it spells none, the text itself."""
    if not text.lstrip().startswith(("{", "[", *QUOTES)):
        return bare_value(text)
    scanner = Scanner.of(text)
    value = finish(read_value(scanner))
    return text if finish(scanner.peek()) else value


def read_value(scanner: Scanner, depth: int = 0) -> Reading[Any]:
    first = yield from scanner.peek()
    if first in QUOTES:
        return (yield from read_string(scanner))
    if first == "{" and depth < MAX_DEPTH:
        scanner.skip(1)
        members = {}
        while (key := (yield from read_key(scanner))) is not None:
            members[key] = yield from read_value(scanner, depth + 1)
        yield from scanner.skips("}")
        return members
    if first == "[" and depth < MAX_DEPTH:
        scanner.skip(1)
        items = []
        while (yield from _has_more(scanner)):
            items.append((yield from read_value(scanner, depth + 1)))
        yield from scanner.skips("]")
        return items
    text = yield from scanner.collect(_BARE_VALUE)
    return bare_value(text.strip() or "null")


def read_key(scanner: Scanner) -> Reading[str | None]:
    """Reads an object's next key, and its colon. At the object's end it returns None, and leaves the brace unread."""
    while (yield from _has_more(scanner)):
        if (yield from scanner.peek()) in QUOTES:
            key = yield from read_string(scanner)
        else:
            key = yield from scanner.collect(_BARE_KEY)
        if (yield from scanner.skips(":", "=")):
            return key
    return None


def read_string(scanner: Scanner) -> Reading[str]:
    """The scanner stands at the opening quote."""
    pieces: list[str] = []
    yield from stream_string(scanner, pieces.append)
    return "".join(pieces)


def stream_string(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """As `read_string`, but emits the characters as they arrive. Returns whether the string was closed."""
    quote = scanner.skip(1)
    while True:
        yield from scanner.run(_IN_A_STRING, emit)
        character = yield from scanner.ahead(1)
        if not character:
            return False
        if character == "\\":
            emit((yield from read_escape(scanner)))
        elif character != quote:
            emit(scanner.skip(1))
        else:
            # A quote that the model forgot to escape shows in what follows it.
            scanner.skip(1)
            blank = yield from scanner.blank()
            following = yield from scanner.ahead(1)
            if following in _AFTER_A_STRING or (following == quote and "\n" in blank):
                return True
            emit(quote + blank)


def read_escape(scanner: Scanner) -> Reading[str]:
    """A backslash that begins no escape stands for itself, as in a regular expression."""
    letter = (yield from scanner.ahead(2))[1:]
    if letter in _ESCAPES:
        scanner.skip(2)
        return _ESCAPES[letter]
    found = _UNICODE_ESCAPE.match((yield from scanner.ahead(_LONGEST_ESCAPE))) if letter == "u" else None
    if not found:
        return scanner.skip(1)
    digits = scanner.skip(len(found[0])).replace("\\u", "")
    return bytes.fromhex(digits).decode("utf-16-be", errors="replace")


def _has_more(scanner: Scanner) -> Reading[bool]:
    """Reads commas, and tells whether the array or object goes on."""
    while (yield from scanner.skips(",")):
        pass
    return (yield from scanner.peek()) not in (*_ENDS, "}", "]")


def bare_value(text: str) -> Any:
    word = text.strip()
    if _INTEGER.fullmatch(word):
        return int(word)
    if _NUMBER.fullmatch(word):
        return Decimal(word)
    return _WORDS.get(word.lower(), text)
