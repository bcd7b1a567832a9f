"""Starts a replica as plain processes on this machine."""

import os
import socket

from msgspec import Struct

from hocket.launch.launchers.child import Child, read_orders
from hocket.launch.launchers.jobs import run_controller, run_worker
from hocket.runtime.disks import explain_full_disk
from hocket.runtime.errors import EngineError
from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.network import listen

LOOPBACK = "127.0.0.1"
_EXIT_SECONDS = 1  # A dismissed process is killed after this long.


class _Orders(Struct):
    """The arguments of a controller's or a worker's process."""

    deployment: Deployment
    controller: Address
    rank: int | None = None  # The controller has no rank.
    listener: int = -1  # The controller inherits its listening socket as this file descriptor.


class LocalLauncher:
    def __init__(self, deployment: Deployment) -> None:
        # The socket is opened here, so that workers can connect before the controller's process is up.
        with listen(LOOPBACK) as listener:
            self._address: Address = listener.getsockname()
            orders = _Orders(deployment=deployment, controller=self._address, listener=listener.fileno())
            self._children = {"The controller": Child(__name__, orders, [listener.fileno()])}
        for rank in range(deployment.options.parallel.ranks):
            orders = _Orders(deployment=deployment, controller=self._address, rank=rank)
            self._children[f"The worker of rank {rank}"] = Child(__name__, orders)

    def controller_address(self) -> Address:
        return self._address

    def check(self) -> None:
        for name, child in self._children.items():
            if child.exit_status is not None:
                error = EngineError(f"{name} exited with status {child.exit_status}.")
                raise EngineError(explain_full_disk(error, str(error)))

    def dismiss(self) -> None:
        for child in self._children.values():
            child.dismiss()

    def stop(self) -> None:
        self.dismiss()
        for child in self._children.values():
            child.reap(_EXIT_SECONDS)


def _main() -> None:
    orders = read_orders(_Orders)
    if orders.rank is None:
        run_controller(orders.deployment, socket.socket(fileno=orders.listener))
    else:
        run_worker(orders.deployment, orders.rank, LOOPBACK, orders.controller)
    os._exit(0)  # An orderly exit would wait for collectives whose peers are gone.


if __name__ == "__main__":
    _main()
