"""Figures that do not use pyplot, so that a worker thread can draw them."""

import io
import threading
from collections.abc import Sequence
from typing import Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, GREY = "#0072B2", "#E69F00", "#009E73", "#8C8C8C"
MAX_LABEL_COUNT = 40

_render_lock = threading.Lock()


class Plot(Figure):
    """A Figure that a notebook displays as SVG, without pyplot."""

    def __init__(
        self,
        width: float = 9,
        height: float = 3.2,
        layout: Literal["constrained"] | None = "constrained",
    ) -> None:
        super().__init__(figsize=(width, height), layout=layout)

    def add_panel(
        self, xlabel: str, ylabel: str, title: str = "", position: tuple[int, int, int] = (1, 1, 1)
    ) -> Axes:
        axes = self.add_subplot(*position, xlabel=xlabel, ylabel=ylabel)
        axes.set_title(title, loc="left", y=1, fontsize="medium", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        return axes

    def _repr_svg_(self) -> str:
        buffer = io.StringIO()
        with _render_lock, matplotlib.rc_context({"svg.fonttype": "none"}):
            self.savefig(buffer, format="svg")
        return buffer.getvalue()


def label_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows from the top, without mathtext. Over MAX_LABEL_COUNT rows get indices."""
    if len(names) <= MAX_LABEL_COUNT:
        axes.set_yticks(range(len(names)), names, parse_math=False, fontsize="small")
    axes.set_ylim(max(len(names), 1) - 0.4, -0.6)


def get_figure_height(row_count: int) -> float:
    return 1.2 + 0.19 * min(row_count, MAX_LABEL_COUNT)
