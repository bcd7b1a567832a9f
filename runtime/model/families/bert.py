"""BERT, and RoBERTa, whose positions start after the id of its padding token."""

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size, require
from hocket.runtime.model.families.reading import (
    activation_of,
    plain_decoder,
    with_gqa_settings,
    with_mlp_bias,
    with_overrides,
)
from hocket.runtime.model.kinds.pooling import PoolingKind
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.rope import NO_ROPE


def bert(config: ConfigFile) -> ModelShape:
    return _encoder(config, padding=None, head=("pooler.dense", "classifier"))


def roberta(config: ConfigFile) -> ModelShape:
    padding = config.get("pad_token_id", int, 1)
    return _encoder(config, padding=padding, head=("classifier.dense", "classifier.out_proj"))


def _encoder(config: ConfigFile, padding: int | None, head: tuple[str, str]) -> ModelShape:
    require(config, position_embedding_type="absolute", is_decoder=False)
    is_reranker = config.get("architectures", list[str])[0].endswith("Classification")
    labels = len(config.get("id2label", dict, {})) or config.get("num_labels", Count, 2)
    if is_reranker and labels != 1:
        raise ConfigError(f"{config.name} describes a classifier with {labels} labels, and a reranker has one.")

    # The sizes have the same keys as a decoder's. Its activation and its RoPE are replaced below.
    shape = plain_decoder(with_overrides(config, hidden_act=None, rope_theta=1e4))
    shape = with_gqa_settings(shape, rope=NO_ROPE, qkv_bias=True, out_bias=True)
    shape = with_mlp_bias(shape, True)
    first_position = 0 if padding is None else padding + 1
    positions = config.get("max_position_embeddings", Size) - first_position
    if not 0 < positions <= shape.max_positions:
        raise ConfigError(f"pad_token_id in {config.name} is {padding}, which leaves the model no positions.")
    kind = PoolingKind(
        usual_length=positions,
        token_types=config.get("type_vocab_size", Count, 2),
        padding=padding,
        head=head if is_reranker else None,
    )
    return replace(
        shape,
        kind=kind,
        max_positions=positions,
        tied_head=False,
        norm_eps=config.get("layer_norm_eps", Positive, 1e-12),
        gate=activation_of(config, config.get("hidden_act", str, "gelu")),
        # Of the two 16-bit types, float16 gives vectors that are much nearer to those of float32.
        dtype="bfloat16" if shape.dtype == "bfloat16" else "float16",
    )
