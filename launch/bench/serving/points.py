"""What a server did under one load: a point of its latency-throughput curve."""

import collections
import itertools
import statistics
from collections.abc import Mapping, Sequence

import msgspec

from hocket.launch.bench.serving.exchange import Outcome

LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "gap between messages",
    "e2el": "time to last token",
}
PERCENTILES = 50, 90, 95, 99


class Point(msgspec.Struct, frozen=True):
    """Rates are for a second. Tokens and latencies are those of the requests that completed."""

    request_rate: float | None
    max_concurrency: int | None
    duration: float
    completed: int
    failures: dict[str, int]  # by kind
    request_throughput: float
    output_throughput: float
    request_goodput: float | None  # None without an SLO
    output_tokens: int
    prompt_tokens: int | None  # None where the server does not tell
    cached_tokens: int | None
    latency_ms: dict[str, dict[str, float]]
    generator_lag_ms: float

    @property
    def load(self) -> str:
        rate = f"{self.request_rate:g}/s" if self.request_rate else ""
        most = f"{self.max_concurrency} at once" if self.max_concurrency else ""
        return ", ".join(filter(None, [rate, most])) or "all at once"


def output_tokens(outcome: Outcome) -> int:
    return len(outcome.arrivals) if outcome.output_tokens is None else outcome.output_tokens


def _seconds(outcome: Outcome) -> dict[str, list[float]]:
    first, later = outcome.arrivals[0], output_tokens(outcome) - 1
    return {
        "ttft": [first - outcome.due],
        "tpot": [(outcome.end - first) / later] if later > 0 else [],
        "itl": [b - a for a, b in itertools.pairwise(outcome.arrivals)],
        "e2el": [outcome.end - outcome.due],
    }


def _spread(seconds: list[float]) -> dict[str, float]:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else 99 * seconds
    found = {"mean": statistics.fmean(seconds), **{f"p{n}": cuts[n - 1] for n in PERCENTILES}, "max": max(seconds)}
    return {name: 1e3 * value for name, value in found.items()}


def _total(counts: list[int | None]) -> int | None:
    """Some servers leave out a count that is 0."""
    return sum(filter(None, counts)) if any(count is not None for count in counts) else None


def summarize(
    outcomes: Sequence[Outcome], rate: float | None, concurrency: int | None, slo: Mapping[str, float], lag: float
) -> Point:
    """`slo` has the most milliseconds for some of ttft, tpot and e2el."""
    completed, duration = [o for o in outcomes if not o.failure], max(o.end for o in outcomes)
    each, tokens = list(map(_seconds, completed)), sum(map(output_tokens, completed))
    good = sum(all(1e3 * took <= most for name, most in slo.items() for took in times[name]) for times in each)
    pooled = {name: [took for times in each for took in times[name]] for name in LATENCIES}
    return Point(
        request_rate=rate,
        max_concurrency=concurrency,
        duration=duration,
        completed=len(completed),
        failures=dict(collections.Counter(o.failure[0] for o in outcomes if o.failure)),
        request_throughput=len(completed) / duration,
        output_throughput=tokens / duration,
        request_goodput=good / duration if slo else None,
        output_tokens=tokens,
        prompt_tokens=_total([o.prompt_tokens for o in completed]),
        cached_tokens=_total([o.cached_tokens for o in completed]),
        latency_ms={name: _spread(seconds) for name, seconds in pooled.items() if seconds},
        generator_lag_ms=1e3 * lag,
    )
