"""Which of a Ray cluster's nodes each rank goes to."""

import math
import time
from typing import Any, NamedTuple

from hocket.runtime.errors import ConfigError
from hocket.runtime.options import EngineOptions

BUSY_SECONDS = 30  # for a cluster that is large enough, but busy
TOO_SMALL_SECONDS = 5  # for one that is too small, in case nodes are just joining
WHOLE_SECONDS = 3  # for nodes with room for whole tensor groups, before those may span nodes

Resources = dict[str, float]


class Placement(NamedTuple):
    group: Any
    bundles: list[int]  # by rank
    gpu_share: float


def room(nodes: list[Resources], rank: Resources) -> list[int]:
    """How many ranks each node can hold."""
    return [min(int(node.get(name, 0) / amount + 1e-6) for name, amount in rank.items()) for node in nodes]


def bundle_sizes(rooms: list[int], ranks: int, parts: int) -> list[int]:
    """A bundle stays on one node. So each tensor group that fits on one is a bundle, and so is each remaining rank."""
    whole = min(ranks // parts, sum(count // parts for count in rooms))
    return [parts] * whole + [1] * (ranks - whole * parts)


def order_ranks(sizes: list[int], nodes: list[str]) -> list[int]:
    """Each rank's bundle: whole groups first, and neighbours on the same node."""
    order = sorted(range(len(sizes)), key=lambda bundle: (-sizes[bundle], nodes.index(nodes[bundle])))
    return [bundle for bundle in order for _ in range(sizes[bundle])]


def place(options: EngineOptions) -> Placement:
    import ray

    parallel, gpus, started = options.parallel, ray.cluster_resources().get("GPU", 0), time.monotonic()
    share = float(options.device == "cuda" or (options.device == "auto" and gpus > 0))
    if share and not options.ray_address:  # On this machine, ranks that outnumber the GPUs share them.
        share = math.floor(1e4 / math.ceil(parallel.ranks / gpus)) / 1e4 if gpus else 0
    rank = {"CPU": 1.0} | ({"GPU": share} if share else {})

    def nodes() -> list[Resources]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def refusal() -> ConfigError:
        total, free = ray.cluster_resources(), ray.available_resources()
        needed = " and ".join(f"{amount * parallel.ranks:g} {name}" for name, amount in rank.items())
        found = " and ".join(f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in rank)
        rooms = ", ".join(map(str, sorted(room(nodes(), rank), reverse=True)[:32]))
        return ConfigError(
            f"{parallel.ranks} ranks need {needed}, and the Ray cluster has {found}. Its nodes, when idle, hold this many "
            f"ranks: {rooms}. Add nodes, or lower --tp, --pp or --dp."
        )

    def waiting() -> bool:
        fits = sum(room(nodes(), rank)) >= parallel.ranks
        return time.monotonic() - started < (BUSY_SECONDS if fits else TOO_SMALL_SECONDS)

    # Ray cannot split a GPU that is shared among bundles, so shares always go rank by rank.
    whole, single = (
        bundle_sizes(room(nodes(), rank), parallel.ranks, 1 if 0 < share < 1 else parallel.tp_size),
        [1] * parallel.ranks,
    )
    for sizes in (single,) if whole == single else (whole, single):
        bundles = [{name: amount * size for name, amount in rank.items()} for size in sizes]
        group = ray.util.placement_group(bundles, strategy="PACK")
        ready = group.wait(WHOLE_SECONDS)
        while not ready and sizes is single and waiting():
            ready = group.wait(0.5)
        if ready:
            hosts = ray.util.placement_group_table(group)["bundles_to_node_id"]
            return Placement(group, order_ranks(sizes, [hosts[bundle] for bundle in range(len(sizes))]), share)
        ray.util.remove_placement_group(group)
    raise refusal()
