"""Starts a replica on Ray, through a driver process of its own.

So Ray's imports, signal handlers and one-connection-a-process rule stay out of the user's program, and the driver is
still there to take the replica down when that program is killed.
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


class DriverOrders(msgspec.Struct):
    deployment: Deployment
    reply_fd: int


class Placed(Message):
    controller: Address


class RayLauncher:
    def __init__(self, deployment: Deployment) -> None:
        replies, reply_fd = os.pipe()
        self._replies = os.fdopen(replies, "rb", buffering=0)
        weakref.finalize(self, self._replies.close).atexit = False  # not in `stop`: another thread may be reading
        self._driver = Child("hocket.launch.launchers.ray.driver", DriverOrders(deployment, reply_fd), [reply_fd])
        os.close(reply_fd)

    def controller_address(self) -> Address:
        return self._reply().controller

    def check(self) -> None:
        if wait([self._replies.fileno()], 0):
            self._reply()

    def dismiss(self) -> None:
        self._driver.dismiss()

    def stop(self) -> None:
        self.dismiss()
        self._driver.reap(30)

    def _reply(self) -> Placed:
        if not (line := self._replies.readline()):
            raise EngineError("The Ray driver exited.")
        reply: Placed | Failure = msgspec.json.decode(line, type=Placed | Failure)
        if isinstance(reply, Failure):
            raise reply.error()
        return reply
