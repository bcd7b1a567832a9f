"""Benchmark results as a picture, with a panel for each subject."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogFormatter, LogLocator, PercentFormatter

from hocket.launch.bench.report.report import Figure, Report, curves, number
from hocket.launch.bench.serving.points import LATENCIES

_COLOURS = ("#1f6fb2", "#a9adb3", "#d9822b", "#3d9970", "#8e5ea2")
_STYLES = ("-", "--", ":", "-.")


def plot(reports: Sequence[Report], path: Path) -> None:
    """Latency against throughput if a server was loaded; else curves if every figure has a size; else bars."""
    sized = {figure.size is not None for report in reports for figure in report.figures}
    draw = _loads if any(report.points for report in reports) else _curves if sized == {True} else _bars
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        draw(reports).savefig(path, dpi=130)


def _loads(reports: Sequence[Report]) -> Canvas:
    """A colour for each run. An offline figure of the same workload is an upright line."""
    canvas, engines = Canvas(figsize=(11, 7), layout="constrained"), [report.engine for report in reports]
    *panels, rates = canvas.subplots(2, 2, sharex=True).flat
    workloads = {report.settings.get("dataset_name") for report in reports}
    judged = any(point.request_goodput is not None for report in reports for point in report.points)
    colours = itertools.cycle(_COLOURS + tuple(f"C{n}" for n in (3, 5, 6, 8, 9)))
    for report, colour in zip(reports, colours, strict=False):
        label = f"{report.engine}, {report.date}" if engines.count(report.engine) > 1 else report.engine
        points = sorted(report.points, key=lambda p: (p.max_concurrency or math.inf, p.request_rate or math.inf))
        speeds = [point.output_throughput for point in points]
        for figure in (figure for figure in report.figures if figure.workload in workloads):
            for axes in *panels, rates:
                axes.axvline(figure.value, color=colour, linestyle="-.", label=f"{label}, {figure.subject} offline")
        if not points:
            continue
        for axes, name in zip(panels, ("ttft", "tpot", "e2el"), strict=True):
            for at, style in ("p50", "o-"), ("p99", "^--"):
                values = [point.latency_ms.get(name, {}).get(at, math.nan) for point in points]
                axes.plot(speeds, values, style, color=colour, markersize=4)
            if most := report.settings.get("goodput", {}).get(name):
                axes.axhline(most, color=colour, linewidth=0.8, linestyle=":")
            axes.set_title(f"{LATENCIES[name]}: p50 solid, p99 dashed", loc="left", fontweight="bold")
            axes.set(yscale="log", ylabel="ms")
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,.10g}")
            axes.minorticks_off()
        counted = (point.request_goodput if judged else point.request_throughput for point in points)
        values = [math.nan if value is None else value for value in counted]
        rates.plot(speeds, values, "o-", color=colour, markersize=4, label=label)
        for point, value in zip(points, values, strict=True):
            note = point.load + (f", {sum(point.failures.values())} failed" if point.failures else "")
            rates.annotate(note, (point.output_throughput, value), (4, 3), textcoords="offset points", fontsize=7)
    rates.set_title("goodput, under the dotted limits" if judged else "completed", loc="left", fontweight="bold")
    rates.set(ylabel="requests/s", xlim=(0, 1.15 * rates.get_xlim()[1]), ylim=(0, 1.05 * rates.get_ylim()[1]))
    canvas.supxlabel("output tokens/s")
    canvas.legend(*rates.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return canvas


def _curves(reports: Sequence[Report]) -> Canvas:
    """A colour for each workload, and a style of line for each report."""
    each = [curves(report) for report in reports]
    panels = list(dict.fromkeys(panel for found in each for panel in found))
    canvas = Canvas(figsize=(11, 3 * (rows := -(-len(panels) // 2))), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes = canvas.add_subplot(rows, 2, place, xscale="log", yscale="log", ylabel=panel[1], xlabel=panel[2])
        for report, found, style in zip(reports, each, itertools.cycle(_STYLES)):
            for (workload, line), colour in zip(found.get(panel, {}).items(), itertools.cycle(_COLOURS)):
                label = f"{workload}, {report.date}" if len(reports) > 1 else workload
                axes.plot(*zip(*sorted(line.items()), strict=True), style, marker=".", color=colour, label=label)
        for axis in axes.xaxis, axes.yaxis:
            axis.set(major_formatter="{x:,.10g}", minor_formatter=LogFormatter())
        axes.set_title(panel[0], loc="left", fontweight="bold")
        axes.legend(frameon=False)
    return canvas


def _bars(reports: Sequence[Report]) -> Canvas:
    """Shares of the card's limit, in a colour for each engine. If no figure has a limit, they are drawn as they are."""
    shares = any(figure.share for report in reports for figure in report.figures)
    panels: dict[str, dict[str, dict[int, Figure]]] = {}  # subject, workload, series
    labels: list[str] = []
    for report in reports:
        figures = [f for f in report.figures if f.size is None and (f.share or not shares)]
        label = f"{report.engine}, {report.device}"
        if label in labels and any(
            labels.index(label) in panels.get(f.subject, {}).get(f.workload, ()) for f in figures
        ):
            label += f", {report.date}"  # a second run of the same thing
        labels += [] if label in labels else [label]
        for figure in figures:
            panels.setdefault(figure.subject, {}).setdefault(figure.workload, {})[labels.index(label)] = figure

    heights = [sum(len(bars) + 0.6 for bars in workloads.values()) for workloads in panels.values()] or [1]
    canvas = Canvas(figsize=(8, 0.9 + 0.17 * sum(heights) + 0.4 * len(heights)), layout="constrained")
    parallel, handles = canvas.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights), {}
    for axes, (subject, workloads) in zip(parallel[:, 0], panels.items(), strict=False):
        y, middles = 0.0, []
        for bars in workloads.values():
            middles.append(y + (len(bars) - 1) / 2)
            for series, figure in sorted(bars.items()):
                bar = axes.barh(y, figure.share or figure.value, 0.9, color=_COLOURS[series % len(_COLOURS)])
                axes.bar_label(bar, [f"{number(figure.value)} {figure.unit}"], padding=3, fontsize=8)
                handles[labels[series]], y = bar, y + 1
            y += 0.6
        axes.set_yticks(middles, list(workloads))
        axes.invert_yaxis()
        axes.set_title(subject, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.2)
        if shares:
            axes.axvline(1, color="#555555", linewidth=0.6, linestyle=":")
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            parallel[-1, 0].set_xlabel("share of what the card's bandwidth and arithmetic allow")
    canvas.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=2, frameon=False)
    return canvas
