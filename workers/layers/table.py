"""The class that runs each kind of block."""

from hocket.kernels.device.info import DeviceInfo
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.gated_delta_net import GatedDeltaNetSpec
from hocket.runtime.model.specs.gqa import GQASpec
from hocket.runtime.model.specs.mla import MLASpec
from hocket.runtime.model.specs.mlp import MLPSpec
from hocket.runtime.model.specs.moe import MoESpec
from hocket.runtime.model.specs.table import AttentionKind, FeedForwardKind
from hocket.workers.layers.gated_delta_net import GatedDeltaNet
from hocket.workers.layers.gqa import GQAAttention
from hocket.workers.layers.mla import MLAAttention
from hocket.workers.layers.mlp import MLP
from hocket.workers.layers.moe import MoE
from hocket.workers.layers.protocols import AttentionClass, FeedForwardClass, WorkSizes

ATTENTION_CLASSES: dict[type[AttentionKind], AttentionClass] = {
    GQASpec: GQAAttention,
    MLASpec: MLAAttention,
    GatedDeltaNetSpec: GatedDeltaNet,
}
FEED_FORWARD_CLASSES: dict[type[FeedForwardKind], FeedForwardClass] = {
    MLPSpec: MLP,
    MoESpec: MoE,
}


def attention_work_sizes(shape: ModelShape, shard: Shard, itemsize: int, device: DeviceInfo) -> WorkSizes:
    """The sizes that the model's paged layers ask for."""
    for layer in shape.distinct_layers:
        attention_class = ATTENTION_CLASSES[type(layer.attention)]
        if sizes := attention_class.work_sizes(layer.attention, shard, itemsize, device):
            return sizes
    raise AssertionError("Every model has a layer with pages.")
