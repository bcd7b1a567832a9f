"""What clients see of speculative decoding: the answers of an engine without it, and counts that agree."""

import contextlib
import itertools
import json
import urllib.request
from unittest import mock

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from hocket import Client, EngineError, SamplingParams
from hocket.runtime.frontend import mask_scheduler
from hocket.runtime.frontend.choice import Stream
from hocket.workers.runners.decoder import DecoderRunner
from support.commands import hocket_in_process
from support.http import LEGACY_COMPLETIONS, MODEL, http_server
from support.oracle import random_prompts
from support.processes import wait_for
from support.rpc import grpc_server
from support.speculation import assert_same_answers, write_draft_model
from support.threads import ThreadLauncher, threaded_llm, wait_until_idle

PROMPT = {"prompt_token_ids": random_prompts(20)[0]}
NUM_DRAFTS = 3
FIXED_DRAFTS = dict(num_speculative_tokens=NUM_DRAFTS, adaptive=False)
OPTIONS = dict(max_num_seqs=8, max_num_batched_tokens=64, kv_cache_tokens=1024)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-l ]{60}$"}, "sizes": {"enum": [[1, 22], [333, 4]]}},
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
CASES = {
    "logprobs": dict(temperature=0, logprobs=2, prompt_logprobs=1),
    "choices": dict(n=3, logprobs=0, temperature=0.7),
    "min_tokens": dict(min_tokens=14, logit_bias={1: 100}, ignore_eos=False),
    "regex": dict(n=2, logprobs=1, structured_outputs={"regex": "([a-l ]{30,40}(é|日)){2}"}, ignore_eos=False),
    "schema": dict(n=3, structured_outputs={"json": SCHEMA}, ignore_eos=False, max_tokens=80),
}


@pytest.fixture(scope="module")
def plain(tiny):
    with threaded_llm(tiny(), **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def plain_results(plain):
    results = plain.generate(len(CASES) * [PROMPT], [params(**settings) for settings in CASES.values()])
    return dict(zip(CASES, results, strict=True))


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    target, drafter = write_draft_model(tmp_path_factory.mktemp("drafted"), "llama")
    with (
        mock.patch("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher),  # for restarts
        mock.patch.object(mask_scheduler, "DRAFT_MASKS_SECONDS", 1.0),  # The machine may be busy.
        threaded_llm(target, speculative_config=drafter | FIXED_DRAFTS, recovery_timeout=60, **OPTIONS) as llm,
    ):
        yield llm


@pytest.fixture(scope="module")
def address(llm):
    with grpc_server(llm) as server:
        yield server.address


@pytest.fixture(scope="module")
def client(address):
    with Client(address) as client:
        yield client


def params(**settings):
    return SamplingParams(**dict(seed=3, max_tokens=32, ignore_eos=True) | settings)


def assert_same_result(result, expected):
    assert_same_answers([result], [expected])
    for found, wanted in zip(result.outputs, expected.outputs, strict=True):
        assert (found.text, found.stop_reason) == (wanted.text, wanted.stop_reason)


def read_metrics(server):
    """Returns the values of the series on speculation: one for each position, or a single one."""
    with urllib.request.urlopen(f"{server.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    prefix = "vllm:spec_decode_num_"
    return {
        family.name.removeprefix(prefix): torch.tensor([sample.value for sample in family.samples])
        for family in families
        if family.name.startswith(prefix)
    }


@contextlib.contextmanager
def drafts_accepted_and_rejected(client):
    (before,) = client.get_status()["replicas"]
    yield
    (after,) = client.get_status()["replicas"]
    num_drafted = after["draft_tokens"] - before["draft_tokens"]
    assert 0 < after["accepted_draft_tokens"] - before["accepted_draft_tokens"] < num_drafted


@pytest.mark.parametrize("case", CASES)
def test_answers_over_grpc_equal_those_without_a_drafter(plain_results, client, case):
    expected = plain_results[case]
    with drafts_accepted_and_rejected(client):
        result = client.generate(PROMPT, params(**CASES[case]))
    assert_same_result(result, expected)
    assert all(output.num_accepted_draft_tokens > 0 for output in result.outputs)
    assert all(output.num_accepted_draft_tokens == 0 for output in expected.outputs)


def test_a_stop_inside_accepted_drafts_drops_the_tokens_and_logprobs_after_it(plain, llm, client):
    letters = dict(logprobs=1, structured_outputs={"regex": "[a-l ]{200}"}, max_tokens=16, ignore_eos=False)
    steps = []  # Under a grammar, each step waits for the front end, and so has a delta of its own.
    frontend = llm._frontend
    frontend.submit([Stream(frontend.input_processor.accept(PROMPT, params(**letters)), steps.append)])
    wait_for(lambda: steps and steps[-1].finish_reason)

    # The answer stops at the second token of the first step that has at least three.
    num_earlier_steps = next(index for index, step in enumerate(steps) if len(step.token_ids) >= 3)
    length = sum(len(step.token_ids) for step in steps[:num_earlier_steps]) + 2
    first_two = steps[num_earlier_steps].token_ids[:2]
    for ending in (dict(stop_token_ids=first_two[1:]), dict(stop=frontend.tokenizer.decode(first_two))):
        (expected,) = plain.generate(PROMPT, params(**letters, **ending))
        result = client.generate(PROMPT, params(**letters, **ending))
        assert_same_result(result, expected)
        (output,) = result.outputs
        assert len(output.token_ids) == len(output.logprobs) == length
        assert output.num_accepted_draft_tokens == length - (num_earlier_steps + 1)


def test_answers_outlive_a_failure_in_a_step_with_drafts(plain_results, llm, client):
    each = [params(**settings) for settings in CASES.values()]
    run = DecoderRunner.run
    verifying_steps = itertools.count()

    def fragile(self, step):
        if step.num_drafts and next(verifying_steps) == 3:
            raise EngineError("The test broke a worker.")
        return run(self, step)

    with mock.patch.object(DecoderRunner, "run", fragile), drafts_accepted_and_rejected(client):
        results = llm.generate(len(each) * [PROMPT], each)
    assert client.get_status()["replicas"][0]["restarts"] == 1
    for result, wanted in zip(results, plain_results.values(), strict=True):
        assert_same_result(result, wanted)


@LEGACY_COMPLETIONS
def test_usage_and_metrics_and_status_count_the_same_drafts(plain, llm, client):
    request = dict(model=MODEL, prompt=PROMPT["prompt_token_ids"], n=2, seed=3, max_tokens=24, logprobs=1)
    with http_server(plain) as server:
        expected = server.client.completions.create(**request)
        assert expected.usage.completion_tokens_details is None and not read_metrics(server)

    wait_until_idle(llm)
    with http_server(llm) as server:
        before = read_metrics(server)
        *chunks, last = server.client.completions.create(**request, stream=True, stream_options={"include_usage": True})
        wait_until_idle(llm)
        after = read_metrics(server)

    for wanted in expected.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == wanted.index]
        assert "".join(piece.text for piece in pieces) == wanted.text
        assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == wanted.logprobs.text_offset
    assert last.usage.completion_tokens == expected.usage.completion_tokens == 48

    gained = {name: (after[name] - before[name]).tolist() for name in after}
    (num_steps,) = gained["drafts"]
    num_accepted = last.usage.completion_tokens_details.accepted_prediction_tokens
    assert gained["draft_tokens"] == gained["verified_tokens"] == [NUM_DRAFTS * num_steps]
    assert gained["verified_tokens_per_pos"] == NUM_DRAFTS * [num_steps]
    by_position = gained["accepted_tokens_per_pos"]
    assert gained["accepted_tokens"] == [sum(by_position)] == [num_accepted]
    assert num_steps > by_position[0] > by_position[-1] > 0

    status = client.get_status()
    (replica,) = status["replicas"]
    assert status["drafter"] == "draft_model"
    totals = [after[name].item() for name in ("drafts", "draft_tokens", "accepted_tokens")]
    assert [replica["drafts"], replica["draft_tokens"], replica["accepted_draft_tokens"]] == totals


@pytest.mark.slow
def test_the_serving_benchmark_gives_the_tokens_a_step_over_both_protocols(llm, address, tmp_path):
    flags = "--num-prompts 1 --num-warmups 0 --random-input-len 8 --random-output-len 24 --vocab-size 100 --seed 1"
    figures = []
    with http_server(llm, api_keys=()) as server, mock.patch("matplotlib.figure.Figure.savefig"):
        for url in (f"grpc://{address}", server.url):
            done = hocket_in_process("bench", "serve", "--base-url", url, *flags.split(), "--output", tmp_path / "out")
            assert "tokens a step" in done.stdout
            (point,) = json.loads((tmp_path / "out.json").read_text())["points"]
            figures.append(point["tokens_per_step"])
    assert figures[0] == figures[1] and 1 < figures[0] < 1 + NUM_DRAFTS


@pytest.mark.slow
def test_the_offline_benchmark_gives_the_tokens_a_step(tiny, tmp_path):
    """The target drafts for itself, so all drafts are accepted."""
    config = dict(method="draft_model", model=str(tiny())) | FIXED_DRAFTS
    flags = ["--speculative-config", json.dumps(config), "--device", "cpu", "--launcher", "local", "--runs", "1"]
    with (
        mock.patch("hocket.LLM", threaded_llm),
        mock.patch.dict("hocket.launch.bench.engine.offline.WORKLOADS", {"single": [(8, 17)]}, clear=True),
        mock.patch("matplotlib.figure.Figure.savefig"),
    ):
        hocket_in_process("bench", "offline", tiny(), *flags, "--output", tmp_path / "out")
    *_, speed, acceptance = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert (speed["workload"], acceptance["workload"]) == ("single", "single acceptance")
    assert acceptance["value"] == 1 + NUM_DRAFTS
