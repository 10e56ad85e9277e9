"""Identifies an activation function by evaluating its subgraph on sample points."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.nn import functional

from workbench.core.activation import IDENTITY, Activation
from workbench.core.torch_internals import unset_fake_temporarily
from workbench.graph.nodes import NodePredicate, aten, is_call_to, is_float32

# The reference implementation of each of ACTIVATION_KINDS.
ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor, Activation], Tensor]] = {
    "piecewise-linear": lambda x, a: torch.maximum(x, x * a.slope).clamp(a.min_value, a.max_value),
    "gelu": lambda x, a: functional.gelu(x),
    "gelu-tanh": lambda x, a: functional.gelu(x, approximate="tanh"),
    "swish": lambda x, a: x * (x * a.slope).sigmoid(),
    "sigmoid": lambda x, a: x.sigmoid(),
    "tanh": lambda x, a: x.tanh(),
    "hardswish": lambda x, a: functional.hardswish(x),
    "hardsigmoid": lambda x, a: functional.hardsigmoid(x),
}
QUICK_GELU_SLOPE = 1.702

# All are continuous, so compositions that agree on dense sample points also agree between them.
POINTWISE_OPS = (
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.pow, aten.neg, aten.clamp),
    *(aten.clamp_min, aten.clamp_max, aten.relu, aten.relu6, aten.leaky_relu, aten.hardtanh),
    *(aten.erf, aten.gelu, aten.silu, aten.sigmoid, aten.tanh, aten.hardswish, aten.hardsigmoid),
)
MAX_ACTIVATION_NODE_COUNT = 16
SATURATED_INPUT = 1e3  # beyond this, every activation has reached its asymptote in float64


def _create_sample_points() -> Tensor:
    magnitudes = torch.logspace(-45, 30, 2000, dtype=torch.float64)
    return torch.cat(
        [-magnitudes.flip(0), torch.arange(-320, 321, dtype=torch.float64) / 40, magnitudes]
    )


def _is_activation_match(activation: Activation, x: Tensor, y: Tensor) -> bool:
    """Return whether `activation(x)` equals `y`, allowing for rounded constants in smooth kinds.

    Zero and the asymptotes must match exactly: a later log is sensitive to any clamp or epsilon.
    """
    expected = ACTIVATION_FUNCTIONS[activation.kind](x, activation)
    is_exact = (x == 0) | (x.abs() > SATURATED_INPUT) | (activation.kind == "piecewise-linear")
    return torch.allclose(expected, y, rtol=1e-6, atol=1e-14) and torch.allclose(
        expected[is_exact], y[is_exact], rtol=1e-10, atol=0
    )


def _identify_activation(x: Tensor, y: Tensor) -> Activation | None:
    # Equal outputs at the first or last two sample points indicate a clamp.
    min_value = float(y[0]) if y[0] == y[1] else -math.inf
    max_value = float(y[-1]) if y[-1] == y[-2] else math.inf
    last_negative_index = int(x.where(x < 0, -math.inf).argmax())
    slope = min(max(float(f"{y[last_negative_index] / x[last_negative_index]:.12g}"), 0.0), 1.0)
    candidates = [
        Activation("piecewise-linear", slope, min_value, max_value),
        Activation("swish", QUICK_GELU_SLOPE),
    ]
    for candidate in (*candidates, *map(Activation, ACTIVATION_FUNCTIONS)):
        if _is_activation_match(candidate, x, y):
            return candidate
    return None


def match_activation(start: Node, is_float: NodePredicate = is_float32) -> tuple[Node, Activation]:
    """Return the last node and the parameters of the activation that is the only user of `start`.

    If there is none, return `(start, IDENTITY)`.
    """
    longest_match = start, IDENTITY
    if not start.users or not all(is_call_to(user, *POINTWISE_OPS) for user in start.users):
        return longest_match
    with unset_fake_temporarily(), torch.device("cpu"):
        values = {start: _create_sample_points()}
        while len(values) < MAX_ACTIVATION_NODE_COUNT:
            evaluable_nodes = [
                user
                for node in values
                for user in node.users
                if user not in values
                and is_call_to(user, *POINTWISE_OPS)
                and is_float(user)
                and all(operand in values for operand in user.all_input_nodes)
            ]
            if not evaluable_nodes:
                break
            node = min(evaluable_nodes)
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            is_sole_output = all(
                user in values or user is node for source in values for user in source.users
            )
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            if is_sole_output and (activation := _identify_activation(values[start], values[node])):
                longest_match = node, activation
    return longest_match
