"""How the commands that talk to a running server find it."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hocket.launch.cli.api_keys import client_key
from hocket.launch.cli.flags import add_config_flag
from hocket.runtime.errors import ConfigError, EngineError
from hocket.runtime.options import ServerOptions
from hocket.runtime.protocol.network import host_port

if TYPE_CHECKING:
    from hocket.runtime.rpc.client import Client

STATUS_TIMEOUT_SECONDS = 10
# A server that listens on every interface is reached through loopback.
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": ServerOptions.host, "::": "::1"}


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    local = host_port(ServerOptions.host, ServerOptions.grpc_port)
    parser.add_argument("address", metavar="ADDRESS", nargs="?", help=f"the server's gRPC HOST:PORT (default: {local})")
    parser.add_argument("--tls", action="store_true", help="connect over TLS")
    parser.add_argument("--ca-file", metavar="FILE", help="connect over TLS, and trust the certificates in this file")
    add_config_flag(parser, "take the address and the key from the server's YAML file")
    parser.add_argument("--api-key", metavar="KEY", help="by default $HOCKET_API_KEY or $VLLM_API_KEY")
    parser.set_defaults(host=ServerOptions.host, grpc_port=ServerOptions.grpc_port)


@contextlib.contextmanager
def connect(arguments: argparse.Namespace) -> Iterator["Client"]:
    """Yields a client of the server that the flags or the config file name, once that server has answered."""
    from hocket.runtime.rpc.client import Client  # The other commands start without importing gRPC.

    listening_host = arguments.host.strip("[]")
    host = _LOOPBACK_OF_WILDCARD.get(listening_host, listening_host)
    address = arguments.address or host_port(host, arguments.grpc_port)
    with Client(address, api_key=client_key(arguments.api_key), tls=arguments.ca_file or arguments.tls) as client:
        try:
            client.get_status(timeout=STATUS_TIMEOUT_SECONDS)
        except (EngineError, TimeoutError) as error:
            raise ConfigError(
                f"No hocket server answers over gRPC at {address}. Start `hocket serve`, give its HOST:PORT, or check "
                f"--tls. ({' '.join(str(error).split())})"
            ) from None
        yield client
