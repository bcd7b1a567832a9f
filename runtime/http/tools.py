"""The JSON schema that makes an answer a call of the request's tools."""

from collections.abc import Sequence
from typing import Any

from hocket.runtime.http.bodies import Function

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def arguments_schema(function: Function) -> dict[str, Any]:
    return {"type": "object", **(function.parameters or _NO_PARAMETERS)}


def calls_schema(functions: Sequence[Function], several: bool) -> dict[str, Any]:
    """One call or a list of them, as the llama3_json parser reads them."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                # With an id of its own, a schema's references still start from its root.
                "arguments": arguments_schema(function) | {"$id": f"/tools/{number}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for number, function in enumerate(functions)
    ]
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} if several else {"anyOf": calls}
