"""Callers with different keys or salts share nothing that is cached, as their clients can tell from `cached_tokens`."""

import collections
import itertools
from unittest import mock

import openai
import pytest

from hocket import Client, EngineError
from hocket.workers.runners.decoder import DecoderRunner
from support.http import KEY, LEGACY_COMPLETIONS, MODEL, http_server
from support.oracle import greedy, random_prompts
from support.processes import wait_for
from support.rpc import grpc_server
from support.threads import ThreadLauncher, threaded_llm

pytestmark = LEGACY_COMPLETIONS
KEYS = [KEY, "other"]
# Pairs of a key and a salt. The last has a salt that spells another caller's key.
CALLERS = [(KEY, None), ("other", None), (KEY, "a"), (KEY, "b"), ("other", "a"), (KEY, "other")]
ALICE, BOB = CALLERS[2:4]


@pytest.fixture(scope="module")
def llm(tiny):
    options = dict(kv_cache_tokens=512, host_cache_gib=0.01, max_num_seqs=8, recovery_timeout=60)
    with threaded_llm(tiny(), **options) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with http_server(llm, api_keys=KEYS) as server:
        yield server


def complete(server, caller, prompt, max_tokens=1, **fields):
    key, salt = caller
    extra = dict(cache_salt=salt, ignore_eos=True, return_token_ids=True)
    return server.client.with_options(api_key=key).completions.create(
        model=MODEL, prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body=extra, **fields
    )


def cached(server, caller, prompt):
    return complete(server, caller, prompt).usage.prompt_tokens_details.cached_tokens


def test_each_caller_finds_only_its_own_pages_over_http_and_grpc_alike(llm, server):
    (prompt,) = random_prompts(33)
    assert [cached(server, caller, prompt) for caller in CALLERS] == [0] * 6
    assert [cached(server, caller, prompt) for caller in CALLERS] == [32] * 6

    def cached_over_grpc(caller, token_ids):
        key, salt = caller
        with Client(rpc.address, api_key=key) as client:
            result = client.generate({"prompt_token_ids": token_ids, "cache_salt": salt}, {"max_tokens": 1})
        return result.num_cached_tokens

    with grpc_server(llm, api_keys=KEYS) as rpc:
        assert [cached_over_grpc(caller, prompt) for caller in CALLERS] == [32] * 6
        assert [cached_over_grpc(caller, prompt[::-1]) for caller in CALLERS] == [0] * 6


def test_chats_and_each_prompt_of_a_batch_are_salted(server):
    def cached_in_chat(caller):
        key, salt = caller
        reply = server.client.with_options(api_key=key).chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "xyz " * 8}],
            max_tokens=1,
            extra_body={"cache_salt": salt},
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached_in_chat(caller) for caller in CALLERS] == [0] * 6
    assert cached_in_chat(ALICE) > 0
    batch = random_prompts(17, 33, seed=1)
    assert [cached(server, caller, batch) for caller in (ALICE, BOB, ALICE)] == [0, 0, 48]


@pytest.mark.parametrize("salt", ["", "a" * 1025, 5])
def test_a_bad_salt_is_refused_by_name(server, salt):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(server, (KEY, salt), "a")
    assert caught.value.param == "cache_salt"


def test_pages_in_host_memory_return_only_to_their_caller(server):
    prompt, *evicting = random_prompts(65, 400, 400, seed=2)
    complete(server, ALICE, prompt)
    for other in evicting:
        complete(server, BOB, other)
    assert [cached(server, caller, prompt) for caller in (BOB, ALICE)] == [0, 64]


def test_a_preempted_request_keeps_its_salt(llm, server, tiny):
    prompts = random_prompts(120, 120, 120, 120, seed=3)
    (replica,) = llm._frontend.replicas
    before = replica.preemptions
    answer = complete(server, (KEY, "a"), prompts, max_tokens=30).choices[-1].token_ids
    assert replica.preemptions > before
    assert answer == greedy(tiny(), prompts[-1], 30)
    assert [cached(server, caller, prompts[-1] + answer) for caller in (CALLERS[0], BOB, ALICE)] == [0, 0, 144]


def test_a_request_keeps_its_salt_when_its_replica_restarts(llm, server, monkeypatch):
    monkeypatch.setattr("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher)
    (prompt,) = random_prompts(33, seed=4)
    run = DecoderRunner.run
    steps = itertools.count()

    def failing_once(runner, plan):
        if next(steps) == 3:
            raise EngineError("The test broke a worker.")
        return run(runner, plan)

    with mock.patch.object(DecoderRunner, "run", failing_once):
        complete(server, ALICE, prompt, max_tokens=8)
    wait_for(lambda: llm._frontend.replicas[0].restarts)
    assert [cached(server, caller, prompt) for caller in (CALLERS[0], BOB, ALICE)] == [0, 0, 32]


def test_running_requests_read_no_page_of_another_caller(llm):
    """Attention over a shared prefix finds its requests by the pages that they have in common."""
    (prompt,) = random_prompts(33, seed=5)
    prompts = [{"prompt_token_ids": prompt, "cache_salt": salt} for salt in "aabb"]
    with mock.patch.object(DecoderRunner, "run", autospec=True, side_effect=DecoderRunner.run) as run:
        llm.generate(prompts, use_tqdm=False)
    readers = collections.defaultdict(list)
    for index, new in enumerate(new for call in run.call_args_list for new in call.args[1].new_slots):
        for page in new.pages[0]:
            readers[page].append(index)
    assert [each for each in readers.values() if len(each) > 1] == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_a_recurrent_state_is_restored_only_for_its_caller(tiny):
    (prompt,) = random_prompts(33)
    with threaded_llm(tiny("qwen3_5_text")) as llm, http_server(llm, api_keys=KEYS) as server:
        assert [cached(server, caller, prompt) for caller in (ALICE, BOB, CALLERS[4], ALICE)] == [0, 0, 0, 32]


def test_the_router_follows_a_prefix_only_for_its_caller(tiny):
    (prompt,) = random_prompts(33)
    with threaded_llm(tiny(), replicas=2) as llm, http_server(llm, api_keys=KEYS) as server:
        for caller in (ALICE, ALICE, BOB):
            complete(server, caller, prompt)
        assert [replica.prompt_tokens for replica in llm._frontend.replicas] == [66, 33]
