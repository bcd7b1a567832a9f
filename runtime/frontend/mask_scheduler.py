"""Decides when each constrained choice gets its next mask, so that a slow grammar delays only its own request.

A step samples nothing until all its masks have come. So each step has a time budget for them, which the cheapest get
first. A choice whose masks are known to be slow, or that the budget did not reach, leaves its replica. A background
thread computes its mask, and it is then submitted again from its last token. A choice whose mask has failed
goes the same way, since its grammar needs a new lexer, which takes too long to build under the lock.

Masks are computed in chunks, on several cores, and only the time of a whole chunk can be measured. The members of a
chunk that was slow go into smaller chunks in the next step, until the slow one is alone.

With a drafter, a step accepts only drafts that have a mask after them. Those masks come last, out of what is left of
the budget, since a draft without one is merely rejected.
"""

import collections
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from hocket.runtime.errors import EngineError, HocketError
from hocket.runtime.frontend.choice import Choice, Stream
from hocket.runtime.frontend.dispatcher import Dispatcher
from hocket.runtime.frontend.grammar.masks import Grammar, advance_grammars, follow_drafts, num_mask_threads
from hocket.runtime.frontend.replica import Replica
from hocket.runtime.protocol.frontend_messages import Masks

log = logging.getLogger("hocket")

# A step's budget is SLOW_MASK_SECONDS, plus ORDINARY_MASK_SECONDS on one core for each of its masks.
SLOW_MASK_SECONDS = 0.02
ORDINARY_MASK_SECONDS = 0.001
CHUNK_MASKS_PER_THREAD = 8
CHUNK_SHRINK_FACTOR = 4
# The drafts' masks get at most this much of a step's budget. A longer wait would cost more than the drafts save.
DRAFT_MASKS_SECONDS = 0.005
# After a slow chunk of drafts' masks, its choices go without them for this many steps.
DRAFT_PAUSE_STEPS = 32


class MaskScheduler:
    def __init__(self, dispatcher: Dispatcher, lock: threading.RLock) -> None:
        self._dispatcher = dispatcher
        self._lock = lock
        self._num_threads = num_mask_threads()
        # The detached choices that wait for the background thread. Their streams take turns, in this order.
        self._backlog: dict[Stream, collections.deque[Choice]] = {}
        self._background_is_running = False

    def send_masks(self, replica: Replica, choices: Sequence[Choice], drafts: Mapping[int, list[int]]) -> None:
        """Each of the choices has just gained a step's tokens. `drafts` has those for its next step, by request id.

        The caller holds the front end's lock.
        """
        self._defer(replica, [choice for choice in choices if choice.mask_cost.is_slow])
        ordinary = [choice for choice in choices if not choice.mask_cost.is_slow]

        computed, unreached, seconds_left = self._compute_within_budget(ordinary)
        failed = [choice for choice in computed if _grammar_of(choice).error]
        self._defer(replica, unreached + failed)
        computed = [choice for choice in computed if choice not in failed]
        if drafts:
            self._follow_drafts(computed, drafts, min(seconds_left, DRAFT_MASKS_SECONDS))

        masks = {choice.id: _grammar_of(choice).masks for choice in computed}
        if masks:
            replica.send(Masks(masks))

    def _compute_within_budget(self, choices: Sequence[Choice]) -> tuple[list[Choice], list[Choice], float]:
        """Returns the choices that now have their masks, those that the budget did not reach, and what is left."""
        budget = SLOW_MASK_SECONDS + self._ordinary_seconds(len(choices))
        found_slow_choice = False
        computed: list[Choice] = []
        unreached: list[Choice] = []
        for chunk in self._chunks(choices):
            if budget <= 0:
                unreached += chunk
                continue
            seconds = self._compute(chunk)
            computed += chunk
            if chunk[0].mask_cost.is_slow and not found_slow_choice:
                found_slow_choice = True  # It costs no budget, or its former neighbours would have to leave.
            else:
                budget -= seconds
        return computed, unreached, budget

    def _follow_drafts(self, choices: Sequence[Choice], drafts: Mapping[int, list[int]], budget: float) -> None:
        """Computes the masks after drafts. All first drafts come before any second, as they are accepted more often."""
        following = []
        for choice in choices:
            cost = choice.mask_cost
            is_quick = cost.max_chunk_size is None and cost.seconds < DRAFT_MASKS_SECONDS
            if cost.draft_pause:
                cost.draft_pause -= 1
            elif is_quick and choice.id in drafts:
                following.append(choice)

        depth = 0
        while following := [choice for choice in following if _can_follow(choice, drafts[choice.id], depth)]:
            for chunk in self._chunks(following):
                if budget <= 0:
                    return
                moves = [(_grammar_of(choice), drafts[choice.id][depth]) for choice in chunk]
                seconds = _timed(follow_drafts, moves)
                budget -= seconds
                if self._is_slow(seconds, len(chunk)):
                    for choice in chunk:
                        choice.mask_cost.draft_pause = DRAFT_PAUSE_STEPS
            depth += 1

    def _chunks(self, choices: Sequence[Choice]) -> Iterator[list[Choice]]:
        """Yields the cheapest first. The choices that were last in a slow chunk come at the end."""
        full_size = CHUNK_MASKS_PER_THREAD * self._num_threads
        by_chunk_size: dict[int, list[Choice]] = collections.defaultdict(list)
        for choice in sorted(choices, key=lambda choice: choice.mask_cost.seconds):
            by_chunk_size[choice.mask_cost.max_chunk_size or full_size].append(choice)
        for size in sorted(by_chunk_size, reverse=True):
            members = by_chunk_size[size]
            for start in range(0, len(members), size):
                yield members[start : start + size]

    def _compute(self, chunk: Sequence[Choice]) -> float:
        """Computes the masks of a chunk, and notes their cost. Returns the seconds that they took."""
        moves = []
        for choice in chunk:
            grammar = _grammar_of(choice)
            *accepted_drafts, last_token = choice.answer[len(grammar.tokens) :]
            grammar.accept_drafts(accepted_drafts)
            moves.append((grammar, last_token))
        seconds = _timed(advance_grammars, moves)

        is_alone = len(chunk) == 1
        was_slow = self._is_slow(seconds, len(chunk))
        smaller_size = max(1, len(chunk) // CHUNK_SHRINK_FACTOR)
        seconds_per_mask = seconds * min(self._num_threads, len(chunk)) / len(chunk)
        for choice in chunk:
            cost = choice.mask_cost
            cost.seconds = seconds_per_mask
            cost.max_chunk_size = smaller_size if was_slow else None
            cost.is_slow = was_slow and is_alone
        return seconds

    def _is_slow(self, seconds: float, num_masks: int) -> bool:
        return seconds > SLOW_MASK_SECONDS + self._ordinary_seconds(num_masks)

    def _ordinary_seconds(self, num_masks: int) -> float:
        return num_masks * ORDINARY_MASK_SECONDS / self._num_threads

    def _defer(self, replica: Replica, choices: Sequence[Choice]) -> None:
        """Takes the choices off their replica, so that its steps do not wait for their masks."""
        if not choices:
            return
        self._dispatcher.detach(replica, choices)
        for choice in choices:
            self._backlog.setdefault(choice.stream, collections.deque()).append(choice)
        if not self._background_is_running:
            threading.Thread(target=self._work_off_backlog, name="hocket-masks", daemon=True).start()
            self._background_is_running = True

    def _work_off_backlog(self) -> None:
        """The background thread. Nothing else touches the grammar of a detached choice, so its mask needs no lock."""
        while True:
            with self._lock:
                choice = self._next_in_backlog()
                if choice is None:
                    self._background_is_running = False
                    return
            error = self._compute_in_background(choice)
            with self._lock:
                if error:
                    self._dispatcher.fail([choice.stream], error)
                elif self._dispatcher.is_detached(choice):
                    self._dispatcher.reattach(choice)

    def _compute_in_background(self, choice: Choice) -> HocketError | None:
        try:
            grammar = _grammar_of(choice)
            if len(grammar.tokens) < len(choice.answer):  # A choice whose mask failed in a step has taken its tokens.
                self._compute([choice])
            if grammar.error:
                grammar.recover()
            return grammar.error
        except Exception as error:  # If the thread ended, all detached choices would wait for ever.
            log.exception("A grammar's mask could not be computed.")
            return EngineError(f"The mask of this request's grammar could not be computed: {error!r}")

    def _next_in_backlog(self) -> Choice | None:
        while self._backlog:
            stream = next(iter(self._backlog))
            waiting = self._backlog.pop(stream)
            choice = waiting.popleft()
            if not self._dispatcher.is_detached(choice):  # Its stream has ended, with all its choices.
                continue
            if waiting:
                self._backlog[stream] = waiting  # The stream goes to the back of the line.
            return choice
        return None


def _timed(compute: Callable[[list[tuple[Grammar, int]]], None], moves: list[tuple[Grammar, int]]) -> float:
    """Computes a chunk of masks, and returns the seconds that they took."""
    # A single mask is computed on this thread. Its CPU time is exact, however busy the machine is.
    clock = time.thread_time if len(moves) == 1 else time.perf_counter
    start = clock()
    compute(moves)
    return clock() - start


def _can_follow(choice: Choice, drafts: list[int], depth: int) -> bool:
    """Whether all the drafts before `drafts[depth]` have their masks, and that one can have its own."""
    grammar = _grammar_of(choice)
    return depth < len(drafts) and len(grammar.masks) == 1 + depth and grammar.can_follow(drafts[depth])


def _grammar_of(choice: Choice) -> Grammar:
    assert choice.grammar is not None
    return choice.grammar
