"""How keys and allowed origins reach `hocket serve`, and what it says when it is open."""

import argparse
import logging
import shlex
import sys
from unittest import mock

import pytest

from hocket import ConfigError
from hocket.launch.cli import connect, serve
from hocket.launch.cli.api_keys import KEY_VARIABLES
from hocket.launch.cli.flags import parse_flags


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Parses a command line in a folder where `stored` is the file f.yaml, and `weights` is a folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def parsed(line, stored="", add_flags=serve.add_flags, **environment):
        (tmp_path / "f.yaml").write_text(stored)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "argv", ["hocket", *shlex.split(line)])
        parser = argparse.ArgumentParser()
        add_flags(parser)
        return parse_flags(parser)

    return parsed


@pytest.mark.parametrize(
    ("line", "stored", "model", "keys"),
    [
        ("m --api-key a b", "", "m", "a b"),
        ("--api-key a m", "", "m", "a"),
        ("--api-key a b m --port 1", "", "m", "a b"),
        ("--api-key a b --port 1 m", "", "m", "a b"),
        ("--api-key a b --allowed-origins https://x.org m", "", "m", "a b"),
        ("--api-key a m --allowed-origins https://x.org '*'", "", "m", "a"),
        ("--config f.yaml --api-key a b", "model: m", "m", "a b"),
        ("--config f.yaml --api-key a m", "model: m", "m", "a"),
        ("--config f.yaml --api-key a org/other", "model: m", "org/other", "a"),
        ("--config f.yaml --api-key a weights", "model: m", "weights", "a"),
        ("--config f.yaml --api-key a", "model: m\napi-key: [b, c]", "m", "a"),
        ("--config f.yaml m", "api-key:\n  - a\n  - 007", "m", "a 007"),
        ("--config f.yaml m", "api-key: 'null'", "m", "null"),
        ("--config f.yaml m", "api-key: pa$$word", "m", "pa$$word"),
    ],
)
def test_several_keys_are_told_from_the_model_wherever_it_stands(parse, line, stored, model, keys):
    options, _ = serve.read_options(parse(line, stored))
    assert options.model == model
    assert options.api_keys == tuple(keys.split())


@pytest.mark.parametrize(
    ("line", "stored", "environment", "keys"),
    [
        ("m", "", {}, ""),
        ("m", "", {"VLLM_API_KEY": "v"}, "v"),
        ("m", "", {"VLLM_API_KEY": "v", "HOCKET_API_KEY": "h\n"}, "h"),
        ("m --api-key a", "", {"HOCKET_API_KEY": ""}, "a"),
        ("m --config f.yaml", "api-key: a", {"HOCKET_API_KEY": "h"}, "a"),
        ("m --config f.yaml", "api-key: null", {"VLLM_API_KEY": "v"}, "v"),
        ("m --config f.yaml", "api-key: ${KEY}", {"KEY": "null"}, "null"),
        ("m --config f.yaml", "api-key: [$KEY, 'sk-${KEY}']", {"KEY": "k"}, "k sk-k"),
    ],
)
def test_keys_come_from_the_flag_then_the_file_then_the_environment(parse, line, stored, environment, keys):
    options, _ = serve.read_options(parse(line, stored, **environment))
    assert options.api_keys == tuple(keys.split())


@pytest.mark.parametrize(
    ("line", "environment", "message"),
    [
        ("m", {"VLLM_API_KEY": ""}, "VLLM_API_KEY is set, but empty"),
        ("m", {"HOCKET_API_KEY": " ", "VLLM_API_KEY": "v"}, "HOCKET_API_KEY is set, but empty"),
        ("m", {"HOCKET_API_KEY": "two words"}, "no spaces"),
        ("m", {"HOCKET_API_KEY": "${KEY}"}, "not filled in"),
        ("m --api-key a '$(KEY)'", {}, "not filled in"),
        ("m --api-key '$KEY'", {}, "not filled in"),
        ("m --api-key a ''", {}, "1 to 1024"),
        ("--api-key a", {}, "MODEL is missing"),
        ("m --allowed-origins example.com", {}, "such as https://"),
        ("m --allowed-origins https://example.com/app", {}, "such as https://"),
        ("m --allowed-origins 'https://*.example.com'", {}, "such as https://"),
        ("m --allowed-origins '[1]'", {}, "JSON list of strings"),
    ],
)
def test_a_key_or_an_origin_that_cannot_be_meant_is_refused(parse, line, environment, message):
    with pytest.raises(ConfigError, match=message):
        serve.read_options(parse(line, **environment))


@pytest.mark.parametrize("flag", ["--config", "--api-key", "--allowed-origins"])
def test_a_flag_that_guards_the_server_cannot_be_given_twice(parse, capsys, flag):
    with pytest.raises(SystemExit):
        parse(f"m {flag} f.yaml {flag} other")
    assert f"{flag} is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "stored"),
    [
        ("m --allowed-origins HTTPS://A.org:443/ http://b.org:8080", ""),
        ("""--allowed-origins '["https://a.org", "http://b.org:8080"]' m""", ""),
        ("m --config f.yaml", "allowed-origins: [https://a.org, http://b.org:8080]"),
        ("m --config f.yaml", """allowed_origins: '["https://a.org", "http://b.org:8080"]'"""),
    ],
)
def test_origins_are_words_or_a_json_list_and_are_kept_as_browsers_send_them(parse, line, stored):
    _, server = serve.read_options(parse(line, stored))
    assert server.allowed_origins == ("https://a.org", "http://b.org:8080")


@pytest.mark.parametrize(
    ("line", "stored", "environment", "key"),
    [
        ("--api-key a host:1", "", {"HOCKET_API_KEY": "h"}, "a"),
        ("--config f.yaml", "api-key: [a, b]", {}, "a"),
        ("", "", {"HOCKET_API_KEY": "", "VLLM_API_KEY": "v"}, "v"),
        ("", "", {}, None),
    ],
)
def test_status_and_chat_find_the_key_where_the_server_does(parse, line, stored, environment, key):
    arguments = parse(line, stored, connect.add_server_flags, **environment)
    with mock.patch("hocket.runtime.rpc.client.Client") as client, connect.connect(arguments):
        assert client.call_args.kwargs["api_key"] == key


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--host 0.0.0.0", "no API key, so anyone who can reach 0.0.0.0"),
        ("--host ''", "no API key, so anyone who can reach 0.0.0.0"),
        ("--allowed-origins '*'", "any web page"),
        ("--host 0.0.0.0 --api-key a", None),
        ("--host localhost", None),
    ],
)
def test_an_open_server_says_so_before_it_loads_the_model(parse, monkeypatch, caplog, flags, warning):
    monkeypatch.setattr(serve.log, "propagate", True)  # Any `hocket` command run in this process turns that off.
    with pytest.raises(ConfigError, match="is not a folder"):
        serve.run(parse(f"/nonexistent --port 0 --grpc-port 0 {flags}"))
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == (1 if warning else 0)
    assert all(warning in text for text in warnings)
