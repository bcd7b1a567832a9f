"""The controller's end of the gRPC service that `runtime/protocol/controller_service.py` defines.

gRPC's threads do all the waiting. They queue what arrives, and wake the engine loop through a socket that it selects
on beside those of its workers.
"""

import contextlib
import enum
import hmac
import queue
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import msgspec

from hocket.runtime.engine.clients import Client, Clients
from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.controller_service import (
    NONCE,
    PROOF,
    SERVICE,
    SESSION,
    FromClient,
    batches_to_send,
    proof,
)
from hocket.runtime.protocol.network import host_port

MAX_CLIENTS = 64
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", -1),  # No message is read before its sender has proved that it has the key.
]
_STOP_SECONDS = 1  # Sessions get this long to send their last messages.


class _Presence(enum.Enum):
    JOINED = enum.auto()
    LEFT = enum.auto()


class ControllerService:
    """Serves from the moment it is made. Its public methods are for the engine loop's thread."""

    def __init__(self, host: str, key: bytes) -> None:
        self._key = key
        self._used_nonces: set[bytes] = set()
        self._nonce_lock = threading.Lock()
        self._clients = Clients()
        self._events = queue.SimpleQueue[tuple[Client, list[FromClient] | _Presence]]()
        self._wake_reader, self._wake_writer = socket.socketpair()

        session = grpc.stream_stream_rpc_method_handler(
            self._session,
            request_deserializer=msgspec.msgpack.Decoder(list[FromClient]).decode,
            response_serializer=msgspec.msgpack.encode,
        )
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_CLIENTS, thread_name_prefix="hocket-session"),
            handlers=[grpc.method_handlers_generic_handler(SERVICE, {SESSION: session})],
            options=_OPTIONS,
            maximum_concurrent_rpcs=MAX_CLIENTS,
        )
        port = self._server.add_insecure_port(host_port(host, 0))
        self.address: Address = (host, port)
        self._server.start()

    def fileno(self) -> int:
        """It becomes readable when `receive` has something to do."""
        return self._wake_reader.fileno()

    def receive(self) -> list[FromClient]:
        """Returns what the clients have sent, with the controller's ids. A client that has left sends a last Cancel."""
        messages: list[FromClient] = []
        for _ in self._wake_reader.recv(4096):  # There is one byte for each event.
            client, event = self._events.get()
            if event is _Presence.JOINED:
                self._clients.join(client)
            elif event is _Presence.LEFT:
                messages.append(self._clients.leave(client))
            else:
                messages += [self._clients.translate(client, message) for message in event]
        return messages

    def send(self, message: msgspec.Struct) -> None:
        self._clients.send(message)

    def close(self) -> None:
        self._server.stop(_STOP_SECONDS)
        self._wake_reader.close()
        self._wake_writer.close()

    # The rest runs on the threads of the sessions.

    def _session(self, batches: Iterator[list[FromClient]], context: Any) -> Iterator[list[msgspec.Raw]]:
        nonce = self._authenticate(context)
        context.send_initial_metadata([(PROOF, proof(self._key, nonce, "controller"))])
        client = Client()
        threading.Thread(target=self._read, args=(client, batches), name="hocket-session", daemon=True).start()
        return batches_to_send(client.outbox)

    def _authenticate(self, context: Any) -> bytes:
        """Returns the client's nonce, or ends the call.

        A nonce works once, and a key belongs to one start of one replica. So a recorded proof is worth nothing.
        """
        metadata = dict(context.invocation_metadata())
        nonce: bytes = metadata.get(NONCE, b"")
        has_key = hmac.compare_digest(metadata.get(PROOF, b""), proof(self._key, nonce, "client"))
        with self._nonce_lock:
            if not has_key or nonce in self._used_nonces:
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "The client did not prove that it has the key.")
            self._used_nonces.add(nonce)
        return nonce

    def _read(self, client: Client, batches: Iterator[list[FromClient]]) -> None:
        self._post(client, _Presence.JOINED)
        with contextlib.suppress(grpc.RpcError):
            for batch in batches:
                self._post(client, batch)
        self._post(client, _Presence.LEFT)
        client.outbox.put(None)

    def _post(self, client: Client, event: list[FromClient] | _Presence) -> None:
        self._events.put((client, event))
        with contextlib.suppress(OSError):  # The service has been closed.
            self._wake_writer.send(b"\0")
