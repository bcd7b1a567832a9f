"""Command lines, config files and arguments of `LLM` that were written for vLLM."""

import argparse
import dataclasses
import json
import logging
import re
import shlex
import sys
from pathlib import Path

import openai
import pytest

from hocket import ConfigError, SamplingParams
from hocket.launch.cli import serve
from hocket.launch.cli.api_keys import KEY_VARIABLES
from hocket.launch.cli.flags import flag_of, parse_flags
from hocket.runtime import vllm_table as table
from hocket.runtime.options import EngineOptions, ServerOptions, parse_options
from support.commands import hocket_in_process
from support.http import KEY, MODEL, http_server
from support.threads import threaded_llm

PAGE = Path(__file__).parents[2] / "docs/coming-from-vllm.md"
OWN_NAMES = {field.name for options in (EngineOptions, ServerOptions) for field in dataclasses.fields(options)}


@pytest.fixture
def read(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def engine_options_of(line):
        monkeypatch.setattr(sys, "argv", ["serve", *shlex.split(line)])
        parser = argparse.ArgumentParser()
        serve.add_flags(parser)
        options, _ = serve.read_options(parse_flags(parser))
        return options

    return engine_options_of


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hocket"), "propagate", True)
    return caplog


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 -pp=3 -dp 4 -ep", dict(tensor_parallel_size=2, pipeline_parallel_size=3, data_parallel_size=4)),
        ("m --max_num_seqs 3 --no_enable_prefix_caching", dict(max_num_seqs=3, enable_prefix_caching=False)),
        ("m --block-size 64 --dtype half", dict(page_size=64, dtype="float16")),
        ("m --max-model-len 32k --max-num-batched-tokens 2K", dict(max_model_len=32000, max_num_batched_tokens=2048)),
        ("m --max-model-len 25.6k", dict(max_model_len=25600)),
        ("m --max-model-len -1", dict(max_model_len=None)),
        ("m -q awq_marlin --kv-cache-dtype fp8_e4m3", dict(quantization="awq", kv_cache_dtype="fp8")),
        ("m --distributed-executor-backend mp --load-format safetensors", dict(launcher="local", load_format="auto")),
        ("--port 1 --model m", {}),
        ("--trust-remote-code m", {}),
        ("--swap-space 16 m -O3", {}),
        ("--cudagraph-capture-sizes 1 2 4 m", {}),
        ("--no-enable-lora m --tokenizer-mode auto -dcp 1", {}),
        ("m --served-model-name a b", dict(served_names=("a", "b"))),
        ("--served-model-name a m", dict(served_names=("a",))),
        ("--served-model-name a m --api-key k", dict(served_names=("a",), api_keys=("k",))),
    ],
)
def test_vllms_spellings_of_flags(read, line, expected):
    options = read(line)
    assert options.model == "m"
    assert {name: getattr(options, name) for name in expected} == expected


def test_the_model_never_stays_among_the_keys(read):
    options = read("--served-model-name a b --api-key k org/m")
    assert (options.model, options.served_names, options.api_keys) == ("org/m", ("a", "b"), ("k",))
    with pytest.raises(ConfigError, match="Put it first"):
        read("--served-model-name a org/b --api-key k org/m")


def test_dotted_keys_add_to_a_json_option(read):
    options = read(
        """m -sc '{"method": "ngram", "moe_backend": "triton"}' --speculative-config.prompt_lookup_max 4
        --spec-tokens 2 --hf-overrides.a.b 1.5 --hf_overrides.a.c=yarn --hf-overrides.d True"""
    )
    speculation = options.speculative_config
    assert (speculation.method, speculation.prompt_lookup_max, speculation.num_speculative_tokens) == ("ngram", 4, 2)
    assert json.loads(options.hf_overrides) == {"a": {"b": 1.5, "c": "yarn"}, "d": True}


def test_ignored_flags_are_named_in_one_line(read, logged):
    options = read("m --trust-remote-code --no-enable-chunked-prefill -cc.pass_config.fuse=True --swap_space=4")
    assert options == EngineOptions("m")
    (message,) = logged.messages
    assert message.endswith(": --trust-remote-code, --no-enable-chunked-prefill, -cc.pass_config.fuse, --swap_space.")


def test_every_unknown_and_refused_flag_is_reported_at_once_without_its_value():
    line = "serve m --max-modle-len 9 --colour --nnodes 2 --headless --hf-token sesame --enable-lora"
    result = hocket_in_process(*line.split())
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert "--max-modle-len (did you mean max_model_len?), --colour." in message
    assert "--nnodes, --headless. Start Ray" in message
    assert "HF_TOKEN" in message
    assert "--enable-lora. hocket loads no adapters" in message
    assert "sesame" not in message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --hf-overrides", "needs a value"),
        ("m --hf-overrides {", "not valid JSON"),
        ("m --hf-overrides [] --hf-overrides.a 1", "takes an object"),
        ("m --hf-overrides {} --hf_overrides {}", "twice"),
        ("m --dtype.a 1", "no dotted keys"),
        ("m --tokenizer-mode mistral", "format of transformers"),
        (f"m --seed {2**64}", "64 bits"),
    ],
)
def test_a_bad_flag_is_named(read, line, message):
    with pytest.raises(ConfigError, match=message):
        read(line)


def test_a_config_file_for_vllm(read, tmp_path, logged):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        "model: m\nblock-size: 32\nmax-model-len: 8k\nasync-scheduling: true\nenable-auto-tool-choice: true\n"
        "compilation-config: {mode: 3}\nserved-model-name: [a, b]\nhf-overrides:\n  a: {b: 2, c: '2'}\n"
        "no-enable-prefix-caching: true\n"
    )
    options = read(f"--config {path}")
    assert (options.page_size, options.max_model_len, options.served_names) == (32, 8000, ("a", "b"))
    assert json.loads(options.hf_overrides) == {"a": {"b": 2, "c": "2"}}
    assert not options.enable_prefix_caching
    assert "'async-scheduling', 'compilation-config'" in logged.text

    path.write_text("model: m\ncolour: red\nenable-lora: true\nsize: 1")
    with pytest.raises(ConfigError, match=r"Unknown options 'colour', 'size'.*no adapters"):
        read(f"--config {path}")


def test_every_unknown_and_refused_argument_is_reported_at_once():
    with pytest.raises(ConfigError, match=r"Unknown options colour, size.*enable_lora.*cpu_offload_gb"):
        parse_options("m", colour=1, enable_lora=True, size=2, cpu_offload_gb=4)


def test_lm_evals_arguments_start_an_engine_whose_seed_repeats_its_samples(tiny):
    arguments = dict(
        revision=None,
        dtype="auto",
        tokenizer=None,
        tokenizer_mode="auto",
        tokenizer_revision=None,
        trust_remote_code=False,
        tensor_parallel_size=1,
        max_model_len=None,
        max_num_seqs=None,
        quantization=None,
        enable_lora=False,
        max_lora_rank=16,
    )

    def sample(seed):
        with threaded_llm(tiny(), seed=seed, **arguments) as llm:
            results = llm.generate(["a bad cab"] * 2, SamplingParams(temperature=5, max_tokens=8, ignore_eos=True))
        return [result.outputs[0].token_ids for result in results]

    first, second = sample(1234)
    assert first != second
    assert sample(1234) == [first, second]
    assert sample(1235) != [first, second]


def test_a_server_answers_to_each_of_its_names(tiny):
    with threaded_llm(tiny()) as llm, http_server(llm, other_names=["alias"]) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
        assert [model.id for model in client.models.list()] == [MODEL, "alias"]
        assert client.completions.create(model="alias", prompt="a", max_tokens=1).model == MODEL
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="other", prompt="a", max_tokens=1)


def test_each_option_has_one_place_in_the_table():
    foreign = [*table.RENAMED, *(name for group in (*table.IGNORED, *table.REFUSED) for name in group.names)]
    assert len(foreign) == len(set(foreign))
    assert not OWN_NAMES & set(foreign)
    assert set(table.SAME.split()) - OWN_NAMES == {"config", "enable_auto_tool_choice"}
    assert set(table.SHORT_FLAGS.values()) <= {*foreign, *OWN_NAMES}
    assert set(table.HARMLESS_VALUES) <= {name for group in table.REFUSED for name in group.names}


def rows_under(heading):
    """The cells of the first table under that heading of the page."""
    section = PAGE.read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [line.strip("| ").split(" | ") for line in lines[2:]]


def listed(words):
    return ", ".join(f"`{word}`" for word in words)


def flags_of(names):
    return listed(map(flag_of, names))


def test_the_page_agrees_with_the_table():
    same = PAGE.read_text().split("# Options that work\n\n")[1].split("\n\n")[0]
    assert re.findall("`(.*?)`", same) == [flag_of(name) for name in table.SAME.split()]
    assert rows_under("Other names") == [[flags_of([old]), flags_of([new])] for old, new in table.RENAMED.items()]
    assert rows_under("Other values") == [
        [flags_of([name]), listed(values), listed(values.values())] for name, values in table.VALUE_NAMES.items()
    ]
    assert rows_under("Options that are ignored") == [[group.reason, flags_of(group.names)] for group in table.IGNORED]
    assert rows_under("Options that are refused") == [[group.advice, flags_of(group.names)] for group in table.REFUSED]
    assert rows_under("Values that are harmless") == [
        [flags_of([name]), listed(values)] for name, values in table.HARMLESS_VALUES.items()
    ]
