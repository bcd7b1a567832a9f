import argparse
import codecs
import json
import random
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from hocket import ConfigError, EngineError
from hocket.launch.eval import run as eval_run
from hocket.launch.eval import scores as eval_scores
from hocket.launch.eval.command import add_flags, evaluate, reference_options, run
from hocket.launch.eval.text import cut_windows, read_text
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.options import EngineOptions
from support.cache import logprobs_through
from support.checkpoints import BOS, edited
from support.commands import hocket_in_process
from support.layouts import layout, slow
from support.oracle import logprobs
from support.processes import hocket
from support.threads import ThreadLauncher

WORDS = random.Random(0).choices(["abc", "deaf", "badge", "é", "漢字", "lick\n"], k=50)
# The repeats fill whole pages, which the prefix cache must not stand in for.
CONTENT = " ".join(WORDS[:9] * 3 + WORDS)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(CONTENT, "utf-8")
    return path


@pytest.fixture
def in_threads(monkeypatch):
    """Engines of one rank then start no process."""
    monkeypatch.setattr("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher)


def changed(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    save_file({name: change(name, x) for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def rounded(name, weight):
    return (weight * 40).round() / 40


def expected(model, reference, window, most_tokens=None, content=CONTENT):
    """From transformers' logits."""
    ids = AutoTokenizer.from_pretrained(reference)(content, add_special_tokens=False).input_ids[:most_tokens]
    windows = [[BOS, *ids[start : start + window - 1]] for start in range(0, len(ids), window - 1)]
    ours, theirs = (torch.cat([logprobs(each, w)[:-1] for w in windows]) for each in (model, reference))
    return dict(
        tokens=len(ids),
        perplexity=F.nll_loss(ours, torch.tensor(ids)).exp().item(),
        reference_perplexity=F.nll_loss(theirs, torch.tensor(ids)).exp().item(),
        kl_divergence=F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(),
        top1_agreement=(ours.argmax(1) == theirs.argmax(1)).double().mean().item(),
    )


def assert_figures(result, figures):
    assert figures["kl_divergence"] > 1e-3 and 0 < figures["top1_agreement"] < 1
    assert {key: result[key] for key in figures} == pytest.approx(figures, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "name", "device"),
    [
        ("granitemoe", "", "cpu"),
        slow("llama", "tp2 pp2", "cpu"),
        slow("qwen3_moe", "dp2 ep", "cpu"),
        pytest.param("granitemoe", "", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_figures_are_those_of_transformers(tiny, tmp_path, text, monkeypatch, request, family, name, device):
    """With windows cut over steps, several groups of windows, and several parts to score."""
    monkeypatch.setattr(eval_run, "TOKENS_PER_DP_RANK", 100)
    monkeypatch.setattr(eval_scores, "TOKENS_AT_ONCE", 50)
    if not name and device == "cpu":
        request.getfixturevalue("in_threads")
    model = changed(tiny(family), tmp_path / "rounded", rounded)
    sizes = dict(page_size=16, kv_cache_tokens=128, max_num_batched_tokens=27, max_num_seqs=2)
    options = EngineOptions(str(model), device=device, dtype="float32", launcher="local", **sizes, **layout(name))
    result = evaluate(options, text, str(tiny(family)), 40, 118)
    assert_figures(result, expected(model, tiny(family), 40, 118))


@pytest.mark.usefixtures("in_threads")
def test_a_quantized_cache_is_compared_with_the_plain_one(tiny, text):
    model, sizes = tiny(head_dim=64), dict(page_size=16, kv_cache_tokens=128, max_num_seqs=2)
    result = evaluate(EngineOptions(str(model), device="cpu", value_cache_dtype="int4", **sizes), text, None, 40, 39)
    ids = [BOS, *AutoTokenizer.from_pretrained(model)(CONTENT, add_special_tokens=False).input_ids[:39]]
    ours, theirs = logprobs_through(model, ids, ["auto int4"] * 2, 64)[:-1], logprobs(model, ids)[:-1]
    assert result["kl_divergence"] == pytest.approx(
        F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(), 0.05
    )
    assert result["options"]["value_cache_dtype"] == "int4"


@pytest.mark.usefixtures("in_threads")
def test_without_a_reference_the_command_gives_perplexity_and_says_how_to_get_the_rest(tiny, tmp_path, capsys, caplog):
    """The first window is as long as the model allows."""
    (path := tmp_path / "long.txt").write_text(content := CONTENT * 4, "utf-8")
    add_flags(parser := argparse.ArgumentParser())
    with caplog.at_level("INFO", "hocket"):
        run(parser.parse_args([str(tiny()), f"--text={path}", "--json", "--device=cpu"]))
    assert "--reference" in caplog.text
    result, figures = json.loads(capsys.readouterr().out), expected(tiny(), tiny(), 512, content=content)
    assert (result["version"], result["window"], result["tokens"]) == (1, 512, figures["tokens"])
    assert result["tokens"] > 512 and result["perplexity"] == pytest.approx(figures["perplexity"], rel=1e-4)
    assert result["reference"] is result["kl_divergence"] is result["top1_agreement"] is None


@pytest.mark.slow
def test_the_command_prints_each_figure_on_a_line(tiny, tmp_path, text):
    model = changed(tiny(), tmp_path / "rounded", rounded)
    done = hocket("eval", model, "--reference", tiny(), "--text", text, "--window=64", "--device=cpu")
    *numbers, percent = (float(line[28:].split()[0].rstrip("%")) for line in done.stdout.splitlines())
    figures = expected(model, tiny(), 64)
    assert_figures(dict(zip(figures, [*numbers, percent / 100], strict=True)), figures)


@pytest.mark.usefixtures("in_threads")
def test_a_model_that_gives_nan_is_named_and_gets_no_figures(tiny, tmp_path, text):
    model = changed(tiny(), tmp_path / "nan", lambda name, x: x * torch.nan if name == "model.norm.weight" else x)
    with pytest.raises(EngineError, match="holds a NaN"):
        evaluate(EngineOptions(str(model), device="cpu"), text, None, None, None)


def test_the_reference_loses_every_lossy_option_and_keeps_the_others():
    lossy = EngineOptions("a", 2, quantization="int8", quantize_head=True, quantize_activations="on")
    assert reference_options(lossy, None) == EngineOptions("a", 2, quantize_activations="off")
    assert reference_options(lossy, "b") == EngineOptions("b", 2, quantize_activations="off")
    assert reference_options(EngineOptions("a", quantize_activations="on"), None) is None


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_do_not_change_the_text(text, encoding, ending):
    text.write_bytes(("\ufeff" + CONTENT.replace("\n", ending)).encode(encoding))
    assert read_text(text, None) == read_text(text, sys.maxsize) == CONTENT


def test_a_cap_reads_only_the_start_even_if_that_ends_within_a_character(text):
    text.write_bytes("漢".encode() * 10**5 + b"\xff")
    assert set(start := read_text(text, 2)) == {"漢"} and len(start) < 1000


def test_without_bos_a_last_window_of_one_token_is_dropped(tiny, tmp_path):
    folder = edited(tiny(), tmp_path, "tokenizer.json", post_processor=None)
    ids = AutoTokenizer.from_pretrained(folder)(CONTENT).input_ids
    assert cut_windows(CONTENT, Tokenizer(folder), 4, 9) == [ids[:4], ids[4:8]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        ("café au lait".encode("cp1252"), "not UTF-8 at byte 3"),
        ("no mark".encode("utf-16-le"), "zero bytes"),
        ("cut".encode("utf-16")[:-1], "not UTF-16"),
        (b"a", "too short"),
    ],
)
def test_a_bad_text_is_named(tiny, text, data, message):
    text.write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        evaluate(EngineOptions(str(tiny())), text, None, None, None)


def test_a_reference_with_another_vocabulary_or_a_shorter_context_is_refused(tiny, tmp_path, text):
    pieces = json.loads((tiny() / "tokenizer.json").read_text())["model"]
    pieces["vocab"] |= dict(x=pieces["vocab"]["y"], y=pieces["vocab"]["x"])
    for reference, message in [
        (edited(tiny(), tmp_path / "larger", vocab_size=1024), "1003 tokens against 1024"),
        (edited(tiny(), tmp_path / "swapped", "tokenizer.json", model=pieces), "'x' against 'y'"),
        (edited(tiny(), tmp_path / "shorter", max_position_embeddings=64), "only 64 tokens"),
    ]:
        with pytest.raises(ConfigError, match=message):
            evaluate(EngineOptions(str(tiny())), text, str(reference), 100, None)


def test_a_token_beyond_the_models_vocabulary_is_named(tiny, tmp_path, text):
    model = edited(tiny(), tmp_path / "smaller", vocab_size=100)
    with pytest.raises(ConfigError, match="a token that the model lacks"):
        evaluate(EngineOptions(str(model)), text, None, None, None)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--window=1", "at least 2"), ("--text=/nonexistent.txt", "/nonexistent.txt"), ("--skip-tokenizer-init", "Drop")],
)
def test_a_mistake_gets_one_line_before_the_model_is_looked_for(text, flag, message):
    done = hocket_in_process("eval", "/nonexistent", "--text", text, flag)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr
