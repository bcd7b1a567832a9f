"""Checks a chat's messages, and brings OpenAI's several forms of them into one."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hocket.runtime.entries import bounded
from hocket.runtime.errors import RequestError

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]
INSTRUCTION_ROLES = ("system", "developer")
# An assistant may only have called a tool, and a tool may have returned nothing.
_ROLES_WITHOUT_CONTENT = ("assistant", "tool")


def plain_messages(messages: Any) -> list[Message]:
    """Copies in which the content is a string, and no key is without a value."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    return [_plain_message(message) for message in bounded("messages", messages)]


def parsed_arguments(arguments: Any) -> Mapping[str, Any]:
    """A call's arguments as the mapping that templates expect.

    The model may have been cut off within them, or have written something other than a JSON object. The chat must go
    on, so the model is shown what it wrote.
    """
    parsed = arguments
    if isinstance(arguments, str):
        try:
            parsed = msgspec.json.decode(arguments.strip() or "{}")
        except (ValueError, RecursionError, msgspec.DecodeError):
            parsed = None
    return parsed if isinstance(parsed, Mapping) else {"unparsed_arguments": arguments}


def _plain_message(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise RequestError("Each of messages needs a role and content.")
    plain = _without_empty_values(message)
    plain["content"] = _plain_content(message)
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if "tool_calls" in plain:
        if not isinstance(plain["tool_calls"], list | tuple):
            raise RequestError("In messages, tool_calls must be a list.")
        plain["tool_calls"] = [_plain_call(call) for call in bounded("tool_calls", plain["tool_calls"])]
    return plain


def _plain_content(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message["role"] in _ROLES_WITHOUT_CONTENT:
        return ""
    if not isinstance(content, list):
        raise RequestError("A message's content must be a string or a list of text parts.")
    if not all(map(_is_text_part, content)):
        raise RequestError("A message's content parts must all be text.")
    return "\n".join(part["text"] for part in content)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _plain_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("In messages, each of tool_calls needs a function with a name.")
    plain = _without_empty_values(call)
    plain.setdefault("type", "function")
    plain["function"] = _without_empty_values(function) | {"arguments": function.get("arguments") or {}}
    return plain


def _without_empty_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, [])}
