"""Which network interface a rank's tensors use, and whether the other nodes can be reached through it."""

import ipaddress
import os
import socket
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil
from msgspec import Struct

from hocket.runtime.errors import ConfigError

PROBE_SECONDS = 5


class Endpoint(Struct, frozen=True):
    """Where a rank listens for probes."""

    node: str
    interface: str
    address: str
    port: int

    def __str__(self) -> str:
        return f"node {self.node} ({self.interface}{'' if self.address == self.node else ', ' + self.address})"


def _admits(setting: str, name: str, prefixes: bool) -> bool:
    """NCCL's setting lists prefixes of names, or after = whole names, and after ^ those to avoid."""
    names, whole = setting.lstrip("^=").split(","), "=" in setting or not prefixes
    return (name in names if whole else name.startswith(tuple(names))) != setting.startswith("^")


def choose_interface(node: str, gpu: bool) -> tuple[str, str]:
    """Its name and address: the one that the user named to NCCL or gloo, or else the one with the node's address."""
    found = [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and not ipaddress.ip_address(entry.address).is_link_local
    ]
    variable = "NCCL_SOCKET_IFNAME" if gpu else "GLOO_SOCKET_IFNAME"
    setting = os.environ.get(variable)
    fitting = [pair for pair in found if (_admits(setting, pair[0], gpu) if setting else pair[1] == node)]
    if not fitting:
        wanted = f"matches {variable}={setting}" if setting else f"has the address {node}; name one in {variable}"
        raise ConfigError(f"No network interface {wanted}. There are: {', '.join(map(' '.join, found))}.")
    return min(fitting, key=lambda pair: (pair[1] != node, ipaddress.ip_address(pair[1]).is_loopback, ":" in pair[1]))


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=1024)


def probe_nodes(rank: int, endpoints: Sequence[Endpoint]) -> None:
    """Connects to one rank on every other node. NCCL and gloo would wait for minutes, and then name no node."""
    mine, nodes = endpoints[rank], dict[str, list[Endpoint]]()
    for endpoint in endpoints:
        nodes.setdefault(endpoint.node, []).append(endpoint)

    def probe(other: Endpoint) -> None:
        try:
            socket.create_connection((other.address, other.port), PROBE_SECONDS).close()
        except OSError as error:
            raise ConfigError(
                f"The interface {mine.interface} ({mine.address}) cannot reach {other}: {error}. Open all TCP ports "
                "between the nodes, or name another interface in NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME for CPUs)."
            ) from None

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(probe, (ranks[rank % len(ranks)] for node, ranks in nodes.items() if node != mine.node)))


def describe_transports(transports: Sequence[str]) -> str:
    if not transports:
        return "NCCL's own log names its transports."
    remark = " NET/Socket is plain TCP, which is far slower than NVLink or InfiniBand." * ("NET/Socket" in transports)
    return f"NCCL connects the ranks via {', '.join(transports)}.{remark}"


def name_nodes(endpoints: Iterable[Endpoint]) -> str:
    return ", ".join(dict.fromkeys(map(str, endpoints)))
