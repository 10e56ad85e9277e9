"""A module base class for buffers that must not be cast."""

from collections.abc import Callable
from typing import ClassVar, Self

from torch import Tensor, nn


class FixedDtypeModule(nn.Module):
    """The `fixed_dtype_buffers` follow `.to()` between devices, but keep their dtype and values."""

    fixed_dtype_buffers: ClassVar[tuple[str, ...]] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        original_buffers = {name: getattr(self, name) for name in self.fixed_dtype_buffers}
        super()._apply(fn, recurse)
        for name, tensor in original_buffers.items():
            if tensor is not None and (converted := getattr(self, name)).dtype != tensor.dtype:
                setattr(self, name, tensor.to(converted.device))
        return self
