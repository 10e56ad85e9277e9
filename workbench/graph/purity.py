"""Rejects a trace with side effects or hidden inputs, before it changes the model's state."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.core.model_state import STATE_CHANGE_REASON, ModelState
from workbench.core.torch_internals import (
    FakeTensor,
    TorchDispatchMode,
    bind_op_arguments,
    get_mutated_arguments,
    pytree,
)

GENERATOR_TYPES = random.Random, np.random.RandomState, np.random.Generator
TRACER_PACKAGES = {"torch", "sympy", "mpmath", "workbench", *sys.stdlib_module_names}
MONITORING_TOOL_IDS = 3, 4, 5  # debuggers, coverage tools and profilers take the others
VALUE_READS = {
    "tolist",
    "numpy",
    "__array__",
    "item",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}


class _StateWriteGuard(TorchDispatchMode):
    """The model's tensors are real during tracing, and fake mode executes some ops on them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = bind_op_arguments(func, args, kwargs)
        mutated_arguments = get_mutated_arguments(func, args, kwargs)
        if arguments.get("training") or arguments.get("use_input_stats"):
            mutated_arguments.append(
                arguments.get("running_mean")
            )  # which the schema does not declare
        if pytree.tree_any(_is_real_tensor, mutated_arguments):
            raise RuntimeError(STATE_CHANGE_REASON)
        result = func(*args, **kwargs)
        reads_state = (
            pytree.tree_any(_is_real_tensor, arguments) and "lift_fresh" not in func.name()
        )
        if reads_state and isinstance(result, FakeTensor):
            result.constant = None  # otherwise .item() would become a constant in the graph
        return result


class _ValueReadGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in VALUE_READS and _is_real_tensor(args[0]):
            raise RuntimeError("it reads the values of a parameter or buffer in Python")
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            raise RuntimeError("it assigns to a tensor's .data")
        return func(*args, **(kwargs or {}))


def _is_real_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, FakeTensor)


@contextmanager
def _reject_random_draws() -> Iterator[None]:
    """Monitor this thread's calls, since a generator's state also changes with other threads'."""
    thread_id, monitoring = threading.get_ident(), sys.monitoring

    def check_call(_code: CodeType, _offset: int, function: Any, first_argument: Any) -> Any:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]  # noqa: SLF001
        if package in TRACER_PACKAGES:
            return monitoring.DISABLE
        is_bound = type(function) in (MethodType, BuiltinMethodType)
        owner_type = type(function.__self__ if is_bound else first_argument)
        if issubclass(owner_type, GENERATOR_TYPES) and threading.get_ident() == thread_id:
            raise RuntimeError("it draws random numbers in Python")
        return None

    tool_id = next(index for index in MONITORING_TOOL_IDS if monitoring.get_tool(index) is None)
    monitoring.use_tool_id(tool_id, "workbench")
    try:
        monitoring.register_callback(tool_id, monitoring.events.CALL, check_call)
        monitoring.set_events(tool_id, monitoring.events.CALL)
        yield
    finally:
        monitoring.set_events(tool_id, monitoring.events.NO_EVENTS)
        monitoring.free_tool_id(tool_id)


@contextmanager
def require_purity(model: nn.Module) -> Iterator[None]:
    """Raise RuntimeError if the call to `model` is impure. Enter this inside the tracer."""
    state = ModelState(model)
    try:
        with _ValueReadGuard(), _StateWriteGuard(), _reject_random_draws():
            yield
        if not state.is_current() and ModelState(model).signature != state.signature:
            raise RuntimeError(STATE_CHANGE_REASON)
    finally:
        state.restore()  # closures and globals are shared with the caller's model
