"""The two kinds of response: one that is ready, and one that is worked out while its client waits."""

import abc
import asyncio
from typing import Any

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send


def json_response(value: Any) -> Response:
    return Response(encode(value), media_type="application/json")


class Attended(Response, abc.ABC):
    """Its work stops when its client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that is left to receive is the disconnect.
        work, gone = asyncio.ensure_future(self._run(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
        if work.done():
            work.result()

    @abc.abstractmethod
    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None: ...
