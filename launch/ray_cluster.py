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

from hocket.launch.local import LOOPBACK
from hocket.runtime.errors import ConfigError


def network_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "GLOO_"))}


@contextlib.contextmanager
def embedded_ray(ranks: int) -> Iterator[dict[str, str]]:
    """A private Ray that contacts nothing. Gives the environment variables that workers must put back."""
    restore = {"HOME": str(Path.home())}
    with tempfile.TemporaryDirectory(prefix="hocket-") as home:
        # Even with reports off, Ray asks cloud metadata services where it runs, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this is what keeps Ray on loopback
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_worker_niceness="0",
            RAY_memory_monitor_refresh_ms="0",  # it would take mapped weights for a leak
        )
        import ray

        try:
            ray.init(
                "local",
                num_cpus=ranks,  # Ranks are what the user asked for, however few the cores.
                object_store_memory=80 * 2**20,  # the least that Ray accepts; nothing is stored
                include_dashboard=False,
                logging_level=logging.ERROR,
                _node_ip_address=LOOPBACK,
            )
            yield restore
        finally:
            _leave()


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[dict[str, str]]:
    if "://" in address:
        raise ConfigError("--ray-address takes HOST:PORT or auto, on a node of the cluster. Ray Client cannot be used.")
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":  # Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        import ray

        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"No Ray cluster answers at {address!r} (HOST:PORT or auto): {error}") from None
    try:
        yield network_settings()
    finally:
        _leave()


def _leave() -> None:
    """Ends the job, and with it the actors and the placement group."""
    import ray

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ray.shutdown(wait_for_processes=True)
