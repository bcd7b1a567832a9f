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
from hocket.launch.bench.serving.exchange import Failed, Outcome, Request, Target
from hocket.launch.launchers.child import Child
from hocket.launch.launchers.local import LOOPBACK
from hocket.runtime.errors import EngineError
from hocket.runtime.model.checkpoint import open_decoder
from hocket.runtime.options import ServerOptions, parse_options
from hocket.runtime.planning.hardware import detect_cpu
from hocket.runtime.protocol.network import listen

_PROMPT_ROOM = 128


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="only its config, tokenizer and chat template are read")
    add("--streams", type=COUNT, nargs="+", default=[64, 128, 256, 512], metavar="N", help="each gets 125 tokens/s")
    add("--max-tokens", type=COUNT, default=1500, metavar="N", help="of each stream (default: 1500)")
    add_output_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from hocket.launch.bench.engine import stand_in

    output, most, length = output_name(arguments), max(arguments.streams), arguments.max_tokens + _PROMPT_ROOM
    sizes = dict(max_num_seqs=most, max_model_len=length, kv_cache_tokens=most * (length + _PROMPT_ROOM))
    options = parse_options(arguments.model, device="cpu", load_format="dummy", recovery_timeout=0, **sizes)
    open_decoder(options, "bench frontend")  # Its mistakes are this process's to report.
    with listen(LOOPBACK) as http, listen(LOOPBACK) as rpc:
        ports = ServerOptions(port=http.getsockname()[1], grpc_port=rpc.getsockname()[1])
    core, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or {core})  # for the clients, the controller and the worker
    server = Child(stand_in.__name__, stand_in.Orders(options, ports, core))
    try:
        figures = uvloop.run(_measure(server, ports, arguments))
    except Failed as error:
        raise EngineError(f"A request failed: {error}") from None
    finally:
        server.dismiss()
        server.reap(5)
    settings = {"model": options.model, "max_tokens": arguments.max_tokens, "step_seconds": stand_in.STEP_SECONDS}
    publish(output, "frontend", f"hocket {hocket.__version__}", detect_cpu(), settings, figures)


async def _measure(server: Child, ports: ServerOptions, arguments: argparse.Namespace) -> list[Figure]:
    from hocket.launch.bench.serving.grpc_sender import GrpcSender
    from hocket.launch.bench.serving.openai_sender import OpenAiSender

    def target(scheme: str, port: int) -> Target:
        return Target(f"{scheme}://{LOOPBACK}:{port}", arguments.model, None, None, {"ignore_eos": True}, 3600)

    process, figures = psutil.Process(server.pid), []
    while not any(link.laddr and link.laddr.port == ports.grpc_port for link in process.net_connections()):
        if server.exit_status is not None:
            raise EngineError("The server did not start.")
        await asyncio.sleep(0.2)
    rpc, http = GrpcSender(target("grpc", ports.grpc_port)), OpenAiSender(target("http", ports.port))
    routes: dict[str, tuple[Any, Any]] = {
        "gRPC": (rpc, {"prompt": "Hello"}),
        "HTTP completions": (http, {"prompt": "Hello"}),
        "HTTP chat": (http, {"messages": [{"role": "user", "content": "Hello"}]}),
    }
    try:
        for route, (sender, prompt) in routes.items():
            await sender.send(Request(prompt, 2), Outcome(0, 2), time.monotonic)
            for streams in arguments.streams:
                request = Request(prompt, arguments.max_tokens)
                outcomes = [Outcome(0, request.max_tokens) for _ in range(streams)]
                started, used = time.monotonic(), sum(process.cpu_times()[:2])
                await asyncio.gather(*(sender.send(request, outcome, time.monotonic) for outcome in outcomes))
                seconds, used = time.monotonic() - started, sum(process.cpu_times()[:2]) - used
                tokens = sum(outcome.output_tokens or 0 for outcome in outcomes)
                for subject, value, unit in (
                    ("Received by clients", tokens / seconds, "tokens/s"),
                    ("Use of the front end's core", 100 * used / seconds, "%"),
                    ("Size of a message", tokens / sum(len(outcome.arrivals) for outcome in outcomes), "tokens"),
                ):
                    figures.append(Figure(subject, route, value, unit, size=streams, size_unit="streams"))
    finally:
        await asyncio.gather(rpc.close(), http.close())
    return figures
