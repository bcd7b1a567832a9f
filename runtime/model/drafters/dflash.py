"""The block drafters, DFlash and DSpark. They run in workers/drafters/dflash.py and dspark.py.

Both draft a whole block in one pass over the newest token and some mask tokens. For the text before the block, their
layers' keys and values are projected from the target's hidden states. DSpark also has a Markov head, which biases each
draft's logits by the token before it.
"""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Positive, absent, choice, require
from hocket.runtime.model.drafters.layers import checked_feature_layers, layer_config, read_layers, speculators_method
from hocket.runtime.model.drafters.spec import AFTER_FINAL_NORM
from hocket.runtime.model.drafters.vocabulary import DraftVocabulary, read_vocabulary
from hocket.runtime.model.families.reading import layers_of_type, with_gqa_settings, with_mlp_bias
from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices
from hocket.runtime.model.specs.tensors import Matrix, SmallTensor, replicated, row_parallel

BlockSize = Annotated[int, Meta(ge=2, le=16)]  # Decode attention takes up to 16 queries of a request.
Index = Annotated[int, Meta(ge=0, lt=2**31)]

_NATIVE_METHODS = {"DFlashDraftModel": "dflash", "Qwen3DSparkModel": "dspark"}
_MARKOV_PROJECTION = "markov_head.markov_w2"
_COLUMN_ALIGNMENT = 128  # No usual group of quantized weights is cut at a multiple of this.


class DFlashSpec(Struct, frozen=True, tag="dflash"):
    shape: ModelShape
    vocabulary: DraftVocabulary
    feature_layers: tuple[int, ...]
    feature_size: int  # The width of those layers' hidden states, side by side.
    block_size: int
    mask_token_id: int
    # A block starts with the newest token, its anchor. With this, each of its tokens predicts the one after it.
    # Otherwise each mask token predicts the token in its own place, and the anchor predicts nothing.
    sample_from_anchor: bool
    causal_layers: frozenset[int]  # In the other layers, the tokens of a block all see each other.

    method: ClassVar[str] = "dflash"
    reads_next_token: ClassVar[bool] = False
    runs_whole_steps: ClassVar[bool] = False

    @property
    def max_drafts(self) -> int:
        """How many drafts one block yields."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    def fc(self, shard: Shard) -> Matrix:
        """It projects the target's features to a hidden state. A rank has the same share of its inputs as of heads."""
        heads = self.shape.heads
        unit = _COLUMN_ALIGNMENT if self.feature_size >= _COLUMN_ALIGNMENT * heads else 1

        def first_column(head: int) -> int:
            return self.feature_size if head == heads else self.feature_size * head // heads // unit * unit

        columns = range(first_column(shard.heads.start), first_column(shard.heads.stop))
        return row_parallel("fc", self.shape.hidden_size, self.feature_size, columns)

    def context_matrices(self, shard: Shard) -> list[Matrix]:
        """Every layer's k_proj and v_proj. They are held a second time, so that one GEMM serves all layers."""
        matrices = []
        for number, layer in enumerate(self.shape.layer_specs):
            _, k_proj, v_proj, _ = layer.attention.matrices(shard)
            matrices += [matrix._replace(name=f"model.layers.{number}.{matrix.name}") for matrix in (k_proj, v_proj)]
        return matrices

    def held_weights(self, target: ModelShape, target_shard: Shard, shard: Shard) -> Iterator[HeldWeight]:
        yield from self.vocabulary.held_weights(self.shape, target, target_shard, shard)
        fc = self.fc(shard)
        yield HeldWeight("dense", None, outputs=fc.outputs, inputs=fc.inputs)
        yield HeldWeight("plain", None, outputs=1, inputs=self.shape.hidden_size)  # This is hidden_norm.
        quantization = self.shape.quantization
        for matrix in self.context_matrices(shard):
            scheme = quantization.scheme(matrix.name) if quantization else None
            yield HeldWeight("dense", scheme, outputs=matrix.outputs, inputs=matrix.inputs)
            if matrix.bias:
                yield HeldWeight("plain", None, outputs=matrix.outputs, inputs=1)

    def kernels(self, all_to_all: bool) -> KernelChoices:
        masks = {"write_masks": [KernelChoice("write_masks", "fills a block with mask tokens on the device")]}
        return self.shape.kind.kernels(self.shape, all_to_all) | self.vocabulary.kernels() | masks


class DSparkSpec(DFlashSpec, frozen=True, tag="dspark"):
    markov_rank: int
    target_vocab_size: int

    method: ClassVar[str] = "dspark"

    @property
    def markov_embedding(self) -> SmallTensor:
        """It has a row for each of the target's tokens."""
        return SmallTensor("markov_head.markov_w1.weight", (self.target_vocab_size, self.markov_rank))

    @property
    def markov_projection(self) -> Matrix:
        """Every rank holds all of it, so that the ranks gather logits once for a block, and not for each draft."""
        return replicated(_MARKOV_PROJECTION, self.shape.vocab_size, self.markov_rank)

    def held_weights(self, target: ModelShape, target_shard: Shard, shard: Shard) -> Iterator[HeldWeight]:
        yield from super().held_weights(target, target_shard, shard)
        yield HeldWeight("embedding", None, outputs=self.target_vocab_size, inputs=self.markov_rank)
        yield HeldWeight("head", None, outputs=self.shape.vocab_size, inputs=self.markov_rank)


def read_dflash(target: ModelShape, config: ConfigFile, tensor_names: Collection[str] | None) -> DFlashSpec:
    """Reads either method, in any of its formats. `tensor_names` are those in the drafter's files, if it has any."""
    method = _method(config)
    settings = _flattened(config)
    _refuse_unsupported(settings)
    block_size = settings.get("block_size", BlockSize)
    shape = _read_shape(target, config, settings)
    sliding_layers = _sliding_layers(shape, settings)

    if speculators_method(config):
        feature_layers = checked_feature_layers(target, config, settings.get("aux_hidden_state_layer_ids", list[int]))
        sliding_is_causal = not settings.get("sliding_window_non_causal", bool, False)
        causal_layers = sliding_layers if sliding_is_causal else frozenset()
        shape = _with_windows_from_anchor(shape, block_size)
    else:
        feature_layers = _native_feature_layers(target, settings)
        causal_layers = _native_causal_layers(shape, settings, sliding_layers)

    is_native_dspark = method == "dspark" and not speculators_method(config)
    spec = DFlashSpec(
        shape=shape,
        vocabulary=read_vocabulary(target, shape, tensor_names),
        feature_layers=feature_layers,
        feature_size=len(feature_layers) * target.hidden_size,
        block_size=block_size,
        mask_token_id=_mask_token_id(target, settings),
        sample_from_anchor=settings.get("sample_from_anchor", bool, is_native_dspark),
        causal_layers=causal_layers,
    )
    # DeepSeek publishes DFlash as a DSpark with a rank of 0.
    markov_rank = settings.get("markov_rank", Index) if method == "dspark" else 0
    if not markov_rank:
        return spec
    require(settings, markov_head_type="vanilla")
    return DSparkSpec(**asdict(spec), markov_rank=markov_rank, target_vocab_size=target.vocab_size)


def _method(config: ConfigFile) -> str:
    if speculators_method(config):
        method: str = choice(config, "speculators_model_type", ("dflash", "dspark"))
        return method
    architectures = choice(config, "architectures", tuple([name] for name in _NATIVE_METHODS))
    return _NATIVE_METHODS[architectures[0]]


def _flattened(config: ConfigFile) -> ConfigFile:
    """All settings at one level. Each format nests some of them."""
    nested = config.get("dflash_config", dict[str, Any], {})
    return ConfigFile(config.name, layer_config(config).values | config.values | nested)


def _refuse_unsupported(settings: ConfigFile) -> None:
    absent(settings, "final_logit_softcapping", "use_swa", "swa_window_size", "add_swa_attention_sink_bias")
    absent(settings, "dspark_draft_topk", "conv_kernel_size", "selector_rank")
    require(settings, use_aux_hidden_state=True, is_neox_style=True, attention_value_scale=1, logit_scale=1)


def _read_shape(target: ModelShape, config: ConfigFile, settings: ConfigFile) -> ModelShape:
    shape = read_layers(target, config, outside_layers=("fc", _MARKOV_PROJECTION))
    # The references build the same layers whatever model_type says, and rotate all of a head.
    shape = with_mlp_bias(with_gqa_settings(shape, qk_norm=True), False)
    if shape.pages.rope.size != shape.head_dim:
        raise ConfigError(f"partial_rotary_factor in {config.name} is not supported for a block drafter.")
    return replace(
        shape,
        embedding_scale=settings.get("input_embedding_scale", Positive, 1.0),
        logit_scale=settings.get("output_multiplier", Positive, 1.0),
    )


def _sliding_layers(shape: ModelShape, settings: ConfigFile) -> frozenset[int]:
    listed = layers_of_type(settings, "sliding_attention", default=())
    if any(not shape.paged_layers()[layer].window for layer in listed):
        raise ConfigError(
            f"layer_types in {settings.name} holds 'sliding_attention', which needs sliding_window and "
            "use_sliding_window."
        )
    if settings.get("use_sliding_window", bool, False) and not settings.values.get("layer_types"):
        raise ConfigError(f"use_sliding_window in {settings.name} needs layer_types, to say which layers slide.")
    return listed


def _with_windows_from_anchor(shape: ModelShape, block_size: int) -> ModelShape:
    """`speculators` counts a window back from the anchor, and attention counts it back from each query.

    This window is exact for the block's last token. Once the text is longer than the window, an earlier token of the
    block sees a few old keys more than it did in training.
    """
    for layer, pages in shape.paged_layers().items():
        if pages.window:
            shape = with_gqa_settings(shape, [layer], window=pages.window + block_size)
    return shape


def _native_feature_layers(target: ModelShape, settings: ConfigFile) -> tuple[int, ...]:
    """The native formats name the layers whose output they read. The last layer's has had the final norm."""
    trained_layers = settings.get("num_target_layers", int, target.layers)
    if trained_layers != target.layers:
        raise ConfigError(
            f"{settings.name} describes a drafter for a model of {trained_layers} layers, and this one has "
            f"{target.layers}. Use a drafter that was trained for this model."
        )
    next_layers = [layer + 1 for layer in settings.get("target_layer_ids", list[int])]
    checked = checked_feature_layers(target, settings, next_layers)
    return tuple(AFTER_FINAL_NORM if layer == target.layers else layer for layer in checked)


def _native_causal_layers(shape: ModelShape, settings: ConfigFile, sliding_layers: frozenset[int]) -> frozenset[int]:
    is_causal = settings.get("is_causal|causal", bool, None)
    if is_causal is None:
        return sliding_layers
    return frozenset(range(shape.layers) if is_causal else ())


def _mask_token_id(target: ModelShape, settings: ConfigFile) -> int:
    token_id: int = settings.get("mask_token_id", Index)
    if token_id >= target.vocab_size:
        raise ConfigError(
            f"mask_token_id in {settings.name} is {token_id}, and the model's vocabulary has only "
            f"{target.vocab_size} tokens. Use a drafter that was trained for this model."
        )
    return token_id
