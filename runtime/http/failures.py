"""Every failure in OpenAI's shape, with its HTTP status."""

import json
import re

from starlette.exceptions import HTTPException
from starlette.responses import Response

from hocket.runtime.errors import ContextLengthError, EngineError, NonFiniteError, OverloadedError, RequestError
from hocket.runtime.http.bodies import FIELDS
from hocket.runtime.service.service import UnknownModel

MAX_MESSAGE_CHARACTERS = 1000

# The `type` and the `code` in the body, and the headers, that go with a status.
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_CODES = {
    401: "invalid_api_key",
    404: "not_found",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "unavailable",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
# The field of the request that a word in an error's message stands for.
_FIELD_OF_WORD = {name: name for name in FIELDS} | {"prompt_token_ids": "prompt", "message": "messages"}


def failure(error: Exception) -> Response:
    status, message = _status_and_message(error)
    headers = _HEADERS.get(status, {})
    if isinstance(error, HTTPException):
        headers = headers | dict(error.headers or {})

    code = _CODES.get(status)
    param = None
    if isinstance(error, UnknownModel):
        code = "model_not_found"
        param = "model"
    elif isinstance(error, RequestError) and not isinstance(error, OverloadedError):
        param = _field_at_fault(message)
    if isinstance(error, ContextLengthError):
        code = "context_length_exceeded"

    details = {"message": message, "type": _TYPES.get(status, "invalid_request_error"), "param": param, "code": code}
    # Unlike msgspec, json can write a lone surrogate that a message quotes.
    return Response(json.dumps({"error": details}), status, headers, media_type="application/json")


def _status_and_message(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case NonFiniteError():
            return 500, str(error)
        case OverloadedError():
            return 429, str(error)
        case EngineError():
            return 503, str(error)
        case UnknownModel():
            return 404, str(error)[:MAX_MESSAGE_CHARACTERS]
        case RequestError():
            return 400, str(error)[:MAX_MESSAGE_CHARACTERS]
    return 500, "The server failed on this request."


def _field_at_fault(message: str) -> str | None:
    """An error's message names the field at fault before any other field."""
    message = message.replace("model's", "")  # "This model's ..." does not blame the field `model`.
    for word in re.findall(r"\w+", message):
        if word in _FIELD_OF_WORD:
            return _FIELD_OF_WORD[word]
    return None
