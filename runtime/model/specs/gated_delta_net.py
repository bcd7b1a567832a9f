"""The gated delta net, a kind of linear attention. It runs in workers/layers/gated_delta_net.py.

It folds each token into a state of fixed size, and has no pages. A tp rank holds whole key heads with their value
heads.
"""

from msgspec import Struct

from hocket.runtime.model.shard import Shard, channels_of
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices, StateTensor
from hocket.runtime.model.specs.tensors import Matrix, SmallTensor, column_parallel, row_parallel


class GatedDeltaNetSpec(Struct, frozen=True, tag="gated_delta_net"):
    hidden_size: int
    key_heads: int
    value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int
    interleaved: bool  # Whether the input projections are stored as two matrices, each ordered by key head.

    @property
    def group_size(self) -> int:
        """The value heads that belong to one key head."""
        return self.value_heads // self.key_heads

    @property
    def group_values(self) -> int:
        """The value channels that belong to one key head."""
        return self.group_size * self.value_head_dim

    @property
    def conv_channels(self) -> int:
        """The channels of one key head that pass the convolution: its query, its key and its values."""
        return 2 * self.key_head_dim + self.group_values

    def matrices(self, shard: Shard) -> list[Matrix]:
        """The input projections, then the output projection.

        The former make queries, keys, values, output gates (z), strengths of writing (b) and rates of forgetting (a),
        in that order.
        """
        heads = shard.key_heads
        if self.interleaved:
            qkvz_sizes = (self.key_head_dim, self.key_head_dim, self.group_values, self.group_values)
            large = [self._in_proj("qkvz", heads, *qkvz_sizes)]
            small = [self._in_proj("ba", heads, self.group_size, self.group_size)]
        else:
            qkv_outputs = self.key_heads * self.conv_channels
            qkv = column_parallel("linear_attn.in_proj_qkv", qkv_outputs, self.hidden_size, *self._qkv_rows(heads))
            large = [qkv, self._in_proj("z", heads, self.group_values)]
            small = [self._in_proj("b", heads, self.group_size), self._in_proj("a", heads, self.group_size)]
        delicate = [matrix._replace(kind="delicate") for matrix in small]
        all_values = self.key_heads * self.group_values
        own_values = channels_of(heads, self.group_values)
        return [*large, *delicate, row_parallel("linear_attn.out_proj", self.hidden_size, all_values, own_values)]

    def small_tensors(self, shard: Shard) -> list[SmallTensor]:
        conv_shape = (self.key_heads * self.conv_channels, 1, self.conv_kernel_size)
        own_value_heads = (channels_of(shard.key_heads, self.group_size),)
        return [
            SmallTensor("linear_attn.norm.weight", (self.value_head_dim,)),
            SmallTensor("linear_attn.conv1d.weight", conv_shape, rows=self._qkv_rows(shard.key_heads)),
            SmallTensor("linear_attn.A_log", (self.value_heads,), rows=own_value_heads, dtype="float32"),
            SmallTensor("linear_attn.dt_bias", (self.value_heads,), rows=own_value_heads, dtype="float32"),
        ]

    @property
    def pages(self) -> None:
        return None

    @property
    def recurrent_heads(self) -> int:
        return self.key_heads

    def state_tensors(self, shard: Shard) -> list[StateTensor]:
        """The last inputs of the convolution, and a matrix for each value head."""
        heads = len(shard.key_heads)
        return [
            StateTensor(shape=(self.conv_kernel_size - 1, heads * self.conv_channels), float32=False),
            StateTensor(shape=(heads * self.group_size, self.key_head_dim, self.value_head_dim), float32=True),
        ]

    def log_tensors(self, shard: Shard) -> list[StateTensor]:
        """A token's inputs of the convolution, its keys, its writes to the matrices, and their decays."""
        heads = len(shard.key_heads)
        return [
            StateTensor(shape=(heads * self.conv_channels,), float32=False),
            StateTensor(shape=(heads, self.key_head_dim), float32=True),
            StateTensor(shape=(heads * self.group_size, self.value_head_dim), float32=True),
            StateTensor(shape=(heads * self.group_size,), float32=True),
        ]

    def activation_width(self, shard: Shard) -> int:
        return len(shard.key_heads) * (2 * self.conv_channels + 4 * self.group_values)

    def kernels(self) -> KernelChoices:
        reason = "prompts in chunks on tensor cores; one pass over the state for a token"
        return {"delta_net": [KernelChoice("delta_net", reason)]}

    def commit_kernels(self) -> KernelChoices:
        reason = "folds the accepted tokens into the states of all layers at once"
        return {"commit_delta": [KernelChoice("commit_delta", reason)]}

    def _qkv_rows(self, heads: range) -> tuple[range, ...]:
        """The channels of those key heads, in a tensor that has all queries, then all keys, then all values."""
        all_keys = self.key_heads * self.key_head_dim
        return (
            channels_of(heads, self.key_head_dim),
            channels_of(heads, self.key_head_dim, offset=all_keys),
            channels_of(heads, self.group_values, offset=2 * all_keys),
        )

    def _in_proj(self, name: str, heads: range, *sizes: int) -> Matrix:
        """A matrix that is stored head by head, each with sections of those sizes. It is held section by section."""
        head_size = sum(sizes)
        rows = []
        if len(sizes) == 1:
            rows.append(channels_of(heads, head_size))
        else:
            for section, size in enumerate(sizes):
                starts = [head * head_size + sum(sizes[:section]) for head in heads]
                rows += [range(start, start + size) for start in starts]
        return column_parallel(f"linear_attn.in_proj_{name}", self.key_heads * head_size, self.hidden_size, *rows)
