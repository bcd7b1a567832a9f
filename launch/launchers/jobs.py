"""What a launcher's processes run. Each imports only its own side."""

import os
import pkgutil
import socket

from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.deployment import Deployment

_JOBS = {  # the controller's, and each worker's
    "serve": ("hocket.runtime.engine.controller:control", "hocket.workers.worker:work"),
    "bench comm": ("hocket.launch.bench.comm.command:collect", "hocket.launch.bench.comm.cases:measure"),
    "bench frontend": ("hocket.runtime.engine.controller:control", "hocket.launch.bench.engine.stand_in:pretend"),
}


def run_controller(deployment: Deployment, listener: socket.socket) -> None:
    from hocket.runtime.engine.connections import WorkerConnections

    WorkerConnections(deployment).run(listener, pkgutil.resolve_name(_JOBS[deployment.job][0]))


def run_worker(deployment: Deployment, rank: int, node: str, controller: Address, gpu: int | None = None) -> None:
    # OpenMP reads this when torch loads. On a busy machine, threads that spin take the cores from those with work.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from hocket.workers.context import WorkerContext

    WorkerContext(deployment, rank, node, controller, gpu).run(pkgutil.resolve_name(_JOBS[deployment.job][1]))
