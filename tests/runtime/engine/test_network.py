"""Choosing an interface, and naming those that never finish connecting."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest

from hocket.runtime.engine import connections
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import PROFILES
from hocket.runtime.protocol import network
from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.frontend_messages import Attach, ControllerHeartbeat, ToFrontend
from hocket.runtime.protocol.worker_messages import Hello, Joined, ToWorker

INTERFACES = dict(lo=["127.0.0.1"], eth0=["fe80::1%eth0", "10.0.0.5"], ib0=["fd00::5", "10.1.0.5"], ib01=["10.2.0.5"])


# The forms of NCCL_SOCKET_IFNAME in NCCL's manual.
@pytest.mark.parametrize(
    ("setting", "chosen"),
    [
        ("", ("eth0", "10.0.0.5")),
        ("ib", ("ib0", "10.1.0.5")),
        ("ib,eth", ("eth0", "10.0.0.5")),
        ("=ib01", ("ib01", "10.2.0.5")),
        ("^eth", ("ib0", "10.1.0.5")),
        ("^=eth0,ib0", ("ib01", "10.2.0.5")),
    ],
)
def test_the_probed_interface_is_one_that_nccl_may_use(monkeypatch, setting, chosen):
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET6 if ":" in a else socket.AF_INET, address=a) for a in addresses]
        for name, addresses in INTERFACES.items()
    }
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    assert network.choose_interface("10.0.0.5", gpu=True) == chosen


def test_a_first_collective_that_hangs_names_the_node_that_did_not_finish(monkeypatch):
    monkeypatch.setattr(connections, "JOIN_SECONDS", 2)
    deployment = Deployment(EngineOptions("m", tensor_parallel_size=2), None, "", b"key")
    listener = socket.create_server(("127.0.0.1", 0))
    address, job = listener.getsockname(), lambda started: started.join("float32", 0)
    threading.Thread(target=connections.WorkerConnections(deployment).run, args=(listener, job), daemon=True).start()
    with contextlib.ExitStack() as stack:

        def connect(first, incoming):
            channel = stack.enter_context(contextlib.closing(Channel.connect(address, b"key", incoming)))
            channel.send(first)
            return channel

        frontend, ends = connect(Attach(), ToFrontend), [network.Endpoint(node, "ib0", node, 0) for node in "ab"]
        workers = [
            connect(Hello(rank, PROFILES["h100"], end.node, 0, end, 0), ToWorker) for rank, end in enumerate(ends)
        ]
        workers[0].receive()
        workers[0].send(Joined(None))
        while isinstance(message := frontend.receive(), ControllerHeartbeat):
            pass
        assert "for 1 of 2 ranks, on node b (ib0)." in message.message
