"""The process that owns a replica's Ray actors, and the embedded Ray if no cluster is joined."""

import _thread
import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any

import msgspec

from hocket.launch.launchers.child import read_orders
from hocket.launch.launchers.jobs import run_controller, run_worker
from hocket.launch.launchers.node_environment import adopt, hub_settings, library_settings
from hocket.launch.launchers.ray.cluster import embedded_ray, joined_ray
from hocket.launch.launchers.ray.launcher import DriverOrders, Placed
from hocket.launch.launchers.ray.placement import place
from hocket.runtime.disks import explain_full_disk
from hocket.runtime.errors import HocketError
from hocket.runtime.model.decoding import decode_kind
from hocket.runtime.options import EngineOptions
from hocket.runtime.protocol import network
from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.worker_messages import Failure


def _decode(deployment: bytes) -> Deployment:
    return msgspec.msgpack.decode(deployment, type=Deployment, dec_hook=decode_kind)


class HocketController:
    """The Ray actor that runs the controller."""

    def listen(self) -> Address:
        import ray

        self._listener = network.listen(ray.util.get_node_ip_address())
        host, port = self._listener.getsockname()[:2]
        return host, port

    def run(self, deployment: bytes) -> None:
        run_controller(_decode(deployment), self._listener)


class HocketWorker:
    """The Ray actor that runs one rank's worker."""

    def locate(self) -> tuple[str, str | None]:
        """Returns the id of this actor's node, and of its GPU on that node if it has one."""
        import ray

        node_id = ray.get_runtime_context().get_node_id()
        gpu_ids = ray.get_gpu_ids()
        return node_id, str(gpu_ids[0]) if gpu_ids else None

    def adopt(self, settings: dict[str, str]) -> None:
        adopt(settings)

    def run(
        self, deployment: bytes, rank: int, controller: Address, environment: dict[str, str], gpu: int | None
    ) -> Failure | None:
        os.environ.update(environment)
        import ray

        node = ray.util.get_node_ip_address()
        try:
            run_worker(_decode(deployment), rank, node, controller, gpu)
        except HocketError as error:  # The worker could not reach the controller, so the driver reports this.
            return Failure.of(error, "A worker")
        return None


def gpu_views(locations: list[tuple[str, str | None]]) -> list[tuple[dict[str, str], int | None]]:
    """From each rank's node and GPU, returns its CUDA_VISIBLE_DEVICES and the index of its own GPU among those.

    Ray shows an actor only its own GPU. A rank must see all of the replica's GPUs on its node, to map their memory.
    """
    views: list[tuple[dict[str, str], int | None]] = []
    for node, gpu in locations:
        if not gpu:
            views.append(({}, None))
            continue
        visible = sorted({peer_gpu for peer_node, peer_gpu in locations if peer_node == node and peer_gpu})
        views.append(({"CUDA_VISIBLE_DEVICES": ",".join(visible)}, visible.index(gpu)))
    return views


def _workers_pick_gpus(options: EngineOptions) -> bool:
    """Whether to ignore the GPUs that Ray assigns. Each replica has its own embedded Ray, and all assign the same."""
    return options.replicas > 1 and not options.ray_address


def _run_replica(
    deployment: Deployment, environment: dict[str, str], reply: Callable[[Placed | Failure], None]
) -> None:
    """Starts the replica's actors, and returns when the first of them ends."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    options = deployment.options
    placement = place(options)

    def start_actor(actor: type, rank: int, **resources: float) -> Any:
        strategy = PlacementGroupSchedulingStrategy(placement.group, placement.bundle_of_rank[rank])
        remote_class: Any = ray.remote(actor)
        return remote_class.options(scheduling_strategy=strategy, **resources).remote()

    # The controller runs on the node of rank 0.
    controller = start_actor(HocketController, rank=0, num_cpus=0)
    workers = [
        start_actor(HocketWorker, rank=rank, num_cpus=1, num_gpus=placement.gpus_per_rank)
        for rank in range(options.parallel.ranks)
    ]

    settings = library_settings()
    if options.ray_address:
        settings |= hub_settings(options.model)
    ray.get([worker.adopt.remote(settings) for worker in workers])
    locations = ray.get([worker.locate.remote() for worker in workers])
    views = gpu_views(locations)
    if _workers_pick_gpus(options):
        views = [({}, None)] * len(workers)

    address: Any = ray.get(controller.listen.remote())
    encoded_deployment = msgspec.msgpack.encode(deployment)
    name_of_run = {controller.run.remote(encoded_deployment): "The controller"}
    for rank, worker in enumerate(workers):
        gpu_environment, gpu = views[rank]
        run = worker.run.remote(encoded_deployment, rank, address, environment | gpu_environment, gpu)
        name_of_run[run] = f"The worker of rank {rank}"
    reply(Placed(controller=address))

    ended_runs, _ = ray.wait(list(name_of_run))
    ended = ended_runs[0]
    try:
        if failure := ray.get(ended):
            reply(failure)
    except ray.exceptions.RayError as error:
        time.sleep(1)  # The controller may know more, and needs a moment to say it.
        cause = getattr(error, "cause", error)
        reply(Failure(explain_full_disk(error, f"{name_of_run[ended]} died: {cause!r}")))


def main() -> None:
    # Dismissal raises KeyboardInterrupt in this thread, which leaves Ray's blocks in order.
    with contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
        orders = read_orders(DriverOrders, on_dismissal=_thread.interrupt_main)
        os.set_inheritable(orders.reply_fd, False)
        os.environ.update(RAY_SCHEDULER_EVENTS="0", RAY_COLOR_PREFIX="0")  # hocket prints its own messages.
        options = orders.deployment.options
        if _workers_pick_gpus(options):
            os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"

        def reply(message: Placed | Failure) -> None:
            with contextlib.suppress(BrokenPipeError):
                os.write(orders.reply_fd, msgspec.json.encode(message) + b"\n")

        try:
            cluster = joined_ray(options.ray_address) if options.ray_address else embedded_ray(options.parallel.ranks)
            with cluster as environment:
                _run_replica(orders.deployment, environment, reply)
        except Exception as error:
            reply(Failure.of(error, "Ray"))
    # An orderly exit would wait for a Ray that has ended. So this process kills the process group that it leads.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
