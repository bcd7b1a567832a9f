"""The entry points of a replica's processes. Imports are made late, so that a controller never loads torch."""

import os
import pkgutil
import socket
from typing import NamedTuple

from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.deployment import Deployment


class _EntryPoints(NamedTuple):
    """The functions that a job's processes run, each written as "module:function"."""

    controller: str
    worker: str


_JOBS = {
    "serve": _EntryPoints(
        controller="hocket.runtime.engine.controller:serve",
        worker="hocket.workers.worker:work",
    ),
    "bench comm": _EntryPoints(
        controller="hocket.launch.bench.comm.command:collect",
        worker="hocket.launch.bench.comm.cases:measure",
    ),
    "bench frontend": _EntryPoints(
        controller="hocket.runtime.engine.controller:serve",
        worker="hocket.launch.bench.engine.stand_in:pretend",
    ),
}


def run_controller(deployment: Deployment, listener: socket.socket) -> None:
    from hocket.runtime.engine.connections import WorkerConnections

    connections = WorkerConnections(deployment)
    connections.run(listener, pkgutil.resolve_name(_JOBS[deployment.job].controller))


def run_worker(deployment: Deployment, rank: int, node: str, controller: Address, gpu: int | None = None) -> None:
    # OpenMP reads this when torch loads. On a busy machine, threads that spin take the cores from those with work.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from hocket.workers.context import WorkerContext

    context = WorkerContext(deployment, rank, node, controller, gpu)
    context.run(pkgutil.resolve_name(_JOBS[deployment.job].worker))
