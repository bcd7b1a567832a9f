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
    """Decodes a request. A large one would hold up all streams, so it is decoded in a thread."""
    return await in_pool_if_large(Job.PARSE, len(content), functools.partial(decode, content))


class Service:
    """The front end as the servers see it. Make it and use it on the running event loop."""

    def __init__(
        self,
        frontend: Frontend,
        model_name: str,
        api_keys: Sequence[str] = (),
        max_queued: int = ServerOptions.max_queued_requests,
        other_names: Sequence[str] = (),
    ) -> None:
        self.frontend = frontend
        self.model_name = model_name
        self.model_names = (model_name, *other_names)  # Requests may give any of these.
        self.max_model_len = frontend.max_model_len
        self._api_keys = api_keys
        self._waker = Waker(frontend)
        self._metrics = Metrics(frontend, model_name)
        self._max_choices = sum(replica.num_slots for replica in frontend.replicas) + max_queued
        self._num_arriving = 0  # calls that are being checked
        self._draining = False
        self._watchers: list[Callable[[], object]] = []
        loop = asyncio.get_running_loop()

        def on_change() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._notify_watchers)

        frontend.watch(on_change)

    @property
    def healthy(self) -> bool:
        return self.frontend.healthy and not self._draining

    def watch(self, watcher: Callable[[], object]) -> None:
        """Calls `watcher` on the loop, whenever `healthy` or the front end's `failure` may have changed."""
        self._watchers.append(watcher)

    async def drain(self) -> None:
        """Refuses new requests from now on, and returns when the engine has no more to do."""
        self._draining = True
        self._notify_watchers()
        while self.frontend.load or self._num_arriving:
            await asyncio.sleep(0.05)

    def authenticate(self, authorization: str | None) -> Caller | None:
        """Returns None if the call's `authorization` header holds none of the server's keys."""
        return authenticate(self._api_keys, authorization)

    def check_model(self, model: str | None) -> None:
        """Refuses a request for another model. A request may also name no model."""
        if model and model not in self.model_names:
            raise UnknownModel(f"This server's only model is {self.model_name}.")

    async def accept(
        self, prompts: Sequence[Prompt], sampling_args: Mapping[str, Any], caller: Caller, size: int
    ) -> OutputStream:
        """Checks a call to generate. Enter the result before the next `await`, or other calls may take its room.

        `sampling_args` holds arguments of SamplingParams, and `size` is the request's size in bytes.
        """
        has_grammar = sampling_args.get("structured_outputs") or any(map(_constrains_tool_calls, prompts))
        job = Job.COMPILE if has_grammar else Job.CHECK
        return await self._admit(job, size, lambda: self._tokenize(prompts, sampling_args, caller))

    async def embed(self, prompts: Sequence[Prompt], truncate: int | None, size: int) -> list[Stream]:
        """Embeds the prompts, and returns their finished bundles."""
        outputs = await self._admit(Job.CHECK, size, lambda: self._bundle("embed", prompts, truncate))
        return await outputs.run_to_end()

    async def score(self, query: str, documents: Sequence[str], truncate: int | None, size: int) -> list[Stream]:
        """Scores each document against the query, and returns their finished bundles."""
        query_characters = len(query) * len(documents)
        if query_characters > MAX_REQUEST_BYTES:
            raise RequestError(f"The characters of query times the documents may be at most {MAX_REQUEST_BYTES}.")
        pairs = [(query, document) for document in documents[: MAX_TEXTS + 1]]  # One too many is enough to refuse.
        return await self.score_pairs(pairs, truncate, size + query_characters)

    async def score_pairs(self, pairs: Sequence[tuple[str, str]], truncate: int | None, size: int) -> list[Stream]:
        """Scores each pair of a query and a document, and returns their finished bundles."""
        outputs = await self._admit(Job.CHECK, size, lambda: self._bundle("rerank", pairs, truncate))
        return await outputs.run_to_end()

    async def expert_load(self) -> dict[int, list[int]]:
        """The workers are asked one question at a time. A call that is cancelled before its turn asks nothing."""
        return await in_pool(Job.ASK_WORKERS, 0, self.frontend.expert_load)

    def metrics(self) -> bytes:
        """Returns all metrics in Prometheus' text format."""
        return generate_latest(self._metrics.registry)

    async def _admit(self, job: Job, size: int, tokenize: Callable[[], list[TokenizedRequest]]) -> OutputStream:
        """Looks for room twice: before the work of tokenizing, and after it, when the number of choices is known."""
        if self._draining:
            raise EngineError("The server is shutting down.")
        arrival = time.monotonic()
        self._check_room(1, num_arriving=self._num_arriving)
        self._num_arriving += 1
        try:
            requests = await in_pool(job, size, tokenize)
        finally:
            self._num_arriving -= 1
        self._check_room(sum(request.params.n for request in requests))
        return OutputStream(self.frontend, requests, self._waker, self._metrics, arrival)

    def _notify_watchers(self) -> None:
        for watcher in self._watchers:
            watcher()

    def _tokenize(
        self, prompts: Sequence[Prompt], sampling_args: Mapping[str, Any], caller: Caller
    ) -> list[TokenizedRequest]:
        params = self.frontend.sampling_params(**sampling_args)
        requests: dict[int, TokenizedRequest] = {}
        grammar = None  # The prompts share their constraint, so it is read only once.
        copied_ids = 0
        for index in checking_order(prompts, self.max_model_len):
            with naming_prompt(index, len(prompts)):
                request = self.frontend.input_processor.accept(prompts[index], params, grammar=grammar, caller=caller)
            requests[index] = request
            grammar = request.grammar
            copied_ids += request.copied_ids
            if copied_ids > MAX_COPIED_IDS:
                raise RequestError(f"n times the ids in all the prompts may be at most {MAX_COPIED_IDS}. Send fewer.")
        return [requests[index] for index in range(len(prompts))]

    def _bundle(self, task: Task, inputs: Sequence[Any], truncate: int | None) -> list[TokenizedRequest]:
        if not 0 < len(inputs) <= MAX_TEXTS:
            what = "documents" if task == "rerank" else "texts as input"
            raise RequestError(f"Send from 1 to {MAX_TEXTS} {what}.")
        return list(self.frontend.bundles(task, inputs, truncate))

    def _check_room(self, num_choices: int, num_arriving: int = 0) -> None:
        """Each running call counts as no larger than the new one, so a few large calls cannot keep small ones out."""
        limit = self._max_choices
        if num_choices > limit:
            raise RequestError(f"n times the number of prompts may be at most {limit} (--max-queued-requests).")
        room = limit - num_arriving - num_choices
        if self.frontend.load > room and self.frontend.load_up_to(num_choices) > room:
            self._metrics.requests.labels("overloaded").inc(num_choices)
            raise OverloadedError(f"The server holds as many requests as it may, {limit}. Try again later.")


def _constrains_tool_calls(prompt: Prompt) -> bool:
    framing = asked_framing(prompt)
    return bool(framing and framing.calls)
