"""The int8 workbench. docs/api.md describes each name."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench.checkpoints import pretrained  # noqa: F401 - wraps save_pretrained and from_pretrained
from workbench.checkpoints.reader import load, load_dequantized
from workbench.checkpoints.writer import save
from workbench.core.errors import WorkbenchError, WorkbenchWarning
from workbench.engines.registry import engines
from workbench.loading.data import load_data
from workbench.loading.examples import example
from workbench.loading.hub import load_model, sample_batches
from workbench.quantization.qat import convert, freeze_ranges, prepare_qat
from workbench.quantization.qconfig import QConfig
from workbench.quantization.quantize import quantize
from workbench.quantization.smooth import smooth
from workbench.runtime.fused_module import fuse

if TYPE_CHECKING:
    from workbench.analysis.benchmark import benchmark
    from workbench.analysis.compare import compare
    from workbench.analysis.diagnose import diagnose
    from workbench.analysis.profile import profile
    from workbench.analysis.ranges import ranges
    from workbench.analysis.report import report
    from workbench.analysis.side_by_side import side_by_side
    from workbench.analysis.summary import summary
    from workbench.exporters import export
    from workbench.generation import generate
    from workbench.search.runs import runs
    from workbench.search.sweep import sweep
    from workbench.search.tune import tune
    from workbench.widgets.workbench import Workbench

__all__ = [
    "QConfig",
    "Workbench",
    "WorkbenchError",
    "WorkbenchWarning",
    "benchmark",
    "compare",
    "convert",
    "diagnose",
    "engines",
    "example",
    "export",
    "freeze_ranges",
    "fuse",
    "generate",
    "load",
    "load_data",
    "load_dequantized",
    "load_model",
    "prepare_qat",
    "profile",
    "quantize",
    "ranges",
    "report",
    "runs",
    "sample_batches",
    "save",
    "side_by_side",
    "smooth",
    "summary",
    "sweep",
    "tune",
]

_MODULES_BY_NAME = {
    "Workbench": "widgets.workbench",
    "export": "exporters",
    "generate": "generation",
    **{name: f"search.{name}" for name in ("runs", "sweep", "tune")},
}


def __getattr__(name: str) -> Any:
    """Import analyses and widgets on first use, since they load matplotlib and ipywidgets."""
    if name not in __all__:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    module_name = _MODULES_BY_NAME.get(name, f"analysis.{name}")
    return getattr(import_module(f"workbench.{module_name}"), name)


def __dir__() -> list[str]:
    return __all__
