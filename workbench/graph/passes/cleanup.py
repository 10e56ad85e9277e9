"""Removes no-ops from a traced graph, and replaces in-place ops with functional ones."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from workbench.core.torch_internals import get_overload_name
from workbench.graph.nodes import (
    aten,
    get_arguments,
    get_fake_value,
    get_mutated_inputs,
    get_storage_id,
    has_side_effects,
    has_strides,
    is_always_equal,
    is_call_to,
    is_never_mutated,
    iter_view_bases,
    mark_mutated,
)
from workbench.graph.passes.sizes import read_sizes_from_inputs, specialize_size_arguments
from workbench.graph.rewriter import GraphRewriter

FUNCTIONALIZABLE_OPS = {
    *("add", "sub", "mul", "div", "clamp", "masked_fill", "relu", "relu6", "leaky_relu"),
    *("hardtanh", "hardswish", "hardsigmoid", "silu", "sigmoid", "tanh"),
}
IDENTITY_ELEMENTS: dict[Any, int] = {aten.add.Tensor: 0, aten.mul.Tensor: 1}
STRIDE_DEPENDENT_OPS = (
    aten.as_strided,
    aten.sym_stride,
    aten.view_as_complex,
    aten.sym_storage_offset,
)


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    extents = [[*tensor.shape, tensor.storage_offset()] for tensor in (a, b)]
    return a.dtype == b.dtype and is_always_equal(*extents) and has_strides(a, b.stride())


def remove_identity_views(rewriter: GraphRewriter) -> None:
    """Remove casts to the same dtype, and sequences of views that cancel out."""
    for node in list(rewriter.graph.nodes):
        if is_call_to(node, aten.detach_):
            equivalents: Any = [node.args[0]]
        else:
            equivalents = [
                base
                for base in iter_view_bases(node)
                if _is_same_view(get_fake_value(base), get_fake_value(node))
            ]
        if equivalents:
            rewriter.replace_node(node, equivalents[-1])


def _get_functional_op(node: Node) -> Any:
    op: Any = node.target
    name = op.overloadpacket.__name__.removesuffix("_")
    return (
        getattr(getattr(aten, name), get_overload_name(op), None)
        if name in FUNCTIONALIZABLE_OPS
        else None
    )


def _functionalize_mutations(rewriter: GraphRewriter) -> None:
    """Rewrite `x += y` as `x + y` if x is an intermediate whose mutation no other node observes."""
    order = {node: index for index, node in enumerate(rewriter.graph.nodes)}
    writers = defaultdict(list)
    for node in order:
        for target in get_mutated_inputs(node):
            writers[get_storage_id(target)].append(node)

    def can_functionalize(writer: Node, earlier_writers: list[Node]) -> bool:
        target: Any = writer.args[0]
        is_new_tensor = (
            target.op == "call_function"
            and not get_mutated_inputs(target)
            and not any(iter_view_bases(target))
        )
        other_users = [user for user in target.users if user is not writer]
        operands = [
            get_fake_value(operand)
            for operand in writer.all_input_nodes
            if isinstance(get_fake_value(operand), Tensor)
        ]
        return (
            (
                target is earlier_writers[-1]
                if earlier_writers
                else is_new_tensor and "getitem" not in target.name
            )
            and _get_functional_op(writer) is not None
            and all(
                operand.dtype in (get_fake_value(target).dtype, torch.bool) for operand in operands
            )
            and all(order[user] < order[writer] and not _may_alias(user) for user in other_users)
        )

    mutated_storage_ids = set()
    for storage_id, storage_writers in writers.items():
        if all(
            can_functionalize(writer, storage_writers[:index])
            for index, writer in enumerate(storage_writers)
        ):
            for writer in storage_writers:
                writer.target = _get_functional_op(writer)
                writer.meta["is_functionalized"] = True
        else:
            mutated_storage_ids.add(storage_id)
    for node in order:
        mark_mutated(node, get_storage_id(node) in mutated_storage_ids)
    rewriter.must_keep_layouts = bool(mutated_storage_ids) or any(map(_depends_on_strides, order))


def _depends_on_strides(node: Node) -> bool:
    """Ignore reads of inputs and weights, whose strides fusion never changes."""
    reads_strides = is_call_to(node, *STRIDE_DEPENDENT_OPS) or node.target is aten.view.dtype
    return reads_strides and node.all_input_nodes[0].op == "call_function"


def _may_alias(node: Node) -> bool:
    if isinstance(get_fake_value(node), list | tuple):
        return True
    return get_storage_id(node) is not None and any(
        get_storage_id(node) == get_storage_id(operand) for operand in node.all_input_nodes
    )


def _get_copy_source(node: Node) -> Any:
    """Return the input that `node` copies unchanged, or None."""
    if is_call_to(node, aten.cat):
        parts: Any = node.args[0]
        parts = [part for part in parts if not is_always_equal(get_fake_value(part).shape, [0])]
        return parts[0] if len(parts) == 1 else None
    if is_call_to(node, aten.pad, aten.constant_pad_nd):
        return node.args[0] if all(size == 0 for size in get_arguments(node)["pad"]) else None
    identity_element = IDENTITY_ELEMENTS.get(node.target)
    if (
        identity_element is not None
        and type(node.args[1]) in (int, float)
        and node.args[1] == identity_element
    ):
        return get_arguments(node)["self"]
    return None


def _remove_copies(rewriter: GraphRewriter) -> None:
    output_storage_ids = {
        get_storage_id(output) for output in rewriter.graph.output_node().all_input_nodes
    }
    for node in rewriter.iter_calls(aten.cat, aten.add, aten.mul, aten.pad, aten.constant_pad_nd):
        source = _get_copy_source(node)
        if (
            source
            and is_never_mutated(node, source)
            and get_storage_id(node) not in output_storage_ids
            and get_fake_value(source).dtype == get_fake_value(node).dtype
        ):
            rewriter.replace_node(node, source)


def simplify_graph(rewriter: GraphRewriter) -> None:
    graph = rewriter.graph
    first_call = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    for weight in graph.find_nodes(op="get_attr"):
        first_call.prepend(weight)  # so that a fused op can be inserted at any position
    remove_identity_views(rewriter)
    specialize_size_arguments(rewriter)
    read_sizes_from_inputs(rewriter)
    graph.eliminate_dead_code(has_side_effects)
    _functionalize_mutations(rewriter)
    _remove_copies(rewriter)
