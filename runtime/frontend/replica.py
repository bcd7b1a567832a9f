"""What the front end knows of one replica, across its restarts."""

import collections
import contextlib
import queue
import threading
from dataclasses import dataclass, field

from hocket.runtime.frontend.choice import Choice, Stream
from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.frontend_messages import Outputs, Ready, Stats, WorkerInfo
from hocket.runtime.protocol.worker_messages import Message


class Outbox:
    """Sends messages from a thread of its own, so that a controller that has stopped reading holds up no caller."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._messages = queue.SimpleQueue[Message | None]()  # None ends the thread.
        self._thread = threading.Thread(target=self._send_messages, name="hocket-outbox", daemon=True)
        self._thread.start()

    def put(self, message: Message) -> None:
        self._messages.put(message)

    def close(self) -> None:
        """Hangs up, which the channel's reader notices."""
        self._messages.put(None)
        self._channel.hang_up()
        if threading.current_thread() is not self._thread:  # The garbage collector may close an LLM on any thread.
            self._thread.join()

    def _send_messages(self) -> None:
        with contextlib.suppress(OSError):  # The channel's reader reports a lost controller.
            while (message := self._messages.get()) is not None:
                self._channel.send(message)


@dataclass(eq=False)
class Replica:
    index: int
    ready: Ready  # from its latest start
    pages: int = 0  # the size of its KV cache, over all dp ranks
    outbox: Outbox | None = None  # None while the replica is down
    choices: dict[int, Choice] = field(default_factory=dict)  # by request id, oldest first
    suspect: Stream | None = None  # See crash_record.py.
    stats: Stats = field(default_factory=Stats)
    used_bytes: list[int] = field(default_factory=list)  # device memory, by rank
    last_failure: str = ""
    restarts: int = 0
    restart_progress_at: float | None = None  # when the restart that is under way last made progress

    # These totals count from the start of the front end.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0

    @property
    def num_slots(self) -> int:
        """How many requests the replica can run at once."""
        return self.ready.plan.num_slots * self.ready.parallel.dp_size

    @property
    def workers(self) -> list[tuple[WorkerInfo, int]]:
        """Each worker with the bytes in use on its device. The list is empty while the replica is down."""
        if not self.outbox:
            return []
        return list(zip(self.ready.workers, self.used_bytes, strict=False))

    def connect(self, channel: Channel, ready: Ready, page_size: int) -> None:
        self.ready = ready
        self.pages = ready.plan.cache_tokens // page_size * ready.parallel.dp_size
        self.used_bytes = [0] * len(ready.workers)
        self.outbox = Outbox(channel)
        self.restart_progress_at = None
        if self.last_failure:
            self.restarts += 1

    def disconnect(self, reason: str) -> None:
        if self.outbox:
            self.outbox.close()
        self.outbox = None
        self.stats = Stats()
        self.last_failure = reason

    def send(self, message: Message) -> None:
        """A message to a replica that is down is dropped."""
        if self.outbox:
            self.outbox.put(message)

    def count_step(self, outputs: Outputs) -> None:
        self.preemptions += outputs.stats.preemptions - self.stats.preemptions
        self.generated_tokens += len(outputs.ids)
        self.stats = outputs.stats

    def prefix_cache_pages(self, page_size: int) -> int:
        """How many pages the prefix cache can hold, on the devices and in host memory."""
        plan = self.ready.plan
        if not plan.prefix_caching:
            return 0
        host_pages = plan.host_tokens // page_size * self.ready.parallel.dp_size
        return self.pages + host_pages

    def likely_running(self) -> set[Stream]:
        """Guesses which streams have a slot, as the scheduler gives them out: to each group in turn."""
        seen_in_group = collections.Counter[int]()
        turns: list[tuple[int, Stream]] = []
        for choice in self.choices.values():
            group = choice.stream.group
            turns.append((seen_in_group[group], choice.stream))
            seen_in_group[group] += 1
        turns.sort(key=lambda turn: turn[0])
        return {stream for _, stream in turns[: self.num_slots]}
