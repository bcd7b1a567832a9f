"""A model whose encoder reads the prompt for its decoder, such as T5. It runs in workers/models/encoder_decoder.py."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.kinds.decoder import generation_kernels
from hocket.runtime.model.kinds.pooling import ACTIVATED_LINEAR, VARLEN_ATTENTION
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices


class EncoderDecoderKind(Struct, frozen=True, tag="encoder_decoder"):
    """The model's layer specs describe the decoder. The encoder's layers have the same sizes."""

    has_encoder: ClassVar[bool] = True
    has_kv_cache: ClassVar[bool] = True
    splits_vocabulary: ClassVar[bool] = True
    defers_all_reduce: ClassVar[bool] = True
    graphs_every_step: ClassVar[bool] = False
    is_causal: ClassVar[bool | None] = None
    embedding_module: ClassVar[str] = "shared"

    encoder_layers: int
    buckets: int  # Distances between tokens fall into this many buckets, each with a bias for every head.
    max_distance: int  # All distances from this one on share the last bucket.
    start_token: int  # The decoder's first token.
    gated: bool  # Whether the MLPs have a gate.

    @property
    def task(self) -> str:
        return "generate"

    @property
    def usual_length(self) -> None:
        return None

    @property
    def decoder_start_ids(self) -> tuple[int, ...]:
        return (self.start_token,)

    def held_weights(self, shape: ModelShape, shard: Shard) -> Iterator[HeldWeight]:
        # Everything is counted in rows of `hidden_size` numbers. A norm is one row, and each block has one.
        attention = 4 * len(shard.heads) * shape.head_dim + 1
        mlp = (3 if self.gated else 2) * len(shard.inner) + 1
        rows = len(shard.layers) * (2 * attention + mlp)
        stacks = 1  # The decoder and the encoder each have a table of relative biases.
        if shard.first:
            rows += self.encoder_layers * (attention + mlp) + 1 + shard.vocabulary_slots
            stacks = 2
        if shard.last:
            rows += 1
            if not (shard.first and shape.tied_head):
                rows += shard.vocabulary_slots
        yield HeldWeight("dense", None, outputs=rows, inputs=shape.hidden_size)
        distances = 2 * self.max_distance + 1
        yield HeldWeight("plain", None, outputs=len(shard.heads), inputs=distances, copies=stacks, float32=True)

    def kernels(self, shape: ModelShape, all_to_all: bool) -> KernelChoices:
        span_reason = "reads the prompt's keys and values in the pages, or the answer's"
        choices = generation_kernels()
        choices["varlen_attention"] = [VARLEN_ATTENTION]
        choices["store"] = [KernelChoice("store_tokens", "caches keys and values as they are")]
        choices["span_attention"] = [KernelChoice("span_attention", span_reason)]
        if not self.gated:
            choices["activated_linear"] = [ACTIVATED_LINEAR]
        return choices
