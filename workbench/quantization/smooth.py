"""wb.smooth: smoothing without quantization."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from workbench.core.modules import use_default_tensor_modes
from workbench.quantization.calibration import CalibrationData, Calibrator
from workbench.quantization.inputs import plan_all_inputs
from workbench.quantization.plan import QuantizableLayer
from workbench.quantization.prepared_model import PreparedModel
from workbench.quantization.qconfig import QConfig
from workbench.quantization.wrappers import LayerWrapper


class SmoothedLayer(LayerWrapper):
    """A float layer whose input is multiplied, and whose weight is divided, by `multiplier`."""

    multiplier: Tensor

    def __init__(self, layer: QuantizableLayer, multiplier: Tensor) -> None:
        super().__init__(layer.module)
        self.geometry, weight = layer.geometry, layer.module.weight
        self.register_buffer("multiplier", multiplier.to(weight.dtype, copy=True))
        # A new parameter, since another layer may share the old one.
        smoothed_weight = self.from_float_weight(weight, self.multiplier)
        layer.module.weight = nn.Parameter(smoothed_weight, weight.requires_grad)

    def to_float_weight(self, weight: Tensor) -> Tensor:
        return self._scale_inputs(weight, self.multiplier)

    def from_float_weight(self, weight: Tensor, multiplier: Tensor) -> Tensor:
        return self._scale_inputs(weight, 1 / multiplier.to(weight.device, torch.float32))

    def _scale_inputs(self, weight: Tensor, factor: Tensor) -> Tensor:
        matrix = self.geometry.scale_inputs(self.geometry.to_matrix(weight), factor)
        return self.geometry.from_matrix(matrix).to(weight.dtype).contiguous()

    @property
    def weight(self) -> Tensor:
        """The unsmoothed weight, for code that reads it without calling the layer."""
        return self.to_float_weight(self.layer.get_parameter("weight"))

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        smoothed_input = input * self.geometry.broadcast_to_input(self.multiplier)
        return self.layer(smoothed_input, *args, **kwargs)


def smooth(
    model: nn.Module, calibration: CalibrationData, alpha: float | Literal["auto"] = "auto"
) -> nn.Module:
    """Return a float copy of a model, with activation outliers moved into the weights.

    Args:
        model: The float model, which is not changed.
        calibration: An iterable of batches, each a tensor, a tuple of arguments or a mapping of
            keyword arguments. SmoothQuant's act_scales, or the path of their file, also work.
        alpha: SmoothQuant's migration strength, from 0 to 1, or "auto" to search it for each
            group of layers that share an input.

    Returns:
        A module in eval mode that computes the same function as `model`. Its state dict has the
        keys and weights of `model`, plus a `multiplier` for each smoothed layer.
    """
    with use_default_tensor_modes():
        prepared = PreparedModel(model, QConfig(alpha=alpha))
        stats = Calibrator(prepared).collect_stats(calibration)
        wrappers = {}
        for name, plan in plan_all_inputs(prepared.plan_layers(stats), stats).items():
            layer = prepared.layers[name]
            if plan.alpha is not None and not parametrize.is_parametrized(layer.module):
                assert plan.multiplier is not None
                wrappers[name] = SmoothedLayer(layer, plan.multiplier)
    return prepared.set_layers(wrappers)
