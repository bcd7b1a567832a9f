"""The routes, and the key that guards them."""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from hocket.runtime.errors import EngineError, HocketError
from hocket.runtime.frontend.service import MAX_REQUEST_BYTES, Service, decoded
from hocket.runtime.http import bodies, pooling, tokens
from hocket.runtime.http.chat import Chat
from hocket.runtime.http.completions import complete
from hocket.runtime.http.failures import failure
from hocket.runtime.http.message_parser import Markup
from hocket.runtime.http.responses import json_response

OPEN_PATHS = ("/health", "/metrics")
B = TypeVar("B", bound=bodies.Body)


def application(service: Service, dialect: Markup) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {"id": service.model_name, "object": "model", "created": int(time.time()), "owned_by": "hocket"}
    card["max_model_len"] = service.max_model_len

    def post(path: str, kind: type[B], answer: Callable[[Service, B], Response]) -> None:
        def prepare(content: bytearray) -> Response:
            body = bodies.decode(content, kind)
            service.check_model(body.model)
            return answer(service, body)

        @app.post(path)
        async def route(request: Request) -> Response:
            return await decoded(prepare, await _content(request))

    post("/v1/chat/completions", bodies.ChatBody, functools.partial(Chat, dialect=dialect))
    post("/v1/completions", bodies.CompletionBody, complete)
    post("/v1/embeddings", bodies.EmbeddingBody, pooling.embed)
    post("/v1/rerank", bodies.RerankBody, pooling.rerank)
    post("/tokenize", bodies.TokenizeBody, tokens.tokenize)
    post("/detokenize", bodies.DetokenizeBody, tokens.detokenize)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        service.check_model(model)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not service.healthy:
            raise EngineError("The engine would not serve a request now.")
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return failure(error)

    for kind in (HocketError, HTTPException, ClientDisconnect, Exception):  # Only the last is also logged.
        app.add_exception_handler(kind, refuse)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scope["user"] = service.authenticate(Headers(scope=scope).get("authorization"))
        if scope["path"] in OPEN_PATHS or scope["user"] is not None:
            return await app(scope, receive, send)
        await failure(HTTPException(401, "Send the API key, as `Authorization: Bearer KEY`."))(scope, receive, send)

    return guarded


async def _content(request: Request) -> bytearray:
    content = bytearray()
    if int(request.headers.get("content-length", 0)) <= MAX_REQUEST_BYTES:
        async for piece in request.stream():
            content += piece
            if len(content) > MAX_REQUEST_BYTES:
                break
        else:
            return content
    raise HTTPException(413, f"The body may have up to {MAX_REQUEST_BYTES} bytes.")
