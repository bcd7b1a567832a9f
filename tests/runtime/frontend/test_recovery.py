"""Requests outlive their replica. Here a failure is an error in a worker's step; tests/launch kills processes."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest

from hocket import ConfigError, EngineError, SamplingParams
from hocket.runtime.frontend.crash_record import MAX_CRASHES, CrashRecord
from hocket.workers.runners.decoder import DecoderRunner
from support.http import LEGACY_COMPLETIONS, MODEL, http_server, posted
from support.oracle import assert_greedy, generate, greedy, random_prompts
from support.processes import wait_for
from support.threads import ThreadLauncher, threaded_llm

PROMPTS = random_prompts(70, 5, 33, 12, 50, 9)
POISON = [7, 7, 7]
OPTIONS = dict(recovery_timeout=60, max_num_batched_tokens=24, max_num_seqs=8, kv_cache_tokens=1024)


@pytest.fixture(autouse=True)
def restarts_are_threads_too(monkeypatch):
    monkeypatch.setattr("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher)


@contextlib.contextmanager
def failing(when):
    """A worker fails in each step for which `when(plan)` holds."""
    run = DecoderRunner.run

    def fragile(self, plan):
        if when(plan):
            raise EngineError("The test broke a worker.")
        return run(self, plan)

    with mock.patch.object(DecoderRunner, "run", fragile):
        yield


def at_steps(*steps):
    count = itertools.count()
    return lambda plan: next(count) in steps


def restarts(llm):
    return sum(replica.restarts for replica in llm._frontend.replicas)


def gist(result):
    def rounded(entries):
        return [{token: pytest.approx(e.logprob, abs=1e-4) for token, e in (at or {}).items()} for at in entries or ()]

    choices = [(c.text, c.token_ids, c.finish_reason, c.stop_reason, rounded(c.logprobs)) for c in result.outputs]
    return rounded(result.prompt_logprobs), choices


@pytest.mark.parametrize("replicas", [1, 2])
def test_answers_are_the_same_with_failures_in_prefill_and_in_decoding(tiny, replicas):
    settings = [
        dict(temperature=0, prompt_logprobs=1, logprobs=1),
        dict(n=3, top_k=50, top_p=0.9),
        dict(presence_penalty=1.5, frequency_penalty=1, repetition_penalty=1.5, temperature=0.3),
        dict(min_tokens=35, logit_bias={1: 100}, ignore_eos=False),
        dict(structured_outputs={"regex": "(é|日|😀){14}-a"}, stop="-a", ignore_eos=False),
        dict(temperature=0),
    ]
    each = [SamplingParams(**dict(seed=3, max_tokens=60, ignore_eos=True) | some) for some in settings]
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    with threaded_llm(tiny(), launcher="local", replicas=replicas, **OPTIONS) as llm:
        calm = llm.generate(prompts, each)
        with failing(at_steps(2, 60)):
            shaken = llm.generate(prompts, each)
        wait_for(lambda: restarts(llm) == 2 and llm._frontend.stats.used_pages == 0)
        assert llm._frontend.load == 0
    assert list(map(gist, shaken)) == list(map(gist, calm))
    assert_greedy(tiny(), PROMPTS[-1], shaken[-1].outputs[0].token_ids, 60)
    assert len(shaken[3].outputs[0].token_ids) == 36 and len(shaken[4].outputs[0].text) == 14


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_request_that_keeps_killing_replicas_fails_and_its_neighbours_do_not(tiny, replicas):
    def poisoned(plan):
        return any(new.token_ids[:3] == POISON for new in plan.new_slots)

    with threaded_llm(tiny(), launcher="local", replicas=replicas, **OPTIONS) as llm, failing(poisoned):
        with ThreadPoolExecutor() as pool:
            innocent = pool.submit(generate, llm, PROMPTS[1:], max_tokens=150)
            wait_for(lambda: llm._frontend.stats.running)
            with pytest.raises(EngineError, match=r"again and again.*The test broke a worker"):
                generate(llm, [POISON], max_tokens=5)
            answers = [result.outputs[0].token_ids for result in innocent.result()]
        wait_for(lambda: restarts(llm) == 3)
    for prompt, answer in zip(PROMPTS[1:], answers, strict=True):
        assert_greedy(tiny(), prompt, answer, 150)


@LEGACY_COMPLETIONS
def test_a_request_that_met_three_failures_gets_503_even_behind_a_call_that_fills_the_rows(tiny):
    def poisoned(plan):
        return any(new.token_ids[:3] == POISON for new in plan.new_slots)

    large = dict(prompt=PROMPTS[1], n=100, max_tokens=400, ignore_eos=True)
    with threaded_llm(tiny(), **OPTIONS) as llm, http_server(llm) as server, failing(poisoned), posted(server, large):
        wait_for(lambda: llm._frontend.stats.running == 8)
        with pytest.raises(openai.InternalServerError, match="again and again") as caught:
            server.client.completions.create(model=MODEL, prompt=POISON)
        assert caught.value.status_code == 503


def test_progress_clears_a_request_but_not_for_ever():
    crash_record = CrashRecord()
    verdicts = []
    for num_tokens in range(0, 100 * MAX_CRASHES, 100):
        crash_record.add_crash(num_tokens)
        verdicts.append(crash_record.is_poison)
    assert verdicts == [False] * (MAX_CRASHES - 1) + [True]


def test_failed_starts_are_tried_again_while_requests_wait(tiny):
    allocate, starts = DecoderRunner.allocate_cache, itertools.count()

    def second_time_lucky(self, pages):
        if next(starts) == 0:
            raise ConfigError("The GPU is still taken.")
        allocate(self, pages)

    with threaded_llm(tiny(), **OPTIONS) as llm, failing(at_steps(3)):
        with mock.patch.object(DecoderRunner, "allocate_cache", second_time_lucky):
            assert generate(llm, PROMPTS[1:2], max_tokens=9)[0].outputs[0].token_ids == greedy(tiny(), PROMPTS[1], 9)
        assert llm._frontend.replicas[0].last_failure == "The GPU is still taken."


def test_requests_fail_with_the_reason_if_no_replica_comes_back(tiny):
    broken = mock.patch.object(DecoderRunner, "allocate_cache", side_effect=ConfigError("The GPU is gone."))
    with threaded_llm(tiny(), **OPTIONS | dict(recovery_timeout=4)) as llm, failing(at_steps(3)), broken:
        for _ in range(2):
            with pytest.raises(EngineError, match=r"No replica came back in 4 s .* The GPU is gone"):
                generate(llm, PROMPTS[1:2], max_tokens=9)


def test_closing_in_a_restart_ends_waiting_requests(tiny):
    starting, allocate = threading.Event(), DecoderRunner.allocate_cache

    def slowly(self, pages):
        starting.set()
        wait_for(lambda: llm._frontend.failure)
        allocate(self, pages)

    with threaded_llm(tiny(), **OPTIONS) as llm, failing(at_steps(3)), ThreadPoolExecutor() as pool:
        with mock.patch.object(DecoderRunner, "allocate_cache", slowly):
            answer = pool.submit(generate, llm, PROMPTS[1:2], max_tokens=9)
            assert starting.wait(60) and not llm._frontend.healthy
            llm.close()
        with pytest.raises(EngineError, match="closed"):
            answer.result()
