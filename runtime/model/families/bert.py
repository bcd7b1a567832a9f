"""BERT, and RoBERTa, whose positions start after the id of its padding."""

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size, require
from hocket.runtime.model.families.reading import activation_of, decoder
from hocket.runtime.model.shape import NO_ROPE, ModelShape, PoolerShape


def bert(config: ConfigFile) -> ModelShape:
    return _encoder(config, None, ("pooler.dense", "classifier"))


def roberta(config: ConfigFile) -> ModelShape:
    return _encoder(config, config.get("pad_token_id", int, 1), ("classifier.dense", "classifier.out_proj"))


def _encoder(config: ConfigFile, padding: int | None, head: tuple[str, str]) -> ModelShape:
    require(config, position_embedding_type="absolute", is_decoder=False)
    scores = config.get("architectures", list[str])[0].endswith("Classification")
    labels = len(config.get("id2label", dict, {})) or config.get("num_labels", Count, 2)
    if scores and labels != 1:
        raise ConfigError(f"{config.name} describes a classifier with {labels} labels, and a reranker has one.")
    shape = decoder(ConfigFile(config.name, config.values | {"hidden_act": None, "rope_theta": 1e4}))  # both unused
    positions = config.get("max_position_embeddings", Size) - (0 if padding is None else padding + 1)
    if not 0 < positions <= shape.max_positions:
        raise ConfigError(f"pad_token_id in {config.name} is {padding}, which leaves the model no positions.")
    return replace(
        shape,
        max_positions=positions,
        rope=NO_ROPE,
        tied_head=False,
        norm_eps=config.get("layer_norm_eps", Positive, 1e-12),
        gate=activation_of(config, config.get("hidden_act", str, "gelu")),
        dtype="bfloat16" if shape.dtype == "bfloat16" else "float16",  # Its finer steps bring vectors much nearer.
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        pooler=PoolerShape(positions, config.get("type_vocab_size", Count, 2), padding, head if scores else None),
    )
