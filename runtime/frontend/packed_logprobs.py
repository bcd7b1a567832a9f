"""Logprobs as the workers packed them. A Logprob object takes twenty times the memory, and a microsecond to make.

So the threads that all requests share only pass bytes on, and a position is unpacked by whoever reads it.
"""

import struct
from collections.abc import Sequence
from typing import Any, Self

from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.outputs import Logprob, TokenLogprobs
from hocket.runtime.protocol.worker_messages import LogprobRows


class PackedLogprobs(Sequence[TokenLogprobs]):
    """An entry for each position. Without `text`, tokens are not decoded."""

    __slots__ = ("_rows", "_text", "_width")

    def __init__(self, parts: Sequence[LogprobRows], text: Tokenizer | None) -> None:
        self._width = parts[0].width if parts else 0
        self._rows = bytearray().join([part.rows for part in parts])
        self._text = text

    def __len__(self) -> int:
        return len(self._rows) // self._row_bytes

    def __iadd__(self, later: Self) -> Self:
        self._rows += later._rows
        return self

    def __getitem__(self, index: int | slice) -> Any:
        positions = range(len(self))
        return self._unpack(positions[index]) if isinstance(index, int) else list(map(self._unpack, positions[index]))

    @property
    def _row_bytes(self) -> int:
        return 4 + 8 * self._width

    def _unpack(self, position: int) -> TokenLogprobs:
        width = self._width
        chosen_rank, *values = struct.unpack_from(f"=i{width}i{width}f", self._rows, position * self._row_bytes)
        ranks = [chosen_rank, *range(1, width)]
        text = self._text
        return {
            token: Logprob(logprob, rank, text.token_text(token) if text else None)
            for token, logprob, rank in zip(values[:width], values[width:], ranks, strict=True)
        }


class PackedPromptLogprobs(Sequence[TokenLogprobs | None]):
    """An entry for each token of a prompt. The first is None, since nothing predicts that token."""

    def __init__(self, parts: Sequence[LogprobRows], text: Tokenizer | None) -> None:
        self._after_first = PackedLogprobs(parts, text)

    def __len__(self) -> int:
        return 1 + len(self._after_first)

    def __getitem__(self, index: int | slice) -> Any:
        positions = range(len(self))
        return self._entry(positions[index]) if isinstance(index, int) else list(map(self._entry, positions[index]))

    def _entry(self, position: int) -> TokenLogprobs | None:
        return self._after_first[position - 1] if position else None
