"""Runs each sequence of workbench CPU operators as one call.

Between two layers the weights have evicted the caches, so a call from Python costs several times
what it does in a loop. Only graphs that ExecutionPlan runs are chained: compilers see single
operators.
"""

import operator
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.core.torch_internals import get_op_schema
from workbench.graph.nodes import (
    cpu_ops,
    get_arguments,
    get_fake_value,
    has_side_effects,
    is_never_mutated,
)


@dataclass(frozen=True)
class Instruction:
    op_index: int
    arguments: list[Any]  # in schema order; a tensor is its Node
    results: list[Node | None]  # None for one that nothing uses

    @classmethod
    def from_node(cls, node: Node) -> Instruction:
        values = get_arguments(node)
        arguments = [
            _to_floats(values[argument.name])
            if "float" in str(argument.type)
            else values[argument.name]
            for argument in get_op_schema(node.target).arguments
        ]
        results: list[Node | None] = [node]
        if _returns_list(node):
            getters = {getter.args[1]: getter for getter in node.users}
            results = [getters.get(index) for index in range(len(get_fake_value(node)))]
        return cls(_get_op_index(node), arguments, results)


@dataclass(frozen=True)
class Program:
    inputs: list[Node]
    instructions: list[Instruction]
    outputs: list[Node]

    def serialize(self) -> Tensor:
        """Return the int64 words that kernels/torch/chain.h reads.

        They are the instruction count, each operator's index and arguments, and the outputs. A list
        is its length and its items, and a float is its 64 bits. Tensors are numbered from 1, the
        inputs first; 0 is None, and a negative number marks a last use, which frees the tensor.
        """
        words: list[Any] = [len(self.instructions)]
        for instruction in self.instructions:
            words.append(instruction.op_index)
            words += (word for value in instruction.arguments for word in _iter_words(value))
        words += _iter_words(self.outputs)
        results = (result for instruction in self.instructions for result in instruction.results)
        tensor_ids = {node: tensor_id for tensor_id, node in enumerate((*self.inputs, *results), 1)}
        used_later: set[Node] = set()
        for index, word in reversed(list(enumerate(words))):
            if isinstance(word, Node):
                words[index] = tensor_ids[word] if word in used_later else -tensor_ids[word]
                used_later.add(word)
        return torch.tensor(words, device="cpu")


def _to_floats(value: Any) -> Any:
    return list(map(float, value)) if isinstance(value, list | tuple) else float(value)


def _iter_words(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _iter_words(item)
    elif isinstance(value, float):
        yield from struct.unpack("q", struct.pack("d", value))
    else:
        yield value or 0


def _get_op_index(node: Any) -> int:
    """Return the index of the node's operator in a chain, or -1 if a chain cannot run it."""
    if getattr(node.target, "namespace", None) != "workbench" or not is_never_mutated(node):
        return -1
    if not all(
        isinstance(x, Tensor) and x.is_cpu for x in map(get_fake_value, node.all_input_nodes)
    ):
        return -1
    return cpu_ops.chain_number(node.target.overloadpacket.__name__)


def _returns_list(node: Node) -> bool:
    return isinstance(get_fake_value(node), list | tuple)


def _get_result_nodes(node: Node) -> list[Node]:
    return list(node.users) if _returns_list(node) else [node]


def _find_sequences(graph: Graph) -> list[list[Node]]:
    """Group calls that can all be delayed to the last, since no node in between needs one."""
    sequences: list[list[Node]] = [[]]
    pending_results: set[Node] = set()
    for node in graph.nodes:
        if _get_op_index(node) >= 0:
            sequences[-1].append(node)
            pending_results.update(_get_result_nodes(node))
        elif not pending_results.isdisjoint(node.all_input_nodes) or has_side_effects(node):
            sequences.append([])
            pending_results = set()
    return [sequence for sequence in sequences if len(sequence) > 1]


def _replace_sequence(module: GraphModule, calls: list[Node]) -> None:
    nodes = list(dict.fromkeys(node for call in calls for node in (call, *_get_result_nodes(call))))
    graph, inner_nodes = module.graph, set(nodes)
    inputs = (x for node in nodes for x in node.all_input_nodes if x not in inner_nodes)
    program = Program(
        inputs=list(dict.fromkeys(inputs)),
        instructions=list(map(Instruction.from_node, calls)),
        outputs=[node for node in nodes if not inner_nodes.issuperset(node.users)],
    )
    module.register_buffer(name := f"_chain_{nodes[0].name}", program.serialize())
    with graph.inserting_before(calls[-1]):
        results = graph.call_function(cpu_ops.chain.default, (graph.get_attr(name), program.inputs))
        for index, output in enumerate(program.outputs):
            result = graph.call_function(operator.getitem, (results, index))
            result.meta = output.meta
            output.replace_all_uses_with(result, lambda user: user not in inner_nodes)
    for node in reversed(nodes):
        graph.erase_node(node)


def chain_ops(module: GraphModule) -> GraphModule:
    """Return an equivalent copy of `module` with each sequence replaced by one chain call."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    chained_module = GraphModule(module, graph)
    for sequence in _find_sequences(graph):
        _replace_sequence(chained_module, sequence)
    chained_module.recompile()
    return chained_module
