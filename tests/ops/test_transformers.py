import copy

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoModelForCausalLM

from hocket.ops import register_with_transformers
from support.tensors import DEVICE

SMALL = dict(vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3)
DECODER = SMALL | dict(intermediate_size=32, num_key_value_heads=1, head_dim=16, pad_token_id=0, eos_token_id=None)
DECODERS = dict(
    llama=DECODER,
    gemma2=DECODER | dict(sliding_window=4, attn_logit_softcapping=1.0),
    gpt_oss=DECODER | dict(sliding_window=4, num_local_experts=2, num_experts_per_tok=1),
    bloom=SMALL | dict(eos_token_id=None),  # which attends by itself, and takes only the mask
)


def both_models(kind, family, settings):
    register_with_transformers()
    config, models = AutoConfig.for_model(family, **settings), []
    for name in "hocket", "eager":
        torch.manual_seed(0)
        model = kind.from_config(copy.deepcopy(config), attn_implementation=name, experts_implementation="eager")
        models.append(model.to(DEVICE).eval())
    return models


def prompts(padding):
    ids, mask = torch.randint(3, 64, (2, 7), device=DEVICE), torch.ones(2, 7, dtype=torch.long, device=DEVICE)
    mask[0, :padding] = 0
    return dict(input_ids=ids, attention_mask=mask)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(("family", "cache"), [*((family, None) for family in DECODERS), ("llama", "static")])
def test_generation_is_eagers(family, cache, padding):
    models, inputs = both_models(AutoModelForCausalLM, family, DECODERS[family]), prompts(padding)
    options = dict(max_new_tokens=3, cache_implementation=cache, disable_compile=True, output_logits=True)
    got, expected = (model.generate(**inputs, **options, return_dict_in_generate=True).logits for model in models)
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", SMALL | dict(intermediate_size=32)),
        ("t5", dict(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=1)),
    ],
)
def test_encoders_see_both_ways_but_not_padding(family, settings, padding):
    models, inputs = both_models(AutoModel, family, settings), prompts(padding)
    inputs |= dict(decoder_input_ids=inputs["input_ids"][:, :4]) if family == "t5" else {}
    got, expected = (model(**inputs).last_hidden_state for model in models)
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


def test_a_model_runs_our_operator_within_one_compiled_graph():
    graphs, (model, _) = [], both_models(AutoModel, "llama", DECODER | dict(num_hidden_layers=1))
    with torch.no_grad():
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(**prompts(3))
    assert "hocket.batch_attention" in graphs[0].code


def test_sparse_attention_is_refused():
    register_with_transformers()
    x = torch.ones(1, 1, 2, 16)
    with pytest.raises(ValueError, match="`indices` of Identity"):
        AttentionInterface()["hocket"](torch.nn.Identity(), x, x, x, None, indices=x)
