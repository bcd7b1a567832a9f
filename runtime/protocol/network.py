"""Which network interface a rank's tensors use, and whether the other nodes can be reached through it."""

import ipaddress
import os
import socket
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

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
        if self.address == self.node:
            return f"node {self.node} ({self.interface})"
        return f"node {self.node} ({self.interface}, {self.address})"


class _Interface(NamedTuple):
    name: str
    address: str


def _admits(setting: str, name: str, allows_prefixes: bool) -> bool:
    """NCCL's setting lists prefixes of names. After = it lists whole names, and after ^ it lists those to avoid."""
    listed = setting.lstrip("^=").split(",")
    by_prefix = allows_prefixes and "=" not in setting
    is_listed = name.startswith(tuple(listed)) if by_prefix else name in listed
    return not is_listed if setting.startswith("^") else is_listed


def _interfaces() -> list[_Interface]:
    """Returns an entry for each IP address of this machine that another machine could use."""
    return [
        _Interface(name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and not ipaddress.ip_address(entry.address).is_link_local
    ]


def choose_interface(node: str, gpu: bool) -> tuple[str, str]:
    """Returns the name and address of the interface that the user named to NCCL or gloo, or else of the node's own."""
    interfaces = _interfaces()
    variable = "NCCL_SOCKET_IFNAME" if gpu else "GLOO_SOCKET_IFNAME"
    setting = os.environ.get(variable)
    if setting:
        candidates = [each for each in interfaces if _admits(setting, each.name, allows_prefixes=gpu)]
        wanted = f"matches {variable}={setting}"
    else:
        candidates = [each for each in interfaces if each.address == node]
        wanted = f"has the address {node}; name one in {variable}"
    if not candidates:
        available = ", ".join(f"{each.name} {each.address}" for each in interfaces)
        raise ConfigError(f"No network interface {wanted}. There are: {available}.")

    def drawbacks(interface: _Interface) -> tuple[bool, bool, bool]:
        address = ipaddress.ip_address(interface.address)
        return (interface.address != node, address.is_loopback, address.version == 6)

    return min(candidates, key=drawbacks)


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=1024)


def probe_nodes(rank: int, endpoints: Sequence[Endpoint]) -> None:
    """Connects to one rank on every other node. NCCL and gloo would wait for minutes, and then name no node."""
    mine = endpoints[rank]
    by_node: dict[str, list[Endpoint]] = {}
    for endpoint in endpoints:
        by_node.setdefault(endpoint.node, []).append(endpoint)
    # Different ranks probe different ranks of a node, which spreads the connections.
    targets = [on_node[rank % len(on_node)] for node, on_node in by_node.items() if node != mine.node]

    def probe(other: Endpoint) -> None:
        try:
            socket.create_connection((other.address, other.port), PROBE_SECONDS).close()
        except OSError as error:
            raise ConfigError(
                f"The interface {mine.interface} ({mine.address}) cannot reach {other}: {error}. Open all TCP ports "
                "between the nodes, or name another interface in NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME for CPUs)."
            ) from None

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(probe, targets))


def describe_transports(transports: Sequence[str]) -> str:
    if not transports:
        return "NCCL's own log names its transports."
    text = f"NCCL connects the ranks via {', '.join(transports)}."
    if "NET/Socket" in transports:
        text += " NET/Socket is plain TCP, which is far slower than NVLink or InfiniBand."
    return text


def name_nodes(endpoints: Iterable[Endpoint]) -> str:
    return ", ".join(dict.fromkeys(map(str, endpoints)))
