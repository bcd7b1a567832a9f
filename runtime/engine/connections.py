"""A controller's connections, from the first message until one of them ends.

Every worker has a channel, and so has the front end that started the replica. The replica ends when any of these does.
Clients of the gRPC service, in `grpc_service.py`, may come and go.
"""

import collections
import contextlib
import selectors
import socket
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from hocket.runtime.engine.liveness import Liveness
from hocket.runtime.errors import ConfigError, EngineError, HocketError
from hocket.runtime.protocol.channel import BATCH_BYTES, Channel
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.frontend_messages import Attach, ControllerHeartbeat, FromFrontend, Ready
from hocket.runtime.protocol.network import name_nodes
from hocket.runtime.protocol.worker_messages import Failure, FromWorker, Heartbeat, Hello, Join, Joined, Progress

if TYPE_CHECKING:
    from hocket.runtime.engine.grpc_service import ControllerService

FRONTEND = -1  # This stands for the front end wherever a peer is named by its rank.
# The deadlines of the start all count time without progress.
CONNECT_SECONDS = 600  # for a worker to import torch and open its device
JOIN_SECONDS = 180  # for the first collectives, in which NCCL connects
STALL_SECONDS = 300  # for all that follows
_Reply = TypeVar("_Reply")


class _FrontendGone(Exception):
    """The front end has left, which ends the controller without an error."""


class JoinResult(NamedTuple):
    unmapped: str | None  # If some ranks were to map each other's memory and cannot, this says why.
    transports: list[str]  # The transports that NCCL chose for its connections.


class WorkerConnections:
    """Sending never waits, since a worker may be frozen, and a front end may have fallen behind."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._num_ranks = deployment.options.parallel.ranks
        self.hellos: list[Hello] = []
        self.liveness = Liveness(self._num_ranks, deployment.options.beat_seconds)
        self.silence_seconds = deployment.options.start_silence_seconds
        self._peers: dict[int, Channel] = {}  # by rank
        self._selector = selectors.DefaultSelector()
        self._backlogged: set[int] = set()  # These peers' sockets have not yet taken all that was sent.
        self._scratch = memoryview(bytearray(BATCH_BYTES))
        self._last_heartbeat_at = 0.0
        self._stage = "Starting"
        self._host = ""  # The controller listens on this address.
        self._service: ControllerService | None = None

    def run(self, listener: socket.socket, job: Callable[["WorkerConnections"], None]) -> None:
        """Returns when the front end has left. If anything else ends the job, the front end is told why."""
        self._host = listener.getsockname()[0]
        try:
            with listener:
                self._meet(listener)
            job(self)
        except _FrontendGone:
            pass
        except Exception as error:
            if not isinstance(error, HocketError):
                traceback.print_exc()
            if FRONTEND in self._peers:
                self._report(Failure.of(error, "The controller"))
        finally:
            if self._service:
                self._service.close()
            self._selector.close()
            for peer in self._peers.values():
                peer.close()

    @property
    def ranks_on_device(self) -> list[int]:
        """How many ranks use each rank's device."""
        users = collections.Counter(hello.device_id for hello in self.hellos)
        return [users[hello.device_id] + hello.neighbours for hello in self.hellos]

    def join(self, dtype: str, peer_tokens: int) -> JoinResult:
        """Has the workers connect to each other."""
        endpoints = [hello.endpoint for hello in self.hellos]
        for hello, ranks_on_device in zip(self.hellos, self.ranks_on_device, strict=True):
            join = Join(
                store_port=self.hellos[0].store_port,
                endpoints=endpoints,
                ranks_on_device=ranks_on_device,
                replica_ranks_on_device=ranks_on_device - hello.neighbours,
                dtype=dtype,
                peer_tokens=peer_tokens,
            )
            self.send(hello.rank, join)
        replies = self._gather_while_progressing(Joined, JOIN_SECONDS)
        if len(replies) < self._num_ranks:
            raise ConfigError(
                f"The first collectives made no progress in {JOIN_SECONDS} s for {self._name_missing(replies)}. "
                "NCCL_DEBUG=INFO on those nodes shows what it tried."
            )
        return JoinResult(
            unmapped=next((reply.unmapped for reply in replies.values() if reply.unmapped), None),
            transports=sorted({transport for reply in replies.values() for transport in reply.transports}),
        )

    def gather(self, kind: type[_Reply]) -> dict[int, _Reply]:
        """Waits for every rank's reply, and returns them by rank. Their progress goes on to the front end meanwhile."""
        replies = self._gather_while_progressing(kind, STALL_SECONDS)
        if len(replies) < self._num_ranks:
            raise EngineError(
                f"No rank made progress for {STALL_SECONDS} s, at or after the stage {self._stage!r}. "
                f"It waits for {self._name_missing(replies)}."
            )
        return replies

    def receive(self) -> list[tuple[int, Any]]:
        """Returns the next messages with their senders, or none if they take long. Raises if a rank is lost.

        A rank's death comes before the failures that it causes in others.
        """
        messages = self._exchange(timeout=self.deployment.options.beat_seconds / 4)
        for _, message in messages:
            if isinstance(message, Failure):
                raise message.error()
        if self._send_heartbeat():
            self._check_silence()
        return messages

    def broadcast(self, message: msgspec.Struct, ranks: list[int] | None = None) -> None:
        """Sends to those peers, or to all workers. The message is encoded only once."""
        encoded = msgspec.msgpack.encode(message)
        for rank in range(self._num_ranks) if ranks is None else ranks:
            self._peers[rank].enqueue(encoded)
            self._flush(rank)

    def send(self, rank: int, message: msgspec.Struct) -> None:
        """Once the gRPC service runs, a message to FRONTEND goes to those of its clients that it concerns."""
        if rank == FRONTEND and self._service:
            self._service.send(message)
        else:
            self.broadcast(message, [rank])

    def start_serving(self, ready: Ready) -> None:
        """Starts the gRPC service if the deployment uses it, and tells the front end that the replica is ready."""
        if self.deployment.uses_grpc:
            from hocket.runtime.engine.grpc_service import ControllerService  # Other deployments do not load gRPC.

            self._service = ControllerService(self._host, self.deployment.key)
            self._selector.register(self._service, selectors.EVENT_READ, FRONTEND)
            ready.grpc_address = self._service.address
        self.broadcast(ready, [FRONTEND])

    def _report(self, failure: Failure) -> None:
        """Tells the front ends why the replica has failed, and waits until the one that started it has left.

        Leaving first could cut the message off, or let the launcher report a mere exit.
        """
        for key in list(self._selector.get_map().values()):
            if key.data != FRONTEND:
                self._selector.unregister(key.fileobj)
        with contextlib.suppress(_FrontendGone):
            self.send(FRONTEND, failure)
            while True:
                self._exchange(timeout=None)

    def _exchange(self, timeout: float | None) -> list[tuple[int, Any]]:
        """Waits until any connection is ready. Then it sends what is backlogged, and returns what has come."""
        events = self._selector.select(timeout)
        self.liveness.tick()
        messages: list[tuple[int, Any]] = []
        for key, event in events:
            if self._service and key.fileobj is self._service:
                messages += [(FRONTEND, message) for message in self._service.receive()]
                continue
            if event & selectors.EVENT_WRITE:
                self._flush(key.data)
            if event & selectors.EVENT_READ:
                messages += self._read(key.data)
        return messages

    def _read(self, sender: int) -> list[tuple[int, Any]]:
        try:
            batch = self._peers[sender].receive_batch(self._scratch)
        except ConnectionError:
            raise _lost(sender) from None
        if sender != FRONTEND:
            self.liveness.heard(sender)
        messages = []
        for message in batch:
            if isinstance(message, Heartbeat):
                self.liveness.take(sender, message)
            else:
                messages.append((sender, message))
        return messages

    def _flush(self, rank: int) -> None:
        """Sends what a peer's socket takes at once. While more remains, the selector watches for room in it."""
        peer = self._peers[rank]
        try:
            flushed = peer.flush()
        except OSError:
            raise _lost(rank) from None
        if flushed and rank in self._backlogged:
            self._backlogged.remove(rank)
            self._selector.modify(peer, selectors.EVENT_READ, rank)
        elif not flushed and rank not in self._backlogged:
            self._backlogged.add(rank)
            self._selector.modify(peer, selectors.EVENT_READ | selectors.EVENT_WRITE, rank)

    def _send_heartbeat(self) -> bool:
        """Shows the front end that the controller is alive, if that is due. Returns whether it was."""
        elapsed = self.liveness.now - self._last_heartbeat_at
        if elapsed < self.deployment.options.beat_seconds / 2:
            return False
        self._last_heartbeat_at = self.liveness.now
        if FRONTEND in self._peers:
            progressed = self.liveness.seconds_without_progress <= elapsed
            self.send(FRONTEND, ControllerHeartbeat(used_bytes=self.liveness.used_bytes, progressed=progressed))
        return True

    def _check_silence(self) -> None:
        rank = self.liveness.silent_rank(self.silence_seconds)
        if rank is not None:
            raise EngineError(
                f"The worker of rank {rank} was silent for over {self.silence_seconds:g} s (--step-timeout): "
                "it is frozen or cut off."
            )

    def _gather_while_progressing(self, kind: type[_Reply], seconds: float) -> dict[int, _Reply]:
        replies: dict[int, _Reply] = {}
        self.liveness.progressed()
        while len(replies) < self._num_ranks and self.liveness.seconds_without_progress < seconds:
            for rank, message in self.receive():
                self.liveness.progressed()
                if isinstance(message, kind):
                    replies[rank] = message
                elif isinstance(message, Progress):
                    self._stage = message.stage
                    self.send(FRONTEND, message)
        return dict(sorted(replies.items()))

    def _name_missing(self, replies: dict[int, Any]) -> str:
        missing = [hello.endpoint for hello in self.hellos if hello.rank not in replies]
        return f"{len(missing)} of {self._num_ranks} ranks, on {name_nodes(missing)}"

    def _meet(self, listener: socket.socket) -> None:
        """Waits until the front end and every worker have connected, and have said who they are."""
        failure = None
        unnamed: list[Channel] = []
        while len(self._peers) < self._num_ranks + 1:
            if failure and FRONTEND in self._peers:
                break  # There is someone to tell now, so the other workers need not be waited for.
            for peer, first in self._arrivals(listener, unnamed):
                self.liveness.progressed()
                if isinstance(first, Failure):
                    failure = first.error()
                    # The connection is kept, under a key that is no rank, so that the worker waits and does not exit.
                    self._peers[FRONTEND - 1 - len(self._peers)] = peer
                else:
                    self._admit(peer, first)
            self.liveness.tick()
            self._send_heartbeat()
            missing = set(range(self._num_ranks)) - self._peers.keys()
            if missing and not failure and self.liveness.seconds_without_progress > CONNECT_SECONDS:
                failure = EngineError(f"The worker of rank {min(missing)} did not start in {CONNECT_SECONDS} s.")
        if failure:
            raise failure
        self.hellos.sort(key=lambda hello: hello.rank)
        for rank in range(self._num_ranks):
            self.liveness.heard(rank)

    def _arrivals(self, listener: socket.socket, unnamed: list[Channel]) -> list[tuple[Channel, Any]]:
        """Takes new connections into `unnamed`, and returns those of them whose first message has come."""
        arrivals = []
        waiting = {channel.fileno(): channel for channel in unnamed}
        for ready in wait([listener, *waiting], self.deployment.options.beat_seconds / 4):
            with contextlib.suppress(ConnectionError):  # It is a stranger, or a process whose end the launcher reports.
                if isinstance(ready, int):
                    unnamed.remove(waiting[ready])
                    arrivals.append((waiting[ready], waiting[ready].receive()))
                else:
                    link, _ = listener.accept()
                    unnamed.append(Channel(link, self.deployment.key, FromFrontend | FromWorker, accepted=True))
        return arrivals

    def _admit(self, peer: Channel, first: Attach | Hello) -> None:
        if isinstance(first, Hello):
            rank = first.rank
            self.hellos.append(first)
        else:
            rank = FRONTEND
        self._peers[rank] = peer
        self._selector.register(peer, selectors.EVENT_READ, rank)


def _lost(rank: int) -> Exception:
    return _FrontendGone() if rank == FRONTEND else EngineError(f"The worker of rank {rank} died.")
