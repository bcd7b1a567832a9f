"""A controller's connections, to the front end and to every worker, from the first word until one of them ends."""

import collections
import contextlib
import selectors
import socket
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from hocket.runtime.engine.channel import Channel
from hocket.runtime.engine.deployment import Deployment
from hocket.runtime.engine.frontend_messages import Attach, FromFrontend, Moved
from hocket.runtime.engine.network import name_nodes
from hocket.runtime.engine.worker_messages import Failure, FromWorker, Hello, Join, Joined, Progress
from hocket.runtime.errors import ConfigError, EngineError, HocketError

FRONTEND = -1
JOIN_SECONDS = 180  # for the first collectives, in which NCCL connects
_Reply = TypeVar("_Reply")


class _FrontendGone(Exception):
    pass


class Crew:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self._ranks = deployment, deployment.options.grid.ranks
        self.hellos: list[Hello] = []
        self._peers: dict[int, Channel] = {}  # by rank
        self._selector = selectors.DefaultSelector()

    def run(self, listener: socket.socket, job: Callable[["Crew"], None]) -> None:
        """Returns when the front end has left. If anything else ends the job, the front end is told why."""
        try:
            with listener:
                self._meet(listener)
            job(self)
        except _FrontendGone:
            pass
        except Exception as error:
            if not isinstance(error, HocketError):
                traceback.print_exc()
            with contextlib.suppress(OSError, KeyError):
                self._peers[FRONTEND].send(Failure.of(error, "The controller"))
                while True:  # Leaving first could cut the message off, or let the launcher report a mere exit.
                    self._peers[FRONTEND].receive()
        finally:
            self._selector.close()
            for peer in self._peers.values():
                peer.close()

    @property
    def sharers(self) -> list[int]:
        """How many ranks use each rank's device."""
        users = collections.Counter(hello.device_id for hello in self.hellos)
        return [users[hello.device_id] + hello.neighbours for hello in self.hellos]

    def join(self, dtype: str, peer_tokens: int) -> str | None:
        """Has the workers connect to each other. Returns why some cannot map each other's memory, if they were to."""
        endpoints, store = [hello.endpoint for hello in self.hellos], self.hellos[0].store_port
        for rank, sharers in enumerate(self.sharers):
            self.send(rank, Join(store, endpoints, sharers, dtype, peer_tokens))
        replies = self.gather(Joined, JOIN_SECONDS)
        if late := [rank for rank in range(self._ranks) if rank not in replies]:
            raise ConfigError(
                f"The first collective did not finish in {JOIN_SECONDS} s for {len(late)} of {self._ranks} ranks, on "
                f"{name_nodes(endpoints[rank] for rank in late)}. NCCL_DEBUG=INFO on those nodes shows what it tried."
            )
        return next((reply.unmapped for reply in replies.values() if reply.unmapped), None)

    def gather(self, kind: type[_Reply], seconds: float | None = None) -> dict[int, _Reply]:
        """Every rank's reply, or those that came in time. Progress goes on to the front end."""
        replies: dict[int, _Reply] = {}
        started = time.monotonic()
        while len(replies) < self._ranks and (seconds is None or time.monotonic() < started + seconds):
            for rank, message in self.receive(seconds and started + seconds - time.monotonic()):
                if isinstance(message, kind):
                    replies[rank] = message
                elif isinstance(message, Progress):
                    self.send(FRONTEND, message)
        return dict(sorted(replies.items()))

    def receive(self, timeout: float | None) -> list[tuple[int, Any]]:
        """At most one message from each peer. A rank's death comes before the failures that it causes in others."""
        messages = []
        for key, _ in self._selector.select(timeout):
            try:
                messages.append((key.data, self._peers[key.data].receive()))
            except ConnectionError:
                raise _lost(key.data) from None
        for _, message in messages:
            if isinstance(message, Failure):
                raise message.error()
        return messages

    def broadcast(self, message: msgspec.Struct, ranks: list[int] | None = None) -> None:
        encoded = msgspec.msgpack.encode(message)
        for rank in range(self._ranks) if ranks is None else ranks:
            try:
                self._peers[rank].send_encoded(encoded)
            except OSError:
                raise _lost(rank) from None

    def send(self, rank: int, message: msgspec.Struct) -> None:
        self.broadcast(message, [rank])

    def _meet(self, listener: socket.socket) -> None:
        """Waits until the front end and every worker have connected."""
        failure = None
        while len(self._peers) <= self._ranks and not (failure and FRONTEND in self._peers):
            peer = Channel.accept(listener.accept, self.deployment.key, FromFrontend | FromWorker)
            first = peer.receive()
            if isinstance(first, Failure):
                failure = first
                self._peers[FRONTEND - 1 - len(self._peers)] = peer  # kept open, so that the worker waits
                continue
            rank = FRONTEND if isinstance(first, Attach) else first.rank
            if rank == FRONTEND and self.deployment.options.replicas > 1:
                peer = self._move(peer, listener.getsockname()[0])
            self._peers[rank] = peer
            self._selector.register(peer, selectors.EVENT_READ, rank)
            self.hellos += [first] if isinstance(first, Hello) else []
        if failure:
            raise failure.error()
        self.hellos.sort(key=lambda hello: hello.rank)

    def _move(self, router: Channel, host: str) -> Channel:
        from hocket.runtime.engine.gateway import Gateway  # one replica starts without gRPC

        self._gateway = Gateway(host)
        with contextlib.closing(router), contextlib.closing(self._gateway):
            router.send(Moved(self._gateway.port))
            return Channel.accept(self._gateway.accept, self.deployment.key, FromFrontend)


def _lost(rank: int) -> Exception:
    return _FrontendGone() if rank == FRONTEND else EngineError(f"The worker of rank {rank} died.")
