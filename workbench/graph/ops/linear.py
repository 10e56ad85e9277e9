"""Linear layers, and the float operations fused with them."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from torch import Tensor

from workbench.core.activation import IDENTITY, Activation
from workbench.engines import shapes
from workbench.graph.ops.base import OpCall, Operand, register_fake_kernel
from workbench.graph.ops.params import Norm


@dataclass(frozen=True)
class Linear(OpCall):
    """The operator that an unfused layer calls."""

    op_name = "linear"

    x: Operand
    packed: Operand
    out_channels: int


class NormPosition(IntEnum):
    NONE = 0
    BEFORE = 1
    AFTER = 2


@register_fake_kernel
@dataclass(frozen=True, kw_only=True)
class Dense(OpCall):
    """down(activation(up(x)) * gate(x)) + residual, with a norm before or after it.

    Every part is optional. `up`, `gate` and `down` are packed weights.
    """

    op_name = "dense"

    x: Operand
    out_channels: int
    up: Operand | None = None
    gate: Operand | None = None
    down: Operand | None = None
    activation: Activation = IDENTITY
    residual: Operand | None = None
    norm: Norm = Norm()  # noqa: RUF009 - immutable
    norm_position: NormPosition = NormPosition.NONE

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        x, up, gate, down, residual, *norm, norm_position, out_channels, activation = arguments
        return cls(
            x=x,
            out_channels=out_channels,
            up=up,
            gate=gate,
            down=down,
            activation=Activation.from_list(activation),
            residual=residual,
            norm=Norm(*norm),
            norm_position=NormPosition(norm_position),
        )

    def to_arguments(self) -> tuple[Any, ...]:
        operands = self.x, self.up, self.gate, self.down, self.residual
        activation = self.activation.to_optional_list()
        return *operands, *self.norm, int(self.norm_position), self.out_channels, activation

    def create_fake_output(self) -> Tensor:
        return self.x.new_empty(*self.x.shape[:-1], self.out_channels)


def parse_optional_norm(*arguments: Any) -> Norm | None:
    *norm, is_present = arguments
    return Norm(*norm) if is_present else None


def serialize_optional_norm(norm: Norm | None) -> tuple[Any, ...]:
    return *(norm or Norm()), norm is not None


@register_fake_kernel
@dataclass(frozen=True)
class Project(OpCall):
    """Sibling linear layers on `norm(x)`, which quantize it once."""

    op_name = "project"

    x: Operand
    packed: list[Operand]
    out_channels: list[int]
    norm: Norm | None = None

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        x, packed, out_channels, *norm = arguments
        return cls(x, packed, out_channels, parse_optional_norm(*norm))

    def to_arguments(self) -> tuple[Any, ...]:
        return self.x, self.packed, self.out_channels, *serialize_optional_norm(self.norm)

    def create_fake_output(self) -> list[Tensor]:
        layers = zip(self.packed, self.out_channels, strict=True)
        return [shapes.linear(self.x, packed, out_channels) for packed, out_channels in layers]


@register_fake_kernel
@dataclass(frozen=True)
class RescoredHead(OpCall):
    """A float output head that is estimated from a quantized copy. See generation/head.py."""

    op_name = "rescored_head"

    x: Operand
    packed: Operand
    error_bounds: Operand
    weight: Operand
    bias: Operand | None

    def create_fake_output(self) -> Tensor:
        return self.x.new_empty(*self.x.shape[:-1], self.weight.shape[0])
