"""A gRPC server on a thread of the test's process."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

from hocket.runtime.rpc.server import GrpcServer
from hocket.runtime.service.service import Service


@contextlib.contextmanager
def grpc_server(llm, **options):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def start():
        server = GrpcServer(service := Service(llm._frontend, "tiny", **options))
        return service, server, await server.start("127.0.0.1:0")

    service, server, port = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield SimpleNamespace(address=f"127.0.0.1:{port}", service=service)
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(0), loop).result()
        loop.call_soon_threadsafe(loop.stop)
