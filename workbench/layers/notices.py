"""Diagnostics of int8 layers: a backward pass, and inputs outside the static range."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import ModelError, WorkbenchWarning
from workbench.engines.registry import count_dynamic_fallbacks


@torch.library.custom_op("workbench_reference::reject_backward", mutates_args=())
def _reject_backward(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Raise from an operator, so a compiled model raises in backward and not during tracing."""
    raise ModelError(
        "An int8 layer has no backward pass. To train, use wb.prepare_qat or the float model. To "
        "train only the layers after it, detach its input or run it under torch.no_grad()."
    )


_reject_backward.register_fake(
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype)
)


class NoBackward(torch.autograd.Function):
    """Links `output` to `input`, since autograd would otherwise treat it as a constant."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor) -> Tensor:
        ctx.input_shape, ctx.input_dtype = input.shape, input.dtype
        return output.clone()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _reject_backward(gradient, ctx.input_shape, ctx.input_dtype)


class RangeNotice:
    """An out-of-range warning that the layers of one model share, so that it is emitted once."""

    def __init__(self, is_shown: bool = False) -> None:
        self.is_shown = is_shown

    def show(self) -> None:
        if not self.is_shown:
            self.is_shown = True
            warnings.warn(
                "An input is outside the calibrated range. Such samples are computed with dynamic "
                "scales, which is slower. Calibrate on data that is preprocessed like this input.",
                WorkbenchWarning,
                stacklevel=2,
            )

    @contextmanager
    def watch_fallbacks(self) -> Iterator[None]:
        initial_count = count_dynamic_fallbacks()
        yield
        if count_dynamic_fallbacks() != initial_count:
            self.show()
