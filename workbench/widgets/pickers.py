"""The controls that select a model, its data, an engine and a qconfig."""

import html
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from workbench.core.errors import DataError
from workbench.engines.registry import choose_engine, engines, get_best_engine
from workbench.engines.torch_ao.saturation import get_saturation_warning
from workbench.executors.jobs import split_engine
from workbench.loading.data import FILE_SUFFIXES
from workbench.loading.examples import EXAMPLES
from workbench.loading.sources import DataChoice
from workbench.loading.tables import split_lines
from workbench.quantization.qconfig import PRESETS, QConfig
from workbench.widgets.style import WIDE_LAYOUT, Panel, render_paragraph

BUNDLED_DATA = "its own samples"
PASTED_DATA = "pasted text"
FILE_DATA = "a file or folder"
UPLOADED_DATA = "an upload"


class SourcePicker(Panel):
    """The controls that select a model and its data.

    Args:
        model: The initial text of the Model field: an example name, a hub name or a directory.
    """

    def __init__(self, model: str) -> None:
        self.model = widgets.Text(
            model, description="Model", placeholder="a hub name or a folder", layout=WIDE_LAYOUT
        )
        self.example = widgets.Dropdown(description="Example", options=EXAMPLES, value=None)
        self.kind = widgets.Dropdown(
            description="Data", options=(BUNDLED_DATA, PASTED_DATA, FILE_DATA, UPLOADED_DATA)
        )
        self.text = widgets.Textarea(
            description="Text", placeholder="one sample on each line", layout=WIDE_LAYOUT
        )
        self.path = widgets.Text(
            description="Path", placeholder=f"{' '.join(FILE_SUFFIXES[:6])}, or images"
        )
        self.upload = widgets.FileUpload(accept=",".join(FILE_SUFFIXES), description="Up to 8 MB")
        self.column = widgets.Text(description="Column", placeholder="found by itself")
        self.load = widgets.Button(description="Load")
        self._data_controls = widgets.HBox()
        self.example.observe(self._select_example, "value")
        self.kind.observe(self._show_data_controls, "value")
        super().__init__(
            [
                widgets.HBox([self.model, self.example]),
                widgets.HBox([self.kind, self._data_controls, self.load]),
            ]
        )

    def _select_example(self, change: Any) -> None:
        if change.new:
            self.model.value, self.kind.value = change.new, BUNDLED_DATA

    def _show_data_controls(self, change: Any) -> None:
        controls_by_kind = {
            PASTED_DATA: [self.text],
            FILE_DATA: [self.path, self.column],
            UPLOADED_DATA: [self.upload, self.column],
        }
        self._data_controls.children = controls_by_kind.get(change.new, [])

    def get_data_choice(self) -> DataChoice:
        """Read the data controls.

        Returns:
            The selected texts, path or upload. An empty choice means the model's bundled samples.

        Raises:
            DataError: If "an upload" is selected and no file has been uploaded.
        """
        column = self.column.value.strip() or None
        if self.kind.value == PASTED_DATA:
            return DataChoice(texts=tuple(split_lines(self.text.value)))
        if self.kind.value == FILE_DATA:
            return DataChoice(path=self.path.value.strip().strip('"'), column=column)
        if self.kind.value != UPLOADED_DATA:
            return DataChoice()
        if not self.upload.value:
            raise DataError("No file is uploaded yet. Press the upload button.")
        file = self.upload.value[0]
        return DataChoice(upload=(file.name, bytes(file.content)), column=column)


class SettingsPicker(Panel):
    """The controls that select an engine and a qconfig.

    It lists unavailable engines with their reasons, and warns as soon as the selected qconfig can
    saturate on the selected engine.
    """

    def __init__(self) -> None:
        available_options = [(engine.name, engine.name) for engine in engines() if engine.available]
        self._local_options = [(f"auto ({get_best_engine().name})", "auto"), *available_options]
        self.engine = widgets.Dropdown(description="Engine", options=self._local_options)
        self.qconfig = widgets.Dropdown(
            description="Qconfig", options=[(name, QConfig.preset(name)) for name in PRESETS]
        )
        self.allow_saturation = widgets.Checkbox(description="Run it anyway, to see the damage")
        self.quantize = widgets.Button(description="Quantize", button_style="primary")
        self.warning = widgets.HTML()
        for control in (self.engine, self.qconfig):
            control.observe(self._update_saturation_warning, "value")
        self._update_saturation_warning()
        row = widgets.HBox([self.engine, self.qconfig, self.quantize])
        super().__init__(
            [row, self.warning, self.allow_saturation, widgets.HTML(_render_unavailable_engines())]
        )

    def select_custom_qconfig(self, label: str, qconfig: QConfig) -> None:
        """Select a qconfig that is not a preset. It replaces the previous custom option.

        Args:
            label: The text of the option.
            qconfig: Its value, such as the result of a fix, of layer switches or of tuning.
        """
        options = [*self.qconfig.options[: len(PRESETS)], (label, qconfig)]
        self.qconfig.options, self.qconfig.index = options, len(PRESETS)

    def set_remote_engines(self, names: Sequence[str]) -> None:
        """List remote engines after the local ones.

        Args:
            names: The remote engines, each as `engine@machine`.
        """
        set_options(self.engine, [*self._local_options, *((name, name) for name in names)])

    def _update_saturation_warning(self, _: object = None) -> None:
        warning, name = "", split_engine(self.engine.value or "auto")[0]
        is_available = any(engine.name == name and engine.available for engine in engines())
        if is_available and (qconfig := self.qconfig.value):
            bits = qconfig.activation_bits if qconfig.activations != "float" else 0
            warning = get_saturation_warning(choose_engine(name), bits, qconfig.weight_bits)
        self.warning.value = render_paragraph(warning, "note") if warning else ""
        self.allow_saturation.layout.display = None if warning else "none"
        self.allow_saturation.value = False


def set_options(picker: Any, options: Sequence[Any]) -> None:
    """Set `picker.options` and restore the selection, which ipywidgets would reset."""
    selection, picker.options = picker.value, options
    values = [option[1] if isinstance(option, tuple) else option for option in options]
    if isinstance(selection, tuple):
        picker.value = [value for value in selection if value in values]
    else:
        picker.value = selection if selection in values else values[0]


def _render_unavailable_engines() -> str:
    if not get_best_engine().compiled:
        return render_paragraph(f"The compiled kernels cannot run: {engines()[0].reason}.", "note")
    items = "".join(
        f"<li>{html.escape(f'{engine.name}: {engine.reason}.')}</li>"
        for engine in engines()
        if not engine.available
    )
    return (
        f"<details><summary>Unavailable engines</summary><ul>{items}</ul></details>"
        if items
        else ""
    )
