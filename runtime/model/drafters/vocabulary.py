"""Whether a drafter has its own embedding and head, or shares the target's. See workers/drafters/vocabulary.py."""

import dataclasses
from collections.abc import Collection, Iterator

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.files.tied_head import Tensors, are_equal, module_tensors
from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.quantization.layer_schemes import model_schemes
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices


class DraftVocabulary(Struct, frozen=True):
    own_embedding: bool = False
    own_head: bool = False
    reduced: bool = False  # Whether the head scores only some of the target's tokens. The tensor `d2t` says which.

    def held_weights(
        self, shape: ModelShape, target: ModelShape, target_shard: Shard, shard: Shard
    ) -> Iterator[HeldWeight]:
        """The drafter's layers, its final norm, and whatever embedding and head it adds to a rank."""
        for held in shape.kind.held_weights(shape, dataclasses.replace(shard, first=False, last=True)):
            if held.role != "head" or self.own_head:
                yield held
        rows = target_shard.vocabulary_slots
        if self.own_embedding:
            yield HeldWeight("embedding", model_schemes(shape).embedding, outputs=rows, inputs=shape.hidden_size)
        elif not has_embedding(target, target_shard):
            yield HeldWeight("embedding", model_schemes(target).embedding, outputs=rows, inputs=target.hidden_size)

    def kernels(self) -> KernelChoices:
        if not self.reduced:
            return {}
        return {"spread_logits": [KernelChoice("spread_logits", "fills the target's vocabulary in one pass")]}


def has_embedding(target: ModelShape, shard: Shard) -> bool:
    """Whether a rank of the target's last stage holds the embedding."""
    return shard.first or model_schemes(target).head_is_embedding


def read_vocabulary(target: ModelShape, shape: ModelShape, tensor_names: Collection[str] | None) -> DraftVocabulary:
    """A drafter uses what its files hold. If those are not known, it shares whatever has the right size."""
    reduced = shape.vocab_size != target.vocab_size
    other_width = shape.hidden_size != target.hidden_size
    if not tensor_names:
        return DraftVocabulary(own_embedding=other_width, own_head=other_width or reduced, reduced=reduced)
    own_embedding = any(name.startswith(("embed_tokens.", "model.embed_tokens.")) for name in tensor_names)
    own_head = any(name.startswith("lm_head.") for name in tensor_names)
    if other_width and not (own_embedding and own_head):
        raise ConfigError(
            f"The drafter's files lack embed_tokens or lm_head, and it cannot use the model's: its hidden size is "
            f"{shape.hidden_size}, and the model's is {target.hidden_size}. Use a drafter that has both."
        )
    return DraftVocabulary(own_embedding=own_embedding, own_head=own_head or reduced, reduced=reduced)


def names_without_copies(tensors: Tensors, target_tensors: Tensors) -> list[str]:
    """The names of a drafter's tensors, without an embedding or a head that has the same bytes as the target's."""
    target_embedding = module_tensors(target_tensors, "model.embed_tokens")
    target_head = module_tensors(target_tensors, "lm_head") or target_embedding
    copies = []
    for module, original in (("embed_tokens", target_embedding), ("lm_head", target_head)):
        stored = module_tensors(tensors, module)
        if stored.keys() == original.keys() and all(are_equal(stored[key], original[key]) for key in stored):
            copies.append(f"{module}.")
    return [name for name in tensors if not name.startswith(tuple(copies))]
