"""Options whose value is a JSON object, which may come as a dict, as text, or one dotted key at a time."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hocket.runtime.errors import ConfigError

JSON_OPTIONS = ("hf_overrides", "override_generation_config", "speculative_config")


def json_object(name: str, value: Any, example: str = '{"key": "value"}') -> dict[str, Any]:
    """Takes a mapping or its JSON, as the value of the option `name`."""
    flag = "--" + name.replace("_", "-")
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise ConfigError(f"{flag} is not valid JSON: {error}.") from None
    if not isinstance(value, Mapping):
        raise ConfigError(f"{flag} takes an object, such as {example}.")
    return dict(value)


def json_text(name: str, value: Any) -> str:
    values = json_object(name, value)
    try:
        return json.dumps(values, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} holds a value that is not JSON: {error}.") from None


def set_key(values: Mapping[str, Any], keys: Sequence[str], value: Any) -> dict[str, Any]:
    """Returns a copy in which `values[keys[0]][keys[1]]...` is `value`."""
    key, *inner_keys = keys
    if inner_keys:
        inner = values.get(key)
        value = set_key(inner if isinstance(inner, Mapping) else {}, inner_keys, value)
    return {**values, key: value}


def guess_value(text: str) -> Any:
    """The value of a key that was written without quotes: JSON if it parses, and otherwise the text."""
    if text in ("True", "False"):
        return text == "True"
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return text
