"""A model as plain data: all that the planner and the workers need to know, whatever its family.

A model is a list of layer specs, and the few settings that all layers share. The kinds of layer are in specs/.
"""

from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.model.quantization.resolved import Quantization
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.mlp import MLPSpec
from hocket.runtime.model.specs.moe import MoESpec
from hocket.runtime.model.specs.protocols import LayerSpec, PageSpec, StateTensor
from hocket.runtime.model.specs.rope import RopeShape
from hocket.runtime.model.specs.tensors import SmallTensor


class PoolerShape(Struct, frozen=True):
    """Marks a model that only encodes. A text becomes one vector, or with a head a pair of texts becomes one score."""

    usual_length: int  # The most tokens that the checkpoint means a text to have.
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
    def first_position(self) -> int:
        return 0 if self.padding is None else self.padding + 1


class EncoderShape(Struct, frozen=True):
    """The encoder of an encoder-decoder model. Its layers have the decoder's sizes, and read the prompt."""

    layers: int
    buckets: int  # Distances between tokens fall into this many buckets, each with a bias for every head.
    max_distance: int  # All distances from this one on share the last bucket.
    start_token: int  # The decoder's first token.
    gated: bool  # Whether the MLPs have a gate.


class ModelShape(Struct, frozen=True, cache_hash=True):
    layer_specs: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # The size of a dense MLP, which `Shard.inner` is a slice of.
    max_positions: int
    norm_eps: float
    gate: str  # The activation function of the MLPs.
    tied_head: bool
    dtype: str | None  # The dtype of the stored weights, if config.json gives it.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0  # This is added to the stored gains of the norms.
    norms_after: bool = False  # Whether each block's result is normalized before it is added to the residual.
    overflows_float16: bool = False  # Whether the trained models' activations are too large for float16.
    draft_layers: int = 0  # Layers that are stored after the model's own, and not run.
    nested: bool = False  # Whether this is the text model within a larger one.
    quantization: Quantization | None = None
    pooler: PoolerShape | None = None
    encoder: EncoderShape | None = None

    @property
    def task(self) -> str:
        if not self.pooler:
            return "generate"
        return "rerank" if self.pooler.head else "embed"

    @property
    def has_encoder(self) -> bool:
        return bool(self.pooler or self.encoder)

    @property
    def usual_length(self) -> int:
        return self.pooler.usual_length if self.pooler else self.max_positions

    @property
    def embedding_size(self) -> int:
        assert self.pooler
        concatenated = self.hidden_size * len(self.pooler.modes)
        return min(concatenated, self.pooler.dimensions or concatenated)

    @property
    def logits(self) -> int:
        """The number of logits that a sampled token has."""
        return 0 if self.pooler else self.vocab_size

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def distinct_layers(self) -> list[LayerSpec]:
        return list(dict.fromkeys(self.layer_specs))

    @property
    def layer_norms(self) -> tuple[str, ...]:
        """The names of a decoder layer's norms, in the order in which they are applied."""
        names = ("input_layernorm", "post_attention_layernorm")
        if self.norms_after:
            return *names, "pre_feedforward_layernorm", "post_feedforward_layernorm"
        return names

    def in_float32(self, tensor: SmallTensor) -> bool:
        """Gains with an offset are held in float32, where adding the offset loses nothing."""
        if tensor.dtype == "norm":
            return self.norm_offset != 0
        return tensor.dtype == "float32"

    @property
    def pages(self) -> PageSpec:
        """The first paged layer's. Every model has one, and the others differ only in their window and their RoPE."""
        return next(pages for layer in self.layer_specs if (pages := layer.attention.pages))

    @property
    def heads(self) -> int:
        return self.pages.heads

    @property
    def kv_heads(self) -> int:
        return self.pages.kv_heads

    @property
    def head_dim(self) -> int:
        return self.pages.head_dim

    @property
    def cached_sizes(self) -> tuple[int, int]:
        return self.pages.cached_sizes

    def paged_layers(self, layers: range | None = None) -> dict[int, PageSpec]:
        """Those of `layers` that have pages, or by default those of the whole model."""
        pages = {spec: spec.attention.pages for spec in self.distinct_layers}
        numbers = range(self.layers) if layers is None else layers
        return {layer: found for layer in numbers if (found := pages[self.layer_specs[layer]])}

    def ropes(self, layers: range | None = None) -> set[RopeShape]:
        return {pages.rope for pages in set(self.paged_layers(layers).values())}

    @property
    def recurrent_layers(self) -> frozenset[int]:
        return frozenset(i for i, layer in enumerate(self.layer_specs) if layer.attention.recurrent_heads)

    @property
    def recurrent_heads(self) -> int:
        return max(layer.attention.recurrent_heads for layer in self.distinct_layers)

    def state_tensors(self, shard: Shard) -> list[StateTensor]:
        """What one request keeps in each recurrent layer. It is empty for a model without such layers."""
        for layer in self.distinct_layers:
            if tensors := layer.attention.state_tensors(shard):
                return tensors
        return []

    @property
    def experts(self) -> MoESpec | None:
        """The spec that all MoE layers share. Expert parallelism is planned from it."""
        blocks = (layer.feed_forward for layer in self.layer_specs)
        return next((block for block in blocks if isinstance(block, MoESpec)), None)

    def without_experts(self) -> "ModelShape":
        """The same model with a dense MLP in every layer."""
        mlp = MLPSpec(self.hidden_size, self.intermediate_size)
        return replace(self, layer_specs=tuple(replace(layer, feed_forward=mlp) for layer in self.layer_specs))

    @property
    def whole(self) -> Shard:
        """The shard of a rank that holds all of the model."""
        experts = self.experts
        shared = experts.shared if experts else None
        all_experts = range(experts.count if experts else 0)
        return Shard(
            layers=range(self.layers),
            heads=range(self.heads),
            kv_heads=range(self.kv_heads),
            key_heads=range(self.recurrent_heads),
            inner=range(self.intermediate_size),
            vocabulary=range(self.vocab_size),
            vocabulary_slots=self.vocab_size,
            routed=all_experts,
            experts=all_experts,
            expert_inner=range(experts.intermediate_size if experts else 0),
            shared_inner=range(shared.intermediate_size if shared else 0),
            first=True,
            last=True,
        )
