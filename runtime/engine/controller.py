"""A replica's one decision maker: it brings the workers up, then runs the engine loop."""

import collections
import contextlib
import selectors
import socket
import time
import traceback
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from hocket.runtime.engine.channel import Channel
from hocket.runtime.engine.frontend_messages import Attach, Cancel, FromFrontend, Outputs, Ready, Submit, WorkerInfo
from hocket.runtime.engine.scheduler import Scheduler
from hocket.runtime.engine.worker_messages import (
    Allocate,
    Allocated,
    Deployment,
    Failure,
    FromWorker,
    Hello,
    Load,
    Loaded,
    Progress,
    StepResult,
)
from hocket.runtime.errors import EngineError, HocketError
from hocket.runtime.planning.planner import fit_cache, make_plan

_Reply = TypeVar("_Reply")
_FRONTEND = -1


class _FrontendGone(Exception):
    pass


class Controller:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._options = deployment, deployment.options
        self._peers: dict[int, Channel] = {}  # by rank
        self._selector = selectors.DefaultSelector()

    def run(self, listener: socket.socket) -> None:
        """Returns when the front end has left. If anything else ends the replica, the front end is told why."""
        try:
            with listener:
                hellos = self._meet(listener)
            self._serve(self._start(hellos))
        except _FrontendGone:
            pass
        except Exception as error:
            if not isinstance(error, HocketError):
                traceback.print_exc()
            with contextlib.suppress(OSError, KeyError):
                self._peers[_FRONTEND].send(Failure.of(error, "The controller"))
                while True:  # Leaving first could cut the message off, or let the launcher report a mere exit.
                    self._peers[_FRONTEND].receive()
        finally:
            self._selector.close()
            for peer in self._peers.values():
                peer.close()

    def _serve(self, scheduler: Scheduler) -> None:
        deadline = 0.0
        while True:
            idle = not scheduler.steps_in_flight
            while scheduler.steps_in_flight < self._options.steps_in_flight and (plan := scheduler.schedule()):
                self._broadcast(plan)
            deadline = time.monotonic() + self._options.step_timeout if idle else deadline
            messages = self._receive(deadline - time.monotonic() if scheduler.steps_in_flight else None)
            for _, message in messages:
                match message:
                    case StepResult():
                        self._send(_FRONTEND, scheduler.retire(message))
                        deadline = time.monotonic() + self._options.step_timeout
                    case Submit():
                        for request in message.requests:
                            scheduler.add(request)
                    case Cancel():
                        for request_id in message.ids:
                            scheduler.cancel(request_id)
                        self._send(_FRONTEND, Outputs(stats=scheduler.stats))
            if scheduler.steps_in_flight and time.monotonic() >= deadline:
                raise EngineError(
                    f"A step took over {self._options.step_timeout:g} s (--step-timeout): a rank is stuck."
                )

    def _meet(self, listener: socket.socket) -> list[Hello]:
        """Waits until the front end and every worker have connected."""
        hellos, failure = [], None
        while len(self._peers) <= self._options.tensor_parallel_size and not (failure and _FRONTEND in self._peers):
            peer = Channel.accept(listener, self._deployment.key, FromFrontend | FromWorker)
            first = peer.receive()
            if isinstance(first, Failure):
                failure = first
                self._peers[_FRONTEND - 1 - len(self._peers)] = peer  # kept open, so that the worker waits
                continue
            rank = _FRONTEND if isinstance(first, Attach) else first.rank
            self._peers[rank] = peer
            self._selector.register(peer, selectors.EVENT_READ, rank)
            hellos += [first] if isinstance(first, Hello) else []
        if failure:
            raise failure.error()
        return sorted(hellos, key=lambda hello: hello.rank)

    def _start(self, hellos: Sequence[Hello]) -> Scheduler:
        options, users = self._options, collections.Counter(hello.device_id for hello in hellos)
        sharers = [users[hello.device_id] for hello in hellos]
        hardware = [
            msgspec.structs.replace(hello.hardware, memory_bytes=hello.hardware.memory_bytes // count)
            for hello, count in zip(hellos, sharers, strict=True)
        ]
        plan = make_plan(self._deployment.shape, hardware, options)
        for rank, count in enumerate(sharers):
            self._send(rank, Load(plan, (hellos[0].host, hellos[0].store_port), count))
        plan = fit_cache(plan, options, min(reply.room for reply in self._gather(Loaded)))
        pages = plan.cache_tokens // options.page_size
        self._broadcast(Allocate(pages))
        workers = [
            WorkerInfo(h.rank, h.host, h.pid, h.hardware.kind, h.hardware.name, sharers[h.rank], reply.graphs)
            for h, reply in zip(hellos, self._gather(Allocated), strict=True)
        ]
        self._send(_FRONTEND, Ready(plan, workers))
        return Scheduler(pages, options.page_size, plan.rows, plan.step_tokens, options.enable_prefix_caching)

    def _gather(self, kind: type[_Reply]) -> list[_Reply]:
        replies: dict[int, _Reply] = {}
        while len(replies) < self._options.tensor_parallel_size:
            for rank, message in self._receive(None):
                if isinstance(message, kind):
                    replies[rank] = message
                elif isinstance(message, Progress):
                    self._send(_FRONTEND, message)
        return [replies[rank] for rank in sorted(replies)]

    def _receive(self, timeout: float | None) -> list[tuple[int, Any]]:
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

    def _broadcast(self, message: msgspec.Struct) -> None:
        encoded = msgspec.msgpack.encode(message)
        for rank in range(self._options.tensor_parallel_size):
            self._send(rank, encoded)

    def _send(self, rank: int, message: msgspec.Struct | bytes) -> None:
        try:
            self._peers[rank].send_encoded(message if isinstance(message, bytes) else msgspec.msgpack.encode(message))
        except OSError:
            raise _lost(rank) from None


def _lost(rank: int) -> Exception:
    return _FrontendGone() if rank == _FRONTEND else EngineError(f"The worker of rank {rank} died.")
