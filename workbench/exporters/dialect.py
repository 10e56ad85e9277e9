"""What an export format must supply to express int8 layers."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.qparams import QParams
from workbench.exporters.gemm_layer import GemmLayer

reference_ops = torch.ops.workbench_reference
MAX_LISTED_LAYER_COUNT = 3


class FunctionModule(nn.Module):
    """A function of tensors, with the constants that follow them in its arguments."""

    def __init__(self, function: Callable[..., Any], **constants: Any) -> None:
        super().__init__()
        self._function, self._other_constants = function, dict[str, Any]()
        for name, constant in constants.items():
            if isinstance(constant, Tensor):
                self.register_buffer(name, constant.clone(memory_format=torch.contiguous_format))
            else:
                self._other_constants[name] = constant

    def forward(self, *inputs: Any) -> Any:
        return self._function(*inputs, **self._buffers, **self._other_constants)


class Dialect(ABC):
    """A runtime's form of the standard quantize and dequantize operators."""

    cat_requantizes: bool  # whether its int8 cat takes parts with other qparams than its output

    def __init__(self) -> None:
        self._layers_by_difference: dict[str, dict[str, None]] = defaultdict(dict)

    def record_difference(self, layer_name: str, difference: str) -> None:
        """Record how the exported layer's arithmetic differs from the workbench's."""
        label = repr(layer_name) if layer_name else "the model"
        self._layers_by_difference[difference][label] = None

    def describe_differences(self) -> list[str]:
        def join_names(names: list[str]) -> str:
            omitted_count = len(names) - MAX_LISTED_LAYER_COUNT
            suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
            return ", ".join(names[:MAX_LISTED_LAYER_COUNT]) + suffix

        differences = self._layers_by_difference.items()
        return [f"In {join_names(list(names))}: {difference}." for difference, names in differences]

    @abstractmethod
    def create_quantize(self, qparams: QParams) -> FunctionModule: ...

    @abstractmethod
    def create_dequantize(self, qparams: QParams) -> FunctionModule: ...

    @abstractmethod
    def should_quantize_output(self, layer: GemmLayer) -> bool:
        """Whether this static layer is to run from uint8 to uint8."""

    @abstractmethod
    def create_qdq_layer(self, layer: GemmLayer) -> FunctionModule:
        """Return the layer between a dequantize and a quantize, which the runtime fuses."""

    @abstractmethod
    def create_float_io_layer(self, layer: GemmLayer) -> FunctionModule | None:
        """Return an integer layer that quantizes its own input, if the runtime has one."""
