"""Puts requests on replicas, takes them off again, and knows where each of them is.

An unfinished stream is in one of three states:

- placed: `stream.replica` is the index of the replica that runs it;
- held: no replica can take it yet;
- paused: its reader has fallen behind.

In any of them, single choices may be detached. A detached choice is on no replica while its next mask is computed.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence

from hocket.runtime.errors import HocketError
from hocket.runtime.frontend.choice import Choice, Stream
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.frontend.router import Router
from hocket.runtime.protocol.frontend_messages import Cancel, NewRequest, Submit


class Dispatcher:
    """Its callers hold the front end's lock."""

    def __init__(self, replicas: Sequence[Replica], page_size: int) -> None:
        self.replicas = replicas
        self.load = 0  # the number of choices that are unfinished and not paused
        self._group_loads: dict[int, int] = {}  # `load`, by group
        self._page_size = page_size
        self._router = Router(page_size) if len(replicas) > 1 else None
        self._held: dict[Stream, None] = {}  # an ordered set, with the oldest first
        self._paused: set[Stream] = set()
        self._detached: dict[Choice, None] = {}  # an ordered set, with the oldest first
        self._ids = itertools.count()

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.link]

    @property
    def num_held_choices(self) -> int:
        return sum(len(stream.choices) for stream in self._held)

    def load_up_to(self, num_choices: int) -> int:
        if num_choices == 1:
            return len(self._group_loads)
        return sum(min(load, num_choices) for load in self._group_loads.values())

    # Whole streams.

    def add(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            stream.number = next(self._ids)
            self._add_load(stream, len(stream.choices))
        self._place(streams)

    def pause(self, streams: Iterable[Stream]) -> None:
        leaving: dict[Replica, list[Choice]] = collections.defaultdict(list)
        for stream in streams:
            if not stream.choices or stream in self._paused:
                continue
            self._paused.add(stream)
            self._held.pop(stream, None)
            self._add_load(stream, -len(stream.choices))
            if stream.replica is not None:
                leaving[self.replicas[stream.replica]] += self._attached_choices(stream)
                stream.replica = None
        for replica, choices in leaving.items():
            self._withdraw(replica, choices)

    def resume(self, streams: Iterable[Stream]) -> None:
        paused = [stream for stream in streams if stream in self._paused]
        self._paused.difference_update(paused)
        for stream in paused:
            self._add_load(stream, len(stream.choices))
        self._place(paused)

    def cancel(self, streams: Iterable[Stream]) -> None:
        unfinished = [stream for stream in streams if stream.choices]
        self.pause(unfinished)
        self._paused.difference_update(unfinished)
        for stream in unfinished:
            for choice in stream.choices.values():
                self._detached.pop(choice, None)
            stream.choices = {}

    def fail(self, streams: Iterable[Stream], error: HocketError) -> None:
        """Cancels the streams, and gives the error to their readers."""
        unfinished = [stream for stream in streams if stream.choices]
        self.cancel(unfinished)
        for stream in unfinished:
            stream.sink(error)

    def fail_all(self, error: HocketError) -> None:
        placed = [stream for replica in self.replicas for stream in self._streams_on(replica)]
        self.fail([*placed, *self._held, *self._paused], error)

    # Single choices.

    def finish(self, replica: Replica, choice: Choice) -> None:
        del replica.choices[choice.id]
        del choice.stream.choices[choice.index]
        self._add_load(choice.stream, -1)

    def rerun(self, replica: Replica, choice: Choice) -> None:
        """Submits a choice again that the controller has dropped."""
        del replica.choices[choice.id]
        replica.send(Submit.of([[self._enroll(replica, choice)]]))

    def detach(self, replica: Replica, choices: Sequence[Choice]) -> None:
        """Takes running choices off their replica until `reattach`. The other choices of their streams go on."""
        self._withdraw(replica, choices)
        self._detached |= dict.fromkeys(choices)

    def is_detached(self, choice: Choice) -> bool:
        """This turns false when the choice's stream is cancelled or fails."""
        return choice in self._detached

    def reattach(self, choice: Choice) -> None:
        """The choice goes on from its last token: at once, or with its stream if that is held or paused."""
        del self._detached[choice]
        if choice.stream.replica is not None:
            replica = self.replicas[choice.stream.replica]
            replica.send(Submit.of([[self._enroll(replica, choice)]]))

    # Replicas that come and go.

    def replica_started(self, replica: Replica) -> None:
        if self._router:
            self._router.reset(replica.index, replica.prefix_cache_pages(self._page_size))
        self._place(list(self._held))

    def evacuate(self, replica: Replica) -> list[Stream]:
        """Forgets what a failed replica was running. Pass the streams that this returns to `relocate`."""
        streams = self._streams_on(replica)
        for stream in streams:
            stream.replica = None
        replica.choices = {}
        replica.suspect = None
        return streams

    def relocate(self, streams: Sequence[Stream]) -> None:
        """Places those of the evacuated streams that are still unfinished, and then the held ones."""
        self._place([stream for stream in (*streams, *self._held) if stream.choices])

    def release_cleared_suspect(self, replica: Replica) -> None:
        """Lets a replica take another suspect, once its own has ended, left, or run for long enough."""
        suspect = replica.suspect
        if suspect is None:
            return
        if suspect.choices and suspect.replica == replica.index and suspect.is_suspect:
            return
        replica.suspect = None
        self._place(list(self._held))

    def _place(self, streams: Iterable[Stream]) -> None:
        serving = self.serving
        prompts: dict[Replica, list[list[NewRequest]]] = collections.defaultdict(list)
        for stream in streams:
            replica = self._choose_replica(stream, serving)
            if replica is None:
                self._held[stream] = None
                continue
            self._held.pop(stream, None)
            stream.replica = replica.index
            if stream.is_suspect:
                replica.suspect = stream
            requests = [self._enroll(replica, choice) for choice in self._attached_choices(stream)]
            if requests:
                prompts[replica].append(requests)
        for replica, its_prompts in prompts.items():
            replica.send(Submit.of(its_prompts))

    def _choose_replica(self, stream: Stream, serving: list[Replica]) -> Replica | None:
        candidates = serving
        if stream.is_suspect:  # A replica runs one suspect at a time. See crash_record.py.
            candidates = [replica for replica in serving if replica.suspect is None]
        if not candidates:
            return None
        if self._router is None:
            return candidates[0]
        loads = {replica.index: len(replica.choices) for replica in candidates}
        return self.replicas[self._router.route(stream.request.token_ids, loads, stream.request.extra_keys)]

    def _enroll(self, replica: Replica, choice: Choice) -> NewRequest:
        """Records that a choice runs on a replica, and returns the request to send there."""
        request = choice.to_engine_request(next(self._ids))
        replica.choices[request.id] = choice
        return request

    def _withdraw(self, replica: Replica, choices: Sequence[Choice]) -> None:
        for choice in choices:
            del replica.choices[choice.id]
        if choices:
            replica.send(Cancel([choice.id for choice in choices]))

    def _attached_choices(self, stream: Stream) -> list[Choice]:
        return [choice for choice in stream.choices.values() if choice not in self._detached]

    def _streams_on(self, replica: Replica) -> list[Stream]:
        """Also finds a stream whose choices are all detached."""
        choices = [*replica.choices.values(), *self._detached]
        return list(dict.fromkeys(choice.stream for choice in choices if choice.stream.replica == replica.index))

    def _add_load(self, stream: Stream, num_choices: int) -> None:
        self.load += num_choices
        group_load = self._group_loads.pop(stream.group, 0) + num_choices
        if group_load:
            self._group_loads[stream.group] = group_load
