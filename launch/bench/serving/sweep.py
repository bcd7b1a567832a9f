"""Takes the generators through a warm-up, and then through each load in turn."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import NoReturn

from tqdm import tqdm

from hocket.launch.bench.serving.datasets import Dataset
from hocket.launch.bench.serving.exchange import Failed, Outcome, Target
from hocket.launch.bench.serving.generator import Generator, Share, deal
from hocket.launch.bench.serving.points import Point, output_tokens, summarize
from hocket.runtime.errors import ConfigError

log = logging.getLogger("hocket")
NOTABLE_LAG_MS = 5

Load = tuple[float | None, int | None]  # requests a second, and the most at once


class Sweep:
    """`points` has the loads that finished, however `run` ends."""

    def __init__(self, target: Target, dataset: Dataset, slo: Mapping[str, float], seed: int) -> None:
        self._target, self._dataset, self._slo, self._seed = target, dataset, slo, seed
        self.engine = self.model = ""
        self.points: list[Point] = []

    async def run(self, placed: Sequence[tuple[str, Generator]], loads: Sequence[Load], warm_ups: int) -> None:
        """Each generator comes with the name of its node, if it has one."""
        generators = [generator for _, generator in placed]
        try:
            for node, generator in placed:
                try:
                    self.engine, self.model = await generator.connect(self._target)
                except Failed as error:
                    self._refuse(error.args, node)
            if warm_ups:
                shares = deal(self._dataset.warm_up(warm_ups * len(placed)), len(placed), None, loads[0][1], 0)
                outcomes, _ = await _gather(generators, shares, "Warming up")
                if all(failures := [outcome.failure or () for outcome in outcomes]):
                    self._refuse(failures[0], "")
            for number, load in enumerate(loads):
                shares = deal(self._dataset.requests(number), len(placed), *load, self._seed)
                outcomes, lag = await _gather(generators, shares, f"Load {number + 1} of {len(loads)}")
                self.points.append(summarize(outcomes, *load, self._slo, lag))
                self._warn(self.points[-1], outcomes)
        finally:
            await asyncio.gather(*(generator.close() for generator in generators), return_exceptions=True)

    def _refuse(self, failure: Sequence[str], node: str) -> NoReturn:
        (kind, words), where = failure, f" from node {node}" if node else ""
        fix = {
            **dict.fromkeys(["HTTP 401", "HTTP 403", "UNAUTHENTICATED"], " Check --api-key."),
            **dict.fromkeys(["HTTP 404", "NOT_FOUND"], " Check --model and --base-url."),
            **dict.fromkeys(["no connection", "broken stream", "UNAVAILABLE"], " Check the server and --base-url."),
        }.get(kind, "")
        if "CERTIFICATE_VERIFY_FAILED" in words:
            fix = " Name its authority with --ssl-ca-certs."
        raise ConfigError(f"A first request to {self._target.url}{where} failed ({kind}): {words.rstrip('.')}.{fix}")

    def _warn(self, point: Point, outcomes: Sequence[Outcome]) -> None:
        """Of all that makes a point mean less than it seems to."""
        completed, examples = [o for o in outcomes if not o.failure], dict(o.failure for o in outcomes if o.failure)
        notes = [
            f"{count} of {len(outcomes)} failed ({kind}): {examples[kind]}" for kind, count in point.failures.items()
        ]
        if any(outcome.output_tokens is None for outcome in completed):
            notes.append("The server sent no usage, so each message counts as one token.")
        elif self._target.sampling.get("ignore_eos") and (n := sum(output_tokens(o) < o.max_tokens for o in completed)):
            notes.append(f"{n} answers were cut short. The context may be too small, or ignore_eos not obeyed.")
        if point.generator_lag_ms > NOTABLE_LAG_MS:
            notes.append(
                f"A generator ran {point.generator_lag_ms:.0f} ms late on average. Raise --generators, or free a core."
            )
        for note in notes:
            log.warning("Load %r: %s", point.load, note)


async def _gather(generators: Sequence[Generator], shares: Sequence[Share], title: str) -> tuple[list[Outcome], float]:
    """All outcomes, and the largest lag."""
    await asyncio.gather(*(generator.prepare(share) for generator, share in zip(generators, shares, strict=True)))
    total = sum(len(share.requests) for share in shares)
    with tqdm(desc=title, total=total, unit="request", leave=False, disable=None) as bar:

        async def follow() -> None:
            while not bar.disable:
                await asyncio.sleep(0.25)
                bar.update(sum([await generator.finished() for generator in generators]) - bar.n)

        follower = asyncio.create_task(follow())
        try:
            results = await asyncio.gather(*(generator.run() for generator in generators))
        finally:
            follower.cancel()
            await asyncio.gather(follower, return_exceptions=True)
    return [outcome for outcomes, _ in results for outcome in outcomes], max(lag for _, lag in results)
