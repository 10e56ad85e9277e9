"""Tensors whose values stay on disk, and models that run on them a layer at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from workbench.core.errors import ModelError
from workbench.core.torch_internals import (
    WrapperTensor,
    get_buffer_slots,
    get_mutated_arguments,
    get_op_schema,
    get_parameter_slots,
    get_tensor_version,
    pytree,
)

_is_eager = ContextVar("is_eager", default=False)


class LazyTensor(WrapperTensor):
    """A read-only tensor that stores only metadata, and reads its values on each access.

    An op whose operands are all lazy returns a lazy result. So transformers can cast, split and
    stack such tensors as it loads, and `save` can unpack them, with no disk read.
    """

    acts_as_plain_tensor = True
    read_values: Callable[[], Tensor]

    @staticmethod
    def __new__(cls: Any, read_values: Callable[[], Tensor], template: Tensor) -> Any:
        device = torch.device("cpu")
        tensor = cls.create_wrapper(template.shape, template.dtype, device, template.stride())
        tensor.read_values = read_values
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyTensor({self.dtype}, {list(self.shape)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it is immutable

    def tolist(self) -> Any:
        return self.read_values().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(tensor, cls) for tensor in get_mutated_arguments(func, args, kwargs)):
            raise _make_mutation_error()

        def compute_result() -> Any:
            real_args, real_kwargs = pytree.tree_map_only(cls, materialize_tensor, (args, kwargs))
            return func(*real_args, **real_kwargs)

        if not _can_defer_op(func, pytree.tree_leaves((args, kwargs))):
            return compute_result()
        meta_args, meta_kwargs = pytree.tree_map_only(cls, _to_meta_tensor, (args, kwargs))
        device_override = {"device": "meta"} if "device" in meta_kwargs else {}
        meta_result = func(*meta_args, **meta_kwargs | device_override)
        if isinstance(meta_result, Tensor):
            return cls(compute_result, meta_result)
        return type(meta_result)(
            cls(partial(lambda i: compute_result()[i], index), meta_tensor)
            for index, meta_tensor in enumerate(meta_result)
        )


def materialize_tensor(tensor: Tensor) -> Tensor:
    return tensor.read_values() if isinstance(tensor, LazyTensor) else tensor


def _to_meta_tensor(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _can_defer_op(func: Any, operands: list[Any]) -> bool:
    return (
        (func.is_view or not _is_eager.get())
        and all(isinstance(value, LazyTensor) for value in operands if isinstance(value, Tensor))
        and all("Tensor" in str(result.type) for result in get_op_schema(func).returns)
        and torch.Tag.dynamic_output_shape not in func.tags
    )


def _make_mutation_error() -> ModelError:
    return ModelError(
        "This model changes its own weights as it runs, so they cannot stay on disk. Load it with "
        "wb.load_model, and pass it to wb.quantize."
    )


def _find_lazy_slots(module: nn.Module) -> list[tuple[dict[str, Any], str, LazyTensor]]:
    return [
        (slots, key, tensor)
        for slots in (get_parameter_slots(module), get_buffer_slots(module))
        for key, tensor in slots.items()
        if isinstance(tensor, LazyTensor)
    ]


@contextmanager
def materialize_modules(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within the block, load the lazy parameters and buffers that `modules` directly hold."""
    lazy_slots = [slot for module in modules for slot in _find_lazy_slots(module)]
    try:
        for slots, key, tensor in lazy_slots:
            # Preserve requires_grad, which affects the matmul kernel that torch selects.
            slots[key] = nn.Parameter(tensor.read_values(), tensor.requires_grad)
        versions = [get_tensor_version(slots[key]) for slots, key, _ in lazy_slots]
        yield
        if versions != [get_tensor_version(slots[key]) for slots, key, _ in lazy_slots]:
            raise _make_mutation_error()
    finally:
        for slots, key, tensor in lazy_slots:
            slots[key] = tensor


@contextmanager
def materialize_during_calls(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within the block, load each module's lazy tensors only during its forward calls."""
    call_stack: list[ExitStack] = []

    def load_tensors(module: nn.Module, *_: object) -> None:
        call_stack.append(ExitStack())
        call_stack[-1].enter_context(materialize_modules([module]))

    def release_tensors(*_: object) -> None:
        call_stack.pop().close()

    with ExitStack() as hooks:
        for module in filter(_find_lazy_slots, modules):
            hooks.enter_context(module.register_forward_pre_hook(load_tensors, prepend=True))
            hooks.enter_context(module.register_forward_hook(release_tensors, always_call=True))
        yield


@contextmanager
def compute_eagerly() -> Iterator[None]:
    """Within the block, defer only views, so that a model computes on materialized tensors."""
    token = _is_eager.set(True)
    try:
        yield
    finally:
        _is_eager.reset(token)
