"""Rewrites the operations around a convolution into the canonical form that fusion matches."""

from dataclasses import replace
from typing import Any

from torch.fx import Node, map_arg

from workbench.core.window import Window
from workbench.graph.nodes import (
    aten,
    get_arguments,
    get_fake_value,
    get_sole_user,
    is_always_equal,
    is_call_to,
    is_float32,
    is_never_mutated,
    iter_view_bases,
)
from workbench.graph.ops.images import Conv, Overlap
from workbench.graph.passes.activations import POINTWISE_OPS
from workbench.graph.passes.cleanup import remove_identity_views
from workbench.graph.rewriter import GraphRewriter

VIEW_OPS = aten.squeeze, aten.flatten, aten.transpose, aten.permute


def _fold_padding(rewriter: GraphRewriter) -> None:
    """Fold constant zero padding into the padding of the convolution that follows it."""
    for conv in rewriter.iter_calls(Conv.get_op()):
        x: Any = conv.args[0]
        is_1d = is_call_to(x, aten.unsqueeze) and x.args[1] == 2
        pad = x.args[0] if is_1d else x
        if not is_call_to(pad, aten.pad, aten.constant_pad_nd):
            continue
        arguments = get_arguments(pad)
        source, pad_sizes = arguments["self"], arguments["pad"]
        is_zero_padding = arguments.get("mode", "constant") == "constant" and not arguments["value"]
        has_constant_sizes = all(type(size) is int and size >= 0 for size in pad_sizes)
        if not (
            is_zero_padding
            and has_constant_sizes
            and len(pad_sizes) <= (2 if is_1d else 4)
            and is_never_mutated(pad, source)
        ):
            continue
        left, right, top, bottom = list(pad_sizes) + [0] * (4 - len(pad_sizes))
        call = Conv.from_node(conv)
        height, width = call.window
        window = Window(height.add_padding(top, bottom), width.add_padding(left, right))
        unpadded = rewriter.insert_call(conv, x.target, source, 2) if is_1d else source
        conv.args, conv.kwargs = replace(call, x=unpadded, window=window).to_arguments(), {}
        rewriter.remove_node(x)


def _get_commuting_views(node: Node, images: set[Node]) -> list[Node]:
    """Return the operands of `node` if all are the same view of `images` and commute with it."""
    views: Any = node.all_input_nodes
    if is_call_to(node, aten.batch_norm):
        views = views[:1]
        if not (is_call_to(views[0], aten.squeeze) and views[0].args[1:] == (2,)):
            return []
    are_equivalent = all(
        is_call_to(view, *VIEW_OPS)
        and not images.isdisjoint(iter_view_bases(view))
        and (view.target, view.args[1:]) == (views[0].target, views[0].args[1:])
        and is_always_equal(
            get_fake_value(view.args[0]).shape, get_fake_value(views[0].args[0]).shape
        )
        for view in views
    )
    return views if are_equivalent and is_float32(node) and is_never_mutated(node, *views) else []


def _move_ops_before_views(rewriter: GraphRewriter) -> None:
    """Move pointwise ops before views, to fuse them with a 1-D or flattened 2-D convolution."""
    images = set(rewriter.iter_calls(Conv.get_op()))
    for node in rewriter.iter_calls(*POINTWISE_OPS, aten.batch_norm):
        while views := _get_commuting_views(node, images):
            sources: Any = {x: x.args[0] if x in views else x for x in node.all_input_nodes}
            args, kwargs = map_arg((node.args, node.kwargs), sources.get)
            moved_node = rewriter.insert_call(node, node.target, *args, **kwargs)
            rewriter.replace_node(
                node, rewriter.insert_call(node, views[0].target, moved_node, *views[0].args[1:])
            )
            node = moved_node
        if is_float32(node, 4) and not images.isdisjoint(node.all_input_nodes):
            images.add(node)
    remove_identity_views(rewriter)


def _move_relu_before_pooling(rewriter: GraphRewriter) -> None:
    """Swap max pooling and ReLU, which commute, so that ReLU can fuse with the convolution."""
    for pool in rewriter.iter_calls(aten.max_pool2d):
        relu, x = get_sole_user(pool, aten.relu), pool.args[0]
        if relu and isinstance(x, Node) and len(x.users) == 1 and is_never_mutated(pool, relu):
            pool.update_arg(0, rewriter.insert_call(pool, aten.relu.default, x))
            rewriter.replace_node(relu, pool)


def _is_transposed_by_user(node: Node) -> bool:
    return any(
        is_call_to(user, aten.transpose, aten.permute)
        or (is_call_to(user, aten.flatten, aten.squeeze) and _is_transposed_by_user(user))
        for user in node.users
    )


def _choose_layouts(rewriter: GraphRewriter) -> None:
    """Use channels-last output if the model transposes it, or if a later convolution reads it."""
    layers = list(rewriter.iter_calls(Conv.get_op(), Overlap.get_op()))
    for node in () if rewriter.must_keep_layouts else layers:
        if _is_transposed_by_user(node) or (
            is_call_to(node, Overlap.get_op()) and node is not layers[-1]
        ):
            call = Overlap.match(node) or Conv.from_node(node)
            rewriter.replace_with_op(node, replace(call, channels_last=True))


def canonicalize_images(rewriter: GraphRewriter) -> None:
    if any(rewriter.iter_calls(Conv.get_op())):
        _fold_padding(rewriter)
        _move_ops_before_views(rewriter)
        _move_relu_before_pooling(rewriter)
        _choose_layouts(rewriter)
