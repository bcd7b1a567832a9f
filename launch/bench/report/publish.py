"""Puts out a benchmark's results: as JSON, as tables on stdout, and as a plot."""

import datetime
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from hocket.launch.bench.report.report import VERSION, Figure, Report
from hocket.launch.bench.report.tables import print_report
from hocket.launch.bench.serving.points import Point
from hocket.runtime.planning.hardware import Hardware


def publish(
    name: str,
    benchmark: str,
    engine: str,
    hardware: Hardware | None,
    settings: dict[str, Any],
    figures: list[Figure],
    points: Sequence[Point] = (),
) -> None:
    """Writes NAME.json, and shows it. `hardware` is None if the engine ran elsewhere, with unknown software."""
    software = {}
    if hardware:
        software = {package: importlib.metadata.version(package) for package in ("torch", "triton")}
    report = Report(
        version=VERSION,
        benchmark=benchmark,
        engine=engine,
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        device=hardware.name if hardware else "",
        software=software,
        settings=settings,
        figures=figures,
        points=list(points),
    )
    indented_json = msgspec.json.format(msgspec.json.encode(report))
    Path(f"{name}.json").write_bytes(indented_json + b"\n")
    show([report], name)


def show(reports: Sequence[Report], name: str) -> None:
    """Prints each report, and plots them together in NAME.png."""
    from hocket.launch.bench.report.plot import plot  # matplotlib takes a second to import.

    for report in reports:
        print_report(report)
    plot(reports, Path(f"{name}.png"))
