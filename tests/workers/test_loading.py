import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import parse_options
from hocket.runtime.planning.memory import weight_count
from hocket.workers.loading.weights import SafetensorsSource, Weights
from hocket.workers.models.decoder import Decoder
from support.checkpoints import FAMILIES, edited
from support.oracle import assert_matches, random_prompts
from support.threads import threaded_llm


def refused(model, message, **options):
    with pytest.raises(ConfigError, match=message) as caught:
        threaded_llm(model, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(architectures=["MambaForCausalLM"]), "MambaForCausalLM.*not supported.*LlamaForCausalLM"),
        (dict(drop=["hidden_size"]), "lacks hidden_size"),
        (dict(num_hidden_layers="many"), "num_hidden_layers.*invalid"),
        (dict(num_key_value_heads=2), "9 attention heads cannot share 2"),
        (dict(rope_parameters=dict(rope_type="longrope", rope_theta=1e4)), "'longrope'.*not supported"),
        (dict(quantization_config=dict(quant_method="hqq")), "quantization with 'hqq' is not supported"),
        (dict(hidden_act="relu"), "'relu'.*not supported"),
        (dict(intermediate_size=128), r"gate_proj.weight has shape \[136, 72\].*\[128, 72\]"),
        (dict(num_hidden_layers=3), "lacks the tensor model.layers.2"),
        (dict(num_hidden_layers=1), "holds model.layers.1"),
        (dict(mlp_bias=False), "holds model.layers.0.mlp.down_proj.bias"),
        (dict(hidden_size=9 * 2**20, intermediate_size=2**20), r"needs \d+\.\d GiB.*has \d+\.\d GiB free"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_config_is_named(tiny, tmp_path, changes, message):
    refused(edited(tiny(), tmp_path, **changes), message, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", -100, "model.safetensors is truncated"),
        ("model.safetensors", 0, "model.safetensors is truncated"),
        ("config.json", None, "Cannot read.*config.json"),
        ("config.json", 50, "config.json is not a valid JSON"),
        ("generation_config.json", 5, "generation_config.json is not a valid JSON"),
        ("tokenizer.json", None, "no tokenizer.*--skip-tokenizer-init"),
        ("tokenizer.json", 500, "tokenizer in .* does not load"),
    ],
)
def test_a_missing_or_truncated_file_is_named(tiny, tmp_path, file, keep, message):
    path = shutil.copytree(tiny(), tmp_path / "model") / file
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    refused(path.parent, message)


def test_a_missing_shard_is_named(tiny, tmp_path):
    model = shutil.copytree(tiny(save=(("max_shard_size", "100KB"),)), tmp_path / "model")
    shard = sorted(model.glob("*.safetensors"))[2]
    shard.unlink()
    refused(model, f"{shard.name} is missing")


@pytest.mark.parametrize(("dtype", "message"), [(None, "lacks the tensor"), (torch.int8, "is stored as I8")])
def test_a_missing_or_integer_expert_is_named(tiny, tmp_path, dtype, message):
    path = shutil.copytree(tiny("mixtral"), tmp_path / "model") / "model.safetensors"
    tensors, name = load_file(tiny("mixtral") / path.name), "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    tensor = tensors.pop(name)
    save_file(tensors | ({name: tensor.to(dtype)} if dtype else {}), path)
    refused(path.parent, f"{message} {name}|{name} {message}")


def test_a_path_that_is_no_folder_is_named(tiny, tmp_path):
    refused(tmp_path / "nothing", "nothing' is not a folder")
    refused(tiny() / "config.json", "config.json' is not a folder")


def test_json_files_with_crlf_and_a_byte_order_mark_give_the_same_answer(tiny, tmp_path):
    model = shutil.copytree(tiny(save=(("max_shard_size", "100KB"),)), tmp_path / "my model (1)")
    for path in model.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent="\t"), "utf-8-sig", newline="\r\n")
    with threaded_llm(model, skip_tokenizer_init=True) as llm:
        assert_matches(llm, tiny(), random_prompts(9), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_model_len=513), "model's limit is 512"),
        (dict(max_model_len=512, kv_cache_tokens=64), "Raise --kv-cache-tokens"),
        (dict(kv_cache_tokens=2**31 - 1), "free memory holds only"),
        (dict(tensor_parallel_size=10), "10 ranks cannot share the model's 9 attention heads"),
        (dict(tensor_parallel_size=0), "tensor_parallel_size must be above 0"),
        (dict(pipeline_parallel_size=3), "3 ranks cannot share the model's 2 layers"),
        (dict(pipeline_parallel_size=2, data_parallel_size=1000), "make 2000 ranks"),
        (dict(enable_expert_parallel=True), "no experts"),
        (dict(gpu_memory_utilization=1.5), "gpu_memory_utilization"),
        (dict(gpu_memory_utilization=float("nan")), "gpu_memory_utilization"),
        (dict(dtype="int3"), "int3.*dtype"),
        (dict(max_num_seqs="8"), "max_num_seqs"),
        (dict(tensor_parallel=2), "Unknown option tensor_parallel"),
        (dict(launcher="local", ray_address="auto"), "ray launcher"),
    ],
    ids=str,
)
def test_an_impossible_option_is_named(tiny, options, message):
    refused(tiny(), message, skip_tokenizer_init=True, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_reads_only_its_slice_and_holds_what_the_planner_counts(tiny, family):
    shape = open_checkpoint(parse_options(tiny(family))).shape
    stored = sum(tensor.numel() for tensor in load_file(tiny(family) / "model.safetensors").values())
    assert weight_count(shape, shard_model(shape, ParallelLayout())[0]) == stored

    class Counting(SafetensorsSource):
        read = 0

        def fill(self, part, out):
            self.read += part.size
            super().fill(part, out)

    for shard in shard_model(shape, ParallelLayout(3, by_expert=family == "mixtral")):
        source = Counting([tiny(family) / "model.safetensors"], shape)
        weights = Weights(source, torch.device("cpu"), torch.float32)
        Decoder(weights, shape, shard, 8)
        assert source.read <= weights.bytes / 4 == weight_count(shape, shard) < 0.5 * stored
