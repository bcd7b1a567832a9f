"""The routes /v1/embeddings and /v1/rerank."""

import base64
import functools
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.bundles import pooled, ranked
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.http.bodies import EmbeddingBody, RerankBody, listed_prompts
from hocket.runtime.http.lazy_json import LazyList
from hocket.runtime.http.responses import CancelOnDisconnect, send_json
from hocket.runtime.model.kinds.pooling import PoolingKind
from hocket.runtime.service.service import MAX_TEXTS, Service

_JSON_BYTES_PER_VECTOR_BYTE = 5


class PoolingReply(CancelOnDisconnect):
    def __init__(
        self, model: str, run: Callable[[int], Awaitable[list[Stream]]], write: Callable[[list[Stream]], dict[str, Any]]
    ) -> None:
        """`run` takes the request's size and returns the finished bundles. `write` turns them into the body."""
        super().__init__()
        self._model = model
        self._run_bundles = run
        self._write = write

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = await self._run_bundles(scope["body_size"])
        num_tokens = sum(len(stream.request.token_ids) for stream in streams)
        head = {"model": self._model, "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens}}
        vector_bytes = sum(len(stream.prompt_states) for stream in streams)
        size = _JSON_BYTES_PER_VECTOR_BYTE * vector_bytes + scope["body_size"]  # A ranking repeats its documents.
        await send_json(lambda: head | self._write(streams), size, send)


def embed(service: Service, body: EmbeddingBody) -> Response:
    shape = service.frontend.checkpoint.shape
    if isinstance(shape.kind, PoolingKind):
        size = shape.kind.embedding_size(shape.hidden_size)
        if body.dimensions not in (None, size):
            raise RequestError(f"dimensions can only be {size} for this model. Leave it out.")
        body.check_activation(shape.kind.normalize)

    def entries(streams: list[Stream]) -> Iterator[dict[str, Any]]:
        as_base64 = body.encoding_format == "base64"
        for index, (_, vector) in enumerate(pooled(streams)):
            embedding = base64.b64encode(vector.data).decode() if as_base64 else vector.tolist()
            yield {"object": "embedding", "index": index, "embedding": embedding}

    def write(streams: list[Stream]) -> dict[str, Any]:
        return {"object": "list", "data": LazyList(entries(streams))}

    prompts = listed_prompts(body.input, MAX_TEXTS)
    run = functools.partial(service.embed, prompts, body.truncate_prompt_tokens)
    return PoolingReply(service.model_name, run, write)


def rerank(service: Service, body: RerankBody) -> Response:
    kind = service.frontend.checkpoint.shape.kind
    if isinstance(kind, PoolingKind):
        body.check_activation(kind.sigmoid)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]

    def write(streams: list[Stream]) -> dict[str, Any]:
        entries = []
        for result in ranked(streams, body.top_n):
            entry: dict[str, Any] = {"index": result.index, "relevance_score": result.relevance_score}
            if body.return_documents:
                entry["document"] = {"text": texts[result.index]}
            entries.append(entry)
        return {"id": f"rerank-{secrets.token_hex(16)}", "results": entries}

    run = functools.partial(service.score, body.query, texts, body.truncate_prompt_tokens)
    return PoolingReply(service.model_name, run, write)
