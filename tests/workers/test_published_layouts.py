"""Checkpoints laid out as published ones are: they answer rightly, or are refused before any weight is fetched."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from hocket import ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import parse_options
from support.checkpoints import edited
from support.hub_cache import NAME, OfflineHub
from support.oracle import assert_matches, random_prompts
from support.quantized import FIXTURES, SMALL, TABLES, assert_gives, expected
from support.threads import threaded_llm

FILE = "model.safetensors"
PRODUCER = dict(name="modelopt", version="0.45.0")
CACHE_SCHEME = dict(num_bits=8, type="float", dynamic=False)
SCALE = torch.tensor(0.25)


def as_fp8(weight):
    """ModelOpt's tensors for a matrix, and the values that they stand for."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return dict(weight=codes, weight_scale=scale, input_scale=SCALE.clone()), codes.float() * scale


def as_nvfp4(weight):
    """The same for random codes in place of the matrix."""
    codes = torch.randint(16, weight.shape, dtype=torch.uint8)
    scales = (torch.rand(len(weight), weight.shape[1] // 16) + 0.5).to(torch.float8_e4m3fn)
    values = torch.tensor(TABLES["e2m1"])[codes.long()] * scales.float().repeat_interleave(16, 1) * 0.05
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    return dict(weight=packed, weight_scale=scales, weight_scale_2=torch.tensor(0.05)), values


def quantize(source, folder, formats):
    """Returns the quantized tensors, and a plain checkpoint of their values. `formats` is by a pattern of modules."""
    tensors = load_file(source / FILE)
    stored = dict(tensors)
    for name in list(tensors):
        module = name.removesuffix(".weight")
        for pattern, convert in formats.items():
            if re.search(pattern, module):
                parts, tensors[name] = convert(tensors[name])
                stored |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
    save_file(tensors, edited(source, folder) / FILE, dict(format="pt"))
    return stored, folder


def cache_scales(layers, *names):
    return {f"model.layers.{layer}.self_attn.{name}": SCALE.clone() for layer in layers for name in names}


def assert_answers_as(model, plain, **options):
    with threaded_llm(model, skip_tokenizer_init=True, **options) as llm:
        assert_matches(llm, plain, random_prompts(19), 4)
        return llm._frontend.checkpoint.shape


@pytest.mark.parametrize("in_config", [True, False], ids=["config.json", "hf_quant_config.json"])
def test_mixed_precision_reads_each_module_in_its_own_format(tiny, tmp_path, in_config):
    source = tiny("qwen3_5_moe_text", moe_intermediate_size=64, shared_expert_intermediate_size=64)
    formats = {
        r"(self_attn\.\w_proj|in_proj_qkv|in_proj_z|out_proj)$": as_fp8,
        r"(experts\.\d+|shared_expert)\.\w+_proj$|lm_head": as_nvfp4,
    }
    stored, plain = quantize(source, tmp_path / "plain", formats)
    stored |= cache_scales([1], "k_proj.k_scale", "v_proj.v_scale")
    stored = {re.sub(r"^model\.(?!language)", "model.language_model.", name): each for name, each in stored.items()}
    layers = {}
    for module in (name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")):
        four_bits = f"{module}.weight_scale_2" in stored
        recipe = dict(quant_algo="W4A16_NVFP4", group_size=16) if four_bits else dict(quant_algo="FP8")
        layers[re.sub(r"experts\.\d+\..*", "experts", module)] = recipe  # One entry stands for all experts.
    section = dict(quant_algo="MIXED_PRECISION", quantized_layers=layers)

    model = tmp_path / "model"
    model.mkdir()
    save_file(stored, model / FILE)
    text_config = json.loads((source / "config.json").read_text())
    config = dict(architectures=["Qwen3_5MoeForConditionalGeneration"], text_config=text_config)
    if in_config:
        config["quantization_config"] = section | dict(quant_method="modelopt", ignore=["mtp*"])
    else:
        (model / "hf_quant_config.json").write_text(json.dumps(dict(producer=PRODUCER, quantization=section)))
    (model / "config.json").write_text(json.dumps(config))
    scheme = assert_answers_as(model, plain, tensor_parallel_size=1 + in_config).quantization.scheme
    assert scheme("lm_head").code == scheme("model.layers.0.mlp.experts.5.up_proj").code == "e2m1"
    assert scheme("model.layers.0.linear_attn.in_proj_z").code == "fp8"
    assert scheme("model.layers.0.linear_attn.in_proj_a") is None


def test_latent_attention_may_have_cache_scales_under_matrices_that_it_lacks(tiny, tmp_path):
    source = tiny("deepseek_v3", moe_intermediate_size=64)
    stored, plain = quantize(source, tmp_path / "plain", {r"experts.*_proj$|o_proj": as_nvfp4})
    model = edited(source, tmp_path / "model")
    save_file(stored | cache_scales([0, 1], "k_proj.k_scale", "v_proj.v_scale"), model / FILE)
    section = dict(quant_algo="NVFP4", kv_cache_quant_algo="FP8", group_size=16, exclude_modules=["lm_head"])
    (model / "hf_quant_config.json").write_text(json.dumps(dict(producer=PRODUCER, quantization=section)))
    assert_answers_as(model, plain)


def test_a_config_of_modelopt_needs_no_quant_method(tmp_path):
    source = FIXTURES["modelopt-fp8-moe"]
    section = json.loads((source / "config.json").read_text())["quantization_config"]
    del section["quant_method"]
    with threaded_llm(edited(source, tmp_path, quantization_config=section), **SMALL) as llm:
        assert_gives(llm, *expected("modelopt-fp8-moe"))


@pytest.mark.parametrize(
    ("section", "names"),
    [
        (dict(quant_method="compressed-tensors", format="dense", config_groups={}), ["k_scale", "v_scale"]),
        (dict(quant_algo=None, producer=PRODUCER), ["k_proj.k_scale", "v_proj.v_scale"]),
    ],
    ids=["compressed-tensors", "modelopt"],
)
def test_a_checkpoint_with_only_cache_scales_is_a_plain_one(tiny, tmp_path, section, names):
    model = edited(tiny(), tmp_path, quantization_config=section | dict(kv_cache_scheme=CACHE_SCHEME))
    save_file(load_file(tiny() / FILE) | cache_scales([0, 1], *names), model / FILE)
    assert assert_answers_as(model, tiny()).quantization is None


def test_a_cache_that_another_tool_filled_works_offline(tiny, tmp_path, monkeypatch):
    OfflineHub(tmp_path, monkeypatch).add("a" * 40, tiny(), not_downloaded=["vocab.json", "quantize_config.json"])
    with threaded_llm(NAME) as llm:
        assert_matches(llm, tiny(), random_prompts(9), 3)


@pytest.mark.parametrize("missing", ["modules.json", FILE])
def test_a_cache_that_lacks_what_the_result_depends_on_names_it(encoder, tmp_path, monkeypatch, missing):
    OfflineHub(tmp_path, monkeypatch).add("a" * 40, encoder("bert"), not_downloaded=[missing])
    with pytest.raises(ConfigError, match=f"did not provide {missing}"):
        open_checkpoint(parse_options(NAME))


@pytest.mark.parametrize("load_format", ["dummy", None], ids=["plan", "serve"])
@pytest.mark.parametrize("sign", ["Pooling", "without a head"])
def test_an_embedding_model_on_a_decoder_is_refused_without_its_weights(tiny, tmp_path, sign, load_format):
    SentenceTransformer(str(tiny("qwen3"))).save(str(tmp_path / "saved"), create_model_card=False)
    model = edited(tmp_path / "saved", tmp_path / "model", architectures=["Qwen3ForCausalLM"])
    if sign != "Pooling":
        index = dict(weight_map=dict.fromkeys(load_file(model / FILE), "model-00001-of-00001.safetensors"))
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
        (model / "modules.json").unlink()
    (model / FILE).unlink()
    with pytest.raises(ConfigError, match=f"embedding model on a decoder.*{sign}"):
        open_checkpoint(parse_options(model, **(dict(load_format=load_format) if load_format else {})))
