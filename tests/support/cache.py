"""The cache's formats from their description, in plain torch, and transformers attending through them."""

import functools

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


def hadamard(size):
    return functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (size.bit_length() - 1)) / size**0.5


def rounded_heads(x, code, group):
    if "int" not in code:
        return x.to(torch.float8_e4m3fn).float() if code == "fp8" else x
    groups, most = x.unflatten(-1, (-1, group)), 2 ** int(code[3]) - 1
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / most).half().float()
    steps = ((groups - low) / step).clamp(max=most)
    errors = steps.mul(256).round() / 256 - steps.round()
    return (steps.round() * step + (low + errors.mean(-1, keepdim=True) * step).half()).flatten(-2)


def logprobs_through(folder, token_ids, codes, group, calibration=None):
    """`codes` has a pair for each layer. With the ids of a `calibration`, keys are centred and rotated."""
    frames = {}

    def attend(module, q, k, v, *rest, **settings):
        layer = module.layer_idx
        if calibration:
            if layer not in frames:
                angles = model.model.rotary_emb(k, torch.arange(model.config.max_position_embeddings)[None])
                queries = _mean(q, *angles).view(k.shape[1], -1, q.shape[3]).mean(1)
                frames[layer] = _mean(k, *angles), torch.stack([_towards_ones(query) for query in queries])
            mean, turn = frames[layer]
            q, k = q @ turn.repeat_interleave(q.shape[1] // k.shape[1], 0), (k - mean) @ turn
        k, v = (rounded_heads(x, code, group) for x, code in zip((k, v), codes[layer].split(), strict=True))
        return sdpa_attention_forward(module, q, k, v, *rest, **settings)

    AttentionInterface.register("rounded", attend)
    AttentionMaskInterface.register("rounded", sdpa_mask)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="rounded")
    with torch.no_grad():
        if calibration:
            model(torch.tensor([calibration]))
        return model(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def _towards_ones(x):
    """QR's orthogonal factor is Householder's reflection."""
    return torch.linalg.qr(x[:, None], "complete")[0] @ hadamard(len(x))


def _mean(x, cos, sin):
    unturned = _turn(x, cos[:, : x.shape[2]], -sin[:, : x.shape[2]])[:, :, 1:].mean(2, keepdim=True)
    return _turn(unturned, cos, sin).mean(2, keepdim=True)


def _turn(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin
