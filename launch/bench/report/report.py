"""A benchmark's results: as a table, as versioned JSON, and as a plot."""

import argparse
import datetime
import importlib.metadata
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from hocket.launch.bench.serving.points import LATENCIES, Point
from hocket.launch.cli.tables import print_table
from hocket.runtime.errors import ConfigError
from hocket.runtime.planning.hardware import Hardware

VERSION = 1


class Figure(msgspec.Struct, frozen=True):
    subject: str  # a model, or a kernel
    workload: str
    value: float
    unit: str
    limit: float | None = None  # the best that the card allows, in the same unit
    size: int | None = None  # where the same workload was measured at several
    size_unit: str = ""
    torch: float | None = None  # the same figure for torch's own functions

    @property
    def share(self) -> float | None:
        if not self.limit or not self.value:
            return None
        return self.value / self.limit if self.unit.endswith("/s") else self.limit / self.value


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    benchmark: str
    engine: str  # with its version
    date: str
    device: str
    software: dict[str, str]
    settings: dict[str, Any]
    figures: list[Figure]
    points: list[Point] = []  # of a server under load


class _Version(msgspec.Struct):
    version: int


def add_output_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="NAME", help="write NAME.json and NAME.png; by default named by the time")


def output_name(arguments: argparse.Namespace) -> str:
    """Checked before the benchmark runs, so that its results are not lost."""
    name = str(arguments.output or "")
    if not os.path.basename(name):  # nothing, or a folder
        name += f"bench-{arguments.benchmark}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    if not os.access(folder := Path(name + ".json").parent, os.W_OK) or not folder.is_dir():
        raise ConfigError(f"Cannot write into {folder}. Choose another --output.")
    return name.removesuffix(".json").removesuffix(".png")


def publish(
    name: str,
    benchmark: str,
    engine: str,
    hardware: Hardware | None,
    settings: dict[str, Any],
    figures: list[Figure],
    points: Sequence[Point] = (),
) -> None:
    """`hardware` is None if the engine ran elsewhere, where its software is unknown too."""
    software = {package: importlib.metadata.version(package) for package in ("torch", "triton") if hardware}
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    device = hardware.name if hardware else ""
    report = Report(VERSION, benchmark, engine, date, device, software, settings, figures, list(points))
    Path(f"{name}.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    show([report], name)


def read_report(path: Path) -> Report:
    try:
        text = path.read_text("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Version).version) != VERSION:
            raise ConfigError(f"{path} has format version {version}, and this hocket reads {VERSION}. Upgrade hocket.")
        return msgspec.json.decode(text, type=Report)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} is not a readable benchmark result: {error}.") from None


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def curves(report: Report) -> dict[tuple[str, str, str], dict[str, dict[int, float]]]:
    """The figures that have a size: by subject, unit and unit of size; then by workload; then by size."""
    found: dict[tuple[str, str, str], dict[str, dict[int, float]]] = {}
    for f in report.figures:
        if f.size is not None:
            found.setdefault((f.subject, f.unit, f.size_unit), {}).setdefault(f.workload, {})[f.size] = f.value
    return found


def _print_points(report: Report) -> None:
    def percent(part: float | None, whole: float | None) -> str:
        return f"{part / whole:.1%}" if part is not None and whole else ""

    def rates(p: Point) -> dict[str, str]:
        return {
            "completed": f"{p.completed:,}",
            "failed": ", ".join(f"{count:,} ({kind})" for kind, count in p.failures.items()) or "0",
            "requests/s": number(p.request_throughput),
            "goodput/s": "" if p.request_goodput is None else number(p.request_goodput),
            "within SLO": percent(p.request_goodput, (p.completed + sum(p.failures.values())) / p.duration),
            "output tokens/s": number(p.output_throughput),
            "prompt tokens/s": number(p.prompt_tokens / p.duration) if p.prompt_tokens else "",
            "cached": percent(p.cached_tokens, p.prompt_tokens),
        }

    def latencies(p: Point) -> dict[str, str]:
        found = {(name, at): p.latency_ms.get(name, {}).get(at) for name in LATENCIES for at in ("p50", "p90", "p99")}
        return {f"{name} {at}": "" if ms is None else number(ms) for (name, at), ms in found.items()}

    subject = ", ".join([report.engine, *(str(report.settings.get(name)) for name in ("model", "dataset_name"))])
    for title, cells in (subject, rates), ("Latency in ms", latencies):
        rows = [{"load": point.load} | cells(point) for point in report.points]
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        print_table(title, header, [[row[name] for name in header] for row in rows])


def show(reports: Sequence[Report], name: str) -> None:
    from hocket.launch.bench.report.plot import plot  # matplotlib takes a second to import

    for report in reports:
        if report.points:
            _print_points(report)
        for (subject, unit, size_unit), lines in curves(report).items():
            sizes = sorted({size for line in lines.values() for size in line})
            cells = [[f"{n:,}", *(number(line[n]) if n in line else "" for line in lines.values())] for n in sizes]
            print_table(f"{subject}, on {report.device}: {unit}", [size_unit, *lines], cells)
        beside = any(f.torch for f in report.figures)
        rows = [
            [
                f.subject,
                f.workload,
                number(f.value),
                f.unit,
                *([number(f.limit), f"{f.share:.0%}"] if f.limit and f.share else ["", ""]),
                *[number(f.torch) if f.torch else ""] * beside,
            ]
            for f in report.figures
            if f.size is None
        ]
        if rows:
            header = ["subject", "workload", "figure", "unit", "limit", "share", *["torch"] * beside]
            print_table(f"{report.engine} on {report.device}", header, rows)
    plot(reports, Path(f"{name}.png"))
