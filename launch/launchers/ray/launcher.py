"""Starts a replica on Ray, through a driver process of its own.

That keeps Ray's imports and signal handlers out of the user's program, and avoids Ray's limit of one connection in a
process. The driver is also still there to take the replica down when the user's program is killed.
"""

import os
import weakref
from multiprocessing.connection import wait

import msgspec

from hocket.launch.launchers.child import Child
from hocket.runtime.errors import EngineError
from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.worker_messages import Failure, Message

_EXIT_SECONDS = 30  # A dismissed driver is killed after this long.


class DriverOrders(msgspec.Struct):
    """The arguments of the driver's process."""

    deployment: Deployment
    reply_fd: int  # The driver writes `Placed` and `Failure` to this pipe, as lines of JSON.


class Placed(Message):
    """The driver's reply once it has started all of the replica's actors."""

    controller: Address


class RayLauncher:
    def __init__(self, deployment: Deployment) -> None:
        read_fd, write_fd = os.pipe()
        self._replies = os.fdopen(read_fd, "rb", buffering=0)
        # `stop` must not close the pipe, because another thread may be reading it.
        finalizer = weakref.finalize(self, self._replies.close)
        finalizer.atexit = False
        orders = DriverOrders(deployment=deployment, reply_fd=write_fd)
        self._driver = Child("hocket.launch.launchers.ray.driver", orders, [write_fd])
        os.close(write_fd)

    def controller_address(self) -> Address:
        return self._read_reply().controller

    def check(self) -> None:
        # After `Placed`, anything on the pipe is a failure or the driver's exit, and reading it raises.
        if wait([self._replies.fileno()], timeout=0):
            self._read_reply()

    def dismiss(self) -> None:
        self._driver.dismiss()

    def stop(self) -> None:
        self.dismiss()
        self._driver.reap(_EXIT_SECONDS)

    def _read_reply(self) -> Placed:
        line = self._replies.readline()
        if not line:
            raise EngineError("The Ray driver exited.")
        reply: Placed | Failure = msgspec.json.decode(line, type=Placed | Failure)
        if isinstance(reply, Failure):
            raise reply.error()
        return reply
