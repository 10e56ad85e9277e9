"""Replacements for torch's layers that hold several weights and call no linear layer."""

from torch import Tensor, nn


def copy_settings(source: nn.Module, target: nn.Module) -> None:
    """Copy public attributes, such as `in_features`, which the rest of a model may read."""
    for name, value in vars(source).items():
        if not name.startswith("_") and not hasattr(target, name):
            setattr(target, name, value)


def build_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone())
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer


class Composite(nn.Module):
    """Computes the same function as `source`, in float until its linear layers are replaced."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        copy_settings(source, self)
        self.source_type_names = tuple(base.__name__ for base in type(source).__mro__)
