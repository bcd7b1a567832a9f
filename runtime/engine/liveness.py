"""What a controller knows from its workers' heartbeats: who has gone silent, and when any last got work done."""

import time

from hocket.runtime.protocol.worker_messages import Heartbeat


class Liveness:
    """Its clock, `now`, leaves out the time in which the controller itself did not run.

    So a machine that is overloaded, or is paused as a whole, raises no alarm.
    """

    def __init__(self, ranks: int, beat_seconds: float) -> None:
        self.now = 0.0
        self.used_bytes = [0] * ranks
        self._longest_tick = 2 * beat_seconds
        self._ticked_at = time.monotonic()
        self._heard_at = [0.0] * ranks
        self._progress_at = 0.0

    @property
    def seconds_without_progress(self) -> float:
        return self.now - self._progress_at

    def tick(self) -> None:
        """The controller calls this at least once in every heartbeat's period."""
        real_time = time.monotonic()
        self.now += min(real_time - self._ticked_at, self._longest_tick)
        self._ticked_at = real_time

    def heard(self, rank: int) -> None:
        self._heard_at[rank] = self.now

    def progressed(self) -> None:
        self._progress_at = self.now

    def take(self, rank: int, heartbeat: Heartbeat) -> None:
        self.used_bytes[rank] = heartbeat.used_bytes
        if heartbeat.progressed:
            self.progressed()

    def silent_rank(self, seconds: float) -> int | None:
        """The rank that has been silent for longest, if that is longer than `seconds`."""
        earliest = min(self._heard_at)
        return self._heard_at.index(earliest) if self.now - earliest > seconds else None
