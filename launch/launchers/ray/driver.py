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
from hocket.runtime.options import EngineOptions
from hocket.runtime.protocol import network
from hocket.runtime.protocol.channel import Address
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.worker_messages import Failure


class HocketController:
    def listen(self) -> Address:
        import ray

        self._listener = network.listen(ray.util.get_node_ip_address())
        host, port = self._listener.getsockname()[:2]
        return host, port

    def run(self, deployment: bytes) -> None:
        run_controller(msgspec.msgpack.decode(deployment, type=Deployment), self._listener)


class HocketWorker:
    def locate(self) -> tuple[str, str | None]:
        """Its node, and its GPU there."""
        import ray

        return ray.get_runtime_context().get_node_id(), next(map(str, ray.get_gpu_ids()), None)

    def adopt(self, settings: dict[str, str]) -> None:
        adopt(settings)

    def run(
        self, deployment: bytes, rank: int, controller: Address, environment: dict[str, str], gpu: int | None
    ) -> Failure | None:
        os.environ.update(environment)
        import ray

        node = ray.util.get_node_ip_address()
        try:
            run_worker(msgspec.msgpack.decode(deployment, type=Deployment), rank, node, controller, gpu)
        except HocketError as error:  # It has no controller to tell.
            return Failure.of(error, "A worker")
        return None


def gpu_views(places: list[tuple[str, str | None]]) -> list[tuple[dict[str, str], int | None]]:
    """For each rank, an environment that shows it all of the replica's GPUs on its node, and its own among those.

    Ray shows an actor only its own, which would hide the peers whose memory it maps.
    """
    seen = {node: sorted({gpu for at, gpu in places if at == node and gpu}) for node in dict(places)}
    return [
        ({"CUDA_VISIBLE_DEVICES": ",".join(seen[node])}, seen[node].index(gpu)) if gpu else ({}, None)
        for node, gpu in places
    ]


def _workers_pick_gpus(options: EngineOptions) -> bool:
    """Each replica's embedded Ray would hand out the same GPUs."""
    return options.replicas > 1 and not options.ray_address


def _drive(deployment: Deployment, environment: dict[str, str], reply: Callable[[Placed | Failure], None]) -> None:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    group, bundles, share = place(deployment.options)

    def start(actor: type, rank: int, **resources: float) -> Any:
        placement = PlacementGroupSchedulingStrategy(group, bundles[rank])
        remote: Any = ray.remote(actor)
        return remote.options(scheduling_strategy=placement, **resources).remote()

    controller, encoded = start(HocketController, 0, num_cpus=0), msgspec.msgpack.encode(deployment)
    workers = [start(HocketWorker, rank, num_cpus=1, num_gpus=share) for rank in range(len(bundles))]
    settings = library_settings()
    if deployment.options.ray_address:
        settings |= hub_settings(deployment.options.model)
    ray.get([worker.adopt.remote(settings) for worker in workers])
    views = gpu_views(ray.get([worker.locate.remote() for worker in workers]))
    if _workers_pick_gpus(deployment.options):
        views = [({}, None)] * len(workers)
    address: Any = ray.get(controller.listen.remote())
    runs = {controller.run.remote(encoded): "The controller"}
    for rank, (worker, (view, gpu)) in enumerate(zip(workers, views, strict=True)):
        runs[worker.run.remote(encoded, rank, address, environment | view, gpu)] = f"The worker of rank {rank}"
    reply(Placed(address))
    (ended,), _ = ray.wait(list(runs))
    try:
        if failure := ray.get(ended):
            reply(failure)
    except ray.exceptions.RayError as error:
        time.sleep(1)  # The controller may know more, and needs a moment to say it.
        reply(Failure(explain_full_disk(error, f"{runs[ended]} died: {getattr(error, 'cause', error)!r}")))


def main() -> None:
    with contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
        orders = read_orders(DriverOrders, on_dismissal=_thread.interrupt_main)
        os.set_inheritable(orders.reply_fd, False)
        os.environ.update(RAY_SCHEDULER_EVENTS="0", RAY_COLOR_PREFIX="0")  # hocket words its own messages
        options = orders.deployment.options
        if _workers_pick_gpus(options):
            os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"

        def reply(message: Placed | Failure) -> None:
            with contextlib.suppress(BrokenPipeError):
                os.write(orders.reply_fd, msgspec.json.encode(message) + b"\n")

        try:
            cluster = joined_ray(options.ray_address) if options.ray_address else embedded_ray(options.parallel.ranks)
            with cluster as environment:
                _drive(orders.deployment, environment, reply)
        except Exception as error:
            reply(Failure.of(error, "Ray"))
    os.killpg(0, signal.SIGKILL)  # An orderly exit would wait for a Ray that has ended. This process leads its group.


if __name__ == "__main__":
    main()
