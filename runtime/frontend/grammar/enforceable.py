"""Rewrites a JSON schema so that llguidance enforces as much of it as it can, and passes over the rest.

docs/sampling.md lists the keywords that stay unenforced.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from hocket.runtime.frontend.grammar.subschema import listed_values, referred

# Free whitespace lets a model write blanks until max_tokens. A schema's own "x-guidance" overrides these options.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": True}
_WITH_SUBSCHEMAS = ("items", "additionalItems", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_WITH_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LARGEST_BOUND = 2**63 - 1024  # the last float64 below 2**63

_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^([A-Za-z0-9%s]{4})*([A-Za-z0-9%s]{2}==|[A-Za-z0-9%s]{3}=)?$"
# Formats that pydantic or zod write, and llguidance does not know.
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    "base64": _BASE64.replace("%s", "+/"),
    "base64url": _BASE64.replace("%s", "_-"),
}
# The pieces of a regular expression: an escape, a class of characters, the start of a lookaround, or a character.
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_NEEDS_BACKTRACKING = re.compile(r"\\[1-9kbB]|\(\?<?[=!]")
# JavaScript takes these for characters within a class, and Rust for syntax: `[`, and a hyphen next to `\w`.
_IN_A_CLASS = re.compile(r"\[:[a-z]+:\]|(?P<shorthand>\\[wdsWDS])-|\\.|(?P<literal>\[|-(?=\\[wdsWDS]))", re.DOTALL)


def enforceable(schema_text: str) -> str:
    root = json.loads(schema_text)
    pending = [(root, root)]  # Each schema comes with the one from which its references start.
    while pending:
        schema, base = pending.pop()
        if "$id" in schema:
            base = schema
        pending += [(child, base) for child in _subschemas(schema)]
        _prefer_enforceable_options(schema)
        _rewrite_string(schema)
        _narrow_bounds(schema)
        _rewrite_property_names(schema, base)
    own_options = root.get("x-guidance")
    root["x-guidance"] = _OPTIONS | (own_options if isinstance(own_options, dict) else {})
    return json.dumps(root, ensure_ascii=False)


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    children: list[Any] = []
    for keyword in _WITH_SUBSCHEMAS:
        value = schema.get(keyword)
        children += value if isinstance(value, list) else [value]
    for keyword in _WITH_NAMED_SUBSCHEMAS:
        if isinstance(schema.get(keyword), dict):
            children += schema[keyword].values()
    return (child for child in children if isinstance(child, dict))


def _prefer_enforceable_options(schema: dict[str, Any]) -> None:
    """pydantic's Decimal is a number, or a string with a lookahead. Only the number is sure to fit."""
    options = schema.get("anyOf")
    if not isinstance(options, list):
        return
    sure = [option for option in options if not _has_unenforceable_pattern(option)]
    if any(isinstance(option, dict) and option.get("type") in ("number", "string") for option in sure):
        schema["anyOf"] = sure


def _has_unenforceable_pattern(schema: Any) -> bool:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return isinstance(pattern, str) and _rust_pattern(pattern) is None


def _rewrite_string(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("pattern"), str):
        pattern = _rust_pattern(schema.pop("pattern"))
        if pattern is not None:
            schema["pattern"] = pattern
    if pattern := _FORMAT_PATTERNS.get(str(schema.get("format"))):
        schema.setdefault("pattern", pattern)


def _narrow_bounds(schema: dict[str, Any]) -> None:
    """Generators write the limits of uint64 or float64, which llguidance cannot express. A part of the range fits."""
    for keyword in ("maximum", "exclusiveMaximum"):
        if isinstance(schema.get(keyword), int | float) and schema[keyword] >= 2**63:
            schema[keyword] = _LARGEST_BOUND
    for keyword in ("minimum", "exclusiveMinimum"):
        if isinstance(schema.get(keyword), int | float) and schema[keyword] <= -(2**63):
            schema[keyword] = -_LARGEST_BOUND


def _rust_pattern(pattern: str) -> str | None:
    """The pattern in the syntax of Rust's regex, or None if that cannot express it."""
    pieces = _REGEX_PIECE.findall(pattern)
    if any(map(_NEEDS_BACKTRACKING.fullmatch, pieces)):
        return None
    return "".join("[" + _IN_A_CLASS.sub(_escaped, piece[1:]) if piece[0] == "[" else piece for piece in pieces)


def _escaped(found: re.Match[str]) -> str:
    if found["shorthand"]:
        return found["shorthand"] + r"\-"
    return "\\" + found[0] if found["literal"] else found[0]


def _rewrite_property_names(schema: dict[str, Any], base: dict[str, Any]) -> None:
    """A dict whose keys are listed, or have a pattern, is said again with keywords that llguidance knows."""
    if "propertyNames" not in schema or "properties" in schema or "patternProperties" in schema:
        return
    names = schema["propertyNames"]
    if isinstance(names, dict) and "$ref" in names:
        names = referred(base, names["$ref"])
    if not isinstance(names, dict):
        return
    value = schema.get("additionalProperties", True)
    keys = [key for key in listed_values(names) if isinstance(key, str)]
    pattern = None
    if not keys and isinstance(names.get("pattern"), str):
        pattern = _rust_pattern(names["pattern"])
    if keys:
        schema["properties"] = dict.fromkeys(keys, value)
    elif pattern:
        schema["patternProperties"] = {pattern: value}
    else:
        return
    schema["additionalProperties"] = False
