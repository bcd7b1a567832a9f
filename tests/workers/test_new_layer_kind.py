"""Adds a kind of block as docs/models.md says: a spec, a class, a kernel, and one entry in one table.

The block projects each token, takes the mean over its request's tokens so far, scales that, and projects it back.
"""

from typing import Protocol

import msgspec
import pytest
import torch
from torch import Tensor

from hocket.kernels.gated_delta.layer import State
from hocket.kernels.kv_cache.layout import Tokens
from hocket.runtime.model.decoding import decode_kind
from hocket.runtime.model.families.llama import llama
from hocket.runtime.model.families.reading import with_attention
from hocket.runtime.model.families.table import FAMILIES
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import channels_of
from hocket.runtime.model.specs.protocols import KernelChoice, StateTensor
from hocket.runtime.model.specs.table import BLOCK_KINDS
from hocket.runtime.model.specs.tensors import SmallTensor, column_parallel, row_parallel
from hocket.runtime.planning.memory import weight_count
from hocket.workers.kernel_table import Role
from support.checkpoints import tiny_model
from support.oracle import generate, random_prompts
from support.threads import threaded_llm

HEADS = 3
HEAD_DIM = 8


class RunningMeanSpec(msgspec.Struct, frozen=True, tag="running_mean"):
    hidden_size: int
    heads: int
    head_dim: int

    def matrices(self, shard):
        channels = self.heads * self.head_dim
        own = channels_of(shard.key_heads, self.head_dim)
        return [
            column_parallel("self_attn.in_proj", channels, self.hidden_size, own),
            row_parallel("self_attn.out_proj", self.hidden_size, channels, own),
        ]

    def small_tensors(self, shard):
        own = channels_of(shard.key_heads, self.head_dim)
        return [SmallTensor("self_attn.gains", (self.heads * self.head_dim,), rows=(own,))]

    @property
    def pages(self):
        return None

    @property
    def recurrent_heads(self):
        return self.heads

    def state_tensors(self, shard):
        """The number of tokens so far, and their sum."""
        channels = len(shard.key_heads) * self.head_dim
        return [StateTensor(shape=(1,), float32=True), StateTensor(shape=(channels,), float32=True)]

    def log_tensors(self, shard):
        """This block keeps no log, so a model that has it cannot speculate."""
        return None

    def activation_width(self, shard):
        return 2 * len(shard.key_heads) * self.head_dim

    def kernels(self):
        return {"running_mean": [KernelChoice("running_mean", "one pass over the tokens")]}

    def commit_kernels(self):
        return {}


def running_mean_torch(x: Tensor, state: State, tokens: Tokens) -> Tensor:
    counts, sums, _ = state
    out = torch.zeros_like(x)
    for token, (slot, position) in enumerate(zip(tokens.slots.tolist(), tokens.positions.tolist(), strict=True)):
        if slot < 0:  # This token is padding.
            continue
        if position == 0:
            counts[slot] = 0
            sums[slot] = 0
        counts[slot] += 1
        sums[slot] += x[token]
        out[token] = sums[slot] / counts[slot]
    return out


class RunningMeanKernel(Protocol):
    def __call__(self, x: Tensor, state: State, tokens: Tokens, /) -> Tensor: ...


RUNNING_MEAN = Role[RunningMeanKernel]("running_mean", running_mean_torch)


class RunningMean:
    def __init__(self, spec, load, shard, ropes):
        in_proj, out_proj = spec.matrices(shard)
        self.in_proj = load.column_parallel(in_proj)
        self.gains = load.tensor(*spec.small_tensors(shard))
        self.out_proj = load.row_parallel(out_proj)

    def __call__(self, hidden, step, state, tokens):
        kernel = step.kernels.for_role(RUNNING_MEAN)
        return kernel(hidden.project(self.in_proj), state, tokens) * self.gains

    @staticmethod
    def work_sizes(spec, shard, itemsize, device):
        return None


def llama_with_running_mean(config):
    """The family, whose first layer has the new block."""
    shape = llama(config)
    return with_attention(shape, RunningMeanSpec(shape.hidden_size, HEADS, HEAD_DIM), layers={0})


class WholeSequenceMean(torch.nn.Module):
    """The same block for transformers' Llama, computed for a whole sequence at once and without a state."""

    def __init__(self, hidden_size):
        super().__init__()
        self.in_proj = torch.nn.Linear(hidden_size, HEADS * HEAD_DIM, bias=False)
        self.gains = torch.nn.Parameter(8 * torch.randn(HEADS * HEAD_DIM))
        self.out_proj = torch.nn.Linear(HEADS * HEAD_DIM, hidden_size, bias=False)

    def forward(self, hidden_states, **_):
        sums = self.in_proj(hidden_states).cumsum(1)
        counts = torch.arange(1, sums.shape[1] + 1)[:, None]
        return self.out_proj(sums / counts * self.gains), None


@pytest.mark.parametrize("tp_size", [1, 2])
def test_one_entry_in_one_table_takes_a_new_block_through_planner_loader_and_runner(tmp_path, monkeypatch, tp_size):
    model = tiny_model("llama").eval()
    model.model.layers[0].self_attn = WholeSequenceMean(model.config.hidden_size)
    model.save_pretrained(tmp_path)
    monkeypatch.setitem(BLOCK_KINDS, RunningMeanSpec, f"{__name__}:RunningMean")
    monkeypatch.setitem(FAMILIES, "LlamaForCausalLM", llama_with_running_mean)

    prompts = random_prompts(30, 5)
    # The first prompt takes several steps, so the block's state must last between them.
    options = dict(tensor_parallel_size=tp_size, max_num_batched_tokens=12, max_num_seqs=4, skip_tokenizer_init=True)
    with threaded_llm(tmp_path, **options) as llm:
        shape = llm._frontend.checkpoint.shape
        plan = llm._frontend.ready.plan
        results = generate(llm, prompts, max_tokens=4, logprobs=0)

    # These ranks are threads. Processes get the shape as a message.
    assert msgspec.json.decode(msgspec.json.encode(shape), type=ModelShape, dec_hook=decode_kind) == shape
    assert plan.kernel("running_mean", 1) == "running_mean_torch"
    assert weight_count(shape, shape.whole) == sum(parameter.numel() for parameter in model.parameters())
    for prompt, result in zip(prompts, results, strict=True):
        answer = result.outputs[0]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer.token_ids]), use_cache=False).logits[0]
        expected = logits[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        got = [entry[token].logprob for entry, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        assert answer.token_ids == expected.indices.tolist()
        assert got == pytest.approx(expected.values.tolist(), abs=2e-4)
