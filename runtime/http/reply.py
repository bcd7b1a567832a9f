"""Runs one call's requests to generate, and sends the answers whole or as a stream."""

import abc
import collections
import functools
import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from hocket.runtime.errors import HocketError
from hocket.runtime.frontend.input_processor import Prompt, TokenizedRequest
from hocket.runtime.http.bodies import Generation
from hocket.runtime.http.failures import failure
from hocket.runtime.http.lazy_json import LazyEncoder, LazyList
from hocket.runtime.http.responses import CancelOnDisconnect, send_json, send_pieces
from hocket.runtime.outputs import Delta, TokenLogprobs
from hocket.runtime.service.answer_size import encoded_size
from hocket.runtime.service.output_stream import OutputStream, extended
from hocket.runtime.service.pools import Job, in_pool_if_large
from hocket.runtime.service.service import Service

News = list[tuple[int, Delta]]
Part = Delta  # of one choice: what it gained, or all of it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Reply(CancelOnDisconnect):
    """A subclass gives a route's shapes."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, service: Service, body: Generation, prompts: Sequence[Prompt], given: dict[str, Any]) -> None:
        super().__init__()
        self._service, self._given = service, given
        self._prompts = [_with_salt(prompt, body.cache_salt) for prompt in prompts]
        self._stream, self._n, self._text = body.stream, body.n, service.frontend.text
        self._with_usage = body.stream_options.include_usage
        self._running_usage = self._with_usage and body.stream_options.continuous_usage_stats
        self._with_ids = body.return_token_ids or not self._text
        self._echo = body.echo
        self._encoder = LazyEncoder()
        self._requests: Sequence[TokenizedRequest] = ()
        self._prompt_logprobs: dict[int, Sequence[TokenLogprobs | None]] = {}
        self._cached_tokens: dict[int, int] = {}
        self._prompt_tokens = self._completion_tokens = 0
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(16)}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": service.model_name,
        }
        self._event_head = b"data: " + encode(self._head)[:-1] + b',"choices":['
        self._event_tail = b'],"usage":null}\n\n' if self._with_usage else b"]}\n\n"

    @abc.abstractmethod
    def _choice(self, prompt: int, part: Part) -> dict[str, Any]:
        """An entry of `choices`."""

    def _check(self) -> None:
        """The last chance to refuse the requests, which are now tokenized."""

    def _about_prompt(self, prompt: int, with_logprobs: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {"prompt_token_ids": self._requests[prompt].token_ids} if self._with_ids else {}
        return fields | {"prompt_logprobs": LazyList(self._prompt_logprobs[prompt])} if with_logprobs else fields

    def _ended(self, choice: dict[str, Any], part: Part) -> dict[str, Any]:
        """Adds the fields that both routes' choices have."""
        choice["finish_reason"] = part.finish_reason
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        if self._with_ids:
            choice["token_ids"] = part.token_ids
        return choice

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        answers = await self._service.accept(self._prompts, self._given, scope["user"], scope["body_size"])
        self._requests, self._prompt_tokens = answers.requests, sum(len(r.token_ids) for r in answers.requests)
        self._check()
        with answers:
            if self._stream:
                return await self._send_events(answers, send)
            whole = await _whole_deltas(answers)
        await send_json(functools.partial(self._whole, whole), self._encoded_size(whole), send)

    def _encoded_size(self, news: News) -> int:
        """About the most bytes that the response may take for these deltas."""
        params = self._requests[0].params
        size = encoded_size(sum(len(delta.token_ids) for _, delta in news), params.logprobs)
        if self._echo or params.prompt_logprobs is not None:
            size += encoded_size(self._n * self._prompt_tokens, params.prompt_logprobs)
        return size

    async def _send_events(self, answers: OutputStream, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        may_be_large = self._echo or self._requests[0].params.logprobs is not None
        last = b""
        try:
            async for news in answers:  # `send` waits while the socket is full.
                if may_be_large:
                    size = self._encoded_size(news)
                    outline = await in_pool_if_large(Job.ENCODE, size, functools.partial(self._events, news))
                    await send_pieces(self._encoder.pieces(outline), size, send)
                else:
                    await send({"type": "http.response.body", "body": self._events(news), "more_body": True})
            if self._with_usage:
                last = self._event_head + self._usage_tail()
        except HocketError as error:
            last = b"data: %b\n\n" % bytes(failure(error).body)
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _events(self, news: News) -> bytes:
        """With gaps for their logprobs, which `_encoder` fills."""
        events = []
        for prompt, delta in news:
            self._count(prompt, delta)
            tail = self._usage_tail() if self._running_usage else self._event_tail
            events.append(self._event_head + self._encoder.outline(self._choice(prompt, delta)) + tail)
        return b"".join(events)

    def _whole(self, news: News) -> dict[str, Any]:
        """`news` has one delta for each choice, in order."""
        for prompt, delta in news:
            self._count(prompt, delta)
        choices = [self._choice(prompt, delta) for prompt, delta in news]
        return self._head | {"choices": LazyList(choices), "usage": self._usage()}

    def _count(self, prompt: int, delta: Delta) -> None:
        self._completion_tokens += len(delta.token_ids)
        if delta.prompt_logprobs:
            self._prompt_logprobs[prompt] = delta.prompt_logprobs
        if delta.usage:
            self._cached_tokens[prompt] = delta.usage.cached_tokens

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }

    def _usage_tail(self) -> bytes:
        return b'],"usage":%b}\n\n' % encode(self._usage())


async def _whole_deltas(answers: OutputStream) -> News:
    """All of each choice as one delta, in order. Deltas are joined as they come, since each weighs many tokens."""
    deltas: dict[tuple[int, int], Delta] = {}
    texts = collections.defaultdict[tuple[int, int], bytearray](bytearray)  # Adding to a str would copy all of it.
    async for news in answers:
        for prompt, delta in news:
            choice = (prompt, delta.index)
            texts[choice] += delta.text.encode()
            delta.text = ""
            deltas[choice] = extended(deltas[choice], delta) if choice in deltas else delta
    for choice, delta in deltas.items():
        delta.text = texts.pop(choice).decode()
    return [(prompt, deltas[prompt, index]) for prompt, index in sorted(deltas)]


def _with_salt(prompt: Prompt, cache_salt: str | None) -> Prompt:
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    return {**fields, "cache_salt": cache_salt}
