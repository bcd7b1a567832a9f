"""What the front end knows of one replica, across its restarts."""

import collections
from dataclasses import dataclass, field

from hocket.runtime.frontend.choice import Choice, Stream
from hocket.runtime.frontend.link import ControllerLink
from hocket.runtime.protocol.controller_service import FromClient
from hocket.runtime.protocol.frontend_messages import Outputs, Ready, Stats, WorkerInfo
from hocket.runtime.speculative_config import MAX_DRAFTS


@dataclass(eq=False)
class Replica:
    index: int
    ready: Ready  # from its latest start
    pages: int = 0  # the size of its KV cache, over all dp ranks
    link: ControllerLink | None = None  # None while the replica is down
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
    # Entry i counts the drafts that were the i-th of their request in a step, and those of them that were accepted.
    drafted: list[int] = field(default_factory=lambda: [0] * MAX_DRAFTS)
    accepted: list[int] = field(default_factory=lambda: [0] * MAX_DRAFTS)

    @property
    def num_slots(self) -> int:
        """How many requests the replica can run at once."""
        return self.ready.plan.num_slots * self.ready.parallel.dp_size

    @property
    def workers(self) -> list[tuple[WorkerInfo, int]]:
        """Each worker with the bytes in use on its device. The list is empty while the replica is down."""
        if not self.link:
            return []
        return list(zip(self.ready.workers, self.used_bytes, strict=False))

    def connect(self, link: ControllerLink, ready: Ready, page_size: int) -> None:
        self.ready = ready
        self.pages = ready.plan.cache_tokens // page_size * ready.parallel.dp_size
        self.used_bytes = [0] * len(ready.workers)
        self.link = link
        self.restart_progress_at = None
        if self.last_failure:
            self.restarts += 1

    def disconnect(self, reason: str) -> None:
        if self.link:
            self.link.hang_up()
        self.link = None
        self.stats = Stats()
        self.last_failure = reason

    def send(self, message: FromClient) -> None:
        """A message to a replica that is down is dropped."""
        if self.link:
            self.link.send(message)

    def count_step(self, outputs: Outputs) -> None:
        self.preemptions += outputs.stats.preemptions - self.stats.preemptions
        self.generated_tokens += len(outputs.ids)
        self.stats = outputs.stats
        if outputs.acceptance is not None:
            for position, count in enumerate(outputs.acceptance.drafted):
                self.drafted[position] += count
            for position, count in enumerate(outputs.acceptance.accepted):
                self.accepted[position] += count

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
