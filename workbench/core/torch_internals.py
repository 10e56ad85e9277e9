"""The only module that uses private torch APIs. Check it first after upgrading torch.

Each name here has no public equivalent. Ruff's SLF001 and TID251 keep such uses out of the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn.modules import module as torch_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "pytree", "unset_fake_temporarily"]

COMPILED_MODULE_NAME = "_orig_mod"  # the child in which torch.compile stores the original module
TENSOR_REGISTRY_NAMES = "_parameters", "_buffers"  # in a module's __dict__
CALL_REGISTRY_NAMES = "_modules", "_forward_hooks", "_forward_pre_hooks"

# Modules. Unlike named_children and the like, these dicts are writable, and include None and
# duplicates.


def get_child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def get_parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def get_buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_non_persistent_buffer(module: nn.Module, name: str) -> bool:
    return name in module._non_persistent_buffers_set


def get_forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the pre-hooks and the hooks of `module`, by handle id."""
    return module._forward_pre_hooks, module._forward_hooks


def get_global_forward_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    return torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks


def get_conv_padding(conv: Any) -> tuple[tuple[int, int], ...]:
    """Return the padding before and after each axis, with padding="same" resolved."""
    sizes = conv._reversed_padding_repeated_twice
    return tuple(zip(sizes[-2::-2], sizes[::-2], strict=True))


# Tensors


def get_tensor_version(tensor: Tensor) -> int:
    """Return the count of in-place writes. It misses `.data`, and is 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def get_storage_id(tensor: Tensor) -> int:
    """Return an id that is equal for tensors that share storage, including fake tensors."""
    return tensor.untyped_storage()._cdata


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def convert_to_plain_parameter(parameter: nn.Parameter) -> None:
    """Change a subclass instance in place, as torch's lazy modules do.

    torch.utils.swap_tensors is public, but rejects a tensor that has a view or a weak reference.
    """
    parameter.__class__ = nn.Parameter


def create_quantized_tensor(values: Tensor, scale: float, zero_point: int) -> Tensor:
    """Wrap uint8 `values` as torch.quint8 without rounding them again."""
    return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)


class WrapperTensor(Tensor):
    """A tensor with metadata and no storage. A subclass implements `__torch_dispatch__`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def create_wrapper(
        cls: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


# Operators and graphs


def get_op_schema(op: Any) -> Any:
    """Return the FunctionSchema of an operator overload, or None for any other callable."""
    return getattr(op, "_schema", None)


def get_overload_name(op: Any) -> str:
    return op._overloadname


def bind_op_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to `op` by name, in schema order, with the defaults."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def get_mutated_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the tensors or nodes that, according to its schema, this call to `op` writes to."""
    schema = get_op_schema(op)
    if schema is None or not schema.is_mutable:
        return []
    arguments = bind_op_arguments(op, args, kwargs)
    return pytree.tree_leaves(
        [arguments[argument.name] for argument in schema.arguments if argument.is_write]
    )


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


ASSERT_METADATA_OP = torch.ops.aten._assert_tensor_metadata
COPY_CAST_OP = torch.ops.aten._to_copy

# Execution modes


def is_in_backward() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_fake_mode_active() -> bool:
    return torch._guards.active_fake_mode() is not None


def is_dispatch_observed() -> bool:
    """Whether a profiler or a TorchDispatchMode expects to see each operator."""
    return torch.autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack() > 0


skip_autograd_dispatch: Callable[[], AbstractContextManager[Any]] = (
    torch._C._AutoDispatchBelowADInplaceOrView
)

# Compilers, which are slow to import


def get_floor_division_type() -> type:
    """Return the sympy function in which torch expresses `//` of symbolic sizes."""
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv


def use_size_oblivious_tracing(is_enabled: bool) -> AbstractContextManager[None]:
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=is_enabled)  # type: ignore[attr-defined]


def compile_with_inductor(module: torch.fx.GraphModule, inputs: list[Any], mode: str) -> Any:
    from torch import _inductor

    return _inductor.compile(module, inputs, _inductor.list_mode_options(mode))


def compile_aoti_package(program: Any, path: str, options: dict[str, Any]) -> None:
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=path, inductor_configs=options)


def load_aoti_package(path: str) -> Any:
    from torch._inductor import aoti_load_package

    return aoti_load_package(path)
