"""The gated delta net, which keeps a recurrent state for each request in place of pages."""

from typing import Protocol

from torch import Tensor

from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import DeviceInfo
from hocket.kernels.gated_delta.commit import commit_delta, commit_delta_torch
from hocket.kernels.gated_delta.forward import GatedDeltaWeights, State, delta_net, delta_net_torch
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.gated_delta_net import GatedDeltaNetSpec
from hocket.workers.kernel_table import Role
from hocket.workers.kv_cache.recurrent_states import CommitLog
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.layers.protocols import RopeTables, implements_attention
from hocket.workers.layers.residual import NormedState
from hocket.workers.step import ForwardContext


class DeltaNet(Protocol):
    def __call__(
        self, x: Tensor, layer: GatedDeltaWeights, state: State, tokens: Tokens, work: AttentionWork, /
    ) -> Tensor: ...


DELTA_NET = Role[DeltaNet]("delta_net", delta_net, delta_net_torch)
COMMIT_DELTA = Role[CommitLog]("commit_delta", commit_delta, commit_delta_torch)


@implements_attention
class GatedDeltaNet:
    commit_role = COMMIT_DELTA

    def __init__(self, spec: GatedDeltaNetSpec, load: ParameterLoader, shard: Shard, ropes: RopeTables) -> None:
        *in_projs, out_proj = spec.matrices(shard)
        norm_weight, conv1d, a_log, dt_bias = spec.small_tensors(shard)
        self.in_proj = load.column_parallel(*in_projs)
        norm = Norm(load.tensor(norm_weight), load.shape.norm_eps)  # These gains have no offset.
        conv_weight = load.tensor(conv1d).squeeze(1)  # [channels, conv_kernel_size]
        rates = load.tensor(a_log, dt_bias)  # [2, value heads]
        self.weights = GatedDeltaWeights(conv_weight, rates, norm)
        self.out_proj = load.row_parallel(out_proj)

    def __call__(self, hidden: NormedState, step: ForwardContext, state: State, tokens: Tokens) -> Tensor:
        kernel = step.kernels.for_role(DELTA_NET)
        return kernel(hidden.project(self.in_proj), self.weights, state, tokens, step.work)

    @staticmethod
    def work_sizes(spec: GatedDeltaNetSpec, shard: Shard, itemsize: int, device: DeviceInfo) -> None:
        return None
