"""The fusion passes in order, which wb.fuse and the torch.compile backend both run."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from workbench.engines.cpu import library
from workbench.graph.nodes import (
    aten,
    get_fake_value,
    get_memory_order,
    has_side_effects,
    is_never_mutated,
    is_row_major,
)
from workbench.graph.passes import attention, cleanup, cuda, images, kv_cache, linears, norms
from workbench.graph.rewriter import GraphRewriter

RESHAPES = {aten.view.default: aten.reshape.default, aten.view_as.default: aten.reshape_as.default}
DROPOUTS = functional.dropout, functional.dropout1d, functional.dropout2d, functional.alpha_dropout


def _run_passes(rewriter: GraphRewriter, may_rerun: bool) -> None:
    output = rewriter.graph.output_node()
    original_values = [get_fake_value(node) for node in cast(Any, output.args[0])]
    cleanup.simplify_graph(rewriter)
    if cuda.has_cuda_ops(rewriter.graph):
        cuda.fuse_cuda_ops(rewriter)
    elif library.OPS is not None:
        norms.canonicalize_rms_norms(rewriter)
        attention.canonicalize_attention(rewriter)
        attention.fuse_attention(rewriter)
        kv_cache.fuse_kv_caches(rewriter)
        linears.fuse_linears(rewriter)
        attention.join_projections(rewriter)
        images.fuse_images(rewriter, may_rerun and _is_repeatable(rewriter.graph))
    if not rewriter.has_changed_layouts:
        return
    # Some strides have changed, so a view may need a copy and outputs need their original layouts.
    for node in rewriter.graph.nodes:
        node.target = RESHAPES.get(node.target, node.target)
    results: Any = output.args[0]
    output.args = (
        tuple(
            rewriter.convert_to_layout(original_value, node, output)
            if _has_dense_layout(original_value)
            else node
            for original_value, node in zip(original_values, results, strict=True)
        ),
    )


def _is_repeatable(graph: Graph) -> bool:
    """Return whether `graph` mutates no input, so that a failed run can be repeated."""
    return is_never_mutated(*graph.find_nodes(op="placeholder"))


def _has_dense_layout(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() > 1 and is_row_major(x.permute(get_memory_order(x)))


class _PreserveAliases(TorchFunctionMode):
    """Stops the tracer from copying for eval-mode dropout and from losing the `.data` alias."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in DROPOUTS and (not kwargs["training"] or kwargs["p"] == 0):
            return args[0]
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__get__":
            return args[0].detach()
        return func(*args, **kwargs)


def trace_and_fuse(
    function: Callable[..., Sequence[Any]], fakes: Sequence[Any], may_guard: bool, may_rerun: bool
) -> GraphModule:
    """Trace `function`, which takes and returns flat sequences, and run the fusion passes.

    Call this in the fake mode of `fakes`. With `may_guard`, the result may accept fewer shapes than
    `function`; the guards of that mode say which. With `may_rerun`, a result that mutates no input
    may raise an error for which `needs_unfused_run` is true. The caller then runs `function`.
    """

    def call_function(*args: Any) -> tuple[Any, ...]:
        with _PreserveAliases():
            return tuple(function(*args))

    with torch.no_grad():
        # Before dispatch, attention and the norms are still one op each.
        module = make_fx(call_function, pre_dispatch=True)(*fakes)
        _run_passes(GraphRewriter(module.graph, may_guard), may_rerun)
    module.graph.eliminate_dead_code(has_side_effects)
    module.graph.lint()
    module.recompile()
    return module
