"""Locates the float parameters and buffers of a quantized model."""

from torch import nn

from workbench.core.torch_internals import get_buffer_slots, get_parameter_slots
from workbench.layers.base import Int8Layer


def join_name(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def get_float_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Return (owner module, attribute name) for each parameter and buffer outside int8 layers."""
    return {
        join_name(name, key): (module, key)
        for name, module in model.named_modules()
        if not isinstance(module, Int8Layer)
        for key, tensor in (*get_parameter_slots(module).items(), *get_buffer_slots(module).items())
        if tensor is not None
    }
