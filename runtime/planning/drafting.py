"""What speculative decoding adds to an engine's plan: its limits, its kernels and its memory."""

import dataclasses
import math

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import CacheFormat, CacheLayout
from hocket.runtime.model.drafters.speculation import Speculation, drafter_shard
from hocket.runtime.model.kinds.decoder import generation_kernels
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning import traffic
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.kernel_choice import choose_kernels, for_device
from hocket.runtime.planning.memory import ITEMSIZES, EngineSizes, RankMemory, logit_bytes, rank_memory, state_bytes

MOST_VERIFIED_TOKENS = 512  # A longer step is bound by arithmetic, so drafts no longer pay.
_FLOAT32_BYTES = 4


def verified_tokens(speculation: Speculation, sizes: EngineSizes) -> int:
    """The most tokens in a step that verifies drafts, or in a pass of the drafter."""
    request_tokens = speculation.request_tokens(speculation.max_drafts)
    limit = min(sizes.step_tokens, sizes.graph_tokens or sizes.step_tokens, MOST_VERIFIED_TOKENS)
    if limit < request_tokens:
        raise ConfigError(
            f"With this drafter a request has {request_tokens} tokens in a step, and a step holds {limit}. "
            "Raise --max-num-batched-tokens or --max-model-len, or lower num_speculative_tokens."
        )
    return min(limit, sizes.slots * request_tokens)


def spare_tokens(lookahead: int, page_size: int) -> int:
    """What the cache holds beyond its nominal size, so that a request that fills it can still write its drafts."""
    return math.ceil(lookahead / page_size) * page_size


def drafter_cache(speculation: Speculation, target_cache: CacheLayout) -> CacheLayout:
    """Any page of the pool may serve the first table, so the drafter's layers have room in all of them."""
    shape = speculation.spec.shape
    layers = range(shape.layers if shape else 0)
    return replace(target_cache, formats=dict.fromkeys(layers, CacheFormat()), tables=dict.fromkeys(layers, 0))


def verification_kernels(target: ModelShape, hardware: Hardware) -> KernelChoices:
    """The roles that the target's steps gain."""
    choices = {
        "place_tokens": [KernelChoice("place_tokens", "takes positions from lengths that are on the device")],
        "verify_drafts": [KernelChoice("verify_drafts", "samples every position, and keeps the drafts that agree")],
    }
    for layer in target.distinct_layers:
        choices |= layer.attention.commit_kernels()
    return for_device(choices, hardware)


def drafter_kernels(
    speculation: Speculation, target: ModelShape, hardware: Hardware, options: EngineOptions, dtype: str, by_peers: int
) -> KernelChoices:
    """`by_peers` is the target's longest step that is all-reduced through symmetric memory."""
    spec = speculation.spec
    all_to_all = traffic.exchanges(target, options)
    own = generation_kernels() | spec.kernels(all_to_all)
    del own["sample"]
    own["sample_draft"] = [KernelChoice("sample_draft", "samples with the noise that the target will use")]
    if not spec.shape:
        return for_device(own, hardware)

    choices = choose_kernels(spec.shape, hardware, dtype, all_to_all, options.quantize_activations, own)
    choices.pop("sample", None)
    if target.quantization:  # The drafter may share the target's head.
        target_choices = choose_kernels(target, hardware, dtype, all_to_all, options.quantize_activations)
        choices["packed_head"] = target_choices["packed_head"]
    if options.tensor_parallel_size > 1:
        # The symmetric buffer has the target's width, so a drafter of another width cannot use it.
        peer_tokens = by_peers if spec.shape.hidden_size == target.hidden_size else 0
        in_one_batch = dataclasses.replace(options, overlap="off")
        choices["all_reduce"] = traffic.choose_all_reduce(spec.shape, in_one_batch, dtype, peer_tokens)
    return choices


class SpeculationMemory:
    """Adds the memory of speculative decoding to that of the target's ranks."""

    def __init__(
        self,
        speculation: Speculation,
        target: ModelShape,
        parallel: ParallelLayout,
        dtype: str,
        sizes: EngineSizes,
        gpu: bool,
    ) -> None:
        self._speculation = speculation
        self._target = target
        self._parallel = parallel
        self._dtype = dtype
        self._sizes = sizes
        self._gpu = gpu
        self._itemsize = ITEMSIZES[dtype]
        self._verified_tokens = verified_tokens(speculation, sizes)

    def add_to(self, memory: RankMemory, rank: int, shard: Shard) -> RankMemory:
        """`memory` and `shard` are the target's."""
        target = self._target
        sizes = self._sizes
        speculation = self._speculation
        hidden_bytes = target.hidden_size * self._itemsize
        features = sizes.step_tokens * len(speculation.spec.feature_layers) * hidden_bytes
        # A stage of a pipeline also keeps the features that it has sent for the steps in flight.
        sent_features = (self._parallel.pp_size + 1) * features if self._parallel.pp_size > 1 else 0
        logs = sizes.slots * self._log_bytes(shard)
        memory = replace(
            memory,
            rows=memory.rows + features + logs,
            states=memory.states + logs,
            activations=memory.activations + sent_features,
            graphs=2 * memory.graphs,
        )
        if shard.last:
            memory = self._with_sampling(memory)
        if shard.last and speculation.spec.shape:
            memory = self._with_drafter(memory, speculation.spec.shape, rank, shard)
        spare_pages = spare_tokens(speculation.lookahead, sizes.cache.page_size) * memory.token
        return replace(memory, rows=memory.rows + spare_pages)

    def _log_bytes(self, shard: Shard) -> int:
        """What a request's recurrent layers keep of a verifying step, until it is known which drafts were accepted."""
        token_bytes = 0
        for layer in shard.layers:
            tensors = self._target.layer_specs[layer].attention.log_tensors(shard)
            if tensors is None:
                raise ConfigError(f"Layer {layer} cannot take back a rejected draft. Drop --speculative-config.")
            token_bytes += state_bytes(tensors, self._itemsize)
        return (1 + self._speculation.max_drafts) * token_bytes

    def _with_sampling(self, memory: RankMemory) -> RankMemory:
        """Every verified token has logits, and every drafted position a grammar mask."""
        sizes = self._sizes
        vocab_size = self._target.vocab_size
        masks = sizes.slots * (1 + self._speculation.max_drafts) * math.ceil(vocab_size / 8)
        more_logits = logit_bytes(self._target, self._parallel, rows=max(0, self._verified_tokens - sizes.slots))
        if sizes.graph_tokens:  # A verifying step then always replays from a graph.
            return replace(memory, rows=memory.rows + masks, graphs=memory.graphs + more_logits)
        return replace(memory, rows=memory.rows + masks, activations=memory.activations + more_logits)

    def _with_drafter(self, memory: RankMemory, shape: ModelShape, rank: int, target_shard: Shard) -> RankMemory:
        spec = self._speculation.spec
        shard = drafter_shard(spec, self._parallel, rank)
        sizes = replace(self._sizes, cache=drafter_cache(self._speculation, self._sizes.cache))
        as_a_model = rank_memory(shape, shard, self._parallel, self._dtype, sizes, self._gpu)
        weights = sum(held.bytes(self._itemsize) for held in spec.held_weights(self._target, target_shard, shard))
        states = sizes.slots * shape.hidden_size * self._itemsize
        rope_tables = _FLOAT32_BYTES * sizes.max_model_len * sum(rope.size for rope in shape.ropes())
        return replace(
            memory,
            weights=memory.weights + weights,
            rows=memory.rows + states + rope_tables,
            activations=max(memory.activations, as_a_model.activations),  # It runs after the target.
            token=memory.token + as_a_model.token,
            drafter_weights=weights,
            drafter_token=as_a_model.token,
        )
