"""Attention over one cached vector a token. Every rank makes and caches all of it, and has some of the heads."""

from torch import Tensor

from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.mla.forward import MLAWeights
from hocket.kernels.norm import Norm
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.layers.parameters import column_parallel, load_norm, row_parallel, scaled
from hocket.workers.layers.residual import Residual
from hocket.workers.loading.matrices import Matrices
from hocket.workers.loading.weights import TensorSlice, Weights
from hocket.workers.step import ForwardContext

EPS = 1e-6  # of the inner norms, whatever the config says of the others


class MLAAttention:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, layer: int, angles: Tensor) -> None:
        assert shape.latent
        prefix, latent, heads = f"model.layers.{layer}.self_attn.", shape.latent, shard.heads
        narrow, self.cached = latent.query_rank, sum(shape.cached_sizes)

        def norm(name: str, size: int) -> Norm:
            return load_norm(weights, shape, prefix + name, size=size)._replace(eps=EPS)

        q = prefix + ("q_b_proj" if narrow else "q_proj"), shape.heads * shape.head_dim, scaled(heads, shape.head_dim)
        kv = prefix + "kv_a_proj_with_mqa", self.cached, range(self.cached)
        self.first = column_parallel(
            weights, shape, False, (prefix + "q_a_proj", narrow, range(narrow)) if narrow else q, kv
        )
        self.widen = (
            (column_parallel(weights, shape, False, q, inputs=narrow), norm("q_a_layernorm", narrow))
            if narrow
            else None
        )
        size, values = shape.head_dim - shape.rope.size + latent.value_size, latent.value_size
        part = TensorSlice(
            prefix + "kv_b_proj.weight", (shape.heads * size, latent.rank), (scaled(heads, size), range(latent.rank))
        )
        up = Matrices(weights, shape.quantization).plain(part).reshape(len(heads), size, latent.rank)
        self.latent = MLAWeights(
            norm("kv_a_layernorm", latent.rank), angles, up, values, shape.attention_scale, latent.interleaved
        )
        self.out = row_parallel(weights, shape, False, prefix + "o_proj", shape.heads * values, scaled(heads, values))

    def __call__(self, x: Residual, norm: Norm, step: ForwardContext, cache: Cache, tokens: Tokens) -> Tensor:
        q, kv = x.project(norm, self.first).tensor_split([-self.cached], 1)
        if self.widen:
            q = step.kernels.linear(q.contiguous(), *self.widen)
        return step.kernels.latent_attention(q, kv, self.latent, cache, tokens, step.work)
