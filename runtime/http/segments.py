"""What the Messages and Responses APIs share on the way out: both send an answer as a series of segments.

A segment is a run of reasoning, a run of text, or one tool call. Messages calls it a content block, and Responses an
output item. In a stream, each segment is closed before the next one opens.
"""

import abc
import enum
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.types import Send

from hocket.runtime.errors import HocketError
from hocket.runtime.http.bodies import ChatBody
from hocket.runtime.http.chat import Chat
from hocket.runtime.http.parsers.message_parser import Markup, MessageParser
from hocket.runtime.http.reply import STREAM_HEADERS
from hocket.runtime.outputs import Delta
from hocket.runtime.service.answer_size import encoded_size
from hocket.runtime.service.output_stream import IndexedDeltas, OutputStream
from hocket.runtime.service.pools import Job, in_pool_if_large
from hocket.runtime.service.service import Service

Event = dict[str, Any]


class SegmentKind(enum.Enum):
    REASONING = "reasoning"
    TEXT = "text"
    CALL = "call"


@dataclass(kw_only=True)
class Segment:
    kind: SegmentKind
    index: int
    name: str = ""  # of the tool that a call is for
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, this is the JSON of its arguments."""
        return "".join(self.pieces)

    @property
    def is_whole_call(self) -> bool:
        """The parsers leave the arguments of a call that was cut short unclosed."""
        if self.kind is not SegmentKind.CALL:
            return False
        try:
            msgspec.json.decode(self.text, type=msgspec.Raw)
        except msgspec.DecodeError:
            return False
        return True


class SegmentedChat(Chat):
    """Runs a chat with one choice. A subclass writes its segments as one API's events, or as its whole response."""

    def __init__(self, service: Service, body: ChatBody, markup: Markup) -> None:
        super().__init__(service, body, markup)
        self._segments: list[Segment] = []
        self._finish_reason: str | None = None
        self._stop_string: str | None = None

    @abc.abstractmethod
    def _on_start(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _on_open(self, segment: Segment) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _on_piece(self, segment: Segment, piece: str) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _on_close(self, segment: Segment) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _on_finish(self) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _on_error(self, error: HocketError) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _finished_response(self) -> dict[str, Any]: ...

    def _whole_response(self, answers: IndexedDeltas) -> dict[str, Any]:
        ((_, answer),) = answers
        self._read(answer)  # Nobody needs its events.
        return self._finished_response()

    async def _send_events(self, outputs: OutputStream, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await send({"type": "http.response.body", "body": _encoded(self._on_start()), "more_body": True})
        try:
            async for deltas in outputs:
                for _, delta in deltas:
                    if events := self._read(delta):
                        await send({"type": "http.response.body", "body": _encoded(events), "more_body": True})
        except HocketError as error:
            last_events = _encoded(self._on_error(error))
        else:
            size = encoded_size(self._completion_tokens, None)  # The last events may repeat the whole answer.
            last_events = await in_pool_if_large(Job.ENCODE, size, lambda: _encoded(self._on_finish()))
        await send({"type": "http.response.body", "body": last_events})

    @functools.cached_property
    def _parser(self) -> MessageParser:
        (request,) = self._requests
        return MessageParser(self._markup, request.text or "", request.framing.reasoning)

    def _read(self, delta: Delta) -> list[Event]:
        """Adds a delta to the segments, and returns the events that say so."""
        self._record(0, delta)
        stop_string = delta.stop_reason if isinstance(delta.stop_reason, str) else None
        cut = delta.finish_reason == "length" or stop_string is not None
        message = self._parser.add(delta.text, last=bool(delta.finish_reason), cut=cut)
        events = list(self._add_message(message))
        if delta.finish_reason:
            self._finish_reason = delta.finish_reason
            self._stop_string = stop_string
            if self._segments:
                events += self._on_close(self._segments[-1])
        return events

    def _add_message(self, message: dict[str, Any]) -> Iterator[Event]:
        """`message` is a chat's delta. Only the first entry of a call has an id."""
        calls = message.get("tool_calls", ())
        for call in calls:
            if "id" not in call:  # The open call goes on, so this came before the rest of the delta.
                yield from self._extend(call["function"]["arguments"])
        if self._body.include_reasoning:
            yield from self._add_text(SegmentKind.REASONING, message.get("reasoning", ""))
        yield from self._add_text(SegmentKind.TEXT, message.get("content", ""))
        for call in calls:
            if "id" in call:
                yield from self._open(SegmentKind.CALL, name=call["function"]["name"], call_id=call["id"])
                yield from self._extend(call["function"]["arguments"])

    def _add_text(self, kind: SegmentKind, text: str) -> Iterator[Event]:
        is_open = bool(self._segments) and self._segments[-1].kind is kind
        if text and not is_open:
            yield from self._open(kind)
        yield from self._extend(text)

    def _open(self, kind: SegmentKind, name: str = "", call_id: str = "") -> Iterator[Event]:
        if self._segments:
            yield from self._on_close(self._segments[-1])
        segment = Segment(kind=kind, index=len(self._segments), name=name, call_id=call_id)
        self._segments.append(segment)
        yield from self._on_open(segment)

    def _extend(self, piece: str) -> Iterator[Event]:
        if piece:
            segment = self._segments[-1]
            segment.pieces.append(piece)
            yield from self._on_piece(segment, piece)


def _encoded(events: Iterable[Event]) -> bytes:
    lines = [b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event)) for event in events]
    return b"".join(lines)
