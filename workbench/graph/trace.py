"""One fused graph of a model, with the input shapes that it accepts."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from workbench.core.model_state import STATE_CHANGE_REASON
from workbench.core.modules import copy_with_shared_tensors
from workbench.core.torch_internals import FakeTensorMode
from workbench.engines.shapes import get_memory_format
from workbench.graph.fusion import trace_and_fuse
from workbench.graph.nodes import is_never_mutated, iter_compute_ops
from workbench.graph.output_spec import OutputSpec
from workbench.graph.purity import require_purity

FUSED_NAMESPACES = "workbench", "workbench_cuda"


class Trace:
    """Traces `call_model(model, inputs)` with symbolic sizes, and runs the fusion passes on it."""

    def __init__(
        self,
        model: nn.Module,
        call_model: Callable[[nn.Module, Sequence[Tensor]], Any],
        inputs: Sequence[Tensor],
        may_guard: bool,
    ) -> None:
        # Sizes that are equal by chance must not share a symbol.
        self._shape_env = ShapeEnv(duck_shape=False, allow_scalar_outputs=False)
        mode = FakeTensorMode(
            shape_env=self._shape_env, allow_non_fake_inputs=True, static_shapes=True
        )
        fakes = [mode.from_tensor(_create_placeholder(x), static_shapes=False) for x in inputs]
        model_copy = copy_with_shared_tensors(model)  # so that no fake tensor stays in the model

        def call_with_flat_output(*tensors: Tensor) -> list[Any]:
            with require_purity(model_copy):
                output = call_model(model_copy, tensors)
            self.output_spec = OutputSpec(output)
            return self.output_spec.leaves

        with mode:
            self.module = trace_and_fuse(call_with_flat_output, fakes, may_guard, may_guard)
        self.output_spec.release_tensors()
        if not is_never_mutated(*self.module.graph.find_nodes(op="placeholder")):
            raise RuntimeError("it changes its input in place")
        if not is_never_mutated(*self.module.graph.find_nodes(op="get_attr")):
            raise RuntimeError(STATE_CHANGE_REASON)
        guards = self._shape_env.produce_guards_expression(fakes, ignore_static=False)
        self._guards: Any = compile(guards or "True", "<guards>", "eval")

    def accepts_inputs(self, inputs: Sequence[Tensor]) -> bool:
        placeholders = [_create_placeholder(x, "meta") for x in inputs]
        return self._shape_env.evaluate_guards_expression(self._guards, placeholders)

    def count_ops(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return the counts by name of the operators in FUSED_NAMESPACES, and of all others."""
        fused_counts, other_counts = Counter[str](), Counter[str]()
        for namespace, name in iter_compute_ops(self.module.graph):
            (fused_counts if namespace in FUSED_NAMESPACES else other_counts)[name] += 1
        return dict(fused_counts.most_common()), dict(other_counts.most_common())


def _create_placeholder(x: Tensor, device: str | None = None) -> Tensor:
    memory_format = get_memory_format(channels_last=not x.is_contiguous())
    return torch.empty(
        x.shape, dtype=x.dtype, device=device or x.device, memory_format=memory_format
    )
