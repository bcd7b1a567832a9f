"""The route /v1/responses. It stores nothing, so each request brings its whole history."""

import itertools
import secrets
from collections.abc import Iterator
from typing import Any

from hocket.runtime.errors import HocketError
from hocket.runtime.http.failures import openai_error
from hocket.runtime.http.parsers.message_parser import Markup
from hocket.runtime.http.responses_api.request import ResponsesBody, chat_to_answer
from hocket.runtime.http.responses_api.tools import Toolbox, custom_input
from hocket.runtime.http.segments import Event, Segment, SegmentedChat, SegmentKind
from hocket.runtime.service.service import Service

_ID_PREFIXES = {SegmentKind.REASONING: "rs", SegmentKind.TEXT: "msg", SegmentKind.CALL: "fc"}


class ResponsesReply(SegmentedChat):
    def __init__(self, service: Service, body: ResponsesBody, markup: Markup) -> None:
        self._toolbox = Toolbox(body.tools)
        super().__init__(service, chat_to_answer(body, self._toolbox), markup)
        self._asked = body
        self._id = secrets.token_hex(16)
        self._sequence_numbers = itertools.count()
        self._items: list[dict[str, Any]] = []  # those that are done

    def _on_start(self) -> Iterator[Event]:
        response = self._response("in_progress")
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def _on_open(self, segment: Segment) -> Iterator[Event]:
        yield self._event("output_item.added", output_index=segment.index, item=self._empty_item(segment))
        if segment.kind is not SegmentKind.CALL:
            yield self._item_event("content_part.added", segment, part=_part(segment, ""))

    def _on_piece(self, segment: Segment, piece: str) -> Iterator[Event]:
        if segment.kind is SegmentKind.REASONING:
            yield self._item_event("reasoning_text.delta", segment, delta=piece)
        elif segment.kind is SegmentKind.TEXT:
            yield self._item_event("output_text.delta", segment, delta=piece, logprobs=[])
        elif not self._toolbox.called(segment.name).is_custom:  # A custom tool's input waits for the end of its JSON.
            yield self._item_event("function_call_arguments.delta", segment, delta=piece)

    def _on_close(self, segment: Segment) -> Iterator[Event]:
        item = self._empty_item(segment)
        text = segment.text
        is_call = segment.kind is SegmentKind.CALL
        is_whole = segment.is_whole_call if is_call else self._finish_reason != "length"
        item["status"] = "completed" if is_whole else "incomplete"

        match item["type"]:
            case "reasoning":
                yield self._item_event("reasoning_text.done", segment, text=text)
            case "message":
                yield self._item_event("output_text.done", segment, text=text, logprobs=[])
            case "function_call":
                item["arguments"] = text
                yield self._item_event("function_call_arguments.done", segment, name=item["name"], arguments=text)
            case "custom_tool_call":
                item["input"] = custom_input(text)
                yield self._item_event("custom_tool_call_input.delta", segment, delta=item["input"])
                yield self._item_event("custom_tool_call_input.done", segment, input=item["input"])
        if not is_call:
            part = _part(segment, text)
            item["content"] = [part]
            yield self._item_event("content_part.done", segment, part=part)
        self._items.append(item)
        yield self._event("output_item.done", output_index=segment.index, item=item)

    def _on_finish(self) -> Iterator[Event]:
        response = self._finished_response()
        yield self._event(response["status"], response=response)

    def _on_error(self, error: HocketError) -> Iterator[Event]:
        details = openai_error(error)["error"]
        code = "server_error" if details["type"] == "server_error" else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": details["message"]}}
        yield self._event("failed", response=response)

    def _finished_response(self) -> dict[str, Any]:
        if self._finish_reason == "length":
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed")
        return response | {"usage": self._usage()}

    def _response(self, status: str) -> dict[str, Any]:
        asked = self._asked
        params = self._requests[0].params
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._head["created"],
            "model": self._head["model"],
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._items),
            "usage": None,
            "instructions": asked.instructions,
            "max_output_tokens": asked.max_output_tokens,
            "metadata": asked.metadata,
            "parallel_tool_calls": asked.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": asked.reasoning.effort, "summary": None},
            "store": False,
            "temperature": params.temperature,
            "text": {"format": asked.text.format or {"type": "text"}},
            "tool_choice": asked.tool_choice,
            "tools": asked.tools,
            "top_p": params.top_p,
            "truncation": "disabled",
        }

    def _usage(self) -> dict[str, Any]:
        return {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": sum(self._cached_tokens.values()), "cache_write_tokens": 0},
            "output_tokens": self._completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }

    def _count_reasoning_tokens(self) -> int:
        """The parsers work on text, so the reasoning is tokenized again."""
        assert self._tokenizer
        texts = [segment.text for segment in self._segments if segment.kind is SegmentKind.REASONING]
        if not texts:
            return 0
        encodings = self._tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
        return min(sum(map(len, encodings)), self._completion_tokens)

    def _empty_item(self, segment: Segment) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._item_id(segment), "status": "in_progress"}
        if segment.kind is SegmentKind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": []}
        if segment.kind is SegmentKind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": []}
        tool = self._toolbox.called(segment.name)
        item |= {"call_id": segment.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": ""}
        return item | {"type": "function_call", "arguments": ""}

    def _item_id(self, segment: Segment) -> str:
        return f"{_ID_PREFIXES[segment.kind]}_{self._id}_{segment.index}"

    def _item_event(self, event_type: str, segment: Segment, **fields: Any) -> Event:
        if segment.kind is not SegmentKind.CALL:
            fields["content_index"] = 0
        return self._event(event_type, item_id=self._item_id(segment), output_index=segment.index, **fields)

    def _event(self, event_type: str, **fields: Any) -> Event:
        return {"type": f"response.{event_type}", "sequence_number": next(self._sequence_numbers), **fields}


def _part(segment: Segment, text: str) -> dict[str, Any]:
    if segment.kind is SegmentKind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
