"""Typed msgpack messages over TCP. Both ends prove that they know a key, and nothing is ever unpickled."""

import contextlib
import os
import socket
import struct
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import msgspec

Address = tuple[str, int]
_HANDSHAKE_SECONDS = 10


class Channel:
    """One thread may send while another receives."""

    def __init__(self, link: socket.socket, key: bytes, incoming: Any, accepted: bool) -> None:
        link.setblocking(True)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._link, self._connection = link, Connection(os.dup(link.fileno()))
        self._decoder = msgspec.msgpack.Decoder(incoming)
        try:
            if accepted:  # A silent stranger must not hold up the listener.
                link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_SECONDS, 0))
            for step in (deliver_challenge, answer_challenge) if accepted else (answer_challenge, deliver_challenge):
                step(self._connection, key)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
        except (AuthenticationError, AssertionError, EOFError, OSError) as error:
            self.close()
            raise ConnectionError(f"the handshake failed: {error!r}") from None

    @classmethod
    def connect(cls, address: Address, key: bytes, incoming: Any) -> "Channel":
        return cls(socket.create_connection(address, timeout=30), key, incoming, accepted=False)

    @classmethod
    def accept(cls, listener: socket.socket, key: bytes, incoming: Any) -> "Channel":
        """Waits for a peer that knows the key."""
        while True:
            link, _ = listener.accept()
            try:
                return cls(link, key, incoming, accepted=True)
            except ConnectionError:
                continue

    def send(self, message: msgspec.Struct) -> None:
        self.send_encoded(msgspec.msgpack.encode(message))

    def send_encoded(self, message: bytes) -> None:
        self._connection.send_bytes(message)

    def receive(self) -> Any:
        """Raises ConnectionError once the peer is gone."""
        try:
            return self._decoder.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise ConnectionError("the peer is gone") from None

    def fileno(self) -> int:
        return self._link.fileno()

    def hang_up(self) -> None:
        """Ends the conversation for both ends, waking any thread that waits in `receive`."""
        with contextlib.suppress(OSError):  # the peer was first
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self._link.close()
