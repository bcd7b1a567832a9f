import importlib
import itertools
from unittest import mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hocket import ConfigError
from hocket.launch.bench.engine.offline import WORKLOADS
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.decoding import decode_kind
from hocket.runtime.model.drafters.draft_model import DraftModelSpec
from hocket.runtime.model.drafters.ngram import NgramSpec
from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.model.families.table import read_shape
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.model.specs.table import BLOCK_KINDS
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import GIB, PROFILES, Hardware
from hocket.runtime.planning.limits import Limits
from hocket.runtime.planning.memory import weight_count
from hocket.runtime.planning.planner import fit_cache, make_plan
from hocket.workers.kernel_table import KERNELS, Role
from support import configs
from support.configs import QWEN3_30B

CPU, H100 = Hardware("cpu", "the CPU", 500 * GIB), PROFILES["h100"]


def shape_of(config):
    return read_shape(ConfigFile("config.json", config))


def shape(**changes):
    """Qwen3-30B-A3B."""
    return shape_of(QWEN3_30B | changes)


def test_plans_name_every_kernel_and_only_a_cpus_names_torch_references():
    awq = dict(quant_method="awq", bits=4, group_size=128)
    modules = [importlib.import_module(path.partition(":")[0]) for path in BLOCK_KINDS.values()]
    own_roles = [value for module in modules for value in vars(module).values() if isinstance(value, Role)]
    every_role = KERNELS | {role.name: role.kernels for role in own_roles}
    assert len(every_role) == len(KERNELS) + len(own_roles), "Two roles have the same name."

    def named(device):
        layouts = dict(), dict(tensor_parallel_size=4, data_parallel_size=2), dict(tensor_parallel_size=4)
        each = [EngineOptions("m", quantize_activations="on", host_cache_gib=1, **layout) for layout in layouts]
        models = shape(), shape(quantization_config=dict(quant_method="fp8"))
        plans = [make_plan(model, [device] * options.parallel.ranks, options) for model in models for options in each]
        plans.append(make_plan(shape(quantization_config=awq), [device], EngineOptions("m")))
        families = configs.DEEPSEEK_V2_LITE, configs.QWEN35_4B, configs.BERT_BASE, configs.T5_BASE
        others = (shape_of(each) for each in families)
        plans += [make_plan(model, [device], EngineOptions("m")) for model in others]
        speculation = Speculation(DraftModelSpec(shape_of(configs.QWEN3_06B)), max_drafts=3)
        drafting = make_plan(shape_of(configs.QWEN35_4B), [device], EngineOptions("m"), speculation=speculation)
        tables = [plan.kernels for plan in (*plans, drafting, drafting.drafter)]
        roles = [(role, choice.kernel) for table in tables for role in table for choice in table[role]]
        assert [(role, kernel) for role, kernel in roles if kernel not in every_role[role]] == []
        assert {role for role, _ in roles} == set(every_role)
        return {kernel for _, kernel in roles}

    every_kernel = {name for kernels in every_role.values() for name in kernels}
    references = {name for name in every_kernel if name.endswith("_torch")}
    assert named(CPU) == references | {"all_reduce", "overlapped_all_reduce"}
    assert named(H100) == every_kernel - references


@pytest.mark.parametrize("name", ["QWEN3_30B", "DEEPSEEK_V2_LITE", "QWEN35_4B", "BERT_BASE", "T5_BASE"])
def test_every_kind_of_layer_and_of_model_reaches_a_worker_as_it_was_sent(name):
    sent = shape_of(getattr(configs, name))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(sent), type=ModelShape, dec_hook=decode_kind) == sent


@pytest.mark.parametrize(("gpu", "mapped"), [("h100", False), ("l40s", True)])
def test_where_gpus_cannot_map_each_other_or_have_only_pcie_the_library_sums(gpu, mapped):
    plan = make_plan(shape(), [PROFILES[gpu]] * 2, EngineOptions("m", tensor_parallel_size=2), mapped)
    assert [choice.kernel for choice in plan.kernels["all_reduce"]] == ["all_reduce", "overlapped_all_reduce"]


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("DEEPSEEK_V2_LITE", 15_706_484_224),
        ("DEEPSEEK_V3", 671_026_419_200),
        ("GPT_OSS_20B", 20_914_757_184),
        ("GLM_45", 352_797_829_024),
        ("QWEN35_4B", 4_205_751_296),
        ("QWEN35_35B", 34_660_610_688),
        ("QWEN3_NEXT", 79_674_391_296),
    ],
)
def test_a_shape_has_as_many_weights_as_its_published_text_model(name, stored):
    model = shape_of(getattr(configs, name))
    assert weight_count(model, shard_model(model, ParallelLayout())[0]) == stored


@pytest.mark.parametrize(("cache", "size"), [("auto", 1152), ("fp8", 640), ("int8", 656)])
def test_a_latent_cache_holds_one_vector_a_layer_on_every_rank(cache, size):
    options = EngineOptions("m", tensor_parallel_size=2, kv_cache_dtype=cache)
    plan = make_plan(shape_of(configs.DEEPSEEK_V2_LITE), [H100] * 2, options)
    assert [rank.token for rank in plan.memory] == [27 * size] * 2


def test_states_take_at_most_as_much_as_the_cache_by_running_fewer_requests():
    small, large = (
        make_plan(shape_of(config), [H100], EngineOptions("m")) for config in (configs.QWEN35_4B, configs.QWEN35_35B)
    )
    assert small.num_slots == 256
    assert small.memory[0].states == (256 + small.snapshots) * 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    assert small.memory[0].token == 8 * 4 * 2 * 256 * 2
    assert 16 < large.num_slots < 64 and large.memory[0].states < large.cache_tokens * large.memory[0].token


@pytest.mark.parametrize("config", [configs.QWEN35_4B, configs.QWEN35_35B])
@pytest.mark.parametrize("gib", [76, 79, 140])
@pytest.mark.parametrize("max_num_seqs", [16, 256])
@pytest.mark.parametrize("speculation", [None, Speculation(NgramSpec(2, 5), max_drafts=3, automatic=True)])
def test_more_snapshots_cost_at_most_a_quarter_of_the_cache_and_nothing_else(config, gib, max_num_seqs, speculation):
    hardware = replace(H100, memory_bytes=gib * GIB)
    options = EngineOptions("m", max_num_seqs=max_num_seqs)
    plan = make_plan(shape_of(config), [hardware], options, speculation=speculation)
    with mock.patch("hocket.runtime.planning.planner.SNAPSHOT_CACHE_FRACTION", 0):
        fewest = make_plan(shape_of(config), [hardware], options, speculation=speculation)
    assert (plan.num_slots, plan.max_model_len) == (fewest.num_slots, fewest.max_model_len)
    assert plan.drafter == fewest.drafter
    assert plan.cache_tokens >= 0.75 * fewest.cache_tokens - options.page_size
    assert plan.memory[0].fixed + plan.cache_tokens * plan.memory[0].token <= gib * GIB * options.gpu_memory_utilization
    if gib == 140 and max_num_seqs == 16:
        assert plan.snapshots == 2 * 16 + 4


def test_a_model_that_does_not_fit_is_told_its_size_and_fits_on_two():
    a100 = Hardware("cuda", "A100", int(39.5 * GIB), 80)
    with pytest.raises(ConfigError, match=r"needs 56\.9 GiB.*A100 has 39\.5 GiB free.*--tp"):
        make_plan(shape(), [a100], EngineOptions("m"))
    assert make_plan(shape(), [a100] * 2, EngineOptions("m", tensor_parallel_size=2)).dtype == "bfloat16"


def test_weights_that_leave_less_than_no_room_leave_a_cache_of_none():
    with pytest.raises(ConfigError, match="room for 0 tokens"):
        make_plan(shape(), [Hardware("cuda", "GPU", 58 * GIB, 90)], EngineOptions("m"))


def test_an_old_gpu_is_refused():
    with pytest.raises(ConfigError, match="sm_75"):
        make_plan(shape(), [Hardware("cuda", "T4", 99 * GIB, 75)], EngineOptions("m"))


def test_a_small_cache_shortens_the_default_context_and_never_one_that_was_asked_for():
    plan = make_plan(shape(), [H100], EngineOptions("m"))
    fitted = fit_cache(plan, EngineOptions("m", page_size=64), 1000)
    assert (fitted.cache_tokens, fitted.max_model_len) == (960, 960)
    with pytest.raises(ConfigError, match="room for 960 tokens"):
        fit_cache(plan, EngineOptions("m", page_size=64, max_model_len=2000), 1000)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 3000), st.booleans(), st.data())
def test_shards_cover_everything_once_and_queries_stay_with_their_keys(kv_heads, group, vocabulary, by_expert, data):
    model = shape(num_attention_heads=kv_heads * group, num_key_value_heads=kv_heads, vocab_size=vocabulary)
    shards = shard_model(model, ParallelLayout(data.draw(st.integers(1, model.heads)), by_expert=by_expert))
    wholes = dict(heads=model.heads, inner=6144, vocabulary=vocabulary) | (
        {"experts": 128} if by_expert else {"expert_inner": 768}
    )
    for name, whole in wholes.items():
        assert [i for shard in shards for i in getattr(shard, name)] == list(range(whole))
    for shard in shards:
        local_group = len(shard.heads) // len(shard.kv_heads)
        assert [head // group for head in shard.heads] == [kv for kv in shard.kv_heads for _ in range(local_group)]


@given(st.integers(1, 7), st.integers(2, 7), st.integers(1, 7))
def test_each_expert_of_each_layer_has_one_holder_where_its_tokens_are_sent(tp_size, dp_size, pp_size):
    parallel = ParallelLayout(tp_size, dp_size, pp_size)
    shards = shard_model(shape(), parallel)
    held = sorted((layer, expert) for shard in shards for layer in shard.layers for expert in shard.experts)
    assert held == list(itertools.product(range(48), range(128)))
    for ranks in parallel.ep_groups():
        assert [expert for rank in ranks for expert in shards[rank].experts] == list(shards[ranks[0]].routed)


def test_an_h100_holds_as_much_cache_for_the_30b_as_vllm_gets():
    assert make_plan(shape(), [H100], EngineOptions("m", max_model_len=33280)).cache_tokens >= 147_776


def test_memory_that_is_shared_with_the_host_leaves_it_half():
    own, shared = (make_plan(shape(), [replace(H100, shares_host_memory=s)], EngineOptions("m")) for s in (False, True))
    assert shared.cache_tokens == pytest.approx(own.cache_tokens / 2, abs=128)


@pytest.mark.parametrize(("workload", "by_hand"), [("single", 520), ("batch16", 1190), ("mixed", 6100)])
def test_limits_on_the_30b_are_those_worked_out_by_hand(workload, by_hand):
    limits, requests = Limits(shape(), ParallelLayout(), H100, "bfloat16"), WORKLOADS[workload]
    prompts, answers = zip(*requests, strict=True)
    seconds = limits.prefill_seconds(prompts) + limits.answer_seconds(requests)
    assert sum(answers) / seconds == pytest.approx(by_hand, rel=0.03)


def test_limits_on_long_prompts_follow_from_the_30bs_sizes_and_the_h100s_rates():
    limits = Limits(shape(), ParallelLayout(), H100, "bfloat16")
    attention, router, expert, head = 2048 * (2 * 4096 + 2 * 512), 2048 * 128, 3 * 2048 * 768, 151936 * 2048
    active = 48 * (attention + router + 8 * expert)
    scores = 48 * 32 * 4 * 128 * 8192 / 2  # The FLOPs of attention for an average token of the prompt.
    assert 8192 / limits.prefill_seconds([8192]) == pytest.approx(798e12 / (2 * active + scores), rel=0.01)
    ((prompt, answer),) = WORKLOADS["long"]
    cached = 48 * 2 * 512 * (prompt + answer / 2)
    speed = (answer - 1) / limits.answer_seconds(WORKLOADS["long"])
    assert speed == pytest.approx(3.18e12 / (2 * (active + head + cached)), rel=0.01)


@pytest.mark.parametrize(
    "parallel", [ParallelLayout(), ParallelLayout(dp_size=2, pp_size=2)], ids=["one rank", "dp2 pp2"]
)
@pytest.mark.parametrize(("requests", "each"), [(16, 4), (3, 1), (1, 1)])
def test_the_limit_of_four_replicas_is_that_of_one_on_its_share_of_the_requests(parallel, requests, each):
    one, four = (Limits(shape(), parallel, H100, "bfloat16", replicas=replicas) for replicas in (1, 4))
    assert four.decode_seconds([1024] * requests) == pytest.approx(one.decode_seconds([1024] * each))
    assert four.prefill_seconds([1024] * requests) == pytest.approx(one.prefill_seconds([1024] * each))
