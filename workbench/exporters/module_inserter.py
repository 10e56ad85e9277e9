"""Insert Python functions into a captured graph, which is then traced again."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from workbench.core.torch_internals import ASSERT_METADATA_OP
from workbench.exporters.dialect import FunctionModule, reference_ops
from workbench.exporters.float_forms import create_float_weight
from workbench.graph.nodes import aten, get_arguments, is_call_to
from workbench.graph.rewriter import GraphRewriter


class ModuleInserter(GraphRewriter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module.graph)
        self.module, self._inserted_count = module, 0
        for node in list(self.graph.nodes):
            is_dropout = is_call_to(node, aten.dropout, aten.feature_dropout)
            if is_call_to(node, ASSERT_METADATA_OP):
                self.graph.erase_node(node)
            elif is_dropout and not get_arguments(node)["train"]:
                self.bypass_node(node)
            elif node.target is aten.view.dtype and node.args[0].op == "get_attr":
                # No runtime reinterprets bytes, as a transposed convolution does for its bias.
                constant = self.get_constant(node.args[0]).view(node.args[1])
                self.replace_with_module(node, FunctionModule(torch.clone, input=constant))

    def get_constant(self, node: Any) -> Tensor:
        return attrgetter(node.target)(self.module)

    def insert_module(
        self, module: FunctionModule, origin: Node, *inputs: Any, before: Node | None = None
    ) -> Node:
        """The new node belongs to the layer of `origin`, and by default goes before `origin`."""
        self._inserted_count += 1
        self.module.add_module(name := f"step_{self._inserted_count}", module)
        with self.graph.inserting_before(before or origin):
            node = self.graph.call_module(name, inputs)
        node.meta["nn_module_stack"] = origin.meta.get("nn_module_stack", {})
        return node

    def replace_with_module(self, node: Node, module: FunctionModule, *inputs: Any) -> None:
        replacement = self.insert_module(module, node, *inputs)
        replacement.meta["val"] = node.meta.get("val")
        node.replace_all_uses_with(replacement)
        self.graph.erase_node(node)

    def bypass_node(self, node: Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        self.graph.erase_node(node)

    def finalize_graph(self) -> None:
        """Recompile, and expand any float_weight operator, which exists only in Python."""
        for node in self.iter_calls(reference_ops.float_weight):
            arguments = get_arguments(node)
            packed = self.get_constant(arguments["packed"])
            self.replace_with_module(node, create_float_weight(packed, arguments["groups"]))
        self.graph.eliminate_dead_code()
        self.module.delete_all_unused_submodules()
        self.module.recompile()
