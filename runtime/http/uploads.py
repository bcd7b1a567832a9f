"""Reads the bodies of requests, with a limit on each and on all of them together."""

import contextlib
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request

from hocket.runtime.errors import OverloadedError
from hocket.runtime.service.service import MAX_REQUEST_BYTES

MAX_TOTAL_BYTES = 2**29  # of the bodies that are being read or parsed
ALWAYS_READ_BYTES = 2**18  # A body up to this size is read however many large ones there are.


class Uploads:
    """Use it only on the event loop."""

    def __init__(self) -> None:
        self._total_bytes = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts towards the total until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)))
        content = bytearray()
        counted_bytes = 0
        try:
            async for piece in request.stream():
                content += piece
                counted_bytes += len(piece)
                self._total_bytes += len(piece)
                _check_size(counted_bytes)
                if counted_bytes > ALWAYS_READ_BYTES and self._total_bytes > MAX_TOTAL_BYTES:
                    raise OverloadedError("The server is reading as many large requests as it may. Try again later.")
            yield content
        finally:
            self._total_bytes -= counted_bytes


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"The body may have up to {MAX_REQUEST_BYTES} bytes.")
