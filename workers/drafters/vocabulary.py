"""A drafter's embedding and head, each of which is its own or the target's."""

from typing import Protocol

import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.speculation.spread import spread_logits, spread_logits_torch
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.drafters.vocabulary import DraftVocabulary, has_embedding
from hocket.runtime.model.shape import ModelShape
from hocket.workers.drafters.protocol import DrafterParts
from hocket.workers.kernel_table import Kernels, Role
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.layers.vocabulary import Embedding, gathered_logits
from hocket.workers.loading.weights import RandomSource, Weights
from hocket.workers.step import ForwardContext

_EMBEDDING = "model.embed_tokens"


class SpreadLogits(Protocol):
    def __call__(self, logits: Tensor, draft_ids: Tensor, /) -> Tensor: ...


SPREAD_LOGITS = Role[SpreadLogits]("spread_logits", spread_logits, spread_logits_torch)


def load_embedding(vocabulary: DraftVocabulary, shape: ModelShape, parts: DrafterParts) -> Embedding:
    """It takes the target's token ids. Drafters are trained on its rows without any scale that the target applies."""
    target = parts.target
    if vocabulary.own_embedding:
        load = ParameterLoader(parts.weights, replace(shape, vocab_size=target.shape.vocab_size))
        table = load.vocab_table(target.shard, _EMBEDDING)
    elif has_embedding(target.shape, target.shard):
        table = target.embedding.weight
    else:
        table = ParameterLoader(parts.target_weights, target.shape).vocab_table(target.shard, _EMBEDDING)
    parts.weights.source.skip(f"{_EMBEDDING}.")  # The files may hold a copy of the target's.
    return Embedding(table, first_id=target.shard.vocabulary.start, scale=1.0)


class DraftHead:
    def __init__(self, vocabulary: DraftVocabulary, shape: ModelShape, parts: DrafterParts) -> None:
        if vocabulary.own_head:
            table = ParameterLoader(parts.weights, shape).vocab_table(parts.shard, "lm_head")
        else:
            table = parts.target.head.weight
        self._head = Linear(table, scale=shape.logit_scale, float32=True)
        self._vocab_size = shape.vocab_size
        self._draft_ids: Tensor | None = None
        if vocabulary.reduced:
            self._draft_ids = _load_draft_ids(parts.weights, shape.vocab_size, parts.target.shape.vocab_size)
        parts.weights.source.skip("d2t")  # With the whole vocabulary, any stored offsets are zeros.

    def logits(self, hidden: Tensor, step: ForwardContext) -> Tensor:
        """Logits over the target's vocabulary. `hidden` has had the final norm."""
        return self.spread(self.draft_logits(hidden, step), step.kernels)

    def draft_logits(self, hidden: Tensor, step: ForwardContext) -> Tensor:
        """Logits over the drafter's own vocabulary."""
        return gathered_logits(hidden, self._head, self._vocab_size, step.kernels, step.groups.tp)

    def spread(self, draft_logits: Tensor, kernels: Kernels) -> Tensor:
        """Moves each logit to its token in the target's vocabulary. The other tokens get minus infinity."""
        if self._draft_ids is None:
            return draft_logits
        return kernels.for_role(SPREAD_LOGITS)(draft_logits, self._draft_ids)


def _load_draft_ids(weights: Weights, draft_vocab_size: int, vocab_size: int) -> Tensor:
    """The drafter's id for each of the target's tokens, or -1. The drafter's token i is the target's `i + d2t[i]`."""
    own_ids = torch.arange(draft_vocab_size)
    target_ids = own_ids
    if not isinstance(weights.source, RandomSource):
        offsets = weights.source.slice("d2t")[:]
        if offsets.shape != own_ids.shape or offsets.is_floating_point():
            raise ConfigError(f"The drafter's d2t must hold {draft_vocab_size} integers, as draft_vocab_size says.")
        target_ids = own_ids + offsets
    in_range = bool(((target_ids >= 0) & (target_ids < vocab_size)).all())
    if not in_range or len(target_ids.unique()) < draft_vocab_size:
        raise ConfigError(
            f"The drafter's d2t does not lead to distinct tokens among the model's {vocab_size}. It must hold offsets "
            "from the drafter's ids, and not the model's ids themselves."
        )
    draft_ids = torch.full((vocab_size,), -1, dtype=torch.int32)
    draft_ids[target_ids] = own_ids.int()
    return draft_ids.to(weights.device)
