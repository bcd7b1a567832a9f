"""A model as plain data: all that the planner and the workers need to know, whatever its family.

A model is a list of layer specs, and the few settings that all layers share. The kinds of layer are in specs/, and the
kinds of whole model are in kinds/.
"""

from collections.abc import Iterator
from typing import ClassVar, Protocol, runtime_checkable

from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.quantization.resolved import Quantization
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.mlp import MLPSpec
from hocket.runtime.model.specs.moe import MoESpec
from hocket.runtime.model.specs.protocols import KernelChoices, LayerSpec, PageSpec, StateTensor
from hocket.runtime.model.specs.rope import RopeShape
from hocket.runtime.model.specs.tensors import SmallTensor


@runtime_checkable  # msgspec checks the kinds that it decodes.
class ModelKind(Protocol):
    """What a decoder, a pooling model and an encoder-decoder each answer, so that the planner never tests for them.

    A kind is a frozen, tagged msgspec Struct of the settings that only such models have.
    """

    has_encoder: ClassVar[bool]  # Whether a token's state may depend on the tokens after it.
    has_kv_cache: ClassVar[bool]  # Without one, each text must be read in a single step.
    splits_vocabulary: ClassVar[bool]  # Whether the tp ranks each hold a slice of the embedding.
    defers_all_reduce: ClassVar[bool]  # Whether its all-reduce can be fused with the next norm, or overlapped.
    graphs_every_step: ClassVar[bool]  # Whether even its longest steps replay from CUDA graphs.
    is_causal: ClassVar[bool | None]  # The value that config.json may give this key, or None if it may give none.
    embedding_module: ClassVar[str]  # The name of the embedding in a checkpoint.

    @property
    def task(self) -> str:
        """One of "generate", "embed" and "rerank"."""

    @property
    def usual_length(self) -> int | None:
        """The most tokens that the checkpoint means a request to have, or None if that is `max_positions`."""

    @property
    def decoder_start_ids(self) -> tuple[int, ...]:
        """The tokens that start an answer. It is empty unless an encoder reads the prompt for a decoder."""

    def held_weights(self, shape: "ModelShape", shard: Shard) -> Iterator[HeldWeight]:
        """All the weights that a rank holds."""

    def kernels(self, shape: "ModelShape", all_to_all: bool) -> KernelChoices:
        """All kernels but the matrix products. `all_to_all` is whether tokens travel between dp ranks."""


class ModelShape(Struct, frozen=True, cache_hash=True):
    kind: ModelKind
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
    draft_layers: int = 0  # MTP layers that are stored after the model's own. Only a drafter runs them.
    nested: bool = False  # Whether this is the text model within a larger one.
    quantization: Quantization | None = None
    # For a drafter, whose files have other names than a decoder's: each prefix in the files, and the prefix that layers
    # ask for in its place. The first match counts. A tensor is left out if it has no match, or its match has None.
    stored_prefixes: tuple[tuple[str, str | None], ...] = ()

    @property
    def task(self) -> str:
        return self.kind.task

    @property
    def has_encoder(self) -> bool:
        return self.kind.has_encoder

    @property
    def usual_length(self) -> int:
        return self.kind.usual_length or self.max_positions

    @property
    def logits(self) -> int:
        """The number of logits that a sampled token has."""
        return self.vocab_size if self.task == "generate" else 0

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
