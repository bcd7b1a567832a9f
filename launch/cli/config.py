"""`--config FILE.yaml`: options by the names of their flags. One file serves every command."""

import dataclasses
import os
import re
from typing import TYPE_CHECKING, Any

import msgspec

from hocket.runtime.errors import ConfigError
from hocket.runtime.options import EngineOptions, ServerOptions, plain_option

if TYPE_CHECKING:
    from yaml import Node

VERSION = 1
ENGINE_OPTIONS = [field.name for field in dataclasses.fields(EngineOptions)[1:]]
_FIELDS = [*dataclasses.fields(EngineOptions), *dataclasses.fields(ServerOptions)]
_BY_KEY = {key: f for f in _FIELDS for key in (f.name, (f.metadata.get("alias") or "").lstrip("-")) if key}
_LIST_OPTIONS = ("api_key", "allowed_origins")
_NULLS = ("null", "Null", "NULL", "~")
# A variable is ${NAME} anywhere in a value, or $NAME as the whole value.
_VARIABLE = re.compile(r"\$\{(?P<braced>[^}]*)\}|^\$(?P<bare>[A-Za-z_]\w*)$")


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    entries = _read_entries(path)
    for key, node in entries:
        if key == "version" and node.value != str(VERSION):
            raise ConfigError(
                f"{path} has version {node.value!r:.20}, and this hocket reads version {VERSION}. Upgrade it."
            )
    values = {}
    spellings: dict[str, str] = {}
    for key, node in entries:
        if key == "version":
            continue
        field = _BY_KEY.get(key.replace("-", "_"))
        if not field:
            raise ConfigError(f"{path} has the unknown option {key!r:.80}. `hocket serve --help` lists them.")
        if field.name in spellings:
            line = node.start_mark.line + 1
            raise ConfigError(f"In {path}, {key} on line {line} repeats {spellings[field.name]}. Keep one of them.")
        spellings[field.name] = key
        if not _is_null(node):
            values[field.name] = _value(node, field, f"In {path}, {key}")
    return values


def _read_entries(path: str | os.PathLike[str]) -> list[tuple[str, "Node"]]:
    """YAML's nodes keep repeated keys, and keep `overlap: off` and `api-key: 0123` as the text that they look like."""
    import yaml

    try:
        with open(path, "rb") as file:
            root = yaml.compose(file, yaml.BaseLoader)
    except OSError as error:
        raise ConfigError(f"The config file cannot be read: {error}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if root is None or not root.value:
        raise ConfigError(f"{path} is empty. Put the options in it, or drop --config.")
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key.value, str) for key, _ in root.value):
        raise ConfigError(f"{path} must hold lines such as `tensor-parallel-size: 2`.")
    return [(key.value, node) for key, node in root.value]


def _is_null(node: "Node") -> bool:
    quoted = getattr(node, "style", None)
    return node.value in _NULLS and not quoted


def _value(node: "Node", field: dataclasses.Field[Any], where: str) -> Any:
    from yaml import SequenceNode

    if field.name in _LIST_OPTIONS and isinstance(node, SequenceNode):
        if not node.value and field.name == "api_key":
            raise ConfigError(f"{where} is an empty list. Give at least one key.")
        if any(_is_null(item) for item in node.value):
            raise ConfigError(f"{where} has null in its list. Remove it, or put it in quotes if it is text.")
        return tuple(_text(item, where) for item in node.value)
    text = _text(node, where)
    if field.name in _LIST_OPTIONS:
        return text
    if field.type is bool:
        text = {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(text.lower(), text)
    try:
        return msgspec.convert(plain_option(field.name, text), field.type, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{where} is invalid: {error}.") from None


def _text(node: "Node", where: str) -> str:
    """A single value, with its variables filled in from the environment."""
    if not isinstance(node.value, str):
        raise ConfigError(f"{where} takes a single value.")
    if not node.tag.startswith("tag:yaml.org,"):
        raise ConfigError(f"{where} has a YAML tag, which hocket does not read. For a variable, write ${{NAME}}.")
    if not node.value:
        raise ConfigError(f"{where} has no value. For the default, write null.")

    def fill(variable: re.Match[str]) -> str:
        name = variable["bare"] or variable["braced"]
        if not name.isidentifier():
            raise ConfigError(f"{where} has a variable that is not of the form ${{NAME}}.")
        value = os.environ.get(name, "").strip()
        if not value:
            raise ConfigError(f"{where} needs the environment variable {name}, which is unset or empty.")
        return value

    return _VARIABLE.sub(fill, node.value)
