"""Drafts with a checkpoint's MTP layer, which runs once for each draft and then reads its own result."""

from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.runtime.model.drafters.mtp import MTPSpec
from hocket.workers.drafters.next_token import NextTokenInput
from hocket.workers.drafters.protocol import DraftBatch, DrafterParts
from hocket.workers.drafters.vocabulary import DraftHead, load_embedding
from hocket.workers.layers.parameters import ParameterLoader, rope_angles
from hocket.workers.layers.residual import Residual
from hocket.workers.models.decoder import DecoderLayer
from hocket.workers.step import ForwardContext


class MTPDrafter:
    """A token's state is the target's last hidden state, or for a draft the layer's own. Both are normalized."""

    def __init__(self, spec: MTPSpec, parts: DrafterParts) -> None:
        shape = spec.shape
        load = ParameterLoader(parts.weights, shape)
        ropes = {rope: rope_angles(rope, parts.positions, parts.weights.device) for rope in shape.ropes()}
        embedding_norm, state_norm = spec.input_norms
        self.state_size = shape.hidden_size
        self._input = NextTokenInput(
            embedding=load_embedding(spec.vocabulary, shape, parts),
            embedding_norm=load.norm(embedding_norm),
            state_norm=load.norm(state_norm),
        )
        self._eh_proj = Linear(load.dequantized(spec.eh_proj))
        self._layer = DecoderLayer(shape.layer_specs[0], load.within("model.layers.0."), parts.shard, ropes)
        self._norm = load.hidden_norm("model.norm")
        self._head = DraftHead(spec.vocabulary, shape, parts)

    def observe(self, step: ForwardContext, features: Tensor) -> Tensor:
        step = step._replace(work=step.work.emptied())
        hidden = self._residual(step, features).normed_by(self._layer.attention_norm)
        self._layer.attention(hidden, step, *step.caches[0])
        return features

    def propose(self, batch: DraftBatch, states: Tensor, num_drafts: int) -> None:
        for index in range(num_drafts):
            step = batch.context(offset=index - 1)
            residual = self._residual(step, states)
            self._layer(residual, step, *step.caches[0])
            states = residual.normalized(self._norm)
            batch.sample(self._head.logits(states, step), index)

    def _residual(self, step: ForwardContext, states: Tensor) -> Residual:
        """Starts the layer's residual stream. Every tp rank computes all of it."""
        joined = self._input.join(self._input.embed(step), states, step)
        return Residual(step.kernels.linear(joined, self._eh_proj, None), step)
