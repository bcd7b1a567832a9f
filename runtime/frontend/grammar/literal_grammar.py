"""The grammar of arguments that are written as literals: Python's, and FunctionGemma's."""

import functools
import json
from collections.abc import Mapping

from hocket.runtime.frontend.chat import tags
from hocket.runtime.frontend.grammar.enforceable import enforceable
from hocket.runtime.frontend.grammar.lark import Lark, any_of, literal
from hocket.runtime.frontend.grammar.subschema import Subschema, listed_values

MAX_GEMMA_DEPTH = 12  # A schema may refer to itself. At this depth, lists and mappings are empty.
_PYTHON_STRING = r""""([^"\\]|\\.)*"|'([^'\\]|\\.)*'"""
_ANY_PYTHON_ARGUMENTS = rf"""/({_PYTHON_STRING}|[^"'()]|\(({_PYTHON_STRING}|[^"'()])*\))*\)/"""
_ANY_GEMMA_KEY = r"/[^:,<>(){}\[\]]+:/"
_SCALAR_TYPES = {"boolean", "integer", "null", "number"}
_ALL_TYPES = _SCALAR_TYPES | {"string", "array", "object"}


def python_arguments(lark: Lark, schema_text: str | None) -> str:
    """Keyword arguments, and the closing parenthesis. A value is JSON, or one of Python's words."""
    if schema_text is None:
        return lark.terminal(_ANY_PYTHON_ARGUMENTS)
    schema = Subschema.of(json.loads(schema_text))
    arguments = {key: f"{literal(f'{key}=')} {_python_value(lark, schema.member(key))}" for key in schema.keys}
    return f'{_separated(lark, arguments, schema, "/, ?/")} ")"'


def gemma_arguments(lark: Lark, schema_text: str | None) -> str:
    """The arguments in their braces."""

    @functools.cache
    def value(schema: Subschema, depth: int) -> str:
        types = schema.types or _ALL_TYPES
        options = []
        if scalar_types := sorted(types & _SCALAR_TYPES):
            options.append(json_value(lark, schema, type=scalar_types))
        if "string" in types:
            options.append(_gemma_string(lark, schema))
        if "array" in types:
            options.append(array(schema, depth))
        if "object" in types:
            options.append(mapping(schema, depth))
        return lark.rule(any_of(options))

    def array(schema: Subschema, depth: int) -> str:
        if depth == MAX_GEMMA_DEPTH:
            return '"[" "]"'
        item = value(schema.item(0), depth + 1)
        return f'"[" ({item} ("," {item})*)? "]"'

    def mapping(schema: Subschema, depth: int) -> str:
        is_closed = any(branch.get("additionalProperties") is False for branch in schema.branches)
        if depth == MAX_GEMMA_DEPTH or (is_closed and not schema.keys):
            return '"{" "}"'
        if not schema.keys:
            member = f"{_ANY_GEMMA_KEY} {value(schema.member(''), depth + 1)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        keys = sorted(schema.keys, key=str.lower)  # as the template sorts them
        members = {key: f"{literal(f'{key}:')} {value(schema.member(key), depth + 1)}" for key in keys}
        return f'"{{" {_separated(lark, members, schema, literal(","))} "}}"'

    return mapping(Subschema.of(json.loads(schema_text or "{}")), 0)


def json_value(lark: Lark, schema: Subschema, **keywords: object) -> str:
    """JSON that fits a part of a tool's schema, and any further `keywords`."""
    definitions = {name: schema.root[name] for name in ("$defs", "definitions") if name in schema.root}
    parts = {"allOf": schema.schemas} if schema.schemas else {}
    return lark.json(enforceable(json.dumps(definitions | parts | keywords)))


def _python_value(lark: Lark, schema: Subschema) -> str:
    options = [json_value(lark, schema)]
    if not any(map(listed_values, schema.branches)):
        options += [literal(repr(word)) for word in (True, False, None) if schema.allows(word)]
    return any_of(options)


def _gemma_string(lark: Lark, schema: Subschema) -> str:
    quote = lark.tag(tags.GEMMA_QUOTE)
    choices = [choice for branch in schema.branches for choice in listed_values(branch) if isinstance(choice, str)]
    is_open = any(branch.get("type") == "string" and not listed_values(branch) for branch in schema.branches)
    if is_open or not choices:
        return f"{quote} {lark.free_text(tags.GEMMA_QUOTE)} {lark.through(tags.GEMMA_QUOTE)}"
    if quote == literal(tags.GEMMA_QUOTE):  # The lexer never backtracks, so a choice and its end are one lexeme.
        return f"{quote} {any_of(literal(choice + tags.GEMMA_QUOTE) for choice in choices)}"
    return f"{quote} {any_of(map(literal, choices))} {quote}"


def _separated(lark: Lark, members: Mapping[str, str], schema: Subschema, separator: str) -> str:
    """The members in their order, with a separator between any two. Those that are not required may be left out."""
    objects = [branch for branch in schema.branches if "properties" in branch]
    lists = [branch.get("required") for branch in objects]
    # These match the members from one of them on: if it would be the first, and if another stands before it.
    as_first = literal("")
    as_later = ""
    for key, member in reversed(list(members.items())):
        if all(isinstance(required, list) and key in required for required in lists):
            as_first = lark.rule(f"{member} {as_later}")
            as_later = lark.rule(f"{separator} {member} {as_later}")
        else:
            as_first = lark.rule(f"{member} {as_later} | {as_first}")
            as_later = lark.rule(f"({separator} {member})? {as_later}")
    return as_first
