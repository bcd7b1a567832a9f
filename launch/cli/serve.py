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

from hocket import __version__
from hocket.launch.cli.api_keys import server_keys
from hocket.launch.cli.config import ENGINE_OPTIONS
from hocket.launch.cli.flags import (
    MODEL_HELP,
    StoreOnce,
    add_config_flag,
    add_flag_group,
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
FINAL_ERROR_SECONDS = 5  # At shutdown, errors get this long to reach the callers whose requests were cut short.


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    add_config_flag(parser)
    key_help = "the keys that clients may give; by default $HOCKET_API_KEY or $VLLM_API_KEY"
    parser.add_argument("--api-key", action=StoreOnce, nargs="+", metavar="KEY", help=key_help)
    names_help = "the names that clients know the model by; by default, MODEL"
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help=names_help)
    add_option_flags(parser, set(ENGINE_OPTIONS) - {"api_key", "served_model_name"})
    add_flag_group(parser, "server options", dataclasses.fields(ServerOptions))
    parser.add_argument("--enable-auto-tool-choice", action="store_true", help="always on; vLLM needs this flag")


def read_options(arguments: argparse.Namespace) -> tuple[EngineOptions, ServerOptions]:
    _recover_model(arguments)
    arguments.api_key = server_keys(arguments.api_key)
    arguments.host = arguments.host.strip("[]")
    arguments.allowed_origins = parse_origins(arguments.allowed_origins)
    server_values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ServerOptions)}
    server = ServerOptions(**server_values)
    return engine_options(arguments), server


def _recover_model(arguments: argparse.Namespace) -> None:
    """In `--api-key KEY MODEL`, argparse gives MODEL to the flag, which takes several words. This takes it back."""
    config_model = arguments.command_parser.get_default("model")
    if arguments.model is not config_model:  # argparse found MODEL on the command line.
        return
    # The command line gives a list, where the config file gives a string or a tuple.
    candidates = [
        words
        for words in (arguments.allowed_origins, arguments.api_key, arguments.served_model_name)
        if isinstance(words, list) and len(words) > 1 and not is_origin(words[-1])
    ]
    if len(candidates) > 1 and candidates[-1] is arguments.served_model_name:
        # A wrong guess could leave the model's name among the keys.
        candidates = [words for words in candidates if _looks_like_model(words[-1])]
        if len(candidates) > 1:
            raise ConfigError("It is not clear which word is MODEL. Put it first, before the flags.")
    for words in candidates:
        if config_model is None or words[-1] == config_model or _looks_like_model(words[-1]):
            arguments.model = words.pop()
            return


def _looks_like_model(word: str) -> bool:
    """Whether it is a folder, a path, or a hub name of the form ORG/NAME."""
    return os.path.isdir(word) or bool(re.fullmatch(r"[\w.~-]*(/[\w.-]*)+", word))


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    options, server = read_options(arguments)
    # The ports and the certificate are tried now, so that a mistake does not wait for the model to load.
    with _listen(server.host, server.port, "--port") as listener, _listen(server.host, server.grpc_port, "--grpc-port"):
        _check_certificate(server)
        _log_access(options, server, address=listener.getsockname()[0])
    # Each HTTP stream takes a file descriptor.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with start_engine(options) as frontend:
        uvloop.run(serve(frontend, options, server))


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        where = host_port(host, port)
        raise ConfigError(f"Cannot listen on {where}: {error}. Choose another --host or {flag}.") from None


def _check_certificate(server: ServerOptions) -> None:
    if server.ssl_certfile is None:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # The empty password keeps OpenSSL from asking for one on the terminal.
        context.load_cert_chain(server.ssl_certfile, server.ssl_keyfile, password="")
    except OSError as error:
        raise ConfigError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key, with no password: {error}."
        ) from None


def _log_access(options: EngineOptions, server: ServerOptions, address: str) -> None:
    """Warns if a server that has no API key is open to other machines, or to any web page."""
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
    """Serves until a signal or a fatal failure, and then lets the open requests finish. A second signal ends them."""
    # The other commands start without importing these.
    from hocket.runtime.http.server import HttpServer
    from hocket.runtime.rpc.server import GrpcServer
    from hocket.runtime.service.service import Service

    model_name, *other_names = options.served_names
    service = Service(frontend, model_name, options.api_keys, server.max_queued_requests, other_names)
    # The first item in this queue starts the shutdown, and the second cuts it short.
    stop_requests = asyncio.Queue[None]()

    def request_stop() -> None:
        stop_requests.put_nowait(None)

    def stop_if_engine_failed() -> None:
        if frontend.failure:
            request_stop()

    service.watch(stop_if_engine_failed)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, request_stop)

    rpc = GrpcServer(service, server.ssl_certfile, server.ssl_keyfile)
    http = HttpServer(
        service,
        tool_call_parser=server.tool_call_parser,
        reasoning_parser=server.reasoning_parser,
        certfile=server.ssl_certfile,
        keyfile=server.ssl_keyfile,
        allowed_origins=server.allowed_origins,
        version=__version__,
    )
    gc.freeze()  # A full collection would walk all that was imported, and stall every stream meanwhile.
    gc.set_threshold(50_000)  # By default, each step's deltas would start a collection.
    listener = _listen(server.host, server.port, "--port")
    await http.start(listener)
    log.info("serving HTTP on %s", host_port(server.host, listener.getsockname()[1]))
    grpc_port = await rpc.start(host_port(server.host, server.grpc_port))
    log.info("serving gRPC on %s", host_port(server.host, grpc_port))

    await stop_requests.get()
    failure = frontend.failure
    drain_timeout = 0 if failure else drain_seconds(server.shutdown_timeout, os.environ)

    def stop_if_no_replica() -> None:
        # The signal may have reached the cluster's Ray too. Then no replica comes back before the SIGKILL.
        if not frontend.healthy:
            request_stop()

    async def drain_and_stop(grace: float) -> None:
        await service.drain()  # Meanwhile health, metrics and status still answer.
        await asyncio.gather(rpc.stop(grace), http.stop(grace))

    service.watch(stop_if_no_replica)
    stop_if_no_replica()  # The last replica may be gone already.
    draining = asyncio.create_task(drain_and_stop(drain_timeout + FINAL_ERROR_SECONDS))
    await asyncio.sleep(0)  # The drain starts here, so new requests are refused before the line below is logged.
    if frontend.load:
        log.info("Finishing %d requests, for up to %g s. Signal again to end now.", frontend.load, drain_timeout)
    second_stop_request = asyncio.create_task(stop_requests.get())
    await asyncio.wait([draining, second_stop_request], timeout=drain_timeout, return_when="FIRST_COMPLETED")

    # Closing the front end fails the requests that are still open.
    frontend.close("The server is shutting down.")
    await asyncio.wait([draining], timeout=FINAL_ERROR_SECONDS)
    await asyncio.gather(rpc.stop(0), http.stop(0), draining)
    if failure:
        raise EngineError(failure)
