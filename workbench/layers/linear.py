"""The int8 form of nn.Linear and of transformers' Conv1D."""

from typing import Any

import torch
from torch import Tensor

from workbench.core.geometry import LinearGeometry
from workbench.layers.base import Int8Layer


class Int8Linear(Int8Layer[LinearGeometry]):
    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            return self._forward_without_backward(input)
        # Python overhead is significant for a few tokens, so bypass Module.__getattr__.
        packed: Any = self._buffers["packed"]
        return self.engine.linear(input, packed, self.weight_layout)
