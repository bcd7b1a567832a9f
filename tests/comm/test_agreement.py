"""All ranks of a communicator agree on each collective, and on the graph that holds it.

Sockets forgive a rank that replays a graph while its peer launches eagerly, and NVLink does not. So no test on one GPU
can show this. A feature that adds a collective, a graph or a kind of step adds its layout or its load here.
"""

import graphlib
import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hocket import SamplingParams
from hocket.kernels.attention.cascade import CascadeFinder
from hocket.runtime.scheduler.draft_policy import DraftPolicy
from support.collectives import Fabric, RecordedGraphs, recorded_llm
from support.layouts import layout, slow
from support.oracle import generate, greedy, random_prompts
from support.speculation import WRITERS

SIZES = dict(dtype="float32", page_size=16, kv_cache_tokens=1024, max_num_seqs=32, max_num_batched_tokens=160)


@pytest.fixture(autouse=True)
def small_steps_cross_every_limit(monkeypatch):
    """Short prefixes then repay sharing, and steps of over 96 tokens exchange their counts outside graphs."""
    monkeypatch.setattr("hocket.kernels.attention.cascade.PREFIX_COST", 8)
    monkeypatch.setattr("hocket.kernels.attention.cascade.LAUNCH_COST", 16)
    monkeypatch.setattr("hocket.runtime.scheduler.joint_step.LEAST_SHARED_TOKENS", 16)
    monkeypatch.setattr("hocket.runtime.planning.traffic.GRAPH_TOKENS", 96)


def random_settings(rng):
    extras = [
        dict(),
        dict(),
        dict(logprobs=2),
        dict(prompt_logprobs=1),
        dict(n=3, temperature=1.0, seed=1),
        dict(stop_token_ids=range(0, 1003, 3)),
        dict(structured_outputs={"regex": "[a-z]{2,6}"}, ignore_eos=False),
    ]
    return SamplingParams(**dict(temperature=0, ignore_eos=True, max_tokens=rng.randint(1, 6)) | rng.choice(extras))


def random_waves(rng, lanes):
    """Lists of prompts, each of which gives the lanes unlike steps."""
    (prefix,) = random_prompts(48, seed=rng.random())
    # A graph has room for 17 prompts of this length, so the first lane alone has too many.
    yield random_prompts(*[3] * (17 * lanes + 1), seed=rng.random())
    # Only the lane that has the prefix can share it.
    yield [prefix]
    yield [prompt for tail in random_prompts(1, 2, 2, seed=rng.random()) for prompt in (prefix + tail, tail)]
    # Long prompts run outside graphs, and fill the cache until some are preempted.
    yield random_prompts(*(rng.choice([1, 7, 30, 200]) for _ in range(4 * lanes)), seed=rng.random())


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_moe", "dp2 off"),
        ("qwen3_moe", "tp2 dp2 pp2 on"),
        ("qwen3_moe", "pp3"),
        ("llama", "tp2 on"),
        slow("qwen3_moe", "dp3 on"),
        slow("qwen3_moe", "tp2 dp2 off"),
        slow("qwen3_moe", "dp2 pp3"),
        slow("qwen3_moe", "tp2 pp2 ep"),
        slow("llama", "tp2 dp2"),
        slow("deepseek_v3", "dp2 on"),
        slow("qwen3_next", "dp2 pp2"),
        slow("gpt_oss", "dp2"),
    ],
)
def test_ranks_agree_under_random_loads(tiny, family, name):
    model = tiny(family)
    rng = random.Random(name)
    with recorded_llm(model, **SIZES, **layout(name)) as (llm, fabric):
        for prompts in random_waves(rng, llm._frontend.ready.parallel.dp_size):
            plain = SamplingParams(temperature=0, ignore_eos=True, max_tokens=3)
            settings = [plain if len(prompt) in (3, 49, 50) else random_settings(rng) for prompt in prompts]
            results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
            if settings[0] is plain:
                assert results[0].outputs[0].token_ids == greedy(model, prompts[0], 3)
    if "tp" in name or "dp" in name:  # Sends between stages are never in a graph.
        layouts = [graph for graph in fabric.graphs() if isinstance(graph, tuple)]
        assert None in fabric.graphs()
        assert {graph.tiles > 0 for graph in layouts} == {True, False}


@pytest.mark.parametrize(
    ("method", "family", "name"),
    [("mtp", "deepseek_v3", "dp2 off"), slow("draft_model", "qwen3_moe", "tp2 dp2 pp2 on")],
)
def test_ranks_agree_on_the_drafters_passes_too(tmp_path, monkeypatch, method, family, name):
    model, config = WRITERS[method](tmp_path, family)
    rng = random.Random(name)
    policy_rng = random.Random(0)
    monkeypatch.setattr(DraftPolicy, "_best_count", lambda _policy, counts, *_: policy_rng.choice(counts))
    config |= dict(num_speculative_tokens=3)
    with recorded_llm(model, speculative_config=config, **SIZES, **layout(name)) as (llm, fabric):
        for lengths in ([5], [1, 7, 30, 7, 120]):
            settings = [replace(random_settings(rng), max_tokens=12) for _ in lengths]
            llm.generate([{"prompt_token_ids": ids} for ids in random_prompts(*lengths)], settings, use_tqdm=False)
    proposals = {graph.num_drafts for graph in fabric.graphs() if getattr(graph, "job", None) == "propose"}
    assert proposals == {1, 3}


def test_tp_ranks_take_one_graph_though_sharing_pays_only_on_some(tiny, monkeypatch):
    """What sharing costs depends on a rank's share of the heads."""
    find = CascadeFinder.find
    monkeypatch.setattr(CascadeFinder, "find", lambda pages, *step: find(pages, *step) if pages.group == 3 else None)
    (prefix,) = random_prompts(100)
    with recorded_llm(tiny("llama"), **SIZES, **layout("tp4")) as (llm, fabric):
        generate(llm, [prefix + tail for tail in random_prompts(*[2] * 5, seed=1)], max_tokens=4)
    assert any(graph.prefix_tiles for graph in fabric.graphs() if isinstance(graph, tuple))


def test_all_lanes_capture_the_graph_for_shared_pages_when_one_needs_it(tiny):
    model = tiny("qwen3_moe")
    (prefix,) = random_prompts(100)
    # Others come between them, so that all with the prefix go to one lane.
    prompts = [prompt for tail in random_prompts(*[2] * 5, seed=1) for prompt in (prefix + tail, tail)]
    with recorded_llm(model, **SIZES, **layout("dp2")) as (llm, fabric):
        generate(llm, [prefix], max_tokens=1)
        results = generate(llm, prompts, max_tokens=4)
    assert [result.outputs[0].token_ids for result in results] == [greedy(model, prompt, 4) for prompt in prompts]
    assert any(graph.prefix_tiles for graph in fabric.graphs() if isinstance(graph, tuple))


def test_ranks_agree_while_they_calibrate_a_quantized_cache(tiny):
    model = tiny("qwen3_moe", head_dim=64)
    with recorded_llm(model, kv_cache_dtype="int4", **SIZES, **layout("dp2 pp2")) as (llm, fabric):
        at_the_start = len(fabric.calls)
        generate(llm, random_prompts(20, 3), max_tokens=2)
    assert 0 < at_the_start < len(fabric.calls)


def test_ranks_of_encoders_agree(encoder):
    with recorded_llm(encoder("t5"), **layout("tp2 pp2")) as (llm, fabric):
        generate(llm, [[5, 6, 7], [8] * 40], max_tokens=3)
    assert len(fabric.graphs()) > 1
    with recorded_llm(encoder("bert"), **layout("tp2 pp2")) as (llm, fabric):
        llm.embed([{"prompt_token_ids": [5] * 16}], use_tqdm=False)
    assert fabric.graphs() == {None, 16}


def start(fabric, rank, communicator, size=1):
    handle = SimpleNamespace(communicator=communicator, rank=rank, numbers=itertools.count())
    fabric.start(handle, "all-reduce", torch.float32, (size,), None)


def test_the_check_notices_another_size_another_graph_and_a_cycle():
    sizes = Fabric()
    start(sizes, 0, "tp", size=1)
    start(sizes, 1, "tp", size=2)
    with pytest.raises(AssertionError, match="disagree"):
        sizes.assert_agreement()

    captured = Fabric()
    graphs = RecordedGraphs()
    graphs.capture("decode", lambda: start(captured, 0, "tp"))
    graphs.replay("decode")
    start(captured, 1, "tp")
    with pytest.raises(AssertionError, match="disagree"):
        captured.assert_agreement()

    crossed = Fabric()
    for rank, communicator in (0, "tp"), (0, "ep"), (1, "ep"), (1, "tp"):
        start(crossed, rank, communicator)
    with pytest.raises(graphlib.CycleError):
        crossed.assert_agreement()
