"""Published models' shapes."""

QWEN3_30B = dict(
    architectures=["Qwen3MoeForCausalLM"], vocab_size=151936, hidden_size=2048, intermediate_size=6144, head_dim=128,
    num_attention_heads=32, num_key_value_heads=4, num_hidden_layers=48, max_position_embeddings=40960, rope_theta=1e6,
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
)  # fmt: skip
QWEN3_235B = QWEN3_30B | dict(
    hidden_size=4096, intermediate_size=12288, num_attention_heads=64, num_hidden_layers=94, moe_intermediate_size=1536,
)  # fmt: skip
QWEN3_8B = dict(
    architectures=["Qwen3ForCausalLM"], vocab_size=151936, hidden_size=4096, intermediate_size=12288, head_dim=128,
    num_attention_heads=32, num_key_value_heads=8, num_hidden_layers=36, max_position_embeddings=40960, rope_theta=1e6,
)  # fmt: skip
QWEN3_06B = QWEN3_8B | dict(
    hidden_size=1024, intermediate_size=3072, num_attention_heads=16, num_hidden_layers=28, tie_word_embeddings=True,
)  # fmt: skip
LLAMA_405B = dict(
    architectures=["LlamaForCausalLM"], vocab_size=128256, hidden_size=16384, intermediate_size=53248,
    num_attention_heads=128, num_key_value_heads=8, num_hidden_layers=126, max_position_embeddings=131072,
    rope_theta=5e5,
)  # fmt: skip
_YARN = dict(type="yarn", factor=40, original_max_position_embeddings=4096, mscale=1.0, mscale_all_dim=1.0)
FP8_BLOCKS = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
DEEPSEEK_V2_LITE = dict(
    architectures=["DeepseekV2ForCausalLM"], vocab_size=102400, hidden_size=2048, intermediate_size=10944,
    num_attention_heads=16, num_hidden_layers=27, max_position_embeddings=163840, rope_theta=1e4, q_lora_rank=None,
    kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, first_k_dense_replace=1,
    n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408, routed_scaling_factor=1,
    rope_scaling=_YARN | dict(mscale=0.707, mscale_all_dim=0.707),
)  # fmt: skip
DEEPSEEK_V3 = DEEPSEEK_V2_LITE | dict(
    architectures=["DeepseekV3ForCausalLM"], vocab_size=129280, hidden_size=7168, intermediate_size=18432,
    num_attention_heads=128, num_hidden_layers=61, q_lora_rank=1536, first_k_dense_replace=3, n_routed_experts=256,
    n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048, routed_scaling_factor=2.5, n_group=8,
    topk_group=4, rope_scaling=_YARN, quantization_config=FP8_BLOCKS,
)  # fmt: skip
GPT_OSS_20B = dict(
    architectures=["GptOssForCausalLM"], vocab_size=201088, hidden_size=2880, intermediate_size=2880, head_dim=64,
    num_attention_heads=64, num_key_value_heads=8, num_hidden_layers=24, max_position_embeddings=131072,
    num_local_experts=32, num_experts_per_tok=4, sliding_window=128, rope_theta=150000,
    rope_scaling=dict(rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False),
    quantization_config=dict(quant_method="mxfp4"),
)  # fmt: skip
GLM_45 = dict(
    architectures=["Glm4MoeForCausalLM"], vocab_size=151552, hidden_size=5120, intermediate_size=12288, head_dim=128,
    num_attention_heads=96, num_key_value_heads=8, num_hidden_layers=92, max_position_embeddings=131072, rope_theta=1e6,
    attention_bias=True, use_qk_norm=True, first_k_dense_replace=3, n_routed_experts=160, n_shared_experts=1,
    num_experts_per_tok=8, moe_intermediate_size=1536, routed_scaling_factor=2.5, n_group=1, topk_group=1,
)  # fmt: skip
GEMMA3_1B = dict(
    architectures=["Gemma3ForCausalLM"], vocab_size=262144, hidden_size=1152, intermediate_size=6912, head_dim=256,
    num_attention_heads=4, num_key_value_heads=1, num_hidden_layers=26, max_position_embeddings=32768,
    sliding_window=512,
)  # fmt: skip
QWEN35_4B = dict(
    architectures=["Qwen3_5ForCausalLM"], vocab_size=248320, hidden_size=2560, intermediate_size=9216, head_dim=256,
    num_attention_heads=16, num_key_value_heads=4, num_hidden_layers=32, max_position_embeddings=262144, rope_theta=1e7,
    linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128,
    linear_conv_kernel_dim=4, tie_word_embeddings=True,
)  # fmt: skip
QWEN35_35B = QWEN35_4B | dict(
    architectures=["Qwen3_5MoeForCausalLM"], hidden_size=2048, num_key_value_heads=2, num_hidden_layers=40,
    num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    tie_word_embeddings=False,
)  # fmt: skip
QWEN3_NEXT = QWEN35_35B | dict(
    architectures=["Qwen3NextForCausalLM"], vocab_size=151936, num_hidden_layers=48, num_experts=512,
    num_experts_per_tok=10,
)  # fmt: skip


BERT_BASE = dict(
    architectures=["BertModel"], vocab_size=30522, hidden_size=768, intermediate_size=3072, num_attention_heads=12,
    num_hidden_layers=12, max_position_embeddings=512,
)  # fmt: skip
T5_BASE = dict(
    architectures=["T5ForConditionalGeneration"], vocab_size=32128, d_model=768, d_ff=3072, num_heads=12, num_layers=12,
)  # fmt: skip


def two_layers(config):
    """One of each kind that the model has, and a small head of its own: a tied one is sure of every token."""
    kinds = dict(first_k_dense_replace=1, full_attention_interval=2, sliding_window_pattern=2)
    return config | kinds | dict(num_hidden_layers=2, vocab_size=4096, tie_word_embeddings=False)
