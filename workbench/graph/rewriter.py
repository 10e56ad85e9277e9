"""Editing a graph whose nodes carry fake tensors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from workbench.core.torch_internals import is_erased
from workbench.graph.nodes import (
    aten,
    get_fake_value,
    get_memory_order,
    has_side_effects,
    has_strides,
    is_call_to,
    is_never_mutated,
    is_row_major,
    mark_mutated,
)
from workbench.graph.ops.base import OpCall


class GraphRewriter:
    """With `may_guard`, a pass may add shape guards, so that the graph accepts fewer shapes."""

    def __init__(self, graph: Graph, may_guard: bool = False) -> None:
        self.graph, self.may_guard = graph, may_guard
        # A write through a view, or a read of strides, depends on a tensor's memory layout.
        self.must_keep_layouts = False
        self.has_changed_layouts = False

    def iter_calls(self, *ops: Any) -> Iterator[Node]:
        """Yield the nodes that call `ops`, skipping those that become unused during iteration."""
        return (node for node in list(self.graph.nodes) if is_call_to(node, *ops) and node.users)

    def insert_call(self, before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args, kwargs)
        fake_args, fake_kwargs = map_arg((args, kwargs), get_fake_value)
        node.meta["val"] = op(*fake_args, **fake_kwargs)
        return node

    def insert_op(self, before: Node, call: OpCall) -> Node:
        return self.insert_call(before, call.get_op().default, *call.to_arguments())

    def replace_with_op(self, old_node: Node, call: OpCall) -> Node:
        return self.replace_node(old_node, self.insert_op(old_node, call))

    def replace_node(self, old_node: Node, new_node: Node) -> Node:
        """Replace `old_node`, remove the nodes that become unused, and return the replacement."""
        old_value, new_value = get_fake_value(old_node), get_fake_value(new_node)
        if new_value.dtype == old_value.dtype and not has_strides(new_value, old_value.stride()):
            if self.must_keep_layouts:
                new_node = self.convert_to_layout(old_value, new_node, old_node)
            else:
                self.has_changed_layouts = True
        mark_mutated(new_node, not is_never_mutated(old_node, new_node))
        old_node.replace_all_uses_with(new_node)
        self.remove_node(old_node)
        return new_node

    def convert_to_layout(self, expected: Tensor, node: Node, before: Node) -> Node:
        """Return `node` with the memory order of `expected`."""
        if is_row_major(expected):
            return self.insert_call(before, aten.contiguous.default, node)
        order = get_memory_order(expected)
        permuted = self.insert_call(before, aten.permute.default, node, order)
        contiguous = self.insert_call(before, aten.contiguous.default, permuted)
        inverse_order = [order.index(axis) for axis in range(len(order))]
        return self.insert_call(before, aten.permute.default, contiguous, inverse_order)

    def remove_node(self, node: Node) -> None:
        """Remove `node` if it is unused, and then its inputs that become unused."""
        pending = [node]
        while pending:
            current = pending.pop()
            is_needed = current.users or (current is not node and has_side_effects(current))
            if not (is_needed or is_erased(current)):
                pending += current.all_input_nodes
                self.graph.erase_node(current)
