"""Reads tool calls with tags around each argument, whose type only the tool's schema tells."""

from collections.abc import Mapping
from typing import Any

import msgspec

from hocket.runtime.http.json_calls import END_CALL
from hocket.runtime.http.message import Message
from hocket.runtime.http.scanner import Reading, Scanner

# Around a key, around its value, and what pads the value on each side.
_QWEN = ("<parameter=", ">", "", "</parameter>", "\n")
_GLM = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "")
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Qwen's template writes them
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def read_qwen_call(scanner: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[bool]:
    name = (yield from scanner.word()) if (yield from scanner.skips("<function=")) else ""
    if not name or not (yield from scanner.skips(">")):
        return False
    message.call(name)
    yield from _arguments(scanner, message, tools.get(name), _QWEN)
    return True


def read_glm_call(scanner: Scanner, message: Message, tools: Mapping[str, Any]) -> Reading[bool]:
    name = yield from scanner.word()
    if not name or not ((yield from scanner.sees(_GLM[0])) or (yield from scanner.sees(END_CALL))):
        return False
    message.call(name)
    yield from _arguments(scanner, message, tools.get(name), _GLM)
    return True


def _arguments(scanner: Scanner, message: Message, schema: Any, tags: tuple[str, ...]) -> Reading[None]:
    """The object stays open if the answer ends within an argument, so that it does not pass for whole."""
    (begin_key, end_key, begin_value, end_value, pad), before = tags, "{"
    while (yield from scanner.skips(begin_key)):
        _, key = yield from scanner.between(end_key)
        if begin_value:
            yield from scanner.skips(begin_value)
        closed, text = yield from scanner.between(end_value)
        key, text = key.strip(), text.removeprefix(pad).removesuffix(pad)
        message.arguments(f"{before}{_quoted(key)}: {_typed(text, _types(schema, key))}")
        if not closed:
            return
        before = ", "
    message.arguments("{}" if before == "{" else "}")


def _typed(text: str, types: set[str]) -> str:
    """As JSON. It is a string if it is nothing else, or if the schema allows that and not what else it is."""
    literal = _PYTHON.get(text.strip(), text.strip())
    try:
        kind = _TYPES.get(type(msgspec.json.decode(literal)))
    except (msgspec.DecodeError, RecursionError):
        return _quoted(text)
    fits = kind in types or (kind == "integer" and "number" in types)
    return literal if fits or "string" not in types else _quoted(text)


def _types(root: Any, key: str) -> set[str]:
    """Those that an argument may have. Nothing has checked the schema."""
    types, schemas, seen = set[str](), [_at(root, "properties", key)], set[int]()
    for schema in schemas:
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(map(str, _listed(schema, "type")))
        types.update(_TYPES.get(type(value), "string") for value in _listed(schema, "enum", "const"))
        schemas += _listed(schema, "anyOf", "oneOf", "allOf")
        schemas += [_at(root, *str(path).split("/")[1:]) for path in _listed(schema, "$ref")]
    return types


def _listed(schema: dict[str, Any], *keys: str) -> list[Any]:
    values = [schema[key] for key in keys if key in schema]
    return [one for value in values for one in (value if isinstance(value, list) else [value])]


def _at(node: Any, *path: str) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
