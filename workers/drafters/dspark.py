"""DSpark: DFlash with a Markov head, which adds a low-rank bias to each draft's logits from the token before it."""

from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.runtime.model.drafters.dflash import DSparkSpec
from hocket.workers.drafters.dflash import DFlashDrafter
from hocket.workers.drafters.protocol import DraftBatch, DrafterParts
from hocket.workers.layers.parameters import ParameterLoader


class DSparkDrafter(DFlashDrafter):
    def __init__(self, spec: DSparkSpec, parts: DrafterParts) -> None:
        super().__init__(spec, parts)
        load = ParameterLoader(parts.weights, spec.shape)
        self._markov_embedding = load.tensor(spec.markov_embedding)
        self._markov_proj = Linear(load.dequantized(spec.markov_projection), float32=True)

    def propose(self, batch: DraftBatch, states: Tensor, num_drafts: int, /) -> None:
        kernels = batch.kernels
        step = batch.context(offset=0, causal=False)
        # The token before draft i stands i positions after the anchor. Sampling has put it there before it is read.
        previous_positions = self._by_draft(step.tokens.positions, 0, num_drafts).chunk(num_drafts)
        logits = self._block_logits(step, num_drafts).contiguous()
        for index, draft_logits in enumerate(logits.chunk(num_drafts)):
            previous = step.tokens._replace(slots=batch.slots, positions=previous_positions[index])
            embedded = kernels.embed(step.ids, previous, self._markov_embedding, 0, 1.0)
            kernels.linear(embedded, self._markov_proj, None, add_to=draft_logits)
            batch.sample(self._head.spread(draft_logits, kernels), index)
