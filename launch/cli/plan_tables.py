"""The JSON of `hocket plan`, as text."""

import collections
import shlex
from collections.abc import Sequence
from typing import Any

from hocket.launch.cli.tables import print_table
from hocket.runtime.planning.hardware import GIB

SPLITS = ("layers", "heads", "kv_heads", "inner", "vocabulary", "experts", "expert_inner", "shared_inner", "key_heads")
MEMORY = ("weights", "cache", "rows", "activations", "graphs", "libraries")
_MOST_ROWS = 8


def print_plan(plan: dict[str, Any]) -> None:
    hardware, ranks = plan["hardware"], plan["ranks"]
    memory = "shared with the host" if hardware["shares_host_memory"] and hardware["kind"] == "cuda" else "of its own"
    print(f"{plan['model']} in {plan['dtype']} on {len(ranks)} x {hardware['name']}", end=", ")
    print(f"each with {hardware['memory_bytes'] / GIB:.1f} GiB {memory}")
    if plan["quantization"]:
        print(f"Weights: {plan['quantization']}.")
    if plan["cluster"]["gpus"] > 1:
        print(f"The details are for {' '.join(plan['layout']['flags'])}.")
    lanes = " in each lane" * (plan["layout"]["data_parallel_size"] > 1)
    print(f"The cache holds {plan['cache_tokens']:,} tokens{lanes}, and a request up to {plan['max_model_len']:,}.")
    for held in plan["cache_formats"]:
        if (held["keys"], held["values"]) != ("auto", "auto"):
            keys, values = (plan["dtype"] if held[side] == "auto" else held[side] for side in ("keys", "values"))
            groups = f", in groups of {held['group']}" * ("int" in keys + values)
            keys = "rotated " * held["rotated"] + keys
            print(f"In {len(held['layers'])} of its layers: {keys} keys and {values} values{groups}.")
    if plan["state_snapshots"]:
        requests, prefixes = plan["max_num_seqs"], plan["state_snapshots"]
        print(f"Recurrent layers hold the states of {requests} requests and {prefixes} prefixes{lanes}.")
    if plan["host_cache_tokens"]:
        print(f"Host memory holds {plan['host_cache_tokens']:,} tokens of evicted prefixes{lanes}.")
    if plan["overlap_tokens"]:
        print(f"From {plan['overlap_tokens']:,} tokens, a step runs as two halves: one travels while one computes.")
    if plan["padded_tokens"]:
        print(f"Up to {plan['padded_tokens']:,} tokens a step, the exchange between lanes is padded to a fixed size.")
    _print_ranks(ranks)
    _print_kernels(plan["kernels"])
    if plan["decode_limits"]:
        title = f"Limit on decoding, at {hardware['bandwidth'] / 1e12:.2f} TB/s ({hardware['source']})"
        rows = [[f"{value:,.0f}" for value in limit.values()] for limit in plan["decode_limits"]]
        free = ", modelled with free communication" if len(ranks) > 1 else ""
        print_table(title + free, ["requests", "context", "tokens/s"], rows)
    if plan["layouts"]:
        _print_layouts(plan)
    else:
        print(f"\n{plan['no_layouts_reason']}")


def _print_ranks(ranks: list[dict[str, Any]]) -> None:
    names = [name for name in SPLITS if name in ranks[0]["shard"]]
    cuts = [[rank["shard"].get(name, (0, 0)) for name in names] for rank in ranks]
    if len(ranks) > _MOST_ROWS:
        title, rows = "Sharding, as counts", [[str(stop - start) for start, stop in row] for row in cuts]
    else:
        title, rows = "Sharding", [[f"{start}:{stop}" for start, stop in row] for row in cuts]
    print_table(title, ["rank", *names], _folded(rows))
    sizes = [[*rank["memory_bytes"].values(), sum(rank["memory_bytes"].values())] for rank in ranks]
    rows = [[f"{size / GIB:.2f}" for size in row] for row in sizes]
    print_table("Memory, GiB", ["rank", *MEMORY, "total"], _folded(rows))


def _folded(rows: list[list[str]]) -> list[list[str]]:
    """One row for all the ranks that have it."""
    holders = collections.defaultdict(list)
    for rank, row in enumerate(rows):
        holders[tuple(row)].append(rank)
    return [[_span(ranks), *row] for row, ranks in holders.items()]


def _span(ranks: Sequence[int]) -> str:
    first, last = ranks[0], ranks[-1]
    if len(ranks) == 1:
        return str(first)
    return f"{first}-{last}" if len(ranks) == last - first + 1 else f"{len(ranks)} of {first}-{last}"


def _print_kernels(kernels: dict[str, list[dict[str, Any]]]) -> None:
    rows = []
    for role, choices in kernels.items():
        least = 1
        for choice in choices:
            most = choice["most_tokens"]
            tokens = str(most) if most == least else f"{least}-{most}" if most else f"{least}+"
            rows.append([role, tokens, choice["kernel"], choice["source"], choice["reason"]])
            least = (most or 0) + 1
    print_table("Kernels", ["role", "tokens a step", "kernel", "source", "reason"], rows)


def _print_layouts(plan: dict[str, Any]) -> None:
    hardware, cluster, workload, layouts = plan["hardware"], plan["cluster"], plan["workload"], plan["layouts"]
    title = f"Layouts on {cluster['gpus']} x {hardware['name']}, modelled"
    title += f" for prompts of {workload['prompt_tokens']:,} tokens and answers of {workload['answer_tokens']:,}"
    if workload["max_ms_per_token"]:
        title += f", within {workload['max_ms_per_token']:g} ms a token"
    columns = {"replicas": ",", "gpus": ",", "requests": ",", "tokens_per_second": ",.0f", "ms_per_token": ",.1f"}
    rows = [
        [*(format(layout[name], style) for name, style in columns.items()), " ".join(layout["flags"])]
        for layout in layouts[:_MOST_ROWS]
    ]
    print_table(title, ["replicas", "GPUs", "requests", "tokens/s", "ms a token", "flags of each replica"], rows)
    if cluster["gpus"] > 1:
        links = f"{hardware['link']} at {hardware['link_bandwidth'] / 1e9:g} GB/s"
        if cluster["gpus"] > cluster["gpus_per_node"]:
            links += (
                f" in nodes of {cluster['gpus_per_node']}, and {cluster['network_gbps']:g} Gbit/s a GPU between them"
            )
        print(f"\nLinks, not measured: {links}.")
        print(f"To serve the first: {_serve_command(plan)}")
        print("--json lists every layout.")


def _serve_command(plan: dict[str, Any]) -> str:
    best = plan["layouts"][0]
    words = ["hocket", "serve", plan["model"], *plan["shared_flags"], *best["flags"]]
    words += ["--replicas", str(best["replicas"])]
    has_address = any(flag.startswith("--ray-address=") for flag in plan["shared_flags"])
    if best["gpus"] > plan["cluster"]["gpus_per_node"] and not has_address:
        words += ["--ray-address", "auto"]
    return shlex.join(words)
