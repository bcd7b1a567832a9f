"""Plans for quantized weights, against the sizes of the tensors that each format's checkpoints hold."""

import pytest

from hocket import ConfigError
from hocket.launch.bench.engine.offline import WORKLOADS
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.table import read_shape
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.at_load import quantize_at_load
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.costs import Cluster, Costs
from hocket.runtime.planning.hardware import GIB, PROFILES, Hardware
from hocket.runtime.planning.layouts import Fixed, plan_on, rank_layouts
from hocket.runtime.planning.limits import Limits
from hocket.runtime.planning.memory import weight_bytes
from hocket.runtime.planning.planner import make_plan
from hocket.runtime.planning.steady_state import Workload
from hocket.runtime.planning.work import StepLoad
from support.configs import LLAMA_405B, QWEN3_06B, QWEN3_8B, QWEN3_30B

H100 = PROFILES["h100"]
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e4m3", weight_block_size=[128, 128])
AWQ = dict(quant_method="awq", bits=4, group_size=128, version="gemm", zero_point=True)
_INT4 = dict(type="int", num_bits=4, strategy="group", group_size=128, symmetric=True)
W4A16 = dict(
    quant_method="compressed-tensors", format="pack-quantized", quantization_status="compressed", ignore=["lm_head"],
    config_groups=dict(group_0=dict(targets=["Linear"], weights=_INT4)),
)  # fmt: skip
SMALL_MOE = QWEN3_30B | dict(num_hidden_layers=2, num_experts=8)

# Qwen3-8B, in numbers.
LAYER = 4096 * (4096 + 1024 + 1024 + 4096 + 3 * 12288)
TABLE, NORMS = 151936 * 4096, 36 * (2 * 4096 + 2 * 128) + 4096


def shape_of(config, stored=None, **options):
    shape = read_shape(ConfigFile("config.json", config | ({"quantization_config": stored} if stored else {})))
    return quantize_at_load(shape, EngineOptions("m", **options))


def held(shape, **parallel):
    return [weight_bytes(shape, shard, 2) for shard in shard_model(shape, ParallelLayout(**parallel))]


@pytest.mark.parametrize(
    ("stored", "layer_bytes", "within"),
    [
        (W4A16, LAYER // 8 * 4 + LAYER // 128 * 2, 0),  # weight_packed and weight_scale
        (FP8, LAYER + LAYER // 128**2 * 4, 1e-3),  # weight and weight_scale_inv
        (AWQ, LAYER // 8 * 4 + LAYER // 128 * 2 + LAYER // 128 // 8 * 4, 0.01),  # qweight, scales and qzeros
    ],
    ids=["w4a16", "fp8", "awq"],
)
def test_weights_take_what_the_checkpoints_tensors_do(stored, layer_bytes, within):
    assert held(shape_of(QWEN3_8B, stored)) == [pytest.approx(36 * layer_bytes + 2 * (2 * TABLE + NORMS), rel=within)]


def test_skipped_layers_stay_wide_and_weigh_on_their_own_stage():
    shape = shape_of(QWEN3_8B, W4A16 | dict(ignore=["lm_head", r"re:model\.layers\.20\..*"]))
    usual = held(shape_of(QWEN3_8B, W4A16), pp_size=3)
    assert held(shape, pp_size=3) == [usual[0], usual[1] + 2 * LAYER - LAYER // 2 - LAYER // 64, usual[2]]


def test_experts_are_packed_and_their_routers_are_not():
    matrices = 2 * 2048 * (4096 + 512 + 512 + 4096 + 8 * 3 * 768)
    wide = 2 * 151936 * 2048 + 2 * (8 * 2048 + 2 * 2048 + 2 * 128) + 2048
    assert held(shape_of(SMALL_MOE, W4A16)) == [matrices // 2 + matrices // 64 + 2 * wide]


def test_a_tied_head_shares_a_packed_embedding():
    shape = shape_of(QWEN3_06B | dict(quantization=dict(group_size=64, bits=4)))
    matrices = 151936 * 1024 + 28 * 1024 * (2048 + 1024 + 1024 + 2048 + 3 * 3072)
    # MLX has a 16-bit scale and bias for each group.
    assert held(shape) == [matrices // 2 + matrices // 64 * 4 + 2 * (28 * (2 * 1024 + 2 * 128) + 1024)]


def test_a_tied_head_that_is_quantized_at_load_is_a_copy():
    shared, copied = (held(shape_of(QWEN3_06B, quantization="fp8", quantize_head=head)) for head in (False, True))
    assert copied[0] - shared[0] == 151936 * (1024 + 4)


@pytest.mark.parametrize(
    ("stored", "gpu", "activations", "unpacks"),
    [
        (W4A16, "h100", "auto", True),
        (FP8, "h100", "auto", False),
        (FP8, "l40s", "on", False),
        (FP8, "h100", "off", True),
        (FP8, "a100", "auto", True),
    ],
)
def test_weight_only_formats_unpack_one_matrix_and_the_others_multiply_twice_as_fast(stored, gpu, activations, unpacks):
    device, options = PROFILES[gpu], EngineOptions("m", quantize_activations=activations)
    shapes = shape_of(QWEN3_8B), shape_of(QWEN3_8B, stored)
    wide, packed = (make_plan(shape, [device], options).memory[0] for shape in shapes)
    assert packed.activations - wide.activations == unpacks * 2 * 12288 * 4096 * 2
    seconds = Limits(shapes[1], ParallelLayout(), device, "bfloat16", activations).prefill_seconds([64])
    assert seconds == pytest.approx(2 * 36 * LAYER * 64 / device.flops / (1 if unpacks else 2), rel=0.01)


@pytest.mark.parametrize(
    ("config", "stored", "by_hand"),
    [
        (QWEN3_8B, W4A16, dict(single=650, batch16=4570, prefill=48900, long=330, mixed=12400)),
        (QWEN3_8B, FP8, dict(single=386, long=243)),
        (QWEN3_30B, FP8, dict(single=950)),
    ],
    ids=["8b-w4a16", "8b-fp8", "30b-fp8"],
)
def test_limits_are_those_worked_out_by_hand(config, stored, by_hand):
    limits = Limits(shape_of(config, stored), ParallelLayout(), H100, "bfloat16")

    def rate(workload):
        prompts, answers = zip(*WORKLOADS[workload], strict=True)
        reading, answering = limits.prefill_seconds(prompts), limits.answer_seconds(WORKLOADS[workload])
        if workload == "long":
            return (sum(answers) - 1) / answering
        return sum(prompts if workload == "prefill" else answers) / (reading + answering)

    assert {workload: rate(workload) for workload in by_hand} == pytest.approx(by_hand, rel=0.025)


def test_a_modelled_step_saves_the_bytes_that_it_does_not_read_and_half_of_its_products():
    def saved(load):
        shapes, cluster = (shape_of(QWEN3_8B), shape_of(QWEN3_8B, FP8)), Cluster(H100)
        wide, packed = (Costs(s, ParallelLayout(), plan_on(s, EngineOptions("m"), cluster), cluster) for s in shapes)
        return wide.step_seconds(load) - packed.step_seconds(load)

    assert saved(StepLoad(1, 100)) == pytest.approx(36 * LAYER / (0.95 * 3.18e12), rel=0.01)
    assert saved(StepLoad(0, 0, 8192, 4096)) == pytest.approx(36 * LAYER * 8192 / (0.88 * 798e12), rel=0.01)


def test_the_405b_fits_one_node_in_fp8():
    def ranked(shape):
        return rank_layouts(shape, EngineOptions("m"), Fixed(), Cluster(H100, 8), Workload(1024, 256))

    with pytest.raises(ConfigError, match="--quantization fp8"):
        ranked(shape_of(LLAMA_405B))
    assert ranked(shape_of(LLAMA_405B, quantization="fp8"))[0].parallel.ranks == 8


def test_only_a_model_that_is_not_quantized_is_told_to_be():
    small = [Hardware("cuda", "GPU", 4 * GIB, 90)]
    with pytest.raises(ConfigError, match=r"needs 15\.3 GiB.*or --quantization fp8\.$"):
        make_plan(shape_of(QWEN3_8B), small, EngineOptions("m"))
    with pytest.raises(ConfigError, match=r"needs 5\.7 GiB.*or a smaller model\.$"):
        make_plan(shape_of(QWEN3_8B, W4A16), small, EngineOptions("m"))


@pytest.mark.parametrize(
    ("stored", "options", "inner", "widths"),
    [
        (None, {}, 384, [192, 192]),
        (AWQ, {}, 384, [256, 128]),
        (FP8, {}, 384, [256, 128]),
        (AWQ, {}, 384, [128, 128, 64, 64]),
        (AWQ, {}, 128, [64, 32, 32]),
        (AWQ | dict(group_size=32), {}, 384, [192, 192]),
        (None, dict(quantization="nvfp4"), 48, [32, 16]),
        (None, dict(quantization="int8"), 50, [25, 25]),
    ],
)
def test_mlps_and_experts_are_cut_between_groups_where_there_are_enough(stored, options, inner, widths):
    config = SMALL_MOE | dict(intermediate_size=inner, moe_intermediate_size=inner, mlp_only_layers=[0])
    shards = shard_model(shape_of(config, stored, **options), ParallelLayout(len(widths)))
    assert [len(shard.inner) for shard in shards] == [len(shard.expert_inner) for shard in shards] == widths


def test_heads_that_end_inside_a_group_are_refused_with_a_tp_size_that_works():
    config = QWEN3_8B | dict(head_dim=80, num_attention_heads=8)
    # Three ranks cut after 3 and 6 heads, at 240 and 480. Two cut at 320, which is ten times 32.
    with pytest.raises(ConfigError, match=r"--tp 3 would cut attention at channel 240.*Try --tp 2\."):
        shard_model(shape_of(config, AWQ), ParallelLayout(3))
    for shape, tp_size in (shape_of(config, AWQ), 2), (shape_of(config, quantization="fp8"), 3):
        assert len(shard_model(shape, ParallelLayout(tp_size))) == tp_size


def test_experts_too_narrow_to_cut_are_refused_unless_they_stay_whole():
    shape = shape_of(SMALL_MOE | dict(moe_intermediate_size=128), AWQ)
    with pytest.raises(ConfigError, match=r"each expert at channel 16.*Try --tp 4\."):
        shard_model(shape, ParallelLayout(8))
    assert [len(shard.expert_inner) for shard in shard_model(shape, ParallelLayout(8, by_expert=True))] == [128] * 8
