import json
import subprocess
import sys

import msgspec
import pytest

from hocket.runtime.planning.hardware import PROFILES
from support.configs import QWEN3_30B
from support.processes import ROOT, hocket
from support.threads import threaded_llm


@pytest.fixture
def model(tmp_path):
    """The config of Qwen3-30B-A3B, and nothing else."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    return tmp_path


@pytest.mark.parametrize("gpu", PROFILES)
def test_every_profile_gets_a_plan_that_fills_its_share_of_memory(model, gpu):
    plan = json.loads(hocket("plan", model, "--gpu", gpu, "--gpus", 4, "--enable-expert-parallel", "--json").stdout)
    assert [rank["shard"]["experts"] for rank in plan["ranks"]] == [[0, 32], [32, 64], [64, 96], [96, 128]]
    memory = plan["ranks"][0]["memory_bytes"]
    assert memory["cache"] == plan["cache_tokens"] * 48 * 2 * 128 * 2
    assert sum(memory.values()) / PROFILES[gpu].memory_bytes == pytest.approx(0.92, abs=0.001)


def test_the_tables_give_memory_kernels_and_limits_without_loading_torch(model):
    program = "import sys; from hocket.launch.cli import main; main(); assert 'torch' not in sys.modules"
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
    done = hocket("plan", model, "--gpu", "rtx4090")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "56.9 GiB" in done.stderr


def test_the_engine_runs_the_plan_that_is_printed(tiny):
    printed = json.loads(hocket("plan", tiny("mixtral"), "--json", "--device=cpu", "--kv-cache-tokens=250").stdout)
    with threaded_llm(tiny("mixtral"), kv_cache_tokens=250, page_size=128) as llm:
        running = msgspec.to_builtins(llm._frontend.ready.plan)
    for key in ("dtype", "max_model_len", "cache_tokens", "kernels"):
        assert printed[key] == running[key]
