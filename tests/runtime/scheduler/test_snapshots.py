"""Snapshots of recurrent states, against a worker whose state is the list of the tokens that it has read."""

import collections
import itertools
import random
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hocket.runtime.protocol.frontend_messages import Generate, NewRequest
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import REJECTED, Sampling, StepResult
from hocket.runtime.scheduler.generation import GenerationScheduler
from hocket.runtime.scheduler.page_tables import Lookahead
from hocket.runtime.scheduler.request import Request

PAGE = 4
NUM_DRAFTS = 2


def following(context):
    return zlib.crc32(bytes(context)) % 251


def answer_to(prompt, num_tokens):
    token_ids = list(prompt)
    for _ in range(num_tokens):
        token_ids.append(following(token_ids))
    return token_ids[len(prompt) :]


class StateWorker:
    """As in the real one, a step that verifies drafts leaves the states as they are, until a request's next step."""

    def __init__(self, rng):
        self.rng = rng
        self.ids = {}
        self.states = {}
        self.uncommitted = set()

    def run(self, step):
        for new in step.new_slots:
            self.ids[new.slot] = list(new.token_ids)
            self.uncommitted.discard(new.slot)
        for slot in self.uncommitted.intersection(step.slots):
            self.states[slot] = self.ids[slot][:-1]
            self.uncommitted.remove(slot)
        self.states |= {target: self.states[source] for target, source in step.restores}
        token_ids = []
        for index, (slot, start, count) in enumerate(zip(step.slots, step.starts, step.counts, strict=True)):
            ids = self.ids[slot]
            if index in step.samples:
                start = len(ids) - count  # The step's own start is only a lower bound.
            assert not start or self.states[slot] == ids[:start]
            if step.num_drafts:
                self.states[slot] = ids[:start]
                self.uncommitted.add(slot)
            else:
                self.states[slot] = ids[: start + count]
            if index in step.samples:
                num_accepted = self.rng.randint(0, step.num_drafts)
                sampled = answer_to(ids, 1 + num_accepted)
                ids += sampled
                token_ids += sampled + [REJECTED] * (step.num_drafts - num_accepted)
        self.states |= {target: self.states[source] for target, source in step.saves}
        return StepResult(token_ids)


class Engine:
    def __init__(self, slots, snapshots, pages=999, depth=2, draft_rate=0, seed=0):
        lookahead = Lookahead(positions=3 * NUM_DRAFTS + 1, hashed_tokens=1) if draft_rate else Lookahead()
        self.scheduler = GenerationScheduler(pages, PAGE, slots, 24, True, num_snapshots=snapshots, lookahead=lookahead)
        self.rng = random.Random(seed)
        self.worker = StateWorker(self.rng)
        self.depth = depth
        self.draft_rate = draft_rate
        self.numbers = itertools.count()
        self.num_computed = 0

    def text(self, num_tokens):
        return [self.rng.randrange(251) for _ in range(num_tokens)]

    def generate(self, prompts, max_tokens=1, stop_token_ids=()):
        """Returns the finished requests, whose answers have been checked."""
        task = Generate(max_tokens, Sampling(stop_token_ids=frozenset(stop_token_ids)))
        requests = [Request.of(NewRequest(next(self.numbers), Inputs(list(prompt)), task)) for prompt in prompts]
        for request in requests:
            self.scheduler.add(request)
        results = collections.deque()
        while self.scheduler.num_requests or results:
            while len(results) < self.depth and (step := self.scheduler.schedule()):
                only_decodes = len(step.samples) == sum(step.counts) and not step.new_slots
                if only_decodes and self.rng.random() < self.draft_rate:
                    step.num_drafts = NUM_DRAFTS
                self.num_computed += sum(step.counts)
                results.append(self.worker.run(step))
            self.scheduler.retire(results.popleft())
        for prompt, request in zip(prompts, requests, strict=True):
            assert request.token_ids == prompt + answer_to(prompt, len(request.token_ids) - len(prompt))
        return requests

    def cached_tokens(self, prompt):
        return self.generate([prompt])[0].num_cached_tokens


@settings(max_examples=150)
@given(
    snapshots=st.sampled_from([1, 3, 12]),
    pages=st.sampled_from([18, 30, 999]),
    depth=st.integers(1, 3),
    draft_rate=st.sampled_from([0.1, 0.5, 1]),
    seed=st.integers(0, 9999),
)
def test_a_restored_state_is_exact_whichever_steps_verify_drafts(snapshots, pages, depth, draft_rate, seed):
    engine = Engine(3, snapshots, pages, depth, draft_rate, seed)
    system = engine.text(5)
    histories = [system] * 4
    for _ in range(3):
        prompts = [history + engine.text(engine.rng.randint(1, 5)) for history in histories]
        requests = engine.generate(prompts, engine.rng.randint(1, 12), stop_token_ids=range(20))
        histories = [request.token_ids for request in requests]


@settings(max_examples=60)
@given(slots=st.integers(1, 8), depth=st.integers(1, 2), keeps_answers=st.booleans(), seed=st.integers(0, 9999))
def test_every_turn_resumes_from_the_last_full_page_that_it_repeats(slots, depth, keeps_answers, seed):
    engine = Engine(slots, 2 * slots + 4, depth=depth, seed=seed)
    engine.generate([engine.text(9) for _ in range(3 * slots + 4)], 6)  # These leave no snapshot's slot blank.
    system = engine.text(9)
    histories = [system + engine.text(9) for _ in range(slots)]
    for turn in range(5):
        engine.rng.shuffle(histories)
        prompts = [history + engine.text(engine.rng.randint(1, 9)) for history in histories]
        requests = engine.generate(prompts, engine.rng.randint(1, 14), stop_token_ids=range(20))
        if turn:
            for history, request in zip(histories, requests, strict=True):
                assert len(history) - request.num_cached_tokens <= PAGE
        histories = [request.token_ids for request in requests] if keeps_answers else prompts


def test_with_one_snapshot_for_each_conversation_answers_do_not_push_out_prompts():
    engine = Engine(slots=4, snapshots=4)
    requests = engine.generate([engine.text(9) for _ in range(4)], 12)
    requests = engine.generate([request.token_ids + engine.text(3) for request in requests], 12)
    assert [request.num_cached_tokens for request in requests] == [8] * 4


def test_a_long_conversation_pushes_out_neither_an_older_one_nor_the_fork_that_it_started_from():
    engine = Engine(slots=4, snapshots=5)
    older = engine.text(9)
    system = engine.text(13)
    engine.generate([older, system + engine.text(2)])
    history = system + engine.text(9)
    assert engine.cached_tokens(system + engine.text(2)) == 12
    for _ in range(8):
        history = engine.generate([history], 6)[0].token_ids + engine.text(5)
    assert engine.cached_tokens(older) == 8
    assert engine.cached_tokens(system + engine.text(2)) == 12


@pytest.mark.parametrize("system_tokens", [8, 60])
def test_system_prompts_are_computed_once_when_their_users_arrive_together(system_tokens):
    engine = Engine(slots=8, snapshots=20)
    systems = [engine.text(system_tokens), engine.text(system_tokens)]
    engine.generate([systems[user % 2] + engine.text(10) for user in range(12)])
    assert engine.num_computed == 2 * system_tokens + 12 * 10
