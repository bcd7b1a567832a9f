"""What each kind of layer must answer, so that no other code has to ask which kind it is.

A layer has two blocks: attention (GQA, MLA or a gated delta net), then a feed-forward block (an MLP or MoE). Each kind
of block has a spec in this folder: a frozen msgspec Struct of its sizes, with the methods below. Specs import no torch.
The code that runs a block is in workers/layers, and table.py pairs the two.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from msgspec import Struct

from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.rope import RopeShape
from hocket.runtime.model.specs.tensors import Matrix, ModuleKind, SmallTensor


class KernelChoice(Struct, frozen=True):
    """The name of one of a role's kernels, and why it runs for steps of up to `most_tokens` tokens."""

    kernel: str
    reason: str
    most_tokens: int | None = None
    source: Literal["rule", "measured"] = "rule"


# The choices for each role. A step runs the first choice that admits its number of tokens.
KernelChoices = dict[str, list[KernelChoice]]

SIGMOID_GATE = KernelChoice("sigmoid_gated", "scales a block's results in place")


class PageSpec(NamedTuple):
    """What a layer keeps in the paged KV cache, and what it costs to attend to that."""

    heads: int
    kv_heads: int
    head_dim: int  # The size of a query.
    cached_sizes: tuple[int, int]  # The channels of one KV head in the key cache and in the value cache.
    window: int | None
    rope: RopeShape
    prefill_flops: int  # For one query head and one key.
    decode_flops: int  # The same in decoding, or 0 if reading the cache always takes longer.
    # Takes the cache dtypes that the user wants for keys and values, such as "fp8". Returns those to use, or raises.
    cache_codes: Callable[[str, str], tuple[str, str]]
    supports_key_rotation: bool = False
    supports_cascade: bool = False
    has_sinks: bool = False


class StateTensor(NamedTuple):
    """One tensor of the state that a recurrent layer keeps for one request on one rank, or of its log."""

    shape: tuple[int, ...]
    float32: bool  # Otherwise it has the model's dtype.


class BlockSpec(Protocol):
    def matrices(self, shard: Shard) -> list[Matrix]:
        """The linear layers that every token passes. The tp ranks sum the results of the last one."""

    def small_tensors(self, shard: Shard) -> list[SmallTensor]:
        """All other parameters, except the biases of those matrices and the weights of routed experts."""


@runtime_checkable  # msgspec checks the specs that it decodes.
class AttentionSpec(BlockSpec, Protocol):
    """A block in which tokens read earlier tokens, from pages or from a recurrent state."""

    @property
    def pages(self) -> PageSpec | None:
        """None for a recurrent layer. A model's paged layers may differ only in their window and their RoPE."""

    @property
    def recurrent_heads(self) -> int:
        """The number of heads that `Shard.key_heads` is a slice of, or 0 for a paged layer."""

    def state_tensors(self, shard: Shard) -> list[StateTensor]:
        """Empty for a paged layer. All of a model's recurrent layers must have the same."""

    def log_tensors(self, shard: Shard) -> list[StateTensor] | None:
        """What a recurrent layer logs for each token of a step that verifies drafts, in place of changing its state.

        It is empty for a paged layer. None says that the layer cannot take tokens back, which rules out speculation.
        """

    def activation_width(self, shard: Shard) -> int:
        """The most numbers that one token has in this block at once."""

    def kernels(self) -> KernelChoices:
        """The kernels that this block calls, apart from norms and matrix products."""

    def commit_kernels(self) -> KernelChoices:
        """The kernel that applies a recurrent layer's log to its state. Only a plan with a drafter has it."""


@runtime_checkable
class FeedForwardSpec(BlockSpec, Protocol):
    """A block that treats each token by itself."""

    @property
    def num_experts(self) -> int:
        """The number of routed experts, which is 0 for a dense block."""

    def expert_matrices(self, shard: Shard) -> list[Matrix]:
        """The matrices of one routed expert. A "{}" in a name stands for the expert's number."""

    def modules(self, whole: Shard) -> Iterator[tuple[str, ModuleKind]]:
        """Every module that a quantization config may name, in every spelling."""

    def activation_width(self, shard: Shard, dp_size: int, expert_copies: int) -> int:
        """The most numbers that one token has in this block at once.

        The experts compute up to `expert_copies` tokens at a time for each of this rank's own.
        """

    def kernels(self, all_to_all: bool) -> KernelChoices:
        """The kernels that this block calls. `all_to_all` is whether tokens travel between dp ranks."""


class LayerSpec(Struct, frozen=True, cache_hash=True):
    attention: AttentionSpec
    feed_forward: FeedForwardSpec

    @property
    def blocks(self) -> tuple[AttentionSpec, FeedForwardSpec]:
        return self.attention, self.feed_forward
