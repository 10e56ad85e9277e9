"""The int8 forms of nn.Embedding and nn.EmbeddingBag."""

from typing import Any

import torch
from torch import Tensor

from workbench.core.geometry import EmbeddingBagGeometry, EmbeddingGeometry
from workbench.engines.reference import POOLING_MODES
from workbench.layers.base import Int8Layer
from workbench.layers.notices import NoBackward


def _to_int64(indices: Tensor) -> Tensor:
    if indices.dtype == torch.int64:
        return indices
    if indices.dtype != torch.int32:
        raise TypeError(f"An embedding takes int32 or int64 indices, not {indices.dtype}.")
    return indices.long()


class Int8Embedding(Int8Layer[EmbeddingGeometry]):
    def forward(self, input: Tensor) -> Tensor:
        buffers: Any = self._buffers  # a lookup takes microseconds, so skip Module.__getattr__
        packed, dtype = buffers["packed"], buffers["dtype_marker"].dtype
        return self.engine.embedding(_to_int64(input), packed, self.weight_layout, dtype)


class Int8EmbeddingBag(Int8Layer[EmbeddingBagGeometry]):
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        geometry, weights = self.geometry, per_sample_weights
        if weights is not None and weights.requires_grad and torch.is_grad_enabled():
            return NoBackward.apply(self.forward(input, offsets, weights.detach()), weights)
        if input.dim() != (2 if offsets is None else 1):
            raise ValueError("EmbeddingBag takes 2-D indices, or 1-D indices with offsets.")
        if weights is not None and geometry.mode != "sum":
            raise ValueError("per_sample_weights needs mode='sum'.")
        if offsets is None:
            bag_offsets = torch.arange(input.shape[0], device=input.device) * input.shape[1]
        else:
            bag_offsets = _to_int64(offsets)
        buffers: Any = self._buffers
        bags = self.engine.embedding_bag(
            _to_int64(input).flatten(),
            bag_offsets,
            None if weights is None else weights.float().flatten(),
            buffers["packed"],
            self.weight_layout,
            POOLING_MODES.index(geometry.mode),
            -1 if geometry.padding_index is None else geometry.padding_index,
        )
        if offsets is not None and geometry.include_last_offset:
            bags = bags[:-1]
        dtype = buffers["dtype_marker"].dtype
        return bags if dtype == torch.float32 else bags.to(dtype)
