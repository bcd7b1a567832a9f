"""What the gRPC and HTTP servers share: who may call, what is let in, and whether the engine would serve it."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, TypeVar

from prometheus_client import generate_latest

from hocket.runtime.errors import EngineError, OverloadedError, RequestError
from hocket.runtime.frontend.batches import checking_order, naming_prompt
from hocket.runtime.frontend.bundles import Task
from hocket.runtime.frontend.callers import Caller, authenticate
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.grammar.framing import asked_framing
from hocket.runtime.frontend.input_processor import MAX_COPIED_IDS, Prompt, TokenizedRequest
from hocket.runtime.options import ServerOptions
from hocket.runtime.service.metrics import Metrics
from hocket.runtime.service.output_stream import OutputStream, Waker
from hocket.runtime.service.pools import Job, in_pool, in_pool_if_large

MAX_REQUEST_BYTES = 32 * 2**20
MAX_TEXTS = 8192  # to embed or to rerank, in one call
S = TypeVar("S", bound=Sized)
T = TypeVar("T")


class UnknownModel(RequestError):
    """The request names a model that is not the served one."""


async def decoded(decode: Callable[[S], T], content: S) -> T:
    """Work on a large request would hold up the streams, so it goes to a thread."""
    return await in_pool_if_large(Job.PARSE, len(content), functools.partial(decode, content))


class Service:
    """Lives on the running event loop."""

    def __init__(
        self,
        frontend: Frontend,
        model_name: str,
        api_keys: Sequence[str] = (),
        max_queued: int = ServerOptions.max_queued_requests,
    ) -> None:
        self.frontend, self.model_name, self.max_model_len = frontend, model_name, frontend.max_model_len
        self._draining, self._watchers, loop = False, list[Callable[[], object]](), asyncio.get_running_loop()
        self._api_keys, self._waker, self._metrics = api_keys, Waker(frontend), Metrics(frontend, model_name)
        self._most = sum(replica.rows for replica in frontend.replicas) + max_queued
        self._arriving = 0  # calls that are being checked

        def changed() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._tell)

        frontend.watch(changed)

    @property
    def healthy(self) -> bool:
        return self.frontend.healthy and not self._draining

    def watch(self, watcher: Callable[[], object]) -> None:
        """It is called on the loop, whenever `healthy` or the front end's `failure` may have changed."""
        self._watchers.append(watcher)

    async def drain(self) -> None:
        """Refuses new requests from now on, and returns when the engine has no more to do."""
        self._draining = True
        self._tell()
        while self.frontend.load or self._arriving:
            await asyncio.sleep(0.05)

    def authenticate(self, authorization: str | None) -> Caller | None:
        """None if the call's `authorization` header holds none of the server's keys."""
        return authenticate(self._api_keys, authorization)

    def check_model(self, model: str | None) -> None:
        """A request need not name it."""
        if model and model != self.model_name:
            raise UnknownModel(f"This server's only model is {self.model_name}.")

    async def accept(
        self, prompts: Sequence[Prompt], given: Mapping[str, Any], caller: Caller, size: int
    ) -> OutputStream:
        """`given` has arguments of SamplingParams, and `size` is the request's, in bytes.

        Enter the result before the next `await`.
        """
        has_calls = any((framing := asked_framing(prompt)) and framing.calls for prompt in prompts)
        job = Job.COMPILE if given.get("structured_outputs") or has_calls else Job.CHECK
        return await self._admit(job, size, lambda: self._check(prompts, given, caller))

    async def embed(self, prompts: Sequence[Prompt], truncate: int | None, size: int) -> list[Stream]:
        """The finished bundles."""
        answers = await self._admit(Job.CHECK, size, lambda: self._bundle("embed", prompts, truncate))
        return await answers.finished()

    async def score(self, query: str, documents: Sequence[str], truncate: int | None, size: int) -> list[Stream]:
        repeated_query = len(query) * len(documents)
        if repeated_query > MAX_REQUEST_BYTES:
            raise RequestError(f"The characters of query times the documents may be at most {MAX_REQUEST_BYTES}.")
        pairs = [(query, document) for document in documents[: MAX_TEXTS + 1]]
        answers = await self._admit(Job.CHECK, size + repeated_query, lambda: self._bundle("rerank", pairs, truncate))
        return await answers.finished()

    async def expert_load(self) -> dict[int, list[int]]:
        """The workers are asked one question at a time. A call that is cancelled before its turn asks nothing."""
        return await in_pool(Job.ASK_WORKERS, 0, self.frontend.expert_load)

    async def _admit(self, job: Job, size: int, check: Callable[[], list[TokenizedRequest]]) -> OutputStream:
        if self._draining:
            raise EngineError("The server is shutting down.")
        arrival = time.monotonic()
        self._need_room(1, self._arriving)
        self._arriving += 1
        try:
            requests = await in_pool(job, size, check)
        finally:
            self._arriving -= 1
        self._need_room(sum(request.params.n for request in requests))
        return OutputStream(self.frontend, requests, self._waker, self._metrics, arrival)

    def metrics(self) -> bytes:
        """In Prometheus' text format."""
        return generate_latest(self._metrics.registry)

    def _tell(self) -> None:
        for watcher in self._watchers:
            watcher()

    def _check(self, prompts: Sequence[Prompt], given: Mapping[str, Any], caller: Caller) -> list[TokenizedRequest]:
        params = self.frontend.sampling_params(**given)
        requests: dict[int, TokenizedRequest] = {}
        grammar = None
        copied = 0
        for index in checking_order(prompts, self.max_model_len):
            with naming_prompt(index, len(prompts)):
                request = self.frontend.accept(prompts[index], params, grammar=grammar, caller=caller)
            requests[index] = request
            grammar = request.grammar
            copied += request.copied_ids
            if copied > MAX_COPIED_IDS:
                raise RequestError(f"n times the ids in all the prompts may be at most {MAX_COPIED_IDS}. Send fewer.")
        return [requests[index] for index in range(len(prompts))]

    def _bundle(self, task: Task, inputs: Sequence[Any], truncate: int | None) -> list[TokenizedRequest]:
        if not 0 < len(inputs) <= MAX_TEXTS:
            raise RequestError(f"Send from 1 to {MAX_TEXTS} {'documents' if task == 'rerank' else 'texts as input'}.")
        return list(self.frontend.bundles(task, inputs, truncate))

    def _need_room(self, choices: int, arriving: int = 0) -> None:
        """A call that is larger than this one counts as no larger, so a few large calls cannot keep small ones out."""
        if choices > self._most:
            raise RequestError(f"n times the number of prompts may be at most {self._most} (--max-queued-requests).")
        room = self._most - arriving - choices
        if self.frontend.load > room and self.frontend.load_up_to(choices) > room:
            self._metrics.ended.labels("overloaded").inc(choices)
            raise OverloadedError(f"The server holds as many requests as it may, {self._most}. Try again later.")
