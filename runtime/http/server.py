"""The HTTP server: uvicorn, on a loop and a socket that belong to the caller."""

import asyncio
import functools
import socket
from collections.abc import Sequence
from typing import Any

import uvicorn
from uvicorn.lifespan.off import LifespanOff

from hocket.runtime.errors import ConfigError
from hocket.runtime.http.connection import IDLE_SECONDS, Connection, WaitingConnections
from hocket.runtime.http.guard import guarded
from hocket.runtime.http.request_ids import with_request_ids
from hocket.runtime.http.routes import application, detect_markup
from hocket.runtime.service.service import Service


class HttpServer:
    """Make it and use it on the running event loop. A parser that is not named is chosen from the chat template."""

    def __init__(
        self,
        service: Service,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        certfile: str | None = None,
        keyfile: str | None = None,
        allowed_origins: Sequence[str] = (),
        version: str = "unknown",
    ) -> None:
        routes = application(service, detect_markup(service, reasoning_parser, tool_call_parser), version)
        protocol: Any = functools.partial(Connection, WaitingConnections())
        config = uvicorn.Config(
            with_request_ids(guarded(routes, service, allowed_origins)),
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
            ssl_certfile=certfile,
            ssl_keyfile=keyfile,
        )
        try:
            config.load()
        except OSError as error:
            raise ConfigError(f"The TLS certificate {certfile} and key {keyfile} do not load: {error}") from None
        self._server = uvicorn.Server(config)
        self._server.lifespan = LifespanOff(config)

    async def start(self, listener: socket.socket) -> None:
        # Connections inherit it. Without it, a token can wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await self._server.startup([listener])

    async def stop(self, grace: float) -> None:
        closing = asyncio.create_task(self._server.shutdown())
        await asyncio.wait([closing], timeout=grace)
        while not closing.done():
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()  # Its call ends as it does when a client leaves.
            await asyncio.wait([closing], timeout=0.1)
        closing.result()
