"""Ends a private Ray, even when the process that owns it is killed.

Left alone, Ray's agents would wait for the services that died with the owner. So this separate process waits for the
owner to end, and then kills every process whose HOME is that Ray's temporary folder.
"""

import contextlib
import shutil
import threading
import time

import msgspec
import psutil

from hocket.launch.launchers.child import read_orders


class SweeperOrders(msgspec.Struct):
    home: str


def _processes_with_home(home: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter(["environ"]):
        environment = process.info["environ"] or {}  # It is None for a process that cannot be inspected.
        if environment.get("HOME") == home:
            found.append(process)
    return found


def _main() -> None:
    owner_ended = threading.Event()
    orders = read_orders(SweeperOrders, on_dismissal=owner_ended.set)
    owner_ended.wait()
    # Killed processes take a moment to end, and Ray may start another meanwhile.
    while found := _processes_with_home(orders.home):
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(orders.home, ignore_errors=True)


if __name__ == "__main__":
    _main()
