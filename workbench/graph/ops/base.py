"""The base class of a typed operator call."""

from typing import Any, ClassVar, Self

import torch
from torch.fx import Node

from workbench.core.torch_internals import bind_op_arguments
from workbench.engines.cpu import library

Operand = Any  # a Node in a graph pass, and a Tensor when the operator runs


class OpCall:
    """One call to an operator. A subclass is a frozen dataclass of its parameters.

    Exported programs store the flat arguments, so `to_arguments` must stay compatible.
    """

    namespace: ClassVar[str] = "workbench"
    op_name: ClassVar[str]

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        """Parse the arguments of the operator's schema. By default each is one field."""
        return cls(*arguments)

    def to_arguments(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    def create_fake_output(self) -> Any:
        """Return tensors with the shapes and dtypes of the results."""
        raise NotImplementedError

    @classmethod
    def get_op(cls) -> Any:
        return getattr(getattr(torch.ops, cls.namespace), cls.op_name)

    @classmethod
    def from_node(cls, node: Node) -> Self:
        return cls.from_arguments(*bind_op_arguments(node.target, node.args, node.kwargs).values())

    @classmethod
    def match(cls, node: Any) -> Self | None:
        """Parse `node` if it calls this operator."""
        op = getattr(getattr(node, "target", None), "overloadpacket", None)
        return cls.from_node(node) if op is cls.get_op() else None

    def run(self) -> Any:
        return self.get_op().default(*self.to_arguments())


def register_fake_kernel[Call: OpCall](call_type: type[Call]) -> type[Call]:
    """Let torch trace a compiled operator with the class's `create_fake_output`."""
    if library.OPS is not None:
        torch.library.register_fake(
            f"{call_type.namespace}::{call_type.op_name}",
            lambda *arguments: call_type.from_arguments(*arguments).create_fake_output(),
        )
    return call_type
