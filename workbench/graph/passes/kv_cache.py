"""Fuses RoPE and the KV cache update into attention."""

from typing import Any

from torch.fx import Node

from workbench.graph.nodes import (
    aten,
    get_fake_value,
    has_strides,
    is_always_equal,
    is_call_to,
    is_float32,
    is_never_mutated,
    iter_view_bases,
)
from workbench.graph.ops.attention import Attention
from workbench.graph.ops.kv_cache import (
    KV_CACHE_ALIGNMENT,
    CachedAttention,
    RopeTables,
    UpdateKvCache,
)
from workbench.graph.passes.attention import find_unsplit_source
from workbench.graph.rewriter import GraphRewriter


def _is_column_slice(view: Any, base: Node, start: int, stop: int) -> bool:
    """Return whether `view` is `base[..., start:stop]`."""
    if not is_float32(view, 4) or base not in iter_view_bases(view):
        return False
    x, base_value = get_fake_value(view), get_fake_value(base)
    expected = *base_value.shape[:3], stop - start, base_value.storage_offset() + start
    return is_always_equal((*x.shape, x.storage_offset()), expected) and has_strides(
        x, base_value.stride()
    )


def _get_cat_operands(node: Any) -> list[Any]:
    """Return the two operands of a cat along the last axis, or `[None, None]`."""
    is_match = (
        is_call_to(node, aten.cat) and node.args[1:] in ((-1,), (3,)) and len(node.args[0]) == 2
    )
    return node.args[0] if is_match else [None, None]


def _get_rope_table(node: Any, x: Node) -> Node | None:
    """Return the [batch or 1, positions, width] table that `node` broadcasts over the heads."""
    if not (is_call_to(node, aten.unsqueeze) and node.args[1] == 1 and is_float32(node.args[0], 3)):
        return None
    return (
        node.args[0]
        if is_always_equal(get_fake_value(node).shape[2:], get_fake_value(x).shape[2:])
        else None
    )


def _match_rope(node: Any) -> tuple[Node, Node | None, Node | None]:
    """Parse `x * cos + cat(-x[half:], x[:half]) * sin` into (x, cos, sin).

    RoPE may cover all columns or only the first ones. Without it, return `(node, None, None)`.
    """
    no_match = node, None, None
    rotary_part, passthrough_part = _get_cat_operands(node)
    if rotary_part is not None:
        x, *tables = _match_rope(rotary_part)
        rotary_width, head_size = get_fake_value(x).shape[3], get_fake_value(node).shape[3]
        for base in iter_view_bases(x) if tables[0] else ():
            has_same_shape = is_float32(base, 4) and is_always_equal(
                get_fake_value(base).shape, get_fake_value(node).shape
            )
            if (
                has_same_shape
                and _is_column_slice(x, base, 0, rotary_width)
                and _is_column_slice(passthrough_part, base, rotary_width, head_size)
            ):
                return base, tables[0], tables[1]
        return no_match
    if (
        not is_call_to(node, aten.add)
        or node.kwargs
        or not all(is_call_to(term, aten.mul) for term in node.args)
    ):
        return no_match
    (x, cos), (rotated, sin) = (term.args for term in node.args)
    negated, first_half = _get_cat_operands(rotated)
    if not (
        is_float32(x, 4) and is_call_to(negated, aten.neg) and is_never_mutated(x, cos, sin, node)
    ):
        return no_match
    head_size, cos, sin = (
        get_fake_value(x).shape[3],
        _get_rope_table(cos, x),
        _get_rope_table(sin, x),
    )
    has_swapped_halves = _is_column_slice(first_half, x, 0, head_size // 2) and _is_column_slice(
        negated.args[0], x, head_size // 2, head_size
    )
    return (x, cos, sin) if has_swapped_halves and cos and sin and head_size % 2 == 0 else no_match


def fuse_kv_caches(rewriter: GraphRewriter) -> None:
    for node in rewriter.iter_calls(Attention.get_op()):
        attention = Attention.from_node(node)
        key_update, value_update = map(UpdateKvCache.match, (attention.key, attention.value))
        if not (key_update and value_update) or attention.is_causal:
            continue
        is_sole_reader = len(attention.key.users) == len(attention.value.users) == 1
        if not is_sole_reader or attention.layout.value_size % KV_CACHE_ALIGNMENT:
            continue
        query, key, value = attention.query, key_update.new_states, value_update.new_states
        lengths = [get_fake_value(query).shape[-2]], [get_fake_value(key).shape[2]]
        if not (is_never_mutated(key, value) and is_always_equal(*lengths)):
            continue
        (unrotated_query, *query_rope), (unrotated_key, *key_rope) = (
            _match_rope(query),
            _match_rope(key),
        )
        rope, query_column = RopeTables(), attention.layout.query_column
        if query_rope == key_rope:
            query, key, rope = unrotated_query, unrotated_key, RopeTables(*query_rope)
        if is_float32(query, 4):
            query, query_column = find_unsplit_source(query)
        (key, key_column), (value, value_column) = map(find_unsplit_source, (key, value))
        call = CachedAttention(
            query,
            key,
            value,
            rope,
            key_update.kv_cache,
            key_update.attention_mask,
            [key_update.cache_offset, value_update.cache_offset],
            attention.mask,
            attention.layout.with_columns(query_column, key_column, value_column),
            attention.scale,
        )
        rewriter.replace_with_op(node, call)
