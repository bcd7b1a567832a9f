"""Takes the generators through a warm-up, and then through each load in turn."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from tqdm import tqdm

from hocket.launch.bench.serving.datasets import Dataset
from hocket.launch.bench.serving.exchange import Failed, Outcome, Target
from hocket.launch.bench.serving.generator import Generator, Share, deal
from hocket.launch.bench.serving.points import Point, output_tokens, summarize
from hocket.runtime.errors import ConfigError

log = logging.getLogger("hocket")
NOTABLE_LAG_MS = 5
_ADVICE_FOR_FAILURE = {
    **dict.fromkeys(["HTTP 401", "HTTP 403", "UNAUTHENTICATED"], " Check --api-key."),
    **dict.fromkeys(["HTTP 404", "NOT_FOUND"], " Check --model and --base-url."),
    **dict.fromkeys(["no connection", "broken stream", "UNAVAILABLE"], " Check the server and --base-url."),
    "no token ids": " Try --endpoint /v1/chat/completions.",
}


class Load(NamedTuple):
    """How hard a server is driven. None means no limit."""

    rate: float | None  # The requests that arrive in a second.
    concurrency: int | None  # The maximum number of requests in flight.


class Sweep:
    """Runs a series of loads. `points` has the results of those that finished, however `run` ends."""

    def __init__(self, target: Target, dataset: Dataset, slo: Mapping[str, float], seed: int) -> None:
        self._target = target
        self._dataset = dataset
        self._slo = slo
        self._seed = seed
        self.engine = ""
        self.model = ""
        self.points: list[Point] = []

    async def run(self, placed: Sequence[tuple[str, Generator]], loads: Sequence[Load], num_warmups: int) -> None:
        """`placed` has each generator after the address of its node, which is empty for this process."""
        generators = [generator for _, generator in placed]
        try:
            for node, generator in placed:
                try:
                    self.engine, self.model = await generator.connect(self._target)
                except Failed as error:
                    self._give_up(error.args, node)
            if num_warmups:
                await self._warm_up(generators, num_warmups, loads[0].concurrency)

            for index, load in enumerate(loads):
                requests = self._dataset.requests(index)
                shares = deal(requests, len(generators), load.rate, load.concurrency, self._seed)
                outcomes, lag = await _run_shares(generators, shares, f"Load {index + 1} of {len(loads)}")
                point = summarize(outcomes, load.rate, load.concurrency, self._slo, lag)
                self.points.append(point)
                self._warn(point, outcomes)
        finally:
            await asyncio.gather(*(generator.close() for generator in generators), return_exceptions=True)

    async def _warm_up(self, generators: Sequence[Generator], num_warmups: int, concurrency: int | None) -> None:
        requests = self._dataset.warm_up(num_warmups * len(generators))
        shares = deal(requests, len(generators), rate=None, concurrency=concurrency, seed=0)
        outcomes, _ = await _run_shares(generators, shares, "Warming up")
        failures = [outcome.failure for outcome in outcomes if outcome.failure]
        if len(failures) == len(outcomes):
            self._give_up(failures[0], node="")

    def _give_up(self, failure: Sequence[str], node: str) -> NoReturn:
        kind, message = failure
        where = f" from node {node}" if node else ""
        advice = _ADVICE_FOR_FAILURE.get(kind, "")
        if "CERTIFICATE_VERIFY_FAILED" in message:
            advice = " Name its authority with --ssl-ca-certs."
        raise ConfigError(
            f"A first request to {self._target.url}{where} failed ({kind}): {message.rstrip('.')}.{advice}"
        )

    def _warn(self, point: Point, outcomes: Sequence[Outcome]) -> None:
        """Warns of everything that makes a point mean less than it seems to."""
        notes = []
        message_of_kind = dict(outcome.failure for outcome in outcomes if outcome.failure)
        for kind, count in point.failures.items():
            notes.append(f"{count} of {len(outcomes)} failed ({kind}): {message_of_kind[kind]}")

        completed = [outcome for outcome in outcomes if not outcome.failure]
        num_short = sum(1 for outcome in completed if output_tokens(outcome) < outcome.max_tokens)
        if any(outcome.output_tokens is None for outcome in completed):
            notes.append("The server sent no usage, so each message counts as one token.")
        elif num_short and self._target.sampling.get("ignore_eos"):
            notes.append(f"{num_short} answers were cut short. The context may be too small, or ignore_eos not obeyed.")

        if point.generator_lag_ms > NOTABLE_LAG_MS:
            notes.append(
                f"A generator ran {point.generator_lag_ms:.0f} ms late on average. Raise --generators, or free a core."
            )
        for note in notes:
            log.warning("Load %r: %s", point.load, note)


async def _run_shares(
    generators: Sequence[Generator], shares: Sequence[Share], title: str
) -> tuple[list[Outcome], float]:
    """Runs one load under a progress bar. Returns all outcomes, and the largest of the generators' lags."""
    await asyncio.gather(*(generator.prepare(share) for generator, share in zip(generators, shares, strict=True)))
    total = sum(1 + len(request.later_turns) for share in shares for _, request in share.requests)
    with tqdm(desc=title, total=total, unit="request", leave=False, disable=None) as bar:

        async def show_progress() -> None:
            while not bar.disable:
                await asyncio.sleep(0.25)
                num_finished = sum([await generator.finished() for generator in generators])
                bar.update(num_finished - bar.n)

        progress = asyncio.create_task(show_progress())
        try:
            results = await asyncio.gather(*(generator.run() for generator in generators))
        finally:
            progress.cancel()
            await asyncio.gather(progress, return_exceptions=True)
    all_outcomes = [outcome for outcomes, _ in results for outcome in outcomes]
    return all_outcomes, max(lag for _, lag in results)
