"""Fuses int8 linear layers with each other and with adjacent float operations."""

import operator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from workbench.core.activation import IDENTITY
from workbench.graph.nodes import (
    aten,
    get_fake_value,
    get_other_operand,
    get_sole_user,
    has_same_shape,
    is_call_to,
    is_float32,
    is_never_mutated,
)
from workbench.graph.ops.linear import Dense, Linear, NormPosition, Project
from workbench.graph.ops.params import Norm
from workbench.graph.passes.activations import match_activation
from workbench.graph.passes.norms import NORM_OPS, match_norm
from workbench.graph.rewriter import GraphRewriter


def _is_residual(addend: Any, node: Node) -> bool:
    return is_float32(addend) and is_never_mutated(addend) and has_same_shape(addend, node)


def _match_exclusive_norm(x: Node, layers: list[Node]) -> Norm | None:
    """Return the norm that `x` is, if only `layers` use it."""
    return match_norm(x) if all(user in layers for user in x.users) else None


def _match_dense_block(up_node: Node) -> tuple[Node, Dense]:
    """Return the largest block that starts at this layer, and the last node that it covers."""
    up, input_layers = Linear.from_node(up_node), [up_node]
    end, activation = match_activation(up_node)
    block = Dense(x=up.x, up=up.packed, out_channels=up.out_channels, activation=activation)
    if gate_mul := get_sole_user(end, aten.mul):
        gate = Linear.match(gate_node := get_other_operand(gate_mul, end))
        is_sibling = gate and gate.x is up.x and gate.out_channels == up.out_channels
        if gate and is_sibling and len(gate_node.users) == 1:
            end, block = gate_mul, replace(block, gate=gate.packed)
            input_layers.append(gate_node)
    down_node = get_sole_user(end, Linear.get_op())
    if down_node and match_activation(down_node)[1] == IDENTITY:
        down = Linear.from_node(down_node)
        end, block = down_node, replace(block, down=down.packed, out_channels=down.out_channels)
    add = get_sole_user(end, aten.add)
    if add and _is_residual(addend := get_other_operand(add, end), end):
        end, block = add, replace(block, residual=addend)
    norm_node = get_sole_user(end, *NORM_OPS)
    if norm := _match_exclusive_norm(up.x, input_layers):
        if block.residual is not up.x:
            block = replace(block, x=up.x.args[0], norm=norm, norm_position=NormPosition.BEFORE)
    elif norm_node and norm_node.args[0] is end and (norm := match_norm(norm_node)):
        end, block = norm_node, replace(block, norm=norm, norm_position=NormPosition.AFTER)
    return end, block


def _fuse_siblings(rewriter: GraphRewriter, x: Any, nodes: list[Node]) -> None:
    layers, norm = list(map(Linear.from_node, nodes)), _match_exclusive_norm(x, nodes)
    source = x.args[0] if norm else x
    if len(layers) > 1:
        packed = [layer.packed for layer in layers]
        project = Project(source, packed, [layer.out_channels for layer in layers], norm)
        outputs = rewriter.insert_op(nodes[0], project)
        for index, node in enumerate(nodes):
            rewriter.replace_node(
                node, rewriter.insert_call(node, operator.getitem, outputs, index)
            )
    elif norm:
        block = Dense(x=source, up=layers[0].packed, out_channels=layers[0].out_channels, norm=norm)
        rewriter.replace_with_op(nodes[0], replace(block, norm_position=NormPosition.BEFORE))


def _fuse_standalone_norm(rewriter: GraphRewriter, node: Any) -> None:
    norm, width = match_norm(node), get_fake_value(node).shape[-1]
    if not norm or type(width) is not int:
        return
    x, residual = node.args[0], None
    if is_call_to(x, aten.add) and len(x.users) == 1:
        first, second = x.args[0], get_other_operand(x, x.args[0])
        if _is_residual(first, x) and _is_residual(second, x):
            x, residual = first, second
    block = Dense(x=x, out_channels=width, residual=residual, norm=norm)
    rewriter.replace_with_op(node, replace(block, norm_position=NormPosition.AFTER))


def fuse_linears(rewriter: GraphRewriter) -> None:
    for node in rewriter.iter_calls(Linear.get_op()):
        if is_never_mutated(Linear.from_node(node).x):
            end, block = _match_dense_block(node)
            if end is not node:
                rewriter.replace_with_op(end, block)
    for node in rewriter.iter_calls(Linear.get_op()):
        x = Linear.from_node(node).x
        siblings = sorted(user for user in x.users if Linear.match(user))
        # The weights of all siblings must exist before the first of them.
        has_weights = all(Linear.from_node(user).packed.op != "call_function" for user in siblings)
        if has_weights and is_never_mutated(x):
            _fuse_siblings(rewriter, x, siblings)
    for node in rewriter.iter_calls(*NORM_OPS):
        _fuse_standalone_norm(rewriter, node)
