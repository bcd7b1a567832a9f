"""Connects this process to Ray: a private one on this machine, or a cluster that is already running."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hocket.launch.launchers.child import Child
from hocket.launch.launchers.local import LOOPBACK
from hocket.launch.launchers.ray.sweeper import SweeperOrders
from hocket.runtime.disks import check_room, ray_folder
from hocket.runtime.errors import ConfigError


@contextlib.contextmanager
def _swept_home() -> Iterator[str]:
    """Yields a temporary folder. Processes that have it as HOME are killed when the block or this process ends."""
    home = tempfile.mkdtemp(prefix="hocket-")
    sweeper = Child("hocket.launch.launchers.ray.sweeper", SweeperOrders(home=home))
    try:
        yield home
    finally:
        sweeper.dismiss()
        sweeper.reap(timeout=10)


@contextlib.contextmanager
def embedded_ray(num_ranks: int) -> Iterator[dict[str, str]]:
    """Starts a private Ray that contacts nothing, and yields the environment variables that workers must restore.

    Its processes are killed at the end of the block. A caller that lives on afterwards calls `leave_ray` before that.
    """
    original_environment = {"HOME": str(Path.home())}
    check_room(ray_folder())  # Ray would wait a minute for services that cannot start, and then name a time-out.
    with _swept_home() as home:
        # Even with reports off, Ray asks cloud metadata services where it runs, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            SPT_NOENV="1",  # Ray's processes would write their titles over HOME, by which the sweeper finds them.
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, this keeps Ray on loopback on Linux too.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_worker_niceness="0",
            RAY_memory_monitor_refresh_ms="0",  # The monitor would mistake mapped weights for a leak.
        )
        import ray

        ray.init(
            "local",
            num_cpus=num_ranks,  # Every rank must get a place, however few cores the machine has.
            object_store_memory=80 * 2**20,  # Nothing is stored, and this is the least that Ray accepts.
            include_dashboard=False,
            logging_level=logging.ERROR,
            _node_ip_address=LOOPBACK,
        )
        yield original_environment


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[dict[str, str]]:
    """Joins a running cluster. It yields what `embedded_ray` does, but here workers have no variables to restore."""
    if "://" in address:
        raise ConfigError("--ray-address takes HOST:PORT or auto, on a node of the cluster. Ray Client cannot be used.")
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            # This fails at once for a wrong address, which Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        import ray

        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"No Ray cluster answers at {address!r} (HOST:PORT or auto): {error}") from None
    try:
        yield {}
    finally:
        leave_ray()


def leave_ray() -> None:
    """Ends the job, and with it the actors and the placement group."""
    import ray

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ray.shutdown(wait_for_processes=True)
