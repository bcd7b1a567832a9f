"""Finds the class that runs a block, by its entry in runtime/model/specs/table.py."""

import pkgutil

from hocket.kernels.device.info import DeviceInfo
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import AttentionSpec, FeedForwardSpec
from hocket.runtime.model.specs.table import BLOCK_KINDS
from hocket.workers.layers.protocols import AttentionClass, FeedForwardClass, WorkSizes


def attention_class(spec: AttentionSpec) -> AttentionClass:
    block_class: AttentionClass = pkgutil.resolve_name(BLOCK_KINDS[type(spec)])
    return block_class


def feed_forward_class(spec: FeedForwardSpec) -> FeedForwardClass:
    block_class: FeedForwardClass = pkgutil.resolve_name(BLOCK_KINDS[type(spec)])
    return block_class


def attention_work_sizes(shape: ModelShape, shard: Shard, itemsize: int, device: DeviceInfo) -> WorkSizes:
    """The sizes that the model's paged layers ask for."""
    for layer in shape.distinct_layers:
        if sizes := attention_class(layer.attention).work_sizes(layer.attention, shard, itemsize, device):
            return sizes
    raise AssertionError("Every model has a layer with pages.")
