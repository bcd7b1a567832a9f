"""The form that an answer must have."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hocket.runtime.entries import bounded
from hocket.runtime.errors import RequestError

MAX_SCHEMA_DEPTH = 100
MAX_CONSTRAINT_CHARACTERS = 2**20
_FORMS = "json, regex, choice and json_object"


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of the fields. `json` is a JSON schema, or its text."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        given = [value for value in vars(self).values() if value is not None and value is not False]
        if len(given) != 1:
            raise RequestError(f"structured_outputs takes exactly one of {_FORMS}.")
        if not isinstance(self.regex, str | None) or not isinstance(self.json_object, bool | None):
            raise RequestError("In structured_outputs, regex must be a string, and json_object true or false.")
        choices = bounded("structured_outputs.choice", self.choice) if isinstance(self.choice, list | tuple) else ()
        if self.choice is not None and set(map(type, choices)) != {str}:
            raise RequestError("structured_outputs.choice must be a list of at least one string.")
        source = self.schema or self.regex or "".join(choices)
        if len(source) > MAX_CONSTRAINT_CHARACTERS:
            raise RequestError(f"structured_outputs may have up to {MAX_CONSTRAINT_CHARACTERS} characters.")

    @classmethod
    def of(cls, given: Any) -> "StructuredOutputsParams":
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping) or given.keys() - cls.__dataclass_fields__:
            raise RequestError(f"structured_outputs takes exactly one of {_FORMS}.")
        return cls(**given)

    @property
    def schema(self) -> str | None:
        """The text of the JSON schema that `json` or `json_object` stands for."""
        if self.json is None:
            return '{"type": "object"}' if self.json_object else None
        too_deep = RequestError(f"A JSON schema may nest {MAX_SCHEMA_DEPTH} levels deep.")
        try:
            schema = json.loads(self.json) if isinstance(self.json, str) else self.json
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
        except RecursionError:
            raise too_deep from None
        except (TypeError, ValueError) as error:
            raise RequestError(f"The JSON schema is not JSON: {error}.") from None
        if not isinstance(schema, dict):
            raise RequestError("A JSON schema must be an object.")
        if _nests_deeper_than(schema, MAX_SCHEMA_DEPTH):
            raise too_deep
        return text


def _nests_deeper_than(schema: dict[str, Any], depth: int) -> bool:
    level: list[Any] = [schema]  # all objects and arrays at one depth
    for _ in range(depth):
        children: list[Any] = []
        for node in level:
            children += node.values() if isinstance(node, dict) else node
        level = [child for child in children if isinstance(child, dict | list | tuple)]
        if not level:
            return False
    return True
