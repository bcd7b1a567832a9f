"""A benchmark's results as data, in the versioned form in which they are saved, and the flag that says where."""

import argparse
import datetime
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hocket.launch.bench.serving.points import Point
from hocket.runtime.errors import ConfigError

VERSION = 1


class Figure(msgspec.Struct, frozen=True):
    """One measured number."""

    subject: str  # The model or the kernel.
    workload: str
    value: float
    unit: str
    limit: float | None = None  # The roofline: the best value that the GPU's bandwidth and arithmetic allow.
    size: int | None = None  # This is set where the same workload was measured at several sizes.
    size_unit: str = ""
    torch: float | None = None  # The value that torch's own functions reach.

    @property
    def share(self) -> float | None:
        """The fraction of the roofline that was reached."""
        if not self.limit or not self.value:
            return None
        higher_is_better = self.unit.endswith("/s")
        return self.value / self.limit if higher_is_better else self.limit / self.value


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    benchmark: str
    engine: str  # The engine's name and version.
    date: str
    device: str
    software: dict[str, str]
    settings: dict[str, Any]
    figures: list[Figure]
    points: list[Point] = []  # `hocket bench serve` gives one for each load.


class Panel(NamedTuple):
    """What the curves of one table, or of one panel of a plot, have in common."""

    subject: str
    unit: str
    size_unit: str


Curves = dict[str, dict[int, float]]  # For each workload, its value at each size.


class _Version(msgspec.Struct):
    version: int


def add_output_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="NAME", help="write NAME.json and NAME.png; by default named by the time")


def output_name(arguments: argparse.Namespace) -> str:
    """Returns the path of the results, without a suffix. Call it before measuring, so that a bad path loses nothing."""
    name = str(arguments.output or "")
    if not os.path.basename(name):  # --output is missing, or names a folder.
        name += f"bench-{arguments.benchmark}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    folder = Path(name + ".json").parent
    if not os.access(folder, os.W_OK) or not folder.is_dir():
        raise ConfigError(f"Cannot write into {folder}. Choose another --output.")
    return name.removesuffix(".json").removesuffix(".png")


def read_report(path: Path) -> Report:
    try:
        text = path.read_text("utf-8-sig")
        version = msgspec.json.decode(text, type=_Version).version
        if version != VERSION:
            raise ConfigError(f"{path} has format version {version}, and this hocket reads {VERSION}. Upgrade hocket.")
        return msgspec.json.decode(text, type=Report)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} is not a readable benchmark result: {error}.") from None


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def curves_by_panel(report: Report) -> dict[Panel, Curves]:
    """Groups the figures that were measured at several sizes."""
    panels: dict[Panel, Curves] = {}
    for figure in report.figures:
        if figure.size is None:
            continue
        panel = Panel(subject=figure.subject, unit=figure.unit, size_unit=figure.size_unit)
        curves = panels.setdefault(panel, {})
        curves.setdefault(figure.workload, {})[figure.size] = figure.value
    return panels
