"""Convert a tracer's, converter's or runtime's error into one that names the layer."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.fx import Graph

from workbench.core.error_formatting import summarize_error
from workbench.core.errors import FormatError, WorkbenchError
from workbench.core.torch_internals import get_child_slots, get_parameter_slots
from workbench.exporters.capture import MODEL_ATTRIBUTE, FlatModule, get_layer_name


def make_layer_error(layer_name: str, suffix: str, cause: str) -> FormatError:
    subject = f"The layer {layer_name!r}" if layer_name else "The model's top-level forward"
    return FormatError(
        f"{subject} cannot be exported to {suffix}: {cause.rstrip('.')}. Write it with other ops, "
        "export the part of the model without it, or try another format. Nothing was written."
    )


def _get_cause_chain(error: BaseException | None) -> list[BaseException]:
    """Return `error` and its causes, the root cause first."""
    return [] if error is None else [*_get_cause_chain(error.__cause__), error]


def _find_layer_in_traceback(error: BaseException) -> str | None:
    """Return the name of the innermost module that raised `error` during tracing."""
    frame_owners: list[Any] = [
        frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    modules = [owner for owner in frame_owners if isinstance(owner, nn.Module)]
    flat_module = next((module for module in modules if isinstance(module, FlatModule)), None)
    if flat_module is None:
        return None
    # While tracing, a module may be a proxy that shares the real module's parameter dict.
    names = {
        id(get_parameter_slots(module)): name
        for name, module in get_child_slots(flat_module)[MODEL_ATTRIBUTE].named_modules()
    }
    return next(
        (
            names[key]
            for module in modules[::-1]
            if (key := id(get_parameter_slots(module))) in names
        ),
        "",
    )


def _find_layer_in_message(error: BaseException, graph: Graph) -> str | None:
    """Return the first layer whose node, or else whose operator, the message of `error` names."""
    words = set(re.findall(r"\w+", str(error)))
    op_names = set(re.findall(r"\w+(?:::|\.)(\w+)", str(error)))
    nodes = [node for node in graph.nodes if hasattr(node.target, "overloadpacket")]
    matches = [node for node in nodes if f"node_{node.name}" in words]
    matches += [node for node in nodes if node.target.overloadpacket.__name__ in op_names]
    return get_layer_name(matches[0]) if matches else None


@contextmanager
def attribute_errors_to_layer(suffix: str, graph: Graph | None = None) -> Iterator[None]:
    try:
        yield
    except WorkbenchError, OSError:
        raise
    except Exception as error:
        chain = _get_cause_chain(error)
        cause = summarize_error(chain[0])
        if "data-dependent" in cause:
            cause = "its control flow or shapes depend on a tensor's values"
        for chained_error in chain:
            layer_name = (
                _find_layer_in_traceback(chained_error)
                if graph is None
                else _find_layer_in_message(chained_error, graph)
            )
            if layer_name is not None:
                raise make_layer_error(layer_name, suffix, cause) from error
        raise FormatError(
            f"The export to {suffix} failed: {cause}. Nothing was written."
        ) from error
