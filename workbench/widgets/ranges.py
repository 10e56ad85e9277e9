"""Views of wb.ranges. Their sliders plot stored statistics and never run the model."""

import ipywidgets as widgets

from workbench.analysis.ranges import Ranges
from workbench.analysis.report import render_image
from workbench.widgets.style import WIDE_LAYOUT, Panel, render_paragraph


def _create_layer_picker(result: Ranges) -> widgets.Dropdown:
    options = [(layer_input.label, layer_input) for layer_input in result.inputs]
    return widgets.Dropdown(
        description="Layer", options=options, value=result.worst, layout=WIDE_LAYOUT
    )


class RangesView(Panel):
    """The input histogram and channel ranges of a selected layer, above an overview of all layers.

    Args:
        result: The result of `wb.ranges`.
    """

    def __init__(self, result: Ranges) -> None:
        self.layer, self.chart = _create_layer_picker(result), widgets.HTML()
        self.clip = widgets.IntSlider(
            100, min=1, max=100, description="Clip at %", continuous_update=False
        )
        for control in (self.layer, self.clip):
            control.observe(self._update_chart, "value")
        self._update_chart()
        overview = widgets.HTML(render_image(result.plot(), "Input ranges of all layers"))
        headline = widgets.HTML(render_paragraph(result.headline()))
        super().__init__([headline, widgets.HBox([self.layer, self.clip]), self.chart, overview])

    def _update_chart(self, _: object = None) -> None:
        if (layer_input := self.layer.value) is not None:
            plot = layer_input.plot_clipping(self.clip.value / 100)
            self.chart.value = render_image(plot, f"Channel ranges of {layer_input.label}")


class SmoothingView(Panel):
    """A layer's activations and weights before and after smoothing, scales, and error by alpha.

    Args:
        result: The result of `wb.ranges`.
    """

    def __init__(self, result: Ranges) -> None:
        self.layer, self.chart = _create_layer_picker(result), widgets.HTML()
        self.alpha = widgets.FloatSlider(
            0.5, min=0, max=1, step=0.05, description="Alpha", continuous_update=False
        )
        for control in (self.layer, self.alpha):
            control.observe(self._update_chart, "value")
        self._update_chart()
        super().__init__([widgets.HBox([self.layer, self.alpha]), self.chart])

    def _update_chart(self, _: object = None) -> None:
        if (layer_input := self.layer.value) is not None:
            smoothing = (
                "no smoothing" if layer_input.alpha is None else f"alpha {layer_input.alpha:g}"
            )
            smoothing += ", on each channel's root mean square" if layer_input.by_rms else ""
            description = f"Smoothing of {layer_input.label} at alpha {self.alpha.value:g}"
            note = render_paragraph(f"For this layer the qconfig picks {smoothing}.")
            self.chart.value = render_image(layer_input.plot(self.alpha.value), description) + note
