"""A rank's connections, to its controller and to the other ranks, from the first message until one of them ends."""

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
PROGRESS_SECONDS = 0.1  # Progress is reported at most this often.


class WorkerContext:
    def __init__(
        self, deployment: Deployment, rank: int, node: str, controller: Address, gpu: int | None = None
    ) -> None:
        """`gpu` is an index among the visible GPUs. By default, the ranks of all replicas take them in turn."""
        self.deployment = deployment
        self.rank = rank
        self._node = node
        self._gpu = deployment.replica * deployment.options.parallel.ranks + rank if gpu is None else gpu
        try:
            self.channel = Channel.connect(controller, deployment.key, ToWorker)
        except OSError as error:
            raise ConfigError(f"Node {node} cannot reach the controller at {controller[0]}: {error}.") from None
        self.groups = Groups()
        self._next_progress_at = 0.0
        self.world: World | None = None
        self._heartbeat: HeartbeatSender | None = None
        self._nccl_log: NcclLog | None = None

    @property
    def transports(self) -> list[str]:
        """The transports of the connections that NCCL has made so far."""
        return self._nccl_log.transports() if self._nccl_log else []

    def run(self, job: Callable[["WorkerContext"], None]) -> None:
        """Connects, and runs the job until the controller leaves. Any failure is reported to the controller."""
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
        if self.rank == 0 and (done == total or time.monotonic() > self._next_progress_at):
            self._next_progress_at = time.monotonic() + PROGRESS_SECONDS
            self.channel.send(Progress(stage=stage, done=done, total=total))

    def report(self, error: Exception) -> None:
        if not isinstance(error, HocketError):
            traceback.print_exception(error)
        failure = Failure.of(error, f"The worker of rank {self.rank}")
        if self.deployment.options.ray_address:
            failure.message = f"On node {self._node}: {failure.message}"
        with contextlib.suppress(OSError):
            self.channel.send(failure)

    def _meet(self) -> None:
        """Opens the device, says Hello, and answers the controller's Join by connecting to the other ranks."""
        options = self.deployment.options
        self.device = open_device(options.device, self._gpu)
        self.hardware, device_id = describe(self.device)
        alone = options.parallel.ranks == 1
        if alone:
            interface = ""
            address = self._node
        else:
            interface, address = choose_interface(self._node, gpu=self.device.type == "cuda")
        store = listen(self._node) if self.rank == 0 and not alone else None
        # Other nodes connect to this listener, only to learn whether they can reach this one.
        with listen(address) as probed:
            hello = Hello(
                rank=self.rank,
                hardware=self.hardware,
                device_id=device_id,
                store_port=store.getsockname()[1] if store else 0,
                endpoint=Endpoint(node=self._node, interface=interface, address=address, port=probed.getsockname()[1]),
                pid=os.getpid(),
                neighbours=count_neighbours(self.device, self.deployment),
            )
            self.channel.send(hello)
            self._heartbeat = HeartbeatSender(self.channel, self.device, options.beat_seconds)
            self.join: Join = self.channel.receive()
            self._share_cores()
            if not alone:
                self._form_groups(store)
        unmapped = self._map_peers()
        self.channel.send(Joined(unmapped=unmapped, transports=self.transports))

    def _share_cores(self) -> None:
        if os.environ.get("OMP_NUM_THREADS"):
            return
        ranks_on_node = sum(1 for endpoint in self.join.endpoints if endpoint.node == self._node)
        num_users = max(ranks_on_node, self.join.ranks_on_device)
        num_cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(max(1, num_cores // num_users))

    def _form_groups(self, store: socket.socket | None) -> None:
        parallel = self.deployment.options.parallel
        endpoints = self.join.endpoints
        probe_nodes(self.rank, endpoints)
        ep_groups = parallel.ep_groups() if self.deployment.shape.experts else []
        if self.device.type == "cuda":
            self._nccl_log = NcclLog()
        store_address = (endpoints[0].node, self.join.store_port)
        interface = endpoints[self.rank].interface
        shares_gpu = self.device.type == "cuda" and self.join.replica_ranks_on_device > 1
        try:
            self.world = join_world(self.rank, parallel.ranks, store_address, store, interface, self.device, shares_gpu)
            self.groups = self.world.groups(parallel.tp_groups(), ep_groups, parallel.pipelines())
            progress = functools.partial(self.progress, "Checking links")
            check_links(self.groups, getattr(torch, self.join.dtype), self.device, progress)
        except RuntimeError as error:
            raise EngineError(
                f"The worker of rank {self.rank} failed in its first collectives, among {name_nodes(endpoints)}: "
                f"{error}"
            ) from None

    def _map_peers(self) -> str | None:
        """Sets up the fused all-reduce, if the plan has one. Returns the reason if that cannot be done."""
        options = self.deployment.options
        join = self.join
        if not join.peer_tokens:
            return None
        for ranks in options.parallel.tp_groups():
            nodes = {join.endpoints[rank].node for rank in ranks}
            if len(nodes) > 1:
                return "a tensor-parallel group spans nodes"
        return map_peers(
            group=self.groups.tp,
            max_tokens=join.peer_tokens,
            hidden_size=self.deployment.shape.hidden_size,
            dtype=getattr(torch, join.dtype),
            device=self.device,
            seconds=max(PEER_WAIT_SECONDS, options.silence_seconds * (options.most_steps_in_flight + 1)),
        )
