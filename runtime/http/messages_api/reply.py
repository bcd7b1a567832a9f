"""The routes /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from hocket.runtime.errors import HocketError
from hocket.runtime.http.failures import anthropic_error
from hocket.runtime.http.messages_api.request import CountTokensBody, MessagesBody, chat_to_answer, chat_to_count
from hocket.runtime.http.parsers.message_parser import Markup
from hocket.runtime.http.responses import json_response
from hocket.runtime.http.segments import Event, Segment, SegmentedChat, SegmentKind
from hocket.runtime.http.tokens import counted_token_ids
from hocket.runtime.service.service import Service

# Some clients drop a thinking block that has no signature. hocket does not check the ones that come back.
_SIGNATURE = "unsigned"
# The type of a segment's deltas, and the field that holds their text.
_DELTAS = {
    SegmentKind.REASONING: ("thinking_delta", "thinking"),
    SegmentKind.TEXT: ("text_delta", "text"),
    SegmentKind.CALL: ("input_json_delta", "partial_json"),
}


def count_tokens(service: Service, body: CountTokensBody) -> Response:
    return json_response({"input_tokens": len(counted_token_ids(service, chat_to_count(body)))})


class MessagesReply(SegmentedChat):
    def __init__(self, service: Service, body: MessagesBody, markup: Markup) -> None:
        super().__init__(service, chat_to_answer(body), markup)
        self._id = f"msg_{secrets.token_hex(16)}"
        self._max_tokens = body.max_tokens

    def _on_start(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message(content=[])}

    def _on_open(self, segment: Segment) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": segment.index, "content_block": _empty_block(segment)}

    def _on_piece(self, segment: Segment, piece: str) -> Iterator[Event]:
        delta_type, field = _DELTAS[segment.kind]
        yield {"type": "content_block_delta", "index": segment.index, "delta": {"type": delta_type, field: piece}}

    def _on_close(self, segment: Segment) -> Iterator[Event]:
        if segment.kind is SegmentKind.REASONING:
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": segment.index, "delta": delta}
        yield {"type": "content_block_stop", "index": segment.index}

    def _on_finish(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _on_error(self, error: HocketError) -> Iterator[Event]:
        yield anthropic_error(error)

    def _finished_response(self) -> dict[str, Any]:
        # An input must be an object, so half a call cannot be sent.
        whole = [segment for segment in self._segments if segment.kind is not SegmentKind.CALL or segment.is_whole_call]
        return self._message(content=[_whole_block(segment) for segment in whole])

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._head["model"]}
        return head | {"content": content, **self._stop_fields(), "usage": self._usage()}

    def _stop_fields(self) -> dict[str, Any]:
        return {"stop_reason": self._stop_reason(), "stop_sequence": self._stop_string}

    def _stop_reason(self) -> str | None:
        if self._finish_reason is None:
            return None
        if self._finish_reason == "length":
            return "max_tokens" if self._completion_tokens >= self._max_tokens else "model_context_window_exceeded"
        if self._stop_string is not None:
            return "stop_sequence"
        return "tool_use" if any(segment.is_whole_call for segment in self._segments) else "end_turn"

    def _usage(self) -> dict[str, Any]:
        """In this API, `input_tokens` leaves out the cached tokens."""
        cached_tokens = sum(self._cached_tokens.values())
        return {
            "input_tokens": self._prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": self._completion_tokens,
        }


def _empty_block(segment: Segment) -> dict[str, Any]:
    match segment.kind:
        case SegmentKind.REASONING:
            return {"type": "thinking", "thinking": "", "signature": ""}
        case SegmentKind.TEXT:
            return {"type": "text", "text": ""}
        case SegmentKind.CALL:
            return {"type": "tool_use", "id": segment.call_id, "name": segment.name, "input": {}}


def _whole_block(segment: Segment) -> dict[str, Any]:
    block = _empty_block(segment)
    match segment.kind:
        case SegmentKind.REASONING:
            return block | {"thinking": segment.text, "signature": _SIGNATURE}
        case SegmentKind.TEXT:
            return block | {"text": segment.text}
        case SegmentKind.CALL:
            return block | {"input": msgspec.Raw(segment.text.encode())}
