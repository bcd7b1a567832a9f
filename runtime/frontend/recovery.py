"""What happens to requests when replicas fail. `launch/supervisor.py` restarts the replicas themselves."""

import threading
import time
from collections.abc import Callable

from hocket.runtime.errors import EngineError
from hocket.runtime.frontend.dispatcher import Dispatcher
from hocket.runtime.frontend.replica import Replica

RESTART_POLL_SECONDS = 0.25  # This is shorter than any pause between two restarts.


class Recovery:
    """Its callers hold the front end's lock. An outage is a time in which no replica serves."""

    def __init__(
        self, dispatcher: Dispatcher, lock: threading.RLock, timeout: float, give_up: Callable[[str], None]
    ) -> None:
        """`give_up` is called with a reason when an outage lasts longer than `timeout` seconds."""
        self._dispatcher = dispatcher
        self._lock = lock
        self._timeout = timeout
        self._give_up = give_up
        self._outage_timer: threading.Timer | None = None

    def move_requests(self, replica: Replica, reason: str) -> None:
        """Moves the requests of a failed replica elsewhere. Those that seem to cause the failures fail instead."""
        poison = []
        for stream in replica.likely_running():
            stream.crash_record.add_crash(stream.progress)
            if stream.crash_record.is_poison:
                poison.append(stream)
        streams = self._dispatcher.evacuate(replica)
        # Such a request may well be valid, and only have been unlucky. An EngineError tells its client to try again.
        error = EngineError(f"Replicas failed again and again while running this request: {reason}")
        self._dispatcher.fail(poison, error)
        self._dispatcher.relocate(streams)

    def start_outage_timer(self) -> None:
        self._check_outage_after(self._timeout)

    def stop_outage_timer(self) -> None:
        if self._outage_timer:
            self._outage_timer.cancel()
        self._outage_timer = None

    def _check_outage_after(self, seconds: float) -> None:
        self._outage_timer = threading.Timer(seconds, self._check_outage)
        self._outage_timer.daemon = True
        self._outage_timer.start()

    def _check_outage(self) -> None:
        """Runs on the timer's thread. A restart that is under way, and still makes progress, may finish first."""
        with self._lock:
            if self._outage_timer is not threading.current_thread():  # It was stopped while it waited for the lock.
                return
            replicas = self._dispatcher.replicas
            if any(self._restart_makes_progress(replica) for replica in replicas):
                self._check_outage_after(RESTART_POLL_SECONDS)
                return
            reason = replicas[0].last_failure
            self._give_up(f"No replica came back in {self._timeout:g} s (--recovery-timeout). {reason}")

    def _restart_makes_progress(self, replica: Replica) -> bool:
        progress_at = replica.restart_progress_at
        return progress_at is not None and time.monotonic() - progress_at < self._timeout
