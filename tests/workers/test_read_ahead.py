"""A rank reads its ranges of the weights in blocks, before it touches their mapping."""

from unittest import mock

import pytest
import torch

from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.files.headers import read_header
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import parse_options
from hocket.workers.loading import read_ahead
from hocket.workers.loading.weights import SafetensorsSource, Weights
from hocket.workers.models.decoder import Decoder
from support.processes import wait_for
from support.quantized import FIXTURES
from support.threads import threaded_llm

FILE = "model.safetensors"
BLOCK = 256
MATRICES = (".weight", ".qweight", ".weight_packed", "_proj")


@pytest.fixture
def blocks(monkeypatch):
    """The offsets of the blocks that were read."""
    offsets = []
    monkeypatch.setattr(read_ahead, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(read_ahead, "read_block", lambda path, offset: offsets.append(offset))
    return offsets


def load(path, shape, shard):
    """The bytes of all that the rank keeps."""
    kept = []

    class Recording(Weights):
        def keep(self, weight):
            tensors = [weight] if isinstance(weight, torch.Tensor) else weight.tensors().values()
            kept.extend(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
            return weight

    source = SafetensorsSource([path], shape)
    source.start_reading_ahead(shard.layers)
    Decoder(Recording(source, torch.device("cpu"), torch.float32), shape, shard, 8)
    source.close()
    return kept


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("llama", ParallelLayout(3)),
        ("llama", ParallelLayout(pp_size=2)),
        ("gpt_oss", ParallelLayout(2)),
        ("granitemoe", ParallelLayout(2, by_expert=True)),
        ("qwen3_next", ParallelLayout(3)),
        ("awq-moe", ParallelLayout(2)),
        ("gptq-dynamic-moe", ParallelLayout(2)),
        ("ct-w4a16-moe", ParallelLayout(2)),
        ("bnb-nf4-double-moe", ParallelLayout(2)),
    ],
    ids=str,
)
def test_a_rank_reads_ahead_all_that_it_uses_and_leaves_out_the_rest(tiny, tmp_path, blocks, name, parallel):
    """The matrices are overwritten wherever no block was read, and the rank must get the same weights from them."""
    model = FIXTURES.get(name) or tiny(name)
    shape = open_checkpoint(parse_options(model, skip_tokenizer_init=True)).shape
    shard = shard_model(shape, parallel)[-1]
    wanted = load(model / FILE, shape, shard)
    assert len(blocks) == len(set(blocks))

    original = (model / FILE).read_bytes()
    data = bytearray(original)
    for tensor_name, tensor in read_header(model / FILE).items():
        if tensor_name.endswith(MATRICES):
            data[tensor.start : tensor.stop] = bytes(tensor.nbytes)
    for offset in blocks:
        data[offset : offset + BLOCK] = original[offset : offset + BLOCK]
    assert len(blocks) * BLOCK < 0.85 * len(original)
    (tmp_path / FILE).write_bytes(data)
    assert load(tmp_path / FILE, shape, shard) == wanted


def test_the_next_layer_of_the_rank_is_read_while_this_one_loads(tiny, blocks):
    tensors = read_header(tiny("qwen3_moe") / FILE)
    ahead = read_ahead.ReadAhead(tensors, layers=range(2))
    names = [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(3)]

    def has_read(name):
        return any(tensors[name].start <= offset < tensors[name].stop for offset in blocks)

    ahead.wait_for(names[0], 0, 1)
    assert has_read(names[0])
    wait_for(lambda: has_read(names[1]))
    ahead.wait_for(names[1], 0, 1)
    ahead.close()
    assert not has_read(names[2])


def test_a_worker_reads_its_file_in_large_blocks(tiny, monkeypatch):
    sent = []
    sendfile = read_ahead.os.sendfile
    monkeypatch.setattr(read_ahead.os, "sendfile", lambda *arguments: sent.append(sendfile(*arguments)))
    with threaded_llm(tiny(), skip_tokenizer_init=True):
        assert sent == [(tiny() / FILE).stat().st_size]


def test_a_python_that_cannot_ask_what_is_cached_still_reads_the_block(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    path.write_bytes(bytes(100))
    monkeypatch.delattr("os.RWF_NOWAIT", raising=False)
    with mock.patch("os.sendfile") as sendfile:
        read_ahead.read_block(path, 0)
    assert sendfile.call_count == 1
