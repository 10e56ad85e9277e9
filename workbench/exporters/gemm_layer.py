"""An int8 linear layer or convolution, as the exporters see it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from workbench.core.qparams import QParams
from workbench.core.window import Window
from workbench.engines.layer_params import QuantizedLayerParams, Scheme

MAX_QUANTIZED_BIAS = 2**30  # which leaves as much of int32 again for the accumulator
UINT8_MAX = 255


class ConvParams(NamedTuple):
    window: Window
    groups: int

    @property
    def has_symmetric_padding(self) -> bool:
        return self.window.padding_before == self.window.padding_after


def apply_weight(x: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvParams | None) -> Tensor:
    """Compute a float linear layer, or with `conv` a 2-D convolution."""
    if conv is None:
        return functional.linear(x, weight, bias)
    window, padding = conv.window, conv.window.padding_before
    if not conv.has_symmetric_padding:
        x, padding = functional.pad(x, window.pad_sizes), [0, 0]
    return functional.conv2d(x, weight, bias, window.stride, padding, window.dilation, conv.groups)


@dataclass(frozen=True)
class GemmLayer:
    name: str
    scheme: Scheme
    params: QuantizedLayerParams
    conv: ConvParams | None  # None for a linear layer
    output_range: tuple[float, float] | None

    @property
    def bias(self) -> Tensor:
        assert self.params.bias is not None
        return self.params.bias

    @property
    def weight_scale(self) -> Tensor:
        return self.params.weight_scale[:, 0]

    @property
    def is_static(self) -> bool:
        return self.scheme.is_static and self.scheme.weight_symmetric

    @property
    def input_qparams(self) -> QParams:
        """The runtimes clamp to all of uint8, whatever the scheme's bit width."""
        assert self.params.input_qparams is not None
        return self.params.input_qparams._replace(quant_max=UINT8_MAX)

    def to_torch_layout(self, matrix: Tensor) -> Tensor:
        """Reshape an [n, k] matrix as torch's layer holds its weight."""
        if self.conv is None:
            return matrix
        return matrix.unflatten(1, (*self.conv.window.kernel_size, -1)).movedim(-1, 1)

    def scale_outputs(self, factor: Tensor, shift: Tensor | float = 0.0) -> Self:
        """Fold `y * factor + shift` into the layer. Scales stay positive, as runtimes require."""
        weight = self.params.quantized_weight
        params = replace(
            self.params,
            quantized_weight=weight.where(factor[:, None] >= 0, -weight.clamp(min=-127)),
            weight_scale=self.params.weight_scale * factor.abs()[:, None],
            bias=self.bias * factor + shift,
        )
        return replace(self, params=params)

    def fit_bias_to_int32(self, output_qparams: QParams) -> Self:
        """Coarsen a row whose scale is too small for its bias. It stays far below the output's."""
        bias_magnitude = self.bias.abs().clamp(min=output_qparams.scale)
        min_scale = bias_magnitude / MAX_QUANTIZED_BIAS / self.input_qparams.scale
        scale = self.params.weight_scale.clamp(min=min_scale[:, None])
        weight = self.params.quantized_weight * (self.params.weight_scale / scale)
        params = replace(
            self.params, quantized_weight=weight.round().to(torch.int8), weight_scale=scale
        )
        return replace(self, params=params)
