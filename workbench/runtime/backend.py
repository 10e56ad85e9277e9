"""torch.compile(q, backend="workbench"), found through an entry point."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from workbench.core.errors import WorkbenchWarning
from workbench.core.torch_internals import compile_with_inductor
from workbench.graph.fusion import trace_and_fuse
from workbench.graph.nodes import is_never_mutated
from workbench.graph.passes import cuda
from workbench.layers.notices import RangeNotice
from workbench.runtime.fallback import needs_unfused_run, run_with_fallback
from workbench.runtime.verification import MAX_MISMATCH_COUNT, MismatchError, require_match


def compile_graph(
    module: GraphModule, example_inputs: list[Any], mode: str = "default"
) -> Callable[..., Any]:
    """Fuse a Dynamo graph. Its weights are inputs, so the result runs any model of this structure.

    On the cuda engine, Inductor then compiles the remaining ATen ops with `mode`.
    """
    fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    tensors = [fake for fake in fakes if isinstance(fake, Tensor)]
    if not tensors or (torch.is_grad_enabled() and any(fake.requires_grad for fake in tensors)):
        return module.forward  # the fused ops have no backward
    with tensors[0].fake_mode:  # type: ignore[attr-defined]
        fused = trace_and_fuse(module.forward, fakes, may_guard=True, may_rerun=True)
    if not cuda.has_cuda_ops(fused.graph):
        return _VerifiedGraph(fused, module).run
    _replace_graph_body(module, fused)
    return compile_with_inductor(module, example_inputs, mode)


class _VerifiedGraph:
    """Runs the fused graph once a call has shown that it matches the unfused one."""

    def __init__(self, fused: GraphModule, unfused: GraphModule) -> None:
        self._fused, self._unfused = fused, unfused
        self._is_mutated = [
            not is_never_mutated(x) for x in fused.graph.find_nodes(op="placeholder")
        ]
        self._is_verified, self._mismatch_count = False, 0
        self._range_notice = RangeNotice()

    def run(self, *inputs: Any) -> Any:
        run_fused, run_unfused = (partial(x.forward, *inputs) for x in (self._fused, self._unfused))
        if not self._is_verified:
            may_retry = self._mismatch_count < MAX_MISMATCH_COUNT
            return self._run_first_call(inputs) if may_retry else run_unfused()
        if any(self._is_mutated):
            return run_fused()
        return run_with_fallback(run_fused, run_unfused, self._range_notice.show)

    def _run_first_call(self, inputs: Sequence[Any]) -> Any:
        """Verify the fused graph against the unfused one. Only the unfused run has side effects."""
        pairs = zip(inputs, self._is_mutated, strict=True)
        copies = [x.clone() if is_mutated else x for x, is_mutated in pairs]
        try:
            with torch.random.fork_rng(devices=[]):
                actual = self._fused.forward(*copies)
        except (ValueError, RuntimeError) as error:
            if not needs_unfused_run(error):
                raise
            return self._unfused.forward(*inputs)  # the next call verifies the graph
        expected = self._unfused.forward(*inputs)
        try:
            require_match(expected, actual)
        except MismatchError as error:
            self._mismatch_count += 1
            if self._mismatch_count == 1:
                message = f"The workbench backend runs this call unfused, since {error}."
                warnings.warn(message, WorkbenchWarning, stacklevel=1)
            return expected
        self._is_verified = True
        return expected if any(self._is_mutated) else actual


def _replace_graph_body(module: GraphModule, fused: GraphModule) -> None:
    """Replace all nodes of `module` except its placeholders with those of `fused`.

    Dynamo's placeholders mark the weights as static, so that a CUDA graph does not copy them.
    """
    graph = module.graph
    for node in reversed(graph.nodes):
        if node.op != "placeholder":
            graph.erase_node(node)
    for node in fused.graph.find_nodes(op="get_attr"):
        setattr(module, node.target, getattr(fused, node.target))
    inputs = (source_graph.find_nodes(op="placeholder") for source_graph in (fused.graph, graph))
    copies: dict[Node, Node] = dict(zip(*inputs, strict=True))
    graph.output(graph.graph_copy(fused.graph, copies))
    module.recompile()
