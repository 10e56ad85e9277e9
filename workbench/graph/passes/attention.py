"""Fuses attention, so that it reads heads directly from the outputs of the projections."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from workbench.core.activation import IDENTITY
from workbench.graph.nodes import (
    aten,
    get_arguments,
    get_fake_value,
    get_other_operand,
    get_sole_user,
    has_strides,
    is_always_equal,
    is_call_to,
    is_float32,
    is_never_mutated,
    is_row_major,
    iter_view_bases,
)
from workbench.graph.ops.attention import Attention, HeadLayout, SelfAttention
from workbench.graph.ops.linear import Dense, Linear, NormPosition, Project
from workbench.graph.rewriter import GraphRewriter


def _parse_scores(scores: Any) -> tuple[Any, float, list[Node]]:
    """Parse `q @ k * scale + addends`, outermost op first, into (matmul, scale, addends)."""
    scale, addends = 1.0, []
    while len(scores.users) == 1 and is_call_to(scores, aten.add, aten.mul, aten.div):
        inner, operand = scores.args[0], get_other_operand(scores, scores.args[0])
        if is_call_to(scores, aten.add) and scale == 1 and is_float32(operand):
            addends.append(operand)
        elif (
            not is_call_to(scores, aten.add)
            and type(operand) in (int, float)
            and operand
            and not scores.kwargs
        ):
            scale *= operand if is_call_to(scores, aten.mul) else 1 / operand
        else:
            break
        if not (
            is_float32(inner)
            and is_always_equal(get_fake_value(inner).shape, get_fake_value(scores).shape)
        ):
            break
        scores = inner
    return scores, scale, addends


def canonicalize_attention(rewriter: GraphRewriter) -> None:
    """Rewrite `softmax(q @ k * scale + mask) @ v` as scaled_dot_product_attention."""
    for softmax in rewriter.iter_calls(aten.softmax):
        end = get_sole_user(softmax, aten.matmul)
        if not (end and end.args[0] is softmax and softmax.args[1] in (-1, 3)):
            continue
        matmul, scale, addends = _parse_scores(softmax.args[0])
        if not (is_call_to(matmul, aten.matmul) and len(matmul.users) == 1):
            continue
        q, k, v = tensors = (*matmul.args, end.args[1])
        if not (
            all(is_float32(tensor, 4) for tensor in (*tensors, softmax))
            and is_never_mutated(*tensors, *addends)
        ):
            continue
        if not all(
            is_always_equal(get_fake_value(q).shape[:2], get_fake_value(tensor).shape[:2])
            for tensor in (k, v)
        ):
            continue
        mask = addends[0] if addends else None
        for addend in addends[1:]:
            mask = rewriter.insert_call(end, aten.add.Tensor, mask, addend)
        k = rewriter.insert_call(end, aten.transpose.int, k, 2, 3)
        op = aten.scaled_dot_product_attention.default
        rewriter.replace_node(end, rewriter.insert_call(end, op, q, k, v, mask, scale=scale))


def _find_head_column(heads: Node, source: Node) -> int | None:
    """Return the first column of `heads` in the [batch, positions, width] `source`, or None."""
    x, matrix = get_fake_value(heads), get_fake_value(source)
    if not (is_float32(source, 3) and is_row_major(matrix)):
        return None
    batch_size, length, width = matrix.shape
    column = x.storage_offset() - matrix.storage_offset()
    is_in_bounds = (
        type(column) is type(width) is int and 0 <= column <= width - x.shape[1] * x.shape[3]
    )
    if is_in_bounds and is_always_equal((x.shape[0], x.shape[2]), (batch_size, length)):
        return column if has_strides(x, (length * width, x.shape[3], width, 1)) else None
    return None


def find_unsplit_source(heads: Node) -> tuple[Node, int]:
    """Return the outermost view base that `heads` are columns of, and their first column."""
    for source in reversed(list(iter_view_bases(heads))):
        if (column := _find_head_column(heads, source)) is not None:
            return source, column
    return heads, 0


def _get_unrepeated_heads(heads: Node) -> Node:
    """Return the key or value heads before their repetition for grouped-query attention."""
    expanded: Any = heads.args[0] if is_call_to(heads, aten.reshape) else None
    if not (is_call_to(expanded, aten.expand) and is_float32(expanded, 5)):
        return heads
    batch_size, head_count, group_size, length, head_size = get_fake_value(expanded).shape
    if is_always_equal(
        get_fake_value(heads).shape, (batch_size, head_count * group_size, length, head_size)
    ):
        for source in iter_view_bases(expanded):
            x, strides = get_fake_value(source), get_fake_value(expanded).stride()
            if (
                is_always_equal(
                    (*x.shape, strides[2]), (batch_size, head_count, length, head_size, 0)
                )
                and has_strides(x, (*strides[:2], *strides[3:]))
                and is_always_equal(
                    [x.storage_offset()], [get_fake_value(expanded).storage_offset()]
                )
                and is_never_mutated(source)
            ):
                return source
    return heads


def _iter_views(node: Node) -> Iterator[Node]:
    for user in list(node.users):
        if next(iter_view_bases(user), None) is node:
            yield user
            yield from _iter_views(user)


def _is_supported_attention(arguments: dict[str, Any]) -> bool:
    q, k, v, mask = tensors = [arguments[name] for name in ("query", "key", "value", "attn_mask")]
    if not (all(is_float32(tensor, 4) for tensor in (q, k, v)) and is_never_mutated(*tensors)):
        return False
    q, k, v = (get_fake_value(tensor).shape for tensor in (q, k, v))
    if arguments["dropout_p"] != 0 or any(
        isinstance(arguments[name], Node) for name in ("scale", "is_causal")
    ):
        return False
    if not all(type(size) is int and size for size in (q[1], k[1], q[3], v[3])):
        return False
    if mask is not None:
        has_supported_dtype = is_float32(mask) or get_fake_value(mask).dtype == torch.bool
        if not (has_supported_dtype and is_always_equal(get_fake_value(mask).shape[-1:], [k[2]])):
            return False
    return (
        is_always_equal((q[0], q[0], k[1]), (k[0], v[0], v[1]))
        and q[1] % k[1] == 0
        and not is_always_equal([k[2]], [0])
    )


def fuse_attention(rewriter: GraphRewriter) -> None:
    for node in rewriter.iter_calls(aten.scaled_dot_product_attention):
        if not (
            _is_supported_attention(arguments := get_arguments(node)) and is_never_mutated(node)
        ):
            continue
        q, k, v = (arguments[name] for name in ("query", "key", "value"))
        if is_always_equal(
            *(get_fake_value(_get_unrepeated_heads(operand)).shape[:2] for operand in (k, v))
        ):
            k, v = _get_unrepeated_heads(k), _get_unrepeated_heads(v)
        head_count, head_size = get_fake_value(q).shape[1], get_fake_value(q).shape[3]
        tensors, columns = zip(*map(find_unsplit_source, (q, k, v)), strict=True)
        layout = HeadLayout(
            head_count, get_fake_value(k).shape[1], head_size, get_fake_value(v).shape[3], *columns
        )
        scale = head_size**-0.5 if arguments["scale"] is None else float(arguments["scale"])
        query, key, value = tensors
        call = Attention(
            query, key, value, arguments["attn_mask"], layout, scale, arguments["is_causal"]
        )
        fused = rewriter.insert_op(node, call)
        merged_views = [
            view
            for view in _iter_views(node)
            if _find_head_column(node, view) == 0
            and get_fake_value(view).shape[2] == layout.output_width
        ]
        for view in merged_views:
            if view.users:
                rewriter.replace_node(view, fused)
        if node.users:
            split = rewriter.insert_call(
                node, aten.unflatten.int, fused, 2, [head_count, layout.value_size]
            )
            rewriter.replace_node(node, rewriter.insert_call(node, aten.transpose.int, split, 1, 2))


def _match_projections(attention: Attention) -> tuple[Project, list[int]] | None:
    """Return the projections that only `attention` uses, and the first column of each operand."""
    query, key, value = operands = attention.query, attention.key, attention.value
    if any(len(operand.users) > 1 for operand in operands):
        return None
    if query is key is value:
        if (linear := Linear.match(query)) and is_never_mutated(linear.x):
            return Project(linear.x, [linear.packed], [linear.out_channels]), [0, 0, 0]
        dense = Dense.match(query)
        if dense and dense.up and dense.norm_position == NormPosition.BEFORE:
            if dense.gate or dense.down or dense.residual or dense.activation != IDENTITY:
                return None
            return Project(dense.x, [dense.up], [dense.out_channels], dense.norm), [0, 0, 0]
    source = query.args[0] if query.target is operator.getitem else None
    if source and (project := Project.match(source)) and set(source.users) == set(operands):
        return project, [sum(project.out_channels[: operand.args[1]]) for operand in operands]
    return None


def join_projections(rewriter: GraphRewriter) -> None:
    """Fuse the query, key and value projections into attention, if it is their only user."""
    for node in rewriter.iter_calls(Attention.get_op()):
        attention = Attention.from_node(node)
        if not all(is_float32(x, 3) for x in (attention.query, attention.key, attention.value)):
            continue
        if match := _match_projections(attention):
            (project, start_columns), layout = match, attention.layout
            layout = layout.with_columns(*map(operator.add, layout.columns, start_columns))
            scale, is_causal = attention.scale, attention.is_causal
            call = SelfAttention(
                project.x, project.packed, project.norm, attention.mask, layout, scale, is_causal
            )
            rewriter.replace_with_op(node, call)
