"""The two kinds of response: one that is ready, and one that is worked out while its client waits."""

import abc
import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hocket.runtime.http.lazy_json import PIECE_BYTES, LazyEncoder
from hocket.runtime.service.pools import Job, in_pool_if_large


def json_response(value: Any) -> Response:
    return Response(encode(value), media_type="application/json")


async def send_json(make: Callable[[], Any], size: int, send: Send) -> None:
    """Sends what `make` returns, which may hold LazyLists, as a whole response of about `size` bytes."""
    encoder = LazyEncoder()
    outline = await in_pool_if_large(Job.ENCODE, size, lambda: encoder.outline(make()))
    pieces = encoder.pieces(outline)
    first = await _next_piece(pieces, size)
    headers = [(b"content-type", b"application/json")]
    is_only_piece = len(first) < PIECE_BYTES
    if is_only_piece:
        headers.append((b"content-length", b"%d" % len(first)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": first, "more_body": not is_only_piece})
    if not is_only_piece:
        await send_pieces(pieces, size, send)
        await send({"type": "http.response.body"})


async def send_pieces(pieces: Iterator[bytes], size: int, send: Send) -> None:
    """Large responses take turns piece by piece, and none is encoded faster than its client reads."""
    while piece := await _next_piece(pieces, size):
        await send({"type": "http.response.body", "body": piece, "more_body": True})


async def _next_piece(pieces: Iterator[bytes], size: int) -> bytes:
    return await in_pool_if_large(Job.ENCODE, size, lambda: next(pieces, b""))


class CancelOnDisconnect(Response, abc.ABC):
    """A response that is worked out in `_run`, which is cancelled when the client disconnects."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._run(scope, receive, send))
        # The body has been read, so all that is left to receive is the disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, disconnect), return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            work.cancel()
        if work.done():
            work.result()

    @abc.abstractmethod
    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None: ...
