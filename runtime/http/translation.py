"""What the Messages and Responses APIs share on the way in: both translate a request into a chat."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from hocket.runtime.errors import RequestError
from hocket.runtime.http.bodies import Conversation, Generation, typed

C = TypeVar("C", bound=Conversation)


class TranslatedBody(Generation, kw_only=True):
    """It takes a chat's sampling options too, except those for which the reply has no place."""

    UNSUPPORTED = {  # noqa: RUF012 (The base class declares it as a ClassVar.)
        **Generation.UNSUPPORTED,
        "n": [1],
        "prompt_logprobs": [],
        "return_token_ids": [False],
    }

    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def as_chat(self, chat_type: type[C], translated: Mapping[str, Any]) -> C:
        """`translated` holds fields of a chat. Those that are not None take precedence over this body's own."""
        shared = {name: getattr(self, name) for name in TranslatedBody.__struct_fields__}
        given = {name: value for name, value in translated.items() if value is not None}
        return chat_type(**(shared | given))


def by_type(value: Mapping[str, Any], types: Mapping[str, type[Any]], path: str, default: str = "") -> Any:
    """Converts a JSON object to the one of `types` that its `type` names. `path` is its place in the request."""
    name = value.get("type") or default
    if not isinstance(name, str) or name not in types:
        raise RequestError(f"{path} has the type {name!r:.80}, which is not supported. Use one of: {', '.join(types)}.")
    return typed(value, types[name], path)


def chat_tool(name: str, description: str | None, schema: dict[str, Any] | None, strict: bool | None) -> dict[str, Any]:
    function: dict[str, Any] = {"name": name, "description": description or ""}
    function["parameters"] = schema or {"type": "object", "properties": {}}
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def chat_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
