"""The input of an EAGLE or MTP layer at a position: the hidden state there, and the embedding of the next token."""

from typing import NamedTuple, Protocol

from torch import Tensor

from hocket.kernels.norm import Norm
from hocket.kernels.speculation.join import norm_and_join, norm_and_join_torch
from hocket.workers.kernel_table import Role
from hocket.workers.layers.vocabulary import Embedding
from hocket.workers.step import ForwardContext


class NormAndJoin(Protocol):
    def __call__(
        self, embedded: Tensor, embedding_norm: Norm, states: Tensor, state_norm: Norm, overwrite: bool = False, /
    ) -> Tensor: ...


NORM_AND_JOIN = Role[NormAndJoin]("norm_and_join", norm_and_join, norm_and_join_torch)


class NextTokenInput(NamedTuple):
    embedding: Embedding
    embedding_norm: Norm
    state_norm: Norm

    def embed(self, step: ForwardContext) -> Tensor:
        """The embedding of the token after each of the step's. This is an ordinary launch, so it can begin a pass."""
        shifted = step._replace(ids=step.ids[:, 1:])
        return self.embedding(shifted).settled(self.embedding_norm)

    def join(self, embedded: Tensor, states: Tensor, step: ForwardContext, overwrite: bool = False) -> Tensor:
        """Both, normalized and side by side. With `overwrite`, `states` are normalized in place too."""
        kernel = step.kernels.for_role(NORM_AND_JOIN)
        return kernel(embedded, self.embedding_norm, states, self.state_norm, overwrite)
