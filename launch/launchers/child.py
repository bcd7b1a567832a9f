"""A child process that cannot outlive its parent.

The child's standard input is a pipe from the parent. The parent writes one line of JSON to it, the child's arguments,
and then keeps it open. The kernel closes the pipe however the parent ends, and the child exits when it sees that.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec

from hocket.runtime.model.decoding import decode_kind

_Arguments = TypeVar("_Arguments")
_STDIN = 0
_STDERR = 2


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Blocks SIGTERM and SIGINT. A process started meanwhile inherits that, as do its own children, Ray included.

    systemd, Slurm and `ray job stop` signal every process of a service. Only the parent may act on that: it needs its
    children to finish the open requests, and dismisses them afterwards.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class Child:
    """The parent's handle on a process that runs `python -m module`. That module first calls `read_orders`."""

    def __init__(
        self, module: str, orders: msgspec.Struct, fds: Sequence[int] = (), environment: Mapping[str, str] = {}
    ) -> None:
        """`orders` holds the child's arguments. They include a key, so they must stay off the command line."""
        python_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        with _stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=_STDERR,  # The parent's stdout is kept for results.
                pass_fds=fds,
                env={**os.environ, "PYTHONPATH": python_path, **environment},
                start_new_session=True,  # Ctrl-C reaches only the parent.
            )
        assert self._process.stdin
        self.pid = self._process.pid
        self._pipe = self._process.stdin
        # If the child has already died, `exit_status` reports it.
        with contextlib.suppress(BrokenPipeError):
            self._pipe.write(msgspec.json.encode(orders) + b"\n")
            self._pipe.flush()

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def dismiss(self) -> None:
        """Tells the child to exit, and does not wait for it."""
        with contextlib.suppress(BrokenPipeError):
            self._pipe.close()

    def reap(self, timeout: float) -> None:
        """Waits for a dismissed child. After `timeout` seconds, kills it and all that it started."""
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):  # Another thread may have killed it first.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def read_orders(kind: type[_Arguments], on_dismissal: Callable[[], None] = lambda: os._exit(0)) -> _Arguments:
    """Returns this child's arguments, and starts a thread that calls `on_dismissal` when the parent's pipe closes."""
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):  # The parent ended before it had written them.
        os._exit(0)

    def watch_parent() -> None:
        os.read(_STDIN, 1)
        on_dismissal()

    threading.Thread(target=watch_parent, name="hocket-lifeline", daemon=True).start()
    return msgspec.json.decode(line, type=kind, dec_hook=decode_kind)
