"""Pins the names that users' programs depend on, which docs/api.md lists under "What is public".

Each test describes one part of the interface as lines of text, and compares them with public_interface.json.
"""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import io
import json
import logging
import os
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import grpc
import pytest
import torch.distributed as dist
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette

import hocket
import hocket.ops
from hocket.launch.cli.config import read_config
from hocket.launch.cli.main import main
from support import configs
from support.http import http_server
from support.rpc import grpc_server
from support.threads import ThreadLauncher, ThreadWorld, threaded_llm

PINNED = Path(__file__).with_name("public_interface.json")

# Between them, these plans have every key and every kernel role. Roles are internal, but must not change by accident.
PLANS = [
    (configs.QWEN3_8B, "--host-cache-gib 1"),
    (configs.QWEN3_8B, "--gpus 2"),
    (configs.QWEN3_30B, "--tp 2 --pp 2"),
    (configs.QWEN3_30B, "--dp 2 --enable-expert-parallel"),
    (configs.DEEPSEEK_V2_LITE, ""),
    (configs.QWEN35_35B, "--tp 2"),
    (configs.QWEN3_8B | {"quantization_config": configs.FP8_BLOCKS}, "--kv-cache-dtype int8"),
    (configs.QWEN35_35B, '--speculative-config {"method":"ngram"}'),
    (configs.BERT_BASE, ""),
    (configs.T5_BASE, ""),
]


@pytest.fixture
def assert_pinned(tmp_path):
    def compare(part, lines):
        pinned = json.loads(PINNED.read_text())
        expected = set(pinned[part])
        found = set(lines)
        if found == expected:
            return
        changes = [f"gone: {line}" for line in sorted(expected - found)]
        changes += [f"new:  {line}" for line in sorted(found - expected)]
        updated = tmp_path / PINNED.name
        updated.write_text(json.dumps(pinned | {part: sorted(found)}, indent=2) + "\n")
        advice = f"If the change is meant, copy {updated} to {PINNED}."
        pytest.fail("\n".join([f"The public interface changed in {part!r}.", *changes, advice]), pytrace=False)

    return compare


@pytest.fixture(scope="module")
def llm(tiny):
    """With a drafter, the metrics have all their series."""
    with threaded_llm(tiny(), speculative_config={"method": "ngram"}) as llm:
        yield llm


@pytest.fixture(scope="module")
def grpc_address(llm):
    with grpc_server(llm) as server:
        yield server.address


def run_command(*words):
    """Returns what the command prints. This process keeps its own logging, signal handlers and environment."""
    with (
        mock.patch("sys.argv", ["hocket", *map(str, words)]),
        mock.patch("signal.signal"),
        mock.patch.dict(os.environ),
        mock.patch.dict(vars(logging.getLogger("hocket")), handlers=[]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        main()
    return output.getvalue()


def key_paths(value, path=""):
    """Yields a path such as `ranks[].shard.heads` for each key of a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            key_path = f"{path}.{key}" if path else key
            yield key_path
            yield from key_paths(item, key_path)


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    public = [parameter for parameter in parameters if not parameter.name.startswith("_")]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in public]))


def describe_class(name, cls):
    if issubclass(cls, Exception):
        bases = [base.__name__ for base in cls.__mro__[1:-3]]  # All end in Exception, BaseException and object.
        yield f"{name} is an exception with the bases {bases}"
        return
    if issubclass(cls, dict):
        yield from (f"{name} is a dict with the key {key}" for key in cls.__annotations__)
        return
    yield f"{name}{signature_of(cls)}"
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    protocols = ("__enter__", "__exit__", "__aenter__", "__aexit__")
    for attribute in {*dir(cls), *fields}:
        if attribute.startswith("_") and attribute not in protocols:
            continue
        member = getattr(cls, attribute, None)
        if attribute in protocols or not inspect.isroutine(member):
            yield f"{name}.{attribute}"
        else:
            yield describe_function(f"{name}.{attribute}", member)


def describe_function(name, function):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    suffix = " is async" if is_async else ""
    return f"{name}{signature_of(function)}{suffix}"


@pytest.mark.parametrize("module", [hocket, hocket.ops], ids=lambda module: module.__name__)
def test_python_names_and_signatures(assert_pinned, module):
    lines = []
    for name in module.__all__:
        exported = getattr(module, name)
        if inspect.isclass(exported):
            lines += describe_class(name, exported)
        else:
            lines.append(describe_function(name, exported))
    assert_pinned(module.__name__, lines)


@pytest.fixture(scope="module")
def parsers():
    """The parser of `hocket` itself, and those of all its commands."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse_args,
        pytest.raises(SystemExit),
    ):
        run_command()
    return list(with_subcommands(parse_args.call_args.args[0]))


def with_subcommands(parser):
    yield parser
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for command in action.choices.values():
                yield from with_subcommands(command)


def describe_flag(action):
    words = list(action.option_strings) or [action.metavar or action.dest]
    if action.required:
        words.append("required")
    if action.nargs is not None:
        words.append(f"nargs={action.nargs}")
    if action.default not in (None, argparse.SUPPRESS):
        words.append(f"default={action.default!r}")
    if action.choices:
        words.append(f"choices={sorted(action.choices, key=str)}")
    return " ".join(words)


def test_commands_and_flags(assert_pinned, parsers):
    lines = [f"{parser.prog}: {describe_flag(action)}" for parser in parsers for action in parser._actions]
    assert_pinned("flags", lines)


def test_config_keys(assert_pinned, parsers, tmp_path):
    """Keys are named after flags, so this tries every flag's name, with hyphens and with underscores."""
    names = {flag.lstrip("-") for parser in parsers for action in parser._actions for flag in action.option_strings}
    names |= {name.replace("-", "_") for name in names}
    path = tmp_path / "config.yaml"
    accepted = []
    for key in names | {"model"}:
        value = "1" if key == "version" else "null"
        path.write_text(f"{key}: {value}")
        with contextlib.suppress(hocket.ConfigError):
            read_config(path)
            accepted.append(key)
    assert_pinned("config keys", accepted)


def describe_enum(name, enum):
    for value in enum.value:
        yield f"enum {name}: {value.name} = {value.number}"


def describe_message(name, message):
    yield f"message {name}"
    for field in message.field:
        kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        if field.label == field.LABEL_REPEATED:
            kind = f"repeated {kind}"
        elif field.proto3_optional:
            kind = f"optional {kind}"
        elif field.HasField("oneof_index"):
            kind = f"oneof {message.oneof_decl[field.oneof_index].name} {kind}"
        yield f"message {name}: {kind} {field.name} = {field.number}"
    for nested in message.nested_type:
        yield from describe_message(f"{name}.{nested.name}", nested)
    for enum in message.enum_type:
        yield from describe_enum(f"{name}.{enum.name}", enum)


def describe_service(name, service):
    for method in service.method:
        request = "stream " * method.client_streaming + method.input_type
        response = "stream " * method.server_streaming + method.output_type
        yield f"service {name}: {method.name}({request}) returns ({response})"


def test_grpc_services_and_messages(assert_pinned, grpc_address):
    proto = FileDescriptorProto()
    with grpc.insecure_channel(grpc_address) as channel:
        reflection = ProtoReflectionDescriptorDatabase(channel)
        lines = [f"service {name}" for name in reflection.get_services()]
        DescriptorPool(reflection).FindServiceByName("hocket.v1.Inference").file.CopyToProto(proto)
    for service in proto.service:
        lines += describe_service(service.name, service)
    for message in proto.message_type:
        lines += describe_message(message.name, message)
    for enum in proto.enum_type:
        lines += describe_enum(enum.name, enum)
    assert_pinned("grpc", lines)


def test_http_routes(assert_pinned, llm):
    spy = mock.patch.object(Starlette, "__init__", autospec=True, side_effect=Starlette.__init__)
    with spy as constructor, http_server(llm):
        app = constructor.call_args.args[0]
    assert_pinned("http routes", [f"{method} {route.path}" for route in app.routes for method in route.methods])


def test_metrics_and_their_labels(assert_pinned, llm):
    with http_server(llm) as server, urllib.request.urlopen(f"{server.url}/metrics") as response:
        text = response.read().decode()
    lines = []
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            # The values of `outcome` are names too, while those of the other labels are data.
            labels = [f"{name}={value}" if name == "outcome" else name for name, value in sorted(sample.labels.items())]
            lines.append(f"{sample.name}{{{','.join(labels)}}} {family.type}")
    assert_pinned("metrics", lines)


def test_keys_of_a_plan(assert_pinned, tmp_path):
    keys = []
    for index, (config, flags) in enumerate(PLANS):
        folder = tmp_path / str(index)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        plan = run_command("plan", folder, "--gpu", "h100", "--json", *flags.split())
        keys += key_paths(json.loads(plan))
    assert_pinned("plan --json", keys)


def test_keys_of_a_status(assert_pinned, grpc_address):
    status = run_command("status", grpc_address, "--json")
    assert_pinned("status --json", key_paths(json.loads(status)))


def test_keys_of_an_evaluation(assert_pinned, tiny, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("a bad cab")
    with (
        mock.patch("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher),
        mock.patch("hocket.workers.context.join_world", functools.partial(ThreadWorld, dist.HashStore())),
    ):
        result = run_command("eval", tiny(), "--text", text, "--device", "cpu", "--launcher", "local", "--json")
    assert_pinned("eval --json", key_paths(json.loads(result)))


def saved_keys(folder, *words):
    with mock.patch("matplotlib.figure.Figure.savefig"):  # Drawing the plot would take longer than the benchmark.
        run_command("bench", *words, "--output", folder / "result")
    return key_paths(json.loads((folder / "result.json").read_text()))


def test_keys_of_a_saved_offline_benchmark(assert_pinned, tmp_path):
    def generate(prompts, sampling_params, use_tqdm):
        answers = [SimpleNamespace(token_ids=[0] * params.max_tokens) for params in sampling_params]
        return [SimpleNamespace(outputs=[answer], num_cached_tokens=0) for answer in answers]

    (tmp_path / "config.json").write_text(json.dumps(configs.QWEN3_06B))
    flags = ["--load-format", "dummy", "--device", "cpu", "--only", "single"]
    with mock.patch("hocket.LLM", return_value=SimpleNamespace(generate=generate)):
        keys = saved_keys(tmp_path, "offline", tmp_path, *flags)
    assert_pinned("bench offline", keys)


def test_keys_of_a_saved_serving_benchmark(assert_pinned, grpc_address, tmp_path):
    flags = "--num-prompts 2 --random-input-len 4 --random-output-len 16 --vocab-size 100 --goodput ttft:1000"
    keys = saved_keys(tmp_path, "serve", "--base-url", f"grpc://{grpc_address}", *flags.split())
    # The gaps between messages are absent if a busy server sends each answer as one. They have the keys of the rest.
    assert_pinned("bench serve", [key for key in keys if ".itl" not in key])
