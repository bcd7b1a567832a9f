"""The dense gated MLP."""

from hocket.kernels.norm import Norm
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.mlp import MLPSpec
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.layers.protocols import implements_feed_forward
from hocket.workers.layers.residual import NormedState


@implements_feed_forward
class MLP:
    expert_load = None

    def __init__(self, spec: MLPSpec, load: ParameterLoader, shard: Shard) -> None:
        self.gate_up_proj, self.down_proj = load.gated_mlp(*spec.matrices(shard))

    def __call__(self, hidden: NormedState, output_norm: Norm | None) -> None:
        hidden.residual.add_mlp(hidden.norm, self.gate_up_proj, self.down_proj, output_norm)
