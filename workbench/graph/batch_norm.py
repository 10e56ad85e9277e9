"""Finds the batch norm that a convolution can absorb, for both fusion and export.

An export folds it into the weights. Fusion passes it to the kernel, which folds it on each call,
because the tensors are inputs of the graph.
"""

from collections.abc import Callable

from torch import Tensor
from torch.fx import Node

from workbench.graph.nodes import aten, get_arguments, get_sole_user
from workbench.graph.ops.params import BatchNorm


def parse_batch_norm(node: Node) -> BatchNorm | None:
    """Return None unless the aten.batch_norm at `node` is a fixed affine function."""
    arguments = get_arguments(node)
    if arguments["training"] or type(arguments["eps"]) is not float:
        return None
    names = "running_mean", "running_var", "weight", "bias", "eps"
    return BatchNorm(*(arguments[name] for name in names))


def find_batch_norm_after(conv: Node) -> tuple[Node, BatchNorm] | None:
    """Return the batch norm that is the only user of `conv`, with its node."""
    node = get_sole_user(conv, aten.batch_norm)
    return (node, batch_norm) if node and (batch_norm := parse_batch_norm(node)) else None


def compute_scale_and_shift(
    batch_norm: BatchNorm, get_constant: Callable[[Node], Tensor]
) -> tuple[Tensor, Tensor]:
    mean, variance = get_constant(batch_norm.mean), get_constant(batch_norm.variance)  # type: ignore[arg-type]
    weight = 1 if batch_norm.weight is None else get_constant(batch_norm.weight)
    bias = 0 if batch_norm.bias is None else get_constant(batch_norm.bias)
    scale = weight / (variance + batch_norm.epsilon) ** 0.5
    return scale, bias - mean * scale
