"""A rank's connections, to its controller and to the other ranks, from the first word until one of them ends."""

import contextlib
import functools
import os
import socket
import time
import traceback
from collections.abc import Callable

import torch

from hocket.comm.checks import check_links
from hocket.comm.groups import Groups, World, join_world
from hocket.comm.nccl_log import NcclLog
from hocket.comm.symmetric_memory import map_peers
from hocket.runtime.errors import ConfigError, EngineError, HocketError
from hocket.runtime.protocol.channel import Address, Channel
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.network import Endpoint, choose_interface, listen, name_nodes, probe_nodes
from hocket.runtime.protocol.worker_messages import Failure, Hello, Join, Joined, Progress, ToWorker
from hocket.workers.device import count_neighbours, describe, open_device
from hocket.workers.heartbeat import HeartbeatSender

# By then the controller has given up on the step. This limit on a fused all-reduce only frees the GPU.
PEER_WAIT_SECONDS = 1800


class WorkerContext:
    def __init__(
        self, deployment: Deployment, rank: int, node: str, controller: Address, gpu: int | None = None
    ) -> None:
        """`gpu` is this rank's among those that it can see; by default all replicas' ranks take them in turn."""
        self.deployment, self.rank, self._node = deployment, rank, node
        self._gpu = deployment.replica * deployment.options.parallel.ranks + rank if gpu is None else gpu
        try:
            self.channel = Channel.connect(controller, deployment.key, ToWorker)
        except OSError as error:
            raise ConfigError(f"Node {node} cannot reach the controller at {controller[0]}: {error}.") from None
        self.groups, self._next_progress = Groups(), 0.0
        self.world: World | None = None
        self._heartbeat: HeartbeatSender | None = None
        self._nccl_log: NcclLog | None = None

    @property
    def transports(self) -> list[str]:
        """Of the connections that NCCL has made so far."""
        return self._nccl_log.transports() if self._nccl_log else []

    def run(self, job: Callable[["WorkerContext"], None]) -> None:
        """Returns when the controller has left."""
        try:
            with torch.inference_mode():
                self._meet()
                job(self)
        except ConnectionError:
            pass
        except Exception as error:
            self.report(error)
            with contextlib.suppress(ConnectionError):
                while True:  # An exit now would reach the user before the reason does.
                    self.channel.receive()
        finally:
            if self._heartbeat:
                self._heartbeat.stop()
            self.channel.close()

    def barrier(self) -> None:
        if self.world:
            self.world.barrier()

    def progress(self, stage: str, done: int, total: int) -> None:
        """Every rank's progress puts off the start's deadline, and the user sees that of rank 0."""
        assert self._heartbeat
        self._heartbeat.note_progress()
        if self.rank == 0 and (done == total or time.monotonic() > self._next_progress):
            self._next_progress = time.monotonic() + 0.1
            self.channel.send(Progress(stage, done, total))

    def report(self, error: Exception) -> None:
        if not isinstance(error, HocketError):
            traceback.print_exception(error)
        failure = Failure.of(error, f"The worker of rank {self.rank}")
        if self.deployment.options.ray_address:
            failure.message = f"On node {self._node}: {failure.message}"
        with contextlib.suppress(OSError):
            self.channel.send(failure)

    def _meet(self) -> None:
        self.device = open_device(self.deployment.options.device, self._gpu)
        self.hardware, device_id = describe(self.device)
        alone = self.deployment.options.parallel.ranks == 1
        interface, address = ("", self._node) if alone else choose_interface(self._node, self.device.type == "cuda")
        store = listen(self._node) if self.rank == 0 and not alone else None
        with listen(address) as probed:
            endpoint = Endpoint(self._node, interface, address, probed.getsockname()[1])
            port = store.getsockname()[1] if store else 0
            neighbours = count_neighbours(self.device, self.deployment)
            self.channel.send(Hello(self.rank, self.hardware, device_id, port, endpoint, os.getpid(), neighbours))
            self._heartbeat = HeartbeatSender(self.channel, self.device, self.deployment.options.beat_seconds)
            self.join: Join = self.channel.receive()
            self._share_cores()
            if not alone:
                self._link(store)
        unmapped = self._map_peers()
        self.channel.send(Joined(unmapped, self.transports))

    def _share_cores(self) -> None:
        if os.environ.get("OMP_NUM_THREADS"):
            return
        on_this_node = sum(endpoint.node == self._node for endpoint in self.join.endpoints)
        users = max(on_this_node, self.join.sharers)
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // users))

    def _link(self, store: socket.socket | None) -> None:
        options, endpoints = self.deployment.options, self.join.endpoints
        parallel, mine = options.parallel, endpoints[self.rank]
        probe_nodes(self.rank, endpoints)
        lanes = parallel.ep_groups() if self.deployment.shape.experts else []
        if self.device.type == "cuda":
            self._nccl_log = NcclLog()
        meeting = (endpoints[0].node, self.join.store_port)
        shares_gpu = self.device.type == "cuda" and self.join.own_sharers > 1
        try:
            self.world = join_world(self.rank, parallel.ranks, meeting, store, mine.interface, self.device, shares_gpu)
            self.groups = self.world.groups(parallel.tp_groups(), lanes, parallel.pipelines())
            progress = functools.partial(self.progress, "Checking links")
            check_links(self.groups, getattr(torch, self.join.dtype), self.device, progress)
        except RuntimeError as error:
            raise EngineError(
                f"The worker of rank {self.rank} failed in its first collectives, among {name_nodes(endpoints)}: "
                f"{error}"
            ) from None

    def _map_peers(self) -> str | None:
        options, join = self.deployment.options, self.join
        if not join.peer_tokens:
            return None
        if any(len({join.endpoints[rank].node for rank in ranks}) > 1 for ranks in options.parallel.tp_groups()):
            return "a tensor-parallel group spans nodes"
        seconds = max(PEER_WAIT_SECONDS, options.silence_seconds * (options.most_steps_in_flight + 1))
        hidden, dtype = self.deployment.shape.hidden_size, getattr(torch, join.dtype)
        return map_peers(self.groups.tp, join.peer_tokens, hidden, dtype, self.device, seconds)
