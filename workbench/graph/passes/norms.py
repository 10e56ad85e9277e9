"""Layer norm and RMS norm over the last axis."""

from typing import Any

import torch
from torch.fx import Node

from workbench.graph.nodes import (
    NodePredicate,
    aten,
    get_arguments,
    get_fake_value,
    get_other_operand,
    get_sole_user,
    is_always_equal,
    is_call_to,
    is_float32,
    is_never_mutated,
)
from workbench.graph.ops.params import Norm
from workbench.graph.rewriter import GraphRewriter

NORM_OPS = aten.layer_norm, aten.rms_norm


def match_norm(node: Any, is_float: NodePredicate = is_float32) -> Norm | None:
    if not is_call_to(node, *NORM_OPS):
        return None
    arguments = get_arguments(node)
    tensors = [
        tensor
        for tensor in (arguments["input"], arguments["weight"], arguments.get("bias"))
        if tensor
    ]
    epsilon = torch.finfo(torch.float32).eps if arguments["eps"] is None else arguments["eps"]
    if len(arguments["normalized_shape"]) != 1 or isinstance(epsilon, Node):
        return None
    if not (all(map(is_float, tensors)) and is_never_mutated(*tensors)):
        return None
    return Norm(
        arguments["weight"], arguments.get("bias"), epsilon, is_call_to(node, aten.layer_norm)
    )


def _get_squared_operand(node: Any) -> Any:
    if is_call_to(node, aten.square) or (is_call_to(node, aten.pow) and node.args[1] == 2):
        return node.args[0]
    return node.args[0] if is_call_to(node, aten.mul) and node.args[0] is node.args[1] else None


def canonicalize_rms_norms(rewriter: GraphRewriter, is_float: NodePredicate = is_float32) -> None:
    """Rewrite `x * rsqrt(mean(x ** 2) + epsilon) * weight` as aten.rms_norm."""
    for mean in rewriter.iter_calls(aten.mean):
        arguments, x = get_arguments(mean), _get_squared_operand(mean.args[0])
        if not (is_float(x) and is_never_mutated(x) and arguments.get("keepdim")):
            continue
        if list(arguments["dim"] or ()) not in ([-1], [get_fake_value(x).dim() - 1]):
            continue
        add = get_sole_user(mean, aten.add)
        rsqrt = add and get_sole_user(add, aten.rsqrt)
        end = rsqrt and get_sole_user(rsqrt, aten.mul)
        if not (add and rsqrt and end and get_other_operand(end, rsqrt) is x):
            continue
        epsilon, width, weight = get_other_operand(add, mean), get_fake_value(x).shape[-1], None
        if type(epsilon) is not float or type(width) is not int:
            continue
        if weight_mul := get_sole_user(end, aten.mul):
            factor = get_other_operand(weight_mul, end)
            has_same_dtype = (
                is_float(factor) and get_fake_value(factor).dtype == get_fake_value(x).dtype
            )
            if has_same_dtype and is_always_equal(get_fake_value(factor).shape, [width]):
                end, weight = weight_mul, factor
        rewriter.replace_node(
            end, rewriter.insert_call(end, aten.rms_norm.default, x, [width], weight, epsilon)
        )
