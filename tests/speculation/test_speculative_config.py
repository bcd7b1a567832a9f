"""--speculative-config in its three spellings, and the drafters that are refused before any weights are read."""

import argparse
import json

import pytest

from hocket import ConfigError
from hocket.launch.cli.config import read_config
from hocket.launch.cli.flags import add_engine_flags, engine_options
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import parse_options
from support import configs
from support.block_drafters import block_drafter
from support.drafters import write_eagle3, write_mtp

SYNTHETIC = dict(method="ngram", rejection_sample_method="synthetic")


def saved(folder, config, vocabulary=None):
    """A checkpoint without weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    if vocabulary:
        (folder / "tokenizer.json").write_text(json.dumps(dict(model=dict(vocab=vocabulary))))
    return folder


def speculation_of(target, config, **options):
    return open_checkpoint(parse_options(target, speculative_config=config, load_format="dummy", **options)).speculation


def test_a_flag_a_file_and_a_dict_give_the_same(tmp_path):
    wanted = dict(method="deepseek_mtp", num_speculative_tokens=2, adaptive=False)
    config = parse_options("m", speculative_config=wanted).speculative_config
    assert json.loads(config.to_json()) == wanted | dict(method="mtp")

    parser = argparse.ArgumentParser()
    add_engine_flags(parser)
    arguments = parser.parse_args(["m", "--speculative-config", json.dumps(wanted)])
    assert engine_options(arguments).speculative_config == config

    path = tmp_path / "hocket.yaml"
    nested = "\n  method: mtp\n  num-speculative-tokens: 2\n  adaptive: off\n  model: null"
    for value in (nested, json.dumps(wanted), f"'{json.dumps(wanted)}'"):
        path.write_text(f"speculative-config: {value}\n")
        assert read_config(path) == dict(speculative_config=config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{method", "not valid JSON"),
        ("[]", "takes an object"),
        (dict(draft_colour=1), "'draft_colour' is unknown"),
        (dict(method="medusa"), "'medusa' is not supported"),
        (dict(method="eagle3"), "eagle3 needs a model"),
        (dict(method="ngram", model="m"), "takes no model"),
        (dict(num_speculative_tokens=16), "from 1 to 15, not 16"),
        (dict(num_speculative_tokens=0), "from 1 to 15, not 0"),
        (dict(num_speculative_tokens=2.5), "num_speculative_tokens is invalid"),
        (dict(method="ngram", prompt_lookup_min=4, prompt_lookup_max=3), "prompt_lookup_min must be from 1 to 3"),
        (dict(method="mtp", prompt_lookup_max=3), 'need "method": "ngram"'),
        (SYNTHETIC, "need each other"),
        (SYNTHETIC | dict(synthetic_acceptance_length=2), "needs --load-format dummy"),
    ],
)
def test_a_bad_value_is_refused_by_name(config, message):
    with pytest.raises(ConfigError, match=message):
        parse_options("m", speculative_config=config)


@pytest.mark.parametrize(
    ("target", "drafter", "options", "message"),
    [
        (configs.QWEN3_8B, configs.QWEN3_06B | dict(vocab_size=32000), {}, "vocabulary of 32000"),
        (configs.QWEN35_35B, configs.QWEN35_4B, {}, "recurrent layers"),
        (configs.QWEN3_8B, configs.T5_BASE, {}, "cannot be a draft model"),
        (configs.T5_BASE, configs.QWEN3_06B, {}, "has an encoder, and cannot take --speculative-config"),
        (configs.QWEN3_8B, configs.QWEN3_06B, dict(tensor_parallel_size=32), "the drafter's 16 attention heads"),
        (configs.QWEN3_8B, configs.QWEN3_30B, dict(data_parallel_size=2), "experts only if the model has"),
        (configs.QWEN3_8B, dict(speculators_model_type="medusa"), {}, "'medusa', which is not supported"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_before_weights_are_missed(tmp_path, target, drafter, options, message):
    config = dict(model=saved(tmp_path / "drafter", drafter))
    with pytest.raises(ConfigError, match=message):
        open_checkpoint(parse_options(saved(tmp_path / "target", target), speculative_config=config, **options))


def test_what_the_model_cannot_give_is_refused(tmp_path):
    target = saved(tmp_path / "target", configs.QWEN3_8B)
    with pytest.raises(ConfigError, match="has no MTP layers"):
        speculation_of(target, dict(num_speculative_tokens=1))
    with pytest.raises(ConfigError, match="yields at most 3 tokens"):
        speculation_of(target, SYNTHETIC | dict(num_speculative_tokens=2, synthetic_acceptance_length=3.5))


def test_the_method_follows_from_the_drafters_config(tmp_path):
    target, config = write_eagle3(tmp_path / "eagle3", num_hidden_layers=6)
    assert speculation_of(target, dict(model=config["model"])).spec.method == "eagle3"
    with pytest.raises(ConfigError, match="for the method eagle3, not draft_model"):
        speculation_of(target, config | dict(method="draft_model"))

    target, config = block_drafter("dspark", tmp_path / "dspark")
    speculation = speculation_of(target, dict(model=config["model"]))
    assert (speculation.spec.method, speculation.max_drafts) == ("dspark", speculation.spec.block_size)
    with pytest.raises(ConfigError, match="a block of this drafter yields"):
        speculation_of(target, config | dict(num_speculative_tokens=15))


def test_mtp_layers_need_no_flag_and_can_be_turned_off(tmp_path):
    model, _ = write_mtp(tmp_path, "qwen3_next")
    checkpoint = open_checkpoint(parse_options(model))
    assert checkpoint.speculation.automatic
    assert not checkpoint.left_out
    for options in (dict(load_format="dummy"), dict(speculative_config=dict(method="none"))):
        assert open_checkpoint(parse_options(model, **options)).speculation is None


def test_a_draft_model_may_pad_its_vocabulary_but_not_have_other_tokens(tmp_path):
    target = saved(tmp_path / "target", configs.QWEN3_8B | dict(vocab_size=152064), dict(a=0, b=1))
    same = saved(tmp_path / "same", configs.QWEN3_06B, dict(a=0, b=1))
    other = saved(tmp_path / "other", configs.QWEN3_06B, dict(a=1, b=0))
    assert speculation_of(target, dict(model=same)).spec.method == "draft_model"
    with pytest.raises(ConfigError, match="differs from the model's"):
        speculation_of(target, dict(model=other))


@pytest.mark.parametrize(("target", "windows"), [(dict(architectures=["MistralForCausalLM"]), {512}), ({}, {None})])
def test_a_drafter_sees_no_further_than_the_target_keeps_pages(tmp_path, target, windows):
    """Gemma's first page table has no window, though most of its layers have."""
    target = saved(tmp_path / "target", configs.GEMMA3_1B | target)
    drafter = saved(tmp_path / "drafter", configs.QWEN3_06B | dict(vocab_size=262144))
    layers = speculation_of(target, dict(model=drafter)).spec.shape.paged_layers()
    assert {pages.window for pages in layers.values()} == windows
