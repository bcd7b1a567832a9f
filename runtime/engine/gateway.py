"""Carries a channel between the router and a controller in one gRPC stream.

Each end gets a plain socket, so the engine loop selects on it as on a worker's, and gRPC's threads do the waiting.
The channel's own handshake runs inside the stream, and is what authenticates it.
"""

import contextlib
import queue
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.network import host_port

_SERVICE = "hocket.internal.Controller"
_METHOD = "Attach"
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.so_reuseport", 0)]
_CHUNK_BYTES = 2**20
_MAX_STREAMS = 8


class Gateway:
    """The controller's end, used like a listening socket. It serves for as long as it is referred to."""

    def __init__(self, host: str) -> None:
        self._arrivals = queue.SimpleQueue[socket.socket]()
        self._is_open = True
        threads = ThreadPoolExecutor(_MAX_STREAMS)
        self._server = grpc.server(threads, options=_OPTIONS, maximum_concurrent_rpcs=_MAX_STREAMS)
        methods = {_METHOD: grpc.stream_stream_rpc_method_handler(self._attach)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])
        self.port: int = self._server.add_insecure_port(host_port(host, 0))
        self._server.start()

    def accept(self) -> tuple[socket.socket, None]:
        return self._arrivals.get(), None

    def close(self) -> None:
        """Refuses further streams."""
        self._is_open = False

    def _attach(self, chunks: Iterator[bytes], context: Any) -> Iterator[bytes]:
        if not self._is_open:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "This controller has its router.")
        grpc_end, channel_end = socket.socketpair()
        self._arrivals.put(channel_end)
        threading.Thread(target=_write_stream, args=(chunks, grpc_end), name="hocket-gateway", daemon=True).start()
        return _read_socket(grpc_end)


def enter_gateway(address: Address) -> socket.socket:
    """Returns the router's end. Closing it ends the stream, whether or not the controller still answers."""
    grpc_end, channel_end = socket.socketpair()
    channel = grpc.insecure_channel(host_port(*address), _OPTIONS)

    def outgoing() -> Iterator[bytes]:
        yield from _read_socket(grpc_end)
        channel.close()

    def carry() -> None:
        with channel:
            _write_stream(channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(outgoing()), grpc_end)

    threading.Thread(target=carry, name="hocket-gateway", daemon=True).start()
    return channel_end


def _write_stream(chunks: Iterator[bytes], link: socket.socket) -> None:
    """Copies a gRPC stream into a socket, and closes the socket when either ends."""
    with link:
        with contextlib.suppress(grpc.RpcError, OSError):
            for chunk in chunks:
                link.sendall(chunk)
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)


def _read_socket(link: socket.socket) -> Iterator[bytes]:
    """Yields what arrives at a socket, until it closes."""
    with contextlib.suppress(OSError):
        yield from iter(lambda: link.recv(_CHUNK_BYTES), b"")
