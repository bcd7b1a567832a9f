"""A slow grammar delays only its own request. Here a mask takes the time that the test says, on a clock of its own."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from hocket import EngineError, SamplingParams
from hocket.runtime.frontend import mask_scheduler
from hocket.runtime.frontend.choice import Stream
from hocket.runtime.frontend.grammar.masks import advance_grammars
from hocket.runtime.outputs import join_deltas
from hocket.workers.runners.decoder import DecoderRunner
from support.oracle import random_prompts
from support.processes import wait_for
from support.threads import ThreadLauncher, threaded_llm, wait_until_idle

PROMPT = {"prompt_token_ids": random_prompts(20)[0]}
SLOW_REGEX = "[a-k][0-9]" * 4
QUICK_REGEX = "[0-9][a-k]" * 4
OPTIONS = dict(max_num_seqs=32)


class Clock(threading.local):
    """Each thread has a time of its own, which passes only while it computes slow masks."""

    now = 0.0

    def __call__(self):
        return self.now


class Masks:
    """Gives the masks of SLOW_REGEX a cost. The background thread computes none until `may_run` is set."""

    def __init__(self, llm, slow_seconds):
        self.clock = Clock()
        self.may_run = threading.Event()
        self.slow_in_steps = 0  # slow masks that a step had to wait for
        self.in_background = []  # the grammars, in order
        self._slow = llm._frontend.input_processor.accept(PROMPT, params(SLOW_REGEX)).grammar.compiled
        self._slow_seconds = slow_seconds

    def advance(self, moves):
        num_slow = sum(grammar.compiled is self._slow for grammar, _ in moves)
        self.clock.now += num_slow * self._slow_seconds
        if threading.current_thread().name == "hocket-masks":
            self.in_background += [grammar for grammar, _ in moves]
            self.may_run.wait()
        else:
            self.slow_in_steps += num_slow
        advance_grammars(moves)


@contextlib.contextmanager
def timed_masks(llm, slow_seconds=0.056):
    masks = Masks(llm, slow_seconds)
    clocks = mock.Mock(thread_time=masks.clock, perf_counter=masks.clock)
    with mock.patch.multiple(mask_scheduler, time=clocks, advance_grammars=masks.advance, CHUNK_MASKS_PER_THREAD=1):
        try:
            yield masks
        finally:
            masks.may_run.set()


@pytest.fixture(scope="module")
def llm(tiny):
    with mock.patch.object(mask_scheduler, "num_mask_threads", return_value=4), threaded_llm(tiny(), **OPTIONS) as llm:
        yield llm


def params(regex, **settings):
    return SamplingParams(**dict(seed=5, max_tokens=12, structured_outputs={"regex": regex}) | settings)


class Call:
    """A request that runs while the test goes on."""

    def __init__(self, llm, sampling_params):
        self._deltas = []
        self._n = sampling_params.n
        self.stream = Stream(llm._frontend.input_processor.accept(PROMPT, sampling_params), self._deltas.append)
        llm._frontend.submit([self.stream])

    @property
    def finished(self):
        return sum(bool(delta.finish_reason) for delta in self._deltas) == self._n

    def outputs(self):
        wait_for(lambda: self.finished)
        return join_deltas("", None, self._deltas).outputs


def test_others_finish_while_a_slow_mask_is_computed_and_all_answers_stay_the_same(llm):
    slow_params = params(SLOW_REGEX, n=12)
    others = [params(QUICK_REGEX, n=2), SamplingParams(seed=5, max_tokens=12)]
    expected_slow, *expected_others = [result.outputs for result in llm.generate([PROMPT] * 3, [slow_params, *others])]
    with timed_masks(llm) as masks:
        slow = Call(llm, slow_params)
        wait_for(lambda: masks.in_background and not llm._frontend.replicas[0].choices)
        assert [Call(llm, other).outputs() for other in others] == expected_others
        assert not slow.finished and llm._frontend.held == 0
        masks.may_run.set()
        assert slow.outputs() == expected_slow
    # A choice holds up a step at most twice: in a chunk, and then alone. It needs at least 7 masks after its first.
    assert masks.slow_in_steps <= 2 * 12
    assert len(masks.in_background) >= 5 * 12


def test_quick_grammars_stay_on_their_replica_even_after_a_chunk_with_a_slow_one(llm):
    with timed_masks(llm) as masks:
        masks.may_run.set()
        with llm._frontend.lock:
            quick = Call(llm, params(QUICK_REGEX, n=3))
            slow = Call(llm, params(SLOW_REGEX))
        quick.outputs()
        slow.outputs()
    assert {grammar.compiled for grammar in masks.in_background} == {slow.stream.request.grammar.compiled}


def test_a_step_leaves_out_masks_that_are_only_too_many_together(llm):
    many = params(SLOW_REGEX, n=24, max_tokens=3)
    expected = llm.generate(PROMPT, many)[0].outputs
    with timed_masks(llm, slow_seconds=0.004) as masks:  # Even a chunk of them is not slow.
        masks.may_run.set()
        assert Call(llm, many).outputs() == expected
    assert masks.in_background


def test_streams_take_turns_in_the_background(llm):
    with timed_masks(llm) as masks:
        calls = []
        for n in (6, 1):
            calls.append(Call(llm, params(SLOW_REGEX, n=n)))
            wait_for(lambda: not llm._frontend.replicas[0].choices)
        latecomer = calls[1].stream.choices[0].grammar
        masks.may_run.set()
        for call in calls:
            call.outputs()
    assert [grammar is latecomer for grammar in masks.in_background[:3]] == [False, False, True]


def test_a_stream_that_waits_for_a_mask_can_be_paused_or_cancelled(llm):
    frontend = llm._frontend
    expected = llm.generate(PROMPT, params(SLOW_REGEX))[0].outputs
    with timed_masks(llm) as masks:
        cancelled = Call(llm, params(SLOW_REGEX))
        wait_for(lambda: masks.in_background)
        paused = Call(llm, params(SLOW_REGEX))
        wait_for(lambda: not frontend.replicas[0].choices)
        frontend.cancel([cancelled.stream])
        frontend.pause([paused.stream])
        masks.may_run.set()
        wait_for(lambda: not any(thread.name == "hocket-masks" for thread in threading.enumerate()))
        assert frontend.load == 0 and not frontend.replicas[0].choices
        frontend.resume([paused.stream])
        assert paused.outputs() == expected
    assert not cancelled.finished
    wait_until_idle(llm)


def test_a_stream_that_waits_for_a_mask_outlives_its_replica_but_not_the_engine(tiny, monkeypatch):
    monkeypatch.setattr("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher)
    with threaded_llm(tiny(), recovery_timeout=60) as llm, ThreadPoolExecutor() as pool:
        replica = llm._frontend.replicas[0]
        expected = llm.generate(PROMPT, params(SLOW_REGEX))[0].outputs
        with timed_masks(llm) as masks:
            slow = Call(llm, params(SLOW_REGEX))
            wait_for(lambda: masks.in_background)
            with mock.patch.object(DecoderRunner, "run", side_effect=EngineError("The test broke a worker.")):
                Call(llm, SamplingParams(max_tokens=1))
                wait_for(lambda: replica.last_failure)
            masks.may_run.set()
            assert slow.outputs() == expected
        with timed_masks(llm) as masks:
            waiting = pool.submit(llm.generate, PROMPT, params(SLOW_REGEX))
            wait_for(lambda: masks.in_background)
            llm.close()
            with pytest.raises(EngineError, match="closed"):
                waiting.result(60)
