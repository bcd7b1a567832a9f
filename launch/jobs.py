"""What a launcher's processes run. Each imports only its own side."""

import os
import pkgutil
import socket

from hocket.runtime.engine.channel import Address
from hocket.runtime.engine.deployment import Deployment

_JOBS = {  # the controller's, and each worker's
    "serve": ("hocket.runtime.engine.controller:control", "hocket.workers.worker:work"),
    "bench comm": ("hocket.launch.bench.comm:collect", "hocket.launch.bench.comm_cases:measure"),
    "bench frontend": ("hocket.runtime.engine.controller:control", "hocket.launch.bench.stand_in:pretend"),
}


def run_controller(deployment: Deployment, listener: socket.socket) -> None:
    from hocket.runtime.engine.crew import Crew

    Crew(deployment).run(listener, pkgutil.resolve_name(_JOBS[deployment.job][0]))


def run_worker(deployment: Deployment, rank: int, node: str, controller: Address, gpu: int | None = None) -> None:
    # OpenMP reads this when torch loads. On a busy machine, threads that spin take the cores from those with work.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from hocket.workers.member import Member

    Member(deployment, rank, node, controller, gpu).run(pkgutil.resolve_name(_JOBS[deployment.job][1]))
