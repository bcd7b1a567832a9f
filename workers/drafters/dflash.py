"""DFlash, which drafts a whole block in one pass.

Its layers never run on the text. Their keys and values for it are projected from the target's hidden states. The pass
also caches the block's own keys and values, and `observe` replaces those once the target has run at their positions.
"""

from typing import Protocol

from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.rope import Rope
from hocket.kernels.speculation.masks import write_masks, write_masks_torch
from hocket.runtime.model.drafters.dflash import DFlashSpec
from hocket.workers.drafters.protocol import DraftBatch, Drafter, DrafterParts
from hocket.workers.drafters.vocabulary import DraftHead, load_embedding
from hocket.workers.kernel_table import Role
from hocket.workers.layers.gqa import GQAAttention
from hocket.workers.layers.parameters import ParameterLoader, rope_angles
from hocket.workers.layers.residual import Residual
from hocket.workers.models.decoder import DecoderLayer
from hocket.workers.step import ForwardContext


class WriteMasks(Protocol):
    def __call__(self, ids: Tensor, tokens: Tokens, block_size: int, mask_token_id: int, /) -> None: ...


WRITE_MASKS = Role[WriteMasks]("write_masks", write_masks, write_masks_torch)


class DFlashDrafter(Drafter):
    def __init__(self, spec: DFlashSpec, parts: DrafterParts) -> None:
        shape = spec.shape
        shard = parts.shard
        self.state_size = 0
        self._spec = spec
        load = ParameterLoader(parts.weights, shape)
        angles = {rope: rope_angles(rope, parts.positions, parts.weights.device) for rope in shape.ropes()}

        self._embedding = load_embedding(spec.vocabulary, shape, parts)._replace(scale=shape.embedding_scale)
        self._layers = [
            DecoderLayer(layer, load.within(f"model.layers.{number}."), shard, angles)
            for number, layer in enumerate(shape.layer_specs)
        ]
        self._norm = load.hidden_norm("model.norm")
        self._head = DraftHead(spec.vocabulary, shape, parts)

        fc = spec.fc(shard)
        self._fc = Linear(load.dequantized(fc))
        self._feature_columns = slice(fc.columns.start, fc.columns.stop)
        self._context_norm = load.hidden_norm("hidden_norm")
        self._context_proj = load.column_parallel(*spec.context_matrices(shard))
        self._ropes = [_rope_of(layer) for layer in self._layers]

        # This head predicts which drafts will be accepted. The controller goes by the acceptance that it has seen.
        parts.weights.source.skip("confidence_head.")

    def observe(self, step: ForwardContext, features: Tensor, /) -> None:
        context = self._project_features(step, features).normed_by(self._context_norm)
        kv_by_layer = context.project(self._context_proj).chunk(len(self._layers), dim=1)
        for kv, rope, (cache, tokens) in zip(kv_by_layer, self._ropes, step.caches, strict=True):
            assert isinstance(cache, Cache)
            step.kernels.rope(kv, rope, cache, tokens)  # Given no query heads, this only caches keys and values.

    def propose(self, batch: DraftBatch, states: Tensor, num_drafts: int, /) -> None:
        step = batch.context(offset=0, causal=False)
        logits = self._block_logits(step, num_drafts)
        spread = self._head.spread(logits, step.kernels)
        for index, draft_logits in enumerate(spread.chunk(num_drafts)):
            batch.sample(draft_logits, index)

    def _project_features(self, step: ForwardContext, features: Tensor) -> Residual:
        own_features = features[:, self._feature_columns].contiguous()
        projected = step.kernels.linear(own_features, self._fc, None)
        if step.groups.tp.size == 1:
            return Residual(projected, step)
        residual = Residual(projected.new_zeros(projected.shape), step)
        residual.add_sum_over_ranks(projected)
        return residual

    def _block_logits(self, step: ForwardContext, num_drafts: int) -> Tensor:
        """Returns [drafts * requests, the drafter's vocabulary]. The first draft of every request comes first."""
        spec = self._spec
        step.kernels.for_role(WRITE_MASKS)(step.ids, step.tokens, spec.block_size, spec.mask_token_id)
        residual = self._embedding(step)
        causal_step = step._replace(work=step.work._replace(causal=True))
        for number, (layer, (cache, tokens)) in enumerate(zip(self._layers, step.caches, strict=True)):
            layer(residual, causal_step if number in spec.causal_layers else step, cache, tokens)
        hidden = residual.normalized(self._norm)

        first = 0 if spec.sample_from_anchor else 1
        return self._head.draft_logits(self._by_draft(hidden, first, num_drafts), step)

    def _by_draft(self, by_token: Tensor, first: int, num_drafts: int) -> Tensor:
        """Takes `num_drafts` rows of each block, and orders them by draft. For one request, this copies nothing."""
        blocks = by_token.view(-1, self._spec.block_size, *by_token.shape[1:])
        return blocks[:, first : first + num_drafts].transpose(0, 1).contiguous().flatten(0, 1)


def _rope_of(layer: DecoderLayer) -> Rope:
    assert isinstance(layer.attention, GQAAttention)
    return layer.attention.rope
