"""The per-layer quantization metadata that is attached to a model and saved with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from workbench.core.errors import ModelError
from workbench.layers.base import Int8Layer
from workbench.layers.notices import RangeNotice
from workbench.quantization.qconfig import QConfig

RECORD_ATTRIBUTE = "_workbench_record"


@dataclass(frozen=True)
class LayerRecord:
    name: str
    type: str
    note: str = ""  # for a layer that stayed in float, the reason
    alpha: float | None = None
    mac_count: int | None = None  # multiply-adds during calibration
    batch_norm_range: Sequence[float] | None = None  # of a convolution, after its batch norm


@dataclass(frozen=True)
class QuantizationRecord:
    qconfig: QConfig
    layers: tuple[LayerRecord, ...]
    groups: tuple[tuple[str, ...], ...]  # siblings, which share one smoothing vector and range
    split_names: tuple[
        str, ...
    ]  # attention and recurrent modules that were split into linear layers
    calibration_sample_count: int | None


def attach_record(model: nn.Module, record: QuantizationRecord) -> None:
    """Attach `record` to `model`, and the matching subset to each submodule with `save_pretrained`.

    The encoder of a SentenceTransformer is such a submodule.
    """
    range_notice = RangeNotice()
    for name, module in model.named_modules():
        if isinstance(module, Int8Layer):
            module.range_notice = range_notice
        elif name and hasattr(type(module), "save_pretrained"):
            vars(module)[RECORD_ATTRIBUTE] = _extract_submodule_record(record, f"{name}.")
    vars(model)[RECORD_ATTRIBUTE] = record


def _extract_submodule_record(record: QuantizationRecord, prefix: str) -> QuantizationRecord:
    def select_names(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name.removeprefix(prefix) for name in names if name.startswith(prefix))

    layers = [layer for layer in record.layers if layer.name.startswith(prefix)]
    return replace(
        record,
        layers=tuple(replace(layer, name=layer.name.removeprefix(prefix)) for layer in layers),
        groups=tuple(filter(None, map(select_names, record.groups))),
        split_names=select_names(record.split_names),
    )


def get_record(model: nn.Module) -> QuantizationRecord:
    if not isinstance(record := getattr(model, RECORD_ATTRIBUTE, None), QuantizationRecord):
        raise ModelError(
            f"This {type(model).__name__} did not come from wb.quantize, wb.convert or wb.load. "
            "Pass the top-level module that one of them returned."
        )
    return record
