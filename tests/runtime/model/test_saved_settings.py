"""Settings beyond transformers' config classes: generation_config.json, sentence-transformers' files, and vendors'."""

import json
import math
import shutil

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from transformers import GenerationConfig

from hocket import ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import parse_options
from hocket.runtime.planning.hardware import PROFILES
from hocket.runtime.planning.planner import choose_dtype
from support.checkpoints import edited
from support.encoders import texts, vectors
from support.http import MODEL, http_server
from support.oracle import assert_matches, random_prompts
from support.threads import threaded_llm

GENERATION = "generation_config.json"


def opened(model, **options):
    return open_checkpoint(parse_options(model, load_format="dummy", **options))


def reading(model):
    """All that hocket takes from the files, or the text of its refusal."""
    try:
        checkpoint = opened(model)
    except ConfigError as error:
        return str(error)
    return checkpoint.shape, checkpoint.eos_token_ids, checkpoint.sampling_defaults


def is_heeded(model, file, key, value):
    """Whether that setting changes hocket's reading, or is refused by name. The file is put back."""
    path = model / file
    original = path.read_text()
    before = reading(model)
    path.write_text(json.dumps(json.loads(original) | {key: value}))
    after = reading(model)
    path.write_text(original)
    return key in after if isinstance(after, str) else after != before


GENERATION_VALUES = dict(
    bad_words_ids=[[5]], begin_suppress_tokens=[5], constraints=[[5]], do_sample=False, dola_layers="high",
    epsilon_cutoff=0.1, eta_cutoff=0.1, exponential_decay_length_penalty=[2, 1.5], force_words_ids=[[5]], min_p=0.1,
    penalty_alpha=0.5, sequence_bias=[[[5], 1.0]], stop_strings=["a"], suppress_tokens=[5], token_healing=True,
    top_h=0.5, top_p=0.5, typical_p=0.5, watermarking_config=dict(bias=2.0),
)  # fmt: skip
# Each of these leaves the tokens of transformers as they are.
NO_BEARING = {
    # how it computes them
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("continuous_batching_config", "low_memory", "prefill_chunk_size", "renormalize_logits", "remove_invalid_values"),
    # speculative decoding
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "assistant_ensemble_weight"),
    *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    # what it returns beside them, and its records
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("_from_model_config", "transformers_version"),
    # only with beams, padding or an empty prompt
    *("early_stopping", "length_penalty", "diversity_penalty", "pad_token_id", "bos_token_id"),
}
REPLACED_BY_OPTIONS = {"max_length", "max_time"}  # by --max-model-len and a client's timeout


def test_no_field_of_the_generation_config_is_ignored(encoder, tmp_path):
    model = shutil.copytree(encoder("t5"), tmp_path / "model")
    fields = {*GenerationConfig().to_dict(), "presence_penalty", "frequency_penalty"}
    ignored = {key for key in fields if not is_heeded(model, GENERATION, key, GENERATION_VALUES.get(key, 2))}
    assert ignored - NO_BEARING == REPLACED_BY_OPTIONS


def test_the_defaults_that_transformers_writes_out_are_accepted(tiny, tmp_path):
    written = GenerationConfig._get_default_generation_params()
    assert opened(edited(tiny(), tmp_path, GENERATION, **written)).sampling_defaults["temperature"] == 0


def test_config_json_has_the_settings_of_a_checkpoint_without_that_file(tiny, tmp_path):
    model = edited(tiny(), tmp_path, repetition_penalty=1.5)
    assert opened(model).sampling_defaults == {}
    (model / GENERATION).unlink()
    assert opened(model).sampling_defaults == dict(repetition_penalty=1.5)


def test_penalties_and_max_new_tokens_hold_for_requests_that_give_none(tiny, tmp_path):
    saved = dict(presence_penalty=-2.0, frequency_penalty=-2.0, max_new_tokens=21)
    with threaded_llm(edited(tiny(), tmp_path, GENERATION, **saved)) as llm, http_server(llm) as server:

        def chat(**given):
            messages = [dict(role="user", content="abc")]
            return server.client.chat.completions.create(model=MODEL, messages=messages, temperature=0, **given)

        plain = chat()
        assert plain.usage.completion_tokens == llm.get_default_sampling_params().max_tokens == 21
        assert plain.choices == chat(presence_penalty=-2, frequency_penalty=-2, max_tokens=21).choices
        assert plain.choices != chat(presence_penalty=0, frequency_penalty=0).choices
        assert chat(max_tokens=30).usage.completion_tokens == 30


def test_attn_factor_multiplies_the_attention_factor_of_yarn(tiny, tmp_path):
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128, rope_theta=1e4)
    model = edited(tiny(), tmp_path / "ours", rope_parameters=yarn | dict(attn_factor=0.6))
    product = 0.6 * (1 + 0.1 * math.log(4))
    spelled_out = edited(tiny(), tmp_path / "theirs", rope_parameters=yarn | dict(attention_factor=product))
    with threaded_llm(model, skip_tokenizer_init=True) as llm:
        assert_matches(llm, spelled_out, random_prompts(30), 4)


def test_an_outer_original_max_position_embeddings_wins_as_in_transformers(tiny, tmp_path):
    model = edited(tiny("gpt_oss"), tmp_path, original_max_position_embeddings=32)
    with threaded_llm(model, skip_tokenizer_init=True) as llm:
        assert_matches(llm, model, random_prompts(30), 4)


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("qwen2", dict(is_causal=False), "is_causal"),
        ("qwen3_5_text", dict(output_gate_type="sigmoid"), "output_gate_type"),
        ("qwen3_next", dict(attn_output_gate=False), "attn_output_gate"),
        ("llama", dict(layer_types=["sliding_attention"] * 2, sliding_window=8), "layer_types"),
        ("llama", dict(rope_parameters=dict(full_attention=dict(rope_theta=5.0))), "rope_parameters"),
        ("llama", dict(rope_scaling=dict(type="yarn", factor=2.0, extrapolation_factor=0.5)), "extrapolation_factor"),
        ("mistral", dict(rope_scaling=dict(type="yarn", factor=2.0, llama_4_scaling_beta=0.1)), "llama_4_scaling_beta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_vendors_setting_is_refused_by_name(tiny, tmp_path, family, changes, name):
    with pytest.raises(ConfigError, match=name):
        opened(edited(tiny(family), tmp_path, **changes))


def test_the_usual_output_gate_may_be_spelled_out(tiny, tmp_path):
    model = edited(tiny("qwen3_5_text"), tmp_path, output_gate_type="swish", attn_output_gate=True)
    assert reading(model) == reading(tiny("qwen3_5_text"))


def test_gemma_3_never_runs_in_float16(tiny, tmp_path):
    model = edited(tiny("gemma3_text"), tmp_path, dtype="float16")
    assert choose_dtype(opened(model).shape, PROFILES["h100"], parse_options(model)) == "bfloat16"
    with pytest.raises(ConfigError, match="overflow in float16"):
        opened(model, dtype="float16")


# Another value for each setting that sentence-transformers saves or, from older versions, reads.
SAVED_VALUES = dict(
    activation_fn="torch.nn.modules.linear.Identity", config_args=dict(is_decoder=True), default_prompt_name="document",
    do_lower_case=True, document_length=4, include_prompt=False, max_seq_length=7,
    modality_config=dict(text=dict(method="forward", method_output_name="pooler_output")),
    model_args=dict(hidden_act="relu"), model_type="SparseEncoder", module_input_name="token_embeddings",
    module_output_name="other", pooling_mode="max", processing_kwargs=dict(text=dict(add_special_tokens=False)),
    prompts=dict(query="seek ", document=""), query_expansion=dict(length=9), query_length=4,
    similarity_fn_name="dot", tokenizer_args=dict(do_lower_case=True), transformer_task="fill-mask", truncate_dim=8,
    unpad_inputs=False,
)  # fmt: skip
OLDER_KEYS = ["do_lower_case", "max_seq_length", "model_args", "tokenizer_args", "config_args"]
TEXTS = texts(30, 5)


@pytest.mark.parametrize("kind", ["bert", "bert reranker"])
def test_nothing_that_sentence_transformers_saves_is_ignored(encoder, tmp_path, kind):
    prompts = dict(prompts=dict(query="find ", document="text "), default_prompt_name="query")
    files = {"sentence_bert_config.json": [*Transformer.config_keys, *OLDER_KEYS]}
    if kind == "bert":
        modules = [Transformer(str(encoder(kind))), Pooling(72), Normalize()]
        model = SentenceTransformer(modules=modules, truncate_dim=16, **prompts)
        files |= {"1_Pooling/config.json": Pooling.config_keys, "2_Normalize/config.json": Normalize.config_keys}
    else:
        model = CrossEncoder(str(encoder(kind)), **prompts)
    model.save(str(tmp_path), create_model_card=False)
    model_file = "config_sentence_transformers.json"
    files[model_file] = json.loads((tmp_path / model_file).read_text()).keys() - {"__version__"}

    def result(folder):
        loaded = type(model)(str(folder))
        return loaded.encode(TEXTS).tolist() if kind == "bert" else loaded.predict([TEXTS]).tolist()

    expected = result(tmp_path)
    for file, keys in files.items():
        values = {key: SAVED_VALUES[key] for key in keys if key != "embedding_dimension"}  # The weights fix that.
        ignored = {key: value for key, value in values.items() if not is_heeded(tmp_path, file, key, value)}
        (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | ignored))
    assert result(tmp_path) == expected


def test_truncate_dim_cuts_the_vectors_as_sentence_transformers_does(encoder, tmp_path):
    model = SentenceTransformer(modules=[Transformer(str(encoder("bert"))), Pooling(72), Normalize()], truncate_dim=8)
    model.save(str(tmp_path), create_model_card=False)
    with threaded_llm(tmp_path) as llm, http_server(llm) as server:
        torch.testing.assert_close(vectors(llm.embed(TEXTS)), torch.tensor(model.encode(TEXTS)), atol=1e-5, rtol=0)
        assert len(server.client.embeddings.create(model=MODEL, input="a", dimensions=8).data[0].embedding) == 8
