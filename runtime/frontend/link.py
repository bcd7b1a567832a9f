"""A front end's connection to a controller that is ready. `grpc_link.py` has the other implementation."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.controller_service import FromClient, Outbox, ToClient


class ControllerLink(Protocol):
    """Any number of threads may send, while one reads."""

    def send(self, message: FromClient) -> None:
        """Never waits, so a controller that has stopped reading holds up no caller."""

    def batches(self, silence_seconds: float) -> Iterator[Sequence[ToClient]]:
        """Yields all that has arrived, until either end hangs up. Raises TimeoutError after that long a silence."""

    def hang_up(self) -> None:
        """Ends the connection, and with it `batches`, whether or not the controller still answers."""


class SocketLink:
    """Goes on using the channel over which the replica was started. See `Deployment.uses_grpc`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._outbox = Outbox()
        self._sender = threading.Thread(target=self._send_messages, name="hocket-outbox", daemon=True)
        self._sender.start()

    def send(self, message: FromClient) -> None:
        self._outbox.put(message)

    def batches(self, silence_seconds: float) -> Iterator[Sequence[ToClient]]:
        self._channel.limit_silence(silence_seconds)
        return self._channel.batches()

    def hang_up(self) -> None:
        self._outbox.put(None)
        self._channel.hang_up()
        if threading.current_thread() is not self._sender:  # The garbage collector may close an LLM on any thread.
            self._sender.join()

    def _send_messages(self) -> None:
        with contextlib.suppress(OSError):  # The reader reports a lost controller.
            while (message := self._outbox.get()) is not None:
                self._channel.send(message)
