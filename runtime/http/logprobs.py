"""Logprobs in the shapes of OpenAI's two routes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.http.lazy_json import LazyList
from hocket.runtime.outputs import Logprob, TokenLogprobs

MIN_LOGPROB = -9999.0  # JSON has no infinity.
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class TokenRun:
    """Consecutive tokens of a completion's text: its echoed prompt, or some of its answer."""

    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprobs | None]
    offset: int  # where the first token starts in the choice's text


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, num_top: int, tokens_as_ids: bool) -> None:
        """`num_top` is how many of the likeliest tokens were asked for."""
        self._tokenizer = tokenizer
        self._num_top = num_top
        self._tokens_as_ids = tokens_as_ids or not tokenizer

    def chat(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> dict[str, Any]:
        def describe(token: int, logprob: Logprob) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(self._bytes(token))}

        def content() -> Iterator[dict[str, Any]]:
            for sampled, entry in zip(token_ids, logprobs, strict=True):
                top = [describe(token, logprob) for token, logprob in self._likeliest(entry)]
                yield describe(sampled, entry[sampled]) | {"top_logprobs": top}

        return {"content": LazyList(content())}

    def completion(self, runs: Sequence[TokenRun]) -> dict[str, LazyList]:
        def positions() -> Iterator[tuple[int, TokenLogprobs | None]]:
            for run in runs:
                yield from zip(run.token_ids, run.logprobs, strict=True)

        return {
            "tokens": LazyList(self._name(token) for run in runs for token in run.token_ids),
            "token_logprobs": LazyList(_finite(entry[token]) if entry else None for token, entry in positions()),
            "top_logprobs": LazyList(self._top(token, entry) if entry else None for token, entry in positions()),
            "text_offset": LazyList(offset for run in runs for offset in self._offsets(run)),
        }

    def num_characters(self, token_ids: Sequence[int]) -> int:
        """Counts the characters that start in these tokens."""
        data = b"".join(map(self._bytes, token_ids))
        return len(data.translate(None, delete=_UTF8_CONTINUATION_BYTES))

    def _top(self, sampled: int, entry: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens and the sampled one, by name."""
        top = [*self._likeliest(entry), (sampled, entry[sampled])]
        return {self._name(token): _finite(logprob) for token, logprob in top}

    def _offsets(self, run: TokenRun) -> Iterator[int]:
        offset = run.offset
        for token in run.token_ids:
            yield max(offset, 0)
            offset += self.num_characters([token])

    def _likeliest(self, entry: TokenLogprobs) -> list[tuple[int, Logprob]]:
        return sorted(entry.items(), key=lambda pair: pair[1].rank)[: self._num_top]

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _name(self, token: int) -> str:
        data = b"" if self._tokens_as_ids else self._bytes(token)
        if not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:  # Otherwise all fragments of characters would have the same name.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: Logprob) -> float:
    return max(MIN_LOGPROB, logprob.logprob)
