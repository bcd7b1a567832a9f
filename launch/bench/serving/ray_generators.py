"""Load generators as Ray actors, spread evenly over a cluster's nodes or over this machine's cores."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from hocket.launch.bench.serving.generator import Generator
from hocket.launch.launchers.ray.cluster import embedded_ray, joined_ray, leave_ray
from hocket.runtime.errors import EngineError


class _Actor:
    """Is called as a Generator is."""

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
    """Each with its node's address. Without `count`, there is one on each node."""
    with joined_ray(address) if address else embedded_ray(num_ranks=1) as environment:
        os.environ.update(environment)
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes, generators = [node for node in ray.nodes() if node["Alive"]], []
        actor: Any = ray.remote(Generator)
        for node in itertools.islice(itertools.cycle(nodes), count or len(nodes)):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            handle = actor.options(num_cpus=0, scheduling_strategy=there).remote()  # The server may hold every CPU.
            generators.append((node["NodeManagerAddress"], _Actor(handle)))
        try:
            yield generators
        finally:
            leave_ray()
