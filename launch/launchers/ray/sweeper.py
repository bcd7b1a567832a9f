"""Ends a private Ray, also when the process that owns it is killed.

Ray's agents would then wait on the services that died. So a process of its own waits for the owner's end, however
that comes, and kills every process that was started with that Ray's temporary home folder.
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


def _started_with(home: str) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get("HOME") == home]


def _main() -> None:
    owner_ended = threading.Event()
    orders = read_orders(SweeperOrders, on_dismissal=owner_ended.set)
    owner_ended.wait()
    while found := _started_with(orders.home):  # They take a moment to end, and Ray may start another meanwhile.
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(orders.home, ignore_errors=True)


if __name__ == "__main__":
    _main()
