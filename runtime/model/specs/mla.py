"""Multi-head latent attention. It runs in workers/layers/mla.py.

All heads' keys and values are made from one latent vector for each token. The key cache holds that vector, and the
value cache holds the part of the key that RoPE rotates. Every tp rank caches both whole, and has some of the heads.
"""

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.shard import Shard, channels_of
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices, PageSpec, StateTensor
from hocket.runtime.model.specs.rope import RopeShape
from hocket.runtime.model.specs.tensors import (
    Matrix,
    SmallTensor,
    column_parallel,
    norm_gains,
    replicated,
    row_parallel,
)


class MLASpec(Struct, frozen=True, tag="mla"):
    hidden_size: int
    heads: int
    kv_lora_rank: int  # The size of the latent vector.
    q_lora_rank: int | None  # Set if queries pass through a narrow vector too.
    qk_nope_head_dim: int  # The channels of a query or key that do not rotate.
    v_head_dim: int
    scale: float  # Scores are multiplied by this before the softmax.
    rope: RopeShape
    interleaved: bool  # Whether neighbouring channels rotate together.

    @property
    def head_dim(self) -> int:
        return self.qk_nope_head_dim + self.rope.size

    @property
    def cached_channels(self) -> int:
        return self.kv_lora_rank + self.rope.size

    @property
    def expanded_head_dim(self) -> int:
        """The channels that kv_b_proj makes for one head: the key's part that does not rotate, then the value."""
        return self.qk_nope_head_dim + self.v_head_dim

    def matrices(self, shard: Shard) -> list[Matrix]:
        kv_b_proj = column_parallel(
            "self_attn.kv_b_proj",
            self.heads * self.expanded_head_dim,
            self.kv_lora_rank,
            channels_of(shard.heads, self.expanded_head_dim),
        )
        own_values = channels_of(shard.heads, self.v_head_dim)
        return [
            *self._query_matrices(shard),
            replicated("self_attn.kv_a_proj_with_mqa", self.cached_channels, self.hidden_size),
            kv_b_proj._replace(kind="delicate", dequantized=True),  # The attention kernels multiply by it themselves.
            row_parallel("self_attn.o_proj", self.hidden_size, self.heads * self.v_head_dim, own_values),
        ]

    def small_tensors(self, shard: Shard) -> list[SmallTensor]:
        norms = [norm_gains("self_attn.kv_a_layernorm", self.kv_lora_rank)]
        if self.q_lora_rank:
            norms.append(norm_gains("self_attn.q_a_layernorm", self.q_lora_rank))
        return norms

    @property
    def pages(self) -> PageSpec:
        return PageSpec(
            heads=self.heads,
            kv_heads=1,
            head_dim=self.head_dim,
            cached_sizes=(self.kv_lora_rank, self.rope.size),
            window=None,
            rope=self.rope,
            prefill_flops=2 * (self.head_dim + self.v_head_dim),
            decode_flops=2 * (self.cached_channels + self.kv_lora_rank),  # Decoding attends to the latents themselves.
            cache_codes=self._cache_codes,
        )

    @property
    def recurrent_heads(self) -> int:
        return 0

    def state_tensors(self, shard: Shard) -> list[StateTensor]:
        return []

    def log_tensors(self, shard: Shard) -> list[StateTensor]:
        return []

    def activation_width(self, shard: Shard) -> int:
        heads = len(shard.heads)
        queries = 3 * (self.q_lora_rank or 0) + heads * self.head_dim
        expanded = heads * self.expanded_head_dim
        absorbed = heads * (self.cached_channels + self.kv_lora_rank)
        return queries + 2 * self.cached_channels + 2 * expanded + absorbed

    def commit_kernels(self) -> KernelChoices:
        return {}

    def kernels(self) -> KernelChoices:
        return {"latent_attention": [KernelChoice("latent_attention", "reads each cached vector once for all heads")]}

    def _query_matrices(self, shard: Shard) -> list[Matrix]:
        channels = self.heads * self.head_dim
        own_queries = channels_of(shard.heads, self.head_dim)
        if not self.q_lora_rank:
            return [column_parallel("self_attn.q_proj", channels, self.hidden_size, own_queries)]
        return [
            replicated("self_attn.q_a_proj", self.q_lora_rank, self.hidden_size),
            column_parallel("self_attn.q_b_proj", channels, self.q_lora_rank, own_queries),
        ]

    def _cache_codes(self, keys: str, values: str) -> tuple[str, str]:
        """Only the latent vector is quantized. The rotating part of the key is small, and keeps the model's dtype."""
        supported = keys == "auto" or (keys != "int4" and self.kv_lora_rank in (64, 128, 256, 512))
        if keys != values or not supported:
            raise ConfigError(
                "Latent attention caches one vector for keys and values, which may be fp8 or int8 if it has 64, 128, "
                f"256 or 512 channels. This model's has {self.kv_lora_rank}. Use one of those as --kv-cache-dtype, or "
                "drop it."
            )
        return keys, "auto"
