"""Typed msgpack messages over TCP. Both ends prove that they know a key, and nothing is ever unpickled."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import msgspec

Address = tuple[str, int]
# A silent stranger must not hold up a listener, whose own process may still be starting when a peer connects.
_STRANGER_SECONDS, _LISTENER_SECONDS = 10, 600
BATCH_BYTES = 2**22


class Channel:
    """Any threads may send while one receives."""

    def __init__(self, link: socket.socket, key: bytes, incoming: Any, accepted: bool) -> None:
        link.setblocking(True)
        if link.family != socket.AF_UNIX:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._link, self._connection = link, Connection(os.dup(link.fileno()))
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._sending = threading.Lock()
        self._unread = bytearray()
        self._unsent = bytearray()
        try:
            self.limit_silence(_STRANGER_SECONDS if accepted else _LISTENER_SECONDS)
            for step in (deliver_challenge, answer_challenge) if accepted else (answer_challenge, deliver_challenge):
                step(self._connection, key)
            self.limit_silence(0)
        except (AuthenticationError, AssertionError, EOFError, OSError) as error:
            self.close()
            raise ConnectionError(f"the handshake failed: {error!r}") from None

    @classmethod
    def connect(cls, address: Address, key: bytes, incoming: Any) -> "Channel":
        return cls(socket.create_connection(address, timeout=30), key, incoming, accepted=False)

    @classmethod
    def accept(cls, accept: Callable[[], tuple[socket.socket, Any]], key: bytes, incoming: Any) -> "Channel":
        """Waits for a peer that knows the key."""
        while True:
            link, _ = accept()
            try:
                return cls(link, key, incoming, accepted=True)
            except ConnectionError:
                continue

    def limit_silence(self, seconds: float) -> None:
        """After that long without a byte, `batches` raises TimeoutError. 0 is no limit."""
        limit = struct.pack("ll", *divmod(round(seconds * 1e6), 10**6))
        self._link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    def send(self, message: msgspec.Struct) -> None:
        self.send_encoded(msgspec.msgpack.encode(message))

    def send_encoded(self, message: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(message)

    def enqueue(self, message: bytes) -> None:
        """In place of `send`, for a sender that must never wait for its peer. `flush` sends it."""
        self._unsent += len(message).to_bytes(4)  # Connection's framing
        self._unsent += message

    def flush(self) -> bool:
        """Sends as much as the socket takes at once. Returns whether that was all."""
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: self._link.send(self._unsent, socket.MSG_DONTWAIT)]
        return not self._unsent

    def receive(self) -> Any:
        """Raises ConnectionError once the peer is gone."""
        try:
            return self._decoder.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise ConnectionError("the peer is gone") from None

    def receive_batch(self, room: memoryview) -> list[Any]:
        """From here on, in place of `receive`: the messages that one read completes. `room` is scratch space.

        It takes one system call, where `receive` takes two a message and waits after each for busy threads' GIL.
        """
        try:
            count = self._link.recv_into(room)
        except BlockingIOError:
            raise TimeoutError from None
        except OSError:
            count = 0
        if not count:
            raise ConnectionError("the peer is gone")
        unread = self._unread
        unread += room[:count]
        messages = []
        while len(unread) >= (end := 4 + int.from_bytes(unread[:4])):  # Connection's framing
            messages.append(self._decoder.decode(unread[4:end]))
            del unread[:end]
        return messages

    def batches(self) -> Iterator[list[Any]]:
        """`receive_batch`, until the peer is gone."""
        room = memoryview(bytearray(BATCH_BYTES))
        with contextlib.suppress(ConnectionError):
            while True:
                yield self.receive_batch(room)

    def fileno(self) -> int:
        return self._link.fileno()

    def hang_up(self) -> None:
        """Ends the conversation for both ends, waking any thread that waits in `receive`."""
        with contextlib.suppress(OSError):  # the peer was first
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self._link.close()
