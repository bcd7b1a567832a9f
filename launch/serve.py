"""`hocket serve`: a model behind gRPC and HTTP, until a signal ends it, or a failure that no restart repairs."""

import argparse
import asyncio
import dataclasses
import gc
import logging
import resource
import signal
import socket
import ssl

from hocket.launch.engine import start_engine
from hocket.launch.flags import add_engine_flags, add_flags_of, engine_options
from hocket.runtime.engine.network import host_port, listen
from hocket.runtime.errors import ConfigError, EngineError
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.options import EngineOptions, ServerOptions

log = logging.getLogger("hocket")
LAST_WORDS_SECONDS = 5  # for errors to reach the callers whose requests were cut short


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser, model_may_be_stored=True)
    add_flags_of(parser, "server options", dataclasses.fields(ServerOptions))
    parser.add_argument("--enable-auto-tool-choice", action="store_true", help="always on; vLLM needs this flag")


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
    options, arguments.host = engine_options(arguments), arguments.host.strip("[]")
    server = ServerOptions(**{name: getattr(arguments, name) for name in ServerOptions.__dataclass_fields__})
    # Mistakes should not wait for the model to load.
    with _listen(server.host, server.port, "--port"), _listen(server.host, server.grpc_port, "--grpc-port"):
        _check_certificate(server)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each HTTP stream takes one.
    with start_engine(options) as frontend:
        uvloop.run(serve(frontend, options, server))


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        where = host_port(host, port)
        raise ConfigError(f"Cannot listen on {where}: {error}. Choose another --host or {flag}.") from None


def _check_certificate(server: ServerOptions) -> None:
    try:
        if server.ssl_certfile is not None:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(server.ssl_certfile, server.ssl_keyfile, "")
    except OSError as error:
        raise ConfigError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key, with no password: {error}."
        ) from None


async def serve(frontend: Frontend, options: EngineOptions, server: ServerOptions) -> None:
    from hocket.runtime.frontend.service import Service  # the other commands start without these
    from hocket.runtime.http.server import HttpServer
    from hocket.runtime.rpc.server import GrpcServer

    api_keys = [options.api_key] if options.api_key else []
    service = Service(frontend, options.served_model_name or options.model, api_keys, server.max_queued_requests)
    endings = asyncio.Queue[None]()
    service.watch(lambda: endings.put_nowait(None) if frontend.failure else None)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, endings.put_nowait, None)
    rpc = GrpcServer(service, server.ssl_certfile, server.ssl_keyfile)
    http = HttpServer(
        service, tool_call_parser=server.tool_call_parser, reasoning_parser=server.reasoning_parser,
        certfile=server.ssl_certfile, keyfile=server.ssl_keyfile,
    )  # fmt: skip
    gc.freeze()  # A full collection would walk all that was imported, and stall every stream meanwhile.
    gc.set_threshold(50_000)  # By default, each step's deltas would start a collection.
    await http.start(listener := _listen(server.host, server.port, "--port"))
    log.info("serving HTTP on %s", host_port(server.host, listener.getsockname()[1]))
    log.info("serving gRPC on %s", host_port(server.host, await rpc.start(host_port(server.host, server.grpc_port))))

    async def finish(grace: float) -> None:
        await service.drain()  # Meanwhile health, metrics and status still answer.
        await asyncio.gather(rpc.stop(grace), http.stop(grace))

    await endings.get()
    failure, patience = frontend.failure, 0 if frontend.failure else server.shutdown_timeout
    finishing = asyncio.create_task(finish(patience + LAST_WORDS_SECONDS))
    await asyncio.sleep(0)
    if frontend.load:
        log.info("Finishing %d requests, for up to %g s. Signal again to end now.", frontend.load, patience)
    await asyncio.wait([finishing, asyncio.create_task(endings.get())], timeout=patience, return_when="FIRST_COMPLETED")
    frontend.close("The server is shutting down.")
    await asyncio.wait([finishing], timeout=LAST_WORDS_SECONDS)
    await asyncio.gather(rpc.stop(0), http.stop(0), finishing)
    if failure:
        raise EngineError(failure)
