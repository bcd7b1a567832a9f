"""config.json says that the head is tied to the embedding. The tensors decide, as they do in transformers."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from hocket import ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import parse_options
from hocket.runtime.planning.hardware import PROFILES
from hocket.runtime.planning.planner import make_plan
from support.checkpoints import edited
from support.encoders import answer
from support.oracle import assert_matches, generate, random_prompts
from support.quantized import FIXTURES, SMALL, assert_gives, expected
from support.threads import threaded_llm

FILE = "model.safetensors"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def with_tensors(source, folder, change):
    shutil.copytree(source, folder)
    save_file(change(load_file(source / FILE)), folder / FILE, dict(format="pt"))
    return folder


def planned_weights(model):
    """With the options of `hocket plan`, which loads no weights."""
    options = parse_options(model, load_format="dummy", skip_tokenizer_init=True)
    return make_plan(open_checkpoint(options).shape, [PROFILES["h100"]], options).memory[0].weights


def test_a_head_that_differs_is_used(tiny, tmp_path):
    model = edited(tiny("qwen3"), tmp_path, tie_word_embeddings=True)
    with threaded_llm(model, skip_tokenizer_init=True, tensor_parallel_size=2) as llm:
        assert_matches(llm, model, random_prompts(9), 4)


def test_a_head_that_is_stored_in_place_of_the_embedding_serves_as_both(tiny, tmp_path):
    def rename(tensors):
        return {HEAD if name == EMBEDDING else name: tensor for name, tensor in tensors.items()}

    model = with_tensors(tiny("qwen2"), tmp_path / "model", rename)
    with threaded_llm(model, skip_tokenizer_init=True) as llm:
        assert_matches(llm, model, random_prompts(9), 4)


def test_the_head_of_a_quantized_checkpoint_is_used(tmp_path):
    with threaded_llm(edited(FIXTURES["mlx-4-moe"], tmp_path, tie_word_embeddings=True), **SMALL) as llm:
        assert_gives(llm, *expected("mlx-4-moe"))


def test_the_head_of_t5_is_used_and_a_second_embedding_is_refused(encoder, tmp_path):
    def adding(name):
        return lambda tensors: tensors | {name: tensors["shared.weight"].flip(0)}

    model = with_tensors(encoder("t5"), tmp_path / "head", adding(HEAD))
    with threaded_llm(model, skip_tokenizer_init=True) as llm:
        assert generate(llm, [[5, 9, 77]], max_tokens=4)[0].outputs[0].token_ids == answer(model, [5, 9, 77], 4)[0]
    model = with_tensors(encoder("t5"), tmp_path / "embedding", adding("decoder.embed_tokens.weight"))
    with pytest.raises(ConfigError, match=r"decoder\.embed_tokens\.weight .* differs from shared\.weight"):
        open_checkpoint(parse_options(model))


def test_a_plan_counts_a_head_that_differs_and_not_a_copy(tiny, tmp_path):
    sharded = tiny("qwen3", save=(("max_shard_size", "100KB"),))
    model = edited(sharded, tmp_path / "own", tie_word_embeddings=True)
    untied = planned_weights(sharded)
    assert planned_weights(model) == untied
    for path in model.glob("*.safetensors"):  # as for a model on the hub, of which a plan has only the index
        path.unlink()
    assert planned_weights(model) == untied

    copied = with_tensors(tiny("qwen2"), tmp_path / "copy", lambda tensors: tensors | {HEAD: tensors[EMBEDDING] * 1})
    assert planned_weights(copied) == planned_weights(tiny("qwen2"))
