"""What a rank's memory goes to, computed from the model's shape alone."""

import math

from msgspec import Struct

from hocket.runtime.model.cache_layout import CacheLayout
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.quantization.layer_schemes import model_schemes
from hocket.runtime.model.quantization.schemes import Code
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import StateTensor
from hocket.runtime.planning.hardware import is_eight_bit

MIB = 2**20
ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
GRAPH_TOKENS = 2048  # Longer steps keep a GPU busy for longer than it takes to launch their kernels.
EXPERT_TOKENS = 8192  # Experts take dispatched tokens this many at a time, or a step's worth if that is more.
SCORED_AT_ONCE = 64  # The logprobs of this many prompt positions are computed together.
FORK_SNAPSHOTS = 4  # The snapshots that are set aside for prefixes that conversations share, such as system prompts.
CUDA_BYTES = 700 * MIB  # For the context, the kernels and cuBLAS.
NCCL_BYTES = 1024 * MIB  # For each kind of parallelism in use.
GRAPH_BYTES_A_LAYER = 5 * MIB  # For all the executable CUDA graphs together.
_FRAGMENTATION = 1.1  # Gaps between allocations add about a tenth to the activations.
_FLOAT32_BYTES = 4


class RankMemory(Struct, frozen=True):
    """Sizes in bytes. Several of these names are also keys in the output of `hocket plan --json`."""

    weights: int
    rows: int  # Each request slot's tokens, page tables, token counts and recurrent state, and the RoPE tables.
    activations: int  # The peak of a step that runs outside the CUDA graphs.
    graphs: int
    libraries: int
    token: int  # One token in the KV cache.
    quantized: bool = False
    states: int = 0  # How much of `rows` the recurrent layers take, with their snapshots.
    drafter_weights: int = 0  # How much of `weights` the drafter takes.
    drafter_token: int = 0  # How much of `token` it takes.

    @property
    def fixed(self) -> int:
        """Everything but the KV cache."""
        return self.weights + self.rows + self.activations + self.graphs + self.libraries


class EngineSizes(Struct, frozen=True):
    """The upper limits that a rank's buffers are sized for."""

    max_model_len: int
    slots: int
    step_tokens: int
    graph_tokens: int  # The longest step with prompts that replays from a CUDA graph, or 0 without graphs.
    peer_tokens: int  # The longest step that is all-reduced through symmetric memory.
    cache: CacheLayout
    snapshots: int = 0


def moe_layer_count(shape: ModelShape, shard: Shard) -> int:
    return sum(1 for layer in shard.layers if shape.layer_specs[layer].feed_forward.num_experts)


def request_state_bytes(shape: ModelShape, shard: Shard, itemsize: int) -> int:
    """What one request keeps in all of a rank's recurrent layers."""
    layer_bytes = state_bytes(shape.state_tensors(shard), itemsize)
    return len(shape.recurrent_layers.intersection(shard.layers)) * layer_bytes


def state_bytes(tensors: list[StateTensor], itemsize: int) -> int:
    return sum(math.prod(tensor.shape) * (_FLOAT32_BYTES if tensor.float32 else itemsize) for tensor in tensors)


def weight_count(shape: ModelShape, shard: Shard) -> int:
    return sum(held.numbers for held in shape.kind.held_weights(shape, shard))


def weight_bytes(shape: ModelShape, shard: Shard, itemsize: int) -> int:
    """This includes scales and zeros. `itemsize` is that of the weights that are not quantized."""
    return sum(held.bytes(itemsize) for held in shape.kind.held_weights(shape, shard))


def logit_bytes(shape: ModelShape, parallel: ParallelLayout, rows: int) -> int:
    """What sampling from that many rows of logits takes."""
    copies = 2 if parallel.tp_size == 1 else 3  # The logits, the sampler's scratch, and the gather's input.
    return copies * rows * shape.logits * _FLOAT32_BYTES


def rank_memory(
    shape: ModelShape,
    shard: Shard,
    parallel: ParallelLayout,
    dtype: str,
    sizes: EngineSizes,
    gpu: bool,
    eight_bit: frozenset[Code] = frozenset(),
) -> RankMemory:
    itemsize = ITEMSIZES[dtype]
    hidden_bytes = shape.hidden_size * itemsize  # The hidden state of one token.
    scratch = 0
    if gpu and shape.quantization:
        scratch = _largest_dequantized(shape, shard, eight_bit) * itemsize

    logit_rows = max(sizes.slots, 2 * SCORED_AT_ONCE)
    activations = scratch + _peak_activations(shape, shard, parallel, itemsize, sizes.step_tokens, logit_rows)
    if parallel.pp_size > 1:  # A stage keeps what it received, and what it has sent for the steps in flight.
        activations += (parallel.pp_size + 2) * sizes.step_tokens * hidden_bytes

    graphs = 0
    if sizes.graph_tokens:
        longest_graph = max(sizes.graph_tokens, sizes.slots)
        graph_pool = scratch + _peak_activations(shape, shard, parallel, itemsize, longest_graph, sizes.slots)
        graphs = graph_pool + GRAPH_BYTES_A_LAYER * len(shard.layers)

    libraries = 0
    if gpu:
        symmetric_buffer = 2 * parallel.tp_size * sizes.peer_tokens * hidden_bytes
        libraries = CUDA_BYTES + NCCL_BYTES * _nccl_groups(shape, parallel) + symmetric_buffer

    sampler_bytes = 8 * shape.logits if shard.last else 0
    slot_bytes = sampler_bytes + 5 * sizes.max_model_len + hidden_bytes  # A position has an id and a share of a page.
    rope_tables = _FLOAT32_BYTES * sizes.max_model_len * sum(rope.size for rope in shape.ropes())
    states = (sizes.slots + sizes.snapshots) * request_state_bytes(shape, shard, itemsize)
    token_bytes = sizes.cache.token_bytes(shard.layers, len(shard.kv_heads), shape.cached_sizes, itemsize)
    return RankMemory(
        weights=weight_bytes(shape, shard, itemsize),
        rows=sizes.slots * slot_bytes + rope_tables + states,
        activations=activations,
        graphs=graphs,
        libraries=libraries,
        token=max(1, token_bytes),  # A stage may have no layer with pages, and this is a divisor.
        states=states,
        quantized=shape.quantization is not None,
    )


def _nccl_groups(shape: ModelShape, parallel: ParallelLayout) -> int:
    ep_size = parallel.dp_size if shape.experts else 1
    return sum(1 for size in (parallel.tp_size, ep_size, parallel.pp_size) if size > 1)


def _peak_activations(
    shape: ModelShape, shard: Shard, parallel: ParallelLayout, itemsize: int, tokens: int, logit_rows: int
) -> int:
    """The bytes at the peak of a forward pass or of sampling, whichever is higher."""
    # With several ranks in a stage, a step may run as two micro-batches, and joining them for attention makes a copy.
    attention_copies = 2 if parallel.ranks_per_stage > 1 else 1
    widths = [attention_copies * layer.attention.activation_width(shard) for layer in shape.distinct_layers]
    feed_forwards = {shape.layer_specs[layer].feed_forward for layer in shard.layers}
    if shape.experts:
        feed_forwards.add(shape.experts)
    expert_copies = min(parallel.dp_size, math.ceil(EXPERT_TOKENS / tokens))
    widths += [block.activation_width(shard, parallel.dp_size, expert_copies) for block in feed_forwards]
    forward = tokens * (3 * shape.hidden_size + max(widths)) * itemsize

    sampling = logit_bytes(shape, parallel, logit_rows) if shard.last else 0
    return int(_FRAGMENTATION * max(forward, sampling))


def _largest_dequantized(shape: ModelShape, shard: Shard, eight_bit: frozenset[Code]) -> int:
    """The numbers in the largest fused matrix that a long step dequantizes. Experts are multiplied as they are held."""
    largest = 0
    for layer, layer_numbers in model_schemes(shape).layers.items():
        if layer_numbers.isdisjoint(shard.layers):
            continue
        for block, schemes in zip(layer.spec.blocks, (layer.attention, layer.feed_forward), strict=True):
            sizes = [matrix.outputs * matrix.inputs for matrix in block.matrices(shard)]
            for fused in (slice(None, -1), slice(-1, None)):  # All input projections as one, then the output's.
                if any(scheme and not is_eight_bit(scheme, eight_bit) for scheme in schemes[fused]):
                    largest = max(largest, sum(sizes[fused]))
    return largest
