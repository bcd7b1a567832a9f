"""Grouped-query attention, which includes multi-head attention. It runs in workers/layers/gqa.py."""

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.shard import Shard, channels_of
from hocket.runtime.model.specs.protocols import SIGMOID_GATE, KernelChoice, KernelChoices, PageSpec, StateTensor
from hocket.runtime.model.specs.rope import RopeShape
from hocket.runtime.model.specs.tensors import Matrix, SmallTensor, column_parallel, norm_gains, row_parallel


class GQASpec(Struct, frozen=True, tag="gqa"):
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # Scores are multiplied by this before the softmax.
    rope: RopeShape
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False  # Whether each head has a learned score that takes part in the softmax, and has no value.
    gated: bool = False  # Whether q_proj has a gate after each query, whose sigmoid scales that head's result.
    input_size: int | None = None  # Set if q, k and v are projected from something wider than the hidden state.

    def matrices(self, shard: Shard) -> list[Matrix]:
        hidden = self.hidden_size
        inputs = self.input_size or hidden
        query_channels = self.heads * self.head_dim
        kv_channels = self.kv_heads * self.head_dim
        own_queries = channels_of(shard.heads, self.head_dim)
        own_kv = channels_of(shard.kv_heads, self.head_dim)
        q_outputs = query_channels
        q_rows = [own_queries]
        if self.gated:
            q_outputs = 2 * query_channels
            q_rows = self._queries_then_gates(shard.heads)
        return [
            column_parallel("self_attn.q_proj", q_outputs, inputs, *q_rows, bias=self.qkv_bias),
            column_parallel("self_attn.k_proj", kv_channels, inputs, own_kv, bias=self.qkv_bias),
            column_parallel("self_attn.v_proj", kv_channels, inputs, own_kv, bias=self.qkv_bias),
            row_parallel("self_attn.o_proj", hidden, query_channels, own_queries, bias=self.out_bias),
        ]

    def small_tensors(self, shard: Shard) -> list[SmallTensor]:
        return [*self.head_norms(), *self.sink_scores(shard)]

    def head_norms(self) -> list[SmallTensor]:
        if not self.qk_norm:
            return []
        return [norm_gains("self_attn.q_norm", self.head_dim), norm_gains("self_attn.k_norm", self.head_dim)]

    def sink_scores(self, shard: Shard) -> list[SmallTensor]:
        if not self.sinks:
            return []
        return [SmallTensor("self_attn.sinks", (self.heads,), rows=(shard.heads,), dtype="float32")]

    @property
    def pages(self) -> PageSpec:
        return PageSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            cached_sizes=(self.head_dim, self.head_dim),
            window=self.window,
            rope=self.rope,
            prefill_flops=4 * self.head_dim,
            decode_flops=0,
            cache_codes=self._cache_codes,
            supports_key_rotation=True,
            supports_cascade=True,
            has_sinks=self.sinks,
        )

    @property
    def recurrent_heads(self) -> int:
        return 0

    def state_tensors(self, shard: Shard) -> list[StateTensor]:
        return []

    def log_tensors(self, shard: Shard) -> list[StateTensor]:
        return []

    def activation_width(self, shard: Shard) -> int:
        q_proj, k_proj, v_proj, _ = self.matrices(shard)
        return 2 * q_proj.outputs + k_proj.outputs + v_proj.outputs

    def commit_kernels(self) -> KernelChoices:
        return {}

    def kernels(self) -> KernelChoices:
        choices = {
            "rope": [KernelChoice("rope_and_store", "head norms, rotation and the cache write in one pass")],
            "decode_attention": [
                KernelChoice("decode_attention", "splits contexts over the GPU; one KV read for a query group")
            ],
            "prefill_attention": [KernelChoice("prefill_attention", "tiles of queries, straight over the pages")],
        }
        if self.gated:
            choices["sigmoid_gate"] = [SIGMOID_GATE]
        return choices

    def _queries_then_gates(self, heads: range) -> list[range]:
        size = self.head_dim
        queries = [range(2 * head * size, (2 * head + 1) * size) for head in heads]
        gates = [range(query.stop, query.stop + size) for query in queries]
        return queries + gates

    def _cache_codes(self, keys: str, values: str) -> tuple[str, str]:
        quantized = keys != "auto" or values != "auto"
        if quantized and self.head_dim not in (64, 128, 256):
            raise ConfigError(
                f"A quantized cache needs heads of 64, 128 or 256 channels, and this model's have {self.head_dim}. "
                "Drop --kv-cache-dtype, --key-cache-dtype and --value-cache-dtype."
            )
        return keys, values
