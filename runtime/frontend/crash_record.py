"""Tells a poison request, which crashes replicas, from the requests that only ran beside it.

A request that was running at two crashes, with little progress between them, is a suspect. A replica takes one suspect
at a time, so a third crash has one likely cause.
"""

from dataclasses import dataclass

SUSPECT_AFTER_CRASHES = 2
POISON_AFTER_CRASHES = 3
CLEARING_TOKENS = 16  # A request that gains this many tokens after a crash starts a new count.
MAX_CRASHES = 16  # however far apart they are


@dataclass(slots=True)
class CrashRecord:
    """The crashes that one request has been in. In the methods, `num_tokens` is the length of its answer so far."""

    total_crashes: int = 0
    recent_crashes: int = 0
    cleared_at: int = 0  # the length of the answer from which the recent crashes no longer count

    @property
    def is_poison(self) -> bool:
        return self.recent_crashes >= POISON_AFTER_CRASHES or self.total_crashes >= MAX_CRASHES

    def is_suspect(self, num_tokens: int) -> bool:
        return self.recent_crashes >= SUSPECT_AFTER_CRASHES and num_tokens < self.cleared_at

    def add_crash(self, num_tokens: int) -> None:
        if num_tokens >= self.cleared_at:
            self.recent_crashes = 0
        self.recent_crashes += 1
        self.total_crashes += 1
        self.cleared_at = num_tokens + CLEARING_TOKENS
