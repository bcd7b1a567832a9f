"""Reads gpt-oss's answers: a sequence of messages, each `<|start|>`, a header, `<|message|>`, a body and an end."""

import re

from hocket.runtime.frontend.chat.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from hocket.runtime.frontend.chat.tags import HARMONY_STOPS
from hocket.runtime.http.parsers.arguments import read_json_arguments
from hocket.runtime.http.parsers.message import AssistantMessage
from hocket.runtime.http.parsers.scanner import Emit, Reading, Scanner, ignore

_ENDS = (END, *HARMONY_STOPS)
_OPENERS = (START, CHANNEL, CONSTRAIN)
MARKS = (*_ENDS, *_OPENERS, MESSAGE)
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def read_harmony(scanner: Scanner, message: AssistantMessage, thinks: bool, constrained: bool) -> Reading[None]:
    """A call counts as reasoning if no tools were offered. Without `thinks`, reasoning counts as content."""
    reasoning = _Paragraphs(message.reasoning)
    content = _Paragraphs(message.content)
    mark: str | None = None
    while mark != "":
        header = mark if mark in _OPENERS else ""
        if header or (yield from _sees_header(scanner)):
            mark, rest = yield from scanner.between(MESSAGE, "{", *_ENDS)
            header += rest
            if mark == "{":  # The model left <|message|> out.
                scanner.unread(mark)
            elif mark != MESSAGE:
                continue
        channel = _found(_CHANNEL, header)
        recipient = _found(_RECIPIENT, header)
        name = recipient.removeprefix("functions.")
        if name and (name in message.tools or (message.tools and name != recipient)):
            yield from read_json_arguments(scanner, message.call(name))
            mark = yield from scanner.verbatim(ignore, *MARKS)
        elif constrained and channel == "final":  # Its strings may spell a mark.
            return (yield from scanner.rest(message.content))
        else:
            hidden = channel == "analysis" or (recipient and channel != "final")
            field = reasoning if hidden and thinks else content
            mark = yield from field.read(scanner)


def _sees_header(scanner: Scanner) -> Reading[bool]:
    """The prompt has begun the first header. A model that writes no header is taken to give its answer."""
    found = yield from scanner.sees(*_OPENERS, "to=", "assistant<|", "assistant to=", "commentary to=")
    return bool(found) or scanner.ends_with("to")


def _found(pattern: re.Pattern[str], header: str) -> str:
    found = pattern.search(header)
    return found[1] if found else ""


class _Paragraphs:
    """Joins the bodies that go to one field."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._written = False
        self._gap = ""

    def read(self, scanner: Scanner) -> Reading[str]:
        self._gap = "\n\n" if self._written else ""
        return (yield from scanner.verbatim(self._write, *MARKS))

    def _write(self, text: str) -> None:
        self._emit(self._gap + text)
        self._written = True
        self._gap = ""
