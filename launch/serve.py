"""`hocket serve`: a model behind gRPC, until a signal or a failure ends it."""

import argparse
import asyncio
import logging
import signal
import socket

from hocket.launch.flags import add_engine_flags, engine_options
from hocket.launch.replica import start_replica
from hocket.runtime.errors import ConfigError, EngineError
from hocket.runtime.frontend.frontend import Frontend

GRACE_SECONDS = 5


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--grpc-port", type=int, default=50051, metavar="N", help="0 picks one (default: 50051)")


def run(arguments: argparse.Namespace) -> None:
    options, host, port = engine_options(arguments), arguments.host.strip("[]"), arguments.grpc_port
    try:  # A port that is taken should not wait for the model to load.
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --grpc-port.") from None
    with start_replica(options) as frontend:
        asyncio.run(
            _serve(frontend, options.served_model_name or options.model, f"[{host}]" if ":" in host else host, port)
        )


async def _serve(frontend: Frontend, name: str, host: str, port: int) -> None:
    from hocket.runtime.rpc.server import GrpcServer  # the other commands start without gRPC

    loop, ending = asyncio.get_running_loop(), asyncio.Event()

    def end() -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(ending.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, end)
    frontend.on_failure(end)
    server = GrpcServer(frontend, name)
    logging.getLogger("hocket").info("serving gRPC on %s:%d", host, await server.start(f"{host}:{port}"))
    await ending.wait()
    await server.stop(GRACE_SECONDS)
    if frontend.failure:
        raise EngineError(frontend.failure)
