"""`hocket bench serve`: a running server's latency and throughput under load, over gRPC or OpenAI's HTTP."""

import argparse
import contextlib
import math
import os
import ssl
from typing import Any
from urllib.parse import urlsplit

from hocket.launch.bench.engine.offline import add_sampling_flags, sampling_of
from hocket.launch.bench.ranges import COUNT, POSITIVE, SIZE
from hocket.launch.bench.report.publish import publish
from hocket.launch.bench.report.report import add_output_flag, output_name
from hocket.launch.bench.serving import datasets
from hocket.launch.bench.serving.exchange import Target
from hocket.launch.bench.serving.generator import Generator
from hocket.launch.bench.serving.sweep import Load, Sweep
from hocket.launch.cli.api_keys import client_key
from hocket.launch.cli.event_loop import run_until_sigterm
from hocket.runtime.errors import ConfigError, EngineError
from hocket.runtime.options import check_api_key

LOCAL_SERVER = "grpc://127.0.0.1:50051"
_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"
_NON_OPENAI_FIELDS = ("top_k", "ignore_eos")  # Strict servers refuse these, so they are sent only when they are set.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--base-url", default=LOCAL_SERVER, metavar="URL", help=f"grpc, grpcs, http or https (default: {LOCAL_SERVER})")
    add("--endpoint", choices=[_COMPLETIONS, _CHAT], default=_COMPLETIONS, help="chat sends prompts as messages")
    add("--model", metavar="NAME", help="by default the first that the server lists")
    add("--api-key", metavar="KEY", help="by default $OPENAI_API_KEY, $HOCKET_API_KEY or $VLLM_API_KEY")
    add("--ssl-ca-certs", metavar="FILE", help="trust these authorities, not the system's")

    add = parser.add_argument_group("load; several values make a sweep").add_argument
    add("--request-rate", type=POSITIVE, nargs="+", metavar="X", help="Poisson arrivals a second (default: inf)")
    add("--max-concurrency", type=COUNT, nargs="+", metavar="N", help="the most requests in flight")
    add("--num-warmups", type=SIZE, default=1, metavar="N", help="unmeasured requests of each generator (default: 1)")
    add("--request-timeout", type=POSITIVE, default=3600.0, metavar="S", help="seconds until one fails (default: 3600)")
    add("--generators", type=COUNT, metavar="N", help="processes that share the load; by default one a node")
    add("--ray-address", metavar="ADDRESS", help="HOST:PORT or auto: spread the generators over that cluster")

    datasets.add_flags(parser)
    add = parser.add_argument
    add("--ignore-eos", action=argparse.BooleanOptionalAction, help="on by default, except for a file's prompts")
    add_sampling_flags(parser)
    add("--goodput", type=_parse_slo, nargs="+", default=[], metavar="NAME:MS", help="the SLO: ttft, tpot or e2el")
    add("--label", metavar="TEXT", help="names the run in tables and plots; by default the engine and protocol")
    add_output_flag(parser)


def _parse_slo(text: str) -> tuple[str, float]:
    name, _, limit_ms = text.partition(":")
    with contextlib.suppress(ValueError):
        if name in ("ttft", "tpot", "e2el") and 0 < float(limit_ms) < math.inf:
            return name, float(limit_ms)
    raise argparse.ArgumentTypeError(f"must be ttft, tpot or e2el with milliseconds, as in ttft:200, not {text!r}")


def _target(arguments: argparse.Namespace, sampling: dict[str, Any]) -> Target:
    """No message repeats the URL or the key before they are checked: either may hold a secret."""
    try:
        url = urlsplit(arguments.base_url.rstrip("/"))
        is_http = url.scheme in ("http", "https")
        is_grpc = url.scheme in ("grpc", "grpcs") and not url.path
        valid = bool(url.hostname) and url.port != 0 and (is_http or is_grpc)
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"--base-url must be like {LOCAL_SERVER} or http://127.0.0.1:8000; grpcs and https use TLS.")
    if "@" in url.netloc or url.query or url.fragment:
        raise ConfigError("--base-url is saved with the results, so it takes no password or query. Use --api-key.")
    if url.path.endswith("/completions"):
        raise ConfigError(f"--base-url ends before {_COMPLETIONS} or {_CHAT}. Give that part as --endpoint.")

    openai_key = os.environ.get("OPENAI_API_KEY", "").strip()
    key = client_key(arguments.api_key or openai_key or None)
    check_api_key(key)

    ca_file = None
    if arguments.ssl_ca_certs:
        ca_file = os.path.abspath(arguments.ssl_ca_certs)
        if url.scheme not in ("grpcs", "https"):
            raise ConfigError("--ssl-ca-certs needs a --base-url with grpcs or https.")
        try:
            ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise ConfigError(f"--ssl-ca-certs must be a PEM file, and {ca_file} is not: {error}.") from None
    return Target(
        url=url.geturl(),
        model=arguments.model,
        api_key=key,
        ca_file=ca_file,
        sampling=sampling,
        timeout=arguments.request_timeout,
    )


def _loads(arguments: argparse.Namespace) -> list[Load]:
    """Every combination of the given limits on concurrency and rates."""
    rates = [None if rate == math.inf else rate for rate in arguments.request_rate or [math.inf]]
    concurrencies = arguments.max_concurrency or [None]
    return [Load(rate=rate, concurrency=concurrency) for concurrency in concurrencies for rate in rates]


def _generators(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[list[tuple[str, Any]]]:
    if not arguments.ray_address and arguments.generators in (None, 1):
        return contextlib.nullcontext([("", Generator())])
    from hocket.launch.bench.serving.ray_generators import ray_generators

    return ray_generators(arguments.ray_address, arguments.generators)


def run(arguments: argparse.Namespace) -> None:
    loads = _loads(arguments)
    output = output_name(arguments)
    dataset = datasets.Dataset(arguments, num_loads=len(loads), chat=arguments.endpoint == _CHAT)
    ignore_eos = arguments.ignore_eos
    if ignore_eos is None:
        ignore_eos = dataset.name != "custom"
    sampling = sampling_of(arguments) | {"ignore_eos": ignore_eos}
    sent_sampling = {name: value for name, value in sampling.items() if value or name not in _NON_OPENAI_FIELDS}
    target = _target(arguments, sent_sampling)
    slo = dict(arguments.goodput)

    sweep = Sweep(target, dataset, slo, seed=arguments.seed or 0)
    settings = dataset.settings | sampling | {"base_url": target.url, "goodput": slo}
    settings |= {name: getattr(arguments, name) for name in ("endpoint", "seed", "vocab_size", "num_warmups")}
    try:
        with _generators(arguments) as generators:
            settings["generators"] = [node or "local" for node, _ in generators]
            run_until_sigterm(sweep.run(generators, loads, arguments.num_warmups))
    finally:
        if sweep.points:  # An interrupted sweep still publishes the loads that it finished.
            settings["model"] = sweep.model
            publish(
                output,
                benchmark="serve",
                engine=arguments.label or sweep.engine,
                hardware=None,
                settings=settings,
                figures=[],
                points=sweep.points,
            )
    if not any(point.completed for point in sweep.points):
        raise EngineError("Every request failed.")
