"""Prints the report of `hocket plan` as text, from the same dictionary that --json prints."""

import collections
import shlex
from collections.abc import Sequence
from typing import Any

from hocket.launch.cli.tables import print_table
from hocket.runtime.planning.hardware import GIB

# The keys of a rank's "shard" and of its "memory_bytes".
SPLITS = ("layers", "heads", "kv_heads", "inner", "vocabulary", "experts", "expert_inner", "shared_inner", "key_heads")
MEMORY = ("weights", "cache", "rows", "activations", "graphs", "libraries")
_MOST_ROWS = 8


def print_plan(plan: dict[str, Any]) -> None:
    _print_summary(plan)
    _print_ranks(plan["ranks"])
    _print_kernels("Kernels", plan["kernels"])
    if plan["decode_limits"]:
        _print_decode_limits(plan)
    if "drafter" in plan:
        _print_drafter(plan["drafter"])
    if plan["layouts"]:
        _print_layouts(plan)
    else:
        print(f"\n{plan['no_layouts_reason']}")


def _print_summary(plan: dict[str, Any]) -> None:
    hardware = plan["hardware"]
    is_integrated_gpu = hardware["shares_host_memory"] and hardware["kind"] == "cuda"
    whose = "shared with the host" if is_integrated_gpu else "of its own"
    print(f"{plan['model']} in {plan['dtype']} on {len(plan['ranks'])} x {hardware['name']}", end=", ")
    print(f"each with {hardware['memory_bytes'] / GIB:.1f} GiB {whose}")
    if plan["quantization"]:
        print(f"Weights: {plan['quantization']}.")
    if plan["cluster"]["gpus"] > 1:
        print(f"The details are for {' '.join(plan['layout']['flags'])}.")
    on_each = " on each dp rank" if plan["layout"]["data_parallel_size"] > 1 else ""
    print(f"The cache holds {plan['cache_tokens']:,} tokens{on_each}, and a request up to {plan['max_model_len']:,}.")
    for cache_format in plan["cache_formats"]:
        if cache_format["keys"] != "auto" or cache_format["values"] != "auto":
            print(_describe_cache_format(cache_format, plan["dtype"]))
    if snapshots := plan["state_snapshots"]:
        print(f"Recurrent layers hold the states of {plan['max_num_seqs']} requests and {snapshots} prefixes{on_each}.")
    if tokens := plan["host_cache_tokens"]:
        print(f"Host memory holds {tokens:,} tokens of evicted prefixes{on_each}.")
    if tokens := plan["overlap_tokens"]:
        print(f"From {tokens:,} tokens, a step runs as two micro-batches: one communicates while one computes.")
    if tokens := plan["padded_tokens"]:
        print(f"Up to {tokens:,} tokens a step, the all-to-all between dp ranks is padded to a fixed size.")


def _describe_cache_format(cache_format: dict[str, Any], dtype: str) -> str:
    keys = cache_format["keys"].replace("auto", dtype)
    values = cache_format["values"].replace("auto", dtype)
    groups = f", in groups of {cache_format['group']}" if "int" in keys + values else ""
    if cache_format["rotated"]:
        keys = f"rotated {keys}"
    return f"In {len(cache_format['layers'])} of its layers: {keys} keys and {values} values{groups}."


def _print_ranks(ranks: list[dict[str, Any]]) -> None:
    names = [name for name in SPLITS if name in ranks[0]["shard"]]
    slices = [[rank["shard"].get(name, (0, 0)) for name in names] for rank in ranks]
    if len(ranks) > _MOST_ROWS:
        title = "Sharding, as counts"
        rows = [[str(stop - start) for start, stop in row] for row in slices]
    else:
        title = "Sharding"
        rows = [[f"{start}:{stop}" for start, stop in row] for row in slices]
    print_table(title, ["rank", *names], _merge_equal_rows(rows))

    sizes = [[*rank["memory_bytes"].values(), sum(rank["memory_bytes"].values())] for rank in ranks]
    rows = [[f"{size / GIB:.2f}" for size in row] for row in sizes]
    print_table("Memory, GiB", ["rank", *MEMORY, "total"], _merge_equal_rows(rows))


def _merge_equal_rows(rows: list[list[str]]) -> list[list[str]]:
    """Takes a row for each rank. Gives each different row once, after a label for the ranks that have it."""
    ranks_by_row = collections.defaultdict(list)
    for rank, row in enumerate(rows):
        ranks_by_row[tuple(row)].append(rank)
    return [[_ranks_label(ranks), *row] for row, ranks in ranks_by_row.items()]


def _ranks_label(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return str(ranks[0])
    span = f"{ranks[0]}-{ranks[-1]}"
    consecutive = len(ranks) == ranks[-1] - ranks[0] + 1
    return span if consecutive else f"{len(ranks)} of {span}"


def _print_kernels(title: str, kernels: dict[str, list[dict[str, Any]]]) -> None:
    rows = []
    for role, choices in kernels.items():
        least = 1
        for choice in choices:
            most = choice["most_tokens"]
            rows.append([role, _tokens_label(least, most), choice["kernel"], choice["source"], choice["reason"]])
            least = (most or 0) + 1
    print_table(title, ["role", "tokens a step", "kernel", "source", "reason"], rows)


def _tokens_label(least: int, most: int | None) -> str:
    if not most:
        return f"{least}+"
    return str(most) if most == least else f"{least}-{most}"


def _print_decode_limits(plan: dict[str, Any]) -> None:
    hardware = plan["hardware"]
    title = f"Limit on decoding, at {hardware['bandwidth'] / 1e12:.2f} TB/s ({hardware['source']})"
    if len(plan["ranks"]) > 1:
        title += ", modelled with free communication"
    rows = [[f"{value:,.0f}" for value in limit.values()] for limit in plan["decode_limits"]]
    print_table(title, ["requests", "context", "tokens/s"], rows)


def _print_drafter(drafter: dict[str, Any]) -> None:
    how_many = "up to" if drafter["adaptive"] else "exactly"
    print(f"\nThe drafter is {drafter['method']}, with {how_many} {drafter['num_speculative_tokens']} drafts a step.")
    if drafter["layers"]:
        weights = drafter["memory_bytes"]["weights"] / GIB
        cache = drafter["memory_bytes"]["cache"] / GIB
        print(f"Of a rank's memory above, it takes {weights:.2f} GiB of the weights and {cache:.2f} GiB of the cache.")
    _print_kernels("The drafter's kernels", drafter["kernels"])
    if drafter["speeds"]:
        title = f"Decoding, modelled on the assumption that {drafter['assumed_acceptance']:.0%} of drafts are right"
        rows = [[f"{value:,.0f}" for value in speed.values()] for speed in drafter["speeds"]]
        print_table(title, ["requests", "context", "drafts", "tokens/s", "without the drafter"], rows)


def _print_layouts(plan: dict[str, Any]) -> None:
    hardware = plan["hardware"]
    cluster = plan["cluster"]
    workload = plan["workload"]
    title = f"Layouts on {cluster['gpus']} x {hardware['name']}, modelled"
    title += f" for prompts of {workload['prompt_tokens']:,} tokens and answers of {workload['answer_tokens']:,}"
    if workload["max_ms_per_token"]:
        title += f", within {workload['max_ms_per_token']:g} ms a token"
    if "drafter" in plan:
        title += ", without drafts"
    rows = [
        [
            f"{layout['replicas']:,}",
            f"{layout['gpus']:,}",
            f"{layout['requests']:,}",
            f"{layout['tokens_per_second']:,.0f}",
            f"{layout['ms_per_token']:,.1f}",
            " ".join(layout["flags"]),
        ]
        for layout in plan["layouts"][:_MOST_ROWS]
    ]
    print_table(title, ["replicas", "GPUs", "requests", "tokens/s", "ms a token", "flags of each replica"], rows)
    if cluster["gpus"] == 1:
        return
    links = f"{hardware['link']} at {hardware['link_bandwidth'] / 1e9:g} GB/s"
    if cluster["gpus"] > cluster["gpus_per_node"]:
        links += f" in nodes of {cluster['gpus_per_node']}, and {cluster['network_gbps']:g} Gbit/s a GPU between them"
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
