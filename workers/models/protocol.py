"""What a worker and its runner ask of a model. A model object holds one rank's weights for one pipeline stage."""

from typing import Protocol

import torch
from torch import Tensor

from hocket.comm.process_group import Group
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.rope import RopeShape
from hocket.workers.kernel_table import Kernels
from hocket.workers.step import ForwardContext


class Model(Protocol):
    shape: ModelShape
    shard: Shard
    device: torch.device
    dtype: torch.dtype

    def expert_loads(self) -> dict[int, Tensor]:
        """For each MoE layer, how many of this dp rank's tokens have been routed to each expert."""


class GenerativeModel(Model, Protocol):
    angles: dict[RopeShape, Tensor]  # The cosines and sines of each RoPE that the stage's layers use.

    def forward(self, step: ForwardContext, incoming: Tensor, /) -> Tensor:
        """The hidden states after this stage: [tokens, hidden]. The last stage's are normalized.

        `incoming` has the states from the stage before. The first stage ignores it.
        """

    def logits(self, hidden: Tensor, kernels: Kernels, tp_group: Group, /) -> Tensor:
        """[tokens, vocab_size] in float32, on every tp rank of the last stage."""
