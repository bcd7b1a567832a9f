"""The scheduler against a worker made of dicts, whose next token depends on all that it finds in its pages."""

import collections
import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from hocket.runtime.engine.frontend_messages import NewRequest
from hocket.runtime.engine.page_pool import PagePool
from hocket.runtime.engine.scheduler import Scheduler
from hocket.runtime.engine.worker_messages import Sampling, StepResult

PAGE, STOP = 4, 6


def following(context):
    return zlib.crc32(bytes(context)) % 7


class PaperWorker:
    def __init__(self):
        self.ids, self.table, self.slots = {}, {}, {}

    def run(self, plan):
        self.ids |= {new.row: list(new.token_ids) for new in plan.new_rows}
        self.table |= {(new.row, place): page for new in plan.new_rows for place, page in enumerate(new.pages)}
        self.table |= {(row, place): page for row, place, page in plan.new_pages}
        work = list(zip(plan.rows, plan.starts, plan.counts, strict=True))
        for row, start, count in work:
            for at in range(start, start + count):
                self.slots[self.table[row, at // PAGE], at % PAGE] = self.ids[row][: at + 1]
        for row, start, count in work:
            for at in range(start + count):
                assert self.slots[self.table[row, at // PAGE], at % PAGE] == self.ids[row][: at + 1]
        for index in plan.samples:
            row, start, count = work[index]
            assert len(self.ids[row]) == start + count
            self.ids[row].append(following(self.ids[row]))
        spans = [list(range(span.start, span.stop)) for span in plan.prompt_spans]
        return StepResult([self.ids[plan.rows[index]][-1] for index in plan.samples], prompt_logprobs=spans)


requests = st.fixed_dictionaries(
    dict(
        prompt=st.builds(
            lambda n, tail: [1] * n + tail, st.integers(0, 12), st.lists(st.integers(0, 1), min_size=1, max_size=6)
        ),
        max_tokens=st.integers(1, 14),
        stops=st.booleans(),
        scored=st.booleans(),
        arrives=st.integers(0, 12),
        cancelled_after=st.none() | st.integers(0, 12),
    )
)


@settings(max_examples=600)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(8, 14),
    st.integers(1, 6),
    st.integers(1, 20),
    st.integers(1, 3),
    st.booleans(),
)
def test_every_request_gets_its_own_tokens_once_and_every_page_returns(load, pages, rows, budget, depth, caching):
    scheduler, worker, in_flight = Scheduler(pages, PAGE, rows, budget, caching), PaperWorker(), collections.deque()
    tokens, scored, reasons = collections.defaultdict(list), collections.defaultdict(list), {}
    for tick in range(1000):
        for number, request in enumerate(load):
            if tick == request["arrives"]:
                stops = frozenset([STOP] if request["stops"] else [])
                sampling = Sampling(stop_token_ids=stops, prompt_logprobs=0 if request["scored"] else None)
                scheduler.add(NewRequest(number, list(request["prompt"]), request["max_tokens"], sampling))
            if tick - request["arrives"] == request["cancelled_after"]:
                scheduler.cancel(number)
                reasons.setdefault(number, "cancelled")
        while len(in_flight) < depth and (plan := scheduler.schedule()):
            assert sum(plan.counts) <= budget and min(plan.counts) > 0
            assert len(set(plan.rows)) == len(plan.rows) and max(plan.rows) < rows
            in_flight.append(worker.run(plan))
        if in_flight:
            outputs = scheduler.retire(in_flight.popleft())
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
    scheduler = Scheduler(8, PAGE, 2, 5, True)
    scheduler.add(NewRequest(0, [1, 2, 3], 9, Sampling()))
    scheduler.add(NewRequest(1, [4] * 9, 9, Sampling()))
    first, second = scheduler.schedule(), scheduler.schedule()
    assert (first.starts, first.counts, first.samples) == ([0, 0], [3, 2], [0])
    assert (second.starts, second.counts, second.samples) == ([2, 3], [4, 1], [1])


def test_the_pool_takes_blank_pages_first_and_then_evicts_a_prefix_from_its_end():
    pool = PagePool(4)
    pages = pool.take([], 3)
    for page, name in zip(pages, [b"a", b"b", b"c"], strict=True):
        pool.publish(page, name)
    pool.release(pages)
    assert len(pool.take([], 2)) == 2
    assert pool.find([b"a", b"b", b"c"]) == pages[:2]
    assert pool.take(pages[:2], 1) is None and pool.free == 2
