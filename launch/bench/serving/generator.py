"""A load generator: sends its share of the requests, each when it is due, and times the answers."""

import asyncio
import contextlib
import pkgutil
import random
import resource
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from hocket.launch.bench.serving.exchange import Failed, Outcome, Request, Sender, Target

_SENDERS = {"grpc": "grpc_sender:GrpcSender", "http": "openai_sender:OpenAiSender"}  # each imports a large library
_TICK_SECONDS = 0.02


class Share(NamedTuple):
    requests: list[tuple[float | None, Request]]  # each with its time; None for as soon as there is room
    room: int  # for this many at once


def deal(
    requests: Sequence[Request], generators: int, rate: float | None, concurrency: int | None, seed: int
) -> list[Share]:
    """Arrivals are drawn once, so that the server sees one Poisson process however many generators there are."""
    room, gaps, due = concurrency or len(requests), random.Random(seed), 0.0
    shares = [Share([], len(range(number, room, generators))) for number in range(generators)]
    for number, request in enumerate(requests):
        shares[number % room % generators].requests.append((due if rate or not concurrency else None, request))
        due += gaps.expovariate(rate) if rate else 0
    return shares


class Generator:
    """Its methods are all coroutines, so that a Ray actor can stand in for it."""

    async def connect(self, target: Target) -> tuple[str, str]:
        """The engine's name, and the model's."""
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):  # Each HTTP request in flight has a socket.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._target, self._finished = target, 0
        sender: Sender = pkgutil.resolve_name(f"{__package__}.{_SENDERS[target.url[:4]]}")(target)
        self._sender = sender
        try:
            async with asyncio.timeout(min(30, target.timeout)):
                return await sender.identify()
        except (Failed, TimeoutError) as error:
            raise Failed(*self._failure(error)) from None

    async def prepare(self, share: Share) -> None:
        """Apart from `run`, so that generators start together however long their shares take to arrive."""
        self._share, self._finished = share, 0

    async def run(self) -> tuple[list[Outcome], float]:
        """Also gives the mean of the seconds by which this process was late for a timer."""
        room, start, outcomes, lags = asyncio.Semaphore(self._share.room), time.perf_counter(), [], [0.0]

        def clock() -> float:
            return time.perf_counter() - start

        async def send(request: Request, outcome: Outcome) -> None:
            try:
                async with asyncio.timeout(self._target.timeout):
                    await self._sender.send(request, outcome, clock)
            except (Failed, TimeoutError) as error:
                outcome.failure = self._failure(error)
            outcome.end = clock()
            self._finished += 1
            room.release()

        async def tick() -> None:
            while True:
                expected = clock() + _TICK_SECONDS
                await asyncio.sleep(_TICK_SECONDS)
                lags.append(max(0, clock() - expected))

        ticker = asyncio.create_task(tick())
        async with asyncio.TaskGroup() as sending:
            for due, request in self._share.requests:
                while due and (early := due - clock()) > 0:
                    await asyncio.sleep(early)
                await room.acquire()
                outcomes.append(Outcome(clock() if due is None else due, request.max_tokens))
                sending.create_task(send(request, outcomes[-1]))
        ticker.cancel()
        return outcomes, statistics.fmean(lags)

    async def finished(self) -> int:
        return self._finished

    async def close(self) -> None:
        if hasattr(self, "_sender"):
            await self._sender.close()

    def _failure(self, error: Exception) -> tuple[str, str]:
        kind, words = error.args if isinstance(error, Failed) else ("timeout", "The answer did not finish in time.")
        if key := self._target.api_key:  # Some servers repeat a key that they refuse.
            words = words.replace(key, "[the API key]")
        return kind, " ".join(words.split())[:300]
