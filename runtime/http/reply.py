"""Runs one call's requests to generate, and sends the answers whole or as a stream."""

import abc
import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from hocket.runtime.errors import HocketError
from hocket.runtime.frontend.answers import Answers
from hocket.runtime.frontend.intake import Accepted, Prompt
from hocket.runtime.frontend.service import Service
from hocket.runtime.http.bodies import Generation
from hocket.runtime.http.failures import failure
from hocket.runtime.http.responses import Attended, json_response
from hocket.runtime.outputs import CompletionOutput, Delta, TokenLogprobs, join_deltas

News = list[tuple[int, Delta]]
Part = Delta | CompletionOutput  # of one choice: what it gained, or all of it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Reply(Attended):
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
        self._requests: Sequence[Accepted] = ()
        self._prompt_logprobs: dict[int, list[TokenLogprobs | None]] = {}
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
        return fields | {"prompt_logprobs": self._prompt_logprobs[prompt]} if with_logprobs else fields

    def _ended(self, choice: dict[str, Any], part: Part) -> dict[str, Any]:
        """Adds the fields that both routes' choices have."""
        choice["finish_reason"] = part.finish_reason
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        if self._with_ids:
            choice["token_ids"] = part.token_ids
        return choice

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        answers = await self._service.accept(self._prompts, self._given, scope["user"])
        self._requests, self._prompt_tokens = answers.requests, sum(len(r.token_ids) for r in answers.requests)
        self._check()
        with answers:
            if self._stream:
                return await self._send_events(answers, send)
            everything = [pair async for news in answers for pair in news]
        # Many logprobs take long to write, and the other streams go on meanwhile.
        slow = self._given.get("logprobs") is not None or "prompt_logprobs" in self._given
        whole = await asyncio.to_thread(self._whole, everything) if slow else self._whole(everything)
        await json_response(whole)(scope, receive, send)

    async def _send_events(self, answers: Answers, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        scoring, last = "prompt_logprobs" in self._given, b""
        try:
            async for news in answers:  # `send` waits while the socket is full.
                events = await asyncio.to_thread(self._events, news) if scoring else self._events(news)
                await send({"type": "http.response.body", "body": events, "more_body": True})
            if self._with_usage:
                last = self._event_head + self._usage_tail()
        except HocketError as error:
            last = b"data: %b\n\n" % bytes(failure(error).body)
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _events(self, news: News) -> bytes:
        events = []
        for prompt, delta in news:
            self._count(prompt, delta)
            tail = self._usage_tail() if self._running_usage else self._event_tail
            events.append(self._event_head + encode(self._choice(prompt, delta)) + tail)
        return b"".join(events)

    def _whole(self, news: News) -> dict[str, Any]:
        deltas: list[list[Delta]] = [[] for _ in self._requests]
        for prompt, delta in news:
            self._count(prompt, delta)
            deltas[prompt].append(delta)
        results = [join_deltas("", None, own) for own in deltas]
        choices = [self._choice(prompt, part) for prompt, result in enumerate(results) for part in result.outputs]
        return self._head | {"choices": choices, "usage": self._usage()}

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


def _with_salt(prompt: Prompt, cache_salt: str | None) -> Prompt:
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    return {**fields, "cache_salt": cache_salt}
