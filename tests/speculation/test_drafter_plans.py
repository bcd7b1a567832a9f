"""What a drafter adds to a plan, and the modelled time of steps with drafts."""

import json

import pytest
import torch
from msgspec.structs import replace

from hocket import ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.drafters.draft_model import DraftModelSpec
from hocket.runtime.model.drafters.ngram import NgramSpec
from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.model.families.table import read_shape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions, parse_options
from hocket.runtime.planning.hardware import GIB, PROFILES, Hardware
from hocket.runtime.planning.planner import make_plan
from hocket.runtime.planning.speculation_costs import SpeculationCosts
from hocket.workers.drafters.loading import open_drafter
from hocket.workers.loading.weights import Weights, open_source
from hocket.workers.models.decoder import Decoder
from support import configs
from support.block_drafters import block_drafter
from support.commands import hocket_in_process
from support.drafters import write_eagle3, write_mtp

H100 = PROFILES["h100"]


def shape_of(config):
    return read_shape(ConfigFile("config.json", config))


NGRAM = Speculation(NgramSpec(lookup_min=2, lookup_max=5), max_drafts=7)
SMALL_MODEL = Speculation(DraftModelSpec(shape_of(configs.QWEN3_06B)), max_drafts=3)


def plan_of(speculation, config=configs.QWEN3_8B, hardware=H100, **settings):
    options = EngineOptions("m", **settings)
    return make_plan(shape_of(config), [hardware] * options.parallel.ranks, options, speculation=speculation)


def costs_of(speculation, config=configs.QWEN3_8B, hardware=H100):
    plan = plan_of(speculation, config, hardware)
    return SpeculationCosts(shape_of(config), EngineOptions("m").parallel, plan, hardware, speculation)


def test_only_the_last_stage_holds_a_draft_model_and_its_cache():
    plain = plan_of(None, pipeline_parallel_size=2).memory
    first, last = plan_of(SMALL_MODEL, pipeline_parallel_size=2).memory
    assert (first.weights, first.token) == (plain[0].weights, plain[0].token)
    assert last.weights - plain[1].weights == 2 * 596_049_920  # These are the parameters of Qwen3-0.6B.
    assert last.token - plain[1].token == 28 * 8 * 2 * 128 * 2


@pytest.mark.parametrize("method", ["mtp", "eagle3", "dspark"])
def test_the_plan_knows_the_bytes_that_the_last_stage_loads(tmp_path, method):
    writers = dict(
        mtp=lambda: write_mtp(tmp_path, "deepseek_v3"),
        eagle3=lambda: write_eagle3(tmp_path, num_hidden_layers=6),
        dspark=lambda: block_drafter("dspark", tmp_path),
    )
    model, config = writers[method]()
    for layout in ({}, dict(tensor_parallel_size=2, pipeline_parallel_size=2)):
        options = parse_options(model, speculative_config=config, dtype="bfloat16", **layout)
        checkpoint = open_checkpoint(options)
        shape = checkpoint.shape
        parallel = options.parallel
        rank = parallel.ranks - 1
        with open_source(checkpoint.weights, shape) as source, open_drafter(checkpoint.speculation, shape) as loader:
            weights = Weights(source, torch.device("cpu"), torch.bfloat16)
            target = Decoder(weights, shape, shard_model(shape, parallel)[rank], positions=0)
            _, drafter_bytes = loader.load(target, weights, parallel, rank, positions=0)
        plan = make_plan(shape, [H100] * parallel.ranks, options, speculation=checkpoint.speculation)
        assert plan.memory[rank].weights == weights.bytes + drafter_bytes


def test_a_cache_of_a_given_size_keeps_it_and_has_room_for_the_last_drafts():
    plan = plan_of(NGRAM, kv_cache_tokens=64, max_model_len=64, page_size=16)
    assert (plan.cache_tokens, plan.max_model_len) == (64, 64)
    assert plan.pages * 16 >= 64 + 3 * 7


def test_a_step_must_hold_one_requests_drafts():
    assert plan_of(NGRAM, max_num_batched_tokens=8).drafter.verified_tokens == 8
    with pytest.raises(ConfigError, match="a request has 8 tokens in a step, and a step holds 7"):
        plan_of(NGRAM, max_num_batched_tokens=7)


def test_a_drafter_of_another_width_does_not_use_the_targets_symmetric_buffer():
    plan = plan_of(SMALL_MODEL, tensor_parallel_size=2, overlap="on")
    assert plan.kernel("all_reduce", 1) == "one_shot_all_reduce"
    assert [choice.kernel for choice in plan.drafter.kernels["all_reduce"]] == ["all_reduce"]


@pytest.mark.parametrize(
    ("gib", "settings"), [(26, {}), (26, dict(max_model_len=30000)), (80, dict(max_num_batched_tokens=2))]
)
def test_an_automatic_drafter_gives_way_where_it_would_change_what_starts(gib, settings):
    hardware = replace(H100, memory_bytes=gib * GIB)
    automatic = replace(SMALL_MODEL, automatic=True)
    plan = plan_of(automatic, hardware=hardware, **settings)
    assert plan.no_drafter_reason
    assert replace(plan, no_drafter_reason=None) == plan_of(None, hardware=hardware, **settings)
    assert plan_of(automatic).drafter


@pytest.mark.parametrize("hardware", [H100, Hardware("cuda", "GPU", 80 * GIB, 89), Hardware("cpu", "CPU", 500 * GIB)])
def test_drafts_are_cheap_for_one_request_and_dear_for_a_full_batch(hardware):
    costs = costs_of(NGRAM, hardware=hardware)
    assert 1 < costs.step_seconds(1, 1000, 3) / costs.step_seconds(1, 1000, 0) < 1.2
    assert costs.step_seconds(256, 100, 3) / costs.step_seconds(256, 100, 0) > 2.5


def test_drafts_share_one_read_of_the_cache_but_not_of_the_experts():
    def ratio(config, context):
        costs = costs_of(NGRAM, config)
        return costs.step_seconds(4, context, 3) / costs.step_seconds(4, context, 0)

    assert ratio(configs.QWEN3_8B, 32768) < 1.1
    assert ratio(configs.QWEN3_30B, 100) > 2


def test_each_draft_of_a_draft_model_costs_a_step_of_that_model():
    """docs/performance.md has Qwen3-0.6B at about 1,300 tokens a second for one request."""
    costs = costs_of(SMALL_MODEL)
    assert costs.step_seconds(1, 300, 3) - costs.step_seconds(1, 300, 2) == pytest.approx(1 / 1300, rel=0.15)


def test_hocket_plan_shows_a_drafter_only_if_there_is_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(configs.QWEN3_8B))

    def printed(*flags):
        done = hocket_in_process("plan", tmp_path, "--gpu=h100", *flags)
        assert not done.returncode, done.stderr
        return done.stdout

    flag = '--speculative-config={"method":"ngram"}'
    plan = json.loads(printed("--json", flag))
    assert plan.keys() - json.loads(printed("--json")).keys() == {"drafter"}
    assert plan["shared_flags"] == [flag]
    one_request = plan["drafter"]["speeds"][0]
    assert 2.5 < one_request["tokens_per_second"] / one_request["tokens_per_second_without"] < 1 / (1 - 0.7)
    assert "70% of drafts are right" in printed(flag)
    assert "drafter" not in printed()
