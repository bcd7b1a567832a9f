"""Placement on clusters that tests cannot build."""

import pytest

from hocket.launch.launchers.ray.driver import gpu_views
from hocket.launch.launchers.ray.placement import bundle_sizes, order_ranks, ranks_per_node


def test_a_node_holds_as_many_ranks_as_its_scarcest_resource_allows():
    nodes = [dict(CPU=96, GPU=8), dict(CPU=4, GPU=8), dict(CPU=16)]
    assert ranks_per_node(nodes, dict(CPU=1, GPU=1)) == [8, 4, 0]
    assert ranks_per_node([dict(CPU=8, GPU=1)], dict(CPU=1, GPU=0.3333)) == [3]


@pytest.mark.parametrize(
    ("capacities", "ranks", "tp_size", "sizes"),
    [([8, 8], 16, 8, [8, 8]), ([8, 8], 12, 3, [3] * 4), ([8, 8], 15, 5, [5, 5, *[1] * 5]), ([8, 8], 16, 16, [1] * 16)],
)
def test_every_tensor_group_that_fits_on_a_node_is_one_bundle(capacities, ranks, tp_size, sizes):
    assert bundle_sizes(capacities, ranks, tp_size) == sizes


def test_neighbouring_ranks_share_a_node_however_ray_spread_the_bundles():
    assert order_ranks([2, 2, 2, 1, 1], ["a", "b", "a", "b", "a"]) == [0, 0, 2, 2, 1, 1, 4, 3]


def test_a_rank_sees_the_replicas_gpus_on_its_node_and_knows_its_own():
    first, second = {"CUDA_VISIBLE_DEVICES": "2,5"}, {"CUDA_VISIBLE_DEVICES": "0"}
    places = [("a", "5"), ("a", "2"), ("b", "0"), ("b", "0"), ("c", None)]
    assert gpu_views(places) == [(first, 1), (first, 0), (second, 0), (second, 0), ({}, None)]
