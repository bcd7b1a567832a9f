"""The routes of the HTTP server."""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from hocket.runtime.errors import EngineError, HocketError
from hocket.runtime.http import bodies, pooling, tokens
from hocket.runtime.http.chat import Chat
from hocket.runtime.http.completions import complete
from hocket.runtime.http.failures import failure
from hocket.runtime.http.parsers.message_parser import Markup
from hocket.runtime.http.responses import json_response
from hocket.runtime.http.uploads import Uploads
from hocket.runtime.service.service import Service, decoded

B = TypeVar("B", bound=bodies.Body)


def application(service: Service, dialect: Markup) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {"id": service.model_name, "object": "model", "created": int(time.time()), "owned_by": "hocket"}
    card["max_model_len"] = service.max_model_len
    uploads = Uploads()

    def post(path: str, kind: type[B], answer: Callable[[Service, B], Response]) -> None:
        def prepare(content: bytearray) -> Response:
            body = bodies.decode(content, kind)
            service.check_model(body.model)
            return answer(service, body)

        @app.post(path)
        async def route(request: Request) -> Response:
            async with uploads.read(request) as content:
                request.scope["body_size"] = len(content)
                return await decoded(prepare, content)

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

    return app
