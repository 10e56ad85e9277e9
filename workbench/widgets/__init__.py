"""Views of the analysis results. wb.Workbench combines them, and each also works on its own."""

from workbench.widgets.layers import LayersView
from workbench.widgets.pickers import SettingsPicker, SourcePicker
from workbench.widgets.ranges import RangesView, SmoothingView
from workbench.widgets.results import ResultView, RunsView, VerdictView

__all__ = [
    "LayersView",
    "RangesView",
    "ResultView",
    "RunsView",
    "SettingsPicker",
    "SmoothingView",
    "SourcePicker",
    "VerdictView",
]
