"""`hocket plan`: how to lay a model out on given hardware and what the engine would do, from `config.json` alone."""

import argparse
import collections
import dataclasses
import json
from typing import Any, NamedTuple

import msgspec

from hocket.launch.cli.config import ENGINE_OPTIONS
from hocket.launch.cli.flags import add_engine_flags, engine_options, flag_of
from hocket.launch.cli.plan_drafter import describe_drafter
from hocket.launch.cli.plan_tables import MEMORY, SPLITS, print_plan
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import context_length
from hocket.runtime.model.checkpoint import Checkpoint, open_checkpoint, warn_of_unused_drafter
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import MOST_RANKS, EngineOptions
from hocket.runtime.planning import traffic
from hocket.runtime.planning.costs import Cluster
from hocket.runtime.planning.hardware import PROFILES, Hardware, detect
from hocket.runtime.planning.layouts import Candidate, Fixed, plan_on, rank_layouts, with_parallel_layout
from hocket.runtime.planning.limits import Limits
from hocket.runtime.planning.memory import RankMemory
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.planning.steady_state import Workload
from hocket.runtime.speculative_config import parse_speculative_config

VERSION = 1
USUAL_PROMPT = 1024
USUAL_ANSWER = 256
# The engine options that this command chooses unless the user does, in the order of the fields of `Fixed`.
_SEARCHED_OPTIONS = (
    "tensor_parallel_size",
    "data_parallel_size",
    "pipeline_parallel_size",
    "enable_expert_parallel",
    "replicas",
)


class _NumberFlag(NamedTuple):
    least: float  # The flag takes integers if this is one.
    most: float
    help: str


_FLAGS = {
    "gpus": _NumberFlag(
        1, MOST_RANKS, "how many there are; by default, as many as --tp, --pp, --dp and --replicas need"
    ),
    "gpus_per_node": _NumberFlag(1, MOST_RANKS, "how many share a node (default: 8)"),
    "network_gbps": _NumberFlag(0.01, 100_000, "Gbit/s between nodes, for each GPU (default: 400)"),
    "prompt_tokens": _NumberFlag(1, 2**31 - 1, f"the length of a typical prompt (default: {USUAL_PROMPT})"),
    "answer_tokens": _NumberFlag(1, 2**31 - 1, f"the length of a typical answer (default: {USUAL_ANSWER})"),
    "max_ms_per_token": _NumberFlag(0.01, 100_000, "the longest mean time between an answer's tokens"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    group = parser.add_argument_group("cluster and workload")
    group.add_argument("--gpu", type=str.lower, choices=PROFILES, help="plan for this GPU, not for this machine")
    for name, flag in _FLAGS.items():
        number = type(flag.least)
        group.add_argument(flag_of(name), type=number, metavar="N" if number is int else "X", help=flag.help)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.set_defaults(**Cluster._field_defaults)
    parser.set_defaults(gpus=None, **dict.fromkeys(_SEARCHED_OPTIONS))  # None leaves the choice to this command.


def run(arguments: argparse.Namespace) -> None:
    for name, flag in _FLAGS.items():
        value = getattr(arguments, name)
        if value is not None and not flag.least <= value <= flag.most:
            raise ConfigError(f"{flag_of(name)} must be from {flag.least} to {flag.most}, not {value}.")
    defaults = {name: getattr(EngineOptions, name) for name in _SEARCHED_OPTIONS if getattr(arguments, name) is None}
    options = engine_options(argparse.Namespace(**vars(arguments) | defaults))
    options = dataclasses.replace(options, skip_tokenizer_init=True)
    needed = options.replicas * options.parallel.ranks
    gpus = arguments.gpus or needed
    if gpus < needed:
        raise ConfigError(f"--gpus is {gpus}, and --tp, --pp, --dp and --replicas need {needed}, one for each rank.")
    cluster = Cluster(
        gpu=PROFILES[arguments.gpu] if arguments.gpu else detect(options.device),
        gpus=gpus,
        gpus_per_node=arguments.gpus_per_node,
        network_gbps=arguments.network_gbps,
    )
    report = _report(arguments, options, cluster)
    if arguments.json:
        print(json.dumps(report))
    else:
        print_plan(report)


def _report(arguments: argparse.Namespace, options: EngineOptions, cluster: Cluster) -> dict[str, Any]:
    """The details of one layout, and the ranking of all.

    The details are for the layout that the flags name, if that takes all the GPUs and fits. Otherwise they are for the
    best one.
    """
    checkpoint = open_checkpoint(options, for_plan=True)
    shape = checkpoint.shape
    fixed = Fixed(*(getattr(arguments, name) for name in _SEARCHED_OPTIONS))
    workload = _workload(arguments, context_length(shape, options))
    can_rank = cluster.gpu.flops is not None and not shape.has_encoder

    replica_gpus = cluster.gpus // options.replicas
    flag_options = options
    if fixed.dp_size is None and fixed.pp_size is None and fixed.tp_size in (None, 1):
        # Without --pp and --dp, `--gpus N` stands for `--tp N` here. Programs that read the details rely on that.
        flag_options = dataclasses.replace(options, tensor_parallel_size=replica_gpus)
    details = None
    if flag_options.parallel.ranks == replica_gpus or not can_rank:
        try:
            details = _details(checkpoint, flag_options, cluster)
        except ConfigError:
            if not (can_rank and arguments.gpus):  # There is no other layout to fall back on.
                raise

    candidates = []
    no_layouts_reason = None
    try:
        if shape.has_encoder:
            raise ConfigError("Speeds are not modelled for a model with an encoder. Add GPUs with --replicas.")
        candidates = rank_layouts(shape, options, fixed, cluster, workload, checkpoint.speculation)
    except ConfigError as error:
        asked_for_speeds = any(getattr(arguments, name) for name in Workload._fields)
        if not details or asked_for_speeds:
            raise
        no_layouts_reason = str(error)

    if not details:
        details = _details(checkpoint, with_parallel_layout(options, candidates[0].parallel), cluster)
    return details | {
        "cluster": {name: getattr(cluster, name) for name in Cluster._field_defaults},
        "workload": workload._asdict(),
        "layouts": [_describe_candidate(candidate) for candidate in candidates],
        "shared_flags": _shared_flags(arguments),
        "no_layouts_reason": no_layouts_reason,
    }


def _shared_flags(arguments: argparse.Namespace) -> list[str]:
    """The user's other engine options, as flags. A layout may not fit without them."""
    flags = []
    for name in ENGINE_OPTIONS:
        value = getattr(arguments, name)
        if name in (*_SEARCHED_OPTIONS, "api_key") or value == getattr(EngineOptions, name):
            continue
        if isinstance(value, bool):
            flags.append(flag_of(name if value else f"no_{name}"))
        elif name == "speculative_config":
            flags.append(f"{flag_of(name)}={parse_speculative_config(value).to_json()}")
        elif isinstance(value, tuple):  # A config file may list several served names.
            flags += [flag_of(name), *value]
        else:
            flags.append(f"{flag_of(name)}={value}")
    return flags


def _workload(arguments: argparse.Namespace, longest: int) -> Workload:
    """Lengths that the user has not given shrink to fit a request of `longest` tokens."""
    prompt = arguments.prompt_tokens
    answer = arguments.answer_tokens
    if not answer:
        room = longest - prompt if prompt else longest // 5
        answer = max(1, min(USUAL_ANSWER, room))
    if not prompt:
        prompt = max(1, min(USUAL_PROMPT, longest - answer))
    if prompt + answer > longest and (arguments.prompt_tokens or arguments.answer_tokens):
        raise ConfigError(f"--prompt-tokens and --answer-tokens make {prompt + answer}, and the limit is {longest}.")
    return Workload(prompt_tokens=prompt, answer_tokens=answer, max_ms_per_token=arguments.max_ms_per_token)


def _describe_layout(parallel: ParallelLayout) -> dict[str, Any]:
    flags = []
    for flag, size in (("--tp", parallel.tp_size), ("--pp", parallel.pp_size), ("--dp", parallel.dp_size)):
        if size > 1:
            flags += [flag, str(size)]
    if not flags:
        flags = ["--tp", "1"]
    if parallel.by_expert:
        flags.append("--enable-expert-parallel")
    return {
        "tensor_parallel_size": parallel.tp_size,
        "data_parallel_size": parallel.dp_size,
        "pipeline_parallel_size": parallel.pp_size,
        "enable_expert_parallel": parallel.by_expert,
        "flags": flags,
    }


def _describe_candidate(candidate: Candidate) -> dict[str, Any]:
    layout = _describe_layout(candidate.parallel)
    if candidate.max_num_seqs:
        layout["flags"] += ["--max-num-seqs", str(candidate.max_num_seqs)]
    return layout | {
        "replicas": candidate.replicas,
        "gpus": candidate.replicas * candidate.parallel.ranks,
        "requests": candidate.replicas * candidate.parallel.dp_size * candidate.requests,
        "tokens_per_second": candidate.tokens_per_second,
        "ms_per_token": candidate.ms_per_token,
        "source": "modelled",
    }


def _details(checkpoint: Checkpoint, options: EngineOptions, cluster: Cluster) -> dict[str, Any]:
    """The plan of one replica with these options."""
    shape = checkpoint.shape
    speculation = checkpoint.speculation
    parallel = options.parallel
    hardware = cluster.gpu
    if hardware.kind == "cpu":  # All ranks of all replicas share the host's memory.
        rank_bytes = hardware.memory_bytes // parallel.ranks // options.replicas
        hardware = msgspec.structs.replace(hardware, memory_bytes=rank_bytes)
    plan = plan_on(shape, options, cluster._replace(gpu=hardware), speculation)
    if plan.no_drafter_reason:
        warn_of_unused_drafter(plan.no_drafter_reason)
    ranks = zip(shard_model(shape, parallel), plan.memory, strict=True)
    details = {
        "version": VERSION,
        "model": options.model,
        "hardware": msgspec.to_builtins(hardware),
        "layout": _describe_layout(parallel),
        "dtype": plan.dtype,
        "quantization": shape.quantization.name if shape.quantization else None,
        "max_model_len": plan.max_model_len,
        "cache_tokens": plan.cache_tokens,
        "cache_formats": _describe_cache_formats(plan),
        "max_num_seqs": plan.num_slots,
        "state_snapshots": plan.snapshots,
        "host_cache_tokens": plan.host_tokens,
        "overlap_tokens": plan.overlap_tokens,
        "padded_tokens": plan.padded_tokens if traffic.exchanges(shape, options) else None,
        "ranks": [_describe_rank(shard, memory, plan.cache_tokens) for shard, memory in ranks],
        "kernels": msgspec.to_builtins(plan.kernels),
        "decode_limits": _decode_limits(shape, options, hardware, plan),
    }
    if speculation and plan.drafter:
        details["drafter"] = describe_drafter(speculation, shape, parallel, plan, cluster)
    return details


def _describe_cache_formats(plan: EnginePlan) -> list[dict[str, Any]]:
    layers_by_format = collections.defaultdict(list)
    for layer, cache_format in plan.cache.formats.items():
        layers_by_format[cache_format].append(layer)
    return [msgspec.to_builtins(cache_format) | {"layers": layers} for cache_format, layers in layers_by_format.items()]


def _describe_rank(shard: Shard, memory: RankMemory, cache_tokens: int) -> dict[str, Any]:
    slices = {name: getattr(shard, name) for name in SPLITS}
    sizes = msgspec.structs.asdict(memory) | {"cache": cache_tokens * memory.token}
    return {
        "shard": {name: [held.start, held.stop] for name, held in slices.items() if held},
        "memory_bytes": {name: sizes[name] for name in MEMORY},
    }


def _decode_limits(
    shape: ModelShape, options: EngineOptions, hardware: Hardware, plan: EnginePlan
) -> list[dict[str, float]]:
    """The roofline of decoding, for a few batch sizes and context lengths."""
    if not hardware.bandwidth or shape.has_encoder:
        return []
    limits = Limits(shape, options.parallel, hardware, plan.dtype, options.quantize_activations, plan.cache)
    usual_context = min(1024, plan.max_model_len)
    long_context = min(32768, plan.max_model_len)
    requests_in_cache = max(1, int(plan.cache_tokens / plan.cache.held_tokens(usual_context)))
    full_batch = options.parallel.dp_size * min(plan.num_slots, requests_in_cache)
    loads = [
        (1, 1),
        (1, usual_context),
        (min(16, full_batch), usual_context),
        (full_batch, usual_context),
        (1, long_context),
    ]
    return [
        {"requests": batch, "context": context, "tokens_per_second": batch / limits.decode_seconds([context] * batch)}
        for batch, context in dict.fromkeys(loads)
    ]
