"""What a server did under one load: a point of its latency-throughput curve."""

import collections
import itertools
import statistics
from collections.abc import Mapping, Sequence

import msgspec

from hocket.launch.bench.acceptance import tokens_per_step
from hocket.launch.bench.serving.exchange import Outcome

LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "gap between messages",
    "e2el": "time to last token",
}
PERCENTILES = (50, 90, 95, 99)


class Turn(msgspec.Struct, frozen=True):
    """The completed requests that were the same turn of their conversations."""

    completed: int
    prompt_tokens: int | None
    cached_tokens: int | None
    ttft_ms: dict[str, float]  # It is empty if none completed.


class Point(msgspec.Struct, frozen=True):
    """The results of one load. Rates are per second. Tokens and latencies count only the requests that completed."""

    request_rate: float | None
    max_concurrency: int | None
    duration: float
    completed: int
    failures: dict[str, int]  # The number of failures of each kind.
    request_throughput: float
    output_throughput: float
    request_goodput: float | None  # It is None without an SLO.
    output_tokens: int
    prompt_tokens: int | None  # It is None where the server does not report it.
    cached_tokens: int | None
    latency_ms: dict[str, dict[str, float]]
    generator_lag_ms: float
    tokens_per_step: float | None = None  # It is None unless the server reports accepted drafts.
    turns: list[Turn] = []  # It is empty unless conversations have several turns.

    @property
    def load(self) -> str:
        """The load in words, for tables and plots."""
        limits = []
        if self.request_rate:
            limits.append(f"{self.request_rate:g}/s")
        if self.max_concurrency:
            limits.append(f"{self.max_concurrency} at once")
        return ", ".join(limits) or "all at once"


def output_tokens(outcome: Outcome) -> int:
    """The server's count, or else one token for each message."""
    return len(outcome.arrivals) if outcome.output_tokens is None else outcome.output_tokens


def _latencies(outcome: Outcome) -> dict[str, list[float]]:
    """Returns one request's samples of each latency, in seconds."""
    first_token_at = outcome.arrivals[0]
    num_later_tokens = output_tokens(outcome) - 1
    return {
        "ttft": [first_token_at - outcome.due],
        "tpot": [(outcome.end - first_token_at) / num_later_tokens] if num_later_tokens > 0 else [],
        "itl": [later - earlier for earlier, later in itertools.pairwise(outcome.arrivals)],
        "e2el": [outcome.end - outcome.due],
    }


def _meets_slo(latencies: dict[str, list[float]], slo: Mapping[str, float]) -> bool:
    return all(1e3 * seconds <= limit_ms for name, limit_ms in slo.items() for seconds in latencies[name])


def _statistics_ms(seconds: list[float]) -> dict[str, float]:
    # `quantiles` needs two samples. With one, every percentile is that sample.
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else 99 * seconds
    values = {
        "mean": statistics.fmean(seconds),
        **{f"p{percent}": percentiles[percent - 1] for percent in PERCENTILES},
        "max": max(seconds),
    }
    return {name: 1e3 * value for name, value in values.items()}


def _total(counts: list[int | None]) -> int | None:
    """Sums the counts that were reported, since some servers leave out a 0. Returns None if none was."""
    reported = [count for count in counts if count is not None]
    return sum(reported) if reported else None


def _tokens_per_step(completed: Sequence[Outcome]) -> float | None:
    num_accepted = _total([outcome.accepted_draft_tokens for outcome in completed])
    if num_accepted is None:
        return None
    return tokens_per_step([output_tokens(outcome) for outcome in completed], num_accepted)


def _turns(outcomes: Sequence[Outcome]) -> list[Turn]:
    num_turns = 1 + max(outcome.turn for outcome in outcomes)
    if num_turns == 1:
        return []
    turns = []
    for index in range(num_turns):
        completed = [outcome for outcome in outcomes if outcome.turn == index and not outcome.failure]
        ttfts = [outcome.arrivals[0] - outcome.due for outcome in completed]
        turn = Turn(
            completed=len(completed),
            prompt_tokens=_total([outcome.prompt_tokens for outcome in completed]),
            cached_tokens=_total([outcome.cached_tokens for outcome in completed]),
            ttft_ms=_statistics_ms(ttfts) if ttfts else {},
        )
        turns.append(turn)
    return turns


def summarize(
    outcomes: Sequence[Outcome], rate: float | None, concurrency: int | None, slo: Mapping[str, float], lag: float
) -> Point:
    """`slo` has a limit in milliseconds for some of ttft, tpot and e2el. `lag` is the generators', in seconds."""
    duration = max(outcome.end for outcome in outcomes)
    completed = [outcome for outcome in outcomes if not outcome.failure]
    failure_kinds = [outcome.failure[0] for outcome in outcomes if outcome.failure]
    num_output_tokens = sum(output_tokens(outcome) for outcome in completed)

    latencies_of_requests = [_latencies(outcome) for outcome in completed]
    num_within_slo = sum(1 for latencies in latencies_of_requests if _meets_slo(latencies, slo))
    latency_ms = {}
    for name in LATENCIES:
        samples = [seconds for latencies in latencies_of_requests for seconds in latencies[name]]
        if samples:
            latency_ms[name] = _statistics_ms(samples)

    return Point(
        request_rate=rate,
        max_concurrency=concurrency,
        duration=duration,
        completed=len(completed),
        failures=dict(collections.Counter(failure_kinds)),
        request_throughput=len(completed) / duration,
        output_throughput=num_output_tokens / duration,
        request_goodput=num_within_slo / duration if slo else None,
        output_tokens=num_output_tokens,
        prompt_tokens=_total([outcome.prompt_tokens for outcome in completed]),
        cached_tokens=_total([outcome.cached_tokens for outcome in completed]),
        latency_ms=latency_ms,
        generator_lag_ms=1e3 * lag,
        tokens_per_step=_tokens_per_step(completed),
        turns=_turns(outcomes),
    )
