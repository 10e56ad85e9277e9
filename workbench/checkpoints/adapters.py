"""Wrapper modules that third-party checkpoints need around int8 layers, by saved kind."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from workbench.layers.lazy_weight import LazyWeight
from workbench.quantization.wrappers import LayerWrapper

INT8_ATTENTION, REORDERED = "int8-attention", "reordered"


class ReorderedLinear(LayerWrapper):
    """A linear layer whose columns were sorted by group, so that each group is contiguous."""

    order: Tensor  # the input channel index for each weight column

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.register_buffer("order", torch.arange(self.in_features))

    def dequantize_weight(self) -> Tensor:
        layer: Any = self.layer
        return layer.dequantize_weight()[:, self.order.argsort()]

    @property
    def weight(self) -> Tensor:
        return LazyWeight(self.dequantize_weight, self.geometry.weight_shape, self.dtype_marker)

    def forward(self, input: Tensor) -> Tensor:
        return self.layer(input.index_select(-1, self.order))


def get_adapter_kind(module: nn.Module) -> str | None:
    # workbench.layers.opt is imported lazily: until it is, no Int8Attention can exist.
    if isinstance(module, getattr(sys.modules.get("workbench.layers.opt"), "Int8Attention", ())):
        return INT8_ATTENTION
    return REORDERED if isinstance(module, ReorderedLinear) else None


def apply_adapter(module: nn.Module, kind: str) -> nn.Module:
    if kind == REORDERED:
        return ReorderedLinear(module)
    if kind != INT8_ATTENTION:
        raise ValueError(f"it has an unknown adapter, {kind!r}")
    from workbench.layers.opt import Int8Attention

    return Int8Attention(module)
