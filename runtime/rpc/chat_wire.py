"""A chat's messages and template variables, to and from the fields of a GenerateRequest."""

from typing import Any

import msgspec
from google.protobuf import json_format

from hocket.runtime.entries import MAX_ENTRIES, bounded
from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.chat.messages import Message, plain_messages
from hocket.runtime.frontend.text.prompt_length import check_message_count
from hocket.runtime.rpc import inference_pb2 as pb

MAX_VARIABLE_BYTES = 8 * 2**20
_OPTIONAL_TEXT_FIELDS = ("tool_call_id", "name", "reasoning_content")
_OWN_FIELDS = ("role", "content", "tool_calls", *_OPTIONAL_TEXT_FIELDS)


def encode_chat(messages: Any, template_kwargs: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {"messages": [_encode_message(message) for message in plain_messages(messages)]}
    if template_kwargs:
        fields["chat_template_kwargs_json"] = _to_json("chat_template_kwargs", template_kwargs)
    return fields


def decode_chat(request: pb.GenerateRequest, max_model_len: int) -> dict[str, Any]:
    """The keys `messages` and `chat_template_kwargs` of a prompt."""
    messages = bounded("messages", request.messages)
    check_message_count(len(messages), max_model_len)
    _check_size(request, max_model_len)
    try:
        variables = json_format.MessageToDict(request.chat_template_kwargs)
    except (ValueError, json_format.Error) as error:
        raise RequestError(f"chat_template_kwargs is invalid: {error}.") from None
    variables |= _from_json("chat_template_kwargs", request.chat_template_kwargs_json)
    return {"messages": [_decode_message(message) for message in messages] or None, "chat_template_kwargs": variables}


def _check_size(request: pb.GenerateRequest, max_model_len: int) -> None:
    """Decoding JSON holds the GIL, for seconds if it is all empty lists."""
    other_fields = "".join(message.other_fields_json for message in request.messages)
    texts = (request.chat_template_kwargs_json + other_fields).encode()
    if request.chat_template_kwargs.ByteSize() + len(texts) > MAX_VARIABLE_BYTES:
        raise RequestError(f"chat_template_kwargs and other_fields_json may have up to {MAX_VARIABLE_BYTES} bytes.")
    if texts.count(b"[") + texts.count(b"{") > MAX_ENTRIES:
        raise RequestError(f"chat_template_kwargs and other_fields_json may have up to {MAX_ENTRIES} brackets.")
    # A call takes as many tokens as a message, and as much time to convert.
    check_message_count(sum(len(message.tool_calls) for message in request.messages), max_model_len)


def _encode_message(message: Message) -> dict[str, Any]:
    fields = {name: message[name] for name in _OWN_FIELDS if name in message}
    fields["tool_calls"] = [_encode_call(call) for call in message.get("tool_calls", ())]
    others = {name: value for name, value in message.items() if name not in _OWN_FIELDS}
    if others:
        fields["other_fields_json"] = _to_json("messages", others)
    return fields


def _encode_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = _to_json("tool_calls", arguments)
    return {"id": call.get("id"), "name": call["function"]["name"], "arguments": arguments}


def _decode_message(message: pb.Message) -> Message:
    decoded: Message = {"role": message.role, "content": message.content}
    for name in _OPTIONAL_TEXT_FIELDS:
        if value := getattr(message, name):
            decoded[name] = value
    if message.tool_calls:
        decoded["tool_calls"] = [
            {"id": call.id or None, "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return _from_json("other_fields_json", message.other_fields_json) | decoded


def _to_json(name: str, value: Any) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} cannot be sent: {error}.") from None


def _from_json(name: str, text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any]) if text else {}
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"{name} is not a JSON object: {error}.") from None
