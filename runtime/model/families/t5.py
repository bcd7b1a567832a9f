"""T5, and also T5 1.1 and Flan-T5, which have gated MLPs and a head of their own."""

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size, require
from hocket.runtime.model.families.reading import activation_of
from hocket.runtime.model.kinds.encoder_decoder import EncoderDecoderKind
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.gqa import GQASpec
from hocket.runtime.model.specs.mlp import MLPSpec
from hocket.runtime.model.specs.protocols import LayerSpec
from hocket.runtime.model.specs.rope import NO_ROPE

POSITIONS = 16384  # T5 knows only the distances between tokens, so it has no limit of its own.


def t5(config: ConfigFile) -> ModelShape:
    require(config, is_encoder_decoder=True)
    hidden_size = config.get("d_model", Size)
    heads = config.get("num_heads", Count)
    head_dim = config.get("d_kv", Size, 64)
    vocab_size = config.get("vocab_size", Size)
    mlp_kind = config.get("feed_forward_proj", str, "relu")
    default_activation = "gelu_new" if mlp_kind == "gated-gelu" else mlp_kind.removeprefix("gated-")
    activation = config.get("dense_act_fn", str, default_activation)
    tied_head = config.get("scale_decoder_outputs|tie_word_embeddings", bool, True)
    kind = EncoderDecoderKind(
        encoder_layers=config.get("num_layers", Count),
        buckets=config.get("relative_attention_num_buckets", Count, 32),
        max_distance=config.get("relative_attention_max_distance", Count, 128),
        start_token=config.get("decoder_start_token_id|pad_token_id", int, 0),
        gated=config.get("is_gated_act", bool, mlp_kind.startswith("gated-")),
    )
    if head_dim > 256:
        raise ConfigError(f"{config.name}: the head size must be at most 256, not {head_dim}.")
    if kind.gated and activation == "relu":
        raise ConfigError(f"{config.name}: gated-relu is not supported.")
    if not 4 <= kind.buckets < 2 * kind.max_distance:
        raise ConfigError(f"{config.name}: the relative_attention settings do not fit each other.")
    if not 0 <= kind.start_token < vocab_size:
        raise ConfigError(f"{config.name}: decoder_start_token_id is outside the vocabulary.")

    intermediate_size = config.get("d_ff", Size)
    layer = LayerSpec(
        attention=GQASpec(hidden_size, heads=heads, kv_heads=heads, head_dim=head_dim, scale=1.0, rope=NO_ROPE),
        feed_forward=MLPSpec(hidden_size, intermediate_size),
    )
    return ModelShape(
        kind=kind,
        layer_specs=(layer,) * config.get("num_decoder_layers|num_layers", Count),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        max_positions=POSITIONS,
        norm_eps=config.get("layer_norm_epsilon", Positive, 1e-6),
        gate=activation_of(config, activation),
        tied_head=tied_head,
        dtype=None,  # Its hidden states outgrow float16, so it runs in bfloat16.
        logit_scale=hidden_size**-0.5 if tied_head else 1.0,
    )
