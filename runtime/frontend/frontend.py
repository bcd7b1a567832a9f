"""The users' side of the engine: sends requests to replicas, and hands their tokens to whoever waits for them.

It holds every request's tokens. So a request can leave a replica at any moment, because that has failed or because its
reader is slow, and go on later from its last token.
"""

import collections
import itertools
import logging
import operator
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hocket.runtime.errors import EngineError, HocketError, NonFiniteError
from hocket.runtime.frontend.bundles import Bundler
from hocket.runtime.frontend.choice import Choice, Stream
from hocket.runtime.frontend.grammar.masks import advance_grammars
from hocket.runtime.frontend.input_processor import InputProcessor
from hocket.runtime.frontend.replica import Outbox, Replica
from hocket.runtime.frontend.router import Router
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.checkpoint import Checkpoint
from hocket.runtime.options import EngineOptions
from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.frontend_messages import (
    Cancel,
    ControllerHeartbeat,
    Masks,
    NewRequest,
    Outputs,
    Ready,
    Stats,
    Submit,
)
from hocket.runtime.protocol.inputs import ExtraKey
from hocket.runtime.protocol.worker_messages import ControlCall, ControlReply, Failure
from hocket.runtime.sampling_params import SamplingParams

log = logging.getLogger("hocket")
CONTROL_SECONDS = 600  # A control call waits behind the steps in flight, which can take minutes on CPUs.
RESTART_POLL_SECONDS = 0.25  # It is shorter than any pause between two restarts.


class Frontend:
    """Safe to use from any thread. For each start of a replica, one thread calls `connect`, `read` and `lose`."""

    def __init__(
        self, options: EngineOptions, checkpoint: Checkpoint, text: Tokenizer | None, readies: Sequence[Ready]
    ) -> None:
        self.options, self.checkpoint, self.text, self.ready = options, checkpoint, text, readies[0]
        self.max_model_len = min(ready.plan.max_model_len for ready in readies)
        self._intake = InputProcessor(checkpoint, text, self.max_model_len, self.ready.plan.step_tokens)
        self.accept = self._intake.accept
        self.bundles = Bundler(checkpoint.shape, text, self.ready.plan).bundles
        self.replicas = [Replica(index, ready) for index, ready in enumerate(readies)]
        self.failure: str | None = None  # why it has ended for good
        self.load = 0  # choices that are unfinished and not paused
        self._group_loads: dict[int, int] = {}  # the same, by group
        self._held: dict[Stream, None] = {}  # those of them that no replica can take yet, oldest first
        self._router = Router(options.page_size) if len(readies) > 1 else None
        self._paused: set[Stream] = set()
        self._control_replies: dict[int, queue.SimpleQueue[ControlReply | str]] = {}
        self._watchers: list[Callable[[], None]] = []
        self._outage: threading.Timer | None = None
        self._groups = itertools.count()
        self._ids, self.lock = itertools.count(), threading.RLock()

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.outbox]

    @property
    def healthy(self) -> bool:
        return bool(self.serving)

    @property
    def held(self) -> int:
        with self.lock:
            return self.load - sum(len(replica.choices) for replica in self.replicas)

    @property
    def stats(self) -> Stats:
        return Stats.total([replica.stats for replica in self.replicas])

    def watch(self, watcher: Callable[[], None]) -> None:
        """It is called now, and whenever `healthy` or `failure` may have changed."""
        with self.lock:
            self._watchers.append(watcher)
            watcher()

    def sampling_params(self, **given: Any) -> SamplingParams:
        """What is not given comes from the checkpoint's generation_config.json."""
        defaults = self.checkpoint.sampling_defaults
        if given.get("max_tokens") is None and "max_tokens" in defaults:  # The servers pass None for no limit given.
            given["max_tokens"] = max(defaults["max_tokens"], given.get("min_tokens", 0))
        return SamplingParams(**defaults | given)

    def load_up_to(self, choices: int) -> int:
        """`load`, with each group counted as at most that many choices."""
        with self.lock:
            if choices == 1:
                return len(self._group_loads)
            return sum(min(load, choices) for load in self._group_loads.values())

    def submit(self, streams: Sequence[Stream], group: int | None = None) -> int:
        """The streams form a new group, unless they join one. Groups take turns in the engine. Returns the group."""
        group = next(self._groups) if group is None else group
        made = [{index: Choice(s, index, self.text) for index in range(s.request.params.n)} for s in streams]
        with self.lock:
            if self.failure:
                raise EngineError(self.failure)
            for stream, choices in zip(streams, made, strict=True):
                stream.number, stream.choices = next(self._ids), choices
                stream.group = group
                self._add_load(stream, len(choices))
            self._place(streams)
        return group

    def cancel(self, streams: Iterable[Stream]) -> None:
        """Frees whatever of these still runs or waits."""
        with self.lock:
            self.pause(streams := [stream for stream in streams if stream.choices])
            self._paused.difference_update(streams)
            for stream in streams:
                stream.choices = {}

    def pause(self, streams: Iterable[Stream]) -> None:
        """Takes them off their replicas, rows and pages and all, until `resume`."""
        with self.lock:
            leaving: dict[int, list[int]] = collections.defaultdict(list)
            for stream in streams:
                if stream.choices and stream not in self._paused:
                    self._paused.add(stream)
                    self._held.pop(stream, None)
                    self._add_load(stream, -len(stream.choices))
                    if stream.replica is not None:
                        leaving[stream.replica] += [choice.id for choice in stream.choices.values()]
                        stream.replica = None
            for index, ids in leaving.items():
                for request_id in ids:
                    del self.replicas[index].choices[request_id]
                self.replicas[index].send(Cancel(ids))

    def resume(self, streams: Iterable[Stream]) -> None:
        with self.lock:
            self._paused.difference_update(streams := [stream for stream in streams if stream in self._paused])
            for stream in streams:
                self._add_load(stream, len(stream.choices))
            self._place(streams)

    def control(
        self, operation: str, arguments: dict[str, Any] | None = None, timeout: float = CONTROL_SECONDS
    ) -> list[Any]:
        """Runs an operation of `workers/control.py` on every rank of the serving replicas, and returns the results.

        After `timeout` seconds the call fails, although ranks that are only late will still run the operation.
        """
        deadline = time.monotonic() + timeout
        call = ControlCall(id=next(self._ids), operation=operation, arguments=arguments or {})
        with self.lock:
            serving = self.serving
            if not serving:
                raise EngineError(self.failure or "No replica is serving.")
            replies = self._control_replies[call.id] = queue.SimpleQueue()
            for replica in serving:
                replica.send(call)
        results: list[Any] = []
        try:
            while len(results) < len(serving) * self.ready.parallel.ranks:
                reply = replies.get(timeout=max(0, deadline - time.monotonic()))
                if isinstance(reply, str):
                    raise EngineError(reply)
                if reply.error:
                    raise reply.error.error()
                results.append(reply.result)
        except queue.Empty:
            raise EngineError(f"The workers did not answer {operation} within {timeout:g} s.") from None
        finally:
            with self.lock:
                del self._control_replies[call.id]
        return results

    def expert_load(self) -> dict[int, list[int]]:
        """By layer: how many tokens each expert has been given, by the serving replicas since their starts."""
        total: dict[int, list[int]] = {}
        for layers in self.control("get_expert_load"):
            for layer, counts in layers.items():
                total[layer] = list(map(operator.add, total[layer], counts)) if layer in total else counts
        return dict(sorted(total.items()))

    def close(self, reason: str = "The engine is closed.") -> None:
        with self.lock:
            if self.failure:
                return
            self.failure = reason
            running = [choice.stream for replica in self.replicas for choice in replica.choices.values()]
            self._fail(list(dict.fromkeys([*running, *self._held, *self._paused])), EngineError(reason))
            for replica in self.replicas:
                self._disconnect(replica, reason)
            self._changed()
        self._intake.close()

    def connect(self, replica: Replica, channel: Channel, ready: Ready) -> None:
        with self.lock:
            if self.failure:
                return channel.hang_up()
            replica.ready, replica.outbox, replica.used_bytes = ready, Outbox(channel), [0] * len(ready.workers)
            replica.pages = ready.plan.cache_tokens // self.options.page_size * ready.parallel.dp_size
            replica.restart_progress_at = None
            replica.restarts += bool(replica.last_failure)
            if self._router:
                on_hosts = ready.plan.host_tokens // self.options.page_size * ready.parallel.dp_size
                self._router.reset(replica.index, (replica.pages + on_hosts) * ready.plan.prefix_caching)
            self._place(list(self._held))
            self._changed()

    def read(self, replica: Replica, channel: Channel) -> str:
        """Delivers what a replica says, until it fails. Returns why it did."""
        timeout = self.options.silence_seconds
        channel.limit_silence(timeout + self.options.beat_seconds)
        try:
            for messages in channel.batches():
                with self.lock:
                    self._deliver(replica, [message for message in messages if isinstance(message, Outputs)])
                for message in messages:
                    match message:
                        case ControllerHeartbeat():
                            replica.used_bytes = message.used_bytes
                        case ControlReply() if replies := self._control_replies.get(message.id):
                            replies.put(message)
                        case Failure():
                            return message.message
            return "The controller died."
        except TimeoutError:
            return f"The controller was silent for over {timeout:g} s (--step-timeout): it is stuck or cut off."

    def lose(self, replica: Replica, reason: str) -> None:
        """Its requests go on elsewhere, or wait for a replica."""
        with self.lock:
            if not self.options.recovery_timeout:
                return self.close(reason)
            self._disconnect(replica, reason)
            streams = [choice.stream for choice in replica.choices.values()]
            running = replica.likely_running()
            replica.choices, replica.suspect = {}, None
            for stream in streams:
                stream.replica = None
            guilty = [stream for stream in running if stream.crash_record.strike(stream.progress)]
            # The request may well be valid, and only have been unlucky. So its client is told to try again.
            self._fail(guilty, EngineError(f"Replicas failed again and again while running this request: {reason}"))
            self._place([stream for stream in dict.fromkeys([*streams, *self._held]) if stream.choices])
            self._changed()

    def _add_load(self, stream: Stream, choices: int) -> None:
        self.load += choices
        if group_load := self._group_loads.pop(stream.group, 0) + choices:
            self._group_loads[stream.group] = group_load

    def _place(self, streams: Iterable[Stream]) -> None:
        serving = self.serving
        news: dict[Replica, list[list[NewRequest]]] = collections.defaultdict(list)
        for stream in streams:
            suspect = stream.crash_record.holds(stream.progress)
            if not (loads := {r.index: len(r.choices) for r in serving if not (suspect and r.suspect)}):
                self._held[stream] = None
                continue
            self._held.pop(stream, None)
            request = stream.request
            stream.replica = self._router.route(request.token_ids, loads, request.extra_keys) if self._router else 0
            replica = self.replicas[stream.replica]
            replica.suspect = stream if suspect else replica.suspect
            news[replica].append([choice.restart(next(self._ids)) for choice in stream.choices.values()])
            for choice in stream.choices.values():
                replica.choices[choice.id] = choice
        for replica, prompts in news.items():
            replica.send(Submit.of(prompts))

    def _deliver(self, replica: Replica, steps: list[Outputs]) -> None:
        """One delta for each choice, however many steps there are. So a reader that falls behind gets quicker."""
        stopped, constrained, (gained, finished) = [], [], replica.take(steps)
        for request_id, tokens in gained.items():
            if choice := replica.choices.get(request_id):
                delta = choice.advance(tokens, finished.get(request_id))
                if delta.finish_reason:
                    del replica.choices[request_id], choice.stream.choices[choice.index]
                    self._add_load(choice.stream, -1)
                    stopped += [] if request_id in finished else [request_id]
                elif choice.grammar:  # It has gained one token: the next needs a mask.
                    constrained.append((choice, choice.grammar))
                choice.stream.sink(delta)
        if stopped:
            replica.send(Cancel(stopped))
        if constrained:
            advance_grammars([(grammar, choice.answer[-1]) for choice, grammar in constrained])
            for choice, grammar in constrained:
                if error := grammar.error:
                    self._fail([choice.stream], error)
            replica.send(Masks({choice.id: grammar.mask for choice, grammar in constrained}))
        for outputs in steps:
            for request_id in outputs.non_finite:
                self._retry_or_fail(replica, request_id)
        # Its end, a cancellation and its progress all come by here.
        if (s := replica.suspect) and not (
            s.choices and s.replica == replica.index and s.crash_record.holds(s.progress)
        ):
            replica.suspect = None
            self._place(list(self._held))

    def _retry_or_fail(self, replica: Replica, request_id: int) -> None:
        """The NaN may have come from another request's pages. So the choice runs once more, and shares none."""
        choice = replica.choices.get(request_id)
        if choice is None:
            return
        if choice.extra_keys == choice.stream.request.extra_keys:
            choice.extra_keys += (ExtraKey(first_token=0, digest=secrets.token_bytes(32)),)
            del replica.choices[request_id]
            choice.scores.clear()  # They are those of the token that failed.
            replica.send(Submit.of([[choice.restart(next(self._ids))]]))
            replica.choices[choice.id] = choice
            return
        error = NonFiniteError.in_dtype(replica.ready.plan.dtype)
        log.error("A request failed on replica %d. %s", replica.index, error)
        self._fail([choice.stream], error)

    def _fail(self, streams: Sequence[Stream], error: HocketError) -> None:
        self.cancel(streams := [stream for stream in streams if stream.choices])
        for stream in streams:
            stream.sink(error)

    def _disconnect(self, replica: Replica, reason: str) -> None:
        if replica.outbox:
            replica.outbox.close()
        replica.outbox, replica.stats, replica.last_failure = None, Stats(), reason
        for replies in self._control_replies.values():
            replies.put(reason)

    def _changed(self) -> None:
        if self._outage:
            self._outage.cancel()
        if not self.healthy and not self.failure:
            self._give_up_after(self.options.recovery_timeout)
        for watcher in self._watchers:
            watcher()

    def _give_up_after(self, seconds: float) -> None:
        self._outage = threading.Timer(seconds, self._give_up)
        self._outage.daemon = True
        self._outage.start()

    def _give_up(self) -> None:
        """A restart that is under way, and still makes progress, may finish first."""
        seconds, reason = self.options.recovery_timeout, self.replicas[0].last_failure
        with self.lock:
            if self.healthy or self.failure or self._outage is not threading.current_thread():
                return
            progress_times = filter(None, (replica.restart_progress_at for replica in self.replicas))
            if any(time.monotonic() - progress_at < seconds for progress_at in progress_times):
                self._give_up_after(RESTART_POLL_SECONDS)
            else:
                self.close(f"No replica came back in {seconds:g} s (--recovery-timeout). {reason}")
