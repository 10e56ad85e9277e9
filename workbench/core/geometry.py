"""The shape of each kind of float layer, and the conversion of its weight to a matrix.

The matrix has a row for each output. The rows form `groups` blocks, each of which reads one group
of input channels. A row is indexed by kernel position (tap), then by input channel.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Geometry:
    in_channels: int
    out_channels: int
    has_bias: bool = False
    groups: int = 1

    kind: ClassVar[str]

    @property
    def spatial_rank(self) -> int:
        """The number of input dimensions after the channel dimension."""
        return 0

    @property
    def tap_count(self) -> int:
        return 1

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.out_channels, self.tap_count * self.in_channels // self.groups

    @cached_property
    def weight_shape(self) -> tuple[int, ...]:
        return tuple(self.from_matrix(torch.empty(self.matrix_shape, device="meta")).shape)

    def to_matrix(self, weight: Tensor) -> Tensor:
        return weight

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return matrix

    def split_by_channel(self, matrix: Tensor) -> Tensor:
        """Reshape `matrix` to [groups, outputs per group * taps, input channels per group]."""
        return matrix.reshape(self.groups, -1, self.in_channels // self.groups)

    def scale_inputs(self, matrix: Tensor, factor: Tensor) -> Tensor:
        """Multiply each weight in `matrix` by the element of `factor` for its input channel."""
        return (self.split_by_channel(matrix) * factor.view(self.groups, 1, -1)).reshape(
            matrix.shape
        )

    def broadcast_to_input(self, vector: Tensor) -> Tensor:
        """Reshape the per-channel `vector` so that it broadcasts against the layer's input."""
        return vector.view(-1, *[1] * self.spatial_rank)


@dataclass(frozen=True, kw_only=True)
class LinearGeometry(Geometry):
    is_transposed: bool = False  # transformers' Conv1D stores its weight as [inputs, outputs]

    kind = "linear"

    def to_matrix(self, weight: Tensor) -> Tensor:
        return weight.T if self.is_transposed else weight

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return self.to_matrix(matrix)


@dataclass(frozen=True, kw_only=True)
class WindowGeometry(Geometry):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # before and after, on each axis

    @property
    def spatial_rank(self) -> int:
        return len(self.kernel_size)


@dataclass(frozen=True, kw_only=True)
class ConvGeometry(WindowGeometry):
    padding_mode: str = "zeros"

    kind = "conv"

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    def to_matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(1, -1).flatten(1)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, (*self.kernel_size, -1)).movedim(-1, 1)


@dataclass(frozen=True, kw_only=True)
class ConvTransposeGeometry(WindowGeometry):
    """A 1x1 convolution with a row for each tap of each output channel, followed by col2im."""

    output_padding: tuple[int, ...]

    kind = "conv-transpose"

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.out_channels * math.prod(self.kernel_size), self.in_channels // self.groups

    def to_matrix(self, weight: Tensor) -> Tensor:
        grouped = weight.unflatten(0, (self.groups, -1)).flatten(3)
        return grouped.permute(0, 3, 2, 1).reshape(self.matrix_shape)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        grouped = matrix.reshape(self.groups, math.prod(self.kernel_size), -1, matrix.shape[1])
        return grouped.permute(0, 3, 2, 1).reshape(self.in_channels, -1, *self.kernel_size)


@dataclass(frozen=True, kw_only=True)
class EmbeddingGeometry(Geometry):
    """A table with `out_channels` rows of `in_channels` values."""

    padding_index: int | None = None

    kind = "embedding"


@dataclass(frozen=True, kw_only=True)
class EmbeddingBagGeometry(EmbeddingGeometry):
    mode: str
    include_last_offset: bool

    kind = "embedding-bag"
