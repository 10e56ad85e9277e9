"""A prepared model shares the caller's weights, since most are only read and then replaced."""

from typing import Any

from torch import Tensor, nn

from workbench.core.model_state import ModelState
from workbench.core.torch_internals import convert_to_plain_parameter, get_parameter_slots, pytree
from workbench.layers import catalog

# What the supported layers call, and metadata queries. None writes to a tensor or returns a view.
READ_ONLY_FUNCTION_NAMES = {
    *("linear", "addmm", "embedding", "embedding_bag"),
    *("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"),
    *("size", "dim", "numel", "is_floating_point", "shape", "ndim", "dtype", "device"),
    *("is_meta", "is_leaf", "requires_grad"),
}


class CopyOnWriteParameter(nn.Parameter):
    """Shares the caller's memory. Any use that is not a known read first copies the data."""

    acts_as_plain_tensor = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A property arrives as its getter.
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        writes_by_option = kwargs.get("max_norm") or kwargs.get("out") is not None
        if name not in READ_ONLY_FUNCTION_NAMES or writes_by_option:
            _copy_shared_parameters(pytree.tree_leaves((args, kwargs)))
        return nn.Parameter.__torch_function__(func, types, args, kwargs)


def _copy_shared_parameters(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, CopyOnWriteParameter):
            convert_to_plain_parameter(value)
            value.data = value.data.clone()


def get_read_only_view(weight: Tensor) -> Tensor:
    """Return the values with no copy, for code that never writes to them."""
    is_shared = isinstance(weight, CopyOnWriteParameter)
    return (weight.as_subclass(Tensor) if is_shared else weight).detach()


def create_shared_weights(model: nn.Module) -> dict[int, Any]:
    """Return a CopyOnWriteParameter for the weight of each supported layer, by the weight's id."""
    layers = filter(catalog.find_supported_base, model.modules())
    weights = (get_parameter_slots(layer).get("weight") for layer in layers)
    return {
        id(weight): CopyOnWriteParameter(weight.detach(), weight.requires_grad)
        for weight in weights
        if type(weight) is nn.Parameter and not weight.is_inference()
    }


def unshare_weights(model: nn.Module) -> None:
    """Copy each shared weight that `model` still holds, even in a list or a closure."""
    _copy_shared_parameters(ModelState(model).tensors)
