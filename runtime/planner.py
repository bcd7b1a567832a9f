"""(model, hardware, options) -> plan. Pure: it needs no GPU and no weights, and the workers run what it says."""

from typing import Literal

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import Shard, shard_model
from hocket.runtime.options import EngineOptions

GIB = 2**30
ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}


class Hardware(Struct, frozen=True):
    kind: Literal["cuda", "cpu"]
    name: str
    free_bytes: int  # one rank's share, if ranks share the device
    capability: int = 0  # 90 for sm_90


class KernelChoice(Struct, frozen=True):
    kernel: str
    reason: str
    most_tokens: int = 2**31


class Plan(Struct, frozen=True):
    dtype: str
    max_model_len: int
    rows: int
    step_tokens: int
    kernels: dict[str, list[KernelChoice]]  # by role; the first choice that admits a step's tokens runs


def weight_count(shape: ModelShape, shard: Shard) -> int:
    """How many numbers a rank's weights hold."""
    hidden, queries = shape.hidden, len(shard.heads) * shape.head_size
    qkv = queries + 2 * len(shard.kv_heads) * shape.head_size
    attention = (qkv + queries + 2) * hidden + qkv * shape.qkv_bias + hidden * shape.out_bias
    attention += 2 * shape.head_size * shape.qk_norm
    mlp = 3 * len(shard.inner) * hidden + (2 * len(shard.inner) + hidden) * shape.mlp_bias
    total = shape.layers * (attention + mlp) + hidden + shard.vocabulary_slots * hidden * (1 if shape.tied_head else 2)
    if shape.experts:
        experts = (3 * len(shard.experts) * len(shard.expert_inner) + shape.experts.count) * hidden
        total += len(shape.experts.layers) * (experts - mlp)
    return total


def token_bytes(shape: ModelShape, shard: Shard, dtype: str) -> int:
    """What one token takes in a rank's cache."""
    return 2 * shape.layers * len(shard.kv_heads) * shape.head_size * ITEMSIZES[dtype]


def choose_kernels(shape: ModelShape, hardware: Hardware) -> dict[str, list[KernelChoice]]:
    single = {
        "embed": "embed",
        "norm": "rms_norm",
        "rope": "rope_and_store",
        "attention": "attention",
        "sample": "sample",
    }
    if hardware.kind == "cpu":
        names = single | {"linear": "linear", "experts": "experts"}
        return {role: [KernelChoice(f"{name}_twin", "a CPU runs the torch twins")] for role, name in names.items()}
    # Up to here, the tokens' routes are expected to name an expert twice less than once in four.
    unshared = max(1, shape.experts.count // (4 * shape.experts.top_k)) if shape.experts else 1
    return {role: [KernelChoice(name, "the one kernel for this role")] for role, name in single.items()} | {
        "linear": [
            KernelChoice("gemv", "one token only streams the weights", 1),
            KernelChoice("skinny_gemm", "bound by reading weights, with fused epilogues", 32),
            KernelChoice("cublas_gemm", "bound by arithmetic"),
        ],
        "experts": [
            KernelChoice("experts_gemv", "tokens seldom share an expert", min(2, unshared)),
            KernelChoice("experts_grouped", "reads each expert once for all its tokens"),
        ],
    }


def make_plan(shape: ModelShape, hardware: list[Hardware], options: EngineOptions) -> Plan:
    """`hardware` has an entry for each rank."""
    first = hardware[0]
    for device in hardware:
        if device.kind != first.kind:
            raise ConfigError("Some ranks have a GPU and some have none. Choose with --device.")
        if device.kind == "cuda" and device.capability < 80:
            raise ConfigError(
                f"{device.name} is sm_{device.capability}; the kernels need sm_80 or later. Try --device cpu."
            )
    usual = "float32" if first.kind == "cpu" else "float16" if shape.dtype == "float16" else "bfloat16"
    dtype = usual if options.dtype == "auto" else options.dtype
    for shard, device in zip(shard_model(shape, len(hardware), options.enable_expert_parallel), hardware, strict=True):
        if (needed := weight_count(shape, shard) * ITEMSIZES[dtype]) > device.free_bytes:
            raise ConfigError(
                f"{options.model} needs {needed / GIB:.1f} GiB of {dtype} weights on each rank, and {device.name} has "
                f"{device.free_bytes / GIB:.1f} GiB free. Try a larger --tp on more devices, or a smaller model."
            )
    length = options.max_model_len or min(shape.max_positions, options.kv_cache_tokens or shape.max_positions)
    rows = min(options.max_num_seqs, options.max_num_batched_tokens)
    return Plan(dtype, length, rows, min(options.max_num_batched_tokens, rows * length), choose_kernels(shape, first))


def size_cache(plan: Plan, options: EngineOptions, room: int) -> tuple[int, int]:
    """From the tokens that every rank has room for: the number of pages, and the longest request."""
    size = options.page_size
    if options.kv_cache_tokens:
        pages = -(-options.kv_cache_tokens // size)
        if pages * size > room:
            raise ConfigError(f"--kv-cache-tokens is {options.kv_cache_tokens}, and the free memory holds only {room}.")
    else:
        pages = room // size
    if pages * size < (options.max_model_len or 1):
        raise ConfigError(
            f"Beside the weights there is room for {pages * size} tokens of cache, too few for one request. "
            "Raise --gpu-memory-utilization or --tp, or lower --max-model-len or --max-num-batched-tokens."
        )
    return pages, min(plan.max_model_len, pages * size)
