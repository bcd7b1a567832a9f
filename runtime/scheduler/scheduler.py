"""Decides what each step computes. Prefill, decode, prefix hits and recomputation are one case: a request has tokens
that are not in the cache yet, and gets as many of them as the budget allows.

Workers run steps strictly in order. So a page counts as written once its step is scheduled, and a row or a page can go
to another request while a step that uses it is still in flight.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hocket.runtime.protocol.frontend_messages import Generate, NewRequest, Outputs, Stats
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import NewSlot, PromptSpan, Sampling, StepPlan, StepResult
from hocket.runtime.scheduler.fair_queue import FairQueue, turn_size
from hocket.runtime.scheduler.page_pool import PagePool
from hocket.runtime.scheduler.page_tables import Pages, PageTables
from hocket.runtime.scheduler.snapshots import Snapshots

# A prompt position's logprobs take a pass through the head and a search of the vocabulary, which can cost more than all
# the layers. So that other streams do not wait long for it, a step scores at most this many, by the kind of device.
MAX_SCORED_TOKENS = {"cpu": 256, "cuda": 2048}
MAX_PASSED_OVER = 16  # waiting requests, in the search for one that needs no scoring


@dataclass(slots=True, eq=False)
class Request:
    id: int
    inputs: Inputs
    token_ids: list[int]  # those that the host has seen
    pages: Pages
    sampling: Sampling
    prompt_length: int
    final_length: int
    length: int  # counts the tokens that steps in flight will draw, too
    group: int = 0
    uncomputed: int = 0  # tokens at its end that are not in the cache
    to_score: int = 0  # prompt positions that want logprobs or states
    scored: int = 0  # those of them that are scheduled
    row: int = -1
    steady_until: int = 0  # the length up to which it decodes with no new page, no logprobs and no mask
    review_at: int = 0  # the number of known tokens at which there is more to do than to append one
    cached_tokens: int = 0
    last_sampled_step: int = 0  # in a pipeline: the last step that drew a token for it
    mask: bytes | None = None  # for its next token, from when that has come until the workers have it
    finished: bool = False

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.scored < self.to_score and not self.sampling.prompt_states

    @classmethod
    def of(cls, new: NewRequest) -> "Request":
        inputs = new.inputs
        task = new.task if isinstance(new.task, Generate) else Generate(0, Sampling())
        length, prompt = len(inputs.token_ids), len(inputs.token_ids) - task.num_answered
        wanted = prompt if task.sampling.prompt_states else 0 if task.sampling.prompt_logprobs is None else prompt - 1
        return cls(
            id=new.id,
            inputs=inputs,
            token_ids=inputs.token_ids,
            pages=Pages(inputs.token_ids, inputs.extra_keys),
            sampling=task.sampling,
            prompt_length=prompt,
            final_length=length + task.max_tokens,
            length=length,
            group=new.group,
            to_score=0 if task.num_answered else wanted,
            mask=task.mask,
        )


class PipelineSlot(NamedTuple):
    """A step's place in a pipeline."""

    number: int
    ready: int  # Requests that drew after this step sit out.
    stages: int
    ahead: int  # the most tokens that one request may have in flight


class Scheduler:
    def __init__(
        self,
        pages: int,
        page_size: int,
        rows: int,
        step_tokens: int,
        prefix_caching: bool,
        windows: Sequence[int | None] = (None,),
        host_pages: int = 0,
        snapshots: int = 0,
        scored_tokens: int = MAX_SCORED_TOKENS["cpu"],
    ) -> None:
        """A step must have a token for every row. A request has a page table for each of `windows`."""
        self._pool, self._page_size, self._step_tokens = PagePool(pages, host_pages), page_size, step_tokens
        self._snapshots = Snapshots(range(rows, rows + snapshots)) if snapshots else None
        self._tables = PageTables(self._pool, page_size, step_tokens, windows, prefix_caching, self._snapshots)
        self._free_rows = list(range(rows - 1, -1, -1))
        self._queue = FairQueue[Request](turn_size(rows))
        self._waiting = self._queue.waiting
        self._running = self._queue.running
        self._in_flight: deque[tuple[list[Request], list[Request]]] = deque()  # who samples, and who is scored
        # The waiting request that last found too few pages. It is not looked up again until something is freed.
        self._short_of_pages: Request | None = None
        self._scored_tokens = scored_tokens
        self._scoring_budget = 0  # how many more prompt positions the step that is being planned may score
        self._preemptions = 0

    @property
    def requests(self) -> int:
        return len(self._running) + len(self._waiting)

    @property
    def shared_tokens(self) -> int:
        """The tokens in pages that several running requests use, counted for each user but the first."""
        return self._pool.extra_users * self._page_size

    @property
    def stats(self) -> Stats:
        return Stats(len(self._running), len(self._waiting), self._tables.used, self._preemptions)

    def add(self, request: Request) -> None:
        self._queue.add(request)

    def cached_pages(self, request: Request) -> int:
        """Logits are not cached: the last token is always computed, and so is any that is still to be scored."""
        return self._tables.find(
            request.pages, request.scored if request.scored < request.to_score else request.length - 1
        )

    def get(self, request_id: int) -> Request | None:
        return self._running.get(request_id) or self._waiting.get(request_id)

    def masked(self, plan: StepPlan) -> list[Request]:
        """The owners of those rows, in the plan that was made last."""
        return [request for request in self._in_flight[-1][0] if request.sampling.constrained] if plan.masked else []

    def cancel(self, request_id: int) -> None:
        if request := self.get(request_id):
            self._finish(request)

    def schedule(self, turn: PipelineSlot | None = None) -> StepPlan | None:
        if self._waiting:
            self._make_room_for_first()
        self._scoring_budget = self._scored_tokens
        plan, running = StepPlan([], [], [], []), self._taking(turn) if turn else self._running.values()
        owners: tuple[list[Request], list[Request]] = ([], [])
        steady = [request for request in running if request.length < request.steady_until]
        budget = self._step_tokens - len(steady)
        num_running = len(self._running)
        for request in [request for request in running if request.length >= request.steady_until]:
            if not budget:
                break
            if request.row < 0 or request.length == request.final_length:
                continue
            if not self._scoring_budget and request.needs_prompt_logprobs:
                continue
            if self._grow(request, plan):
                budget -= self._advance(request, budget, plan, owners)
        if len(self._running) < num_running:
            steady = [request for request in steady if request.row >= 0]
        self._advance_steady(steady, plan, owners[0])
        while budget and (admitted := self._admit(plan)):
            budget -= self._advance(admitted, budget, plan, owners)
        if not plan.slots:
            return None
        plan.copies = self._tables.take_copies(plan.counts)
        if self._snapshots:
            self._snapshots.save(plan)
        if turn:
            for request in owners[0]:
                request.last_sampled_step = turn.number
        self._in_flight.append(owners)
        return plan

    def idle(self) -> StepPlan:
        """For a step in which only other lanes have work."""
        self._in_flight.append(([], []))
        return StepPlan([], [], [], [])

    def _taking(self, turn: PipelineSlot) -> list[Request]:
        """All that still read their prompts, and one stage's share of the others: the ripe that have waited longest."""
        decoding = [
            r for r in self._running.values() if r.uncomputed == 1 and r.prompt_length < r.length < r.final_length
        ]
        ready = [r for r in decoding if r.last_sampled_step <= turn.ready and r.length - len(r.token_ids) < turn.ahead]
        ready.sort(key=lambda request: request.last_sampled_step)
        resting = set(decoding).difference(ready[: -(-len(decoding) // turn.stages)])
        return [request for request in self._running.values() if request not in resting]

    def retire(self, result: StepResult) -> Outputs:
        """Takes in the oldest step in flight. A token drawn for a request that has ended since is dropped."""
        (sampled, scored), outputs = self._in_flight.popleft(), Outputs()
        for request, scores in zip(scored, result.prompt_logprobs, strict=True):
            outputs.prompt_logprobs[request.id] = scores
        for index, states in result.prompt_states.items():
            outputs.prompt_states[scored[index].id] = states
        for index, chosen in result.logprobs.items():
            outputs.logprobs[sampled[index].id] = chosen
        if min(result.token_ids, default=0) < 0:
            self._fail_non_finite(sampled, result.token_ids, outputs)
        outputs.ids, outputs.token_ids = [request.id for request in sampled if not request.finished], result.token_ids
        if len(outputs.ids) < len(sampled):
            outputs.token_ids = [
                token for request, token in zip(sampled, result.token_ids, strict=True) if not request.finished
            ]
            sampled = [request for request in sampled if not request.finished]
        for request, token in zip(sampled, outputs.token_ids, strict=True):
            request.token_ids.append(token)
            if len(request.token_ids) >= request.review_at or token in request.sampling.stop_token_ids:
                self._review(request, outputs)
        return outputs

    def _fail_non_finite(self, sampled: list[Request], token_ids: list[int], outputs: Outputs) -> None:
        """Within a chunk, a NaN also spreads to earlier tokens. So no other request may find any of these pages."""
        for request, token in zip(sampled, token_ids, strict=True):
            if token < 0 and not request.finished:
                self._finish(request)
                self._tables.forget(request.pages)
                outputs.non_finite.append(request.id)

    def _review(self, request: Request, outputs: Outputs) -> None:
        """After a request's first token, its last, and each that completes a page."""
        length, size = len(request.token_ids), self._page_size
        if length == request.prompt_length + 1:
            outputs.cached_tokens[request.id] = request.cached_tokens
        self._tables.publish(request.pages, length - 1)
        request.review_at = min(request.final_length, (length - 1) // size * size + size + 1)
        stopped = request.token_ids[-1] in request.sampling.stop_token_ids
        if stopped or length == request.final_length:
            outputs.finished[request.id] = "stop" if stopped else "length"
            self._finish(request)

    @staticmethod
    def _advance_steady(requests: list[Request], plan: StepPlan, sampled: list[Request]) -> None:
        """`_advance`, in bulk, for requests that just need one more token. Most of every step is these."""
        plan.samples += range(len(plan.slots), len(plan.slots) + len(requests))
        plan.slots += [request.row for request in requests]
        plan.starts += [request.length - 1 for request in requests]
        plan.counts += [1] * len(requests)
        sampled += requests
        for request in requests:
            request.length += 1

    def _advance(
        self, request: Request, budget: int, plan: StepPlan, owners: tuple[list[Request], list[Request]]
    ) -> int:
        start = request.length - request.uncomputed
        scoring = request.needs_prompt_logprobs
        if scoring:
            budget = min(budget, request.scored + self._scoring_budget - start)
        stop, index = min(request.length, start + budget), len(plan.slots)
        stop = self._tables.stop_for_snapshot(request.pages, request.row, start, stop, request.length)
        plan.slots.append(request.row)
        plan.starts.append(start)
        plan.counts.append(stop - start)
        request.uncomputed = request.length - stop
        if stop - start > 1 or start < request.prompt_length:
            self._tables.publish(request.pages, stop)
            if request.scored < (scored := min(stop, request.to_score)):
                plan.prompt_spans.append(PromptSpan(index, request.scored, scored, request.sampling.prompt_logprobs))
                owners[1].append(request)
                if scoring:
                    self._scoring_budget -= scored - request.scored
                request.scored = scored
        if stop == request.length:
            if request.sampling.constrained:
                plan.masked.append(request.row)
            if request.sampling.logprobs is not None:
                plan.logprobs[len(plan.samples)] = request.sampling.logprobs
            elif not request.sampling.constrained and (stop - start == 1 or not self._tables.slide):
                request.steady_until = min(request.final_length, stop + -stop % self._page_size + 1)
            plan.samples.append(index)
            owners[0].append(request)
            request.length, request.uncomputed = stop + 1, 1
        return stop - start

    def _make_room_for_first(self) -> None:
        """Preempts requests of large groups, until the first waiting request has room.

        This comes before anything is planned for the step, since a planned request cannot be taken out again.
        """
        first = self._queue.first()
        while (victim := self._queue.surplus()) and self._queue.gives_way(victim, first):
            if self._has_room_for(first):
                return
            self._preempt(victim)

    def _has_room_for(self, request: Request) -> bool:
        if not self._free_rows:
            return False
        found = self.cached_pages(request)
        # Where decoding takes nearly all of a step's tokens, a prompt would be read a token at a time.
        first_chunk = min(request.length - found * self._page_size, self._step_tokens // 4)
        if len(self._running) + first_chunk > self._step_tokens:
            return False
        return self._tables.fits(request.pages, found, request.length)

    def _first_that_can_be_scored(self) -> Request | None:
        """Once the step scores all that it may, requests for prompt logprobs let those behind them go first."""
        for _ in range(MAX_PASSED_OVER):
            request = self._queue.first()
            if self._scoring_budget or not request.needs_prompt_logprobs:
                return request
            self._queue.pass_turn(request)
        return None

    def _admit(self, plan: StepPlan) -> Request | None:
        """Starts the first waiting request. While others run, its prefix returns from the host beside their steps."""
        if not self._waiting or not self._free_rows:
            return None
        request = self._first_that_can_be_scored()
        if request is None or request is self._short_of_pages:
            return None
        if request.length > len(request.token_ids):  # preempted, with its last token still in flight
            return None
        encoded = request.inputs.num_encoder_tokens  # The encoder has a step's budget of its own.
        if encoded and encoded + sum(new.num_encoder_tokens for new in plan.new_slots) > self._step_tokens:
            return None
        pages, found = request.pages, self.cached_pages(request)
        if not self._tables.fits(pages, found, request.length):
            self._short_of_pages = request
            return None
        self._short_of_pages = None
        if plan.slots and self._tables.bring_back(pages, found):
            return None
        self._tables.open(pages, found, request.length)
        request.row, request.uncomputed = self._free_rows.pop(), request.length - found * self._page_size - encoded
        self._tables.restore_state(pages, found, request.row, plan)
        if request.length == request.prompt_length:
            request.cached_tokens = found * self._page_size
        self._queue.start(request)
        tables = [table.copy() for table in pages.tables]
        plan.new_slots.append(
            NewSlot(request.row, request.token_ids.copy(), request.prompt_length, request.sampling, tables, encoded)
        )
        return request

    def _grow(self, request: Request, plan: StepPlan) -> bool:
        """Finds pages for its next step, preempting requests for them; false if that came to be this one."""
        free, start = self._pool.free, request.length - request.uncomputed
        while (entries := self._tables.advance(request.pages, start, request.length)) is None:
            victim = self._queue.surplus()
            if victim is None or victim.row in plan.slots:
                victim = next(reversed(self._running.values()))  # Requests are planned oldest first.
            self._preempt(victim)
            if victim is request:
                return False
        plan.new_pages += [(request.row, *entry) for entry in entries]
        if self._pool.free > free:
            self._short_of_pages = None
        return True

    def _preempt(self, request: Request) -> None:
        self._evict(request)
        self._queue.preempt(request)
        if request.length < request.final_length:  # Otherwise it only awaits its last token.
            self._preemptions += 1

    def _evict(self, request: Request) -> None:
        self._tables.close(request.pages)
        self._free_rows.append(request.row)
        request.row = -1
        request.steady_until = 0
        self._short_of_pages = None

    def _finish(self, request: Request) -> None:
        request.finished = True
        self._queue.remove(request)
        if request.row >= 0:
            self._evict(request)
