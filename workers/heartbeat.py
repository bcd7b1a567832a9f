"""Shows the controller that this process still runs, and whether it gets anything done."""

import contextlib
import threading
import time

import psutil
import torch

from hocket.kernels.device.info import enter_device
from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.worker_messages import Heartbeat
from hocket.workers.device import used_bytes

# Less than these in one period is noise, such as the heartbeats themselves.
LEAST_FILE_BYTES = 2**16
LEAST_CPU_SECONDS = 1e-3


class HeartbeatSender:
    """Beats from a thread of its own, so that a long step delays no heartbeat. The rank's own thread must make it."""

    def __init__(self, channel: Channel, device: torch.device, seconds: float) -> None:
        self._channel = channel
        self._device = device
        self._seconds = seconds
        self._rank_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._reported_progress = False
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, name="hocket-heartbeat", daemon=True).start()

    def note_progress(self) -> None:
        self._reported_progress = True

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        enter_device(self._device)
        with contextlib.suppress(OSError):  # The rank's own thread notices that the controller has left.
            file_bytes = _file_bytes()
            cpu_seconds = self._cpu_seconds()
            while True:
                earlier_bytes = file_bytes
                earlier_seconds = cpu_seconds
                file_bytes = _file_bytes()
                cpu_seconds = self._cpu_seconds()
                moved_files = file_bytes - earlier_bytes > LEAST_FILE_BYTES
                computed = cpu_seconds - earlier_seconds > LEAST_CPU_SECONDS
                progressed = self._reported_progress or moved_files or computed
                self._reported_progress = False
                self._channel.send(Heartbeat(used_bytes=used_bytes(self._device), progressed=progressed))
                if self._stopped.wait(self._seconds):
                    return

    def _cpu_seconds(self) -> float:
        """A thread that waits for a GPU spins, so there its time shows nothing."""
        return time.clock_gettime(self._rank_clock) if self._device.type == "cpu" else 0.0


def _file_bytes() -> int:
    """Returns the bytes read and written so far. They show a download's progress, which nothing else reports."""
    if not hasattr(psutil.Process, "io_counters"):  # Linux can be built without them.
        return 0
    counters = psutil.Process().io_counters()
    return int(counters.read_chars + counters.write_chars)
