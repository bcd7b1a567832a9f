"""Reads gpt-oss's answers: a row of messages, each `<|start|>`, a header, `<|message|>`, a body and an end."""

import re
from collections.abc import Collection

from hocket.runtime.frontend.harmony_prompt import CHANNEL, CONSTRAIN, END, MESSAGE, START
from hocket.runtime.http.message import Message
from hocket.runtime.http.scanner import Emit, Reading, Scanner, ignore

STOPS = ("<|call|>", "<|return|>")
_ENDS, _OPENERS = (END, *STOPS), (START, CHANNEL, CONSTRAIN)
MARKS = (*_ENDS, *_OPENERS, MESSAGE)
_CHANNEL, _RECIPIENT = re.compile(r"<\|channel\|>\s*(\w+)"), re.compile(r"\bto=([^\s<]+)")


def open_header(prompt: str) -> str:
    """That of the message which the answer continues, if there is one."""
    header, opened, body = prompt.rpartition(START)[2].partition(MESSAGE)
    return START + header + MESSAGE if opened and not any(end in body for end in _ENDS) else ""


def read_harmony(scanner: Scanner, message: Message, names: Collection[str], thinks: bool) -> Reading[None]:
    """A call is reasoning unless there are tools' `names`. Reasoning is content unless it `thinks`."""
    reasoning, content = _Paragraphs(message.reasoning), _Paragraphs(message.content)
    mark: str | None = None
    while mark != "":
        header = mark if mark in _OPENERS else ""
        if header or (yield from _sees_header(scanner)):
            mark, rest = yield from scanner.between(MESSAGE, *_ENDS)
            if mark != MESSAGE:
                continue
            header += rest
        channel, recipient = _found(_CHANNEL, header), _found(_RECIPIENT, header)
        name = recipient.removeprefix("functions.")
        if name and (name in names or (names and name != recipient)):
            message.call(name)
            mark = yield from _arguments(scanner, message)
        else:
            hidden = channel == "analysis" or (recipient and channel != "final")
            mark = yield from (reasoning if hidden and thinks else content).read(scanner)


def _sees_header(scanner: Scanner) -> Reading[bool]:
    """The prompt has begun the first one. A model that writes none is taken to give its answer."""
    for mark in (*_OPENERS, "to="):
        if (yield from scanner.sees(mark)):
            return True
    return scanner.ends_with("to")


def _found(pattern: re.Pattern[str], header: str) -> str:
    return found[1] if (found := pattern.search(header)) else ""


def _arguments(scanner: Scanner, message: Message) -> Reading[str]:
    if (yield from scanner.sees("{")):
        yield from scanner.value(message.arguments)  # Its strings may spell a mark.
        return (yield from scanner.verbatim(ignore, *MARKS))
    mark, text = yield from scanner.between(*MARKS)
    message.arguments(text.strip() or "{}")
    return mark


class _Paragraphs:
    """Joins the bodies that go to one field."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._written, self._gap = emit, False, ""

    def read(self, scanner: Scanner) -> Reading[str]:
        self._gap = "\n\n" * self._written
        return (yield from scanner.verbatim(self._write, *MARKS))

    def _write(self, text: str) -> None:
        self._emit(self._gap + text)
        self._written, self._gap = True, ""
