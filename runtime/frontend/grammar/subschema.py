"""Looks up what a tool's JSON schema says about one of its arguments, or about a part of one."""

import functools
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_TYPING_KEYWORDS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


class Subschema:
    """The schemas that apply to one value. Nothing has checked them, so whatever is malformed says nothing."""

    def __init__(self, root: Any, schemas: Iterable[Any], known: dict[tuple[int, ...], "Subschema"]) -> None:
        self.root = root
        self.schemas = list(schemas)
        self._known = known  # all that were made from this root, so that none is worked out twice

    @classmethod
    def of(cls, schema: Any) -> "Subschema":
        return cls(schema, [schema], {})

    @functools.cached_property
    def branches(self) -> list[dict[str, Any]]:
        """The schemas, and all that they refer to or combine."""
        pending = list(self.schemas)
        found: dict[int, dict[str, Any]] = {}
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in found:
                continue
            found[id(schema)] = schema
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _listed(schema, keyword)
            if "$ref" in schema:
                pending.append(referred(self.root, schema["$ref"]))
        return list(found.values())

    @functools.cached_property
    def types(self) -> set[str]:
        """The JSON types that the value may have. The set is empty if it may have any."""
        types: set[str] = set()
        for schema in self.branches:
            options = _listed(schema, "anyOf") + _listed(schema, "oneOf")
            if "type" not in schema and any(map(_allows_any_type, options)):
                return set()
            types.update(name for name in _listed(schema, "type") if name in _TYPE_NAMES.values())
            types.update(_TYPE_NAMES[type(value)] for value in listed_values(schema))
            if schema.get("nullable") is True:  # OpenAPI's spelling
                types.add("null")
        return types

    @functools.cached_property
    def keys(self) -> list[str]:
        """The names of the object's declared properties."""
        tables = [schema.get("properties") for schema in self.branches]
        return list(dict.fromkeys(key for table in tables if isinstance(table, dict) for key in table))

    def allows(self, value: Any) -> bool:
        """Whether the value has one of the types. Its range, pattern and contents are not checked."""
        name = _TYPE_NAMES[type(value)]
        return not self.types or name in self.types or (name == "integer" and "number" in self.types)

    def member(self, key: str) -> "Subschema":
        declared = [_at(schema, "properties", key) for schema in self.branches]
        if any(schema is not None for schema in declared):
            return self._child(declared)
        plain = [schema for schema in self.branches if "patternProperties" not in schema]
        return self._child(schema.get("additionalProperties") for schema in plain)

    def item(self, index: int) -> "Subschema":
        schemas = []
        for schema in self.branches:
            prefix = schema.get("prefixItems")
            in_prefix = isinstance(prefix, list) and index < len(prefix)
            schemas.append(schema["prefixItems"][index] if in_prefix else schema.get("items"))
        return self._child(schemas)

    def _child(self, candidates: Iterable[Any]) -> "Subschema":
        schemas = [schema for schema in candidates if isinstance(schema, dict)]
        identity = tuple(map(id, schemas))
        if identity not in self._known:
            self._known[identity] = Subschema(self.root, schemas, self._known)
        return self._known[identity]


def referred(root: Any, reference: Any) -> Any:
    """What a `$ref` within the schema points to, or None."""
    return _at(root, *str(reference).split("/")[1:])


def listed_values(schema: dict[str, Any]) -> list[Any]:
    """The values that the schema's `const` or `enum` lists."""
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


def _allows_any_type(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and _TYPING_KEYWORDS.isdisjoint(schema))


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def _at(node: Any, *path: str) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node
