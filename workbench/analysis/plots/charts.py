"""The charts of the analysis results, drawn from arrays."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from workbench.analysis.plots.figure import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Plot,
    get_figure_height,
    label_rows,
)

Values = NDArray[np.floating]
MAX_POINT_COUNT = 400


def plot_layer_ranges(
    names: Sequence[str], median_absmax: Values, max_absmax: Values, smoothed_absmax: Values
) -> Plot:
    plot = Plot(height=get_figure_height(len(names)) + 0.3)
    axes, rows = plot.add_panel("largest input magnitude", "layer"), np.arange(len(names))
    axes.hlines(rows, median_absmax, max_absmax, color=GREY, linewidth=1)
    axes.plot(median_absmax, rows, "o", color=BLUE, markersize=5, label="median channel")
    axes.plot(max_absmax, rows, "D", color=ORANGE, markersize=5, label="widest channel")
    axes.plot(smoothed_absmax, rows, "x", color=GREEN, markersize=6, label="widest after smoothing")
    if (max_absmax > 0).any():
        axes.set_xscale("log")
    label_rows(axes, names)
    plot.legend(loc="outside upper right", ncols=3, frameon=False)
    return plot


def _create_slider_plot(panel_count: int) -> Plot:
    """Use fixed margins, since constrained layout would dominate the time of a redraw."""
    plot = Plot(width=10, height=2.7, layout=None)
    plot.subplots_adjust(0.06, 0.18, 0.98, 0.89, wspace=0.09 * panel_count)
    return plot


def _downsample_maxima(values: Values) -> tuple[NDArray[np.intp], Values]:
    """Return the first channel and the maximum of each of at most MAX_POINT_COUNT blocks."""
    starts = np.arange(0, len(values), -(-len(values) // MAX_POINT_COUNT))
    return starts, np.maximum.reduceat(values, starts)


def plot_clipping(
    title: str,
    edges: Values,
    counts: Values,
    min_values: Values,
    max_values: Values,
    threshold: float,
) -> Plot:
    plot = _create_slider_plot(2)
    histogram_axes = plot.add_panel("activation", "log10 of the count", title, (1, 2, 1))
    histogram_axes.stairs(np.log10(counts + 1), edges, fill=True, color=BLUE)
    channel_axes = plot.add_panel("input channel", "activation", "Range of each channel", (1, 2, 2))
    channels, upper_bounds = _downsample_maxima(max_values)
    lower_bounds = -_downsample_maxima(-min_values)[1]
    channel_axes.fill_between(channels, lower_bounds, upper_bounds, step="post", color=BLUE)
    for bound in (max(-threshold, edges[0]), min(threshold, edges[-1])):
        histogram_axes.axvline(bound, color=ORANGE)
        channel_axes.axhline(bound, color=ORANGE)
    return plot


def plot_smoothing(
    input_absmax: Values,
    weight_absmax: Values,
    multiplier: Values,
    sqnr_db_by_alpha: Mapping[float | None, float],
    alpha: float | None,
) -> Plot:
    plot = _create_slider_plot(4)
    pairs = {
        "Activations": (input_absmax, input_absmax * multiplier),
        "Weights": (weight_absmax, weight_absmax / multiplier),
    }
    for index, (name, (before, after)) in enumerate(pairs.items(), 1):
        axes = plot.add_panel("input channel", "largest magnitude", name, (1, 4, index))
        axes.plot(*_downsample_maxima(before), color=ORANGE, linewidth=1, label="before")
        axes.plot(*_downsample_maxima(after), color=BLUE, linewidth=1, label="after")
    axes.legend(loc="upper right", frameon=False)
    axes = plot.add_panel("input channel", "activations divided by", "Smoothing scales", (1, 4, 3))
    axes.plot(*_downsample_maxima(1 / multiplier), color=GREEN, linewidth=1)
    axes = plot.add_panel(
        "alpha (dashed: no smoothing)", "SQNR in dB", "Error against alpha", (1, 4, 4)
    )
    curve = {key: sqnr_db for key, sqnr_db in sqnr_db_by_alpha.items() if key is not None}
    axes.plot(list(curve), list(curve.values()), "o-", color=BLUE, markersize=3)
    axes.axhline(sqnr_db_by_alpha[None], color=GREY, linestyle="--")
    if alpha is not None:
        axes.axvline(alpha, color=ORANGE)
    for axes in plot.axes:
        axes.locator_params(nbins=3)
    return plot


def plot_numbered_points(points: Sequence[tuple[float, float]], xlabel: str, ylabel: str) -> Plot:
    plot = Plot(height=2.6)
    axes = plot.add_panel(xlabel, ylabel)
    for index, point in enumerate(points, 1):
        axes.plot(*point, "o", color=ORANGE if index == 1 else BLUE)
        axes.annotate(str(index), point, (5, 3), textcoords="offset points")
    return plot


def plot_layer_bars(values: Mapping[str, float], xlabel: str, ylabel: str = "layer") -> Plot:
    plot = Plot(height=get_figure_height(len(values)))
    axes = plot.add_panel(xlabel, ylabel)
    axes.barh(range(len(values)), np.nan_to_num(list(values.values()), posinf=0), color=BLUE)
    label_rows(axes, list(values))
    return plot


def plot_latencies(
    samples: Mapping[str, Sequence[float]], highlighted_names: Sequence[str]
) -> Plot:
    """Plot each candidate's median, interquartile range and speedup over the first candidate."""
    plot = Plot(height=1.1 + 0.45 * len(samples))
    axes = plot.add_panel("milliseconds a call (median; the line spans the middle half)", "")
    q1, median, q3 = np.array([np.percentile(ms, (25, 50, 75)) for ms in samples.values()]).T
    colors = [BLUE if name in highlighted_names else GREY for name in samples]
    axes.barh(range(len(samples)), median, 0.6, xerr=(median - q1, q3 - median), color=colors)
    for row, ms in enumerate(median):
        axes.annotate(
            f"{ms:{',.0f' if ms >= 100 else '.3g'}} ms, {median[0] / ms:.2f}x",
            (q3[row], row),
            (6, 0),
            textcoords="offset points",
            va="center",
        )
    axes.set_xlim(0, q3.max() * 1.22)
    label_rows(axes, list(samples))
    return plot


def plot_paired_bars(
    names: Sequence[str], series: Mapping[str, Sequence[float]], xlabel: str, ylabel: str
) -> Plot:
    """Plot two bars for each of `names`, one from each entry of `series`."""
    plot = Plot(height=get_figure_height(len(names)) * 1.3)
    axes = plot.add_panel(xlabel, ylabel)
    for (name, values), offset, color in zip(
        series.items(), (-0.2, 0.2), (GREY, BLUE), strict=True
    ):
        lengths = np.nan_to_num(np.array(values, float), posinf=0, neginf=0)
        axes.barh(np.arange(len(names)) + offset, lengths, 0.4, color=color, label=name)
    label_rows(axes, names)
    plot.legend(loc="outside upper right", ncols=2, frameon=False)
    return plot


def plot_trade_off(
    int8_fractions: Sequence[float], scores: Sequence[float], chosen_index: int, ylabel: str
) -> Plot:
    plot = Plot()
    axes = plot.add_panel("multiply-adds in int8 (%)", ylabel)
    percentages = 100 * np.array(int8_fractions)
    axes.plot(percentages, scores, "o-", color=BLUE, label="tried")
    axes.plot(
        percentages[chosen_index],
        scores[chosen_index],
        "D",
        color=ORANGE,
        markersize=9,
        label="chosen",
    )
    axes.legend(frameon=False)
    return plot
