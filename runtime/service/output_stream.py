"""One call's deltas, on their way from the front end's threads to a reader on the event loop."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Sequence
from typing import NoReturn, Self

from hocket.runtime.errors import HocketError, NonFiniteError, RequestError
from hocket.runtime.frontend.batches import name_prompt
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.input_processor import TokenizedRequest
from hocket.runtime.outputs import Delta
from hocket.runtime.service.answer_size import AnswerSize
from hocket.runtime.service.metrics import Metrics

# A reader that falls further behind than this has its requests paused until it reads again.
MAX_UNREAD_DELTAS = 2048
MAX_UNREAD_DELTAS_PER_CHOICE = 16  # on top of MAX_UNREAD_DELTAS
# gRPC accepts one call for each turn of the event loop. Without rests, long turns would keep new requests out.
WOKEN_AT_ONCE = 64
REST_SECONDS = 0.002

ChoiceKey = tuple[int, int]  # the index of a prompt in its call, and the index of one of its choices
IndexedDeltas = list[tuple[int, Delta]]  # each delta with the index of its prompt


class Waker:
    """Wakes the readers that have new deltas, in order and a few at a time.

    A message to a client costs several times as much as a token from the engine. So the engine's tokens go first:
    when the core is busy, clients get fewer and longer messages, and the engine is not held up.
    """

    def __init__(self, frontend: Frontend) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = frontend.lock
        self._due = collections.OrderedDict[OutputStream, None]()

    def schedule(self, outputs: "OutputStream") -> None:
        """The caller holds the front end's lock, and may be on any thread."""
        if not self._due:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._wake_some)
        self._due[outputs] = None

    def _wake_some(self) -> None:
        with self._lock:
            count = min(len(self._due), WOKEN_AT_ONCE)
            woken = [self._due.popitem(last=False)[0] for _ in range(count)]
            for outputs in woken:
                outputs.wake()
            if self._due:  # The pause starts when the readers that were just woken have written.
                self._loop.call_soon(self._loop.call_later, REST_SECONDS, self._wake_some)


class OutputStream:
    """The requests of one call. They run inside a `with` block, and leaving it cancels those that are unfinished.

    Each turn of `async for` gives what has come since the last turn, as at most one delta for each choice. So a reader
    that falls behind gets fewer and longer deltas. A failure is raised as a HocketError.
    """

    def __init__(
        self, frontend: Frontend, requests: Sequence[TokenizedRequest], waker: Waker, metrics: Metrics, arrival: float
    ) -> None:
        self.requests = requests
        self._frontend = frontend
        self._waker = waker
        self._streams = [
            Stream(request, functools.partial(self._receive, prompt_index))
            for prompt_index, request in enumerate(requests)
        ]
        self._num_unfinished = sum(request.params.n for request in requests)
        self._answer_size = AnswerSize(requests)

        self._inbox: collections.deque[tuple[int, Delta | HocketError]] = collections.deque()
        self._max_unread = MAX_UNREAD_DELTAS + MAX_UNREAD_DELTAS_PER_CHOICE * self._num_unfinished
        self._paused = False
        self._woken = False  # since the reader's last turn
        self._waiter: asyncio.Future[None] | None = None

        self._metrics = metrics
        self._arrival = arrival
        self._last_token_at: dict[ChoiceKey, float] = {}
        self._unfinished_outcome = "abort"  # how the metrics count the choices that never finish

    def __enter__(self) -> Self:
        self._frontend.submit(self._streams)
        return self

    def __exit__(self, *exception: object) -> None:
        self._frontend.cancel(self._streams)
        self._streams = []  # They refer back to this object, which would leave both to the cycle collector.
        if self._num_unfinished:
            self._metrics.requests.labels(self._unfinished_outcome).inc(self._num_unfinished)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> IndexedDeltas:
        if not self._num_unfinished:
            raise StopAsyncIteration
        if self._paused:
            self._paused = False
            self._frontend.resume(self._streams)
        while not (self._woken and self._inbox):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        self._woken = False
        return self._read_inbox()

    async def run_to_end(self) -> list[Stream]:
        """Runs requests whose results are only in their finished streams, such as texts to embed."""
        with self:
            async for _ in self:
                pass
            return self._streams

    def wake(self) -> None:
        """Lets the reader take its turn. If it is not waiting for one and is far behind, its requests pause."""
        self._woken = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        elif len(self._inbox) > self._max_unread and not self._paused:
            self._paused = True
            self._frontend.pause(self._streams)

    def _read_inbox(self) -> IndexedDeltas:
        joined: dict[ChoiceKey, Delta] = {}
        num_tokens = 0
        for _ in range(len(self._inbox)):
            prompt_index, output = self._inbox[0]
            if not isinstance(output, Delta):
                if not joined:
                    self._raise(output, prompt_index)
                self._woken = True  # The reader gets the deltas before the error now, and the error next.
                break
            self._inbox.popleft()
            key = (prompt_index, output.index)
            num_tokens += len(output.token_ids)
            if output.finish_reason:
                self._num_unfinished -= 1
                self._metrics.requests.labels(output.finish_reason).inc()
                self._metrics.request_duration.observe(self._last_token_at[key] - self._arrival)
            # The choice moves to the end, so that the last delta still has the request's whole usage.
            earlier = joined.pop(key, None)
            if earlier:
                extend_delta(earlier, output)
            joined[key] = earlier or output
        try:
            self._answer_size.add(num_tokens)
        except RequestError:
            self._unfinished_outcome = "error"
            raise
        return [(prompt_index, delta) for (prompt_index, _), delta in joined.items()]

    def _raise(self, error: HocketError, prompt_index: int) -> NoReturn:
        self._unfinished_outcome = "error"
        is_bundle = bool(self.requests[prompt_index].texts)  # Its index would mean nothing to the caller.
        if isinstance(error, RequestError | NonFiniteError) and not is_bundle:
            name_prompt(error, prompt_index, len(self.requests))
        raise error

    def _receive(self, prompt_index: int, output: Delta | HocketError) -> None:
        """The sink of the streams. It runs on a thread of the front end."""
        if isinstance(output, Delta):
            now = time.monotonic()
            key = (prompt_index, output.index)
            previous = self._last_token_at.get(key)
            self._last_token_at[key] = now
            num_gaps = len(output.token_ids)
            if previous is None:
                self._metrics.time_to_first_token.observe(now - self._arrival)
                previous = now
                num_gaps -= 1
            if num_gaps > 0:
                self._metrics.time_between_tokens.observe(now - previous, num_gaps)
        self._inbox.append((prompt_index, output))
        self._waker.schedule(self)


def extend_delta(delta: Delta, later: Delta) -> None:
    """Adds to `delta` what its choice gained next."""
    delta.text += later.text
    delta.token_ids += later.token_ids
    delta.num_accepted_draft_tokens += later.num_accepted_draft_tokens
    if delta.logprobs and later.logprobs:
        delta.logprobs += later.logprobs  # type: ignore[operator]
    delta.finish_reason = later.finish_reason
    delta.stop_reason = later.stop_reason
    delta.usage = later.usage
