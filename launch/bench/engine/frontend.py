"""`hocket bench frontend`: how many tokens a server's front end streams on one core, with no model behind it."""

import argparse
import asyncio
import os
import time
from typing import Any

import psutil

import hocket
from hocket.launch.bench.ranges import COUNT
from hocket.launch.bench.report.publish import publish
from hocket.launch.bench.report.report import Figure, add_output_flag, output_name
from hocket.launch.bench.serving.exchange import Failed, Outcome, Request, Sender, Target
from hocket.launch.launchers.child import Child
from hocket.launch.launchers.local import LOOPBACK
from hocket.runtime.errors import EngineError
from hocket.runtime.model.checkpoint import open_decoder
from hocket.runtime.options import ServerOptions, parse_options
from hocket.runtime.planning.hardware import detect_cpu
from hocket.runtime.protocol.network import listen

_MAX_PROMPT_TOKENS = 128


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="only its config, tokenizer and chat template are read")
    add("--streams", type=COUNT, nargs="+", default=[64, 128, 256, 512], metavar="N", help="each gets 125 tokens/s")
    add("--max-tokens", type=COUNT, default=1500, metavar="N", help="of each stream (default: 1500)")
    add_output_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from hocket.launch.bench.engine import stand_in

    output = output_name(arguments)
    max_streams = max(arguments.streams)
    max_len = arguments.max_tokens + _MAX_PROMPT_TOKENS
    options = parse_options(
        arguments.model,
        device="cpu",
        load_format="dummy",
        recovery_timeout=0,
        max_num_seqs=max_streams,
        max_model_len=max_len,
        kv_cache_tokens=max_streams * (max_len + _MAX_PROMPT_TOKENS),
    )
    open_decoder(options, "bench frontend")  # A bad model is reported here, and not by the server's process.
    with listen(LOOPBACK) as http, listen(LOOPBACK) as rpc:  # This finds two free ports.
        ports = ServerOptions(port=http.getsockname()[1], grpc_port=rpc.getsockname()[1])

    # The front end gets one core to itself. The clients, the controller and the worker share the others.
    frontend_core, *other_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, other_cores or {frontend_core})
    server = Child(stand_in.__name__, stand_in.Orders(options, ports, frontend_core))
    try:
        figures = uvloop.run(_measure(server, ports, arguments))
    except Failed as error:
        raise EngineError(f"A request failed: {error}") from None
    finally:
        server.dismiss()
        server.reap(timeout=5)
    settings = {"model": options.model, "max_tokens": arguments.max_tokens, "step_seconds": stand_in.STEP_SECONDS}
    engine = f"hocket {hocket.__version__}"
    publish(output, benchmark="frontend", engine=engine, hardware=detect_cpu(), settings=settings, figures=figures)


async def _measure(server: Child, ports: ServerOptions, arguments: argparse.Namespace) -> list[Figure]:
    from hocket.launch.bench.serving.grpc_sender import GrpcSender
    from hocket.launch.bench.serving.openai_sender import OpenAiSender

    def target(scheme: str, port: int) -> Target:
        return Target(
            url=f"{scheme}://{LOOPBACK}:{port}",
            model=arguments.model,
            api_key=None,
            ca_file=None,
            sampling={"ignore_eos": True},
            timeout=3600,
        )

    process = psutil.Process(server.pid)
    while not _listens_on(process, ports.grpc_port):  # The server opens its gRPC port last.
        if server.exit_status is not None:
            raise EngineError("The server did not start.")
        await asyncio.sleep(0.2)

    rpc = GrpcSender(target("grpc", ports.grpc_port))
    http = OpenAiSender(target("http", ports.port))
    routes: dict[str, tuple[Sender, dict[str, Any]]] = {
        "gRPC": (rpc, {"prompt": "Hello"}),
        "HTTP completions": (http, {"prompt": "Hello"}),
        "HTTP chat": (http, {"messages": [{"role": "user", "content": "Hello"}]}),
    }
    figures = []
    try:
        for route, (sender, prompt) in routes.items():
            warm_up = Request(prompt=prompt, max_tokens=2)
            await sender.send(warm_up, Outcome(due=0, max_tokens=warm_up.max_tokens), time.monotonic)
            request = Request(prompt=prompt, max_tokens=arguments.max_tokens)
            for num_streams in arguments.streams:
                figures += await _measure_streams(process, route, sender, request, num_streams)
    finally:
        await asyncio.gather(rpc.close(), http.close())
    return figures


async def _measure_streams(
    server: psutil.Process, route: str, sender: Sender, request: Request, num_streams: int
) -> list[Figure]:
    outcomes = [Outcome(due=0, max_tokens=request.max_tokens) for _ in range(num_streams)]
    start = time.monotonic()
    cpu_start = _cpu_seconds(server)
    await asyncio.gather(*(sender.send(request, outcome, time.monotonic) for outcome in outcomes))
    seconds = time.monotonic() - start
    cpu_seconds = _cpu_seconds(server) - cpu_start

    def figure(subject: str, value: float, unit: str) -> Figure:
        return Figure(subject=subject, workload=route, value=value, unit=unit, size=num_streams, size_unit="streams")

    num_tokens = sum(outcome.output_tokens or 0 for outcome in outcomes)
    num_messages = sum(len(outcome.arrivals) for outcome in outcomes)
    return [
        figure("Received by clients", num_tokens / seconds, "tokens/s"),
        figure("Use of the front end's core", 100 * cpu_seconds / seconds, "%"),
        figure("Size of a message", num_tokens / num_messages, "tokens"),
    ]


def _listens_on(process: psutil.Process, port: int) -> bool:
    return any(connection.laddr and connection.laddr.port == port for connection in process.net_connections())


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
