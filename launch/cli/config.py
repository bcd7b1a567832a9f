"""Reads `--config FILE.yaml`, whose keys are the names of flags. The same file works for every command."""

import dataclasses
import os
import re
from typing import TYPE_CHECKING, Any

import msgspec

from hocket.runtime.errors import ConfigError
from hocket.runtime.json_options import JSON_OPTIONS, guess_value, json_text
from hocket.runtime.options import EngineOptions, ServerOptions, plain_option
from hocket.runtime.vllm_options import Translation
from hocket.runtime.vllm_table import RENAMED

if TYPE_CHECKING:
    from yaml import Node

VERSION = 1
ENGINE_OPTIONS = [field.name for field in dataclasses.fields(EngineOptions) if field.name != "model"]
_FIELDS = (*dataclasses.fields(EngineOptions), *dataclasses.fields(ServerOptions))
_BOOLEAN_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_LIST_OPTIONS = ("api_key", "allowed_origins", "served_model_name")
_MAX_DEPTH = 6
_NULLS = ("null", "Null", "NULL", "~")
# A variable is ${NAME} anywhere in a value, or $NAME as the whole value.
_VARIABLE = re.compile(r"\$\{(?P<braced>[^}]*)\}|^\$(?P<bare>[A-Za-z_]\w*)$")


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the file's values by the names of their options. An option that is null is left out."""
    entries = _read_entries(path)
    for key, node in entries:
        if key == "version" and node.value != str(VERSION):
            raise ConfigError(
                f"{path} has version {node.value!r:.20}, and this hocket reads version {VERSION}. Upgrade it."
            )

    translation = Translation([field.name for field in _FIELDS])
    key_of_option: dict[str, str] = {}  # An option has several spellings, such as `tp` and `tensor-parallel-size`.
    for key, node in entries:
        if key == "version" or key.replace("-", "_") == "enable_auto_tool_choice":  # The latter is always on.
            continue
        # vLLM's files turn a switch off as its flags do, with `no-enable-prefix-caching: true`.
        name = key.replace("-", "_").removeprefix("no_")
        is_negated = key.startswith(("no-", "no_"))
        field = _find_option(name)
        if is_negated and field and field.type is not bool:
            raise ConfigError(f"In {path}, {key} turns off an option that is not a switch. Drop `no-`.")
        if not field:
            value = _foreign_value(name, node, path)
            translation.add(name, not value if is_negated else value, spelling=f"{key!r:.80}")
            continue
        if field.name in key_of_option:
            line = node.start_mark.line + 1
            earlier_key = key_of_option[field.name]
            raise ConfigError(f"In {path}, {key} on line {line} repeats {earlier_key}. Keep one of them.")
        key_of_option[field.name] = key
        if not _is_null(node):
            value = _parse_value(node, field, where=f"In {path}, {key}")
            translation.add(field.name, not value if is_negated else value, spelling=key)
    values = translation.finish(where=f"In {path}: ")
    return {name: plain_option(name, value) for name, value in values.items()}


def _foreign_value(name: str, node: "Node", path: str | os.PathLike[str]) -> Any:
    """The value of a key that is not the name of one of hocket's options."""
    option, _, inner_keys = name.partition(".")
    if inner_keys and _find_option(option) and option not in JSON_OPTIONS:
        raise ConfigError(f"In {path}, {option} takes no dotted keys.")
    if _is_null(node):
        return None
    if not isinstance(node.value, str):
        return _nested_value(node, where=f"In {path}, {name}") if option in JSON_OPTIONS else True
    return guess_value(_BOOLEAN_WORDS.get(node.value.lower(), node.value))


def _find_option(name: str) -> dataclasses.Field[Any] | None:
    name = RENAMED.get(name, name)
    for field in _FIELDS:
        if name == field.name or f"--{name}" == field.metadata.get("alias"):
            return field
    return None


def _read_entries(path: str | os.PathLike[str]) -> list[tuple[str, "Node"]]:
    """Returns the file's keys with their values as YAML nodes.

    Unlike loaded values, nodes keep repeated keys, and keep `overlap: off` and `api-key: 0123` as text.
    """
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


def _parse_value(node: "Node", field: dataclasses.Field[Any], where: str) -> Any:
    """Converts a node to its option's type. `where` starts the message of any error."""
    from yaml import SequenceNode

    if field.name == "speculative_config":
        return _speculative_keys(node, where)
    if field.name in JSON_OPTIONS:
        return json_text(field.name, _nested_value(node, where))
    if field.name in _LIST_OPTIONS and isinstance(node, SequenceNode):
        if not node.value and field.name == "api_key":
            raise ConfigError(f"{where} is an empty list. Give at least one key.")
        if any(_is_null(item) for item in node.value):
            raise ConfigError(f"{where} has null in its list. Remove it, or put it in quotes if it is text.")
        return tuple(_scalar_text(item, where) for item in node.value)

    text = _scalar_text(node, where)
    if field.name in _LIST_OPTIONS:
        return text
    if field.type is bool:
        text = _BOOLEAN_WORDS.get(text.lower(), text)
    try:
        return msgspec.convert(plain_option(field.name, text), field.type, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{where} is invalid: {error}.") from None


def _nested_value(node: "Node", where: str, depth: int = 0) -> Any:
    """Converts a node to JSON's types. Text in quotes stays text."""
    from yaml import MappingNode, SequenceNode

    if depth > _MAX_DEPTH:
        raise ConfigError(f"{where} is nested more than {_MAX_DEPTH} deep.")
    if isinstance(node, MappingNode):
        return {_scalar_text(key, where): _nested_value(value, where, depth + 1) for key, value in node.value}
    if isinstance(node, SequenceNode):
        return [_nested_value(item, where, depth + 1) for item in node.value]
    if _is_null(node):
        return None
    text = _scalar_text(node, where)
    return text if getattr(node, "style", None) else guess_value(text)


def _speculative_keys(node: "Node", where: str) -> str | dict[str, str]:
    """Takes nested keys, or the flag's JSON as text."""
    from yaml import MappingNode

    if not isinstance(node, MappingNode):
        return _scalar_text(node, where)
    values = {}
    for key_node, value_node in node.value:
        key = _scalar_text(key_node, where).replace("-", "_")
        if key in values:
            raise ConfigError(f"{where} has {key} twice. Keep one of them.")
        if _is_null(value_node):
            continue
        text = _scalar_text(value_node, f"{where}.{key}")
        values[key] = _BOOLEAN_WORDS.get(text.lower(), text) if key == "adaptive" else text
    return values


def _scalar_text(node: "Node", where: str) -> str:
    """Returns a single value, with its variables filled in from the environment."""
    if not isinstance(node.value, str):
        raise ConfigError(f"{where} takes a single value.")
    if not node.tag.startswith("tag:yaml.org,"):
        raise ConfigError(f"{where} has a YAML tag, which hocket does not read. For a variable, write ${{NAME}}.")
    if not node.value:
        raise ConfigError(f"{where} has no value. For the default, write null.")

    def expand(variable: re.Match[str]) -> str:
        name = variable["bare"] or variable["braced"]
        if not name.isidentifier():
            raise ConfigError(f"{where} has a variable that is not of the form ${{NAME}}.")
        value = os.environ.get(name, "").strip()
        if not value:
            raise ConfigError(f"{where} needs the environment variable {name}, which is unset or empty.")
        return value

    return _VARIABLE.sub(expand, node.value)
