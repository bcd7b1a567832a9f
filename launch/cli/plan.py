"""`hocket plan`: how to lay a model out on given hardware and what the engine would do, from `config.json` alone."""

import argparse
import dataclasses
import json
from typing import Any

import msgspec

from hocket.launch.cli.config import ENGINE_OPTIONS
from hocket.launch.cli.flags import add_engine_flags, engine_options, flag_of
from hocket.launch.cli.plan_tables import MEMORY, SPLITS, print_plan
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import context_length
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import MOST_RANKS, EngineOptions
from hocket.runtime.planning import traffic
from hocket.runtime.planning.costs import Cluster
from hocket.runtime.planning.hardware import PROFILES, Hardware, detect
from hocket.runtime.planning.layouts import Candidate, Fixed, plan_on, rank_layouts, with_parallel_layout
from hocket.runtime.planning.limits import Limits
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.planning.steady_state import Workload

VERSION = 1
USUAL_PROMPT, USUAL_ANSWER = 1024, 256
_GRID = ("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size", "enable_expert_parallel")
_CHOSEN = (*_GRID, "replicas")
_FLAGS = {  # the least, the most, and the meaning
    "gpus": (1, MOST_RANKS, "how many there are; by default, as many as --tp, --pp, --dp and --replicas need"),
    "gpus_per_node": (1, MOST_RANKS, "how many share a node (default: 8)"),
    "network_gbps": (0.01, 100_000, "Gbit/s between nodes, for each GPU (default: 400)"),
    "prompt_tokens": (1, 2**31 - 1, f"of a typical request (default: {USUAL_PROMPT})"),
    "answer_tokens": (1, 2**31 - 1, f"of a typical request (default: {USUAL_ANSWER})"),
    "max_ms_per_token": (0.01, 100_000, "the longest mean time between an answer's tokens"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    group = parser.add_argument_group("cluster and workload")
    group.add_argument("--gpu", type=str.lower, choices=PROFILES, help="plan for this GPU, not for this machine")
    for name, (least, _, meaning) in _FLAGS.items():
        group.add_argument(flag_of(name), type=type(least), metavar="N" if least == 1 else "X", help=meaning)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.set_defaults(**dict.fromkeys(_CHOSEN), **Cluster._field_defaults | {"gpus": None})  # None: our choice


def run(arguments: argparse.Namespace) -> None:
    for name, (least, most, _) in _FLAGS.items():
        if (value := getattr(arguments, name)) is not None and not least <= value <= most:
            raise ConfigError(f"{flag_of(name)} must be from {least} to {most}, not {value}.")
    unset = {name: getattr(EngineOptions, name) for name in _CHOSEN if getattr(arguments, name) is None}
    options = engine_options(argparse.Namespace(**vars(arguments) | unset))
    options = dataclasses.replace(options, load_format="dummy", skip_tokenizer_init=True)
    needed = options.replicas * options.parallel.ranks
    if (gpus := arguments.gpus or needed) < needed:
        raise ConfigError(f"--gpus is {gpus}, and --tp, --pp, --dp and --replicas need {needed}, one for each rank.")
    gpu = PROFILES[arguments.gpu] if arguments.gpu else detect(options.device)
    plan = _plan(arguments, options, Cluster(gpu, gpus, arguments.gpus_per_node, arguments.network_gbps))
    if arguments.json:
        print(json.dumps(plan))
    else:
        print_plan(plan)


def _plan(arguments: argparse.Namespace, options: EngineOptions, cluster: Cluster) -> dict[str, Any]:
    """The details are for the flags' layout if that takes all the GPUs and fits, and otherwise for the best."""
    shape, fixed = open_checkpoint(options).shape, Fixed(*(getattr(arguments, name) for name in _CHOSEN))
    workload, rated = _workload(arguments, context_length(shape, options)), cluster.gpu.flops is not None
    # Without --pp and --dp, `--gpus N` stands for `--tp N` here. Programs that read the details rely on that.
    plain = fixed.dp_size is None and fixed.pp_size is None and fixed.tp_size in (None, 1)
    share = cluster.gpus // options.replicas
    named = dataclasses.replace(options, tensor_parallel_size=share) if plain else options
    details, layouts, unranked = None, [], None
    try:
        if named.parallel.ranks == share or not rated or shape.has_encoder:
            details = _describe(shape, named, cluster)
    except ConfigError:
        if shape.has_encoder or not (rated and arguments.gpus):
            raise
    try:
        if shape.has_encoder:
            raise ConfigError("Speeds are not modelled for a model with an encoder. Add GPUs with --replicas.")
        layouts = rank_layouts(shape, options, fixed, cluster, workload)
    except ConfigError as error:
        if not details or any(getattr(arguments, name) for name in Workload._fields):
            raise
        unranked = str(error)
    return (details or _describe(shape, with_parallel_layout(options, layouts[0].parallel), cluster)) | {
        "cluster": {name: getattr(cluster, name) for name in Cluster._field_defaults},
        "workload": workload._asdict(),
        "layouts": [_describe_layout(layout) for layout in layouts],
        "shared_flags": _shared_flags(arguments),
        "no_layouts_reason": unranked,
    }


def _shared_flags(arguments: argparse.Namespace) -> list[str]:
    """The user's other engine options. A layout may not fit without them."""
    flags = []
    for name in ENGINE_OPTIONS:
        value = getattr(arguments, name)
        if name in (*_CHOSEN, "api_key") or value == getattr(EngineOptions, name):
            continue
        if isinstance(value, bool):
            flags.append(flag_of(name if value else f"no_{name}"))
        else:
            flags.append(f"{flag_of(name)}={value}")
    return flags


def _workload(arguments: argparse.Namespace, longest: int) -> Workload:
    """Lengths that are not given shrink to fit the model."""
    prompt, answer = arguments.prompt_tokens, arguments.answer_tokens
    answer = answer or max(1, min(USUAL_ANSWER, longest - prompt if prompt else longest // 5))
    prompt = prompt or max(1, min(USUAL_PROMPT, longest - answer))
    if prompt + answer > longest and (arguments.prompt_tokens or arguments.answer_tokens):
        raise ConfigError(f"--prompt-tokens and --answer-tokens make {prompt + answer}, and the limit is {longest}.")
    return Workload(prompt, answer, arguments.max_ms_per_token)


def _describe_grid(parallel: ParallelLayout) -> dict[str, Any]:
    sizes = {"--tp": parallel.tp_size, "--pp": parallel.pp_size, "--dp": parallel.dp_size}
    flags = [word for flag, size in sizes.items() if size > 1 for word in (flag, str(size))] or ["--tp", "1"]
    named = dict(zip(_GRID, msgspec.structs.astuple(parallel), strict=True))
    return named | {"flags": flags + ["--enable-expert-parallel"] * parallel.by_expert}


def _describe_layout(layout: Candidate) -> dict[str, Any]:
    described = _describe_grid(layout.parallel)
    described["flags"] += ["--max-num-seqs", str(layout.max_num_seqs)] if layout.max_num_seqs else []
    return described | {
        "replicas": layout.replicas,
        "gpus": layout.replicas * layout.parallel.ranks,
        "requests": layout.replicas * layout.parallel.dp_size * layout.requests,
        "tokens_per_second": layout.tokens_per_second,
        "ms_per_token": layout.ms_per_token,
        "source": "modelled",
    }


def _describe(shape: ModelShape, options: EngineOptions, cluster: Cluster) -> dict[str, Any]:
    parallel, hardware = options.parallel, cluster.gpu
    if hardware.kind == "cpu":
        hardware = msgspec.structs.replace(
            hardware, memory_bytes=hardware.memory_bytes // parallel.ranks // options.replicas
        )
    plan = plan_on(shape, options, cluster._replace(gpu=hardware))
    return {
        "version": VERSION,
        "model": options.model,
        "hardware": msgspec.to_builtins(hardware),
        "layout": _describe_grid(parallel),
        "dtype": plan.dtype,
        "quantization": shape.quantization.name if shape.quantization else None,
        "max_model_len": plan.max_model_len,
        "cache_tokens": plan.cache_tokens,
        "cache_formats": [
            msgspec.to_builtins(held) | {"layers": [i for i, each in plan.cache.formats.items() if each == held]}
            for held in dict.fromkeys(plan.cache.formats.values())
        ],
        "max_num_seqs": plan.rows,
        "state_snapshots": plan.snapshots,
        "host_cache_tokens": plan.host_tokens,
        "overlap_tokens": plan.overlap_tokens,
        "padded_tokens": plan.padded_tokens if traffic.exchanges(shape, options) else None,
        "ranks": [
            {
                "shard": {name: [cut.start, cut.stop] for name in SPLITS if (cut := getattr(shard, name))},
                "memory_bytes": {
                    name: plan.cache_tokens * memory.token if name == "cache" else getattr(memory, name)
                    for name in MEMORY
                },
            }
            for shard, memory in zip(shard_model(shape, parallel), plan.memory, strict=True)
        ],
        "kernels": msgspec.to_builtins(plan.kernels),
        "decode_limits": _limits(shape, options, hardware, plan),
    }


def _limits(shape: ModelShape, options: EngineOptions, hardware: Hardware, plan: EnginePlan) -> list[dict[str, float]]:
    if not hardware.bandwidth or shape.has_encoder:
        return []
    limits = Limits(shape, options.parallel, hardware, plan.dtype, options.quantize_activations, plan.cache)
    context = min(1024, plan.max_model_len)
    most = options.parallel.dp_size * min(plan.rows, max(1, int(plan.cache_tokens / plan.cache.held_tokens(context))))
    loads = [(1, 1), (1, context), (min(16, most), context), (most, context), (1, min(32768, plan.max_model_len))]
    return [
        {"requests": batch, "context": length, "tokens_per_second": batch / limits.decode_seconds([length] * batch)}
        for batch, length in dict.fromkeys(loads)
    ]
