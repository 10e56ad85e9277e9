"""wb.summary: the precision, engine and size of each layer."""

from dataclasses import dataclass

from torch import nn

from workbench.analysis.plots import charts
from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result, Row
from workbench.core.modules import unwrap_compiled
from workbench.engines.torch_ao.backend import TORCH_AO_ENGINE_NAMES
from workbench.engines.torch_ao.models import find_quantized_layers
from workbench.layers.base import Int8Layer
from workbench.quantization.qat import FakeQuantizedLayer
from workbench.quantization.qconfig import QConfig
from workbench.quantization.record import get_record


def count_model_bytes(model: nn.Module) -> int:
    """Return the size of all parameters, buffers and torch.ao weights. Shared ones count once."""
    tensors = (*model.parameters(), *model.buffers())
    torch_ao_layers = find_quantized_layers(model).values()
    weight_getters = (getattr(layer, "weight", None) for layer in torch_ao_layers)
    tensor_bytes = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())
    return tensor_bytes + sum(get_weight().numel() for get_weight in weight_getters if get_weight)


@dataclass(frozen=True)
class LayerSummary:
    """How one layer was quantized. For a float layer, `note` has the reason."""

    name: str
    type: str
    precision: str
    engine: str | None  # None for a layer that is float or fake-quantized
    alpha: float | None
    bytes: int
    mac_count: int | None  # multiply-accumulate operations
    note: str


@dataclass(frozen=True, repr=False)
class Summary(Result):
    """The qconfig, the layers and the total size of a quantized model."""

    qconfig: QConfig
    layers: tuple[LayerSummary, ...]
    groups: tuple[tuple[str, ...], ...]
    bytes: int

    @property
    def in_float(self) -> dict[str, str]:
        """The layers that stayed in float, each with the reason."""
        return {layer.name: layer.note for layer in self.layers if layer.precision == "float"}

    def headline(self) -> str:
        engines = [layer.engine for layer in self.layers if layer.engine]
        engine_text = f" on {', '.join(sorted(set(engines)))}" if engines else ""
        if not set(engines).isdisjoint(TORCH_AO_ENGINE_NAMES):
            engine_text += ", layer by layer: this is not torch.ao's fused static graph"
        return (
            f"{len(engines)} of {len(self.layers)} layers are quantized{engine_text}. "
            f"The model holds {self.bytes / 1e6:.1f} MB."
        )

    def table(self) -> list[Row]:
        return [
            {
                "layer": layer.name,
                "type": layer.type,
                "precision": layer.precision,
                "alpha": layer.alpha,
                "MB": layer.bytes / 1e6,
                "note": layer.note,
            }
            for layer in self.layers
        ]

    def plot(self) -> Plot:
        return charts.plot_layer_bars(
            {layer.name: layer.bytes / 1e6 for layer in self.layers}, "megabytes"
        )


def summary(model: nn.Module) -> Summary:
    """List the precision, engine and size of each layer of a quantized model.

    Args:
        model: A model from `wb.quantize`, `wb.prepare_qat`, `wb.convert` or `wb.load`. It may be
            fused or compiled.

    Returns:
        A result with `headline()`, `table()` and `plot()`. `.in_float` gives the reason for each
        layer that stayed in float, and `.qconfig` is the model's qconfig.
    """
    model = unwrap_compiled(model)
    record, layers = get_record(model), []
    for entry in record.layers:
        layer, precision, engine = model.get_submodule(entry.name), "float", None
        if isinstance(layer, Int8Layer):
            precision, engine = str(layer.scheme), layer.engine.name
        elif isinstance(layer, FakeQuantizedLayer):
            precision = f"simulated {layer.scheme}"
        parameter_bytes = sum(weight.nbytes for weight in layer.parameters(recurse=False))
        byte_count = parameter_bytes or count_model_bytes(layer)
        layers.append(
            LayerSummary(
                entry.name,
                entry.type,
                precision,
                engine,
                entry.alpha,
                byte_count,
                entry.mac_count,
                entry.note,
            )
        )
    return Summary(record.qconfig, tuple(layers), record.groups, count_model_bytes(model))
