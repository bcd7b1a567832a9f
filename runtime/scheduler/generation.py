"""Decides what each step of a generating model computes.

Prefill, decode, prefix hits and recomputation are one case: a request has tokens that are not in the KV cache yet, and
gets as many of them as the step's token budget allows.

Workers run steps strictly in order. So a page counts as written once its step is scheduled, and a slot or a page can go
to another request while a step that uses it is still in flight.

With a drafter, a step may give a request several tokens. It is scheduled as if it gave one, and the count is corrected
when the step retires. Meanwhile the request holds pages for the most that it could have gained.
"""

import itertools
import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from hocket.runtime.protocol.frontend_messages import Acceptance, Outputs, Stats
from hocket.runtime.protocol.worker_messages import NO_DRAFT, NOT_FINITE, NewSlot, PromptSpan, StepPlan, StepResult
from hocket.runtime.scheduler.fair_queue import FairQueue, turn_size
from hocket.runtime.scheduler.page_pool import PagePool
from hocket.runtime.scheduler.page_tables import NO_LOOKAHEAD, Lookahead, PageTables
from hocket.runtime.scheduler.request import Request, RequestState
from hocket.runtime.scheduler.scheduler import PipelineSlot, PrefixHit
from hocket.runtime.scheduler.snapshot_policy import SnapshotPolicy
from hocket.runtime.scheduler.snapshots import Snapshots

# The logprobs of a prompt position take a pass through the LM head and a search of the vocabulary, which can cost more
# than all the layers. So that other streams do not wait long, a step scores at most this many, by the kind of device.
MAX_SCORED_TOKENS = {"cpu": 256, "cuda": 2048}
# The search for a request that can start passes over at most this many, which bounds its cost in each step.
MAX_PASSED_OVER = 16
# With recurrent layers, a prompt is compared with those of this many waiting requests, to find where they fork.
MAX_COMPARED_PROMPTS = 32


@dataclass(slots=True)
class _StepInFlight:
    """The requests that a step's result belongs to."""

    step: StepPlan
    sampled_requests: list[Request] = field(default_factory=list)  # One for each of the step's `samples`.
    scored_requests: list[Request] = field(default_factory=list)  # One for each of the step's `prompt_spans`.


class GenerationScheduler:
    """Implements `Scheduler`, with continuous batching, chunked prefill and prefix caching."""

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        num_slots: int,
        step_tokens: int,
        prefix_caching: bool,
        windows: Sequence[int | None] = (None,),
        num_host_pages: int = 0,
        num_snapshots: int = 0,
        scored_tokens: int = MAX_SCORED_TOKENS["cpu"],
        lookahead: Lookahead = NO_LOOKAHEAD,
    ) -> None:
        """`step_tokens` must be at least `num_slots`, so that all running requests can decode in one step.

        A request has a page table for each of `windows`: the size of a sliding window, or None for full attention.
        """
        self._page_size = page_size
        self._step_tokens = step_tokens
        self._scored_tokens = scored_tokens
        self._pool = PagePool(num_pages, num_host_pages)
        snapshots = Snapshots(num_slots, num_snapshots) if num_snapshots else None
        self._tables = PageTables(self._pool, page_size, step_tokens, windows, prefix_caching, snapshots, lookahead)
        self._snapshot_policy = SnapshotPolicy(snapshots, self._tables, page_size) if snapshots else None
        self._free_slots = list(reversed(range(num_slots)))
        self._queue = FairQueue[Request](turn_size(num_slots))
        self._waiting = self._queue.waiting
        self._running = self._queue.running
        self._in_flight: deque[_StepInFlight] = deque()
        # The waiting request that last found too few pages. It is not looked up again until something is freed.
        self._short_of_pages: Request | None = None
        self._num_preemptions = 0
        # The step that is being planned may compute, and may score, this many more tokens.
        self._token_budget = 0
        self._scoring_budget = 0

    @property
    def num_requests(self) -> int:
        return len(self._running) + len(self._waiting)

    @property
    def num_shared_tokens(self) -> int:
        return self._pool.num_extra_users * self._page_size

    @property
    def stats(self) -> Stats:
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            used_pages=self._tables.num_used_pages,
            preemptions=self._num_preemptions,
        )

    def prefix_hit(self, request: Request) -> PrefixHit:
        num_pages = self._find_cached_pages(request)
        return PrefixHit(num_pages=num_pages, num_pages_with_snapshot=request.pages.num_matched)

    def add(self, request: Request) -> None:
        self._queue.add(request)

    def get(self, request_id: int) -> Request | None:
        return self._running.get(request_id) or self._waiting.get(request_id)

    def cancel(self, request_id: int) -> None:
        if request := self.get(request_id):
            self._finish(request)

    def masked_requests(self) -> list[Request]:
        return [request for request in self._in_flight[-1].sampled_requests if request.sampling.constrained]

    def schedule(self, pipeline_slot: PipelineSlot | None = None) -> StepPlan | None:
        if self._waiting:
            self._make_room_for_first()
        self._token_budget = self._step_tokens
        self._scoring_budget = self._scored_tokens
        step = StepPlan(slots=[], starts=[], counts=[], samples=[])
        in_flight = _StepInFlight(step)

        running = self._running_in_turn(pipeline_slot) if pipeline_slot else self._running.values()
        self._schedule_running(running, step, in_flight)
        if self._waiting and self._free_slots:
            self._schedule_waiting(step, in_flight)
        if not step.slots:
            return None

        step.copies = self._tables.take_copies(step.counts)
        if self._snapshot_policy:
            self._snapshot_policy.add_saves(step)
        if pipeline_slot:
            for request in in_flight.sampled_requests:
                request.last_sampled_step = pipeline_slot.number
        self._in_flight.append(in_flight)
        return step

    def schedule_idle(self) -> StepPlan:
        step = StepPlan(slots=[], starts=[], counts=[], samples=[])
        self._in_flight.append(_StepInFlight(step))
        return step

    def retire(self, result: StepResult) -> Outputs:
        """A token that was sampled for a request that has ended since is dropped."""
        in_flight = self._in_flight.popleft()
        sampled = in_flight.sampled_requests
        token_ids = result.token_ids
        outputs = Outputs()
        for request, logprobs in zip(in_flight.scored_requests, result.prompt_logprobs, strict=True):
            outputs.prompt_logprobs[request.id] = logprobs
        for index, states in result.prompt_states.items():
            outputs.prompt_states[in_flight.scored_requests[index].id] = states
        for index, logprobs in result.logprobs.items():
            outputs.logprobs[sampled[index].id] = logprobs
        for index, drafts in result.drafts.items():
            outputs.drafts[sampled[index].id] = drafts
        if len(token_ids) > len(sampled):
            self._retire_drafts(sampled, token_ids, outputs)
            return outputs
        if min(token_ids, default=0) < 0:
            self._fail_non_finite(sampled, token_ids, outputs)

        finished = RequestState.FINISHED  # Looking up an enum's member for each request would be slow.
        outputs.ids = [request.id for request in sampled if request.state is not finished]
        if len(outputs.ids) < len(sampled):
            pairs = zip(sampled, token_ids, strict=True)
            token_ids = [token for request, token in pairs if request.state is not finished]
            sampled = [request for request in sampled if request.state is not finished]
        outputs.token_ids = token_ids
        for request, token in zip(sampled, token_ids, strict=True):
            request.token_ids.append(token)
            if len(request.token_ids) >= request.review_at or token in request.sampling.stop_token_ids:
                self._publish_and_check_stop(request, outputs)
        return outputs

    # Running requests.

    def _running_in_turn(self, pipeline_slot: PipelineSlot) -> list[Request]:
        """Returns the running requests that may take part in a step of a pipeline.

        Those are all that still prefill, and one stage's share of those that decode: the ready ones that have waited
        longest.
        """
        decoding = [
            request
            for request in self._running.values()
            if request.num_uncomputed_tokens == 1
            and request.num_prompt_tokens < request.num_tokens < request.max_num_tokens
        ]
        ready = [
            request
            for request in decoding
            if request.last_sampled_step <= pipeline_slot.ready
            and request.num_tokens_in_flight < pipeline_slot.max_tokens_in_flight
        ]
        ready.sort(key=lambda request: request.last_sampled_step)
        per_stage = math.ceil(len(decoding) / pipeline_slot.pp_size)
        resting = set(decoding).difference(ready[:per_stage])
        return [request for request in self._running.values() if request not in resting]

    def _schedule_running(self, running: Collection[Request], step: StepPlan, in_flight: _StepInFlight) -> None:
        """Steady requests, which just need one more token, get it first. The others share the rest, oldest first."""
        steady = [request for request in running if request.num_tokens < request.steady_until]
        others = [request for request in running if request.num_tokens >= request.steady_until]
        self._token_budget -= len(steady)
        num_running = len(self._running)
        for request in others:
            if not self._token_budget:
                break
            if request.state is not RequestState.RUNNING:
                continue  # It was preempted earlier in this loop.
            if request.is_fully_scheduled:
                continue
            if not self._scoring_budget and request.needs_prompt_logprobs:
                continue
            if self._grow(request, step):
                self._schedule_tokens(request, step, in_flight)
        if len(self._running) < num_running:
            steady = [request for request in steady if request.state is RequestState.RUNNING]
        self._schedule_steady(steady, step, in_flight)

    @staticmethod
    def _schedule_steady(requests: list[Request], step: StepPlan, in_flight: _StepInFlight) -> None:
        """Does the work of `_schedule_tokens` in bulk. Most of every step goes through here, so it must stay cheap."""
        first_index = len(step.slots)
        step.samples += range(first_index, first_index + len(requests))
        step.slots += [request.slot for request in requests]
        step.starts += [request.num_tokens - 1 for request in requests]
        step.counts += [1] * len(requests)
        in_flight.sampled_requests += requests
        for request in requests:
            request.num_tokens += 1

    def _schedule_tokens(self, request: Request, step: StepPlan, in_flight: _StepInFlight) -> None:
        """Adds as many of a request's uncomputed tokens to the step as the budgets allow."""
        start = request.num_computed_tokens
        stop = min(request.num_tokens, start + self._token_budget)
        if request.needs_prompt_logprobs:
            stop = min(stop, request.num_scored + self._scoring_budget)
        if self._snapshot_policy:
            stop = self._plan_snapshot(self._snapshot_policy, request, start, stop)
        count = stop - start
        step.slots.append(request.slot)
        step.starts.append(start)
        step.counts.append(count)
        self._token_budget -= count
        request.num_uncomputed_tokens -= count

        is_prefill = count > 1 or start < request.num_prompt_tokens
        if is_prefill:
            self._tables.publish(request.pages, stop)
            self._schedule_scoring(request, stop, step, in_flight)
        if stop == request.num_tokens:
            self._schedule_sample(request, step, in_flight)

    def _plan_snapshot(self, policy: SnapshotPolicy, request: Request, start: int, stop: int) -> int:
        """Has the step save a request's state if that is due. Returns where the request's tokens must then stop."""
        stop = policy.end_of_chunk(request, start, stop, itertools.islice(self._waiting.values(), MAX_COMPARED_PROMPTS))
        fills_last_page = stop == request.num_tokens and stop % self._page_size == 0
        # While drafts are being verified, a request may be further on than the controller knows.
        if fills_last_page and not any(earlier.step.num_drafts for earlier in self._in_flight):
            policy.save_answer(request)
        return stop

    def _schedule_scoring(self, request: Request, stop: int, step: StepPlan, in_flight: _StepInFlight) -> None:
        """Asks for the prompt logprobs or hidden states, up to `stop`, of the request that was added last."""
        stop = min(stop, request.num_to_score)
        if stop <= request.num_scored:
            return
        span = PromptSpan(
            index=len(step.slots) - 1, start=request.num_scored, stop=stop, top=request.sampling.prompt_logprobs
        )
        step.prompt_spans.append(span)
        in_flight.scored_requests.append(request)
        if request.needs_prompt_logprobs:
            self._scoring_budget -= stop - request.num_scored
        request.num_scored = stop

    def _schedule_sample(self, request: Request, step: StepPlan, in_flight: _StepInFlight) -> None:
        """Has the request that was added last sample a token."""
        sampling = request.sampling
        if sampling.constrained:
            step.masked.append(request.slot)
        if sampling.logprobs is not None:
            step.logprobs[len(step.samples)] = sampling.logprobs
        # After a chunk of prefill, the next step must first release the pages that fell behind a sliding window.
        must_slide = step.counts[-1] > 1 and self._tables.has_sliding_window
        if sampling.logprobs is None and not sampling.constrained and not must_slide:
            most_tokens = self._tables.most_tokens_held(request.num_tokens)
            request.steady_until = min(request.max_num_tokens, most_tokens + 1)
            if self._snapshot_policy:  # The step that fills a page saves the state, which the bulk path cannot do.
                end_of_page = (request.num_tokens // self._page_size + 1) * self._page_size
                request.steady_until = min(request.steady_until, end_of_page)
        step.samples.append(len(step.slots) - 1)
        in_flight.sampled_requests.append(request)
        request.num_tokens += 1
        request.num_uncomputed_tokens = 1

    def _grow(self, request: Request, step: StepPlan) -> bool:
        """Finds the pages for a request's next step, by preemption if need be. Returns whether it still runs."""
        num_free = self._pool.num_free
        while True:
            entries = self._tables.advance(request.pages, request.num_computed_tokens, request.num_tokens)
            if entries is not None:
                break
            victim = self._queue.surplus()
            if victim is None or victim.slot in step.slots:
                # Requests are planned oldest first, so the newest one is not in the step yet.
                victim = next(reversed(self._running.values()))
            self._preempt(victim)
            if victim is request:
                return False
        step.new_pages += [(request.slot, *entry) for entry in entries]
        if self._pool.num_free > num_free:
            self._short_of_pages = None
        return True

    # Waiting requests.

    def _make_room_for_first(self) -> None:
        """Preempts requests of large groups, until the first waiting request has room.

        This comes before anything is planned for the step, since a planned request cannot be taken out again.
        """
        first = self._queue.first()
        while victim := self._queue.surplus():
            if not self._queue.gives_way(victim, first) or self._has_room_for(first):
                return
            self._preempt(victim)

    def _has_room_for(self, request: Request) -> bool:
        if not self._free_slots:
            return False
        num_cached = self._find_cached_pages(request)
        # Where decoding takes nearly all of a step's tokens, a prompt would be read one token at a time.
        first_chunk = min(request.num_tokens - num_cached * self._page_size, self._step_tokens // 4)
        if len(self._running) + first_chunk > self._step_tokens:
            return False
        return self._tables.num_pages_needed(request.pages, num_cached, request.num_tokens) <= self._pool.num_free

    def _schedule_waiting(self, step: StepPlan, in_flight: _StepInFlight) -> None:
        """Starts waiting requests in turn, for as long as there are tokens, slots and pages for them.

        A request that lacks pages is never overtaken, or long prompts would starve. One that waits for its last token
        or for its prefix is passed over, but those behind it must leave it a slot and its pages.
        """
        passed_over: set[int] = set()
        num_reserved_slots = 0
        num_reserved_pages = 0
        while self._token_budget and len(self._free_slots) > num_reserved_slots:
            request = self._next_waiting(passed_over)
            if request is None or request is self._short_of_pages or not self._encoder_has_room(request, step):
                return
            if request.is_fully_scheduled:  # It ends with the token that is in flight, and needs nothing more.
                passed_over.add(request.id)
                continue

            num_cached = self._find_cached_pages(request)
            num_needed = self._tables.num_pages_needed(request.pages, num_cached, request.num_tokens)
            if self._snapshot_policy and self._snapshot_policy.must_wait(request, num_cached):
                if request.state is RequestState.WAITING:
                    request.state = RequestState.WAITING_FOR_PREFIX
                passed_over.add(request.id)
                num_reserved_slots += 1
                num_reserved_pages += num_needed
                continue
            if num_needed > self._pool.num_free:
                self._short_of_pages = request
                return
            if num_needed + num_reserved_pages > self._pool.num_free:
                return
            self._short_of_pages = None

            if request.state is not RequestState.WAITING_FOR_LAST_TOKEN:
                # If the step has other requests, the prefix loads from host memory meanwhile, and this one waits.
                is_loading = bool(step.slots) and self._tables.bring_back(request.pages, num_cached)
                request.state = RequestState.WAITING_FOR_PREFIX if is_loading else RequestState.WAITING
            if request.state is RequestState.WAITING:
                self._start(request, num_cached, step)
                self._schedule_tokens(request, step, in_flight)
            else:
                passed_over.add(request.id)
                num_reserved_slots += 1
                num_reserved_pages += num_needed

    def _next_waiting(self, passed_over: set[int]) -> Request | None:
        """Once the step scores all that it may, requests for prompt logprobs let other groups go first."""
        if len(passed_over) >= min(len(self._waiting), MAX_PASSED_OVER):
            return None
        for _ in range(MAX_PASSED_OVER):
            request = self._queue.first(passed_over)
            if self._scoring_budget or not request.needs_prompt_logprobs:
                return request
            self._queue.pass_turn(request)
        return None

    def _encoder_has_room(self, request: Request, step: StepPlan) -> bool:
        """An encoder reads a whole prompt in the step that starts it, and has a token budget of its own."""
        if not request.inputs.num_encoder_tokens:
            return True
        num_planned = sum(new.num_encoder_tokens for new in step.new_slots)
        return num_planned + request.inputs.num_encoder_tokens <= self._step_tokens

    def _find_cached_pages(self, request: Request) -> int:
        return self._tables.find(request.pages, request.num_skippable_tokens)

    def _start(self, request: Request, num_cached_pages: int, step: StepPlan) -> None:
        num_cached_tokens = num_cached_pages * self._page_size
        num_encoder_tokens = request.inputs.num_encoder_tokens
        request.state = RequestState.RUNNING
        request.slot = self._free_slots.pop()
        request.num_uncomputed_tokens = request.num_tokens - num_cached_tokens - num_encoder_tokens
        if request.num_tokens == request.num_prompt_tokens:
            request.num_cached_tokens = num_cached_tokens
        self._tables.open(request.pages, num_cached_pages, request.num_tokens)
        if self._snapshot_policy:
            self._snapshot_policy.start(request, num_cached_pages, step)
        self._queue.start(request)
        new_slot = NewSlot(
            slot=request.slot,
            token_ids=request.token_ids.copy(),
            prompt_length=request.num_prompt_tokens,
            sampling=request.sampling,
            pages=[table.copy() for table in request.pages.tables],
            num_encoder_tokens=num_encoder_tokens,
        )
        step.new_slots.append(new_slot)

    # Results, and requests that leave their slots.

    def _retire_drafts(self, sampled: list[Request], token_ids: list[int], outputs: Outputs) -> None:
        """Takes in a step that verified drafts. Tokens after a request's stop token or its last one are dropped."""
        queries = len(token_ids) // len(sampled)
        acceptance = Acceptance(drafted=[0] * (queries - 1), accepted=[0] * (queries - 1))
        for index, request in enumerate(sampled):
            if request.state is RequestState.FINISHED:
                continue
            entries = token_ids[index * queries : (index + 1) * queries]
            num_kept = self._append_tokens(request, entries, outputs)
            acceptance.num_requests += 1
            for draft in range(queries - 1 - entries.count(NO_DRAFT)):
                acceptance.drafted[draft] += 1
            for draft in range(num_kept - 1):
                acceptance.accepted[draft] += 1
            if logprobs := outputs.logprobs.get(request.id):
                logprobs.rows = logprobs.rows[: len(logprobs.rows) // queries * num_kept]
        outputs.acceptance = acceptance

    def _append_tokens(self, request: Request, entries: list[int], outputs: Outputs) -> int:
        """Gives a request the tokens among its entries of a StepResult, until it finishes. Returns how many."""
        for num_kept, token in enumerate(entries):
            if token == NOT_FINITE:
                self._fail_non_finite([request], [token], outputs)
            if token < 0 or request.state is RequestState.FINISHED:
                return num_kept
            if num_kept:  # Scheduling the step counted on only one token.
                request.num_tokens += 1
            request.token_ids.append(token)
            outputs.ids.append(request.id)
            outputs.token_ids.append(token)
            if len(request.token_ids) >= request.review_at or token in request.sampling.stop_token_ids:
                self._publish_and_check_stop(request, outputs)
        return len(entries)

    def _publish_and_check_stop(self, request: Request, outputs: Outputs) -> None:
        """Publishes the request's full pages, and checks whether it has finished.

        It runs after a request's first and last token, any that completes a page, and any that follows a preemption.
        """
        num_known = len(request.token_ids)
        if num_known == request.num_prompt_tokens + 1:
            outputs.cached_tokens[request.id] = request.num_cached_tokens
        num_computed = num_known - 1  # The newest token has only been sampled.
        self._tables.publish(request.pages, num_computed)
        if self._snapshot_policy:
            self._snapshot_policy.publish(request)
        end_of_page = (num_computed // self._page_size + 1) * self._page_size
        request.review_at = min(request.max_num_tokens, end_of_page + 1)
        if request.state is RequestState.WAITING_FOR_LAST_TOKEN:
            self._wait_for_tokens_in_flight(request)

        stopped = request.token_ids[-1] in request.sampling.stop_token_ids
        if stopped or num_known == request.max_num_tokens:
            outputs.finished[request.id] = "stop" if stopped else "length"
            self._finish(request)

    def _fail_non_finite(self, sampled: list[Request], token_ids: list[int], outputs: Outputs) -> None:
        """Within a chunk, a NaN also spreads to earlier tokens. So no other request may find any of these pages."""
        for request, token in zip(sampled, token_ids, strict=True):
            if token < 0 and request.state is not RequestState.FINISHED:
                self._finish(request)
                self._tables.forget(request.pages)
                outputs.non_finite.append(request.id)

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self._queue.preempt(request)
        self._wait_for_tokens_in_flight(request)
        if not request.is_fully_scheduled:  # Otherwise it has lost nothing.
            self._num_preemptions += 1

    @staticmethod
    def _wait_for_tokens_in_flight(request: Request) -> None:
        """A preempted request resumes from its token ids, so all of them must have reached the controller."""
        if request.num_tokens_in_flight:
            request.state = RequestState.WAITING_FOR_LAST_TOKEN
            request.review_at = 0
        else:
            request.state = RequestState.WAITING

    def _finish(self, request: Request) -> None:
        self._queue.remove(request)
        if request.state is RequestState.RUNNING:
            self._release(request)
        request.state = RequestState.FINISHED

    def _release(self, request: Request) -> None:
        """Frees a running request's slot and pages."""
        if self._snapshot_policy:
            self._snapshot_policy.release(request)
        self._tables.close(request.pages)
        self._free_slots.append(request.slot)
        request.slot = -1
        request.steady_until = 0
        self._short_of_pages = None
