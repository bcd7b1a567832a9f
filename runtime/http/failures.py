"""Every failure in OpenAI's shape, with its HTTP status."""

import json
import re

from fastapi import Response
from starlette.exceptions import HTTPException

from hocket.runtime.errors import ContextLengthError, EngineError, NonFiniteError, OverloadedError, RequestError
from hocket.runtime.http.bodies import FIELDS
from hocket.runtime.service.service import UnknownModel

# status: type, code, headers
_KINDS: dict[int, tuple[str, str | None, dict[str, str]]] = {
    401: ("authentication_error", "invalid_api_key", {"www-authenticate": "Bearer"}),
    404: ("invalid_request_error", "not_found", {}),
    413: ("invalid_request_error", "request_too_large", {}),
    429: ("rate_limit_error", "rate_limit_exceeded", {"retry-after": "1"}),
    500: ("server_error", None, {}),
    503: ("server_error", "unavailable", {}),
}
# A message names the field at fault before any other.
_FIELD_OF = {name: name for name in FIELDS} | {"prompt_token_ids": "prompt", "message": "messages"}


def failure(error: Exception) -> Response:
    status, message, param = 500, "The server failed on this request.", None
    extra = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, NonFiniteError):
        message = str(error)
    elif isinstance(error, OverloadedError | EngineError):
        status, message = 429 if isinstance(error, OverloadedError) else 503, str(error)
    elif isinstance(error, RequestError):
        status, message = 404 if isinstance(error, UnknownModel) else 400, str(error)[:1000]
        words = re.findall(r"\w+", message.replace("model's", ""))  # That phrase does not blame the field.
        param = next(filter(None, map(_FIELD_OF.get, words)), None)
    kind, code, headers = _KINDS.get(status, ("invalid_request_error", None, {}))
    if isinstance(error, UnknownModel):
        code, param = "model_not_found", "model"
    elif isinstance(error, ContextLengthError):
        code = "context_length_exceeded"
    # Unlike msgspec, json can write a lone surrogate that a message quotes.
    body = json.dumps({"error": {"message": message, "type": kind, "param": param, "code": code}})
    return Response(body, status, headers | extra, "application/json")
