"""Load generators as Ray actors, spread evenly over a cluster's nodes or over this machine's cores."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from hocket.launch.bench.serving.generator import Generator
from hocket.launch.launchers.ray.cluster import embedded_ray, joined_ray, leave_ray
from hocket.runtime.errors import EngineError


class _RemoteGenerator:
    """Forwards the calls of a `Generator`'s methods to a Ray actor."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getattr__(self, method: str) -> Any:
        async def call(*arguments: Any) -> Any:
            from ray.exceptions import RayError, RayTaskError

            try:
                return await getattr(self._handle, method).remote(*arguments)
            except RayTaskError as error:
                raise error.cause from None
            except RayError as error:
                raise EngineError(f"A load generator died: {' '.join(str(error).split())[:300]}") from None

        return call


@contextlib.contextmanager
def ray_generators(address: str | None, count: int | None) -> Iterator[list[tuple[str, Any]]]:
    """Yields each generator with its node's address. Without `count`, there is one on each node."""
    with joined_ray(address) if address else embedded_ray(num_ranks=1) as environment:
        os.environ.update(environment)
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = [node for node in ray.nodes() if node["Alive"]]
        actor_class: Any = ray.remote(Generator)
        generators = []
        for node in itertools.islice(itertools.cycle(nodes), count or len(nodes)):
            on_this_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            # A generator reserves no CPU, because the server may hold them all.
            handle = actor_class.options(num_cpus=0, scheduling_strategy=on_this_node).remote()
            generators.append((node["NodeManagerAddress"], _RemoteGenerator(handle)))
        try:
            yield generators
        finally:
            leave_ray()
