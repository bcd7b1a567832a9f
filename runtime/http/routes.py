"""The routes of the HTTP server."""

import functools
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from hocket.runtime.errors import EngineError, HocketError
from hocket.runtime.http import bodies, pooling, tokens
from hocket.runtime.http.chat import Chat
from hocket.runtime.http.completions import complete
from hocket.runtime.http.failures import failure
from hocket.runtime.http.messages_api.reply import MessagesReply, count_tokens
from hocket.runtime.http.messages_api.request import CountTokensBody, MessagesBody
from hocket.runtime.http.parsers.dialects import reasoning_parser_of, tool_call_parser_of
from hocket.runtime.http.parsers.message_parser import Markup
from hocket.runtime.http.responses import json_response
from hocket.runtime.http.responses_api.reply import ResponsesReply
from hocket.runtime.http.responses_api.request import ResponsesBody
from hocket.runtime.http.uploads import Uploads
from hocket.runtime.service.service import Service, decoded

B = TypeVar("B", bound=bodies.Body)


def detect_markup(service: Service, reasoning_parser: str | None, tool_call_parser: str | None) -> Markup:
    """A parser that is not named is chosen from the chat template."""
    tokenizer = service.frontend.tokenizer
    template = tokenizer.templates if tokenizer else ""
    return Markup(
        reasoning_parser=reasoning_parser or reasoning_parser_of(template),
        tool_call_parser=tool_call_parser_of(template, tool_call_parser),
    )


def application(service: Service, markup: Markup, version: str = "unknown") -> Starlette:
    """`markup` names the parsers for reasoning and tool calls."""
    uploads = Uploads()
    model_card = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "hocket",
        "max_model_len": service.max_model_len,
    }

    def post(path: str, body_type: type[B], respond: Callable[[Service, B], Response]) -> Route:
        def parse_and_respond(content: bytearray) -> Response:
            body = bodies.decode(content, body_type)
            service.check_model(body.model)
            return respond(service, body)

        async def endpoint(request: Request) -> Response:
            async with uploads.read(request) as content:
                request.scope["body_size"] = len(content)
                return await decoded(parse_and_respond, content)

        return Route(path, endpoint, methods=["POST"])

    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": [model_card | {"id": name} for name in service.model_names]})

    async def get_model(request: Request) -> Response:
        service.check_model(request.path_params["model"])
        return json_response(model_card | {"id": request.path_params["model"] or service.model_name})

    async def health(request: Request) -> Response:
        if not service.healthy:
            raise EngineError("The engine would not serve a request now.")
        return Response()

    async def get_version(request: Request) -> Response:
        return json_response({"version": version})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics(), media_type=CONTENT_TYPE_LATEST)

    app = Starlette(
        routes=[
            post("/v1/chat/completions", bodies.ChatBody, functools.partial(Chat, markup=markup)),
            post("/v1/completions", bodies.CompletionBody, complete),
            post("/v1/responses", ResponsesBody, functools.partial(ResponsesReply, markup=markup)),
            post("/v1/messages", MessagesBody, functools.partial(MessagesReply, markup=markup)),
            post("/v1/messages/count_tokens", CountTokensBody, count_tokens),
            post("/v1/embeddings", bodies.EmbeddingBody, pooling.embed),
            *(post(path, bodies.RerankBody, pooling.rerank) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
            *(post(path, bodies.ScoreBody, pooling.score) for path in ("/score", "/v1/score")),
            post("/tokenize", bodies.TokenizeBody, tokens.tokenize),
            post("/detokenize", bodies.DetokenizeBody, tokens.detokenize),
            _get_only("/v1/models", list_models),
            _get_only("/v1/models/{model:path}", get_model),
            Route("/health", health, methods=["GET", "HEAD"]),
            Route("/ping", health, methods=["GET", "POST"]),  # SageMaker's name for it
            _get_only("/version", get_version),
            _get_only("/metrics", metrics),
        ]
    )
    app.router.redirect_slashes = False
    # Starlette also logs an error that only the handler for Exception takes, so the expected errors are named.
    for error_type in (HocketError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _respond_with_error)
    return app


def _get_only(path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
    route = Route(path, endpoint)
    route.methods = {"GET"}  # Starlette would add HEAD.
    return route


async def _respond_with_error(request: Request, error: Exception) -> Response:
    return failure(error, request.scope["path"])
