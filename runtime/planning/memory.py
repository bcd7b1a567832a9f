"""What a rank's memory goes to, from the model's shape alone."""

from msgspec import Struct

from hocket.runtime.model.cache_layout import CacheLayout
from hocket.runtime.model.mixers import state_bytes
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.layer_schemes import model_schemes
from hocket.runtime.model.quantization.schemes import Code
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.runtime.planning.footprint import held_weights
from hocket.runtime.planning.hardware import is_eight_bit

MIB = 2**20
ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
GRAPH_TOKENS = 2048  # Longer steps keep a GPU busy for longer than it takes to launch their kernels.
EXPERT_TOKENS = 8192  # Experts take what arrives from the lanes this many at a time, or a step's worth if that is more.
SCORED_AT_ONCE = 64  # positions whose logprobs are computed together
CUDA_BYTES = 700 * MIB  # the context, kernels and cuBLAS
NCCL_BYTES = 1024 * MIB  # for each kind of parallelism
GRAPH_BYTES_A_LAYER = 5 * MIB  # for all the executable graphs


class RankMemory(Struct, frozen=True):
    """In bytes."""

    weights: int
    rows: int  # each running request's tokens, pages, penalties and state, and the RoPE table
    activations: int  # of a step that runs outside the graphs
    graphs: int
    libraries: int
    token: int  # in the cache
    quantized: bool = False
    states: int = 0  # the part of `rows` that recurrent layers take, with their snapshots

    @property
    def fixed(self) -> int:
        return self.weights + self.rows + self.activations + self.graphs + self.libraries


class EngineSizes(Struct, frozen=True):
    """The most that a replica's steps hold."""

    length: int  # of a request
    rows: int
    step_tokens: int
    graph_tokens: int  # in a step with prompts that replays from a graph; 0 without graphs
    peer_tokens: int  # in a step that is summed through the peers' memory
    cache: CacheLayout
    snapshots: int = 0


def sparse_layers(shape: ModelShape, shard: Shard) -> int:
    return len(shape.experts.layers.intersection(shard.layers)) if shape.experts else 0


def request_state_bytes(shape: ModelShape, shard: Shard, itemsize: int) -> int:
    layers = len(shape.recurrent_layers.intersection(shard.layers))
    return layers * state_bytes(shape.delta, len(shard.key_heads), itemsize) if shape.delta else 0


def weight_count(shape: ModelShape, shard: Shard) -> int:
    return sum(held.numbers for held in held_weights(shape, shard))


def weight_bytes(shape: ModelShape, shard: Shard, itemsize: int) -> int:
    """With scales and zeros. `itemsize` is that of the weights that are not quantized."""
    return sum(held.bytes(itemsize) for held in held_weights(shape, shard))


def _activations(
    shape: ModelShape, shard: Shard, parallel: ParallelLayout, itemsize: int, tokens: int, rows: int
) -> int:
    """The peak of a forward pass or of sampling, and a tenth more for gaps between allocations."""
    widths = [
        shard.mixer(shape, each).activations * (1 + (parallel.ranks > parallel.pp_size)) for each in (False, True)
    ]
    if sparse_layers(shape, shard) < len(shard.layers):
        widths.append(3 * len(shard.inner))
    if shape.experts:
        routed = shape.experts.top_k * (len(shard.expert_inner) + shape.hidden_size) + 4 * shape.experts.count
        # At worst every token goes to every lane: sent and received, then computed, joined and returned.
        exchanged = 4 * parallel.dp_size * (shape.hidden_size + 4 * shape.experts.top_k) if parallel.dp_size > 1 else 0
        widths.append(
            routed * min(parallel.dp_size, -(-EXPERT_TOKENS // tokens)) + exchanged + 3 * len(shard.shared_inner)
        )
    forward = tokens * (3 * shape.hidden_size + max(widths)) * itemsize
    logit_copies = 2 if parallel.tp_size == 1 else 3  # with the sampler's scratch, and a gather's
    return int(1.1 * max(forward, shard.last * logit_copies * rows * shape.logits * 4))


def _dequantized(shape: ModelShape, shard: Shard, eight_bit: frozenset[Code]) -> int:
    """Numbers in the largest fused matrix that a long step unpacks. Experts are multiplied as they are held."""
    sizes = [0]
    for layer, numbers in model_schemes(shape).layers.items():
        *first, last = (matrix.outputs * matrix.inputs for matrix in shard.mixer(shape, layer.recurrent).matrices)
        fused = [(sum(first), layer.mixer[:-1]), (last, layer.mixer[-1:])]
        if mlp := layer.shared if layer.sparse else layer.mlps[0][0]:
            size = shape.hidden_size * len(shard.shared_inner if layer.sparse else shard.inner)
            fused += [(2 * size, (mlp.gate, mlp.up)), (size, (mlp.down,))]
        if not numbers.isdisjoint(shard.layers):
            sizes += [size for size, schemes in fused if any(s and not is_eight_bit(s, eight_bit) for s in schemes)]
    return max(sizes)


def rank_memory(
    shape: ModelShape,
    shard: Shard,
    parallel: ParallelLayout,
    dtype: str,
    sizes: EngineSizes,
    gpu: bool,
    eight_bit: frozenset[Code] = frozenset(),
) -> RankMemory:
    itemsize, rows, layers = ITEMSIZES[dtype], sizes.rows, len(shard.layers)
    state = shape.hidden_size * itemsize  # of one token
    # A stage keeps what it received, and what it has sent for the steps in flight.
    relayed = (parallel.pp_size > 1) * (parallel.pp_size + 2) * sizes.step_tokens * state
    scratch = _dequantized(shape, shard, eight_bit) * itemsize if gpu and shape.quantization else 0
    pool = _activations(shape, shard, parallel, itemsize, max(sizes.graph_tokens, rows), rows) + scratch
    groups = (parallel.tp_size > 1) + (parallel.dp_size > 1 and bool(shape.experts)) + (parallel.pp_size > 1)
    states = (rows + sizes.snapshots) * request_state_bytes(shape, shard, itemsize)
    angles = 4 * sizes.length * shape.rope.size * (2 if shape.local_rope else 1)
    cached = sizes.cache.token_bytes(shard.layers, len(shard.kv_heads), shape.cached_sizes, itemsize)
    return RankMemory(
        weights=weight_bytes(shape, shard, itemsize),
        rows=rows * (8 * shape.logits * shard.last + 5 * sizes.length + state) + angles + states,
        activations=_activations(shape, shard, parallel, itemsize, sizes.step_tokens, max(rows, 2 * SCORED_AT_ONCE))
        + relayed
        + scratch,
        graphs=pool + GRAPH_BYTES_A_LAYER * layers if sizes.graph_tokens else 0,
        libraries=CUDA_BYTES + NCCL_BYTES * groups + 2 * parallel.tp_size * sizes.peer_tokens * state if gpu else 0,
        token=max(1, cached),  # A stage may have no layer with pages.
        states=states,
        quantized=shape.quantization is not None,
    )
