"""`hocket bench` and its benchmarks."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

import hocket
from hocket.launch.bench.comm import command as comm
from hocket.launch.bench.engine import embed, frontend, offline, prefixes
from hocket.launch.bench.report.publish import publish, show
from hocket.launch.bench.report.report import Figure, add_output_flag, output_name, read_report
from hocket.launch.bench.serving import serve
from hocket.runtime.errors import ConfigError
from hocket.runtime.planning.hardware import Hardware, detect, detect_gpu


def _publish(arguments: argparse.Namespace, hardware: Hardware, figures: Iterator[Figure]) -> None:
    name, measured = output_name(arguments), list(tqdm(figures, "Measuring", leave=False, disable=None))
    publish(name, arguments.benchmark, f"hocket {hocket.__version__}", hardware, {}, measured)


def _gpu() -> Hardware:
    if not (gpu := detect_gpu()):
        raise ConfigError(
            "The kernels need a CUDA GPU, and this machine has none. `hocket bench offline` runs anywhere."
        )
    return gpu


def _kernels(arguments: argparse.Namespace) -> None:
    gpu = _gpu()
    from hocket.launch.bench.kernels.kernel_cases import measure_kernels  # imports torch
    from hocket.launch.bench.kernels.operators.table import measure_operators

    _publish(arguments, gpu, itertools.chain(measure_kernels(gpu), measure_operators(gpu)))


def _formats(arguments: argparse.Namespace) -> None:
    gpu = _gpu()
    from hocket.launch.bench.kernels.format_cases import measure_formats  # imports torch

    _publish(arguments, gpu, measure_formats(gpu))


def _cache(arguments: argparse.Namespace) -> None:
    gpu = _gpu()
    from hocket.launch.bench.kernels.cache_cases import measure_cache  # imports torch

    _publish(arguments, gpu, measure_cache(gpu))


def _layers(arguments: argparse.Namespace) -> None:
    gpu = _gpu()
    from hocket.launch.bench.kernels.gated_delta_cases import measure_delta  # imports torch
    from hocket.launch.bench.kernels.mla_cases import measure_latent

    _publish(arguments, gpu, itertools.chain(measure_latent(gpu), measure_delta(gpu)))


def _host(arguments: argparse.Namespace) -> None:
    from hocket.launch.bench.engine.host_cases import measure_host  # imports torch

    hardware = detect("auto")
    _publish(arguments, hardware, measure_host(hardware))


def _show(arguments: argparse.Namespace) -> None:
    show([read_report(path) for path in arguments.results], output_name(arguments))


def _add_show_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="FILE", nargs="+", type=Path, help="JSON that a benchmark wrote")
    parser.add_argument("--output", metavar="NAME", help="write NAME.png; by default named by the time")


_BENCHMARKS = {
    "offline": (offline.add_flags, offline.run, "time a whole engine on five workloads"),
    "serve": (serve.add_flags, serve.run, "load a running server, over gRPC or OpenAI's HTTP"),
    "embed": (embed.add_flags, embed.run, "time embeddings of mixed texts, beside transformers"),
    "kernels": (add_output_flag, _kernels, "time the engine's main kernels, and every operator beside torch"),
    "formats": (add_output_flag, _formats, "time an MLP in each quantized format"),
    "cache": (add_output_flag, _cache, "time attention in each format of the cache, and the copy kernels"),
    "layers": (add_output_flag, _layers, "time latent attention and the delta net"),
    "prefixes": (prefixes.add_flags, prefixes.run, "time an engine on a shared prefix, and on one from the host"),
    "host": (add_output_flag, _host, "time the host's part of a step"),
    "frontend": (frontend.add_flags, frontend.run, "time the server's streaming on one core, with no model"),
    "comm": (comm.add_flags, comm.run, "time collectives within and between nodes, and each overlap on and off"),
    "show": (_add_show_flags, _show, "print saved results, and plot them together"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True, metavar="BENCHMARK")
    for name, (add, _, summary) in _BENCHMARKS.items():
        add(benchmarks.add_parser(name, help=summary, description=summary, allow_abbrev=False))


def run(arguments: argparse.Namespace) -> None:
    _BENCHMARKS[arguments.benchmark][1](arguments)
