"""Tiny random checkpoints, written by transformers."""

import copy
import functools
import json
import shutil

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY, BOS, EOS = 1003, 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'judge' %}{{ raise_exception('no judges') }}{% endif %}"
    "{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ name or 'assistant' }}:{% endif %}"
)
_GROUPED = dict(
    n_routed_experts=12, num_experts_per_tok=3, n_group=3, topk_group=2, moe_intermediate_size=40,
    first_k_dense_replace=1, routed_scaling_factor=1.7,
)  # fmt: skip
_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128, mscale=0.9, mscale_all_dim=0.7)
_LATENT = _GROUPED | dict(
    num_key_value_heads=4, kv_lora_rank=40, qk_nope_head_dim=24, qk_rope_head_dim=8, v_head_dim=20,
    rope_parameters=_YARN | dict(rope_theta=1e4),
)  # fmt: skip
_HYBRID = dict(
    num_hidden_layers=3, layer_types=["linear_attention", "full_attention", "linear_attention"], head_dim=32,
    linear_num_key_heads=3, linear_num_value_heads=6, linear_key_head_dim=16, linear_value_head_dim=20,
)  # fmt: skip
_SPARSE = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=40, shared_expert_intermediate_size=24)
FAMILIES = {
    "llama": dict(hidden_size=72, num_attention_heads=9, num_key_value_heads=3, attention_bias=True, mlp_bias=True),
    "mistral": dict(sliding_window=21, head_dim=24),
    "qwen2": dict(use_sliding_window=True, sliding_window=21, max_window_layers=1, tie_word_embeddings=True),
    "qwen3": dict(head_dim=32),
    "qwen3_moe": dict(
        num_hidden_layers=3, num_experts=6, num_experts_per_tok=3, moe_intermediate_size=40, mlp_only_layers=[1]
    ),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "granitemoe": dict(
        num_local_experts=5,
        num_experts_per_tok=2,
        tie_word_embeddings=True,
        attention_multiplier=0.2,
        embedding_multiplier=0.7,
        residual_multiplier=0.6,
        logits_scaling=0.8,
    ),
    "deepseek_v2": _LATENT | dict(q_lora_rank=None, n_shared_experts=2, topk_method="group_limited_greedy"),
    "deepseek_v3": _LATENT | dict(q_lora_rank=48),
    "glm4_moe": _GROUPED | dict(head_dim=24, attention_bias=True, use_qk_norm=True, n_group=1, topk_group=1),
    "gpt_oss": dict(head_dim=16, num_local_experts=5, num_experts_per_tok=2, sliding_window=21),
    "gemma3_text": dict(
        head_dim=32,
        sliding_window=21,
        query_pre_attn_scalar=20,
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters=dict(
            full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e5),
            sliding_attention=dict(rope_type="default", rope_theta=500.0),
        ),
    ),
    "qwen3_next": _HYBRID | _SPARSE | dict(mlp_only_layers=[1]),
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SPARSE,
}
BEYOND_PLAIN = list(FAMILIES)[list(FAMILIES).index("deepseek_v2") :]


def byte_level_tokenizer():
    """Every id of the tiny vocabulary is a token: the bytes, and merges of letters."""
    generator = torch.Generator().manual_seed(0)
    words = ["".join(chr(97 + c) for c in word) for word in torch.randint(12, (3000, 4), generator=generator).tolist()]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(words)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def tiny_config(family, **changes):
    settings = dict(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=136,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    return AutoConfig.for_model(family, **copy.deepcopy(settings | FAMILIES[family] | changes))


def tiny_model(family, **changes):
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    with torch.no_grad():  # Large enough that every weight, bias and gain changes the answer.
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.3 if parameter.ndim == 1 else 0.15)
            if family == "gpt_oss" and "gate_up_proj_bias" in name:  # so that some meet the clamp
                parameter *= 15
            if "A_log" in name:  # so that a state lasts
                parameter -= 3
        for name, buffer in model.named_buffers():
            if "correction_bias" in name:
                buffer.normal_(0, 0.3)
    return model


@functools.cache
def _tokenizer_to_save():
    """It is trained once. Tests that change a tokenizer make their own."""
    return byte_level_tokenizer()


def write_tiny(folder, family, save=(), **changes):
    tiny_model(family, **changes).save_pretrained(folder, **dict(save))
    _tokenizer_to_save().save_pretrained(folder)
    return folder


def edited(source, folder, file="config.json", drop=(), **changes):
    """A copy of a checkpoint with one JSON file changed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    values = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({key: value for key, value in values.items() if key not in drop}))
    return folder
