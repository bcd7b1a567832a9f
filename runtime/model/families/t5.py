"""T5, and its version 1.1 and Flan-T5, which have gates and a head of their own."""

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size, require
from hocket.runtime.model.families.reading import activation_of
from hocket.runtime.model.shape import NO_ROPE, EncoderShape, ModelShape

POSITIONS = 16384  # It knows only distances, so it has no limit of its own.


def t5(config: ConfigFile) -> ModelShape:
    require(config, is_encoder_decoder=True)
    hidden, heads, size = config.get("d_model", Size), config.get("num_heads", Count), config.get("d_kv", Size, 64)
    kind = config.get("feed_forward_proj", str, "relu")
    activation = config.get("dense_act_fn", str, "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    tied = config.get("scale_decoder_outputs|tie_word_embeddings", bool, True)
    encoder = EncoderShape(
        layers=config.get("num_layers", Count),
        buckets=config.get("relative_attention_num_buckets", Count, 32),
        max_distance=config.get("relative_attention_max_distance", Count, 128),
        start_token=config.get("decoder_start_token_id|pad_token_id", int, 0),
        gated=config.get("is_gated_act", bool, kind.startswith("gated-")),
    )
    vocabulary = config.get("vocab_size", Size)
    for wrong, problem in (
        (size > 256, f"the head size must be at most 256, not {size}"),
        (encoder.gated and activation == "relu", "gated-relu is not supported"),
        (not 4 <= encoder.buckets < 2 * encoder.max_distance, "the relative_attention settings do not fit each other"),
        (not 0 <= encoder.start_token < vocabulary, "decoder_start_token_id is outside the vocabulary"),
    ):
        if wrong:
            raise ConfigError(f"{config.name}: {problem}.")
    return ModelShape(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=config.get("d_ff", Size),
        heads=heads,
        kv_heads=heads,
        head_dim=size,
        windows=(None,) * config.get("num_decoder_layers|num_layers", Count),
        max_positions=POSITIONS,
        rope=NO_ROPE,
        norm_eps=config.get("layer_norm_epsilon", Positive, 1e-6),
        gate=activation_of(config, activation),
        tied_head=tied,
        dtype=None,  # Its states outgrow float16.
        attention_scale=1.0,
        logit_scale=hidden**-0.5 if tied else 1.0,
        encoder=encoder,
    )
