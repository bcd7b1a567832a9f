"""Logprobs in the shapes of OpenAI's two routes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.http.lazy_json import LazyList
from hocket.runtime.outputs import Logprob, TokenLogprobs

LEAST = -9999.0  # JSON has no infinity.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class ScoredTokens:
    """Consecutive tokens of a completion's text: its echoed prompt, or some of its answer."""

    token_ids: Sequence[int]
    entries: Sequence[TokenLogprobs | None]
    offset: int  # where the first token starts in the choice's text


class LogprobWriter:
    def __init__(self, text: Tokenizer | None, count: int, as_ids: bool) -> None:
        """`count` is how many of the likeliest tokens were asked for."""
        self._text, self._count, self._as_ids = text, count, as_ids or not text

    def chat(self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs]) -> dict[str, Any]:
        def described(token: int, score: Logprob) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": _finite(score), "bytes": list(self._bytes(token))}

        content = (
            described(token, entry[token]) | {"top_logprobs": [described(*pair) for pair in self._likeliest(entry)]}
            for token, entry in zip(token_ids, entries, strict=True)
        )
        return {"content": LazyList(content)}

    def completion(self, runs: Sequence[ScoredTokens]) -> dict[str, LazyList]:
        def scored() -> Iterator[tuple[int, TokenLogprobs | None]]:
            for run in runs:
                yield from zip(run.token_ids, run.entries, strict=True)

        return {
            "tokens": LazyList(self._name(token) for run in runs for token in run.token_ids),
            "token_logprobs": LazyList(entry and _finite(entry[token]) for token, entry in scored()),
            "top_logprobs": LazyList(entry and self._top_by_name(token, entry) for token, entry in scored()),
            "text_offset": LazyList(offset for run in runs for offset in self._offsets(run)),
        }

    def characters(self, token_ids: Sequence[int]) -> int:
        """How many start in these tokens."""
        return len(b"".join(map(self._bytes, token_ids)).translate(None, _CONTINUATION_BYTES))

    def _top_by_name(self, chosen: int, entry: TokenLogprobs) -> dict[str, float]:
        top = [*self._likeliest(entry), (chosen, entry[chosen])]
        return {self._name(token): _finite(score) for token, score in top}

    def _offsets(self, run: ScoredTokens) -> Iterator[int]:
        offset = run.offset
        for token in run.token_ids:
            yield max(offset, 0)
            offset += self.characters([token])

    def _likeliest(self, entry: TokenLogprobs) -> list[tuple[int, Logprob]]:
        return sorted(entry.items(), key=lambda pair: pair[1].rank)[: self._count]

    def _bytes(self, token: int) -> bytes:
        return self._text.token_bytes(token) if self._text else b""

    def _name(self, token: int) -> str:
        if not self._as_ids and (data := self._bytes(token)):
            try:
                return data.decode()
            except UnicodeDecodeError:  # Parts of characters would otherwise all have one name.
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return f"token_id:{token}"


def _finite(score: Logprob) -> float:
    return max(LEAST, score.logprob)
