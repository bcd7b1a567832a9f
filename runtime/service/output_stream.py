"""One call's deltas, on their way from the front end's threads to a reader on the event loop."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Self

from hocket.runtime.errors import HocketError, NonFiniteError, RequestError
from hocket.runtime.frontend.batches import name_prompt
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.input_processor import TokenizedRequest
from hocket.runtime.outputs import Delta
from hocket.runtime.service.answer_size import AnswerSize
from hocket.runtime.service.metrics import Metrics

# A reader that is this many deltas behind, and 16 more for each choice, has its requests paused until it reads again.
MOST_UNREAD = 2048
# gRPC accepts one call for each turn of the event loop. Without rests, long turns would keep new requests out.
WOKEN_AT_ONCE, REST_SECONDS = 64, 0.002


class Waker:
    """Wakes, in order, the calls that a delivery has news for.

    A message to a client costs several times what a token does. So deliveries go first: when the core is full, it is
    the messages that become fewer, and the engine is not held up.
    """

    def __init__(self, frontend: Frontend) -> None:
        self._loop, self._lock = asyncio.get_running_loop(), frontend.lock
        self._due = collections.OrderedDict[OutputStream, None]()

    def ring(self, answers: "OutputStream") -> None:
        """Under the front end's lock."""
        if not self._due:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake)
        self._due[answers] = None

    def _wake(self) -> None:
        with self._lock:
            due = [self._due.popitem(last=False)[0] for _ in range(min(len(self._due), WOKEN_AT_ONCE))]
            for answers in due:
                answers.wake()
            if self._due:  # The rest starts when those that were woken have written.
                self._loop.call_soon(self._loop.call_later, REST_SECONDS, self._wake)


class OutputStream:
    """Each turn of `async for` gives what has come since the last: at most one delta for each choice, with the number
    of its prompt. So a reader that falls behind gets fewer and longer deltas. A failure is raised as a HocketError.

    The requests run from `with` on, and leaving it frees those that are unfinished.
    """

    def __init__(
        self, frontend: Frontend, requests: Sequence[TokenizedRequest], waker: Waker, metrics: Metrics, arrival: float
    ) -> None:
        self.requests, self._frontend, self._waker, self._metrics = requests, frontend, waker, metrics
        self._arrival, self._latest = arrival, dict[tuple[int, int], float]()  # when each choice last had a token
        self._streams = [Stream(request, functools.partial(self._sink, at)) for at, request in enumerate(requests)]
        self._unfinished = sum(request.params.n for request in requests)
        self._most_unread, self._paused = MOST_UNREAD + 16 * self._unfinished, False
        self._inbox: collections.deque[tuple[int, Delta | HocketError]] = collections.deque()
        self._waiter: asyncio.Future[None] | None = None
        self._size = AnswerSize(requests)
        self._woken = False  # since the last turn
        self._outcome = "abort"  # of those that never finish

    def __enter__(self) -> Self:
        self._frontend.submit(self._streams)
        return self

    def __exit__(self, *exception: object) -> None:
        self._frontend.cancel(self._streams)
        self._streams = []  # They refer back to this, and would wait for the cycle collector.
        if self._unfinished:
            self._metrics.ended.labels(self._outcome).inc(self._unfinished)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[tuple[int, Delta]]:
        if not self._unfinished:
            raise StopAsyncIteration
        if self._paused:
            self._paused = False
            self._frontend.resume(self._streams)
        while not (self._woken and self._inbox):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        self._woken = False
        joined: dict[tuple[int, int], Delta] = {}
        tokens = 0
        for _ in range(len(self._inbox)):
            prompt, news = self._inbox[0]
            if not isinstance(news, Delta):
                if joined:
                    self._woken = True
                    break
                self._outcome = "error"
                is_bundle = bool(self.requests[prompt].texts)  # Its index would mean nothing to the caller.
                if isinstance(news, RequestError | NonFiniteError) and not is_bundle:
                    name_prompt(news, prompt, len(self.requests))
                raise news
            self._inbox.popleft()
            tokens += len(news.token_ids)
            if news.finish_reason:
                self._unfinished -= 1
                self._metrics.ended.labels(news.finish_reason).inc()
                self._metrics.duration.observe(self._latest[prompt, news.index] - self._arrival)
            # Each moves to the end, so that the last delta still has the request's whole usage.
            earlier = joined.pop((prompt, news.index), None)
            joined[prompt, news.index] = extended(earlier, news) if earlier else news
        try:
            self._size.add(tokens)
        except RequestError:
            self._outcome = "error"
            raise
        return [(prompt, delta) for (prompt, _), delta in joined.items()]

    async def finished(self) -> list[Stream]:
        """Runs requests that have nothing to say before their ends."""
        with self:
            async for _ in self:
                pass
            return self._streams

    def wake(self) -> None:
        self._woken = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        elif len(self._inbox) > self._most_unread and not self._paused:
            self._paused = True
            self._frontend.pause(self._streams)

    def _sink(self, prompt: int, news: Delta | HocketError) -> None:
        if isinstance(news, Delta):
            now, latest = time.monotonic(), self._latest.get(choice := (prompt, news.index))
            self._latest[choice] = now
            if not latest:
                self._metrics.first.observe(now - self._arrival)
            if (gaps := len(news.token_ids) - (not latest)) > 0:
                self._metrics.gap.observe(now - (latest or now), gaps)
        self._inbox.append((prompt, news))
        self._waker.ring(self)


def extended(delta: Delta, later: Delta) -> Delta:
    """Adds to `delta` what its choice gained next, and returns it."""
    delta.text += later.text
    delta.token_ids += later.token_ids
    if delta.logprobs and later.logprobs:
        delta.logprobs += later.logprobs  # type: ignore[operator]
    delta.finish_reason, delta.stop_reason, delta.usage = later.finish_reason, later.stop_reason, later.usage
    return delta
