"""The cost model against measurements and arithmetic. With `-s -k measured` it prints its errors and a new fit."""

import collections
import functools
import itertools
import json
import random

import numpy as np
import pytest

from hocket import ConfigError
from hocket.launch.bench.engine.offline import WORKLOADS
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.table import read_shape
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.costs import FITTED, Achieved, Cluster, Costs
from hocket.runtime.planning.hardware import PROFILES
from hocket.runtime.planning.layouts import Fixed, plan_on, rank_layouts
from hocket.runtime.planning.memory import weight_count
from hocket.runtime.planning.steady_state import SteadyState, Workload
from hocket.runtime.planning.work import StepLoad
from hocket.runtime.protocol.frontend_messages import Generate, NewRequest
from hocket.runtime.protocol.inputs import Inputs
from hocket.runtime.protocol.worker_messages import Sampling, StepResult
from hocket.runtime.scheduler.generation import GenerationScheduler
from hocket.runtime.scheduler.replica_scheduler import ReplicaScheduler
from hocket.runtime.scheduler.request import Request
from support.configs import LLAMA_405B, QWEN3_06B, QWEN3_8B, QWEN3_30B, QWEN3_235B
from support.layouts import layout
from support.processes import ROOT

H100, RESULTS = PROFILES["h100"], ROOT / "docs/results"
MEASURED = {"qwen3-0.6b": QWEN3_06B, "qwen3-8b": QWEN3_8B, "qwen3-30b-a3b": QWEN3_30B}


def shape_of(config):
    return read_shape(ConfigFile("config.json", config))


def planned(config, name="", cluster=None, **options):
    """What `Costs` takes."""
    shape, options = shape_of(config), EngineOptions("m", **layout(name), **options)
    cluster = cluster or Cluster(H100, options.parallel.ranks)
    return shape, options.parallel, plan_on(shape, options, cluster), cluster


def load_of(step):
    spans = list(zip(step.starts, step.counts, strict=True))
    contexts, chunks = [start + 1 for start, count in spans if count == 1], [span for span in spans if span[1] > 1]
    reading, pairs = sum(count for _, count in chunks), sum(count * (start + count / 2) for start, count in chunks)
    return StepLoad(len(contexts), sum(contexts) / max(1, len(contexts)), reading, pairs / max(1, reading))


def scheduler_for(plan, prefix_caching):
    return GenerationScheduler(plan.cache_tokens // 128, 128, plan.num_slots, plan.step_tokens, prefix_caching)


def scheduled(plan, requests):
    """The real scheduler's steps, with its waiting and preemption. Runs of like steps come as (mean, count)."""
    scheduler, loads = scheduler_for(plan, prefix_caching=True), []
    for number, (prompt, answer) in enumerate(requests):
        scheduler.add(Request.of(NewRequest(number, Inputs([number] * prompt), Generate(answer, Sampling()))))
    while step := scheduler.schedule():
        loads.append(load_of(step))
        scheduler.retire(StepResult([0] * len(step.samples)))
    runs = [list(run) for _, run in itertools.groupby(loads, lambda load: (load.decode_tokens, load.prefill_tokens))]
    return [(StepLoad(*np.mean(run, 0).tolist()), len(run)) for run in runs]


@functools.cache
def benchmark(model):
    """For each workload: the tokens that its figure counts, the steps that it times, and the figure."""
    saved = json.loads((RESULTS / f"hocket-{model}.json").read_text())
    figures = {figure["workload"]: figure["value"] for figure in saved["figures"]}
    setting, cases = planned(MEASURED[model], max_model_len=saved["settings"]["max_model_len"]), []
    for name, requests in WORKLOADS.items():
        (prompts, answers), steps = map(sum, zip(*requests, strict=True)), scheduled(setting[2], requests)
        tokens = {"prefill": prompts, "long": answers - 1}.get(name, answers)
        cases.append((tokens, [step for step in steps if name != "long" or not step[0].prefill_tokens], figures[name]))
    return setting, cases


def errors(models, achieved):
    """[models, workloads]: by how much the modelled speed exceeds the measured."""

    def of(setting, cases):
        costs = Costs(*setting, achieved)
        return [tokens / sum(n * costs.step_seconds(load) for load, n in steps) / real for tokens, steps, real in cases]

    return np.array([of(*benchmark(model)) for model in models]) - 1


def fit(models):
    """Least squares, by Gauss-Newton on the constants' logarithms."""

    def misses(logs):
        return np.log1p(errors(models, Achieved(*np.exp(logs).tolist()))).ravel()

    logs = np.log([0.9, 0.8, 1e-5, 1e-5])
    for _ in range(6):
        here = misses(logs)
        slopes = [(misses(logs + nudge) - here) / 1e-4 for nudge in np.eye(len(logs)) * 1e-4]
        logs -= np.linalg.lstsq(np.transpose(slopes), here)[0]
    return Achieved(*np.exp(logs).tolist())


def show(title, table):
    print(f"\n{title}: mean {abs(table).mean():.1%}, worst {abs(table).max():.1%}")
    for row in [["model", *WORKLOADS], *([m, *(f"{e:+.1%}" for e in r)] for m, r in zip(MEASURED, table, strict=True))]:
        print("|", " | ".join(row), "|")
    return abs(table)


def test_the_model_is_close_to_what_was_measured():
    missed = show("With the constants in costs.py", errors(MEASURED, FITTED))
    print("A new fit:", fitted := fit(MEASURED))
    assert missed.mean() < 0.05 and missed.max() < 0.12
    assert fitted == pytest.approx(FITTED, rel=0.15)


def test_it_predicts_a_measured_model_that_the_fit_has_not_seen():
    rows = [errors([model], fit([other for other in MEASURED if other != model])) for model in MEASURED]
    missed = show("With each model left out of the fit", np.vstack(rows))
    assert missed.mean() < 0.09 and missed.max() < 0.25


@pytest.mark.parametrize(("config", "billions"), [(QWEN3_235B, 235.1), (LLAMA_405B, 405.9), (QWEN3_8B, 8.2)])
def test_the_shapes_have_as_many_weights_as_the_published_models(config, billions):
    shape = shape_of(config)
    assert weight_count(shape, shard_model(shape, ParallelLayout())[0]) / 1e9 == pytest.approx(billions, abs=0.1)


NVLINK, NETWORK = 0.8 * 450e3, 0.8 * 50e3  # bytes a microsecond


@pytest.mark.parametrize(
    ("name", "tokens", "microseconds"),
    [
        ("tp8", 1, 4 + 7 * 8192 / NVLINK),  # one shot
        ("tp8", 200, 8 + 2 * 7 / 8 * 200 * 8192 / NVLINK),  # two
        ("tp8 nccl", 200, 15 + 2 * 7 / 8 * 200 * 8192 / NVLINK),
        ("tp16", 200, 15 + 2 * (10 + 7 / 8 * 200 * 8192 / NVLINK + 1 / 16 * 200 * 8192 / NETWORK)),
    ],
)
def test_a_sum_costs_a_latency_and_its_bytes_on_each_link(name, tokens, microseconds):
    assert Costs(*planned(QWEN3_8B, name)).all_reduce_seconds(tokens) == pytest.approx(microseconds / 1e6)


@pytest.mark.parametrize(
    ("name", "tokens", "microseconds"),
    [
        ("dp8", 100, 2 * (15 + 7 * 100 * 4096 / NVLINK)),  # padded, so every token goes to every dp rank
        ("dp16", 100, 2 * (25 + 8 * 100 * 4096 / NETWORK)),
        ("dp3 pp3", 100, 2 * (25 + 2 * 100 * 4096 / NETWORK)),  # The ninth rank is alone on its node.
        ("dp8", 4000, 15 + 50 + 2 * (15 + 7 * (1 - (7 / 8) ** 8) * 4000 * 4096 / NVLINK)),
    ],
)
def test_an_exchange_costs_its_dispatched_tokens_on_the_slowest_link(name, tokens, microseconds):
    assert Costs(*planned(QWEN3_30B, name)).exchange_seconds(tokens) == pytest.approx(microseconds / 1e6)


def step_seconds(config, name, load, in_flight=1, cluster=None):
    return Costs(*planned(config, name, cluster)).step_seconds(load, in_flight)


def test_stages_speed_nothing_up_until_requests_take_turns():
    alone, load = step_seconds(LLAMA_405B, "tp8 pp2", StepLoad(8, 1000)), StepLoad(8, 1000)
    assert alone == pytest.approx(811.7e9 / 8 / (0.95 * 3.18e12) + 126 * (23e-6 + 2 * 9e-6), rel=0.03)
    assert step_seconds(LLAMA_405B, "tp8 pp2", load, in_flight=2) == pytest.approx(alone / 2, rel=0.01)


def test_dp_ranks_of_a_dense_model_exchange_nothing():
    assert step_seconds(QWEN3_8B, "dp16", StepLoad(64, 1000)) == step_seconds(QWEN3_8B, "", StepLoad(64, 1000))


def test_micro_batches_win_on_long_steps_and_lose_on_short_ones():
    long, short = StepLoad(0, 0, 8192, 4096), StepLoad(16, 1000)
    assert step_seconds(QWEN3_8B, "tp8 on", long) < 0.9 * step_seconds(QWEN3_8B, "tp8 off", long)
    assert step_seconds(QWEN3_8B, "tp8 on", short) > 1.5 * step_seconds(QWEN3_8B, "tp8 off", short)


@pytest.mark.parametrize(
    ("config", "name"),
    [(QWEN3_8B, "tp8"), (QWEN3_30B, "tp2"), (QWEN3_30B, "dp2"), (QWEN3_30B, "dp8"), (QWEN3_235B, "dp16")],
)
def test_the_planner_splits_no_step_that_is_modelled_to_lose_by_it(config, name):
    load = StepLoad(0, 0, planned(config, name)[2].overlap_tokens, 512)
    assert step_seconds(config, name, load) < step_seconds(config, f"{name} off", load)


def simulate(setting, workload, requests, steps=2000):
    """Tokens a second from the real schedulers, with each step taking its modelled time in each stage."""
    (_, parallel, plan, _), costs, rng, ids = setting, Costs(*setting), random.Random(0), itertools.count()
    schedulers = [scheduler_for(plan, prefix_caching=False) for _ in range(parallel.dp_size)]
    replica, answer = ReplicaScheduler(schedulers, parallel.pp_size, parallel.pp_size + 1), workload.answer_tokens

    def add(least, most):
        replica.add(
            NewRequest(next(ids), Inputs([0] * workload.prompt_tokens), Generate(rng.randint(least, most), Sampling()))
        )

    for _ in range(requests * parallel.dp_size):
        add(1, answer)
    free, ends, drawn, in_flight = [0.0] * parallel.pp_size, [0.0], [0], collections.deque()
    while len(drawn) <= steps:
        while plans := replica.schedule():
            loads = [load_of(step) for step in plans]
            widest = max(loads, key=lambda load: load.tokens)
            fill = np.mean([load.tokens for load in loads]) / widest.tokens
            now, seconds = (
                ends[plans[0].needs_tokens_through],
                costs.step_seconds(widest._replace(fill=fill)) / parallel.pp_size,
            )
            for stage in range(parallel.pp_size):
                now = free[stage] = max(now, free[stage]) + seconds
            ends.append(now)
            in_flight.append(plans)
        drawn.append(sum(len(step.samples) for step in in_flight[0]))
        for dp_rank, step in enumerate(in_flight.popleft()):
            for _ in replica.retire(dp_rank, StepResult([0] * len(step.samples))).finished:
                add(answer // 2, answer * 3 // 2)
    warm = steps // 4
    return sum(drawn[warm + 1 :]) / (ends[steps] - ends[warm])


@pytest.mark.parametrize("workload", [Workload(1024, 256), Workload(8000, 64)], ids=str)
@pytest.mark.parametrize(
    ("config", "name"), [(QWEN3_8B, ""), (LLAMA_405B, "tp8 pp2"), (LLAMA_405B, "tp4 pp4"), (QWEN3_235B, "tp2 dp4")]
)
def test_the_steady_state_agrees_with_the_real_schedulers(config, name, workload):
    setting = planned(config, name)
    steady = SteadyState(Costs(*setting), setting[1], setting[2], workload)
    requests = steady.most_requests(128)
    assert steady.tokens_per_second(requests) == pytest.approx(simulate(setting, workload, requests), rel=0.15)


def ranked(config, gpus, bound=None, gpu="h100", network=400, **fixed):
    cluster, workload = Cluster(PROFILES[gpu], gpus, 8, network), Workload(1024, 256, bound)
    return rank_layouts(shape_of(config), EngineOptions("m"), Fixed(**fixed), cluster, workload)


@pytest.mark.parametrize("gpus", [1, 3, 5, 7, 24])
def test_a_small_dense_model_gets_a_replica_on_each_gpu(gpus):
    layouts = ranked(QWEN3_8B, gpus)
    assert (layouts[0].parallel, layouts[0].replicas) == (ParallelLayout(), gpus)
    assert all(0 < layout.replicas * layout.parallel.ranks <= gpus for layout in layouts)
    assert len({layout.parallel for layout in layouts}) == len(layouts)


@pytest.mark.parametrize(
    ("gpu", "gpus", "parallel", "replicas"),
    [
        ("h100", 16, ParallelLayout(8, pp_size=2), 1),
        ("h100", 64, ParallelLayout(8, pp_size=2), 4),
        ("h200", 8, ParallelLayout(8), 1),
    ],
)
def test_the_405b_gets_a_tensor_group_on_each_node(gpu, gpus, parallel, replicas):
    assert ranked(LLAMA_405B, gpus, gpu=gpu)[0][:2] == (parallel, replicas)


def test_a_slow_network_hurts_a_tensor_group_that_spans_nodes_and_hardly_a_pipeline():
    def kept(parts):
        slow, fast = (ranked(LLAMA_405B, 16, network=gbps, tp_size=parts)[0].tokens_per_second for gbps in (50, 400))
        return slow / fast

    assert kept(16) < 0.6 and kept(8) > 0.95


def test_a_tighter_bound_costs_throughput_and_widens_the_tensor_groups():
    bounds = [100, 10, 3]
    best = [ranked(QWEN3_8B, 8, bound)[0] for bound in bounds]
    for (a, b), bound in zip(itertools.pairwise(best), bounds[1:], strict=True):
        assert a.parallel.tp_size < b.parallel.tp_size and a.tokens_per_second > b.tokens_per_second
        assert b.ms_per_token <= bound and b.max_num_seqs == b.requests


def test_tensor_groups_span_nodes_when_nothing_else_meets_the_bound():
    # On 8 GPUs, reading the weights alone takes 811.7 GB / 8 / 3.18 TB/s = 32 ms.
    assert {layout.parallel.tp_size > 8 for layout in ranked(LLAMA_405B, 32, bound=31)} == {True}


@pytest.mark.parametrize("fixed", [dict(tp_size=2), dict(pp_size=3), dict(dp_size=5), dict(tp_size=4, by_expert=False)])
def test_a_users_choices_are_held(fixed):
    for found in ranked(QWEN3_30B, 24, **fixed):
        assert {name: getattr(found.parallel, name) for name in fixed} == fixed


def test_the_least_that_is_said_to_fit_does_and_nothing_smaller():
    # 811.7 GB need 10.4 GPUs at 92% of 85.0 GB, and one of 11 stages would hold 12 layers and a table: 80.7 GB.
    for gpus in (1, 8, 11):
        with pytest.raises(ConfigError, match=r"756\.0 GiB of weights.*least that fits is --gpus 12\."):
            ranked(LLAMA_405B, gpus)
    assert ranked(LLAMA_405B, 12)[0].parallel.ranks == 12
    with pytest.raises(ConfigError, match="least that fits is --gpus 16"):
        ranked(LLAMA_405B, 8, tp_size=8)
