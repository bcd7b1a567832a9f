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
    """Sends from a thread of its own, so that a controller that has stopped reading holds up no caller."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._messages = channel, queue.SimpleQueue[Message | None]()
        self._thread = threading.Thread(target=self._send, name="hocket-outbox", daemon=True)
        self._thread.start()

    def put(self, message: Message) -> None:
        self._messages.put(message)

    def close(self) -> None:
        """Hangs up, which the channel's reader notices."""
        self._messages.put(None)
        self._channel.hang_up()
        if threading.current_thread() is not self._thread:  # The collector may close an LLM from any thread.
            self._thread.join()

    def _send(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports a lost controller
            while (message := self._messages.get()) is not None:
                self._channel.send(message)


@dataclass(eq=False)
class Replica:
    index: int
    ready: Ready  # from its latest start
    pages: int = 0
    outbox: Outbox | None = None  # while it serves
    choices: dict[int, Choice] = field(default_factory=dict)  # by request id, oldest first
    suspect: Stream | None = None
    stats: Stats = field(default_factory=Stats)
    used_bytes: list[int] = field(default_factory=list)  # by rank
    last_failure: str = ""
    restarts: int = 0
    restart_progress_at: float | None = None  # while it restarts: when that last made progress
    # Since the front end started.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0

    @property
    def rows(self) -> int:
        return self.ready.plan.rows * self.ready.parallel.dp_size

    @property
    def workers(self) -> list[tuple[WorkerInfo, int]]:
        """With the memory in use on each one's device. None while it is down."""
        return list(zip(self.ready.workers, self.used_bytes, strict=False)) if self.outbox else []

    def likely_running(self) -> set[Stream]:
        """The streams that have a row, as far as can be told from here: groups take turns. The rest only wait."""
        earlier = collections.Counter[int]()  # by group
        turns = []
        for choice in self.choices.values():
            turns.append((earlier[choice.stream.group], choice.stream))
            earlier[choice.stream.group] += 1
        turns.sort(key=lambda turn: turn[0])
        return {stream for _, stream in turns[: self.rows]}

    def send(self, message: Message) -> None:
        if self.outbox:
            self.outbox.put(message)

    def take(self, steps: list[Outputs]) -> tuple[dict[int, list[int]], dict[int, str]]:
        """Counts them, and hands out their scores. Returns, by request id, the new tokens and why some have ended."""
        gained, finished = collections.defaultdict[int, list[int]](list), dict[int, str]()
        for outputs in steps:
            self.preemptions += outputs.stats.preemptions - self.stats.preemptions
            self.stats, self.generated_tokens = outputs.stats, self.generated_tokens + len(outputs.ids)
            finished |= outputs.finished
            for request_id, token in zip(outputs.ids, outputs.token_ids, strict=True):
                gained[request_id].append(token)
            for request_id in outputs.finished:  # A bundle ends without a token.
                gained.setdefault(request_id, [])
            for request_id, cached in outputs.cached_tokens.items():
                if (choice := self.choices.get(request_id)) and choice.index == 0:
                    choice.stream.cached_tokens = cached
                    self.prompt_tokens += len(choice.stream.request.token_ids)
                    self.cached_tokens += cached
            for request_id in outputs.logprobs.keys() & self.choices.keys():
                self.choices[request_id].scores.append(outputs.logprobs[request_id])
            for request_id in outputs.prompt_logprobs.keys() & self.choices.keys():
                self.choices[request_id].prompt_scores.append(outputs.prompt_logprobs[request_id])
            for request_id in outputs.prompt_states.keys() & self.choices.keys():
                self.choices[request_id].stream.prompt_states += outputs.prompt_states[request_id]
        return gained, finished
