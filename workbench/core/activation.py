"""The activation functions that the CPU and CUDA kernels can apply in an epilogue."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

# In the order of ActivationKind in kernels/microkernels/vector_kernels.h.
ACTIVATION_KINDS = (
    "piecewise-linear",
    "gelu",
    "gelu-tanh",
    "swish",
    "sigmoid",
    "tanh",
    "hardswish",
    "hardsigmoid",
)


class Activation(NamedTuple):
    """The default kind is `clamp(max(x, slope * x), min_value, max_value)`."""

    kind: str = "piecewise-linear"
    slope: float = 1.0
    min_value: float = -math.inf
    max_value: float = math.inf

    @classmethod
    def from_list(cls, values: Sequence[float]) -> Self:
        return cls(ACTIVATION_KINDS[int(values[0])], *values[1:]) if values else cls()

    def to_list(self) -> list[float]:
        kind_index = float(ACTIVATION_KINDS.index(self.kind))
        return [kind_index, self.slope, self.min_value, self.max_value]

    def to_optional_list(self) -> list[float]:
        """As `to_list`, but empty for the identity."""
        return [] if self == IDENTITY else self.to_list()


IDENTITY = Activation()
