"""The controls of the Tuning and Runs tabs."""

import ipywidgets as widgets

from workbench.search.runs import Runs
from workbench.widgets.results import ResultView, RunsView
from workbench.widgets.style import Panel

EXPORT_SUFFIXES = {
    ".onnx, for ONNX Runtime": ".onnx",
    ".pte, for Android": ".pte",
    ".pt2, for libtorch": ".pt2",
}


class TuneTab(Panel):
    def __init__(self) -> None:
        self.min_sqnr_db = widgets.IntSlider(30, min=10, max=60, description="Floor in dB")
        self.button, self.view = widgets.Button(description="Tune"), ResultView()
        super().__init__([widgets.HBox([self.min_sqnr_db, self.button]), self.view])


class RunsTab(Panel):
    def __init__(self, history: Runs, is_directory_editable: bool) -> None:
        self.output_directory = widgets.Text(
            "int8-model",
            description="Folder",
            layout={"display": None if is_directory_editable else "none"},
        )
        self.save, self.report = (
            widgets.Button(description=text) for text in ("Save model", "Make report")
        )
        self.format = widgets.Dropdown(description="Format", options=EXPORT_SUFFIXES)
        self.export, self.exported = widgets.Button(description="Export"), widgets.HTML()
        self.link, self.view = widgets.HTML(), RunsView(history)
        save_row = widgets.HBox([self.output_directory, self.save, self.report, self.link])
        export_row = widgets.HBox([self.format, self.export])
        super().__init__([save_row, export_row, self.exported, self.view])

    @property
    def directory_name(self) -> str:
        return self.output_directory.value.strip()
