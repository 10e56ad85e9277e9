"""Rewrites shape arithmetic that would otherwise prevent fusion."""

import operator
from functools import reduce
from typing import Any, NamedTuple

import sympy
from torch import SymInt, Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_and

from workbench.core.torch_internals import get_floor_division_type
from workbench.graph.nodes import aten, get_arguments, get_fake_value, get_size_hint
from workbench.graph.rewriter import GraphRewriter

SYMPY_OPERATORS = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    get_floor_division_type(): operator.floordiv,
}
# For these factors, torch's float index arithmetic selects the same pixel as integer division.
EXACT_UPSAMPLING_FACTORS = (1, 2, 3, 4, 8)


def _find_symbol_sources(rewriter: GraphRewriter) -> dict[Any, tuple[Any, ...]]:
    """Map each size symbol to `(placeholder,)` for a SymInt input, or to `(placeholder, axis)`."""
    sources: dict[Any, tuple[Any, ...]] = {}
    for node in rewriter.graph.find_nodes(op="placeholder"):
        if isinstance(x := get_fake_value(node), SymInt):
            sources[x.node.expr] = (node,)
        for axis, size in enumerate(x.shape if isinstance(x, Tensor) else ()):
            if isinstance(size, SymInt):
                sources.setdefault(size.node.expr, (node, axis))
    return sources


def read_sizes_from_inputs(rewriter: GraphRewriter) -> None:
    """Compute sizes from graph inputs, since a size query on an intermediate blocks its fusion."""
    symbol_sources = _find_symbol_sources(rewriter)

    def insert_expression(size: Any, before: Node) -> Any:
        if size.is_Integer:
            return int(size)
        if size.is_Symbol:
            source, *axis = symbol_sources[size]
            return (
                rewriter.insert_call(before, aten.sym_size.int, source, *axis) if axis else source
            )
        op, operands = (
            SYMPY_OPERATORS[size.func],
            [insert_expression(term, before) for term in size.args],
        )
        return reduce(lambda a, b: rewriter.insert_call(before, op, a, b), operands)

    for node in rewriter.iter_calls(aten.sym_size):
        source: Any = node.args[0]
        if source.op == "placeholder" or not isinstance(get_fake_value(node), SymInt):
            continue
        size = get_fake_value(node).node.expr
        if size.free_symbols and all(
            term.is_Integer
            or (term in symbol_sources if term.is_Symbol else term.func in SYMPY_OPERATORS)
            for term in sympy.preorder_traversal(size)
        ):
            node.replace_all_uses_with(insert_expression(size, node))
            rewriter.remove_node(node)


class _Specialization(NamedTuple):
    """A simpler call that is equivalent to a node while the symbolic `condition` is true."""

    condition: Any
    op: Any = None
    args: tuple[Any, ...] = ()


def _specialize_upsampling(node: Node) -> _Specialization:
    size_pairs = list(
        zip(get_fake_value(node.args[0]).shape[2:], get_fake_value(node).shape[2:], strict=True)
    )
    ratios = [
        (get_size_hint(output_size) or 0) / (get_size_hint(input_size) or 1)
        for input_size, output_size in size_pairs
    ]
    if not all(ratio in EXACT_UPSAMPLING_FACTORS for ratio in ratios):
        return _Specialization(False)
    condition = sym_and(
        *(
            output_size == input_size * int(ratio)
            for (input_size, output_size), ratio in zip(size_pairs, ratios, strict=True)
        )
    )
    return _Specialization(condition, aten.upsample_nearest2d.vec, (node.args[0], None, ratios))


def _specialize_padding(node: Node) -> _Specialization:
    pad_sizes: Any = map_arg(node.args[1], get_fake_value)
    condition = all(get_size_hint(size) == 0 for size in pad_sizes) and sym_and(
        *(size == 0 for size in pad_sizes)
    )
    return _Specialization(condition, aten.constant_pad_nd.default, (node.args[0], [0, 0]))


def specialize_size_arguments(rewriter: GraphRewriter) -> None:
    """Rewrite upsampling to a size as upsampling by a factor, and symbolic padding as no padding.

    One guard covers all conditions, so all inputs that fail it share one more graph.
    """
    specializations = {
        node: _specialize_upsampling(node)
        for node in rewriter.iter_calls(aten.upsample_nearest2d)
        if not any(map(get_arguments(node).get, ("scale_factors", "scales_h", "scales_w")))
    } | {
        node: _specialize_padding(node)
        for node in rewriter.iter_calls(aten.pad, aten.constant_pad_nd)
        if len(node.all_input_nodes) > 1
    }
    conditions = [specialization.condition for specialization in specializations.values()]
    can_guard = rewriter.may_guard and all(condition is not False for condition in conditions)
    is_guarded = can_guard and guard_or_false(sym_and(True, *conditions))
    for node, (condition, op, args) in specializations.items():
        if is_guarded or statically_known_true(condition):
            node.target, node.args, node.kwargs = op, args, {}
