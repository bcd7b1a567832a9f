"""Two replicas of two ranks on Ray, whose processes are killed and frozen under load."""

import asyncio
import contextlib
import random

import openai
import pytest

from hocket import AsyncClient, Client
from support.health import health
from support.http import LEGACY_COMPLETIONS
from support.layouts import DEVICES
from support.oracle import assert_greedy, greedy, random_prompts
from support.processes import ended, processes_of, serving, wait_for

pytestmark = [pytest.mark.slow, LEGACY_COMPLETIONS]

DEADLINE = 8
FLAGS = "--replicas=2", "--tp=2", "--dtype=float32", f"--step-timeout={DEADLINE}"
SMALL = "--page-size=16", "--kv-cache-tokens=1024", "--max-num-seqs=16", "--max-num-batched-tokens=128"
# What happens to each replica in each wave of 125 requests.
WAVES = [
    {0: ("kill", "worker")},
    {1: ("suspend", "worker")},
    {0: ("suspend", "controller")},
    {0: ("kill", "worker"), 1: ("kill", "controller")},
]


def states(client):
    return [replica["state"] for replica in client.get_status()["replicas"]]


async def over_grpc(client, prompt, settings):
    stream = client.stream({"prompt_token_ids": prompt}, settings | {"ignore_eos": True}, timeout=400)
    async with contextlib.aclosing(stream):
        async for delta in stream:
            yield delta.token_ids, delta.text


async def over_http(api, prompt, settings):
    extra = dict(ignore_eos=True, return_token_ids=True)
    async with await api.completions.create(
        model="tiny", prompt=prompt, stream=True, extra_body=extra, **settings
    ) as s:
        async for chunk in s:
            yield chunk.choices[0].token_ids, chunk.choices[0].text


async def read(stream, most):
    """Disconnects after `most` tokens."""
    tokens, text = [], ""
    async with contextlib.aclosing(stream):
        async for ids, piece in stream:
            tokens, text = tokens + ids, text + piece
            if len(tokens) >= most:
                break
    return tokens, text


async def send(server, requests):
    api = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    async with api, AsyncClient(server.address) as client:
        return await asyncio.gather(
            *(read(over_http(api, *case) if http else over_grpc(client, *case), most) for case, http, most in requests)
        )


def strike(server, client, wave, rng):
    """Once each victim is in mid-stream. Returns the processes that must end."""
    doomed, status = [], client.get_status()
    for replica, (action, role) in wave.items():
        since = status["replicas"][replica]["generated_tokens"] + rng.randrange(50, 200)
        wait_for(lambda r=replica, since=since: client.get_status()["replicas"][r]["generated_tokens"] > since, 60)
        assert client.get_status()["replicas"][replica]["running"]
        controller, *workers = processes_of(status, replica)
        getattr(controller if role == "controller" else rng.choice(workers), action)()
        doomed += [controller, *workers]
    wait_for(lambda: all(states(client)[replica] == "restarting" for replica in wave), 2 * DEADLINE)
    assert health(server) == ((503, "NOT_SERVING") if len(wave) == 2 else (200, "SERVING"))
    return doomed


@pytest.mark.parametrize("device", DEVICES)
def test_500_requests_come_through_kills_freezes_and_disconnects(tiny, tmp_path, device):
    rng, model = random.Random(0), tiny("qwen3")
    prompts = random_prompts(*(rng.randrange(3, 90) for _ in range(40)))
    kinds = [dict(temperature=0), dict(temperature=0.9, top_p=0.95, frequency_penalty=0.5)]
    cases = [(p, dict(max_tokens=rng.randrange(20, 60), seed=at, **kinds[at % 2])) for at, p in enumerate(prompts)]
    with (
        serving(tmp_path, model, *FLAGS, *SMALL, f"--device={device}", "--served-model-name=tiny") as server,
        Client(server.address) as client,
    ):
        calm = asyncio.run(send(server, [(case, False, 999) for case in cases]))
        for (prompt, settings), (tokens, _) in list(zip(cases, calm, strict=True))[::2]:
            assert_greedy(model, prompt, tokens, settings["max_tokens"])

        async def run_wave(wave, requests):
            return await asyncio.gather(asyncio.to_thread(strike, server, client, wave, rng), send(server, requests))

        for wave in WAVES:
            picks = [(rng.randrange(40), rng.random() < 0.5, rng.choice([999] * 8 + [1, 10])) for _ in range(125)]
            doomed, answers = asyncio.run(run_wave(wave, [(cases[at], http, most) for at, http, most in picks]))
            for (at, _, most), (tokens, text) in zip(picks, answers, strict=True):
                if most == 999:
                    assert (tokens, text) == calm[at]
                else:
                    assert len(tokens) >= most and tokens == calm[at][0][: len(tokens)]
            wait_for(lambda: states(client) == ["serving"] * 2, 200)
            wait_for(lambda doomed=doomed: all(map(ended, doomed)))

        status = client.get_status()
        assert [replica["restarts"] for replica in status["replicas"]] == [3, 2] and status["held"] == 0
        assert not any(r[name] for r in status["replicas"] for name in ("running", "waiting", "used_pages"))
        assert health(server) == (200, "SERVING") and len(status["workers"]) == 4


@pytest.mark.parametrize("action", ["kill", "suspend"])
def test_an_idle_replica_that_loses_a_rank_says_so_and_comes_back(tiny, tmp_path, action):
    flags = "--device=cpu", "--skip-tokenizer-init", "--step-timeout=3"
    with serving(tmp_path, tiny(), *flags) as server, Client(server.address) as client:
        getattr(worker := processes_of(client.get_status(), 0)[1], action)()
        wait_for(lambda: health(server) == (503, "NOT_SERVING"), 10)
        assert "The worker of rank 0" in client.get_status()["replicas"][0]["last_failure"]
        result = client.generate({"prompt_token_ids": [5, 6]}, dict(temperature=0, max_tokens=5, ignore_eos=True))
        assert result.outputs[0].token_ids == greedy(tiny(), [5, 6], 5)
        assert health(server) == (200, "SERVING") and ended(worker)


@pytest.mark.parametrize("device", DEVICES)
def test_a_stream_goes_on_after_one_of_two_ranks_is_killed(tiny, tmp_path, device):
    flags = f"--device={device}", "--tp=2", "--launcher=local", "--dtype=float32", "--skip-tokenizer-init", *SMALL
    settings = dict(temperature=0, max_tokens=200, ignore_eos=True)
    with serving(tmp_path, tiny(), *flags) as server, Client(server.address) as client:
        worker = processes_of(client.get_status(), 0)[-1]
        stream = client.stream({"prompt_token_ids": [5, 6]}, settings)
        tokens = list(next(stream).token_ids)
        worker.kill()
        tokens += [token for delta in stream for token in delta.token_ids]
        assert_greedy(tiny(), [5, 6], tokens, 200)
        wait_for(lambda: states(client) == ["serving"] and client.get_status()["replicas"][0]["restarts"] == 1, 200)


def test_by_default_a_frozen_worker_is_noticed_within_20_seconds_and_its_stream_goes_on(tiny, tmp_path):
    flags = "--device=cpu", "--skip-tokenizer-init"
    settings = dict(temperature=0, max_tokens=200, ignore_eos=True)
    with serving(tmp_path, tiny(), *flags) as server, Client(server.address) as client:
        worker = processes_of(client.get_status(), 0)[1]
        stream = client.stream({"prompt_token_ids": [5, 6]}, settings)
        tokens = list(next(stream).token_ids)
        worker.suspend()
        wait_for(lambda: health(server) == (503, "NOT_SERVING"), 20)
        assert "The worker of rank 0 was silent" in client.get_status()["replicas"][0]["last_failure"]
        tokens += [token for delta in stream for token in delta.token_ids]
        assert_greedy(tiny(), [5, 6], tokens, 200)
        assert ended(worker)
