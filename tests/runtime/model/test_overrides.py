"""The options that choose a checkpoint's files, or replace their settings."""

import json
import shutil

import pytest
from huggingface_hub import constants

from hocket import ConfigError, SamplingParams
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import parse_options
from support import configs
from support.hub_cache import NAME, OfflineHub
from support.threads import threaded_llm

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "rope_theta": 1e6}


def opened(model, **options):
    return open_checkpoint(parse_options(model, **options))


def saved(folder, **files):
    folder.mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def shape_of(folder, config, **options):
    return opened(saved(folder, config=config), load_format="dummy", **options).shape


def test_a_revision_is_read_from_the_download_dir(tiny, tmp_path, monkeypatch):
    hub = OfflineHub(tmp_path / "downloads", monkeypatch)
    older = hub.add("a" * 40, tiny())
    newer = hub.add("b" * 40, tiny())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    where = dict(download_dir=tmp_path / "downloads")
    assert opened(NAME, **where).folder == newer
    checkpoint = opened(NAME, revision="a" * 40, **where)
    assert checkpoint.folder == checkpoint.tokenizer_folder == older
    assert checkpoint.weights.location.fetch(["config.json"]) == older
    assert opened(NAME, tokenizer_revision="a" * 40, **where).tokenizer_folder == older
    with pytest.raises(ConfigError, match="at the revision 'v9'"):
        opened(NAME, revision="v9", **where)
    with pytest.raises(ConfigError, match="is a folder, so it has no revision"):
        opened(tiny(), revision="v9")


def test_another_tokenizer_and_template_make_the_prompt(tiny, tmp_path):
    bare = shutil.copytree(tiny(), tmp_path / "bare", ignore=shutil.ignore_patterns("*token*", "chat_template*"))
    template = tmp_path / "chat.jinja"
    template.write_text("abc {{ messages[0].content }} cba", "utf-8-sig")
    with threaded_llm(bare, tokenizer=tiny(), chat_template=template) as llm:
        (result,) = llm.chat([{"role": "user", "content": "fed"}], SamplingParams(max_tokens=1))
        assert llm.get_tokenizer().decode(result.prompt_token_ids) == "abc fed cba"


def test_a_bad_template_is_refused_at_the_start(tiny):
    with pytest.raises(ConfigError, match=r"neither a Jinja template nor a file.*missing\.jinja"):
        opened(tiny(), chat_template="missing.jinja")
    checkpoint = opened(tiny(), chat_template="a\n{% if %}")
    with pytest.raises(ConfigError, match="Line 2 of --chat-template"):
        Tokenizer(checkpoint.tokenizer_folder, checkpoint.chat_template)


def test_hf_overrides_equal_an_edited_config(tmp_path):
    changes = {"rope_parameters": YARN, "max_position_embeddings": 131072}
    edited = shape_of(tmp_path / "edited", configs.QWEN3_8B | changes)
    assert edited != shape_of(tmp_path / "plain", configs.QWEN3_8B)
    scaled = configs.QWEN3_8B | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    assert shape_of(tmp_path / "overridden", scaled, hf_overrides=changes) == edited


@pytest.mark.parametrize(
    "overrides", [{"max_position_embeddings": 999}, {"text_config": {"max_position_embeddings": 999}}]
)
def test_hf_overrides_reach_a_nested_text_model(tmp_path, overrides):
    config = {"architectures": configs.QWEN3_8B["architectures"], "text_config": configs.QWEN3_8B}
    assert shape_of(tmp_path / "model", config, hf_overrides=overrides).max_positions == 999


def test_the_sources_of_sampling_defaults(tmp_path):
    own = {"do_sample": False, "top_k": 5, "eos_token_id": 7}
    model = saved(tmp_path / "model", config=configs.QWEN3_8B, generation_config=own)
    other = saved(tmp_path / "other", generation_config={"top_p": 0.5})

    def defaults(**options):
        checkpoint = opened(model, load_format="dummy", **options)
        assert 7 in checkpoint.eos_token_ids
        return checkpoint.sampling_defaults

    assert defaults() == {"temperature": 0, "top_k": 5}
    assert defaults(generation_config="vllm") == {}
    assert defaults(generation_config=other) == {"top_p": 0.5}
    assert defaults(override_generation_config={"temperature": 0.5}) == {"temperature": 0.5, "top_k": 5}
    with pytest.raises(ConfigError, match="cannot set temprature"):
        defaults(override_generation_config={"temprature": 0.5})
    with pytest.raises(ConfigError, match="Cannot read"):
        defaults(generation_config=tmp_path)


def test_the_name_of_a_stored_format_needs_a_quantized_checkpoint(tmp_path):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    config = configs.QWEN3_8B | {"quantization_config": awq}
    assert shape_of(tmp_path / "named", config, quantization="awq") == shape_of(tmp_path / "unnamed", config)
    with pytest.raises(ConfigError, match="cannot quantize to that format"):
        shape_of(tmp_path / "plain", configs.QWEN3_8B, quantization="awq")
