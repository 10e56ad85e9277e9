"""wb.fuse. It has its own trace cache, since Dynamo limits the recompilations of one model."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.core.errors import ModelError, WorkbenchWarning
from workbench.core.modules import unwrap_compiled
from workbench.core.torch_internals import COMPILED_MODULE_NAME, is_fake_mode_active
from workbench.layers.base import Int8Layer
from workbench.runtime.calls import Call
from workbench.runtime.dispatcher import Dispatcher


@dataclass(frozen=True)
class FusionReport:
    """A summary of the graphs of a fused model in its latest state.

    Attributes:
        traces: The number of traced graphs.
        fused: The count of each workbench operator in the latest graph, by name.
        unfused: The count of each torch operator there, excluding views and size queries.
        fallbacks: The reasons why some calls run the unfused model.
    """

    traces: int
    fused: Mapping[str, int]
    unfused: Mapping[str, int]
    fallbacks: tuple[str, ...]

    def __str__(self) -> str:
        def format_counts(counts: Mapping[str, int]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"

        lines = [
            f"Traces: {self.traces}",
            f"Our ops: {format_counts(self.fused)}",
            f"Unfused: {format_counts(self.unfused)}",
        ]
        return "\n".join(
            [*lines, *(f"Some calls run unfused, since {reason}" for reason in self.fallbacks)]
        )


class FusedModule(nn.Module):
    """Runs a model's fused graphs, and shares its weights, state dict and other attributes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # torch.compile uses the same name, so unwrap_compiled handles both wrappers.
        self.add_module(COMPILED_MODULE_NAME, model)
        self.training = model.training
        self._dispatcher = Dispatcher()
        self.register_state_dict_post_hook(_remove_wrapper_prefix)
        self.register_load_state_dict_pre_hook(_add_wrapper_prefix)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._modules[COMPILED_MODULE_NAME], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_wrapper_attribute(name):
            super().__setattr__(name, value)
        else:
            setattr(self._modules[COMPILED_MODULE_NAME], name, value)

    def __delattr__(self, name: str) -> None:
        if _is_wrapper_attribute(name):
            super().__delattr__(name)
        else:
            delattr(self._modules[COMPILED_MODULE_NAME], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._modules[COMPILED_MODULE_NAME]
        if torch.compiler.is_compiling() or is_fake_mode_active():
            return model(*args, **kwargs)  # inside a larger graph
        return self._dispatcher.run(model, Call(args, kwargs))

    def report(self) -> FusionReport:
        """Summarize the traced graphs. Tracing occurs on first use, so call the model first.

        Returns:
            A FusionReport with the trace count, the operator counts and any fallback reasons.
        """
        if (plans := self._dispatcher.latest) is None:
            return FusionReport(0, {}, {}, ())
        traces = plans.cache.traces
        fused, unfused = traces[-1].count_ops() if traces else ({}, {})
        reasons = list(dict.fromkeys(plans.failures.values()))
        if self._dispatcher.is_volatile and not reasons:
            reasons.append("the model's attributes keep changing")
        return FusionReport(len(traces), fused, unfused, tuple(reasons))


def _is_wrapper_attribute(name: str) -> bool:
    return name.startswith("_") or name in ("training", "forward")


def _replace_key_prefix(state: dict[str, Any], old_prefix: str, new_prefix: str) -> None:
    for key in [key for key in state if key.startswith(old_prefix)]:
        state[new_prefix + key.removeprefix(old_prefix)] = state.pop(key)


def _remove_wrapper_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    _replace_key_prefix(state, f"{prefix}{COMPILED_MODULE_NAME}.", prefix)


def _add_wrapper_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    _replace_key_prefix(state, prefix, f"{prefix}{COMPILED_MODULE_NAME}.")


def fuse(model: nn.Module) -> FusedModule:
    """Fuse a quantized model's layers with each other and with adjacent float operations.

    The model is traced on first use, and again after its modules, hooks or attributes change. The
    first call of each graph is verified against the unfused model. A call that cannot be fused runs
    unfused, with a WorkbenchWarning that gives the reason. No C++ compiler is needed.

    Args:
        model: A module from `wb.quantize` or `wb.load`.

    Returns:
        A module that is called like `model` and shares its weights, state dict and attributes. Its
        `report()` method counts the fused and unfused operators.

    Raises:
        ModelError: If `model` is not an `nn.Module`.
    """
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"wb.fuse takes a module, such as wb.quantize gives, not a {type(model).__name__}."
        )
    unfused_engine_names = {
        layer.engine.name
        for layer in model.modules()
        if isinstance(layer, Int8Layer) and not layer.engine.has_fused_ops
    }
    if unfused_engine_names:
        engine_name = min(unfused_engine_names)
        message = f"The {engine_name} engine has no fused ops, so its layers will run one by one."
        warnings.warn(message, WorkbenchWarning, stacklevel=2)
    return FusedModule(unwrap_compiled(model))
