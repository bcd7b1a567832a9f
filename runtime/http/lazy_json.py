"""JSON that is encoded a piece at a time, so that a large response neither holds the GIL nor lies in memory whole."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

PIECE_BYTES = 2**17
_GAP = b"\0"  # JSON escapes this byte, so it can stand for what is still to be encoded.


class LazyList:
    """A JSON array whose items are made and encoded only as the response is sent."""

    def __init__(self, items: Iterable[Any]) -> None:  # As a dataclass, msgspec would encode it by itself.
        self.items = items


class LazyEncoder:
    """`outline` encodes all but the LazyLists, and leaves gaps for them. `pieces` then fills the gaps, in order."""

    def __init__(self) -> None:
        self._left_out: deque[LazyList] = deque()
        self.outline = msgspec.json.Encoder(enc_hook=self._leave_gap).encode

    def pieces(self, outline: bytes) -> Iterator[bytes]:
        """Only the last has fewer than PIECE_BYTES."""
        piece = bytearray()
        for fragment in self._fragments(outline):
            piece += fragment
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
        yield bytes(piece)

    def _leave_gap(self, value: LazyList) -> msgspec.Raw:
        self._left_out.append(value)
        return msgspec.Raw(_GAP)

    def _fragments(self, outline: bytes) -> Iterator[bytes]:
        first, *after_gaps = outline.split(_GAP)
        lists = [self._left_out.popleft() for _ in after_gaps]
        yield first
        for lazy, after in zip(lists, after_gaps, strict=True):
            yield b"["
            for index, item in enumerate(lazy.items):
                if index:
                    yield b","
                yield from self._fragments(self.outline(item))
            yield b"]" + after
