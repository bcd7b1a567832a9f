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

from hocket.runtime.errors import EngineError

Address = tuple[str, int]
# A silent stranger must not hold up a listener, whose own process may still be starting when a peer connects.
_STRANGER_SECONDS = 10
_LISTENER_SECONDS = 600
_HEADER_BYTES = 4  # Each message follows its length, in the framing of multiprocessing's Connection.
BATCH_BYTES = 2**22


def check_encodable(value: object, subject: str) -> None:
    """Messages are encoded on sending threads, where an error would reach nobody. Free-form values come here first."""
    try:
        msgspec.msgpack.encode(value)
    except (TypeError, OverflowError, UnicodeError) as error:
        raise EngineError(f"{subject} cannot be sent as msgpack: {error}.") from None


class Channel:
    """Any number of threads may send, while one receives."""

    def __init__(self, link: socket.socket, key: bytes, incoming: Any, accepted: bool) -> None:
        """`incoming` is the union of the messages that may arrive. `accepted` is true at the listener's end."""
        link.setblocking(True)
        if link.family != socket.AF_UNIX:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._link = link
        self._connection = Connection(os.dup(link.fileno()))
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._sending = threading.Lock()
        self._unread = bytearray()
        self._unsent = bytearray()
        try:
            self._shake_hands(key, accepted)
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
        whole_seconds, microseconds = divmod(round(seconds * 1e6), 10**6)
        limit = struct.pack("ll", whole_seconds, microseconds)
        self._link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    def send(self, message: msgspec.Struct) -> None:
        self.send_encoded(msgspec.msgpack.encode(message))

    def send_encoded(self, message: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(message)

    def enqueue(self, message: bytes) -> None:
        """Keeps a message for `flush`. A sender that must never wait for its peer uses these and not `send`."""
        self._unsent += len(message).to_bytes(_HEADER_BYTES)
        self._unsent += message

    def flush(self) -> bool:
        """Sends as much as the socket takes at once. Returns whether that was all."""
        with contextlib.suppress(BlockingIOError):
            num_sent = self._link.send(self._unsent, socket.MSG_DONTWAIT)
            del self._unsent[:num_sent]
        return not self._unsent

    def receive(self) -> Any:
        """Raises ConnectionError once the peer is gone."""
        try:
            return self._decoder.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise ConnectionError("the peer is gone") from None

    def receive_batch(self, scratch: memoryview) -> list[Any]:
        """Returns the messages that one read completes. Once this has been called, `receive` must not be.

        It takes one system call, where `receive` takes two a message and waits after each for busy threads' GIL.
        """
        try:
            count = self._link.recv_into(scratch)
        except BlockingIOError:
            raise TimeoutError from None
        except OSError:
            count = 0
        if not count:
            raise ConnectionError("the peer is gone")
        unread = self._unread
        unread += scratch[:count]
        messages: list[Any] = []
        while True:
            end = _HEADER_BYTES + int.from_bytes(unread[:_HEADER_BYTES])
            if len(unread) < end:
                return messages
            messages.append(self._decoder.decode(unread[_HEADER_BYTES:end]))
            del unread[:end]

    def batches(self) -> Iterator[list[Any]]:
        """Yields the results of `receive_batch`, until the peer is gone."""
        scratch = memoryview(bytearray(BATCH_BYTES))
        with contextlib.suppress(ConnectionError):
            while True:
                yield self.receive_batch(scratch)

    def fileno(self) -> int:
        return self._link.fileno()

    def hang_up(self) -> None:
        """Ends the conversation for both ends, waking any thread that waits in `receive`."""
        with contextlib.suppress(OSError):  # The peer may have hung up first.
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self._link.close()

    def _shake_hands(self, key: bytes, accepted: bool) -> None:
        """Each end challenges the other, and the listener's end goes first."""
        if accepted:
            self.limit_silence(_STRANGER_SECONDS)
            deliver_challenge(self._connection, key)
            answer_challenge(self._connection, key)
        else:
            self.limit_silence(_LISTENER_SECONDS)
            answer_challenge(self._connection, key)
            deliver_challenge(self._connection, key)
        self.limit_silence(0)
