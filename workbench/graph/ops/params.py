"""Parameters that several operators share."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from workbench.core.activation import IDENTITY, Activation
from workbench.graph.ops.base import Operand


class Norm(NamedTuple):
    """Layer norm over the last axis, or without `subtract_mean` RMS norm."""

    weight: Operand | None = None
    bias: Operand | None = None
    epsilon: float = 0.0
    subtract_mean: bool = False


class BatchNorm(NamedTuple):
    """In eval mode. The default means no batch norm."""

    mean: Operand | None = None
    variance: Operand | None = None
    weight: Operand | None = None
    bias: Operand | None = None
    epsilon: float = 0.0

    @classmethod
    def from_arguments(cls, tensors: Sequence[Operand] | None, epsilon: float) -> Self:
        return cls(*(tensors or ()))._replace(epsilon=epsilon)

    def to_arguments(self) -> tuple[list[Operand], float]:
        return self.tensors, self.epsilon

    @property
    def tensors(self) -> list[Operand]:
        tensors = self.mean, self.variance, self.weight, self.bias
        return [tensor for tensor in tensors if tensor is not None]


NO_BATCH_NORM = BatchNorm()


class ConvEpilogue(NamedTuple):
    """activation(batch_norm(y) + residual), for a convolution's output y."""

    batch_norm: BatchNorm = NO_BATCH_NORM
    residual: Operand | None = None
    activation: Activation = IDENTITY
