"""Reads text that arrives in pieces. A reading method is a generator, which yields when it needs the next piece."""

import functools
import re
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]
_BLANK = re.compile(r"\s*")
_WORD = re.compile(r'[^\s<>{"]*')


def ignore(text: str) -> None:
    pass


def finish(reading: Reading[T]) -> T:
    """The result of a reading whose scanner already has all of its text."""
    try:
        next(reading)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("A reading waits for more of a text that has ended.")


class Scanner:
    """A cursor in a growing text. What it reads does not depend on where the pieces were cut."""

    def __init__(self) -> None:
        self.cut = False  # The text has ended before its writer had finished.
        self._text = ""
        self._position = 0
        self._ended = False
        self._taken: list[str] = []

    @classmethod
    def of(cls, text: str, cut: bool = False) -> "Scanner":
        scanner = cls()
        scanner.feed(text, last=True, cut=cut)
        return scanner

    def feed(self, text: str, last: bool, cut: bool = False) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._ended = last
        self.cut = cut

    @property
    def num_unread(self) -> int:
        return len(self._text) - self._position

    @property
    def is_cut_off(self) -> bool:
        """Whether the reading has reached the place where the text was cut short."""
        return self.cut and not self.num_unread

    def taken(self) -> str:
        """What was read since the last call, less what `until` emitted: the text of what proved not to be markup."""
        taken = "".join(self._taken)
        self._taken = []
        return taken

    def unread(self, text: str) -> None:
        """Steps back over `text`, which must be what was read last."""
        taken = self.taken()
        if len(taken) > len(text):
            self._taken.append(taken[: len(taken) - len(text)])
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text = text + self._text[self._position :]
            self._position = 0

    def ahead(self, count: int) -> Reading[str]:
        """The next `count` characters, or all that are left. They stay unread."""
        while self.num_unread < count and not self._ended:
            yield
        return self._text[self._position : self._position + count]

    def skip(self, count: int) -> str:
        """Reads characters that were seen ahead."""
        piece = self._text[self._position : self._position + count]
        self._position += len(piece)
        if piece:
            self._taken.append(piece)
        return piece

    def run(self, characters: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Reads and emits a run of characters. The pattern is a class of characters with a `*`."""
        while True:
            found = characters.match(self._text, self._position)
            if found and found[0]:
                emit(self.skip(len(found[0])))
            if self.num_unread or self._ended:
                return
            yield

    def collect(self, characters: re.Pattern[str]) -> Reading[str]:
        """As `run`, but returns the characters together."""
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def blank(self) -> Reading[str]:
        return (yield from self.collect(_BLANK))

    def peek(self) -> Reading[str]:
        """Reads whitespace, and returns the next character. At the end of the text that is ""."""
        yield from self.blank()
        return (yield from self.ahead(1))

    def sees(self, *words: str) -> Reading[str]:
        """Reads whitespace, and returns the one of `words` that is next, or ""."""
        yield from self.blank()
        for word in words:
            while not self._ended and self._stops_within(word):
                yield
            if self._text.startswith(word, self._position):
                return word
        return ""

    def skips(self, *words: str) -> Reading[str]:
        """As `sees`, but also reads the word."""
        word = yield from self.sees(*words)
        return self.skip(len(word))

    def ends_within(self, *words: str) -> bool:
        """Whether all that is left of the text is nothing, or the first part of one of `words`."""
        return self._ended and any(map(self._stops_within, words))

    def ends_with(self, word: str) -> bool:
        """Whether `word` is all that is left."""
        return self._ended and self.num_unread == len(word) and self._text.endswith(word)

    def word(self) -> Reading[str]:
        """Reads whitespace, and a name."""
        yield from self.blank()
        return (yield from self.collect(_WORD))

    def drop_blank(self) -> Reading[None]:
        yield from self.blank()
        self.taken()

    def until(self, emit: Emit, *tags: str, pattern: str = "") -> Reading[str]:
        """Reads through the first of `tags` or match of `pattern`, which it returns, or to the end.

        Emits what came before, less the whitespace at its end. Text that may yet become a match is searched again with
        each piece, so the pattern's matches must be short. They must end in a fixed string, and hold none of the tags.
        """
        searched = _any_of(tags, pattern)
        while True:
            found = searched.search(self._text, self._position, partial=not self._ended)
            end = found.start() if found else len(self._text)
            if words := self._text[self._position : end].rstrip():
                emit(self.taken() + words)
                self._position += len(words)
            self.skip(end - self._position)
            if found and not found.partial:
                return self.skip(len(found[0]))
            if self._ended:
                return ""
            yield

    def verbatim(self, emit: Emit, *tags: str) -> Reading[str]:
        """As `until`, with the whitespace."""
        tag = yield from self.until(emit, *tags)
        if blank := self.taken().removesuffix(tag):
            emit(blank)
        return tag

    def between(self, *tags: str) -> Reading[tuple[str, str]]:
        """Reads through the first of `tags`. Returns that tag, and the text before it."""
        pieces: list[str] = []
        self.taken()
        tag = yield from self.verbatim(pieces.append, *tags)
        return tag, "".join(pieces)

    def rest(self, emit: Emit) -> Reading[None]:
        while True:
            emit(self._text[self._position :])
            self._position = len(self._text)
            if self._ended:
                return
            yield

    def _stops_within(self, word: str) -> bool:
        return self.num_unread < len(word) and word.startswith(self._text[self._position :])


@functools.cache
def _any_of(tags: tuple[str, ...], pattern: str) -> Any:
    """Unlike `re`, `regex` can tell where a match may begin that the text has not finished."""
    options = [*map(regex.escape, tags), pattern]
    return regex.compile("|".join(filter(None, options)))
