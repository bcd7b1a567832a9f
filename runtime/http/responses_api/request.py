"""A request of OpenAI's Responses API, and its translation into a chat."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from hocket.runtime.errors import RequestError
from hocket.runtime.http.bodies import MAX_TOOLS, ChatBody, JsonSchema, ResponseFormat
from hocket.runtime.http.responses_api.tools import CUSTOM_ARGUMENT, Toolbox, chat_tool_choice, qualified_name
from hocket.runtime.http.translation import TranslatedBody, by_type, chat_call

Content = str | list[dict[str, Any]]


class TextPart(Struct):
    text: str


class MessageItem(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(Struct):
    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None


class FunctionCallItem(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class CallOutputItem(Struct):
    call_id: str
    output: Content


_PARTS = {"input_text": TextPart, "output_text": TextPart}
_ITEMS: dict[str, type[Struct]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": CallOutputItem,
}


class ReasoningOptions(Struct):
    effort: str | None = None


class OutputFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None


class TextOptions(Struct):
    format: OutputFormat | None = None
    verbosity: str | None = None


class ResponsesBody(TranslatedBody, kw_only=True):
    UNSUPPORTED = {  # noqa: RUF012
        **TranslatedBody.UNSUPPORTED,
        "background": [False],
        "context_management": [[]],
        "prompt": [],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    include: list[str] = msgspec.field(default_factory=list)
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None


def chat_to_answer(body: ResponsesBody, toolbox: Toolbox) -> ChatBody:
    _check_fields(body)
    fields = {
        "messages": _chat_messages(body),
        "max_completion_tokens": body.max_output_tokens,
        "tools": toolbox.chat_tools,
        "tool_choice": chat_tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "response_format": _response_format(body.text.format),
    }
    return body.as_chat(ChatBody, fields)


def _check_fields(body: ResponsesBody) -> None:
    for name in ("previous_response_id", "conversation"):
        if getattr(body, name):
            raise RequestError(f"{name} is not supported, because nothing is stored. Send the whole history as input.")
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include cannot ask for logprobs. Use /v1/chat/completions.")
    if body.text.verbosity not in (None, "medium"):
        raise RequestError("text.verbosity is not supported. Leave it out.")


def _response_format(given: OutputFormat | None) -> ResponseFormat | None:
    if given is None:
        return None
    if given.type != "json_schema":
        return ResponseFormat(type=given.type)
    if given.schema is None:
        raise RequestError("text.format of type json_schema needs a schema.")
    return ResponseFormat(type="json_schema", json_schema=JsonSchema(given.schema))


def _chat_messages(body: ResponsesBody) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, given in enumerate(items):
        path = f"input[{index}]"
        _add_item(messages, by_type(given, _ITEMS, path, default="message"), path)
    for message in messages:
        if "reasoning" in message:
            message["reasoning"] = "\n".join(message["reasoning"])
    return messages


def _add_item(messages: list[dict[str, Any]], item: Struct, path: str) -> None:
    """The reasoning, the text and the calls of one turn are separate items, but one message of a chat."""
    match item:
        case MessageItem(role="assistant"):
            text = _text(item.content, f"{path}.content")
            _assistant_turn(messages)["content"].append({"type": "text", "text": text})
        case MessageItem():
            messages.append({"role": item.role, "content": _text(item.content, f"{path}.content")})
        case ReasoningItem():
            if reasoning := "\n".join(part.text for part in item.content or item.summary or ()):
                _assistant_turn(messages).setdefault("reasoning", []).append(reasoning)
        case FunctionCallItem() | CustomCallItem():
            arguments = item.arguments if isinstance(item, FunctionCallItem) else {CUSTOM_ARGUMENT: item.input}
            call = chat_call(item.call_id, qualified_name(item.name, item.namespace), arguments)
            _assistant_turn(messages)["tool_calls"].append(call)
        case CallOutputItem():
            output = _text(item.output, f"{path}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})


def _assistant_turn(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the last message if it is the assistant's, and otherwise adds one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "tool_calls": []})
    return messages[-1]


def _text(content: Content, path: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(by_type(part, _PARTS, f"{path}[{index}]").text for index, part in enumerate(content))
