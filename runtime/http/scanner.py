"""Reads text that arrives in pieces. A reading method is a generator, which yields when it needs the next piece."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]
_BLANK, _WORD = re.compile(r"\s*"), re.compile(r'[^\s<>{"]*')


def ignore(text: str) -> None:
    pass


class Scanner:
    """What is read does not depend on where the pieces were cut. A tag's only `<` is its first character."""

    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._taken: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def taken(self) -> str:
        """What was read since the last call, less what `until` emitted: the text of what proved not to be markup."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def sees(self, word: str) -> Reading[bool]:
        """Reads whitespace, and tells whether `word` is next."""
        while True:
            self._take(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            ahead = self._text[self._at : self._at + len(word)]
            if self._ended or ahead == word or not word.startswith(ahead):
                return ahead == word
            yield

    def skips(self, word: str) -> Reading[bool]:
        if found := (yield from self.sees(word)):
            self._take(self._at + len(word))
        return found

    def word(self) -> Reading[str]:
        """Reads whitespace, and a name."""
        yield from self.sees("{")
        word = ""
        while True:
            word += self._take(_WORD.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or self._ended:
                return word
            yield

    def drop_blank(self) -> Reading[None]:
        yield from self.sees("{")
        self.taken()

    def ends_with(self, word: str) -> bool:
        """Whether `word` is all that is left."""
        return self._ended and self._text[self._at :] == word

    def until(self, emit: Emit, *tags: str) -> Reading[str]:
        """Reads through the first of `tags`, which it returns, or to the end.

        Emits what came before, less the whitespace at its end.
        """
        pattern, longest = re.compile("|".join(map(re.escape, tags))), max(map(len, tags))
        while True:
            text, start = self._text, self._at
            if found := pattern.search(text, start):
                end = found.start()
            else:
                end = text.rfind("<", max(start, len(text) - longest + 1))
                if end < 0 or self._ended or not any(tag.startswith(text[end:]) for tag in tags):
                    end = len(text)
            if words := text[start:end].rstrip():
                emit(self.taken() + words if self._taken else words)
                self._at += len(words)
            self._take(found.end() if found else end)
            if found or self._ended:
                return found[0] if found else ""
            yield

    def verbatim(self, emit: Emit, *tags: str) -> Reading[str]:
        """As `until`, with the whitespace."""
        tag = yield from self.until(emit, *tags)
        if blank := self.taken().removesuffix(tag):
            emit(blank)
        return tag

    def between(self, *tags: str) -> Reading[tuple[str, str]]:
        """The first of `tags`, and all from here to it."""
        pieces: list[str] = []
        self.taken()
        return (yield from self.verbatim(pieces.append, *tags)), "".join(pieces)

    def rest(self, emit: Emit) -> Reading[None]:
        while True:
            emit(self._text[self._at :])
            self._at = len(self._text)
            yield

    def value(self, emit: Emit) -> Reading[None]:
        """Emits a JSON value's text, without checking it. A tag ends one that the model left open."""
        yield from self.sees("{")
        depth, quoted, escaped = 0, False, False
        while True:
            text, end = self._text, self._at
            while end < len(text):
                character = text[end]
                if escaped:
                    escaped = False
                elif quoted:
                    quoted, escaped = character != '"', character == "\\"
                elif character == "<" or (not depth and character in ",:}] \t\r\n"):
                    break
                else:
                    quoted, depth = character == '"', depth + (character in "{[") - (character in "}]")
                end += 1
            emit(self._take(end))
            if end < len(text) or self._ended:
                return
            yield

    def _take(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        if piece:
            self._taken.append(piece)
        return piece
