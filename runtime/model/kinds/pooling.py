"""A model that only encodes, such as BERT. It runs in workers/models/encoder.py."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices

VARLEN_ATTENTION = KernelChoice("varlen_attention", "texts lie end to end, without padding")
ACTIVATED_LINEAR = KernelChoice("activated_linear", "has the bias and the activation as its epilogue")


class PoolingKind(Struct, frozen=True, tag="pooling"):
    """A text becomes one vector, or with a head a pair of texts becomes one score."""

    has_encoder: ClassVar[bool] = True
    has_kv_cache: ClassVar[bool] = False
    splits_vocabulary: ClassVar[bool] = False  # The embedding is small, and every rank holds all of it.
    defers_all_reduce: ClassVar[bool] = False
    graphs_every_step: ClassVar[bool] = True
    is_causal: ClassVar[bool | None] = False
    embedding_module: ClassVar[str] = "embeddings.word_embeddings"

    usual_length: int
    token_types: int
    padding: int | None  # The id of the padding token, if positions start after it.
    head: tuple[str, str] | None  # The names of the layers that score the first token, before and after a tanh.
    modes: tuple[str, ...] = ("mean",)  # The ways to pool. Their vectors are concatenated.
    normalize: bool = False
    sigmoid: bool = False  # Whether the score passes a sigmoid.
    lowercase: bool = False
    prompt: str = ""  # This is put before every text.
    dimensions: int | None = None  # Set if only the first so many channels of a vector are kept.

    @property
    def task(self) -> str:
        return "rerank" if self.head else "embed"

    @property
    def decoder_start_ids(self) -> tuple[int, ...]:
        return ()

    @property
    def first_position(self) -> int:
        return 0 if self.padding is None else self.padding + 1

    def embedding_size(self, hidden_size: int) -> int:
        concatenated = hidden_size * len(self.modes)
        return min(concatenated, self.dimensions or concatenated)

    def held_weights(self, shape: ModelShape, shard: Shard) -> Iterator[HeldWeight]:
        hidden = shape.hidden_size
        head_channels = len(shard.heads) * shape.head_dim
        mlp_channels = len(shard.inner)
        layer_norm = 2 * hidden  # A gain and a bias.
        matrices = hidden * (4 * head_channels + 2 * mlp_channels)
        biases = 3 * head_channels + mlp_channels + 2 * hidden
        numbers = len(shard.layers) * (matrices + biases + 2 * layer_norm)
        if shard.first:
            embeddings = shape.vocab_size + self.first_position + shape.max_positions + self.token_types
            numbers += embeddings * hidden + layer_norm
        if shard.last and self.head:
            numbers += (hidden * hidden + hidden) + (hidden + 1)  # Two layers with biases, the second with one output.
        yield HeldWeight("dense", None, outputs=1, inputs=numbers)

    def kernels(self, shape: ModelShape, all_to_all: bool) -> KernelChoices:
        return {
            "varlen_attention": [VARLEN_ATTENTION],
            "layer_norm": [KernelChoice("layer_norm", "adds the residual in the same pass")],
            "activated_linear": [ACTIVATED_LINEAR],
        }
