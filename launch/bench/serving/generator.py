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

from hocket.launch.bench.serving.exchange import Answer, Failed, Outcome, Request, Sender, Target

# Each sender imports a large library, so only the one for the URL's scheme is loaded.
_SENDERS = {"grpc": "grpc_sender:GrpcSender", "http": "openai_sender:OpenAiSender"}
_LAG_PROBE_SECONDS = 0.02
_CONNECT_SECONDS = 30
_MAX_MESSAGE_LEN = 300
_NOT_SENT = ("not sent", "An earlier turn of the conversation failed.")


class Share(NamedTuple):
    """One generator's share of a load."""

    requests: list[tuple[float | None, Request]]  # Each has its time, or None to be sent when another has ended.
    concurrency: int  # The generator's limit on requests in flight. A conversation counts as one, until it ends.


def deal(
    requests: Sequence[Request], num_generators: int, rate: float | None, concurrency: int | None, seed: int
) -> list[Share]:
    """Divides a load's requests and its limit on concurrency among the generators.

    The arrival times are sampled once, so that the server sees one Poisson process however many generators there are.
    """
    num_slots = concurrency or len(requests)
    # Slots go to the generators in turn, and requests go to the slots in turn.
    shares = [
        Share(requests=[], concurrency=len(range(index, num_slots, num_generators))) for index in range(num_generators)
    ]
    is_closed_loop = bool(concurrency) and not rate
    rng = random.Random(seed)
    due = 0.0
    for index, request in enumerate(requests):
        slot = index % num_slots
        shares[slot % num_generators].requests.append((None if is_closed_loop else due, request))
        if rate:
            due += rng.expovariate(rate)
    return shares


def _next_turn(request: Request, answer: Answer) -> Request:
    """Returns the request that continues a conversation: the last prompt, its answer, and the next input."""
    turn, *later_turns = request.later_turns
    ((form, history),) = request.prompt.items()
    reply = [{"role": "assistant", "content": answer.text}] if form == "messages" else answer.token_ids
    prompt = {form: [*history, *reply, *turn.prompt[form]]}
    return Request(prompt=prompt, max_tokens=turn.max_tokens, later_turns=tuple(later_turns))


class Generator:
    """Sends requests from one process. Its methods are all coroutines, so that a Ray actor can stand in for it."""

    async def connect(self, target: Target) -> tuple[str, str]:
        """Returns the engine's name, and the model's."""
        # Each HTTP request in flight takes a file descriptor.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

        self._target = target
        self._num_finished = 0
        protocol = "grpc" if target.url.startswith("grpc") else "http"
        sender_class = pkgutil.resolve_name(f"{__package__}.{_SENDERS[protocol]}")
        sender: Sender = sender_class(target)
        self._sender = sender
        try:
            async with asyncio.timeout(min(_CONNECT_SECONDS, target.timeout)):
                return await sender.identify()
        except (Failed, TimeoutError) as error:
            raise Failed(*self._describe_failure(error)) from None

    async def prepare(self, share: Share) -> None:
        """Takes the next load. This is apart from `run`, so that generators start together whatever their shares."""
        self._share = share
        self._num_finished = 0

    async def run(self) -> tuple[list[Outcome], float]:
        """Sends the share. Returns the outcomes, and the mean seconds by which this process was late for a timer."""
        free_slots = asyncio.Semaphore(self._share.concurrency)
        outcomes: list[Outcome] = []
        lags = [0.0]
        start = time.perf_counter()

        def clock() -> float:
            return time.perf_counter() - start

        async def send(request: Request, outcome: Outcome, answer: Answer | None) -> None:
            outcomes.append(outcome)
            try:
                async with asyncio.timeout(self._target.timeout):
                    await self._sender.send(request, outcome, clock, answer)
            except (Failed, TimeoutError) as error:
                outcome.failure = self._describe_failure(error)
            outcome.end = clock()
            self._num_finished += 1

        async def converse(request: Request, due: float) -> None:
            """Sends a request, and each of its later turns as soon as the answer before it has ended."""
            outcome = Outcome(due=due, max_tokens=request.max_tokens)
            while True:
                answer = Answer()
                await send(request, outcome, answer if request.later_turns else None)
                if outcome.failure or not request.later_turns:
                    break
                request = _next_turn(request, answer)
                outcome = Outcome(due=clock(), max_tokens=request.max_tokens, turn=outcome.turn + 1)

            # The turns after a failed one count as failures, or else giving up early would improve the results.
            now = clock()
            for turn, unsent in enumerate(request.later_turns, start=outcome.turn + 1):
                outcomes.append(Outcome(due=now, max_tokens=unsent.max_tokens, end=now, failure=_NOT_SENT, turn=turn))
                self._num_finished += 1
            free_slots.release()

        async def probe_lag() -> None:
            while True:
                expected = clock() + _LAG_PROBE_SECONDS
                await asyncio.sleep(_LAG_PROBE_SECONDS)
                lags.append(max(0, clock() - expected))

        lag_probe = asyncio.create_task(probe_lag())
        async with asyncio.TaskGroup() as sending:
            for due, request in self._share.requests:
                while due and clock() < due:  # A timer may fire a little early.
                    await asyncio.sleep(due - clock())
                await free_slots.acquire()
                sending.create_task(converse(request, due=clock() if due is None else due))
        lag_probe.cancel()
        return outcomes, statistics.fmean(lags)

    async def finished(self) -> int:
        """The number of this load's requests that have ended."""
        return self._num_finished

    async def close(self) -> None:
        if hasattr(self, "_sender"):
            await self._sender.close()

    def _describe_failure(self, error: Exception) -> tuple[str, str]:
        kind, message = error.args if isinstance(error, Failed) else ("timeout", "The answer did not finish in time.")
        if key := self._target.api_key:  # Some servers repeat a key that they refuse.
            message = message.replace(key, "[the API key]")
        return kind, " ".join(message.split())[:_MAX_MESSAGE_LEN]
