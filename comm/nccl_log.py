"""Finds out which transports NCCL chose. It tells that only in its log."""

import os
import re
import sys
import tempfile
import threading
import time

# As in "Channel 00/0 : 0[0] -> 1[1] [send] via NET/IB/0/GDRDMA".
_CONNECTION = re.compile(r" via ((?:P2P|SHM|NET|COLLNET)/[^/\n]+)(\S*)")


def transports_in(log: str) -> list[str]:
    """Returns names such as P2P/CUMEM (NVLink or PCIe), SHM/direct (host memory), NET/IB and NET/Socket (TCP)."""
    found = set()
    for kind, details in _CONNECTION.findall(log):
        suffix = "/GDRDMA" if "GDRDMA" in details else ""
        found.add(kind.strip() + suffix)
    return sorted(found)


class NcclLog:
    """Sends NCCL's log of its start to a file without a name. It must exist before NCCL's first call.

    A user who has asked for that log keeps it, and can read the transports there.
    """

    def __init__(self) -> None:
        level = os.environ.get("NCCL_DEBUG", "").upper()
        self._path: str | None = None
        if level in ("INFO", "TRACE") or "NCCL_DEBUG_FILE" in os.environ:
            return
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (NCCL writes to it for as long as the process lives.)
        self._path = f"/proc/self/fd/{self._file.fileno()}"
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=self._path)
        if level == "WARN":
            threading.Thread(target=_print_warnings, args=(self._path,), name="hocket-nccl-log", daemon=True).start()

    def transports(self) -> list[str]:
        if not self._path:
            return []
        with open(self._path, errors="replace") as log:
            return transports_in(log.read())


def _print_warnings(path: str) -> None:
    with open(path, errors="replace") as log:
        while True:
            sys.stderr.writelines(line for line in log.readlines() if "NCCL WARN" in line)
            time.sleep(0.5)
