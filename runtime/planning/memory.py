"""What a rank's memory goes to, from the model's shape alone."""

from msgspec import Struct

from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard

MIB = 2**20
ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
GRAPH_TOKENS = 2048  # Longer steps keep a GPU busy for longer than it takes to launch their kernels.
SCORED_AT_ONCE = 64  # positions whose logprobs are computed together
CUDA_BYTES = 700 * MIB  # the context, kernels and cuBLAS
NCCL_BYTES = 1024 * MIB
GRAPH_BYTES_A_LAYER = 5 * MIB  # for all the executable graphs


class RankMemory(Struct, frozen=True):
    """In bytes."""

    weights: int
    rows: int  # each running request's tokens, pages and penalties, and the RoPE table
    activations: int  # of a step that runs outside the graphs
    graphs: int
    libraries: int
    token: int  # in the cache

    @property
    def fixed(self) -> int:
        return self.weights + self.rows + self.activations + self.graphs + self.libraries


def weight_count(shape: ModelShape, shard: Shard, experts_read: float | None = None) -> int:
    """How many numbers a rank's weights hold; or how many a step reads, given the share of experts that it uses."""
    hidden, queries = shape.hidden, len(shard.heads) * shape.head_size
    qkv = queries + 2 * len(shard.kv_heads) * shape.head_size
    attention = (qkv + queries + 2) * hidden + qkv * shape.qkv_bias + hidden * shape.out_bias
    attention += 2 * shape.head_size * shape.qk_norm
    mlp = 3 * len(shard.inner) * hidden + (2 * len(shard.inner) + hidden) * shape.mlp_bias
    tables = 1 if shape.tied_head or experts_read is not None else 2
    total = shape.layers * (attention + mlp) + hidden + tables * shard.vocabulary_slots * hidden
    if shape.experts:
        banks = 3 * len(shard.experts) * len(shard.expert_inner) * hidden
        read = banks if experts_read is None else round(banks * experts_read)
        total += len(shape.experts.layers) * (read + shape.experts.count * hidden - mlp)
    return total


def _activations(shape: ModelShape, shard: Shard, itemsize: int, tokens: int, rows: int) -> int:
    """The peak of a forward pass or of sampling, and a tenth more for gaps between allocations."""
    widths = [(2 * len(shard.heads) + 2 * len(shard.kv_heads)) * shape.head_size]
    if not shape.experts or len(shape.experts.layers) < shape.layers:
        widths.append(3 * len(shard.inner))
    if shape.experts:
        widths.append(shape.experts.top_k * (len(shard.expert_inner) + shape.hidden) + 4 * shape.experts.count)
    forward = tokens * (3 * shape.hidden + max(widths)) * itemsize
    logit_copies = 2 if len(shard.vocabulary) == shape.vocabulary else 3  # with the sampler's scratch, and a gather's
    return int(1.1 * max(forward, logit_copies * rows * shape.vocabulary * 4))


def rank_memory(
    shape: ModelShape, shard: Shard, dtype: str, length: int, rows: int, step_tokens: int, gpu: bool, graphs: bool
) -> RankMemory:
    itemsize, sharded = ITEMSIZES[dtype], len(shard.heads) < shape.heads
    pool = _activations(shape, shard, itemsize, min(step_tokens, GRAPH_TOKENS), rows)
    return RankMemory(
        weights=weight_count(shape, shard) * itemsize,
        rows=rows * (8 * shape.vocabulary + 5 * length + shape.hidden * itemsize) + 4 * length * shape.head_size,
        activations=_activations(shape, shard, itemsize, step_tokens, max(rows, 2 * SCORED_AT_ONCE)),
        graphs=pool + GRAPH_BYTES_A_LAYER * shape.layers if gpu and graphs else 0,
        libraries=CUDA_BYTES + NCCL_BYTES * sharded if gpu else 0,
        token=2 * shape.layers * len(shard.kv_heads) * shape.head_size * itemsize,
    )
