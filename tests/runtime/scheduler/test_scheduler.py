"""The scheduler against a worker made of dicts, whose next token depends on all that it finds in its pages."""

import collections
import itertools
import zlib
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hocket.runtime.model.cache_layout import window_pages
from hocket.runtime.protocol.frontend_messages import Generate, NewRequest
from hocket.runtime.protocol.inputs import ExtraKey, Inputs
from hocket.runtime.protocol.worker_messages import Sampling, StepResult
from hocket.runtime.scheduler import page_tables
from hocket.runtime.scheduler.generation import GenerationScheduler
from hocket.runtime.scheduler.page_hashes import extend_hashes
from hocket.runtime.scheduler.page_pool import PagePool
from hocket.runtime.scheduler.replica_scheduler import ReplicaScheduler
from hocket.runtime.scheduler.request import Request, RequestState

PAGE, STOP = 4, 6


def following(context):
    return zlib.crc32(bytes(context)) % 7


def with_answer(prompt, num_tokens):
    token_ids = list(prompt)
    for _ in range(num_tokens):
        token_ids.append(following(token_ids))
    return token_ids


class PaperWorker:
    """Copies that the step does not wait for end after it, and meanwhile their pages may hold anything."""

    def __init__(self, windows=(None,), recurrent=False):
        self.ids, self.table, self.last_sampled_step, self.windows = {}, {}, {}, windows
        self.pages, self.host, self.loaded = collections.defaultdict(dict), {}, 0
        self.states = {} if recurrent else None

    def copy(self, copies):
        self.host |= {slot: dict(self.pages[page]) for page, slot in copies.saves}
        self.pages |= {page: dict(self.host[slot]) for page, slot in copies.loads}
        self.loaded += len(copies.loads)

    def run(self, step):
        self.last_sampled_step |= {new.slot: 0 for new in step.new_slots}
        assert all(self.last_sampled_step[slot] <= step.needs_tokens_through < step.number for slot in step.slots)
        self.ids |= {new.slot: list(new.token_ids) for new in step.new_slots}
        for new in step.new_slots:
            for table, pages in enumerate(new.pages):
                self.table |= {(new.slot, table, index): page for index, page in enumerate(pages)}
        self.table |= {(slot, table, index): page for slot, table, index, page in step.new_pages}
        work, copies = list(zip(step.slots, step.starts, step.counts, strict=True)), step.copies
        busy = {page for page, _ in copies.saves + copies.loads} if copies and not copies.awaited else set()
        if copies and copies.awaited:
            self.copy(copies)
        for (slot, start, count), table in itertools.product(work, range(len(self.windows))):
            for at in range(start, start + count):
                self.pages[self.table[slot, table, at // PAGE]][at % PAGE] = table, self.ids[slot][: at + 1]
        for (slot, start, count), (table, window) in itertools.product(work, enumerate(self.windows)):
            for at in range(max(0, start + 1 - window) if window else 0, start + count):
                page = self.table[slot, table, at // PAGE]
                assert page not in busy and self.pages[page][at % PAGE] == (table, self.ids[slot][: at + 1])
        if busy:
            self.copy(copies)
        if self.states is not None:
            self.states |= {to: self.states[source] for to, source in step.restores}
            for slot, start, count in work:
                assert not start or self.states[slot] == self.ids[slot][:start]
                self.states[slot] = self.ids[slot][: start + count]
            self.states |= {to: self.states[source] for to, source in step.saves}
        for index in step.samples:
            slot, start, count = work[index]
            assert len(self.ids[slot]) == start + count
            self.ids[slot].append(following(self.ids[slot]))
            self.last_sampled_step[slot] = step.number
        spans = [list(range(span.start, span.stop)) for span in step.prompt_spans]
        return StepResult([self.ids[step.slots[index]][-1] for index in step.samples], prompt_logprobs=spans)


requests = st.fixed_dictionaries(
    dict(
        prompt=st.builds(
            lambda n, tail: [1] * n + tail, st.integers(0, 12), st.lists(st.integers(0, 1), min_size=1, max_size=6)
        ),
        answered=st.sampled_from([0, 0, 0, 3, 7]),  # The prompt goes on with that much of its own answer.
        max_tokens=st.integers(1, 14),
        stops=st.booleans(),
        scored=st.booleans(),
        group=st.sampled_from([0, 0, 0, 1, 1, 2, 3]),
        arrives=st.integers(0, 12),
        cancelled_after=st.none() | st.integers(0, 12),
    )
)


@mock.patch("hocket.runtime.scheduler.generation.turn_size", lambda slots: 1 + slots // 4)
@settings(max_examples=1000)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(8, 14),
    st.integers(1, 6),
    st.integers(1, 20),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([1, 1, 2, 3]),
    st.sampled_from([1, 1, 2, 4]),
    st.sampled_from([(None,), (None,), (1,), (5,), (None, 3), (None, None, 8), (None, 2, 6)]),
    st.sampled_from([0, 0, 1, 3, 40]),
    st.sampled_from([0, 0, 1, 3, 16]),
)
def test_every_request_gets_its_own_tokens_once_and_every_page_returns(
    load, pages, slots, budget, depth, caching, dp_size, pp_size, windows, host, snapshots
):
    slots, in_flight = min(slots, budget), collections.deque()
    load = [request | dict(prompt=with_answer(request["prompt"], request["answered"])[:18]) for request in load]
    workers = [PaperWorker(windows, recurrent=snapshots > 0) for _ in range(dp_size)]
    pages += sum(min(8, window_pages(window, budget, PAGE) or 8) for window in windows) - 8  # The longest just fits.
    each = [
        GenerationScheduler(pages, PAGE, slots, budget, caching, windows, host, snapshots * caching, scored_tokens=5)
        for _ in workers
    ]
    scheduler = ReplicaScheduler(each, pp_size, depth + pp_size - 1)
    tokens, scored, reasons = collections.defaultdict(list), collections.defaultdict(list), {}
    for tick in range(3000):
        for number, request in enumerate(load):
            if tick == request["arrives"]:
                stops = frozenset([STOP] if request["stops"] else [])
                sampling = Sampling(stop_token_ids=stops, prompt_logprobs=0 if request["scored"] else None)
                prompt = list(request["prompt"])
                scheduler.add(
                    NewRequest(
                        number, Inputs(prompt), Generate(request["max_tokens"], sampling), group=request["group"]
                    )
                )
            if tick - request["arrives"] == request["cancelled_after"]:
                scheduler.cancel(number)
                reasons.setdefault(number, "cancelled")
        while steps := scheduler.schedule():
            for dp_rank, step in enumerate(steps):
                assert sum(step.counts) <= budget and all(step.counts)
                assert len(set(step.slots)) == len(step.slots) and set(step.slots) <= set(range(slots))
                in_flight.append((dp_rank, workers[dp_rank].run(step)))
        if in_flight:
            outputs = scheduler.retire(*in_flight.popleft())
            for number, token in zip(outputs.ids, outputs.token_ids, strict=True):
                assert number not in reasons
                tokens[number].append(token)
            for number, positions in outputs.prompt_logprobs.items():
                scored[number] += positions
            reasons |= outputs.finished
        elif tick > 24:
            break

    stats = scheduler.stats
    assert (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)
    for policy in filter(None, (one._snapshot_policy for one in each)):
        store = policy._snapshots
        snapshot_slots = store._blank + [store.remove(page_hash) for page_hash in list(store._owner_of)]
        assert sorted(snapshot_slots) == list(range(slots, slots + snapshots))
    for number, request in enumerate(load):
        expected, stopped = [], False
        while len(expected) < request["max_tokens"] and not stopped:
            expected.append(following(request["prompt"] + expected))
            stopped = request["stops"] and expected[-1] == STOP
        if reasons[number] == "cancelled":
            assert tokens[number] == expected[: len(tokens[number])]
        else:
            assert (tokens[number], reasons[number]) == (expected, "stop" if stopped else "length")
            assert scored[number] == list(range(len(request["prompt"]) - 1) if request["scored"] else [])


def test_a_second_step_is_planned_before_the_first_one_ends():
    scheduler = GenerationScheduler(8, PAGE, 2, 5, True)
    scheduler.add(Request.of(NewRequest(0, Inputs([1, 2, 3]), Generate(9, Sampling()))))
    scheduler.add(Request.of(NewRequest(1, Inputs([4] * 9), Generate(9, Sampling()))))
    first, second = scheduler.schedule(), scheduler.schedule()
    assert (first.starts, first.counts, first.samples) == ([0, 0], [3, 2], [0])
    assert (second.starts, second.counts, second.samples) == ([2, 3], [4, 1], [1])


@pytest.mark.parametrize("pp_size", [2, 3, 4])
def test_a_pipeline_has_a_step_for_every_stage_and_none_waits_for_another_in_it(pp_size):
    scheduler, worker = (
        ReplicaScheduler([GenerationScheduler(999, PAGE, 12, 99, True)], pp_size, pp_size + 1),
        PaperWorker(),
    )
    for number in range(12):
        scheduler.add(NewRequest(number, Inputs([number]), Generate(60, Sampling())))
    in_flight = collections.deque()
    for tick in range(50):
        while steps := scheduler.schedule():
            in_flight.append((steps[0], worker.run(steps[0])))
        step, result = in_flight.popleft()
        if tick > 3 * pp_size:
            assert len(in_flight) == pp_size
            assert len(step.slots) == 12 // pp_size and step.needs_tokens_through <= step.number - pp_size
        scheduler.retire(0, result)


def test_requests_spread_over_the_dp_ranks_and_follow_their_prefix():
    scheduler, workers = (
        ReplicaScheduler([GenerationScheduler(99, PAGE, 9, 99, True) for _ in range(3)], 1, 1),
        [PaperWorker() for _ in "abc"],
    )

    def started(*prompts):
        for prompt in prompts:
            scheduler.add(NewRequest(sum(prompt), Inputs(prompt), Generate(1, Sampling())))
        steps = scheduler.schedule()
        for dp_rank, step in enumerate(steps):
            scheduler.retire(dp_rank, workers[dp_rank].run(step))
        return [step.starts for step in steps]

    assert started([1] * 5, [2] * 5, [3] * 5) == [[0], [0], [0]]
    assert started([3] * 6) == [[], [], [4]]
    assert max(map(len, started(*([3] * n for n in range(5, 14))))) <= 4


def test_the_pool_takes_blank_pages_first_and_then_evicts_a_prefix_from_its_end():
    pool, hashes = PagePool(4), [b"a", b"b", b"c"]
    pages = pool.take([], 3)
    for page, page_hash in zip(pages, hashes, strict=True):
        pool.publish(page, page_hash)
    pool.release(pages)
    assert len(pool.take([], 2)) == 2
    assert [page_hash in pool for page_hash in hashes] == [True, True, False]
    assert pool.num_needed(hashes[:2], 1) == 3 and pool.num_free == 2 and pool.take(hashes[:2], 0) == pages[:2]


class Bench:
    def __init__(self, pages, budget, windows=(None,), host=0):
        self.scheduler = ReplicaScheduler([GenerationScheduler(pages, PAGE, 4, budget, True, windows, host)], 1, 1)
        self.worker = PaperWorker(windows)
        self.cached, self.steps, self.used, self.numbers = {}, [], [], itertools.count()

    def add(self, prompt, tokens=1):
        self.scheduler.add(NewRequest(number := next(self.numbers), Inputs(list(prompt)), Generate(tokens, Sampling())))
        return number

    def step(self):
        self.steps += self.scheduler.schedule()
        self.used.append(self.scheduler.stats.used_pages)
        self.cached |= self.scheduler.retire(0, self.worker.run(self.steps[-1])).cached_tokens

    def cached_tokens(self, prompt, tokens=1):
        number = self.add(prompt, tokens)
        while number not in self.cached or (tokens > 1 and self.scheduler.stats.running):
            self.step()
        return self.cached[number]


def test_a_window_holds_few_pages_however_long_its_request_and_its_end_is_found_again():
    bench, prompt = Bench(8, 8, windows=(6,)), [n % 251 for n in range(1000)]
    assert bench.cached_tokens(prompt, 4) == 0 and max(bench.used) <= 5 and max(bench.used[-3:]) <= 3
    assert bench.cached_tokens([*prompt, 7]) == 1000
    assert bench.cached_tokens(prompt[:500]) == 0


def test_pages_behind_a_window_go_to_the_layers_without_one():
    bench = Bench(100 + 3 * 5, 8, windows=(None, 6, 6, 6))
    bench.cached_tokens([n % 251 for n in range(300)], 100)
    assert bench.scheduler.stats.preemptions == 0 and max(bench.used) == (100 + 3 * 3 + 3) // 4


@pytest.mark.parametrize(("host", "found"), [(0, 0), (64, 40)])
def test_an_evicted_prefix_returns_from_the_host(host, found):
    bench = Bench(12, 64, host=host)
    assert [bench.cached_tokens([token] * 41) for token in (1, 2, 3, 1, 2)] == [0, 0, 0, found, found]
    assert bench.worker.loaded == found // 2


def test_others_decode_without_waiting_while_a_prefix_returns(monkeypatch):
    monkeypatch.setattr(page_tables, "COPIED_TOKENS", 8)
    bench = Bench(40, 64, host=200)
    for token in range(1, 6):
        bench.cached_tokens([token] * 41)
    bench.add([9], 30)
    bench.step()
    bench.steps.clear()
    assert bench.cached_tokens([1] * 41) == 40
    loading = [step for step in bench.steps if step.copies and step.copies.loads]
    assert len(loading) == 5 and all(step.counts == [1] and not step.copies.awaited for step in loading)


def test_a_request_whose_prefix_returns_holds_up_no_other_and_keeps_its_slot(monkeypatch):
    monkeypatch.setattr(page_tables, "COPIED_TOKENS", 8)
    bench = Bench(40, 64, host=200)
    for token in range(1, 6):
        bench.cached_tokens([token] * 41)
    bench.add([9], 30)
    bench.step()
    returning = bench.add([1] * 41)
    behind = [bench.add([token], 30) for token in (10, 11, 12)]
    bench.step()
    assert [number in bench.cached for number in (returning, *behind)] == [False, True, True, False]
    for _ in range(5):
        bench.step()
    assert bench.cached[returning] == 40


def test_a_preempted_request_that_awaits_its_last_token_holds_up_no_other():
    scheduler = GenerationScheduler(3, PAGE, 2, 99, False)
    scheduler.add(Request.of(NewRequest(0, Inputs([1] * 4), Generate(9, Sampling()))))
    preempted = Request.of(NewRequest(1, Inputs([2] * 8), Generate(1, Sampling())))
    scheduler.add(preempted)
    scheduler.add(Request.of(NewRequest(2, Inputs([3]), Generate(9, Sampling()))))
    scheduler.schedule()
    assert [new.token_ids for new in scheduler.schedule().new_slots] == [[3]]
    assert preempted.state is RequestState.WAITING_FOR_LAST_TOKEN
    assert scheduler.retire(StepResult([5, 5])).finished == {1: "length"}
    assert preempted.state is RequestState.FINISHED


def test_an_extra_key_separates_the_pages_from_its_own_on():
    def hashes(*keys):
        return extend_hashes([], [1] * 12, PAGE, 3, keys)

    def shared(first, second):
        return [one == other for one, other in zip(first, second, strict=True)]

    assert shared(hashes(), hashes(ExtraKey(0, b"a"))) == [False, False, False]
    assert shared(hashes(), hashes(ExtraKey(7, b"a"))) == [True, False, False]
    assert shared(hashes(ExtraKey(8, b"a")), hashes(ExtraKey(8, b"b"))) == [True, True, False]
    assert shared(hashes(ExtraKey(0, b"ab")), hashes(ExtraKey(0, b"a"), ExtraKey(0, b"b"))) == [False, False, False]


def test_pages_are_saved_before_a_step_needs_them():
    bench = Bench(80, 16, host=200)
    for token in range(40):
        bench.cached_tokens([token] * 16)
    copies = [step.copies for step in bench.steps if step.copies]
    assert sum(len(each.saves) for each in copies) >= 80 and not any(each.awaited for each in copies)
