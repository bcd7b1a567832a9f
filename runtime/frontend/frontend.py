"""The users' side of the engine: it sends requests to replicas, and hands their tokens to whoever waits for them.

The front end holds every request's tokens. So a request can leave its replica at any moment, because the replica has
failed or because the request's reader or grammar is slow, and go on later from its last token.

`Frontend` is the way in from other threads. Each job has a class of its own:

- `InputProcessor` and `Bundler` check and tokenize requests.
- `Dispatcher` puts requests on replicas, and takes them off again.
- `OutputProcessor` turns a replica's tokens into deltas.
- `MaskScheduler` computes the grammar masks of constrained requests.
- `Recovery` deals with failed replicas.
- `ControlCalls` runs an operation on all workers.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hocket.runtime.errors import EngineError
from hocket.runtime.frontend.bundles import Bundler
from hocket.runtime.frontend.choice import Choice, Stream
from hocket.runtime.frontend.control_calls import CONTROL_SECONDS, ControlCalls
from hocket.runtime.frontend.dispatcher import Dispatcher
from hocket.runtime.frontend.input_processor import InputProcessor
from hocket.runtime.frontend.link import ControllerLink
from hocket.runtime.frontend.mask_scheduler import MaskScheduler
from hocket.runtime.frontend.output_processor import OutputProcessor
from hocket.runtime.frontend.recovery import Recovery
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.checkpoint import Checkpoint
from hocket.runtime.options import EngineOptions
from hocket.runtime.protocol.frontend_messages import ControllerHeartbeat, Outputs, Ready, Stats
from hocket.runtime.protocol.worker_messages import ControlReply, Failure
from hocket.runtime.sampling_params import SamplingParams


class Frontend:
    """Safe to use from any thread. For each start of a replica, its supervisor calls `connect` and then `read`."""

    def __init__(
        self, options: EngineOptions, checkpoint: Checkpoint, tokenizer: Tokenizer | None, readies: Sequence[Ready]
    ) -> None:
        self.options = options
        self.checkpoint = checkpoint
        self.tokenizer = tokenizer
        self.ready = readies[0]
        # A checkpoint's own drafter is not used if the plan has no room for it.
        self.speculation = checkpoint.speculation if any(ready.plan.drafter for ready in readies) else None
        self.max_model_len = min(ready.plan.max_model_len for ready in readies)
        self.replicas = [Replica(index, ready) for index, ready in enumerate(readies)]
        self.failure: str | None = None  # why the front end has closed for good
        # It guards the state of all requests and replicas. Tokenizing and slow grammar masks run without it.
        self.lock = threading.RLock()

        self.input_processor = InputProcessor(
            checkpoint, tokenizer, self.max_model_len, self.ready.plan.step_tokens, options.seed
        )
        self.bundles = Bundler(checkpoint.shape, tokenizer, self.ready.plan).bundles
        self._dispatcher = Dispatcher(self.replicas, options.page_size)
        self._output_processor = OutputProcessor(self._dispatcher, MaskScheduler(self._dispatcher, self.lock))
        self._recovery = Recovery(self._dispatcher, self.lock, options.recovery_timeout, give_up=self.close)
        self._control_calls = ControlCalls(self.lock)
        self._watchers: list[Callable[[], None]] = []
        self._group_numbers = itertools.count()

    # The state of the engine.

    @property
    def serving(self) -> list[Replica]:
        return self._dispatcher.serving

    @property
    def healthy(self) -> bool:
        return bool(self.serving)

    @property
    def load(self) -> int:
        """The number of choices that are unfinished and not paused."""
        return self._dispatcher.load

    @property
    def held(self) -> int:
        """The number of choices that wait for a replica to take them."""
        with self.lock:
            return self._dispatcher.num_held_choices

    @property
    def stats(self) -> Stats:
        return Stats.total([replica.stats for replica in self.replicas])

    def load_up_to(self, num_choices: int) -> int:
        """Returns `load`, with each group counted as at most `num_choices`."""
        with self.lock:
            return self._dispatcher.load_up_to(num_choices)

    def watch(self, watcher: Callable[[], None]) -> None:
        """Calls `watcher` now, and whenever `healthy` or `failure` may have changed."""
        with self.lock:
            self._watchers.append(watcher)
            watcher()

    # Requests.

    def sampling_params(self, **given: Any) -> SamplingParams:
        """Makes SamplingParams. What is not given comes from the checkpoint's generation_config.json."""
        defaults = self.checkpoint.sampling_defaults
        if given.get("max_tokens") is None and "max_tokens" in defaults:  # The servers pass None for no limit given.
            given["max_tokens"] = max(defaults["max_tokens"], given.get("min_tokens", 0))
        return SamplingParams(**defaults | given)

    def submit(self, streams: Sequence[Stream], group: int | None = None) -> int:
        """Starts the streams as a new group, or in an earlier one, and returns the group. Groups take turns."""
        if group is None:
            group = next(self._group_numbers)
        # A choice copies its grammar, which takes too long to do under the lock.
        all_choices = [
            {index: Choice(stream, index, self.tokenizer) for index in range(stream.request.params.n)}
            for stream in streams
        ]
        with self.lock:
            if self.failure:
                raise EngineError(self.failure)
            for stream, choices in zip(streams, all_choices, strict=True):
                stream.choices = choices
                stream.group = group
            self._dispatcher.add(streams)
        return group

    def cancel(self, streams: Iterable[Stream]) -> None:
        """Ends those of the streams that are unfinished."""
        with self.lock:
            self._dispatcher.cancel(streams)

    def pause(self, streams: Iterable[Stream]) -> None:
        """Takes the streams off their replicas until `resume`, which frees their slots and pages."""
        with self.lock:
            self._dispatcher.pause(streams)

    def resume(self, streams: Iterable[Stream]) -> None:
        with self.lock:
            self._dispatcher.resume(streams)

    # Operations on the workers.

    def control(
        self, operation: str, arguments: dict[str, Any] | None = None, timeout: float = CONTROL_SECONDS
    ) -> list[Any]:
        """Runs an operation of `workers/control.py` on every rank of the serving replicas, and returns the results.

        After `timeout` seconds the call fails, although ranks that are only late will still run the operation.
        """
        with self.lock:
            if not self.healthy:
                raise EngineError(self.failure or "No replica is serving.")
            call = self._control_calls.send(self.serving, operation, arguments or {})
        return self._control_calls.wait(call, timeout)

    def expert_load(self) -> dict[int, list[int]]:
        """Returns, by layer, how many tokens each expert has been given since the serving replicas started."""
        totals: dict[int, list[int]] = {}
        for counts_by_layer in self.control("get_expert_load"):
            for layer, counts in counts_by_layer.items():
                earlier = totals.get(layer, [0] * len(counts))
                totals[layer] = [total + count for total, count in zip(earlier, counts, strict=True)]
        return dict(sorted(totals.items()))

    # The life of a replica.

    def connect(self, replica: Replica, link: ControllerLink, ready: Ready) -> None:
        """Takes a replica into service, after its first start or a restart."""
        with self.lock:
            if self.failure:
                link.hang_up()
                return
            replica.connect(link, ready, self.options.page_size)
            self._dispatcher.replica_started(replica)
            self._on_health_change()

    def read(self, replica: Replica, link: ControllerLink) -> str:
        """Delivers a replica's messages until it fails. Returns the reason for its failure."""
        timeout = self.options.silence_seconds
        try:
            for messages in link.batches(timeout + self.options.beat_seconds):
                steps = [message for message in messages if isinstance(message, Outputs)]
                with self.lock:
                    self._output_processor.process(replica, steps)
                    self._dispatcher.release_cleared_suspect(replica)
                for message in messages:
                    match message:
                        case ControllerHeartbeat():
                            replica.used_bytes = message.used_bytes
                        case ControlReply():
                            self._control_calls.deliver(message)
                        case Failure():
                            return message.message
            return "The controller died."
        except TimeoutError:
            return f"The controller was silent for over {timeout:g} s (--step-timeout): it is stuck or cut off."

    def disconnect_failed(self, replica: Replica, reason: str) -> None:
        """Takes a failed replica out of service. Its requests go on elsewhere, or wait for a replica."""
        with self.lock:
            if not self.options.recovery_timeout:
                self.close(reason)
                return
            self._disconnect(replica, reason)
            self._recovery.move_requests(replica, reason)
            self._on_health_change()

    def close(self, reason: str = "The engine is closed.") -> None:
        """Fails all unfinished requests with `reason`, and hangs up on the replicas."""
        with self.lock:
            if self.failure:
                return
            self.failure = reason
            self._dispatcher.fail_all(EngineError(reason))
            for replica in self.replicas:
                self._disconnect(replica, reason)
            self._on_health_change()
        self.input_processor.close()

    def _disconnect(self, replica: Replica, reason: str) -> None:
        replica.disconnect(reason)
        self._control_calls.fail_all(reason)

    def _on_health_change(self) -> None:
        self._recovery.stop_outage_timer()
        if not self.healthy and not self.failure:
            self._recovery.start_outage_timer()
        for watcher in self._watchers:
            watcher()
