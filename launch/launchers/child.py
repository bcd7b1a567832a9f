"""A child process that cannot outlive its parent. Its input is a pipe, which closes however the parent ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec

_Orders = TypeVar("_Orders")


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process that is started meanwhile inherits the block, and so does all that it starts, Ray included.

    systemd, Slurm and `ray job stop` signal every process of a service. Only the parent may act on that: it needs its
    children to finish the open requests, and dismisses them afterwards.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Child:
    def __init__(
        self, module: str, orders: msgspec.Struct, fds: Sequence[int] = (), environment: Mapping[str, str] = {}
    ) -> None:
        """The orders go through the pipe, because they hold a key and command lines are public."""
        with _stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=2,  # the parent's stdout is for results
                pass_fds=fds,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **environment},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        assert self._process.stdin
        self.pid = self._process.pid
        self._lifeline = self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `exit_status` tells
            self._lifeline.write(msgspec.json.encode(orders) + b"\n")
            self._lifeline.flush()

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def dismiss(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.close()

    def reap(self, patience: float) -> None:
        """Waits for a dismissed child, and ends it with all that it started if it takes too long."""
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):  # another thread was first
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def read_orders(kind: type[_Orders], on_dismissal: Callable[[], None] = lambda: os._exit(0)) -> _Orders:
    """A child's first act."""
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        os._exit(0)

    def watch() -> None:
        os.read(0, 1)
        on_dismissal()

    threading.Thread(target=watch, name="hocket-lifeline", daemon=True).start()
    return msgspec.json.decode(line, type=kind)
