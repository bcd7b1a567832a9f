"""Tells a request that kills replicas from the others that were beside it."""

from dataclasses import dataclass

# A request that was running at two failures, with little progress between, is a suspect. A replica takes one suspect
# at a time, so a third failure has one likely culprit.
SUSPECT_AT, GUILTY_AT, CLEARING_TOKENS = 2, 3, 16
MOST_FAILURES = 16  # however far apart


@dataclass(slots=True)
class CrashRecord:
    """`tokens` is the length of the request's answer so far."""

    failures: int = 0
    strikes: int = 0
    cleared_at: int = 0

    def strike(self, tokens: int) -> bool:
        """Returns whether to give the request up."""
        self.strikes = 1 + (self.strikes if tokens < self.cleared_at else 0)
        self.failures, self.cleared_at = self.failures + 1, tokens + CLEARING_TOKENS
        return self.strikes >= GUILTY_AT or self.failures >= MOST_FAILURES

    def holds(self, tokens: int) -> bool:
        return self.strikes >= SUSPECT_AT and tokens < self.cleared_at
