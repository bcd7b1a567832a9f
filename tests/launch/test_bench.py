"""That the benchmarks run and report; never how fast."""

import argparse
import functools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hocket import EngineError, ops
from hocket.comm.process_group import Group
from hocket.launch.bench.comm import command as comm
from hocket.launch.bench.comm.checks import verify_everywhere
from hocket.launch.bench.engine.agent import Conversations
from hocket.launch.bench.report.report import Figure, output_name
from support import configs
from support.commands import hocket_in_process
from support.layouts import DEVICES
from support.processes import ROOT, hocket
from support.threads import ThreadLauncher, ThreadWorld

PNG = b"\x89PNG"


def results(name):
    assert name.with_suffix(".png").read_bytes().startswith(PNG)
    report = json.loads(name.with_suffix(".json").read_text())
    assert report["version"] == 1 and all(figure["value"] > 0 for figure in report["figures"])
    return report


def test_offline_writes_a_table_json_and_a_plot_of_the_workloads_that_fit(tiny, tmp_path):
    model = tiny(max_position_embeddings=700)
    done = hocket_in_process(
        "bench", "offline", model, "--device=cpu", "--runs=1", "--api-key=sesame", "--output", tmp_path / "run"
    )
    assert "tokens/s" in done.stdout and "sesame" not in (tmp_path / "run.json").read_text(), done.stderr
    assert [figure["workload"] for figure in results(tmp_path / "run")["figures"]] == [
        "first token after start",
        "single",
    ]


def agent_figures(model, folder, monkeypatch, *flags):
    monkeypatch.setattr("hocket.launch.bench.report.plot.plot", lambda reports, path: None)
    done = hocket_in_process("bench", "offline", model, "--device=cpu", *flags, "--output", folder / "run")
    assert done.returncode == 0, done.stderr
    return {figure["workload"]: figure["value"] for figure in json.loads((folder / "run.json").read_text())["figures"]}


def test_agent_gives_another_engine_five_turns_of_16_conversations_on_one_system_prompt(tmp_path, monkeypatch):
    calls = []

    def generate(prompts, params, use_tqdm):
        prompt_ids = [prompt["prompt_token_ids"] for prompt in prompts]
        answers = [tuple(ids[::-1][: each.max_tokens]) for ids, each in zip(prompt_ids, params, strict=True)]
        calls.append(prompt_ids)
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids)], num_cached_tokens=None) for ids in answers]

    llm = SimpleNamespace(generate=generate)
    vllm = SimpleNamespace(LLM=lambda model, **options: llm, SamplingParams=SimpleNamespace, __version__="1")
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    # Every call then takes one second.
    monkeypatch.setattr("hocket.launch.bench.engine.offline.time", SimpleNamespace(perf_counter=lambda: len(calls)))
    (tmp_path / "config.json").write_text(json.dumps(configs.QWEN3_06B))
    figures = agent_figures(tmp_path, tmp_path, monkeypatch, "--load-format=dummy", "--engine=vllm", "--only=agent")
    assert (figures["agent"], figures["agent cached"]) == (16 * 80, 0)

    system = calls[-1][0][:6000]
    assert system[:16] not in [prompts[0][:16] for prompts in calls[:-5]]
    histories = 16 * [system]
    for prompts in calls[-5:]:
        for history, prompt in zip(histories, prompts, strict=True):
            assert prompt[: len(history)] == history and 400 <= len(prompt) - len(history) < 1000
        histories = [prompt + prompt[::-1][:80] for prompt in prompts]
    assert len({tuple(history[6000:6016]) for history in histories}) == 16


@pytest.mark.slow
def test_agent_reports_the_share_of_prompt_tokens_that_hocket_found_cached(tiny, tmp_path, monkeypatch):
    small = Conversations(system_len=64, input_lens=[[24], [24]], output_len=9)
    monkeypatch.setattr("hocket.launch.bench.engine.offline.agent_workload", lambda: small)
    figures = agent_figures(tiny(), tmp_path, monkeypatch, "--page-size=16", "--only=agent")
    assert figures["agent cached"] == pytest.approx(100 * 96 / (88 + 121))


def test_the_limit_of_agent_computes_each_token_once_and_reads_the_system_prompt_once_a_step():
    conversations = Conversations(system_len=100, input_lens=[[10, 20], [30, 40]], output_len=2)
    computed = SimpleNamespace(prefill_seconds=sum, answer_seconds=lambda requests: 0)
    read = SimpleNamespace(prefill_seconds=lambda lens: 0, answer_seconds=lambda requests: sum(n for n, _ in requests))
    # The second turn also computes the last token of each answer.
    assert conversations.roofline_seconds(computed) == 100 + 10 + 20 + 31 + 41
    assert conversations.roofline_seconds(read) == (100 + 10 + 20) + (100 + 42 + 62)
    assert conversations.max_len == 164


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("host", 3),
        *(pytest.param(*case, marks=pytest.mark.gpu) for case in [("formats", 52), ("cache", 29), ("layers", 17)]),
    ],
)
def test_the_other_benchmarks_report_every_case(tmp_path, command, count):
    done = hocket("bench", command, "--output", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert len(results(tmp_path / "run")["figures"]) == count


@pytest.mark.gpu
def test_kernels_times_every_operator_beside_torch(tmp_path):
    done = hocket("bench", "kernels", "--output", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    figures = results(tmp_path / "run")["figures"]
    beside = {figure["subject"] for figure in figures if figure["torch"]}
    assert beside == set(ops.__all__) - {"QuantizedWeight", "register_with_transformers"}
    assert sum(not figure["torch"] for figure in figures) == 13


@pytest.mark.slow
def test_prefixes_times_sharing_on_and_off_and_a_prefix_computed_and_brought_back(tiny, tmp_path):
    sizes = "--shared-tokens=64", "--evicted-tokens=384", "--page-size=32", "--host-cache-gib=0.1"
    done = hocket_in_process("bench", "prefixes", tiny(), *sizes, "--output", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    assert [figure["unit"] for figure in results(tmp_path / "run")["figures"]] == ["tokens/s", "ms", "ms", "tokens/s"]


@pytest.mark.slow
def test_embed_times_hocket_and_transformers(encoder, tmp_path):
    done = hocket_in_process("bench", "embed", encoder("bert"), "--texts=5", "--output", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    engines = [figure["workload"][:6] for figure in results(tmp_path / "run")["figures"]]
    assert engines == ["hocket"] * 2 + ["transf"] * 2


def test_frontend_streams_to_more_readers_than_are_woken_at_once_on_every_route(tiny, tmp_path):
    done = hocket("bench", "frontend", tiny(), "--streams", 2, 70, "--max-tokens=50", "--output", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    rates = {(f["workload"], f["size"]) for f in results(tmp_path / "run")["figures"] if f["unit"] == "tokens/s"}
    assert rates == {(route, count) for route in ("gRPC", "HTTP completions", "HTTP chat") for count in (2, 70)}


@pytest.mark.parametrize("device", DEVICES)
def test_comm_times_every_collective_and_overlap_at_every_size(tmp_path, device):
    flags = "--gpus=3" if device == "cpu" else "--gpus=2", "--hidden-size=384", "--max-tokens=24", "--launcher=local"
    done = hocket("bench", "comm", *flags, f"--device={device}", "--output", tmp_path / "run")
    assert done.returncode == 0 and "overlap on" in done.stdout, done.stderr
    figures = {(f["workload"], f["unit"], f["size"]): f["value"] for f in results(tmp_path / "run")["figures"]}
    sums = ["gloo"] if device == "cpu" else ["NCCL", "fused, one shot", "fused, two shots"]
    assert {(way, "µs", tokens) for way in sums for tokens in (1, 4, 16, 24)} <= figures.keys()
    assert {(f"overlap {way}", "µs", tokens) for way in ("on", "off") for tokens in (16, 24)} <= figures.keys()
    # Bus bandwidth as nccl-tests defines it.
    size, others = (384 * 4, 2 / 3) if device == "cpu" else (384 * 2, 1 / 2)
    for name, factor in {"all-reduce": 2 * others, "all-gather": others, "all-to-all": others, "send": 1}.items():
        for sent in (size, 4 * size, 16 * size, 24 * size):
            assert figures[name, "GB/s", sent] * 1e3 * figures[name, "µs", sent] == pytest.approx(factor * sent)
    assert ("take turns on one GPU" in done.stderr) == (device == "cuda" and torch.cuda.device_count() == 1)
    # On each rank: four sizes and a large one of five or three collectives, and four sizes of each sum.
    checked = 5 * (5 + 3 + 5) + 3 * 4 if device == "cpu" else 4 * 2 * (5 * 5 + 4 * 3)
    assert f"All {checked} results that the ranks checked were right" in done.stderr
    assert ("NCCL connects the ranks via" in done.stderr) == (device == "cuda")
    mixed = hocket_in_process(
        "bench", "show", tmp_path / "run.json", ROOT / "docs/results/host.json", "--output", tmp_path / "a"
    )
    assert "all-to-all" in mixed.stdout and "running requests" in mixed.stdout, mixed.stderr


def test_comm_fails_on_a_wrong_result_and_names_it(monkeypatch):
    all_reduce = Group.all_reduce

    def wrong_when_large(group, x):
        return all_reduce(group, x).add_(1) if x.nbytes > 10**6 else all_reduce(group, x)

    monkeypatch.setattr(Group, "all_reduce", wrong_when_large)
    monkeypatch.setattr("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher)
    monkeypatch.setattr("hocket.workers.context.join_world", functools.partial(ThreadWorld, dist.HashStore()))
    # Threads cannot send to each other.
    monkeypatch.setattr("hocket.launch.bench.comm.checks.checks.send_check", lambda pair, x, sender: None)
    monkeypatch.setattr("hocket.launch.bench.comm.cases.verify_everywhere", lambda c: verify_everywhere(c) if c else 0)
    comm.add_flags(parser := argparse.ArgumentParser())
    arguments = parser.parse_args(["--gpus=2", "--max-tokens=16", "--device=cpu", "--launcher=local"])
    arguments.benchmark = "comm"
    with pytest.raises(EngineError, match="the all-reduce of 33,554,432 bytes gave 8,388,608 wrong numbers"):
        comm.run(arguments)


@pytest.mark.parametrize(
    "flag", ["--gpus=1", "--gpus=99999", "--hidden-size=0", "--hidden-size=200", "--max-tokens=-1"]
)
def test_comm_names_a_size_that_it_cannot_take(flag):
    done = hocket_in_process("bench", "comm", "--gpus=2", flag)
    assert done.returncode == 2 and f"{flag.split('=')[0]} must be" in done.stderr


def test_a_share_is_of_the_limit_for_rates_and_for_times():
    assert Figure("", "", 150, "tokens/s", 200).share == Figure("", "", 40, "µs", 30).share == 0.75


def test_results_of_format_1_open_also_after_an_editor_and_with_odd_names(tmp_path):
    figure = dict(subject=r"$\nope$ [model]", workload="single", value=150, unit="tokens/s", limit=200)
    report = dict(
        version=1, benchmark="offline", engine="e 1", date="2026-12-25", device="GPU", software={}, settings={}
    )
    (tmp_path / "a.json").write_text(json.dumps(report | dict(figures=[figure]), indent=2), "utf-8-sig", newline="\r\n")
    published = sorted((ROOT / "docs/results").glob("*.json"))
    done = hocket_in_process("bench", "show", tmp_path / "a.json", *published, "--output", tmp_path / "all")
    assert r"$\nope$ [model]" in done.stdout and "75%" in done.stdout, done.stderr
    assert (tmp_path / "all.png").read_bytes().startswith(PNG)


def test_results_that_are_sent_to_a_folder_get_the_usual_name(tmp_path):
    name = output_name(argparse.Namespace(output=f"{tmp_path}/", benchmark="host"))
    assert name.startswith(f"{tmp_path}/bench-host-2")


@pytest.mark.parametrize(("text", "message"), [('{"version": 2}', "format version 2"), ("{", "not a readable")])
def test_a_newer_or_broken_result_is_named(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    done = hocket_in_process("bench", "show", tmp_path / "a.json")
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--only=huge", "does not exist"),
        ("--only=long", "tokens of context"),
        ("--only=agent", "tokens of context"),
        ("--output=/nonexistent/a", "Cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tiny, flag, message):
    done = hocket_in_process("bench", "offline", tiny(), flag)
    assert done.returncode == 2 and message in done.stderr
