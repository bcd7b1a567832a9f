"""Chooses the node of a Ray cluster that each rank runs on.

Ray reserves resources in bundles, and a bundle lies on one node. A tensor-parallel group communicates the most, so it
gets a bundle to itself wherever a node can hold it.
"""

import math
import time
from typing import Any, NamedTuple

from hocket.runtime.errors import ConfigError
from hocket.runtime.options import EngineOptions

BUSY_SECONDS = 30  # The wait for a cluster that is large enough, but busy.
TOO_SMALL_SECONDS = 5  # The wait for a cluster that is too small, in case nodes are just joining.
WHOLE_SECONDS = 3  # The wait for nodes that can hold whole tp groups, after which groups may span nodes.
_RESOURCE_STEPS = 1e4  # Ray counts a resource in this many steps for each unit.
_MAX_NODES_LISTED = 32

Resources = dict[str, float]  # An amount for each of Ray's resources, such as "CPU" and "GPU".


class Placement(NamedTuple):
    group: Any  # Ray's placement group.
    bundle_of_rank: list[int]
    gpus_per_rank: float


def ranks_per_node(nodes: list[Resources], rank_needs: Resources) -> list[int]:
    """Returns how many ranks each node can hold."""

    def capacity(node: Resources) -> int:
        # The small term keeps a quotient of fractions from landing just under a whole number.
        return min(int(node.get(name, 0) / amount + 1e-6) for name, amount in rank_needs.items())

    return [capacity(node) for node in nodes]


def bundle_sizes(capacities: list[int], num_ranks: int, tp_size: int) -> list[int]:
    """Returns the number of ranks in each bundle: whole tp groups as far as they fit on nodes, then single ranks."""
    num_fitting_groups = sum(capacity // tp_size for capacity in capacities)
    num_whole_groups = min(num_ranks // tp_size, num_fitting_groups)
    num_single_ranks = num_ranks - num_whole_groups * tp_size
    return [tp_size] * num_whole_groups + [1] * num_single_ranks


def order_ranks(sizes: list[int], nodes: list[str]) -> list[int]:
    """Returns each rank's bundle. Whole groups come first, and bundles on the same node get neighbouring ranks."""
    bundles = sorted(range(len(sizes)), key=lambda bundle: (-sizes[bundle], nodes.index(nodes[bundle])))
    return [bundle for bundle in bundles for _ in range(sizes[bundle])]


def place(options: EngineOptions) -> Placement:
    """Reserves the resources of one replica, or raises a ConfigError that says what the cluster lacks."""
    import ray

    started = time.monotonic()
    num_ranks = options.parallel.ranks
    gpus_per_rank = _gpus_per_rank(options, num_gpus=ray.cluster_resources().get("GPU", 0))
    rank_needs = {"CPU": 1.0}
    if gpus_per_rank:
        rank_needs["GPU"] = gpus_per_rank

    def worth_waiting() -> bool:
        large_enough = sum(_node_capacities(rank_needs)) >= num_ranks
        timeout = BUSY_SECONDS if large_enough else TOO_SMALL_SECONDS
        return time.monotonic() - started < timeout

    # Ray cannot split a bundle's fraction over several GPUs, so ranks that share GPUs are placed one by one.
    group_size = 1 if 0 < gpus_per_rank < 1 else options.parallel.tp_size
    by_group = bundle_sizes(_node_capacities(rank_needs), num_ranks, group_size)
    by_rank = [1] * num_ranks
    attempts = [by_rank] if by_group == by_rank else [by_group, by_rank]

    for sizes in attempts:
        bundles = [{name: amount * size for name, amount in rank_needs.items()} for size in sizes]
        group = ray.util.placement_group(bundles, strategy="PACK")
        ready = group.wait(WHOLE_SECONDS)
        is_last_attempt = sizes is by_rank
        while not ready and is_last_attempt and worth_waiting():
            ready = group.wait(0.5)
        if ready:
            node_of_bundle = ray.util.placement_group_table(group)["bundles_to_node_id"]
            nodes = [node_of_bundle[bundle] for bundle in range(len(sizes))]
            return Placement(group=group, bundle_of_rank=order_ranks(sizes, nodes), gpus_per_rank=gpus_per_rank)
        ray.util.remove_placement_group(group)
    raise _no_room_error(num_ranks, rank_needs)


def _gpus_per_rank(options: EngineOptions, num_gpus: float) -> float:
    wants_gpus = options.device == "cuda" or (options.device == "auto" and num_gpus > 0)
    if not wants_gpus:
        return 0.0
    if options.ray_address:
        return 1.0
    if not num_gpus:
        return 0.0
    # On this machine, ranks that outnumber the GPUs share them.
    ranks_per_gpu = math.ceil(options.parallel.ranks / num_gpus)
    return math.floor(_RESOURCE_STEPS / ranks_per_gpu) / _RESOURCE_STEPS


def _node_capacities(rank_needs: Resources) -> list[int]:
    import ray

    live_nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return ranks_per_node(live_nodes, rank_needs)


def _no_room_error(num_ranks: int, rank_needs: Resources) -> ConfigError:
    import ray

    total = ray.cluster_resources()
    free = ray.available_resources()
    needed = " and ".join(f"{amount * num_ranks:g} {name}" for name, amount in rank_needs.items())
    found = " and ".join(f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in rank_needs)
    largest = sorted(_node_capacities(rank_needs), reverse=True)[:_MAX_NODES_LISTED]
    capacities = ", ".join(str(capacity) for capacity in largest)
    return ConfigError(
        f"{num_ranks} ranks need {needed}, and the Ray cluster has {found}. Its nodes, when idle, hold this many "
        f"ranks: {capacities}. Add nodes, or lower --tp, --pp or --dp."
    )
