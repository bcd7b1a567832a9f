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
    """An entry for each position. Without a tokenizer, tokens are not decoded."""

    __slots__ = ("_rows", "_tokenizer", "_width")

    def __init__(self, pieces: Sequence[LogprobRows], tokenizer: Tokenizer | None) -> None:
        self._width = pieces[0].width if pieces else 0
        self._rows = bytearray().join([piece.rows for piece in pieces])
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return len(self._rows) // self._row_bytes

    def __iadd__(self, later: Self) -> Self:
        self._rows += later._rows
        return self

    def __getitem__(self, index: int | slice) -> Any:
        positions = range(len(self))
        if isinstance(index, int):
            return self._unpack(positions[index])
        return [self._unpack(position) for position in positions[index]]

    def truncate(self, num_positions: int) -> None:
        del self._rows[num_positions * self._row_bytes :]

    @property
    def _row_bytes(self) -> int:
        """A row holds the sampled token's rank, then `width` token ids, then their logprobs, in 4 bytes each."""
        return 4 + 8 * self._width

    def _unpack(self, position: int) -> TokenLogprobs:
        width = self._width
        sampled_rank, *values = struct.unpack_from(f"=i{width}i{width}f", self._rows, position * self._row_bytes)
        token_ids = values[:width]
        logprobs = values[width:]
        ranks = [sampled_rank, *range(1, width)]  # The sampled token comes first, and then the likeliest in order.
        tokenizer = self._tokenizer
        return {
            token: Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else None)
            for token, logprob, rank in zip(token_ids, logprobs, ranks, strict=True)
        }


class PackedPromptLogprobs(Sequence[TokenLogprobs | None]):
    """An entry for each token of a prompt. The first is None, since nothing predicts that token."""

    def __init__(self, pieces: Sequence[LogprobRows], tokenizer: Tokenizer | None) -> None:
        self._after_first = PackedLogprobs(pieces, tokenizer)

    def __len__(self) -> int:
        return 1 + len(self._after_first)

    def __getitem__(self, index: int | slice) -> Any:
        positions = range(len(self))
        if isinstance(index, int):
            return self._entry(positions[index])
        return [self._entry(position) for position in positions[index]]

    def _entry(self, position: int) -> TokenLogprobs | None:
        return self._after_first[position - 1] if position else None
