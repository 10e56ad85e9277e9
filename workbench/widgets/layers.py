"""A sortable table of layers with a precision switch in each row, paginated for large models."""

import html
import math
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.analysis.compare import Comparison
from workbench.analysis.summary import LayerSummary, Summary
from workbench.widgets.style import Panel, render_paragraph

ROWS_PER_PAGE = 12
PRECISIONS = ("float", "dynamic", "static", "smoothquant", "weight-only", "int4")


class LayersView(Panel):
    """A sortable, filterable table of layers, with a precision switch in each row.

    Args:
        summary: The result of `wb.summary`.
        comparison: The result of `wb.compare`, which supplies each layer's SQNR.
        on_apply: Called with a copy of `changes` when "Apply switches" is pressed. If None, the
            button is hidden.

    Attributes:
        changes: The preset selected for each changed layer, by layer name.
    """

    def __init__(
        self,
        summary: Summary,
        comparison: Comparison | None = None,
        on_apply: Callable[[dict[str, str]], None] | None = None,
    ) -> None:
        self.changes: dict[str, str] = {}
        self._layers, self._errors = summary.layers, comparison.layers if comparison else {}
        self._visible_layers: list[LayerSummary] = []
        sort_keys: dict[str, Callable[[LayerSummary], Any]] = {
            "model order": lambda layer: 0,
            "most error": self._get_layer_sqnr_db,
            "largest": lambda layer: -layer.bytes,
            "most work": lambda layer: -(layer.mac_count or 0),
            "name": lambda layer: layer.name,
        }
        self.order = widgets.Dropdown(
            description="Sort by", options=list(sort_keys.items()), layout={"width": "16em"}
        )
        self.search = widgets.Text(description="Filter", layout={"width": "16em"})
        self.page = widgets.BoundedIntText(1, min=1, description="Page", layout={"width": "11em"})
        self.apply = widgets.Button(
            description="Apply switches",
            disabled=True,
            layout={"display": None if on_apply else "none"},
        )
        self.apply.on_click(lambda _: on_apply and on_apply(dict(self.changes)))
        self.switches = [widgets.Dropdown(layout={"width": "12em"}) for _ in range(ROWS_PER_PAGE)]
        self._rows = [
            widgets.HBox([widgets.HTML(layout={"flex": "1", "min_width": "0"}), switch])
            for switch in self.switches
        ]
        for control in (self.order, self.search, self.page):
            control.observe(self._update_rows, "value")
        for switch in self.switches:
            switch.observe(self._record_change, "value")
        self._update_rows()
        titles = widgets.HTML(
            f"<b>{_render_cells('layer', 'own dB', 'alpha', 'MB')}</b>", layout={"flex": "1"}
        )
        header = widgets.HBox([titles, widgets.HTML("<b>precision</b>", layout={"width": "12em"})])
        controls = widgets.HBox([self.order, self.search, self.page, self.apply])
        super().__init__(
            [widgets.HTML(render_paragraph(summary.headline())), controls, header, *self._rows]
        )

    def _get_layer_sqnr_db(self, layer: LayerSummary) -> float:
        return self._errors[layer.name].local_db if layer.name in self._errors else math.inf

    def _update_rows(self, _: object = None) -> None:
        query = self.search.value.casefold()
        matching_layers = [layer for layer in self._layers if query in layer.name.casefold()]
        self.page.max = max(1, -(-len(matching_layers) // ROWS_PER_PAGE))
        visible_layers = sorted(matching_layers, key=self.order.value)[
            (self.page.value - 1) * ROWS_PER_PAGE :
        ][:ROWS_PER_PAGE]
        self._visible_layers = []  # so that _record_change ignores the assignments below
        for index, row in enumerate(self._rows):
            row.layout.display = None if index < len(visible_layers) else "none"
        for layer, row in zip(visible_layers, self._rows, strict=False):
            text, switch = row.children
            sqnr_text = (
                f"{sqnr_db:.1f}" if math.isfinite(sqnr_db := self._get_layer_sqnr_db(layer)) else ""
            )
            name = f"{layer.name or '(model)'}{f' ({layer.note})' if layer.note else ''}"
            text.value = _render_cells(
                name, sqnr_text, f"{layer.alpha or ''}", f"{layer.bytes / 1e6:.3g}"
            )
            switch.options = [
                (f"now {layer.precision}", ""),
                *((preset, preset) for preset in PRECISIONS),
            ]
            switch.value = self.changes.get(layer.name, "")
            switch.tooltip = f"Precision of {layer.name}"
        self._visible_layers = visible_layers

    def _record_change(self, change: Any) -> None:
        if (index := self.switches.index(change.owner)) < len(self._visible_layers):
            self.changes[self._visible_layers[index].name] = change.new
            self.changes = {name: preset for name, preset in self.changes.items() if preset}
            self.apply.disabled = not self.changes


def _render_cells(*texts: str) -> str:
    spans = (f'<span title="{text}">{text}</span>' for text in map(html.escape, texts))
    return f'<div class="workbench-row">{"".join(spans)}</div>'
