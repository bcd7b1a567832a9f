import argparse
import sys

import pytest

from hocket import ConfigError
from hocket.launch.cli import serve
from hocket.launch.cli.config import read_config
from hocket.launch.cli.flags import engine_options, parse_flags
from support.threads import threaded_llm

TEXT = """# Büro
version: 1
model: org/name
tp: 2
max_num_seqs: 7
enable-prefix-caching: no
overlap: off
page-size: 32
dtype: half
api-key: 0123
gpu-memory-utilization: 5e-1
max-model-len: null
port: 9000
"""
VALUES = dict(
    model="org/name", tensor_parallel_size=2, max_num_seqs=7, enable_prefix_caching=False, overlap="off", page_size=32,
    dtype="float16", api_key="0123", gpu_memory_utilization=0.5, port=9000,
)  # fmt: skip


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "hocket.yaml").write_text(TEXT, encoding, newline=newline)
    assert read_config(path) == VALUES


def test_flags_win_over_the_file_even_where_they_repeat_a_default(tmp_path, monkeypatch):
    (path := tmp_path / "hocket.yaml").write_text(TEXT)
    serve.add_flags(parser := argparse.ArgumentParser())
    monkeypatch.setattr(sys, "argv", ["serve", "--tp=1", f"--config={path}", "--enable-prefix-caching"])
    options = engine_options(arguments := parse_flags(parser))
    assert (options.model, options.tensor_parallel_size, options.enable_prefix_caching) == ("org/name", 1, True)
    assert (options.max_num_seqs, options.api_key, arguments.port) == (7, "0123", 9000) and "0123" not in repr(options)


def test_llm_reads_the_engines_options_from_the_same_file(tiny, tmp_path):
    (path := tmp_path / "hocket.yaml").write_text(TEXT)
    with threaded_llm(tiny(), config=path, tensor_parallel_size=1, dtype="float32") as llm:
        assert llm._frontend.ready.plan.num_slots == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version: 2", "has version '2'"),
        (b"tensor-paralel-size: 2", "Unknown option 'tensor-paralel-size'"),
        (b"tp: two", "tp is invalid"),
        (b"tp: [2]", "single value"),
        (b"api-key:", "api-key has no value"),
        (b"tp 2", "lines such as"),
        (b"tp: 2\n\tpp: 2", "line 2"),
        (b'api-key: "sesame', "not YAML"),
        (b"# B\xfcro\ntp: 2", "utf-8|invalid start byte"),
        (b"[" * 5000, "not YAML"),
        (b"", "is empty"),
        (b"# api-key: sesame\n---\n", "is empty"),
        (b"{}", "is empty"),
        (b"api-key: sesame\napi-key: null", "api-key on line 2 repeats api-key"),
        (b"api_key: null\nport: 1\napi-key: sesame", "api-key on line 3 repeats api_key"),
        (b"tp: 2\ntensor-parallel-size: 2", "repeats tp"),
        (b"api-key: []", "empty list"),
        (b"api-key: [sesame, null]", "null in its list"),
        (b"api-key: [sesame, '']", "has no value"),
        (b"api-key: [[sesame]]", "single value"),
        (b"api-key: {sesame: 1}", "single value"),
        (b"api-key: ${UNSET_KEY}", "variable UNSET_KEY, which is unset or empty"),
        (b"api-key: $UNSET_KEY", "variable UNSET_KEY"),
        (b"api-key: sesame-${EMPTY_KEY}", "variable EMPTY_KEY"),
        (b"api-key: ${UNSET_KEY:-sesame}", "not of the form"),
        (b"api-key: !env UNSET_KEY", "YAML tag"),
    ],
    ids=range(26),
)
def test_a_mistake_in_the_file_is_named_in_one_line(tmp_path, monkeypatch, content, message):
    monkeypatch.setenv("EMPTY_KEY", "")
    (path := tmp_path / "hocket.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=message) as caught:
        read_config(path)
    assert "hocket.yaml" in (text := str(caught.value)) and "\n" not in text and "sesame" not in text
