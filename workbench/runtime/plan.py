"""A traced graph, prepared to be called with little overhead."""

from collections.abc import Callable, Sequence
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.fx import GraphModule

from workbench.core.torch_internals import is_dispatch_observed, skip_autograd_dispatch
from workbench.graph.output_spec import OutputSpec
from workbench.runtime.verification import require_match

if TYPE_CHECKING:
    from workbench.graph.trace import Trace


class ExecutionPlan:
    def __init__(self, trace: Trace) -> None:
        from workbench.runtime.chain import chain_ops  # sympy is slow to import

        self._output_spec = trace.output_spec
        self._run_op_by_op = _bind_forward_to_namespace(trace.module)
        self._run_chained = _bind_forward_to_namespace(chain_ops(trace.module))

    def run(self, inputs: Sequence[Tensor]) -> Any:
        forward = self._run_op_by_op if is_dispatch_observed() else self._run_chained
        # Nothing here has a backward, and autograd's bookkeeping costs a microsecond an operator.
        with skip_autograd_dispatch():
            return self._output_spec.unflatten(forward(*inputs))

    def run_and_compare(self, inputs: Sequence[Tensor], expected: Any) -> Any:
        """Return the output, or raise MismatchError if it differs from the unfused `expected`."""
        output = self.run(inputs)
        require_match(OutputSpec(expected).occurrences, OutputSpec(output).occurrences)
        return output


def _bind_forward_to_namespace(module: GraphModule) -> Callable[..., Any]:
    """Bypass Module.__getattr__, whose 0.5 microseconds per weight matter on short inputs."""
    names = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
    attributes = SimpleNamespace(**{name: getattr(module, name) for name in names})
    return MethodType(type(module).forward, attributes)
