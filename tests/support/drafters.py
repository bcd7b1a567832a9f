"""Tiny targets with EAGLE-3 and MTP drafters whose drafts are often accepted, and often rejected.

Each target has a large embedding, so that its next token depends mostly on the last one. Each drafter passes that
embedding on to the same head. The random layers of both make them disagree. The writers return the target's folder and
a `speculative_config`.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import VOCABULARY, write_tiny

# Embeddings are this large, beside what a family's random layers add.
_EMBEDDING_STD = {"qwen3_next": 45, "qwen3_5_text": 45, "qwen3_5_moe_text": 45}
_USUAL_EMBEDDING_STD = 10


def write_mtp(folder, family, **changes):
    """A checkpoint with an MTP layer under the names that the family publishes. Its weights mimic one of the layers."""
    is_qwen = family.startswith("qwen")
    write_tiny(folder, family, **changes)
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    hidden_size = config["hidden_size"]
    generator = torch.Generator().manual_seed(2)

    def random(*shape, mean=0.0, std=0.15):
        return torch.empty(shape).normal_(mean, std, generator=generator)

    if is_qwen:
        layer, mimicked = "mtp.layers.0.", config["layer_types"].index("full_attention")
        names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        config["mtp_num_hidden_layers"] = 1
    else:
        layer, mimicked = f"model.layers.{config['num_hidden_layers']}.", config["num_hidden_layers"] - 1
        names = [layer + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        config["num_nextn_predict_layers"] = 1
    embedding_norm, state_norm, projection, final_norm = (f"{name}.weight" for name in names)
    for name, tensor in list(tensors.items()):
        _, found, within_layer = name.partition(f".layers.{mimicked}.")
        if found:
            tensors[layer + within_layer] = random(*tensor.shape, mean=tensor.mean(), std=tensor.std())
    tensors[state_norm] = random(hidden_size, mean=1, std=0.3)
    tensors[projection] = random(hidden_size, 2 * hidden_size)

    embedding = _named(tensors, "embed_tokens.weight")
    std = _EMBEDDING_STD.get(family, _USUAL_EMBEDDING_STD)
    embedding *= std / embedding.std()
    tensors[embedding_norm] = random(hidden_size, mean=0 if is_qwen else 1, std=0.02)  # Qwen adds 1 to its gains.
    tensors[projection][:, :hidden_size] = std * torch.eye(hidden_size)
    tensors[final_norm] = _named(tensors, "model.norm.weight") + random(hidden_size, std=0.02)
    if not is_qwen:
        tensors[f"{layer}embed_tokens.weight"] = embedding.clone()
        tensors[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder, dict(method="mtp")


def write_eagle3(folder, family="qwen3", **changes):
    """The drafter is in its authors' format. It lacks every tenth token, and has no embedding of its own."""
    target = write_tiny(folder / "target", family, **changes)
    target_tensors = load_file(target / "model.safetensors")
    embedding = _named(target_tensors, "embed_tokens.weight")
    embedding *= _EMBEDDING_STD.get(family, _USUAL_EMBEDDING_STD) / embedding.std()
    save_file(target_tensors, target / "model.safetensors", {"format": "pt"})

    hidden_size = embedding.shape[1]
    generator = torch.Generator().manual_seed(2)

    def random(*shape):
        return torch.empty(shape).normal_(0, 0.05, generator=generator)

    # Queries, keys and values are all the embedding, so a token attends mostly to itself.
    only_embedding = torch.eye(hidden_size, 2 * hidden_size)
    token_ids = torch.tensor([token for token in range(VOCABULARY) if token % 10 != 9])
    gain_offset = 1 if family in _EMBEDDING_STD else 0
    tensors = {
        "fc.weight": random(hidden_size, 3 * hidden_size),
        "midlayer.input_layernorm.weight": torch.ones(hidden_size),
        "midlayer.hidden_norm.weight": torch.ones(hidden_size),
        "midlayer.post_attention_layernorm.weight": torch.ones(hidden_size),
        "midlayer.self_attn.q_proj.weight": 4 * only_embedding,
        "midlayer.self_attn.k_proj.weight": only_embedding.clone(),
        "midlayer.self_attn.v_proj.weight": only_embedding.clone(),
        "midlayer.self_attn.o_proj.weight": 10 * torch.eye(hidden_size),
        "midlayer.mlp.gate_proj.weight": random(96, hidden_size),
        "midlayer.mlp.up_proj.weight": random(96, hidden_size),
        "midlayer.mlp.down_proj.weight": random(hidden_size, 96),
        "norm.weight": _named(target_tensors, "model.norm.weight") + gain_offset,
        "lm_head.weight": target_tensors.get("lm_head.weight", embedding)[token_ids],
        "d2t": token_ids - torch.arange(len(token_ids)),
        "t2d": torch.isin(torch.arange(VOCABULARY), token_ids),
    }
    config = dict(
        architectures=["LlamaForCausalLMEagle3"], model_type="llama", hidden_size=hidden_size, intermediate_size=96,
        num_attention_heads=4, num_key_value_heads=4, num_hidden_layers=1, max_position_embeddings=512,
        vocab_size=VOCABULARY, draft_vocab_size=len(token_ids), norm_before_residual=True,
        eagle_config=dict(eagle_aux_hidden_state_layer_ids=[0, 1, 2]),
    )  # fmt: skip
    drafter = folder / "drafter"
    drafter.mkdir()
    save_file(tensors, drafter / "model.safetensors", {"format": "pt"})
    (drafter / "config.json").write_text(json.dumps(config))
    return target, dict(method="eagle3", model=str(drafter))


def _named(tensors, suffix):
    """The one tensor with that name, whether or not the text model is nested."""
    (tensor,) = (tensor for name, tensor in tensors.items() if name.endswith(suffix))
    return tensor
