"""Who may call the gRPC server, and how much it takes from a caller that gives no key."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from hocket.runtime.service.service import Service

MAX_METADATA_BYTES = 2**16
READ_SECONDS = 20  # for a connection's handshake, and for each message of a call without a key
IDLE_SECONDS = 120  # for a connection without calls. Clients connect again by themselves.

# Health and reflection need no key. gRPC has one limit on the size of a message for all methods, and reads a message
# whole, so only the number of those being read can be bounded.
MAX_KEYLESS_CALLS = 1024
MAX_KEYLESS_READS = 4  # of one host and one method, so that no one else's health check waits
MAX_KEYLESS_MESSAGE_BYTES = 2**14
TURN_SECONDS = 1  # that a call waits for one of those reads


def connection_limits() -> list[tuple[str, int]]:
    """As options of a gRPC server."""
    return [
        ("grpc.max_metadata_size", MAX_METADATA_BYTES),
        ("grpc.absolute_max_metadata_size", MAX_METADATA_BYTES),
        ("grpc.server_handshake_timeout_ms", int(READ_SECONDS * 1000)),
        ("grpc.max_connection_idle_ms", int(IDLE_SECONDS * 1000)),
        # gRPC would widen every stream's window to the link's capacity, and so buffer messages that no one asked for.
        ("grpc.http2.bdp_probe", 0),
    ]


class Guard(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Refuses a call before its request is read."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._keyless_calls = 0
        self._reads = weakref.WeakValueDictionary[tuple[str, str], asyncio.Semaphore]()

    async def intercept_service(self, proceed: Callable[[Any], Awaitable[Any]], call: Any) -> Any:
        header = dict(call.invocation_metadata).get("authorization")
        if self._service.authenticate(header) is not None:
            return await proceed(call)
        if not call.method.startswith("/grpc."):
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = await proceed(call)
        if handler is None:
            return None
        # As a stream, a call of any kind reaches our code before gRPC reads its message.
        serve = functools.partial(self._serve_keyless, call.method, handler)
        return grpc.stream_stream_rpc_method_handler(serve, response_serializer=handler.response_serializer)

    async def _serve_keyless(self, method: str, handler: Any, _: Any, context: Any) -> None:
        if self._keyless_calls >= MAX_KEYLESS_CALLS:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Too many calls without a key are open.")
        self._keyless_calls += 1
        try:
            requests = (handler.request_deserializer(data) async for data in self._read(method, context))
            if handler.request_streaming:
                async for reply in handler.stream_stream(requests, context):
                    await context.write(reply)
                return
            request = await anext(requests, None)
            if request is None:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no message.")
            elif handler.response_streaming:
                await handler.unary_stream(request, context)
            else:
                await context.write(await handler.unary_unary(request, context))
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is not valid protobuf.")
        except grpc.aio.InternalError:  # The client left in mid-write, which gRPC would log with a traceback.
            raise asyncio.CancelledError from None
        finally:
            self._keyless_calls -= 1

    async def _read(self, method: str, context: Any) -> AsyncIterator[bytes]:
        host = context.peer().rpartition(":")[0]
        reads = self._reads.setdefault((host, method), asyncio.Semaphore(MAX_KEYLESS_READS))
        while True:
            try:
                async with asyncio.timeout(TURN_SECONDS) as limit, reads:
                    limit.reschedule(asyncio.get_running_loop().time() + READ_SECONDS)
                    data = await context.read()
            except TimeoutError:
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Calls without a key are too slow or too many.")
            if data is grpc.aio.EOF:
                return
            if len(data) > MAX_KEYLESS_MESSAGE_BYTES:
                del data  # The error's traceback would keep it.
                reason = f"Without a key, a message may have up to {MAX_KEYLESS_MESSAGE_BYTES} bytes."
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
            yield data


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Give this server's API key, as authorization: Bearer KEY.")
