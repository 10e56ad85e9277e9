"""An int8 layer's read-only `.weight` and `.bias`, for models that access them directly."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import WorkbenchWarning
from workbench.core.torch_internals import WrapperTensor, get_mutated_arguments, pytree


def make_read_only_error() -> RuntimeError:
    return RuntimeError(
        "An int8 layer's weight and bias cannot be changed in place or replaced. Change the float "
        "model and quantize it again, or use load_state_dict."
    )


class LazyWeight(WrapperTensor):
    """Has a shape, dtype and device without storage, and dequantizes only when values are read."""

    compute_tensor: Callable[[], Tensor]
    is_bias: bool  # a bias is cheap to read, so reading it emits no warning

    @staticmethod
    def __new__(
        cls: Any,
        compute_tensor: Callable[[], Tensor],
        shape: tuple[int, ...],
        like: Tensor,
        is_bias: bool = False,
    ) -> Any:
        weight = cls.create_wrapper(shape, like.dtype, like.device)
        weight.compute_tensor, weight.is_bias = compute_tensor, is_bias
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise make_read_only_error()
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.compute_tensor()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.compute_tensor())

    def numpy(self, *, force: bool = False) -> Any:
        array = self.compute_tensor().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.compute_tensor().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(argument, cls) for argument in get_mutated_arguments(func, args, kwargs)):
            raise make_read_only_error()
        if func.is_view and isinstance(weight := args[0], cls):
            # A view stays read-only, since a write to it would change only a temporary copy.
            def get_views(source: Tensor) -> Any:
                return func(source, *args[1:], **kwargs)

            def wrap_view(index: int, view: Tensor) -> Tensor:
                def compute_view() -> Tensor:
                    views = pytree.tree_leaves(get_views(weight.compute_tensor()))
                    return views[index].contiguous()

                like = view.new_empty(0, device=weight.device)
                return cls(compute_view, view.shape, like, weight.is_bias)

            meta_tensor = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            views, spec = pytree.tree_flatten(get_views(meta_tensor))
            return spec.unflatten(list(itertools.starmap(wrap_view, enumerate(views))))

        def materialize_weight(weight: LazyWeight) -> Tensor:
            if not weight.is_bias:
                warnings.warn(
                    "Something reads an int8 layer's weight instead of calling the layer, so it is "
                    "dequantized each time. With calibration data, wb.quantize keeps such layers "
                    "in float.",
                    WorkbenchWarning,
                    stacklevel=1,
                )
            return weight.compute_tensor()

        args, kwargs = pytree.tree_map_only(cls, materialize_weight, (args, kwargs))
        return func(*args, **kwargs)
