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


class _Orders(Struct):
    deployment: Deployment
    controller: Address
    rank: int | None = None  # None for the controller, which gets the listening socket
    listener: int = -1


class LocalLauncher:
    def __init__(self, deployment: Deployment) -> None:
        with listen(LOOPBACK) as listener:
            self._address: Address = listener.getsockname()
            orders = _Orders(deployment, self._address, listener=listener.fileno())
            self._children = {"The controller": Child(__name__, orders, [listener.fileno()])}
        for rank in range(deployment.options.parallel.ranks):
            self._children[f"The worker of rank {rank}"] = Child(__name__, _Orders(deployment, self._address, rank))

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
            child.reap(1)


def _main() -> None:
    orders = read_orders(_Orders)
    if orders.rank is None:
        run_controller(orders.deployment, socket.socket(fileno=orders.listener))
    else:
        run_worker(orders.deployment, orders.rank, LOOPBACK, orders.controller)
    os._exit(0)  # An orderly exit would wait for collectives whose peers are gone.


if __name__ == "__main__":
    _main()
