"""/v1/embeddings and /v1/rerank."""

import base64
import functools
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.bundles import pooled, ranked
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.http.bodies import EmbeddingBody, RerankBody, listed_prompts
from hocket.runtime.http.lazy_json import LazyList
from hocket.runtime.http.responses import CancelOnDisconnect, send_json
from hocket.runtime.service.service import MAX_TEXTS, Service

_JSON_BYTES_A_VECTOR_BYTE = 5


class Pooled(CancelOnDisconnect):
    def __init__(
        self, model: str, run: Callable[[int], Awaitable[list[Stream]]], write: Callable[[list[Stream]], dict[str, Any]]
    ) -> None:
        """`run` takes the size of the request."""
        super().__init__()
        self._model, self._pool, self._write = model, run, write

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = await self._pool(scope["body_size"])
        tokens = sum(len(stream.request.token_ids) for stream in streams)
        head = {"model": self._model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        vector_bytes = sum(len(stream.prompt_states) for stream in streams)
        size = _JSON_BYTES_A_VECTOR_BYTE * vector_bytes + scope["body_size"]  # A ranking repeats its documents.
        await send_json(lambda: head | self._write(streams), size, send)


def embed(service: Service, body: EmbeddingBody) -> Response:
    shape = service.frontend.checkpoint.shape
    if shape.pooler and body.dimensions not in (None, size := shape.embedding_size):
        raise RequestError(f"dimensions can only be {size} for this model. Leave it out.")
    if shape.pooler:
        body.check_activation(shape.pooler.normalize)

    def write(streams: list[Stream]) -> dict[str, Any]:
        packed = body.encoding_format == "base64"
        vectors = (base64.b64encode(x.data).decode() if packed else x.tolist() for _, x in pooled(streams))
        data = ({"object": "embedding", "index": index, "embedding": x} for index, x in enumerate(vectors))
        return {"object": "list", "data": LazyList(data)}

    prompts = listed_prompts(body.input, MAX_TEXTS)
    return Pooled(service.model_name, functools.partial(service.embed, prompts, body.truncate_prompt_tokens), write)


def rerank(service: Service, body: RerankBody) -> Response:
    if pooler := service.frontend.checkpoint.shape.pooler:
        body.check_activation(pooler.sigmoid)
    texts = [one if isinstance(one, str) else one.text for one in body.documents]

    def write(streams: list[Stream]) -> dict[str, Any]:
        results = [
            vars(result) | ({"document": {"text": texts[result.index]}} if body.return_documents else {})
            for result in ranked(streams, body.top_n)
        ]
        return {"id": f"rerank-{secrets.token_hex(16)}", "results": results}

    run = functools.partial(service.score, body.query, texts, body.truncate_prompt_tokens)
    return Pooled(service.model_name, run, write)
