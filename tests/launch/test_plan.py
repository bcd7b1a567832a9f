import argparse
import json
import shlex
import subprocess
import sys

import msgspec
import pytest

from hocket.launch.cli import serve
from hocket.launch.cli.flags import engine_options
from hocket.runtime.planning.hardware import PROFILES
from support.commands import hocket_in_process
from support.configs import DEEPSEEK_V3, LLAMA_405B, QWEN3_8B, QWEN3_30B, QWEN3_235B
from support.layouts import slow
from support.processes import ROOT
from support.threads import threaded_llm


def saved(folder, config):
    """A config, and nothing else."""
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def model(tmp_path):
    return saved(tmp_path, QWEN3_30B)


def planned(model, *flags):
    done = hocket_in_process("plan", model, "--gpu=h100", "--json", *flags)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("gpu", PROFILES)
def test_every_profile_gets_a_plan_that_fills_its_share_of_memory(model, gpu):
    plan = json.loads(
        hocket_in_process("plan", model, "--gpu", gpu, "--gpus", 4, "--enable-expert-parallel", "--json").stdout
    )
    assert [rank["shard"]["experts"] for rank in plan["ranks"]] == [[0, 32], [32, 64], [64, 96], [96, 128]]
    memory = plan["ranks"][0]["memory_bytes"]
    assert memory["cache"] == plan["cache_tokens"] * 48 * 2 * 128 * 2
    assert sum(memory.values()) / PROFILES[gpu].memory_bytes == pytest.approx(0.92, abs=0.001)


@pytest.mark.parametrize(("gpu", "gpus"), [("h200", 8), ("h100", 16), slow("h100", 256)])
def test_deepseek_v3_is_laid_out_on_8_to_256_gpus(tmp_path, gpu, gpus):
    plan = planned(saved(tmp_path, DEEPSEEK_V3), f"--gpu={gpu}", f"--gpus={gpus}")
    assert plan["layouts"][0]["gpus"] == gpus and "latent_attention" in plan["kernels"]
    assert sum(rank["memory_bytes"]["weights"] for rank in plan["ranks"]) > 671e9
    assert all(sum(rank["memory_bytes"].values()) < PROFILES[gpu].memory_bytes for rank in plan["ranks"])


def test_a_quantized_cache_is_described_and_raises_the_limit_of_long_contexts(model):
    flags = "--kv-cache-dtype=int4", "--kv-cache-8bit-layers=0,-1", "--host-cache-gib=1"
    plain, plan, token_bytes = planned(model), planned(model, *flags), 4 * (46 * 136 + 2 * 264)
    assert plan["cache_formats"][0] == dict(keys="int8", values="int8", group=128, rotated=True, layers=[0, 47])
    assert plan["ranks"][0]["memory_bytes"]["cache"] == plan["cache_tokens"] * token_bytes
    assert plan["host_cache_tokens"] == 2**30 // token_bytes // 128 * 128
    slow, fast = (1 / each["decode_limits"][-1]["tokens_per_second"] for each in (plain, plan))
    assert slow - fast == pytest.approx(32768 * (4 * 48 * 512 - token_bytes) / 3.18e12)
    assert (
        "In 46 of its layers: rotated int4 keys and int4 values"
        in hocket_in_process("plan", model, "--gpu=h100", *flags).stdout
    )


def test_the_tables_give_memory_kernels_and_limits_without_loading_torch(model):
    program = "import sys; from hocket.launch.cli.main import main; main(); assert 'torch' not in sys.modules"
    text = subprocess.check_output([sys.executable, "-c", program, "plan", model, "--gpu", "H100"], cwd=ROOT, text=True)
    for expected in (
        "1 x H100",
        "of its own",
        "56.87",
        "experts_grouped",
        "only streams the weights",
        "3.18 TB/s",
        "523",
    ):
        assert expected in text


def test_a_model_that_does_not_fit_gets_one_line(model):
    done = hocket_in_process("plan", model, "--gpu", "rtx4090")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "56.9 GiB" in done.stderr
    assert "--quantization fp8" in done.stderr


def test_a_quantized_plan_names_its_format_and_every_kernel(model):
    plan = planned(model, "--quantization=fp8")
    text = hocket_in_process("plan", model, "--gpu=h100", "--quantization=fp8").stdout
    assert "FP8" in plan["quantization"] and f"Weights: {plan['quantization']}." in text
    assert all(f"\n  {role} " in text for role in plan["kernels"])
    # Of 30.5 billion weights, the 0.64 billion in the two tables and the routers keep two bytes.
    assert plan["ranks"][0]["memory_bytes"]["weights"] == pytest.approx(30.53e9 + 0.64e9, rel=0.005)


def test_the_engine_runs_the_plan_that_is_printed(tiny):
    printed = json.loads(
        hocket_in_process("plan", tiny("mixtral"), "--json", "--device=cpu", "--kv-cache-tokens=250").stdout
    )
    with threaded_llm(tiny("mixtral"), kv_cache_tokens=250, page_size=128) as llm:
        running = msgspec.to_builtins(llm._frontend.ready.plan)
    for key in ("dtype", "max_model_len", "cache_tokens", "kernels"):
        assert printed[key] == running[key]


@pytest.mark.parametrize("flags", [[], ["--tp=1"], ["--tp=4"]])
def test_gpus_alone_describes_that_many_tensor_parallel_ranks(model, flags):
    plan = planned(model, "--gpus=4", *flags)
    assert (plan["version"], plan["quantization"]) == (1, None)
    assert [rank["shard"]["heads"] for rank in plan["ranks"]] == [[0, 8], [8, 16], [16, 24], [24, 32]]


def test_where_those_cannot_run_it_describes_the_best_layout_whose_flags_give_the_same_plan(model):
    plan = planned(model, "--gpus=40", "--max-ms-per-token=10")  # more than the 32 heads
    best = plan["layouts"][0]
    assert best["tokens_per_second"] == max(layout["tokens_per_second"] for layout in plan["layouts"])
    assert best["tokens_per_second"] == pytest.approx(best["requests"] / best["ms_per_token"] * 1000)
    assert best["ms_per_token"] <= 10 and "--max-num-seqs" in best["flags"]
    again = planned(model, *best["flags"])
    assert [rank["shard"] for rank in again["ranks"]] == [rank["shard"] for rank in plan["ranks"]]
    assert len(again["ranks"]) * best["replicas"] == best["gpus"] <= 40


def test_a_given_number_of_replicas_divides_the_gpus(model):
    one = planned(model, "--gpus=4", "--replicas=1")
    three = planned(model, "--gpus=13", "--replicas=3", "--gpus-per-node=16")
    assert three["ranks"] == one["ranks"] and len(one["ranks"]) == 4
    assert [(each["flags"], each["replicas"], each["tokens_per_second"] / 3) for each in three["layouts"]] == [
        (each["flags"], 3, pytest.approx(each["tokens_per_second"])) for each in one["layouts"]
    ]
    assert planned(model, "--tp=2", "--replicas=3")["cluster"]["gpus"] == 6
    assert "is --gpus 6." in hocket_in_process("plan", model, "--gpu=l40s", "--gpus=3", "--replicas=3").stderr


def test_serve_takes_the_recommended_command_also_for_more_gpus_than_a_server_has_replicas(tmp_path):
    model = saved(tmp_path, QWEN3_8B)
    flags = "--gpu=h100", "--gpus=300", "--pp=1", "--quantization=fp8", "--no-enable-prefix-caching"
    command = hocket_in_process("plan", model, *flags).stdout.split("To serve the first: ")[1].splitlines()[0]
    parser = argparse.ArgumentParser()
    serve.add_flags(parser)
    options = engine_options(parser.parse_args(shlex.split(command)[2:]))
    assert 256 <= options.replicas * options.parallel.ranks <= 300
    assert (options.quantization, options.enable_prefix_caching, options.ray_address) == ("fp8", False, "auto")
    assert max(layout["replicas"] for layout in planned(model, *flags)["layouts"]) == 256


def test_stages_and_dp_ranks_get_their_layers_and_thresholds(model):
    plan = planned(model, "--pp=2", "--dp=8")
    assert [rank["shard"]["layers"] for rank in plan["ranks"]] == [[0, 24]] * 8 + [[24, 48]] * 8
    assert [layout["flags"] for layout in plan["layouts"]] == [["--pp", "2", "--dp", "8"]]
    text = hocket_in_process("plan", model, "--gpu=h100", "--pp=2", "--dp=8").stdout
    assert f"From {plan['overlap_tokens']:,} tokens" in text and f"Up to {plan['padded_tokens']:,} tokens" in text


def test_256_ranks_fold_into_a_few_rows_and_the_ranking_comes_last(tmp_path):
    text = hocket_in_process("plan", saved(tmp_path, QWEN3_235B), "--gpu=h100", "--tp=8", "--pp=4", "--dp=8").stdout
    assert text.count("\n") < 70 and "  0-127      24" in text and "128-255      23" in text
    ranking, groups = text.split("\n\n")[-2:]
    assert "modelled" in ranking and "--tp 8 --pp 4 --dp 8" in ranking and "not measured" in groups


def test_ranks_share_a_cpus_memory_and_get_no_ranking(tiny):
    one, six = (json.loads(hocket_in_process("plan", tiny("mixtral"), "--json", "--device=cpu", *flags).stdout)
                for flags in ([], ["--pp=2", "--dp=3"]))  # fmt: skip
    assert one["hardware"]["memory_bytes"] / six["hardware"]["memory_bytes"] > 3
    assert six["layouts"] == [] and "--gpu" in six["no_layouts_reason"]


def test_a_cache_too_small_for_the_usual_workload_still_gets_its_details(model):
    plan = planned(model, "--max-model-len=1")
    assert plan["max_model_len"] == 1 and plan["layouts"] == []
    workload = planned(model, "--kv-cache-tokens=500")["workload"]
    assert (workload["prompt_tokens"], workload["answer_tokens"]) == (400, 100)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--gpus=0", "--gpus must be from 1 to 1024"),
        ("--gpus=99999999999", "--gpus must be from 1 to 1024"),
        ("--gpus-per-node=-8", "--gpus-per-node must"),
        ("--network-gbps=nan", "--network-gbps must"),
        ("--max-ms-per-token=inf", "--max-ms-per-token must"),
        ("--max-ms-per-token=1", "the quickest layout takes"),
        ("--answer-tokens=0", "--answer-tokens must"),
        ("--prompt-tokens=50000", "the limit is 40960"),
        ("--gpus=4 --tp=2 --pp=3", "need 6"),
        ("--gpus=4 --tp=2 --replicas=3", "need 6"),
        ("--gpus=128 --tp=64", "32 attention heads"),
        ("--pp=0", "above 0"),
    ],
)
def test_bad_input_gets_one_line(model, flags, reason):
    done = hocket_in_process("plan", model, "--gpu=h100", *flags.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and reason in done.stderr


@pytest.mark.parametrize(("name", "config"), [("Qwen3-235B-A22B", QWEN3_235B), ("Llama-3.1-405B", LLAMA_405B)])
def test_the_manuals_table_is_what_the_command_prints(tmp_path, name, config):
    rows = []
    for gpus in (8, 16, 32, 64, 128, 256):
        done = hocket_in_process("plan", saved(tmp_path, config), "--gpu=h100", f"--gpus={gpus}")
        if done.returncode:
            cells = ["does not fit; the least is " + done.stderr.split()[-1].rstrip("."), "", "", "", ""]
        else:
            replicas, _, *figures, flags = done.stdout.split("\nLayouts")[1].splitlines()[2].split(maxsplit=5)
            cells = [f"`{flags}`", replicas, *figures]
        rows.append("| " + " | ".join([name, str(gpus), *cells]) + " |")
    print("", *rows, sep="\n")
    assert "\n".join(rows) in (ROOT / "docs/planning.md").read_text()
