"""The bytes that a rank's tensors keep allocated, against those on disk and those in the plan."""

import pytest
import torch
from safetensors.torch import load_file

from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.schemes import AT_LOAD
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import parse_options
from hocket.runtime.planning.memory import weight_bytes
from hocket.workers.loading.weights import SafetensorsSource, Weights
from hocket.workers.models.decoder import Decoder
from support.quantized import FIXTURES


def storages(value):
    """A view keeps all of its storage."""
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    inside = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return {address: size for each in inside for address, size in storages(each).items()}


def held_and_planned(model, parallel, **options):
    shape = open_checkpoint(parse_options(model, skip_tokenizer_init=True, **options)).shape
    for shard in shard_model(shape, parallel):
        weights = Weights(SafetensorsSource([model / "model.safetensors"]), torch.device("cpu"), torch.bfloat16)
        held = sum(storages(Decoder(weights, shape, shard, 0)).values())
        assert held == pytest.approx(weights.bytes, abs=100)  # The experts' counters are no weights.
        yield held, weight_bytes(shape, shard, 2)


@pytest.mark.parametrize("name", FIXTURES)
def test_weights_take_at_most_5_percent_more_than_on_disk(name):
    ((held, _),) = held_and_planned(FIXTURES[name], ParallelLayout())
    assert held <= 1.05 * sum(tensor.nbytes for tensor in load_file(FIXTURES[name] / "model.safetensors").values())


@pytest.mark.parametrize("name", FIXTURES)
def test_the_plan_knows_what_each_rank_holds_of_a_checkpoint(name):
    """It leaves out act-order's four bytes for each input, which count only beside so few outputs as these."""
    for parallel in (
        ParallelLayout(),
        ParallelLayout(2),
        *([ParallelLayout(2, by_expert=True)] if "moe" in name else []),
    ):
        for held, planned in held_and_planned(FIXTURES[name], parallel):
            assert planned == pytest.approx(held, rel=0.04 if "act-order" in name else 0.001)


@pytest.mark.parametrize("kind", AT_LOAD)
def test_the_plan_knows_what_quantizing_at_load_leaves(tiny, kind):
    model = tiny("qwen3_moe", hidden_size=128, intermediate_size=256, moe_intermediate_size=256, head_dim=64)
    for held, planned in held_and_planned(model, ParallelLayout(2), quantization=kind, quantize_head=True):
        assert planned == pytest.approx(held, rel=0.001)
