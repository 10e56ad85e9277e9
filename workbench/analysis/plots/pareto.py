"""Plots of accuracy against latency, with the Pareto front."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from workbench.analysis.plots.figure import BLUE, GREEN, GREY, ORANGE, Plot

COLORS = BLUE, ORANGE, GREEN, "#CC79A7", "#D55E00", "#56B4E9", "#000000"
MARKERS = "osD^vPX*<>ph"
MAX_LABEL_LENGTH = 40


@dataclass(frozen=True)
class Point:
    ms: float
    score: float
    float_ms: float
    marker_label: str  # points with the same label share a marker
    color_label: str  # points with the same label share a color


@dataclass(frozen=True)
class Panel:
    title: str
    score_label: str
    is_lower_better: bool
    points: Sequence[Point]


def find_pareto_front(points: Iterable[Point], is_lower_better: bool) -> list[Point]:
    sign, front = -1 if is_lower_better else 1, list[Point]()
    for point in sorted(points, key=lambda point: (point.ms, -sign * point.score)):
        if not front or sign * point.score > sign * front[-1].score:
            front.append(point)
    return front


def _assign_styles(labels: Iterable[str], styles: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(labels), itertools.cycle(styles)))


def _choose_axis_scale(values: Sequence[float]) -> Literal["log", "linear"]:
    return "log" if values and 0 < 10 * min(values) < max(values) else "linear"


def _draw_panel(axes: Axes, panel: Panel, colors: dict[str, str], markers: dict[str, str]) -> None:
    points = [point for point in panel.points if math.isfinite(point.score)]
    front = find_pareto_front(points, panel.is_lower_better)
    axes.plot(
        [point.ms for point in front], [point.score for point in front], color=GREY, linewidth=1
    )
    for point in points:
        axes.plot(
            point.ms, point.score, markers[point.marker_label], color=colors[point.color_label]
        )
    for label, color in colors.items():
        if float_times := [point.float_ms for point in panel.points if point.color_label == label]:
            axes.axvline(statistics.median(float_times), color=color, linestyle="--", linewidth=1)
    axes.set_xscale(
        _choose_axis_scale([ms for point in panel.points for ms in (point.ms, point.float_ms)])
    )
    if panel.is_lower_better:
        axes.set_yscale(_choose_axis_scale([point.score for point in points]))
        axes.invert_yaxis()  # so that better is up in every panel
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())


def plot_pareto_fronts(panels: Sequence[Panel]) -> Plot:
    points = [point for panel in panels for point in panel.points]
    colors = _assign_styles((point.color_label for point in points), COLORS)
    markers = _assign_styles((point.marker_label for point in points), MARKERS)
    legend_entries: list[tuple[str, str, str, Any]] = [
        *((name, GREY, marker, "") for name, marker in markers.items()),
        *((name, color, "o", "") for name, color in colors.items()),
        ("float", GREY, "", "--"),
        ("unbeaten", GREY, "", "-"),
    ]
    column_count = 1 + (len(panels) > 1)
    row_count = math.ceil(len(panels) / column_count)
    plot = Plot(height=max(3.0 * row_count, 0.22 * len(legend_entries) + 0.4))
    for index, panel in enumerate(panels, 1):
        axes = plot.add_panel(
            "milliseconds a call", panel.score_label, panel.title, (row_count, column_count, index)
        )
        _draw_panel(axes, panel, colors, markers)
    legend = plot.legend(
        [
            Line2D([], [], color=color, marker=marker, linestyle=line)
            for _, color, marker, line in legend_entries
        ],
        [
            name if len(name) <= MAX_LABEL_LENGTH else f"{name[:MAX_LABEL_LENGTH]}…"
            for name, *_ in legend_entries
        ],
        loc="outside right upper",
        frameon=False,
        fontsize="small",
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return plot
