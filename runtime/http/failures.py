"""Every failure in the shape of the API that was called, with its HTTP status."""

import json
import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from hocket.runtime.errors import ContextLengthError, EngineError, NonFiniteError, OverloadedError, RequestError
from hocket.runtime.http.bodies import FIELDS
from hocket.runtime.http.responses_api.request import ResponsesBody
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
_RESPONSES_FIELD_OF_WORD = {
    **{name: name for name in (*ResponsesBody.__struct_fields__, *ResponsesBody.UNSUPPORTED)},
    "message": "input",
    "messages": "input",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def is_anthropic_path(path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def failure(error: Exception, path: str = "") -> Response:
    """`path` is the request's. It tells which API the client speaks."""
    status, _ = _status_and_message(error)
    headers = _HEADERS.get(status, {})
    if isinstance(error, HTTPException):
        headers = headers | dict(error.headers or {})
    body = anthropic_error(error) if is_anthropic_path(path) else openai_error(error, path)
    # Unlike msgspec, json can write a lone surrogate that a message quotes.
    return Response(json.dumps(body), status, headers, media_type="application/json")


def openai_error(error: Exception, path: str = "") -> dict[str, Any]:
    status, message = _status_and_message(error)
    code = _CODES.get(status)
    param = None
    if isinstance(error, UnknownModel):
        code = "model_not_found"
        param = "model"
    elif isinstance(error, RequestError) and not isinstance(error, OverloadedError):
        param = _field_at_fault(message, _RESPONSES_FIELD_OF_WORD if path == "/v1/responses" else _FIELD_OF_WORD)
    if isinstance(error, ContextLengthError):
        code = "context_length_exceeded"
    error_type = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}


def anthropic_error(error: Exception) -> dict[str, Any]:
    status, message = _status_and_message(error)
    if isinstance(error, ContextLengthError):  # Anthropic's API has no codes, so its clients look for these words.
        message = f"prompt is too long: {message}"
    error_type = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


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


def _field_at_fault(message: str, field_of_word: dict[str, str]) -> str | None:
    """An error's message names the field at fault before any other field."""
    message = message.replace("model's", "")  # "This model's ..." does not blame the field `model`.
    for word in re.findall(r"\w+", message):
        if word in field_of_word:
            return field_of_word[word]
    return None
