"""The embedding and the LM head. Each tp rank holds a slice of the vocabulary."""

from typing import NamedTuple

from torch import Tensor

from hocket.comm.process_group import Group
from hocket.kernels.gemm.linear import Linear
from hocket.kernels.quant.matrix import Weight
from hocket.workers.kernel_table import Kernels
from hocket.workers.layers.residual import Residual
from hocket.workers.step import ForwardContext


class Embedding(NamedTuple):
    weight: Weight
    first_id: int  # The token id of this rank's first row.
    scale: float

    def __call__(self, step: ForwardContext) -> Residual:
        """Starts the residual stream. A rank gives zeros for ids that others hold, so the results are summed."""
        embedded = step.kernels.embed(step.ids, step.tokens, self.weight, self.first_id, self.scale)
        if step.groups.tp.size == 1:
            return Residual(embedded, step)
        residual = Residual(embedded.new_zeros(embedded.shape), step)
        residual.add_sum_over_ranks(embedded)
        return residual


def gathered_logits(hidden: Tensor, head: Linear, vocab_size: int, kernels: Kernels, tp_group: Group) -> Tensor:
    """All tp ranks' logits side by side, without the padding at the end of the last rank's."""
    return tp_group.gather_columns(kernels.logits(hidden, head))[:, :vocab_size]
