"""The base class of modules that wrap a float layer and transform its input."""

from typing import Any

from torch import Tensor, nn


class LayerWrapper(nn.Module):
    """Delegates attribute access to `layer`, since models read attributes such as `in_features`.

    Its state dict has the float layer's keys and values too, so a checkpoint of it loads into the
    float model.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.training = layer.training
        self.register_state_dict_post_hook(_flatten_keys)
        self.register_load_state_dict_pre_hook(_nest_keys)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "layer":
                raise
            return getattr(self.layer, name)

    def to_float_weight(self, weight: Tensor) -> Tensor:
        """Convert the wrapped layer's weight to the float model's."""
        return weight

    def from_float_weight(self, weight: Tensor, multiplier: Tensor) -> Tensor:
        return weight


def _flatten_keys(wrapper: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in wrapper.layer.state_dict():
        state_dict[prefix + name] = state_dict.pop(f"{prefix}layer.{name}")
    state_dict[f"{prefix}weight"] = wrapper.to_float_weight(state_dict[f"{prefix}weight"])


def _nest_keys(wrapper: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}weight" in state_dict:
        multiplier = state_dict.get(f"{prefix}multiplier", wrapper.multiplier)
        state_dict[f"{prefix}weight"] = wrapper.from_float_weight(
            state_dict[f"{prefix}weight"], multiplier
        )
    for name in wrapper.layer.state_dict():
        if prefix + name in state_dict:
            state_dict[f"{prefix}layer.{name}"] = state_dict.pop(prefix + name)
