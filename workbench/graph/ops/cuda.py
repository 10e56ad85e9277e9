"""The cuda engine's operators. engines/cuda/ops.py defines them, with their fake kernels."""

from dataclasses import dataclass
from typing import Any, Self

from workbench.core.activation import IDENTITY, Activation
from workbench.engines.cuda.layout import MatrixSpec, parse_spec
from workbench.graph.ops.base import OpCall, Operand
from workbench.graph.ops.params import BatchNorm, ConvEpilogue, Norm


@dataclass(frozen=True)
class CudaLinear(OpCall):
    """The operator that an unfused linear layer calls."""

    namespace = "workbench_cuda"
    op_name = "linear"

    x: Operand
    packed: Operand
    spec_text: str

    @property
    def spec(self) -> MatrixSpec:
        return parse_spec(self.spec_text)


@dataclass(frozen=True)
class Prologue:
    """norm(activation(source) * gate)"""

    source: Operand
    activation: Activation = IDENTITY
    gate: Operand | None = None
    norm: Norm | None = None


@dataclass(frozen=True)
class CudaLinears(OpCall):
    """activation(layer(prologue) + residual) for each sibling layer."""

    namespace = "workbench_cuda"
    op_name = "linears"

    prologue: Prologue
    layers: list[CudaLinear]
    returns_prologue: bool  # as the last result
    residual: Operand | None = None
    activation: Activation = IDENTITY

    def to_arguments(self) -> tuple[Any, ...]:
        prologue, norm = self.prologue, self.prologue.norm or Norm()
        norm_kind = "none" if prologue.norm is None else "layer" if norm.subtract_mean else "rms"
        return (
            prologue.source,
            [layer.packed for layer in self.layers],
            "\n".join(layer.spec_text for layer in self.layers),
            self.returns_prologue,
            prologue.activation.to_optional_list(),
            prologue.gate,
            *(norm_kind, norm.weight, norm.bias, norm.epsilon),
            self.residual,
            self.activation.to_optional_list(),
        )


@dataclass(frozen=True)
class CudaConv(OpCall):
    namespace = "workbench_cuda"
    op_name = "conv"

    x: Operand
    packed: Operand
    spec_text: str
    window_params: list[int]
    channels_last: bool
    epilogue: ConvEpilogue

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        *layer, batch_norm_params, epsilon, residual, activation = arguments
        batch_norm = BatchNorm.from_arguments(batch_norm_params, epsilon)
        epilogue = ConvEpilogue(batch_norm, residual, Activation.from_list(activation))
        return cls(*layer, epilogue)  # type: ignore[call-arg]

    def to_arguments(self) -> tuple[Any, ...]:
        layer = self.x, self.packed, self.spec_text, self.window_params, self.channels_last
        batch_norm, residual, activation = self.epilogue
        return *layer, *batch_norm.to_arguments(), residual, activation.to_optional_list()
