"""Prints a benchmark's results as tables."""

from collections.abc import Callable

from hocket.launch.bench.report.report import Report, curves_by_panel, format_number
from hocket.launch.bench.serving.points import LATENCIES, Point
from hocket.launch.cli.tables import print_table


def print_report(report: Report) -> None:
    if report.points:
        title = f"{report.engine}, {report.settings.get('model')}, {report.settings.get('dataset_name')}"
        _print_points(title, report.points, _throughput_cells)
        _print_points("Latency in ms", report.points, _latency_cells)
        _print_turns(report.points)
    _print_curves(report)
    _print_single_figures(report)


def _print_points(title: str, points: list[Point], cells_of: Callable[[Point], dict[str, str]]) -> None:
    """Prints a row for each load. Columns that are empty in all rows are left out."""
    rows = [{"load": point.load, **cells_of(point)} for point in points]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    print_table(title, header, [[row[column] for column in header] for row in rows])


def _throughput_cells(point: Point) -> dict[str, str]:
    num_sent = point.completed + sum(point.failures.values())
    failures = ", ".join(f"{count:,} ({kind})" for kind, count in point.failures.items())
    return {
        "completed": f"{point.completed:,}",
        "failed": failures or "0",
        "requests/s": format_number(point.request_throughput),
        "goodput/s": _number_or_blank(point.request_goodput),
        "within SLO": _percent(point.request_goodput, num_sent / point.duration),
        "output tokens/s": format_number(point.output_throughput),
        "prompt tokens/s": format_number(point.prompt_tokens / point.duration) if point.prompt_tokens else "",
        "cached": _percent(point.cached_tokens, point.prompt_tokens),
        "tokens a step": _number_or_blank(point.tokens_per_step),
    }


def _latency_cells(point: Point) -> dict[str, str]:
    cells = {}
    for latency in LATENCIES:
        statistics = point.latency_ms.get(latency, {})
        for percentile in ("p50", "p90", "p99"):
            cells[f"{latency} {percentile}"] = _number_or_blank(statistics.get(percentile))
    return cells


def _print_turns(points: list[Point]) -> None:
    """Prints a row for each turn of each load, if the loads had conversations."""
    percentiles = ("p50", "p90", "p99")
    rows = []
    for point in points:
        for number, turn in enumerate(point.turns, start=1):
            cached = _percent(turn.cached_tokens, turn.prompt_tokens)
            ttfts = [_number_or_blank(turn.ttft_ms.get(percentile)) for percentile in percentiles]
            rows.append([point.load, str(number), f"{turn.completed:,}", cached, *ttfts])
    if rows:
        header = ["load", "turn", "completed", "cached", *(f"ttft {percentile}" for percentile in percentiles)]
        print_table("Each turn, with latency in ms", header, rows)


def _print_curves(report: Report) -> None:
    """Prints a table for each subject, with a row for each size and a column for each workload."""
    for panel, curves in curves_by_panel(report).items():
        sizes = sorted({size for curve in curves.values() for size in curve})
        rows = []
        for size in sizes:
            values = [_number_or_blank(curve.get(size)) for curve in curves.values()]
            rows.append([f"{size:,}", *values])
        print_table(f"{panel.subject}, on {report.device}: {panel.unit}", [panel.size_unit, *curves], rows)


def _print_single_figures(report: Report) -> None:
    header = ["subject", "workload", "figure", "unit", "limit", "share"]
    compares_with_torch = any(figure.torch for figure in report.figures)
    if compares_with_torch:
        header.append("torch")

    rows = []
    for figure in report.figures:
        if figure.size is not None:
            continue
        row = [figure.subject, figure.workload, format_number(figure.value), figure.unit]
        if figure.limit and figure.share:
            row += [format_number(figure.limit), f"{figure.share:.0%}"]
        else:
            row += ["", ""]
        if compares_with_torch:
            row.append(format_number(figure.torch) if figure.torch else "")
        rows.append(row)
    if rows:
        print_table(f"{report.engine} on {report.device}", header, rows)


def _number_or_blank(value: float | None) -> str:
    return "" if value is None else format_number(value)


def _percent(part: float | None, whole: float | None) -> str:
    if part is None or not whole:
        return ""
    return f"{part / whole:.1%}"
