"""What differs between ranks that share a card and ranks on real links."""

import functools
import os
import threading
from unittest import mock

import pytest
import torch

from hocket import EngineError
from hocket.comm import checks
from hocket.comm.nccl_log import NcclLog, transports_in
from hocket.comm.process_group import Group
from hocket.comm.settings import apply_settings
from hocket.runtime.engine.connections import WorkerConnections
from hocket.runtime.options import EngineOptions
from hocket.runtime.protocol.network import describe_transports
from hocket.runtime.protocol.worker_messages import Hello
from hocket.workers.device import count_neighbours
from support.collectives import Distributed, recorded_llm
from support.layouts import layout
from support.oracle import generate
from support.threads import threaded_llm


@pytest.fixture
def environment():
    own = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "TORCH_SYMM"))}
    with mock.patch.dict(os.environ, own, clear=True):
        yield os.environ


def test_graphs_register_no_buffers_and_no_multicast_is_set_up_unless_the_user_says_so(environment):
    apply_settings(1, "ib0", shares_gpu=False)
    assert (environment["NCCL_GRAPH_REGISTER"], environment["TORCH_SYMM_MEM_DISABLE_MULTICAST"]) == ("0", "1")
    assert not {"NCCL_HOSTID", "NCCL_IB_DISABLE", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"} & environment.keys()
    environment["NCCL_GRAPH_REGISTER"] = "1"
    apply_settings(1, "ib0", shares_gpu=True)
    assert environment["NCCL_GRAPH_REGISTER"] == "1" and "NCCL_HOSTID" in environment


@pytest.mark.parametrize(("gpus", "ranks_on_device", "replica_ranks_on_device"), [(4, 1, 1), (2, 2, 1), (1, 4, 2)])
def test_only_a_replicas_own_ranks_on_one_gpu_force_nccl_onto_sockets(gpus, ranks_on_device, replica_ranks_on_device):
    deployment = mock.Mock(options=EngineOptions("m", tensor_parallel_size=2, replicas=2), replica=0)
    connections = WorkerConnections(deployment)
    with mock.patch("torch.cuda.device_count", return_value=gpus):
        for rank in range(2):
            device = torch.device("cuda", rank % gpus)
            connections.hellos.append(Hello(rank, None, str(device), 0, None, 0, count_neighbours(device, deployment)))
    with mock.patch.object(connections, "send", side_effect=StopIteration) as send, pytest.raises(StopIteration):
        connections.join("bfloat16", 0)
    join = send.call_args.args[1]
    assert (join.ranks_on_device, join.replica_ranks_on_device) == (ranks_on_device, replica_ranks_on_device)


def test_every_thread_of_a_worker_enters_its_device_first(tiny):
    entered = set()

    def enter(device):
        entered.add(threading.current_thread())

    before = set(threading.enumerate())
    with (
        mock.patch("hocket.workers.worker.enter_device", enter),
        mock.patch("hocket.workers.heartbeat.enter_device", enter),
        threaded_llm(tiny()) as llm,
    ):
        generate(llm, [[5, 6]], max_tokens=2)
        started = set(threading.enumerate()) - before
    assert {thread.name for thread in started & entered} == {"hocket-results_0", "hocket-heartbeat"}


# NCCL writes such a line for each connection.
@pytest.mark.parametrize(
    ("ending", "transport"),
    [
        ("0[0] -> 1[1] via P2P/CUMEM/read", "P2P/CUMEM"),
        ("0[0] -> 1[1] via P2P/direct pointer", "P2P/direct pointer"),
        ("0[0] -> 1[1] via SHM/direct/direct", "SHM/direct"),
        ("7[7] -> 8[0] [send] via NET/IB/3(5)/GDRDMA/Shared", "NET/IB/GDRDMA"),
        ("7[7] -> 8[0] [receive] via NET/AWS Libfabric/0", "NET/AWS Libfabric"),
        ("1[0] -> 0[0] [send] via NET/Socket/0", "NET/Socket"),
    ],
)
def test_transports_are_read_from_nccls_log(ending, transport):
    log = f"a:1:2 [0] NCCL INFO Using network IB\na:1:2 [0] NCCL INFO Channel 00/0 : {ending}\n" * 2
    assert transports_in(log) == [transport]
    assert ("plain TCP" in describe_transports([transport])) == (transport == "NET/Socket")


def test_a_user_who_asks_for_nccls_log_keeps_it(environment):
    environment["NCCL_DEBUG"] = "info"
    assert NcclLog().transports() == [] and "NCCL_DEBUG_FILE" not in environment
    environment["NCCL_DEBUG"] = "VERSION"
    log = NcclLog()
    with open(environment["NCCL_DEBUG_FILE"], "w") as file:
        print("Channel 00 : 0[0] -> 1[1] via SHM/direct", file=file)
    assert log.transports() == ["SHM/direct"]


@pytest.mark.parametrize("ranks", [2, 7, 64])
def test_the_parts_of_a_checked_sum_add_up_exactly_in_bfloat16(ranks):
    like = torch.empty(3, 200, dtype=torch.bfloat16)
    parts = [checks.summand(like, Group(rank, ranks), trial=5) for rank in range(ranks)]
    assert functools.reduce(torch.add, parts).flatten().tolist() == [(5 + at) % 251 for at in range(600)]


@pytest.mark.parametrize(("name", "operation"), [("tp2", "all_gather"), ("dp2", "all_to_all_single"), ("pp2", "P2POp")])
def test_a_link_that_damages_only_messages_of_tens_of_megabytes_fails_the_start(tiny, name, operation):
    carry = getattr(Distributed, operation)

    def damaging(self, first, x, *rest, **options):
        if x.nbytes > 10e6:
            x = x.clone()
            x.view(-1)[-1] += 1
        return carry(self, first, x, *rest, **options)

    with (
        mock.patch.object(Distributed, operation, damaging),
        pytest.raises(EngineError, match=r"of 33,554,432 bytes gave [\d,]+ wrong numbers"),
        recorded_llm(tiny("qwen3_moe"), **layout(name)),
    ):
        pass
