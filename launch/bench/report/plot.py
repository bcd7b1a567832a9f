"""Plots benchmark results, with a panel for each subject."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogFormatter, LogLocator, PercentFormatter

from hocket.launch.bench.report.report import Figure, Report, curves_by_panel, format_number
from hocket.launch.bench.serving.points import LATENCIES, Point

_COLOURS = ("#1f6fb2", "#a9adb3", "#d9822b", "#3d9970", "#8e5ea2")
_SPARE_COLOURS = ("C3", "C5", "C6", "C8", "C9")  # These are matplotlib's own that differ from the ones above.
_LINE_STYLES = ("-", "--", ":", "-.")
_TICK_FORMAT = "{x:,.10g}"
_BAR_GAP = 0.6  # The space between the bars of two workloads, in bar heights.

_BarPanel = dict[str, dict[int, Figure]]  # For each workload, the figure of each series, by its index in the legend.


def plot(reports: Sequence[Report], path: Path) -> None:
    figures = [figure for report in reports for figure in report.figures]
    if any(report.points for report in reports):
        draw = _draw_loads
    elif figures and all(figure.size is not None for figure in figures):
        draw = _draw_curves
    else:
        draw = _draw_bars
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        draw(reports).savefig(path, dpi=130)


def _draw_loads(reports: Sequence[Report]) -> Canvas:
    """Draws servers' latencies against their throughput, in a colour for each report."""
    canvas = Canvas(figsize=(11, 7), layout="constrained")
    *latency_panels, rate_panel = canvas.subplots(2, 2, sharex=True).flat
    engines = [report.engine for report in reports]
    datasets = {report.settings.get("dataset_name") for report in reports}
    has_slo = any(point.request_goodput is not None for report in reports for point in report.points)

    for report, colour in zip(reports, itertools.cycle(_COLOURS + _SPARE_COLOURS)):
        label = f"{report.engine}, {report.date}" if engines.count(report.engine) > 1 else report.engine
        # An offline throughput on the same workload is drawn as an upright line.
        for figure in report.figures:
            if figure.workload in datasets:
                for axes in (*latency_panels, rate_panel):
                    axes.axvline(figure.value, color=colour, linestyle="-.", label=f"{label}, {figure.subject} offline")
        if not report.points:
            continue

        points = sorted(report.points, key=_load_order)
        slo = report.settings.get("goodput", {})
        for axes, latency in zip(latency_panels, ("ttft", "tpot", "e2el"), strict=True):
            _draw_latency(axes, points, latency, slo_ms=slo.get(latency), colour=colour)
        _draw_request_rates(rate_panel, points, has_slo, colour=colour, label=label)

    _set_title(rate_panel, "goodput, under the dotted limits" if has_slo else "completed")
    _, right = rate_panel.get_xlim()
    _, top = rate_panel.get_ylim()
    rate_panel.set(ylabel="requests/s", xlim=(0, 1.15 * right), ylim=(0, 1.05 * top))
    canvas.supxlabel("output tokens/s")
    canvas.legend(*rate_panel.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return canvas


def _load_order(point: Point) -> tuple[float, float]:
    return point.max_concurrency or math.inf, point.request_rate or math.inf


def _draw_latency(axes: Axes, points: list[Point], latency: str, slo_ms: float | None, colour: str) -> None:
    throughputs = [point.output_throughput for point in points]
    for percentile, style in (("p50", "o-"), ("p99", "^--")):
        values = [point.latency_ms.get(latency, {}).get(percentile, math.nan) for point in points]
        axes.plot(throughputs, values, style, color=colour, markersize=4)
    if slo_ms:
        axes.axhline(slo_ms, color=colour, linewidth=0.8, linestyle=":")
    _set_title(axes, f"{LATENCIES[latency]}: p50 solid, p99 dashed")
    axes.set(yscale="log", ylabel="ms")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=_TICK_FORMAT)
    axes.minorticks_off()


def _draw_request_rates(axes: Axes, points: list[Point], has_slo: bool, colour: str, label: str) -> None:
    rates = []
    for point in points:
        rate = point.request_goodput if has_slo else point.request_throughput
        rates.append(math.nan if rate is None else rate)
    throughputs = [point.output_throughput for point in points]
    axes.plot(throughputs, rates, "o-", color=colour, markersize=4, label=label)

    for point, rate in zip(points, rates, strict=True):
        note = point.load
        if point.failures:
            note += f", {sum(point.failures.values())} failed"
        axes.annotate(note, xy=(point.output_throughput, rate), xytext=(4, 3), textcoords="offset points", fontsize=7)


def _draw_curves(reports: Sequence[Report]) -> Canvas:
    """Draws values against sizes, in a colour for each workload and a style of line for each report."""
    curves_of_reports = [curves_by_panel(report) for report in reports]
    panels = list(dict.fromkeys(panel for curves in curves_of_reports for panel in curves))
    num_rows = math.ceil(len(panels) / 2)
    canvas = Canvas(figsize=(11, 3 * num_rows), layout="constrained")
    for position, panel in enumerate(panels, start=1):
        axes = canvas.add_subplot(
            num_rows, 2, position, xscale="log", yscale="log", xlabel=panel.size_unit, ylabel=panel.unit
        )
        for report, curves, style in zip(reports, curves_of_reports, itertools.cycle(_LINE_STYLES)):
            for (workload, curve), colour in zip(curves.get(panel, {}).items(), itertools.cycle(_COLOURS)):
                label = f"{workload}, {report.date}" if len(reports) > 1 else workload
                sizes = sorted(curve)
                axes.plot(sizes, [curve[size] for size in sizes], style, marker=".", color=colour, label=label)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_formatter=_TICK_FORMAT, minor_formatter=LogFormatter())
        _set_title(axes, panel.subject)
        axes.legend(frameon=False)
    return canvas


def _draw_bars(reports: Sequence[Report]) -> Canvas:
    """Draws fractions of the roofline, in a colour for each engine. If no figure has a roofline, it draws values."""
    as_fractions = any(figure.share for report in reports for figure in report.figures)
    labels, panels = _group_bars(reports, as_fractions)

    heights = [sum(len(bars) + _BAR_GAP for bars in panel.values()) for panel in panels.values()] or [1]
    canvas = Canvas(figsize=(8, 0.9 + 0.17 * sum(heights) + 0.4 * len(heights)), layout="constrained")
    all_axes = canvas.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    legend_handles = {}
    for axes, (subject, panel) in zip(all_axes, panels.items(), strict=False):
        y = 0.0
        tick_positions = []
        for bars in panel.values():
            tick_positions.append(y + (len(bars) - 1) / 2)
            for series, figure in sorted(bars.items()):
                bar = axes.barh(y, figure.share or figure.value, height=0.9, color=_COLOURS[series % len(_COLOURS)])
                axes.bar_label(bar, [f"{format_number(figure.value)} {figure.unit}"], padding=3, fontsize=8)
                legend_handles[labels[series]] = bar
                y += 1
            y += _BAR_GAP
        axes.set_yticks(tick_positions, list(panel))
        axes.invert_yaxis()
        _set_title(axes, subject)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.2)
        if as_fractions:
            axes.axvline(1, color="#555555", linewidth=0.6, linestyle=":")
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            all_axes[-1].set_xlabel("share of what the card's bandwidth and arithmetic allow")
    canvas.legend(legend_handles.values(), legend_handles.keys(), loc="outside upper center", ncols=2, frameon=False)
    return canvas


def _group_bars(reports: Sequence[Report], as_fractions: bool) -> tuple[list[str], dict[str, _BarPanel]]:
    """Returns the legend's labels, and each subject's panel. Reports of one engine and device share a series."""
    labels: list[str] = []
    panels: dict[str, _BarPanel] = {}

    def has_bar(series: int, figure: Figure) -> bool:
        return series in panels.get(figure.subject, {}).get(figure.workload, {})

    for report in reports:
        figures = [figure for figure in report.figures if figure.size is None]
        if as_fractions:
            figures = [figure for figure in figures if figure.share]
        label = f"{report.engine}, {report.device}"
        # A second run of the same measurements gets a series of its own.
        if label in labels and any(has_bar(labels.index(label), figure) for figure in figures):
            label += f", {report.date}"
        if label not in labels:
            labels.append(label)
        for figure in figures:
            panel = panels.setdefault(figure.subject, {})
            panel.setdefault(figure.workload, {})[labels.index(label)] = figure
    return labels, panels


def _set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontweight="bold")
