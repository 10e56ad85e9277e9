"""Queries on an FX graph of ATen ops, whose nodes carry fake tensors."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from workbench.core import torch_internals
from workbench.core.torch_internals import bind_op_arguments, get_mutated_arguments

aten = torch.ops.aten
cpu_ops = torch.ops.workbench
NodePredicate = Callable[[Any], bool]  # whether an engine's fused ops support a node


def get_fake_value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else None


def is_float32(node: Any, rank: int | None = None) -> bool:
    x = get_fake_value(node)
    return (
        isinstance(x, Tensor) and x.dtype == torch.float32 and x.is_cpu and rank in (None, x.dim())
    )


def is_call_to(node: Any, *ops: Any) -> bool:
    """Return whether `node` calls any overload of one of `ops`."""
    return isinstance(node, Node) and getattr(node.target, "overloadpacket", None) in ops


def get_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of `node` by name, including defaults."""
    return bind_op_arguments(node.target, node.args, node.kwargs)


def get_sole_user(node: Node, *ops: Any) -> Node | None:
    """Return the only user of `node`, if it has `node` as one argument and calls one of `ops`."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    return user if is_call_to(user, *ops) and sum(arg is node for arg in user.args) == 1 else None


def get_other_operand(user: Node, node: Node) -> Any:
    """Return the other operand of the add or mul `user`, or None if its `alpha` is not 1."""
    if get_arguments(user).get("alpha", 1) != 1:
        return None
    return user.args[1] if user.args[0] is node else user.args[0]


def get_size_hint(size: Any) -> Any:
    """Return the value of `size` in the traced call, or None if it is data-dependent."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def is_always_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Return whether sizes `a` and `b` are equal for all input shapes that the graph accepts."""
    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def has_same_shape(a: Node, b: Node) -> bool:
    """Compare the shapes of two operands of one op, whose sizes the graph's guards relate."""
    x, y = get_fake_value(a).shape, get_fake_value(b).shape
    return len(x) == len(y) and all(guard_or_false(i == j) for i, j in zip(x, y, strict=True))


def has_strides(x: Tensor, strides: Sequence[Any]) -> bool:
    return x.dim() == len(strides) and all(
        statically_known_true(size == 1) or statically_known_true(actual == expected)
        for size, actual, expected in zip(x.shape, x.stride(), strides, strict=True)
    )


def is_row_major(x: Tensor) -> bool:
    return has_strides(x, [math.prod(x.shape[axis + 1 :]) for axis in range(x.dim())])


def get_memory_order(x: Tensor) -> list[int]:
    """Return the axes of `x` in order of decreasing stride."""
    return sorted(range(x.dim()), key=lambda axis: -(get_size_hint(x.stride(axis)) or 0))


def get_storage_id(node: Any) -> int | None:
    """Return an id that is equal for tensors that share storage, or None for a non-tensor."""
    x = get_fake_value(node)
    return torch_internals.get_storage_id(x) if isinstance(x, Tensor) else None


def get_mutated_inputs(node: Node) -> list[Node]:
    mutated = list[Node]()
    map_arg(get_mutated_arguments(node.target, node.args, node.kwargs), mutated.append)
    return mutated


def has_side_effects(node: Node) -> bool:
    """Ignore randomness, so that unused attention, which has a dropout option, can be removed."""
    return node.is_impure(impure_random=False)


def iter_view_bases(node: Node) -> Iterator[Node]:
    """Yield the tensors that `node` is a view of, nearest first."""
    storage_id = get_storage_id(node)
    # An in-place op is not a view. Its fake value aliases its operand even after functionalization.
    while (
        node.args
        and node.op == "call_function"
        and not (get_mutated_inputs(node) or "is_functionalized" in node.meta)
    ):
        parent: Any = node.args[0]
        if node.target is operator.getitem and is_call_to(
            parent, aten.split, aten.chunk, aten.unbind, aten.split_with_sizes
        ):
            parent = parent.args[0]
        if storage_id is None or get_storage_id(parent) != storage_id:
            return
        yield (node := parent)


def is_never_mutated(*nodes: Any) -> bool:
    """Return whether no op writes to `nodes`, so that a read of them can be delayed."""
    return not any(isinstance(node, Node) and node.meta.get("is_mutated") for node in nodes)


def mark_mutated(node: Node, is_mutated: bool) -> None:
    node.meta["is_mutated"] = is_mutated


def iter_compute_ops(graph: Graph) -> Iterator[tuple[str, str]]:
    """Yield the namespace and name of each call that is more than a view or a size query."""
    for node in graph.nodes:
        op = node.target
        if hasattr(op, "overloadpacket") and not (op.is_view or is_call_to(node, aten.sym_size)):
            yield op.namespace, op.overloadpacket.__name__
