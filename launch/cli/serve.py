"""`hocket serve`: a model behind gRPC and HTTP, until a signal ends it, or a failure that no restart repairs."""

import argparse
import asyncio
import dataclasses
import gc
import ipaddress
import logging
import os
import re
import resource
import signal
import socket
import ssl

from hocket.launch.cli.api_keys import server_keys
from hocket.launch.cli.config import ENGINE_OPTIONS
from hocket.launch.cli.flags import (
    MODEL_HELP,
    StoreOnce,
    add_config_flag,
    add_flags_of,
    add_option_flags,
    engine_options,
)
from hocket.launch.cli.grace import drain_seconds
from hocket.launch.engine import start_engine
from hocket.runtime.errors import ConfigError, EngineError
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.http.origins import is_origin, parse_origins
from hocket.runtime.options import EngineOptions, ServerOptions
from hocket.runtime.protocol.network import host_port, listen

log = logging.getLogger("hocket")
LAST_WORDS_SECONDS = 5  # for errors to reach the callers whose requests were cut short


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    add_config_flag(parser)
    meaning = "the keys that clients may give; by default $HOCKET_API_KEY or $VLLM_API_KEY"
    parser.add_argument("--api-key", action=StoreOnce, nargs="+", metavar="KEY", help=meaning)
    add_option_flags(parser, set(ENGINE_OPTIONS) - {"api_key"})
    add_flags_of(parser, "server options", dataclasses.fields(ServerOptions))
    parser.add_argument("--enable-auto-tool-choice", action="store_true", help="always on; vLLM needs this flag")


def read_options(arguments: argparse.Namespace) -> tuple[EngineOptions, ServerOptions]:
    _recover_model(arguments)
    arguments.api_key = server_keys(arguments.api_key)
    arguments.host = arguments.host.strip("[]")
    arguments.allowed_origins = parse_origins(arguments.allowed_origins)
    server = ServerOptions(**{name: getattr(arguments, name) for name in ServerOptions.__dataclass_fields__})
    return engine_options(arguments), server


def _recover_model(arguments: argparse.Namespace) -> None:
    """In `--api-key KEY MODEL`, argparse gives MODEL to the flag, which takes several words. This takes it back."""
    stored_model = arguments.configured.get_default("model")
    if arguments.model is not stored_model:
        return
    for words in (arguments.allowed_origins, arguments.api_key):
        # The command line gives a list, where the config file gives a string or a tuple.
        if not isinstance(words, list) or len(words) < 2 or is_origin(words[-1]):
            continue
        if stored_model is None or words[-1] == stored_model or _looks_like_model(words[-1]):
            arguments.model = words.pop()
            return


def _looks_like_model(word: str) -> bool:
    """Whether it is a folder, a path, or a hub name of the form ORG/NAME."""
    return os.path.isdir(word) or bool(re.fullmatch(r"[\w.~-]*(/[\w.-]*)+", word))


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
    options, server = read_options(arguments)
    # Mistakes should not wait for the model to load.
    with _listen(server.host, server.port, "--port") as listener, _listen(server.host, server.grpc_port, "--grpc-port"):
        _check_certificate(server)
        _announce_access(options, server, listener.getsockname()[0])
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


def _announce_access(options: EngineOptions, server: ServerOptions, address: str) -> None:
    advice = "Set HOCKET_API_KEY, or give --api-key."
    if len(options.api_keys) > 1:
        log.info("Clients may give any of %d API keys.", len(options.api_keys))
    if options.api_keys:
        return
    if not ipaddress.ip_address(address).is_loopback:
        log.warning("The server has no API key, so anyone who can reach %s can use it. %s", address, advice)
    if {"*", "null"} & set(server.allowed_origins):
        log.warning("The server has no API key, and --allowed-origins lets any web page use it. %s", advice)


async def serve(frontend: Frontend, options: EngineOptions, server: ServerOptions) -> None:
    from hocket.runtime.http.server import HttpServer
    from hocket.runtime.rpc.server import GrpcServer
    from hocket.runtime.service.service import Service  # the other commands start without these

    model_name = options.served_model_name or options.model
    service = Service(frontend, model_name, options.api_keys, server.max_queued_requests)
    endings = asyncio.Queue[None]()
    service.watch(lambda: endings.put_nowait(None) if frontend.failure else None)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, endings.put_nowait, None)
    rpc = GrpcServer(service, server.ssl_certfile, server.ssl_keyfile)
    http = HttpServer(
        service,
        tool_call_parser=server.tool_call_parser,
        reasoning_parser=server.reasoning_parser,
        certfile=server.ssl_certfile,
        keyfile=server.ssl_keyfile,
        allowed_origins=server.allowed_origins,
    )
    gc.freeze()  # A full collection would walk all that was imported, and stall every stream meanwhile.
    gc.set_threshold(50_000)  # By default, each step's deltas would start a collection.
    await http.start(listener := _listen(server.host, server.port, "--port"))
    log.info("serving HTTP on %s", host_port(server.host, listener.getsockname()[1]))
    log.info("serving gRPC on %s", host_port(server.host, await rpc.start(host_port(server.host, server.grpc_port))))

    async def finish(grace: float) -> None:
        await service.drain()  # Meanwhile health, metrics and status still answer.
        await asyncio.gather(rpc.stop(grace), http.stop(grace))

    await endings.get()
    failure = frontend.failure
    patience = 0 if failure else drain_seconds(server.shutdown_timeout, os.environ)

    def end_if_no_replica() -> None:
        # The signal may have reached the cluster's Ray too. Then no replica comes back before the SIGKILL.
        if not frontend.healthy:
            endings.put_nowait(None)

    service.watch(end_if_no_replica)
    end_if_no_replica()  # It may be gone already.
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
