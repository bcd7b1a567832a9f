"""The routes /v1/embeddings, /v1/rerank and /v1/score."""

import base64
import functools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.bundles import pooled, ranked
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.http.bodies import EmbeddingBody, RerankBody, ScoreBody, listed_prompts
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


def score(service: Service, body: ScoreBody) -> Response:
    kind = service.frontend.checkpoint.shape.kind
    if isinstance(kind, PoolingKind):
        body.check_activation(kind.sigmoid)
    queries = _listed_texts("queries", body.text_1 if body.queries is None else body.queries)
    documents = _listed_texts("documents", body.text_2 if body.documents is None else body.documents)

    def write(streams: list[Stream]) -> dict[str, Any]:
        scores = [float(vector[0]) for _, vector in pooled(streams)]
        entries = [{"index": index, "object": "score", "score": value} for index, value in enumerate(scores)]
        return {"id": f"score-{secrets.token_hex(16)}", "object": "list", "created": int(time.time()), "data": entries}

    if len(queries) == 1:
        run = functools.partial(service.score, queries[0], documents, body.truncate_prompt_tokens)
    elif len(queries) == len(documents):
        pairs = list(zip(queries, documents, strict=True))
        run = functools.partial(service.score_pairs, pairs, body.truncate_prompt_tokens)
    else:
        raise RequestError("queries must be one text, or as many as there are documents.")
    return PoolingReply(service.model_name, run, write)


def _listed_texts(name: str, given: str | list[str] | None) -> list[str]:
    if given is None:
        raise RequestError(f"{name} is missing. Send a text or a list of texts.")
    return [given] if isinstance(given, str) else given
