"""In the engine, the logits of EAGLE-3's and MTP's drafts are those of `speculators` and of transformers."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import EngineOptions
from hocket.runtime.speculative_config import SpeculativeConfig
from hocket.workers.drafters.eagle3 import Eagle3Drafter
from hocket.workers.drafters.mtp import MTPDrafter
from support.checkpoints import edited
from support.drafters import write_mtp
from support.engines import cpu_llm
from support.oracle import generate, greedy, random_prompts
from support.threads import threaded_llm

FIXTURES = Path(__file__).parents[1] / "fixtures" / "drafters"
DRAFTS = 3
# transformers takes the classes of an MTP layer from the model's last layer.
ENDS_IN_ATTENTION = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])


@pytest.fixture
def recorded(monkeypatch):
    """The logits of each draft of a lone request, with the position of its newest token and the draft's number."""
    records = []

    def record_in(drafter_class):
        propose = drafter_class.propose

        def recording_propose(self, batch, states, num_drafts):
            def sample(logits, index):
                if batch.slots[0] >= 0:
                    records.append((int(batch.sampling.lengths[batch.slots[0]]), index, logits[0].clone()))
                return batch.sample(logits, index)

            propose(self, SimpleNamespace(context=batch.context, sample=sample), states, num_drafts)

        monkeypatch.setattr(drafter_class, "propose", recording_propose)

    record_in(Eagle3Drafter)
    record_in(MTPDrafter)
    return records


def assert_drafts(recorded, model, drafter, prompt, answer, logits, **options):
    """`logits[i]` are those of the drafts after `answer[i]`. The prompt takes two steps."""
    config = drafter | dict(num_speculative_tokens=DRAFTS, adaptive=False)
    options |= dict(skip_tokenizer_init=True, max_num_seqs=2, max_num_batched_tokens=16)
    with cpu_llm(model, speculative_config=config, **options) as llm:
        (result,) = generate(llm, [prompt], max_tokens=len(answer))
    assert result.outputs[0].token_ids == answer
    assert result.outputs[0].num_accepted_draft_tokens > 0
    compared = set()
    for position, index, got in recorded:
        if position < len(prompt) + len(answer):
            torch.testing.assert_close(got, logits[position - len(prompt)][index], atol=2e-4, rtol=0)
            compared.add((position, index))
    assert len(compared) >= 5 * DRAFTS  # So many steps mean that drafts were rejected too.


def expected_of(name, vocab_size=96):
    """What `speculators` computed. Its mask `t2d` says which of the target's tokens the logits are for."""
    expected = load_file(FIXTURES / name / "expected.bin")
    is_drafted = load_file(FIXTURES / name / "model.safetensors").get("t2d", torch.ones(vocab_size, dtype=torch.bool))
    logits = torch.full((*expected["logits"].shape[:2], vocab_size), -torch.inf)
    logits[:, :, is_drafted] = expected["logits"]
    return expected["prompt"].tolist(), expected["answer"].tolist(), logits


def in_authors_format(folder, **changes):
    """The fixture eagle3, with a flat config, `midlayer` for its layer, and no embedding."""
    wrapper = json.loads((FIXTURES / "eagle3" / "config.json").read_text())
    config = wrapper["transformer_layer_config"] | dict(architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=50)
    (folder / "config.json").write_text(json.dumps(config | changes))
    tensors = load_file(FIXTURES / "eagle3" / "model.safetensors")
    kept = [name for name in tensors if name != "embed_tokens.weight"]
    save_file({name.replace("layers.0.", "midlayer."): tensors[name] for name in kept}, folder / "model.safetensors")
    return dict(method="eagle3", model=str(folder))


@pytest.mark.parametrize(
    ("target", "name", "layout"),
    [
        ("llama", "eagle3", dict(tensor_parallel_size=2)),
        ("llama", "eagle3.1", {}),
        ("llama", "eagle3-two-layers", {}),
        ("qwen3.5-moe", "mtp", {}),
        pytest.param("llama", "eagle3.1", dict(tensor_parallel_size=2), marks=pytest.mark.slow),
        pytest.param("llama", "eagle3", dict(pipeline_parallel_size=2), marks=pytest.mark.slow),
    ],
)
def test_drafters_that_speculators_wrote_give_its_logits(recorded, target, name, layout):
    assert_drafts(recorded, FIXTURES / target, dict(model=str(FIXTURES / name)), *expected_of(name), **layout)


def test_eagle3_in_its_authors_format_gives_the_same_logits(recorded, tmp_path):
    assert_drafts(recorded, FIXTURES / "llama", in_authors_format(tmp_path), *expected_of("eagle3"))


def test_qwens_own_mtp_layer_gives_the_logits_of_speculators(recorded):
    assert_drafts(recorded, FIXTURES / "qwen3.5-moe", dict(method="mtp"), *expected_of("mtp"), tensor_parallel_size=2)


@torch.no_grad()
def expected_of_transformers(folder, count=16):
    """transformers runs an MTP layer once. Each later draft adds a position: the last result, and its token."""
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if "layer_types" in vars(target.config):
        target.config.update(dict(num_mtp_layers=1, mtp_layer_types=["full_attention"]))
    else:  # It looks for the layer only at the depths of the published models.
        target._keys_to_ignore_on_load_unexpected = {rf"model\.layers\.{target.config.num_hidden_layers}\..*"}
    mtp = MtpModel.from_pretrained(target)
    (prompt,) = random_prompts(21)
    answer = greedy(folder, prompt, count)
    all_ids = torch.tensor([prompt + answer])
    all_states = target.model(all_ids).last_hidden_state
    logits = []
    for newest in range(len(prompt), len(prompt) + count):
        ids = all_ids[:, 1 : newest + 1]
        states = all_states[:, :newest]
        for _ in range(DRAFTS):
            positions = torch.arange(1, ids.shape[1] + 1)[None]
            result = mtp.forward_layer(0, states, positions, mtp_cache=None, input_ids=ids)[:, -1:]
            logits.append(mtp.shared_head(result[0, 0]))
            states = torch.cat([states, result], 1)
            ids = torch.cat([ids, logits[-1].argmax().view(1, 1)], 1)
    return prompt, answer, torch.stack(logits).unflatten(0, (count, DRAFTS))


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("deepseek_v3", {}, {}),
        pytest.param("glm4_moe", {}, {}, marks=pytest.mark.slow),
        pytest.param("qwen3_next", ENDS_IN_ATTENTION | dict(mlp_only_layers=[]), {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", ENDS_IN_ATTENTION, {}, marks=pytest.mark.slow),
        pytest.param(
            "deepseek_v3", {}, dict(tensor_parallel_size=2, enable_expert_parallel=True), marks=pytest.mark.slow
        ),
    ],
)
def test_mtp_layers_give_the_logits_of_transformers(recorded, tmp_path, family, changes, layout):
    model, drafter = write_mtp(tmp_path, family, **changes)
    assert_drafts(recorded, model, drafter, *expected_of_transformers(model), **layout)


def test_an_fp8_mtp_layer_with_an_unquantized_projection_gives_the_logits_of_its_values(recorded, tmp_path):
    plain, drafter = write_mtp(tmp_path / "plain", "deepseek_v3")
    fp8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
    quantized = edited(plain, tmp_path / "fp8", quantization_config=fp8)
    values = load_file(plain / "model.safetensors")
    stored = dict(values)
    for name in values:
        if name.endswith(("_proj.weight", "_mqa.weight")) and "eh_proj" not in name:
            stored[name] = (values[name] * 256).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = torch.full([-(-size // 128) for size in values[name].shape], 1 / 256)
            values[name] = stored[name].float() / 256
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    assert_drafts(recorded, quantized, drafter, *expected_of_transformers(plain), quantize_activations="off")


def spec_of(model, drafter, **options):
    options |= dict(skip_tokenizer_init=True, speculative_config=SpeculativeConfig(**drafter))
    return open_checkpoint(EngineOptions(str(model), **options)).speculation.spec


def test_quantizing_at_load_applies_to_an_mtp_layer_but_not_to_its_projection():
    quantization = spec_of(FIXTURES / "qwen3.5-moe", dict(method="mtp"), quantization="int8").shape.quantization
    assert quantization.scheme("model.layers.0.self_attn.q_proj").code == "int8"
    assert quantization.scheme("eh_proj") is None


@pytest.mark.parametrize(("skipped", "is_quantized"), [("mtp.layers.0*", False), ("model.layers.0*", True)])
def test_a_quantization_config_names_an_mtp_layer_as_the_files_do(tmp_path, skipped, is_quantized):
    fp8 = dict(quant_method="fp8", modules_to_not_convert=[skipped])
    model = edited(FIXTURES / "qwen3.5-moe", tmp_path, quantization_config=fp8)
    quantization = spec_of(model, dict(method="mtp"), load_format="dummy").shape.quantization
    assert bool(quantization.scheme("model.layers.0.self_attn.q_proj")) == is_quantized


@pytest.mark.parametrize(("name", "is_own"), [("eagle3", False), ("eagle3.1", True)])
def test_a_stored_embedding_takes_memory_only_if_it_differs_from_the_targets(name, is_own):
    assert "embed_tokens.weight" in load_file(FIXTURES / name / "model.safetensors")
    assert spec_of(FIXTURES / "llama", dict(model=str(FIXTURES / name))).vocabulary.own_embedding == is_own


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(vocab_size=97), "vocabulary of 97 tokens, and the model has 96"),
        (dict(draft_vocab_size=97), "draft_vocab_size .* is 97"),
        (dict(hidden_size=64), "hidden size of 64, and the model's is 32"),
        (dict(hidden_size=64, target_hidden_size=32), "lack embed_tokens"),
        (dict(eagle_aux_hidden_state_layer_ids=[2, 4, 8]), r"layers \[2, 4, 8\].* has 7 layers"),
        (dict(eagle_config=dict(use_aux_hidden_state=False)), "use_aux_hidden_state"),
        (dict(architectures=["Eagle3DeepseekV2ForCausalLM"]), "Eagle3DeepseekV2ForCausalLM"),
        (dict(fc_norm=True, norm_before_fc=True), "both norm_before_fc and fc_norm"),
    ],
)
def test_an_eagle3_that_does_not_fit_is_refused_with_the_cause(tmp_path, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        spec_of(FIXTURES / "llama", in_authors_format(tmp_path, **changes))


def test_a_d2t_of_ids_in_place_of_offsets_is_refused(tmp_path):
    drafter = in_authors_format(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | dict(d2t=tensors["d2t"] + torch.arange(50)), tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match="must hold offsets"):
        threaded_llm(FIXTURES / "llama", skip_tokenizer_init=True, speculative_config=drafter)
