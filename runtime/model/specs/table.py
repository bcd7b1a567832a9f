"""The table of the kinds of block: each kind's spec, and the class that runs it in a worker.

A class is given by its import path, because the processes that plan and schedule never import torch.
"""

from hocket.runtime.model.specs.gated_delta_net import GatedDeltaNetSpec
from hocket.runtime.model.specs.gqa import GQASpec
from hocket.runtime.model.specs.mla import MLASpec
from hocket.runtime.model.specs.mlp import MLPSpec
from hocket.runtime.model.specs.moe import MoESpec
from hocket.runtime.model.specs.protocols import AttentionSpec, FeedForwardSpec

BLOCK_KINDS: dict[type[AttentionSpec | FeedForwardSpec], str] = {
    GQASpec: "hocket.workers.layers.gqa:GQAAttention",
    MLASpec: "hocket.workers.layers.mla:MLAAttention",
    GatedDeltaNetSpec: "hocket.workers.layers.gated_delta_net:GatedDeltaNet",
    MLPSpec: "hocket.workers.layers.mlp:MLP",
    MoESpec: "hocket.workers.layers.moe:MoE",
}
