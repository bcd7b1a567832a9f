"""Sends a control call to every rank of some replicas, and gathers the replies."""

import itertools
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hocket.runtime.errors import EngineError
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.protocol.channel import check_encodable
from hocket.runtime.protocol.worker_messages import ControlCall, ControlReply

CONTROL_SECONDS = 600  # A control call waits behind the steps in flight, which can take minutes on CPUs.


@dataclass(frozen=True)
class PendingCall:
    message: ControlCall
    num_ranks: int
    replies: queue.SimpleQueue[ControlReply | EngineError] = field(default_factory=queue.SimpleQueue)


class ControlCalls:
    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._pending: dict[int, PendingCall] = {}
        self._ids = itertools.count()

    def send(self, replicas: Sequence[Replica], operation: str, arguments: dict[str, Any]) -> PendingCall:
        """The caller holds the front end's lock, and releases it before `wait`."""
        check_encodable(arguments, f"An argument of {operation}")
        message = ControlCall(id=next(self._ids), operation=operation, arguments=arguments)
        call = PendingCall(message, num_ranks=sum(replica.ready.parallel.ranks for replica in replicas))
        self._pending[message.id] = call
        for replica in replicas:
            replica.send(message)
        return call

    def wait(self, call: PendingCall, timeout: float) -> list[Any]:
        """Returns the results of all ranks, in the order in which they came."""
        deadline = time.monotonic() + timeout
        results: list[Any] = []
        try:
            while len(results) < call.num_ranks:
                reply = call.replies.get(timeout=max(0, deadline - time.monotonic()))
                if isinstance(reply, EngineError):
                    raise reply
                if reply.error:
                    raise reply.error.error()
                results.append(reply.result)
        except queue.Empty:
            raise EngineError(f"The workers did not answer {call.message.operation} within {timeout:g} s.") from None
        finally:
            with self._lock:
                del self._pending[call.message.id]
        return results

    def deliver(self, reply: ControlReply) -> None:
        """A reply to a call that has already failed is dropped."""
        call = self._pending.get(reply.id)
        if call:
            call.replies.put(reply)

    def fail_all(self, reason: str) -> None:
        """The caller holds the front end's lock."""
        for call in self._pending.values():
            call.replies.put(EngineError(reason))
