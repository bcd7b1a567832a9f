"""An engine whose ranks are threads, and whose links record every collective as NCCL would see it.

The schedulers, batchers, runners and models are the real ones, with the plan that they would get on GPUs. Only
`torch.distributed` and CUDA graphs are replaced. An operation that is missing here fails, so a new one must be added.
"""

import collections
import contextlib
import graphlib
import itertools
import threading
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from msgspec.structs import replace

from hocket.comm.groups import World
from hocket.comm.process_group import Group
from hocket.runtime.planning import traffic
from hocket.runtime.planning.memory import GRAPH_TOKENS
from hocket.runtime.planning.planner import make_plan
from hocket.workers.runners.batch import BatchLayout
from hocket.workers.runners.speculative import GraphKey
from support.threads import threaded_llm

PATIENCE = 120  # Seconds that a rank waits for its peers.
_thread = threading.local()


class Call(NamedTuple):
    """What all ranks of a communicator must agree on."""

    operation: str
    dtype: torch.dtype
    shape: tuple  # An all-to-all leaves out the rows, which are compared for each pair of ranks.
    graph: tuple | None  # The graph's key and its place among the rank's captures. None outside graphs.


def comparable(key):
    """The room in a layout's work lists follows from a rank's share of the heads, so it may differ between ranks."""
    if isinstance(key, GraphKey):
        return key._replace(layout=comparable(key.layout))
    if isinstance(key, BatchLayout):
        return key._replace(splits=0, merges=0, prefix_tiles=min(key.prefix_tiles, 1))
    return key


class RecordedGraphs:
    """Stands in for CUDA graphs. A replay runs the captured function again, and marks its collectives."""

    def __init__(self):
        self._graphs = {}

    def __len__(self):
        return len(self._graphs)

    def __contains__(self, key):
        return key in self._graphs

    def capture(self, key, run):
        self._graphs[key] = (len(self._graphs), run)

    def replay(self, key):
        number, run = self._graphs[key]
        _thread.graph = (comparable(key), number)
        try:
            return run()
        finally:
            _thread.graph = None


class Fabric:
    """Carries tensors between the threads. A collective is named by its communicator and its number there."""

    def __init__(self):
        self.calls = collections.defaultdict(dict)  # By collective, each rank's Call.
        self.orders = collections.defaultdict(list)  # By rank, its collectives in the order that it started them.
        self.faults = []
        self._payloads = collections.defaultdict(dict)
        self._changed = threading.Condition()

    def start(self, handle, operation, dtype, shape, payload):
        """Returns a function that waits for all ranks, and gives their payloads."""
        collective = (handle.communicator, next(handle.numbers))
        with self._changed:
            self.calls[collective][handle.rank] = Call(operation, dtype, shape, getattr(_thread, "graph", None))
            self.orders[handle.rank].append(collective)
            self._payloads[collective][handle.rank] = payload
            self._changed.notify_all()

        def wait():
            with self._changed:
                if not self._changed.wait_for(lambda: len(self.calls[collective]) == len(handle.ranks), PATIENCE):
                    self.faults.append(f"Some ranks never started {collective}: {self.calls[collective]}")
                    raise RuntimeError(self.faults[-1])
                return [self._payloads[collective][rank] for rank in handle.ranks]

        return wait

    def graphs(self):
        """The keys of the graphs in which collectives ran, with None if some ran outside."""
        return {call.graph and call.graph[0] for calls in self.calls.values() for call in calls.values()}

    def assert_agreement(self):
        assert not self.faults
        for collective, calls in self.calls.items():
            assert len(set(calls.values())) == 1, f"The ranks disagree on {collective}: {calls}"
        order = graphlib.TopologicalSorter()
        for collectives in self.orders.values():
            for earlier, later in itertools.pairwise(collectives):
                order.add(later, earlier)
        order.prepare()  # It raises CycleError if no one order suits all ranks.


class Distributed:
    """The part of `torch.distributed` that groups use."""

    isend = "send"
    irecv = "receive"

    def __init__(self, fabric):
        self._fabric = fabric

    def all_reduce(self, x, group, async_op=False):
        parts = self._fabric.start(group, "all-reduce", x.dtype, x.shape, x.clone())
        work = SimpleNamespace(wait=lambda: x.copy_(torch.stack(parts()).sum(0)))
        return work if async_op else work.wait()

    def all_gather(self, out, x, group):
        out.copy_(torch.cat(self._fabric.start(group, "all-gather", x.dtype, x.shape, x.clone())()))

    def all_to_all_single(self, out, x, incoming, outgoing, group, async_op):
        even = len(x) // len(group.ranks)
        sent = self._fabric.start(group, "all-to-all", x.dtype, x.shape[1:], x.clone().split(outgoing or even))

        def wait():
            pieces = [each[group.ranks.index(group.rank)] for each in sent()]
            if [len(piece) for piece in pieces] != (incoming or [even] * len(pieces)):
                self._fabric.faults.append(f"Rank {group.rank} expects other sizes than its peers send.")
            out.copy_(torch.cat(pieces))

        return SimpleNamespace(wait=wait)

    def P2POp(self, way, x, group, group_peer):
        sender = group_peer if way == self.irecv else 1 - group_peer
        sent = self._fabric.start(group, f"send from {sender}", x.dtype, x.shape, x.clone())
        return SimpleNamespace(wait=lambda: x.copy_(sent()[sender]))

    def batch_isend_irecv(self, operations):
        return operations


class RecordedWorld:
    groups = World.groups

    def __init__(self, rank, barrier):
        self._rank = rank
        self._communicators = itertools.count()
        self.barrier = barrier.wait

    def group(self, choices):
        number = next(self._communicators)
        ranks = tuple(next((ranks for ranks in choices if self._rank in ranks), ()))
        if len(ranks) < 2:
            return Group()
        handle = SimpleNamespace(communicator=(number, ranks), ranks=ranks, rank=self._rank, numbers=itertools.count())
        return Group(ranks.index(self._rank), len(ranks), handle)


def plan_with_graphs(shape, hardware, options, **more):
    """The CPU's kernels, with the graphs, padding and shared attention of GPUs."""
    plan = make_plan(shape, hardware, options, **more)
    padded = traffic.padded_tokens(options, plan.num_slots, graphs=True) if traffic.exchanges(shape, options) else None
    padded = padded or plan.step_tokens
    shares_pages = plan.prefix_caching and None in plan.cache.windows and shape.pages.supports_cascade
    if plan.drafter and more["speculation"].spec.runs_whole_steps:
        shares_pages = False
    graph_tokens = min(plan.step_tokens if shape.kind.graphs_every_step else GRAPH_TOKENS, padded)
    return replace(plan, padded_tokens=padded, graph_tokens=graph_tokens, shares_pages=shares_pages)


@contextlib.contextmanager
def recorded_llm(model, **options):
    """Gives the LLM and its Fabric. Afterwards all ranks must have agreed."""
    fabric = Fabric()
    distributed = Distributed(fabric)
    barriers = {}

    def join_world(rank, size, _address, listener, *_):
        if listener:
            listener.close()
        return RecordedWorld(rank, barriers.setdefault(size, threading.Barrier(size, timeout=PATIENCE)))

    with (
        mock.patch("hocket.comm.process_group.dist", distributed),
        mock.patch("hocket.comm.process_group._all_gather", distributed.all_gather),
        mock.patch("hocket.workers.runners.decoder.Graphs", RecordedGraphs),
        mock.patch("hocket.workers.runners.pooling.Graphs", RecordedGraphs),
        mock.patch("hocket.runtime.engine.controller.make_plan", plan_with_graphs),
        threaded_llm(model, join_world=join_world, **options) as llm,
    ):
        yield llm, fabric
    fabric.assert_agreement()
