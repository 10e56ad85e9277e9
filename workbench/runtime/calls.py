"""The arguments of one call to a fused model."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.model_state import PRIMITIVE_TYPES
from workbench.core.torch_internals import pytree


class Call:
    """Splits the arguments into distinct `tensors` and a hashable `signature` of the rest."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._leaves: Sequence[Any] = (*args, *kwargs.values())
        self._spec = None
        if not all(isinstance(x, Tensor) or type(x) in PRIMITIVE_TYPES for x in self._leaves):
            self._leaves, self._spec = pytree.tree_flatten((args, kwargs))  # slow; only if nested
        self.tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}  # in `tensors`, by id: a model may test `x is y`
        self.requires_grad = False
        self.signature: Hashable = (
            self._spec or (len(args), *kwargs),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            *map(self._add_leaf, self._leaves),
        )

    def _add_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return type(leaf), leaf if type(leaf) in PRIMITIVE_TYPES else None
        index = self._indices.setdefault(id(leaf), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(_make_dense(leaf))
            self.requires_grad |= leaf.requires_grad
        return index, leaf.dtype, leaf.dim(), leaf.device

    def run_unfused(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)

    def replay(self, model: nn.Module, tensors: Sequence[Tensor]) -> Any:
        """Call `model` with `tensors` substituted for `self.tensors`."""
        for leaf in self._leaves:
            if not isinstance(leaf, Tensor) and type(leaf) not in PRIMITIVE_TYPES:
                raise TypeError(f"it is passed a {type(leaf).__name__}")
        leaves = [
            tensors[self._indices[id(x)]] if isinstance(x, Tensor) else x for x in self._leaves
        ]
        spec = self._spec or pytree.tree_structure((self.args, self.kwargs))
        args, kwargs = spec.unflatten(leaves)
        output = model(*args, **kwargs)
        leaves_after, spec_after = pytree.tree_flatten((args, kwargs))
        if spec_after != spec or list(map(id, leaves_after)) != list(map(id, leaves)):
            raise RuntimeError("it changes its input in place")
        return output


def _make_dense(x: Tensor) -> Tensor:
    """Return `x` as contiguous or channels-last, so that graphs need only those two layouts."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return x
    return x.contiguous()
