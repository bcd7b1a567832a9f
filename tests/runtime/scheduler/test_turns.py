"""Calls take turns in the schedulers, and a large call that is alone loses nothing by it."""

import collections
import itertools

import msgspec
import pytest

from hocket.runtime.protocol.frontend_messages import Generate, NewRequest, Pool, Submit
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import LogprobRows, Sampling, StepResult
from hocket.runtime.scheduler.generation import MAX_SCORED_TOKENS, GenerationScheduler
from hocket.runtime.scheduler.pooling import PoolingScheduler
from hocket.runtime.scheduler.replica_scheduler import ReplicaScheduler

PAGE, ENDLESS = 4, 10_000


class Engine:
    """The real schedulers, with two steps in flight, and a worker that always samples the same token."""

    def __init__(self, slots=256, pages=100_000, step_tokens=8192, dp_size=1, pp_size=1):
        schedulers = [GenerationScheduler(pages, PAGE, slots, step_tokens, True) for _ in range(dp_size)]
        self.scheduler = ReplicaScheduler(schedulers, pp_size, pp_size + 1)
        self.steps = []
        self.finished = []
        self.started = []  # the ids, in the order of their first tokens
        self.cached_tokens = {}
        self._in_flight = collections.deque()
        self._ids = itertools.count()
        self._groups = itertools.count()

    def call(self, n=1, max_tokens=ENDLESS, prompt_tokens=5, **sampling):
        """Returns the ids of its choices."""
        group = next(self._groups)
        ids = list(itertools.islice(self._ids, n))
        for request_id in ids:
            prompt = [group] * prompt_tokens
            self.scheduler.add(
                NewRequest(request_id, Inputs(prompt), Generate(max_tokens, Sampling(**sampling)), group=group)
            )
        return ids

    def step(self, count=1):
        """Returns the ids that gained a token in the last of those steps."""
        for _ in range(count):
            while steps := self.scheduler.schedule():
                self._in_flight.append(steps)
                self.steps += steps
            sampled = []
            for dp_rank, step in enumerate(self._in_flight.popleft()):
                scores = [LogprobRows(width=0, rows=b"")] * len(step.prompt_spans)
                outputs = self.scheduler.retire(dp_rank, StepResult([7] * len(step.samples), prompt_logprobs=scores))
                sampled += outputs.ids
                self.finished += outputs.finished
                self.started += outputs.cached_tokens
                self.cached_tokens |= outputs.cached_tokens
        return sampled

    def steps_until_finished(self, ids, most=1000):
        for steps in range(most):
            if set(ids) <= set(self.finished):
                return steps
            self.step()
        pytest.fail(f"They had not finished after {most} steps.")


@pytest.mark.parametrize(
    "engine",
    [
        dict(),
        dict(slots=2),
        dict(step_tokens=256),  # Decoding takes the whole budget.
        dict(pages=200),  # Pages run out before slots do.
        dict(slots=32, dp_size=3),
        dict(slots=32, pp_size=2),
    ],
    ids=str,
)
def test_a_one_token_request_is_answered_at_once_beside_1024_long_answers(engine):
    engine = Engine(**engine)
    engine.call(n=1024)
    engine.step(20)
    assert engine.steps_until_finished(engine.call(max_tokens=1, prompt_tokens=30)) <= 5


def test_it_is_also_answered_at_once_beside_many_large_calls_of_which_some_wait():
    engine = Engine()
    for _ in range(40):
        engine.call(n=100)
    engine.step(5)
    assert engine.steps_until_finished(engine.call(max_tokens=1)) <= 3


def test_a_small_request_keeps_its_pages_while_a_large_call_outgrows_the_cache():
    engine = Engine(pages=300)
    engine.call(n=1024)
    engine.step(5)
    small = engine.call(max_tokens=100)
    assert engine.steps_until_finished(small) <= 103
    assert engine.scheduler.stats.preemptions > 100


def test_a_large_call_that_is_alone_has_every_slot_and_starts_in_order():
    engine = Engine()
    ids = engine.call(n=1024, max_tokens=10)
    assert len(engine.step()) == 256
    assert engine.steps_until_finished(ids) <= 4 * 11
    assert engine.started == ids
    assert engine.scheduler.stats.preemptions == 0


def test_a_large_call_gets_its_slots_back():
    engine = Engine()
    large = engine.call(n=1024)
    engine.step(5)
    engine.steps_until_finished(engine.call(n=10, max_tokens=20))
    assert sorted(engine.step(3)) == large[:256]


def test_two_large_calls_share_the_slots_and_then_stop_preempting_each_other():
    engine = Engine()
    first = engine.call(n=1024)
    engine.step(5)
    engine.call(n=1024)
    sampled = engine.step(200)
    assert len(sampled) == 256
    assert len(set(sampled) & set(first)) == 128
    assert engine.scheduler.stats.preemptions == 128


def test_small_calls_start_in_order_of_arrival_with_their_choices_together():
    engine = Engine(pages=700)  # too few to keep a prompt until the rest of the queue has had a turn
    calls = [engine.call(n=8, max_tokens=3, prompt_tokens=41) for _ in range(200)]
    ids = list(itertools.chain(*calls))
    engine.steps_until_finished(ids)
    assert engine.started == ids
    assert sum(engine.cached_tokens.values()) == 200 * 7 * 40


def test_a_large_call_is_served_while_small_ones_overload_the_engine():
    engine = Engine(slots=16)
    for _ in range(2000):
        engine.call(max_tokens=4)
    engine.step(5)
    engine.steps_until_finished(engine.call(n=40, max_tokens=4))
    assert engine.scheduler.stats.waiting > 1700


def test_prompt_logprobs_come_in_small_chunks_and_a_plain_request_passes_them():
    engine = Engine()
    scored = [engine.call(max_tokens=1, prompt_tokens=4000, prompt_logprobs=128)[0] for _ in range(3)]
    (plain,) = engine.call()
    assert plain in engine.step()
    engine.steps_until_finished(scored)
    scored_by_step = [sum(span.stop - span.start for span in step.prompt_spans) for step in engine.steps]
    assert max(scored_by_step) == MAX_SCORED_TOKENS["cpu"]
    assert sum(scored_by_step) == 3 * 3999


def test_what_a_prompts_choices_share_travels_to_the_controller_once():
    prompt = list(range(8000))
    shared = dict(logit_bias=dict.fromkeys(prompt, 1.0), stop_token_ids=frozenset(prompt))
    choices = []
    for index in range(100):
        answer = [index] * ((index + 1) % 3)
        sampling = Sampling(noise_key=(index, 0), **shared)
        choices.append(NewRequest(index, Inputs(prompt + answer), Generate(9, sampling, num_answered=len(answer))))
    encoded = msgspec.msgpack.encode(Submit.of([choices]))
    assert len(encoded) < 2 * len(msgspec.msgpack.encode(choices[0]))
    assert list(msgspec.msgpack.decode(encoded, type=Submit).requests) == choices


def test_a_text_to_embed_waits_for_no_large_batch_whose_bundles_keep_their_order():
    scheduler = ReplicaScheduler([PoolingScheduler(max_texts=8, step_tokens=64)], 1, 1)

    def add(request_id, group):
        scheduler.add(NewRequest(request_id, Inputs([5] * 16, texts=[(16, 16)]), Pool(), group=group))

    def step():
        (planned,) = scheduler.schedule()
        vectors = dict.fromkeys(planned.slots, bytes(4))
        return list(scheduler.retire(0, StepResult([], prompt_states=vectors)).finished)

    for request_id in range(100):
        add(request_id, group=0)
    assert step() == [0, 1, 2, 3]
    add(100, group=1)
    assert step() == [100, 4, 5, 6]
