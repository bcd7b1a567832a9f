"""Published models' shapes."""

QWEN3_30B = dict(
    architectures=["Qwen3MoeForCausalLM"], vocab_size=151936, hidden_size=2048, intermediate_size=6144, head_dim=128,
    num_attention_heads=32, num_key_value_heads=4, num_hidden_layers=48, max_position_embeddings=40960, rope_theta=1e6,
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
)  # fmt: skip
