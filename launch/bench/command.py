"""`hocket bench` and its benchmarks. Those that need torch import it late, so that other commands start without it."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

import hocket
from hocket.launch.bench.comm import command as comm
from hocket.launch.bench.engine import embed, frontend, offline, prefixes
from hocket.launch.bench.report.publish import publish, show
from hocket.launch.bench.report.report import Figure, add_output_flag, output_name, read_report
from hocket.launch.bench.serving import serve
from hocket.runtime.errors import ConfigError
from hocket.runtime.planning.hardware import Hardware, detect, detect_gpu


class _Benchmark(NamedTuple):
    add_flags: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]
    summary: str


def _publish(arguments: argparse.Namespace, hardware: Hardware, figures: Iterator[Figure]) -> None:
    """Takes the measurements, which `figures` makes as it is iterated, and publishes them."""
    output = output_name(arguments)
    measured = list(tqdm(figures, "Measuring", leave=False, disable=None))
    engine = f"hocket {hocket.__version__}"
    publish(output, benchmark=arguments.benchmark, engine=engine, hardware=hardware, settings={}, figures=measured)


def _gpu() -> Hardware:
    gpu = detect_gpu()
    if not gpu:
        raise ConfigError(
            "The kernels need a CUDA GPU, and this machine has none. `hocket bench offline` runs anywhere."
        )
    return gpu


def _kernels(arguments: argparse.Namespace) -> None:
    gpu = _gpu()
    from hocket.launch.bench.kernels.kernel_cases import measure_kernels
    from hocket.launch.bench.kernels.operators.table import measure_operators

    _publish(arguments, gpu, itertools.chain(measure_kernels(gpu), measure_operators(gpu)))


def _formats(arguments: argparse.Namespace) -> None:
    gpu = _gpu()
    from hocket.launch.bench.kernels.format_cases import measure_formats

    _publish(arguments, gpu, measure_formats(gpu))


def _cache(arguments: argparse.Namespace) -> None:
    gpu = _gpu()
    from hocket.launch.bench.kernels.cache_cases import measure_cache

    _publish(arguments, gpu, measure_cache(gpu))


def _layers(arguments: argparse.Namespace) -> None:
    gpu = _gpu()
    from hocket.launch.bench.kernels.gated_delta_cases import measure_delta
    from hocket.launch.bench.kernels.mla_cases import measure_latent

    _publish(arguments, gpu, itertools.chain(measure_latent(gpu), measure_delta(gpu)))


def _host(arguments: argparse.Namespace) -> None:
    from hocket.launch.bench.engine.host_cases import measure_host

    hardware = detect("auto")
    _publish(arguments, hardware, measure_host(hardware))


def _show(arguments: argparse.Namespace) -> None:
    show([read_report(path) for path in arguments.results], output_name(arguments))


def _add_show_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="FILE", nargs="+", type=Path, help="JSON that a benchmark wrote")
    parser.add_argument("--output", metavar="NAME", help="write NAME.png; by default named by the time")


_BENCHMARKS = {
    "offline": _Benchmark(offline.add_flags, offline.run, "time a whole engine on six workloads"),
    "serve": _Benchmark(serve.add_flags, serve.run, "load a running server, over gRPC or OpenAI's HTTP"),
    "embed": _Benchmark(embed.add_flags, embed.run, "time embeddings of mixed texts, beside transformers"),
    "kernels": _Benchmark(add_output_flag, _kernels, "time the engine's main kernels, and every operator beside torch"),
    "formats": _Benchmark(add_output_flag, _formats, "time an MLP in each quantized format"),
    "cache": _Benchmark(add_output_flag, _cache, "time attention in each KV cache format, and the copy kernels"),
    "layers": _Benchmark(add_output_flag, _layers, "time MLA and the gated delta net"),
    "prefixes": _Benchmark(prefixes.add_flags, prefixes.run, "time cascade attention, and a prefix from host memory"),
    "host": _Benchmark(add_output_flag, _host, "time the CPU's work in a step"),
    "frontend": _Benchmark(frontend.add_flags, frontend.run, "time the server's streaming on one core, with no model"),
    "comm": _Benchmark(
        comm.add_flags, comm.run, "time collectives within and between nodes, and each overlap on and off"
    ),
    "show": _Benchmark(_add_show_flags, _show, "print saved results, and plot them together"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="benchmark", required=True, metavar="BENCHMARK")
    for name, benchmark in _BENCHMARKS.items():
        subparser = subparsers.add_parser(
            name, help=benchmark.summary, description=benchmark.summary, allow_abbrev=False
        )
        benchmark.add_flags(subparser)


def run(arguments: argparse.Namespace) -> None:
    _BENCHMARKS[arguments.benchmark].run(arguments)
