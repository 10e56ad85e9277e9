"""Affine quantization parameters: the one definition that rounding, QAT and exports share.

kernels/operators/input_quantization.cpp and kernels/microkernels/vector/quantize.h do the same
float32 operations in the same order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MIN_SCALE = 1e-30


class QParams(NamedTuple):
    """A value is `scale * (q - zero_point)`, for an integer q from `quant_min` to `quant_max`.

    Both tensors are floats that broadcast against the values.
    """

    scale: Tensor
    zero_point: Tensor
    quant_min: int
    quant_max: int

    def quantize(self, values: Tensor) -> Tensor:
        """Return the integers as floats, rounded half to even."""
        rounded = (values * self.scale.reciprocal()).round_()
        return rounded.add_(self.zero_point).clamp_(self.quant_min, self.quant_max)

    def dequantize(self, quantized: Tensor) -> Tensor:
        return (quantized - self.zero_point) * self.scale

    def fake_quantize(self, values: Tensor) -> Tensor:
        return self.dequantize(self.quantize(values))

    def covers_range(self, min_value: Tensor, max_value: Tensor) -> Tensor:
        """Return True where no value from `min_value` to `max_value` is clipped."""
        lower_limit = (self.quant_min - self.zero_point - 0.5) * self.scale
        upper_limit = (self.quant_max - self.zero_point + 0.5) * self.scale
        return (min_value >= lower_limit) & (max_value <= upper_limit)


def compute_qparams(
    min_value: Tensor, max_value: Tensor, quant_min: int, quant_max: int, is_symmetric: bool
) -> QParams:
    """Return the qparams that cover a range, extended to include zero."""
    min_value, max_value = min_value.clamp(max=0), max_value.clamp(min=0)
    # Divide by a tensor, since CUDA turns division by a number into a less exact multiplication.
    if is_symmetric:
        midpoint = (quant_min + quant_max + 1) // 2
        scale = torch.maximum(-min_value, max_value) / min_value.new_tensor(quant_max - midpoint)
        zero_point = torch.full_like(min_value, midpoint)
        return QParams(scale.clamp(min=MIN_SCALE), zero_point, quant_min, quant_max)
    scale = (max_value - min_value) / min_value.new_tensor(quant_max - quant_min)
    scale = scale.clamp(min=MIN_SCALE)
    return QParams(scale, (-min_value / scale).round() + quant_min, quant_min, quant_max)
