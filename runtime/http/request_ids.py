"""Gives each response an `X-Request-Id`, by which a gateway's logs can follow the request."""

import re
import secrets
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hocket.runtime.http.failures import is_anthropic_path

_USABLE_ID = re.compile(r"[!-~]{1,200}")


def with_request_ids(app: ASGIApp) -> ASGIApp:
    async def identify(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(16)
        headers = [(b"x-request-id", request_id.encode())]
        if is_anthropic_path(scope["path"]):  # Anthropic's clients read this name.
            headers.append((b"request-id", request_id.encode()))

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *headers]}
            return send(message)

        await app(scope, receive, send_with_id)

    return identify
