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

_SERVICE, _METHOD = "hocket.internal.Controller", "Attach"
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.so_reuseport", 0)]
_PIECE_BYTES, _MOST_STREAMS = 2**20, 8


class Gateway:
    """The controller's end, used like a listening socket. It serves for as long as it is referred to."""

    def __init__(self, host: str) -> None:
        self._arrivals, self._open = queue.SimpleQueue[socket.socket](), True
        threads = ThreadPoolExecutor(_MOST_STREAMS)
        self._server = grpc.server(threads, options=_OPTIONS, maximum_concurrent_rpcs=_MOST_STREAMS)
        methods = {_METHOD: grpc.stream_stream_rpc_method_handler(self._attach)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])
        self.port: int = self._server.add_insecure_port(host_port(host, 0))
        self._server.start()

    def accept(self) -> tuple[socket.socket, None]:
        return self._arrivals.get(), None

    def close(self) -> None:
        """Refuses further streams."""
        self._open = False

    def _attach(self, pieces: Iterator[bytes], context: Any) -> Iterator[bytes]:
        if not self._open:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "This controller has its router.")
        near, far = socket.socketpair()
        self._arrivals.put(far)
        threading.Thread(target=_pour, args=(pieces, near), name="hocket-gateway", daemon=True).start()
        return _drain(near)


def enter_gateway(address: Address) -> socket.socket:
    """The router's end. Closing it ends the stream, whether or not the controller still answers."""
    near, far = socket.socketpair()
    channel = grpc.insecure_channel(host_port(*address), _OPTIONS)

    def outgoing() -> Iterator[bytes]:
        yield from _drain(near)
        channel.close()

    def carry() -> None:
        with channel:
            _pour(channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(outgoing()), near)

    threading.Thread(target=carry, name="hocket-gateway", daemon=True).start()
    return far


def _pour(pieces: Iterator[bytes], link: socket.socket) -> None:
    with link:
        with contextlib.suppress(grpc.RpcError, OSError):
            for piece in pieces:
                link.sendall(piece)
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)


def _drain(link: socket.socket) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        yield from iter(lambda: link.recv(_PIECE_BYTES), b"")
