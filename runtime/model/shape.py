"""A model as plain data: all that the planner and the workers need to know, whatever its family."""

from msgspec import Struct

from hocket.runtime.model.quantization.resolved import Quantization


class RopeShape(Struct, frozen=True):
    """Channel pair i turns by `position * theta ** (-2i / size) * slowdowns[i]`. Channels beyond `size` stay."""

    theta: float
    slowdowns: tuple[float, ...]
    gain: float = 1.0  # multiplies queries and keys
    max_distance: int = 0  # the context that the scaling is meant for, if it names one

    @property
    def size(self) -> int:
        return 2 * len(self.slowdowns)


NO_ROPE = RopeShape(1.0, ())


class PoolerShape(Struct, frozen=True):
    """The model only encodes: a text becomes one vector, or with a head a pair of texts becomes one score."""

    usual_length: int  # the most tokens that the checkpoint means a text to have
    token_types: int
    padding: int | None  # if positions start after this id
    head: tuple[str, str] | None  # the layers that score the first token, before and after a tanh
    modes: tuple[str, ...] = ("mean",)  # whose vectors are joined
    normalize: bool = False
    sigmoid: bool = False  # of the score
    lowercase: bool = False
    prompt: str = ""  # before every text
    dimensions: int | None = None  # if only the first so many of a vector are kept

    @property
    def first_position(self) -> int:
        return 0 if self.padding is None else self.padding + 1


class EncoderShape(Struct, frozen=True):
    """Layers of the decoder's sizes that read the prompt. The decoder attends to their result."""

    layers: int
    buckets: int  # of distances, each with a bias for every head
    max_distance: int  # the distance from which on all share the last
    start_token: int  # the decoder's first
    gated: bool  # whether the MLPs are


class MLAShape(Struct, frozen=True):
    """All heads' keys and values are made from one cached vector. Beside it is cached the part of a key that turns."""

    rank: int
    query_rank: int | None  # if queries pass through a narrow vector too
    value_size: int
    interleaved: bool  # whether neighbouring channels turn together


class GatedDeltaShape(Struct, frozen=True):
    """Layers that fold each token into a state of fixed size, in place of attending to a cache."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_kernel_size: int  # of the convolution
    interleaved: bool  # whether the projections are stored as two, each ordered by key head

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of one key head: its query, its key and its values."""
        return 2 * self.key_size + self.group * self.value_size


class ExpertNames(Struct, frozen=True):
    """One way to spell a layer's experts. With "{}" each has its own tensors, and otherwise they are stacked.

    Without `up`, it follows the gate in one tensor.
    """

    router: str
    gate: str
    up: str | None
    down: str


class SharedExpert(Struct, frozen=True):
    """An MLP that every token passes, beside its experts."""

    name: str
    intermediate_size: int
    gated: bool = False  # by a sigmoid of the token


class ExpertsShape(Struct, frozen=True):
    count: int
    top_k: int
    intermediate_size: int
    normalize: bool
    layers: frozenset[int]
    spellings: tuple[ExpertNames, ...]
    scale: float = 1.0
    sigmoid: bool = False  # in place of softmax, with a bias that sways the choice and not the weights
    groups: int = 1
    top_groups: int = 1  # that a token's experts come from
    shared: SharedExpert | None = None
    bias: bool = False  # in the router and in the experts
    interleaved: bool = False  # stored as [experts, inputs, outputs], with each gate beside its up


class ModelShape(Struct, frozen=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one for each layer
    max_positions: int
    rope: RopeShape
    norm_eps: float
    gate: str
    tied_head: bool
    dtype: str | None  # of the stored weights, if config.json says
    attention_scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    local_rope: RopeShape | None = None  # for layers with a window, if it is another
    sinks: bool = False  # a score for each head that takes part in the softmax, and has no value
    gated_attention: bool = False  # by a sigmoid of what follows each query
    norm_offset: float = 0.0  # added to the stored gains
    norms_after: bool = False  # whether a block's result is normalized before it is added
    latent: MLAShape | None = None
    delta: GatedDeltaShape | None = None
    experts: ExpertsShape | None = None
    overflows_float16: bool = False  # whether the trained models' activations do
    draft_layers: int = 0  # stored after the model's own, and not run
    nested: bool = False  # whether it is the text model of a larger one
    quantization: Quantization | None = None
    pooler: PoolerShape | None = None
    encoder: EncoderShape | None = None

    @property
    def task(self) -> str:
        return ("rerank" if self.pooler.head else "embed") if self.pooler else "generate"

    @property
    def has_encoder(self) -> bool:
        return bool(self.pooler or self.encoder)

    @property
    def usual_length(self) -> int:
        return self.pooler.usual_length if self.pooler else self.max_positions

    @property
    def embedding_size(self) -> int:
        assert self.pooler
        joined = self.hidden_size * len(self.pooler.modes)
        return min(joined, self.pooler.dimensions or joined)

    @property
    def logits(self) -> int:
        return 0 if self.pooler else self.vocab_size

    @property
    def layers(self) -> int:
        return len(self.windows)

    def rope_of(self, layer: int) -> RopeShape:
        return self.local_rope if self.local_rope and self.windows[layer] else self.rope

    @property
    def value_size(self) -> int:
        return self.latent.value_size if self.latent else self.head_dim

    @property
    def cached_sizes(self) -> tuple[int, int]:
        """Of a cached head's two sides."""
        return (self.latent.rank, self.rope.size) if self.latent else (self.head_dim, self.head_dim)

    @property
    def recurrent_layers(self) -> frozenset[int]:
        return self.delta.layers if self.delta else frozenset()
