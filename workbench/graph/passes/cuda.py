"""The fusion pass for the cuda engine, where a pass over memory costs more than its arithmetic.

A norm or activation before a linear layer is fused into its quantize kernel, which siblings (layers
with the same input) share. A batch norm, residual or activation after a layer is fused into its
epilogue. Attention is left to torch's kernels.
"""

import operator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from workbench.core.activation import IDENTITY
from workbench.core.torch_internals import COPY_CAST_OP
from workbench.engines.cuda import gpu
from workbench.engines.cuda.ops import MAX_SIBLING_COUNT
from workbench.graph.nodes import (
    aten,
    get_fake_value,
    get_other_operand,
    get_sole_user,
    has_same_shape,
    is_always_equal,
    is_call_to,
    is_never_mutated,
)
from workbench.graph.ops.cuda import CudaConv, CudaLinear, CudaLinears, Prologue
from workbench.graph.passes.activations import (
    MAX_ACTIVATION_NODE_COUNT,
    POINTWISE_OPS,
    match_activation,
)
from workbench.graph.passes.image_patterns import match_conv_epilogue
from workbench.graph.passes.norms import canonicalize_rms_norms, match_norm
from workbench.graph.rewriter import GraphRewriter


def _is_gpu_float(node: Any) -> bool:
    x = get_fake_value(node)
    return isinstance(x, Tensor) and x.is_floating_point() and x.device.type == gpu.DEVICE_TYPE


def _is_compatible_operand(operand: Any, node: Node) -> bool:
    x, y = get_fake_value(operand), get_fake_value(node)
    has_same_type = _is_gpu_float(operand) and (x.dtype, x.device) == (y.dtype, y.device)
    return has_same_type and is_never_mutated(operand) and has_same_shape(operand, node)


def _skip_float_casts(node: Any) -> Any:
    """Return the source of `node`. Norms are often cast to float32, which the kernel uses too."""
    while is_call_to(node, aten.to, COPY_CAST_OP, aten.type_as) and _is_gpu_float(node.args[0]):
        if not is_never_mutated(node):
            break
        node = node.args[0]
    return node


def _match_norm_prologue(x: Any) -> Prologue | None:
    candidates = [(x, None)]
    if is_call_to(x, aten.mul):
        candidates = [
            (norm_node, weight)
            for norm_node, weight in (x.args, x.args[::-1])
            if _is_gpu_float(weight)
            and is_always_equal(get_fake_value(weight).shape, get_fake_value(x).shape[-1:])
        ]
    for norm_node, weight in candidates:
        norm_node = _skip_float_casts(norm_node)
        norm = match_norm(norm_node, _is_gpu_float)
        if (
            norm
            and is_never_mutated(norm_node, weight)
            and not (weight and (norm.weight or norm.bias))
        ):
            source = _skip_float_casts(norm_node.args[0])
            return Prologue(source, norm=norm._replace(weight=weight or norm.weight))
    return None


def _match_activation_prologue(x: Any) -> Prologue | None:
    start_node = x
    for _ in range(MAX_ACTIVATION_NODE_COUNT):
        if not is_call_to(start_node, *POINTWISE_OPS):
            break
        start_node = start_node.all_input_nodes[0]
        end_node, activation = match_activation(start_node, _is_gpu_float)
        if end_node is x:
            return Prologue(start_node, activation)
    return None


def _match_gate_prologue(x: Any) -> Prologue | None:
    if not (
        is_call_to(x, aten.mul) and all(_is_compatible_operand(operand, x) for operand in x.args)
    ):
        return None
    for activated, gate in (x.args, x.args[::-1]):
        if prologue := _match_activation_prologue(activated):
            return replace(prologue, gate=gate)
    return Prologue(x.args[0], gate=x.args[1])


def _find_prologue(x: Node) -> Prologue:
    prologue = _match_norm_prologue(x) or _match_activation_prologue(x) or _match_gate_prologue(x)
    return prologue if prologue and _is_compatible_operand(prologue.source, x) else Prologue(x)


def _get_input_format(layer: CudaLinear) -> tuple[Any, ...]:
    scheme = layer.spec.scheme
    return (
        layer.spec.padded_tap_length,
        scheme.input_mode,
        scheme.input_bits,
        scheme.input_symmetric,
    )


def _find_siblings(node: Node, layer: CudaLinear) -> list[Node]:
    """Return the layers to fuse with `node`. Their weights must not be computed in the graph."""
    siblings = [
        user
        for user in sorted(layer.x.users)
        if (other := CudaLinear.match(user))
        and _get_input_format(other) == _get_input_format(layer)
        and other.packed.op != "call_function"
    ][-MAX_SIBLING_COUNT:]
    return siblings if node in siblings else [node]


def _fuse_linear(rewriter: GraphRewriter, node: Node) -> None:
    layer = CudaLinear.from_node(node)
    x, siblings, prologue = layer.x, [node], Prologue(layer.x)
    if layer.spec.supports_prologue:
        siblings, prologue = _find_siblings(node, layer), _find_prologue(x)
    returns_prologue = prologue.source is not x and any(user not in siblings for user in x.users)
    if returns_prologue and layer.packed.op == "call_function":
        returns_prologue, prologue = False, Prologue(x)
    end_nodes, residual, activation = siblings, None, IDENTITY
    if len(siblings) == 1:
        end_node, add = node, None if returns_prologue else get_sole_user(node, aten.add)
        if add and _is_compatible_operand(addend := get_other_operand(add, node), node):
            end_node, residual = add, addend
        end_node, activation = match_activation(end_node, _is_gpu_float)
        end_nodes = [end_node]
    if end_nodes == [node] and prologue.source is x:
        return
    position = min(x.users) if returns_prologue else end_nodes[0]
    layers = list(map(CudaLinear.from_node, siblings))
    call = CudaLinears(prologue, layers, returns_prologue, residual, activation)
    fused, old_nodes = (
        rewriter.insert_op(position, call),
        [*end_nodes, x] if returns_prologue else end_nodes,
    )
    new_nodes = [
        rewriter.insert_call(position, operator.getitem, fused, index)
        for index in range(len(old_nodes))
    ]
    for old_node, new_node in zip(old_nodes, new_nodes, strict=True):
        rewriter.replace_node(old_node, new_node)


def _fuse_conv(rewriter: GraphRewriter, node: Node) -> None:
    conv, (end_node, epilogue) = (
        CudaConv.from_node(node),
        match_conv_epilogue(node, (), _is_gpu_float),
    )
    has_same_dtype = get_fake_value(end_node).dtype == get_fake_value(node).dtype
    if end_node is not node and has_same_dtype and is_never_mutated(conv.x, epilogue.residual):
        rewriter.replace_with_op(end_node, replace(conv, channels_last=True, epilogue=epilogue))


def has_cuda_ops(graph: Graph) -> bool:
    return any(getattr(node.target, "namespace", "") == "workbench_cuda" for node in graph.nodes)


def fuse_cuda_ops(rewriter: GraphRewriter) -> None:
    canonicalize_rms_norms(rewriter, _is_gpu_float)
    # In reverse order, so that an activation between two layers becomes the second one's prologue.
    for layer in reversed(list(rewriter.iter_calls(CudaLinear.get_op()))):
        if layer.users and is_never_mutated(CudaLinear.from_node(layer).x):
            _fuse_linear(rewriter, layer)
    for node in rewriter.iter_calls(CudaConv.get_op()):
        _fuse_conv(rewriter, node)
