"""Unwrapping and copying models."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.errors import ModelError, translate_memory_errors
from workbench.core.model_state import ModelState
from workbench.core.torch_internals import COMPILED_MODULE_NAME, get_child_slots


def unwrap_compiled(model: nn.Module) -> nn.Module:
    """Return the module inside the wrappers of torch.compile and wb.fuse."""
    wrapped_module = get_child_slots(model).get(COMPILED_MODULE_NAME)
    return model if wrapped_module is None else unwrap_compiled(wrapped_module)


def get_model_device(model: nn.Module) -> torch.device | None:
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return next((parameter.device for parameter in parameters if not parameter.is_meta), None)


def find_non_leaf_tensors(model: nn.Module) -> list[Tensor]:
    """Return the tensor attributes that deepcopy rejects, such as the result of weight_norm."""
    values = (value for module in model.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, Tensor) and not value.is_leaf]


def copy_with_shared_tensors(model: nn.Module) -> nn.Module:
    """Return a copy of `model` that shares all of its tensors, including buffers."""
    tensors = ModelState(model, include_code=False).tensors
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


def require_eager_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"Expected a torch.nn.Module, not a {type(model).__name__}. Load it first."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise ModelError("A TorchScript module's layers cannot be swapped. Pass the eager model.")


def copy_model(model: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
    """Return an unwrapped deep copy. `replacements` maps an object's id to its substitute."""
    require_eager_module(model)
    memo = {id(tensor): tensor.detach().clone() for tensor in find_non_leaf_tensors(model)}
    try:
        return copy.deepcopy(unwrap_compiled(model), memo | (replacements or {}))
    except (TypeError, RuntimeError) as error:
        raise ModelError(
            f"The model cannot be copied ({error}), and the original is never changed. Remove the "
            "attribute that copy.deepcopy rejects, such as a lock or an open file."
        ) from error


@contextmanager
def use_default_tensor_modes() -> Iterator[None]:
    """Disable autograd, autocast and inference mode, so new tensors are mutable float32."""
    with (
        translate_memory_errors(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
