"""Several ranks on one GPU, or on as many as there are. A profiler trace of each shows which way its tensors went."""

import itertools

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hocket import LLM
from support.accuracy import assert_as_near_as_bfloat16, assert_same_until_rounding_decides, load_references
from support.layouts import assert_weights_are_as_planned, layout
from support.oracle import PRESSURE, assert_matches, assert_matches_under_pressure, generate, random_prompts
from support.quantized import FIXTURES, SMALL, assert_gives, expected
from support.traced import kernels_of, tracing

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

GPU = dict(device="cuda", launcher="local", skip_tokenizer_init=True, step_timeout=60)
WAYS = dict(fused="_finish", two_shot="_relay", nccl="AllReduce", dispatch="_permute", combine="_sum_returns")


def replayed_ways(kernels):
    return {way for way, name in WAYS.items() if any(name in kernel.name and kernel.replayed for kernel in kernels)}


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        ("tp2", "fused"),
        ("tp2 ep nccl on", "nccl"),
        ("tp3 ep", "fused"),
        ("tp4 on", "fused nccl"),
        ("tp4 nccl", "nccl"),
        ("pp2", ""),
        ("pp4", ""),
        ("tp2 pp2 on", "fused nccl"),
        ("dp2 off", "dispatch combine"),
        ("dp4 on", "dispatch combine"),
        ("tp2 dp2 on", "fused nccl dispatch combine"),
        ("dp2 pp2", "dispatch combine"),
    ],
)
def test_float32_matches_transformers_with_every_layer_replayed(tiny, tmp_path, name, ways):
    model = tiny("qwen3_moe", num_hidden_layers=4 if name == "pp4" else 3)
    with tracing(tmp_path, steps=10), LLM(model, **GPU, **layout(name), **PRESSURE) as llm:
        assert llm._frontend.ready.unmapped is None
        assert_weights_are_as_planned(llm, model, name)
        assert_matches_under_pressure(llm, model)
    for worker in llm._frontend.ready.workers:
        kernels = kernels_of(tmp_path, worker.rank)
        assert replayed_ways(kernels) == set(ways.split())
        assert {kernel.replayed for kernel in kernels if kernel.name == "_decode"} == {True}


@pytest.mark.parametrize(("family", "name"), [("gemma3_text", "tp2"), ("deepseek_v3", "dp2 on"), ("qwen3_next", "tp2")])
def test_norms_after_a_sum_shared_experts_and_states_match_too(tiny, family, name):
    with LLM(tiny(family), **GPU, **layout(name), **PRESSURE) as llm:
        assert_matches_under_pressure(llm, tiny(family))


def test_8_bit_activations_are_rounded_inside_the_all_reduce(tmp_path):
    options = GPU | SMALL | layout("tp2") | dict(dtype="bfloat16", quantize_activations="on", page_size=16)
    with tracing(tmp_path, steps=1), LLM(FIXTURES["fp8-block-moe"], **options) as llm:
        assert_gives(llm, *expected("fp8-block-moe"), 0.25, rerouted=True)
    names = [kernel.name for kernel in sorted(kernels_of(tmp_path, 0), key=lambda kernel: kernel.stop)]
    assert "_quantize" in names and "_finish" in names
    assert ("_finish", "_quantize") not in itertools.pairwise(names)


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="separate GPUs may map each other")
def test_nccl_serves_where_torch_refuses_to_map_the_peers(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "0")
    with tracing(tmp_path, steps=4), LLM(tiny("qwen3_moe"), **GPU, **layout("tp2"), **PRESSURE) as llm:
        assert_matches(llm, tiny("qwen3_moe"), random_prompts(9), 6)
    assert "cannot map each other's memory" in caplog.text and replayed_ways(kernels_of(tmp_path, 0)) == {"nccl"}


def answers(llm):
    """Steps for two shots, for NCCL, for halves in a graph and outside one, and for one shot."""
    settings = dict(max_tokens=2, logprobs=5)
    alone = [generate(llm, random_prompts(n, seed=n), **settings)[0] for n in (100, 600, 1500, 2500)]
    return alone + generate(llm, random_prompts(*range(20, 52)), **settings)


WIDE = dict(kv_cache_tokens=8192, max_num_seqs=32, max_num_batched_tokens=2560)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A dense and a sparse layer at Qwen3-235B's width, and one rank's answers."""
    folder = tmp_path_factory.mktemp("wide")
    config = AutoConfig.for_model(
        "qwen3_moe", vocab_size=1003, hidden_size=4096, intermediate_size=12288, num_hidden_layers=2, head_dim=128,
        num_attention_heads=64, num_key_value_heads=4, num_experts=16, moe_intermediate_size=1536, mlp_only_layers=[1],
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    with LLM(folder, **GPU, **WIDE) as llm:
        return folder, answers(llm)


@pytest.mark.parametrize(
    ("name", "ways", "collective"),
    [
        ("tp2", "fused nccl", "AllReduce"),
        ("tp4", "fused two_shot nccl", "AllReduce"),
        ("dp2", "dispatch combine", "SendRecv"),
        ("tp2 dp2", "fused nccl dispatch combine", "SendRecv"),
    ],
)
def test_bfloat16_agrees_with_one_rank_and_products_run_while_tensors_travel(wide, tmp_path, name, ways, collective):
    model, alone = wide
    with tracing(tmp_path, steps=8), LLM(model, **GPU, **WIDE, **layout(name)) as llm:
        results = answers(llm)
    assert_as_near_as_bfloat16(load_references(model), results, name)
    assert_same_until_rounding_decides(alone, results)

    kernels = kernels_of(tmp_path, 0)
    assert replayed_ways(kernels) == set(ways.split())
    for replayed in (True, False):
        transfers = [k for k in kernels if collective in k.name and k.replayed == replayed]
        products = [k for k in kernels if any(word in k.name for word in ("nvjet", "gemm", "grouped"))]
        inside = [k for k in products if any(t.start < k.start and k.stop < t.stop for t in transfers)]
        print(f"{name}, replayed {replayed}: {len(inside)} products ran wholly inside {len(transfers)} transfers")
        assert inside
