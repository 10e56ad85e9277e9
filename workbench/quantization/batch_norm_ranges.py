"""The range of a convolution's output after its batch norm, which an export folds into it."""

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from workbench.quantization.plan import LayerPlan


class BatchNormRangeTracker:
    """Updates `ranges`, which is by layer name, until `hooks` is closed."""

    def __init__(
        self,
        model: nn.Module,
        plans: Iterable[LayerPlan],
        ranges: dict[str, tuple[float, float]],
        hooks: ExitStack,
    ) -> None:
        self._ranges = ranges
        self._latest_outputs: dict[str, weakref.ref[Tensor]] = {}
        for plan in plans:
            if plan.geometry.kind == "conv":
                hook = partial(self._record_conv_output, plan.name)
                hooks.enter_context(plan.layer.module.register_forward_hook(hook))
        for module in model.modules():
            # A subclass may add an activation, which would hide part of the range.
            if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm):
                hooks.enter_context(module.register_forward_hook(self._update_range, prepend=True))

    def _record_conv_output(self, name: str, _: nn.Module, args: Any, output: Tensor) -> None:
        self._latest_outputs[name] = weakref.ref(output)

    def _update_range(self, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        for name, conv_output in self._latest_outputs.items():
            if args and conv_output() is args[0] and output.numel():
                min_value, max_value = map(float, output.aminmax())
                previous = self._ranges.get(name, (0.0, 0.0))
                self._ranges[name] = min(min_value, previous[0]), max(max_value, previous[1])
