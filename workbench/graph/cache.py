"""The trace cache that wb.fuse and wb.generate both use."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from workbench.core.error_formatting import summarize_error

if TYPE_CHECKING:
    from workbench.graph.trace import Trace

MAX_TRACE_COUNT = 16
TRACING_LOCK = threading.RLock()  # torch's tracer has process-wide state


def get_failure_reason(error: Exception) -> str:
    """Explain why tracing failed, as a clause."""
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return (
            "the model branches on a tensor's values. "
            "torch.compile(q, backend='workbench') fuses the parts between such branches"
        )
    return summarize_error(error)


class TraceCache[Entry]:
    """The traces of one model in one state, each stored as `create_entry(trace)`.

    A key describes everything about a call except its tensors' shapes, which each trace checks.
    """

    def __init__(self, create_entry: Callable[[Trace], Entry], may_guard: bool) -> None:
        self._create_entry, self._may_guard = create_entry, may_guard
        self._entries: list[tuple[Hashable, Trace, Entry]] = []

    @property
    def traces(self) -> list[Trace]:
        return [trace for _, trace, _ in self._entries]

    def find_entry(self, key: Hashable, inputs: Sequence[Tensor]) -> Entry | None:
        for entry_key, trace, entry in self._entries:
            if entry_key == key and trace.accepts_inputs(inputs):
                return entry
        return None

    def add_entry(
        self,
        key: Hashable,
        model: nn.Module,
        call_model: Callable[[nn.Module, Sequence[Tensor]], Any],
        inputs: Sequence[Tensor],
    ) -> Entry:
        """Trace `call_model(model, inputs)`, and return the new entry."""
        from workbench.graph.trace import Trace  # sympy is slow to import

        if len(self._entries) >= MAX_TRACE_COUNT:
            raise RuntimeError(f"the model has needed {MAX_TRACE_COUNT} graphs already")
        with TRACING_LOCK:
            trace = Trace(model, call_model, inputs, self._may_guard)
            self._entries.append((key, trace, entry := self._create_entry(trace)))
        return entry
