"""Runs the requests of one call to generate, and sends their answers whole or as a stream of events."""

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
from hocket.runtime.service.output_stream import ChoiceKey, IndexedDeltas, OutputStream, extend_delta
from hocket.runtime.service.pools import Job, in_pool_if_large
from hocket.runtime.service.service import Service

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx holds the stream back.
]


class Reply(CancelOnDisconnect):
    """What /v1/completions and /v1/chat/completions share. Each has a subclass, which writes its own `choices`."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, service: Service, body: Generation, prompts: Sequence[Prompt], sampling_args: dict[str, Any]
    ) -> None:
        """`sampling_args` holds the arguments of SamplingParams that the request sets."""
        super().__init__()
        self._service = service
        self._tokenizer = service.frontend.tokenizer
        self._prompts = [_with_salt(prompt, body.cache_salt) for prompt in prompts]
        self._sampling_args = sampling_args

        self._stream = body.stream
        self._n = body.n
        self._echo = body.echo
        self._with_usage = body.stream_options.include_usage
        self._usage_in_every_event = self._with_usage and body.stream_options.continuous_usage_stats
        self._with_token_ids = body.return_token_ids or not self._tokenizer

        self._requests: Sequence[TokenizedRequest] = ()
        self._prompt_logprobs: dict[int, Sequence[TokenLogprobs | None]] = {}  # by prompt index
        self._cached_tokens: dict[int, int] = {}  # by prompt index
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._accepted_draft_tokens = 0

        self._encoder = LazyEncoder()
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(16)}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": service.model_name,
        }
        # All events of a stream are the same around their choice, so those bytes are encoded once.
        self._event_head = b"data: " + encode(self._head).removesuffix(b"}") + b',"choices":['
        self._event_tail = b'],"usage":null}\n\n' if self._with_usage else b"]}\n\n"

    @abc.abstractmethod
    def _choice(self, prompt_index: int, delta: Delta) -> dict[str, Any]:
        """Writes one entry of `choices`. Without streaming, `delta` is the whole answer."""

    def _check_requests(self) -> None:
        """A subclass may refuse the requests here, when they are tokenized and not yet running."""

    def _prompt_fields(self, prompt_index: int, with_logprobs: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._with_token_ids:
            fields["prompt_token_ids"] = self._requests[prompt_index].token_ids
        if with_logprobs:
            fields["prompt_logprobs"] = LazyList(self._prompt_logprobs[prompt_index])
        return fields

    def _add_shared_fields(self, choice: dict[str, Any], delta: Delta) -> None:
        """Adds the fields that the choices of both routes end with."""
        choice["finish_reason"] = delta.finish_reason
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        outputs = await self._service.accept(self._prompts, self._sampling_args, scope["user"], scope["body_size"])
        self._requests = outputs.requests
        self._prompt_tokens = sum(len(request.token_ids) for request in outputs.requests)
        self._check_requests()
        with outputs:
            if self._stream:
                await self._send_events(outputs, send)
                return
            answers = await _collect_answers(outputs)
        await send_json(functools.partial(self._whole_response, answers), self._encoded_size(answers), send)

    def _encoded_size(self, deltas: IndexedDeltas) -> int:
        """Estimates the most bytes that these deltas may take in the response."""
        params = self._requests[0].params
        num_tokens = sum(len(delta.token_ids) for _, delta in deltas)
        size = encoded_size(num_tokens, params.logprobs)
        if self._echo or params.prompt_logprobs is not None:
            size += encoded_size(self._n * self._prompt_tokens, params.prompt_logprobs)
        return size

    async def _send_events(self, outputs: OutputStream, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        may_be_large = self._echo or self._requests[0].params.logprobs is not None
        last_event = b""
        try:
            async for deltas in outputs:  # `send` waits while the socket is full.
                if may_be_large:
                    size = self._encoded_size(deltas)
                    outline = await in_pool_if_large(Job.ENCODE, size, functools.partial(self._events, deltas))
                    await send_pieces(self._encoder.pieces(outline), size, send)
                else:
                    await send({"type": "http.response.body", "body": self._events(deltas), "more_body": True})
            if self._with_usage:
                last_event = self._event_head + self._usage_tail()
        except HocketError as error:
            last_event = b"data: %b\n\n" % bytes(failure(error).body)
        await send({"type": "http.response.body", "body": last_event + b"data: [DONE]\n\n"})

    def _events(self, deltas: IndexedDeltas) -> bytes:
        """Encodes an event for each delta. Logprobs are left as gaps, which `self._encoder.pieces` fills."""
        events = []
        for prompt_index, delta in deltas:
            self._record(prompt_index, delta)
            tail = self._usage_tail() if self._usage_in_every_event else self._event_tail
            choice = self._encoder.outline(self._choice(prompt_index, delta))
            events.append(self._event_head + choice + tail)
        return b"".join(events)

    def _whole_response(self, answers: IndexedDeltas) -> dict[str, Any]:
        """`answers` has one delta for each choice, in order."""
        for prompt_index, delta in answers:
            self._record(prompt_index, delta)
        choices = [self._choice(prompt_index, delta) for prompt_index, delta in answers]
        return self._head | {"choices": LazyList(choices), "usage": self._usage()}

    def _record(self, prompt_index: int, delta: Delta) -> None:
        """Counts a delta in the usage, and keeps what it says about its prompt."""
        self._completion_tokens += len(delta.token_ids)
        self._accepted_draft_tokens += delta.num_accepted_draft_tokens
        if delta.prompt_logprobs:
            self._prompt_logprobs[prompt_index] = delta.prompt_logprobs
        if delta.usage:
            self._cached_tokens[prompt_index] = delta.usage.cached_tokens

    def _usage(self) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }
        if self._service.frontend.speculation:
            usage["completion_tokens_details"] = {"accepted_prediction_tokens": self._accepted_draft_tokens}
        return usage

    def _usage_tail(self) -> bytes:
        return b'],"usage":%b}\n\n' % encode(self._usage())


async def _collect_answers(outputs: OutputStream) -> IndexedDeltas:
    """Returns one delta for each choice, in order. Deltas are joined as they come, which saves their memory."""
    answers: dict[ChoiceKey, Delta] = {}
    texts = collections.defaultdict[ChoiceKey, bytearray](bytearray)  # Adding to a str would copy all of it.
    async for deltas in outputs:
        for prompt_index, delta in deltas:
            key = (prompt_index, delta.index)
            texts[key] += delta.text.encode()
            delta.text = ""
            if key in answers:
                extend_delta(answers[key], delta)
            else:
                answers[key] = delta
    for key, answer in answers.items():
        answer.text = texts.pop(key).decode()
    return [(prompt_index, answers[prompt_index, choice_index]) for prompt_index, choice_index in sorted(answers)]


def _with_salt(prompt: Prompt, cache_salt: str | None) -> Prompt:
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    return {**fields, "cache_salt": cache_salt}
