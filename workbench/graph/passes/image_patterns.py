"""Finds the parts of a convolutional net that one fused operator each can compute."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from workbench.core.activation import IDENTITY
from workbench.core.window import Window, WindowAxis
from workbench.graph.batch_norm import find_batch_norm_after, parse_batch_norm
from workbench.graph.nodes import (
    NodePredicate,
    aten,
    get_arguments,
    get_fake_value,
    get_other_operand,
    get_sole_user,
    has_same_shape,
    is_call_to,
    is_float32,
    is_never_mutated,
)
from workbench.graph.ops.images import (
    Assemble,
    Conv,
    FusedConv,
    FusedImageOp,
    Operation,
    Pool,
    Segment,
    Source,
)
from workbench.graph.ops.params import NO_BATCH_NORM, BatchNorm, ConvEpilogue
from workbench.graph.passes.activations import match_activation


def _to_pair(sizes: Any) -> list[Any]:
    return list(sizes) * (2 // len(sizes)) if isinstance(sizes, list | tuple) else [sizes] * 2


def _get_integer_upsampling(node: Node) -> tuple[int, int] | None:
    factors = get_arguments(node).get("scale_factors")
    if factors and all(
        type(factor) in (int, float) and factor == int(factor) > 0 for factor in factors
    ):
        return int(factors[0]), int(factors[1])
    return None


def _match_pool(node: Node) -> Pool | None:
    arguments = get_arguments(node)
    if is_call_to(node, aten.adaptive_avg_pool2d):
        is_global = _to_pair(arguments["output_size"]) == [1, 1]
        return Pool(arguments["self"], None, is_average=True) if is_global else None
    is_average, paddings = is_call_to(node, aten.avg_pool2d), _to_pair(arguments["padding"])
    counts_padding = arguments.get("count_include_pad", True) or not any(paddings)
    if arguments.get("divisor_override") or not counts_padding or len(node.all_input_nodes) > 1:
        return None
    kernel_sizes, ceil_mode = arguments["kernel_size"], arguments["ceil_mode"]
    sizes = kernel_sizes, arguments["stride"] or kernel_sizes, arguments.get("dilation", 1)
    axes = []
    for kernel_size, stride, dilation, padding in zip(*map(_to_pair, sizes), paddings, strict=True):
        # ceil_mode equals more padding, unless the last window could lie entirely in that padding.
        if ceil_mode and (is_average or padding + stride > kernel_size or dilation > 1):
            return None
        padding_after = padding + (stride - 1) * ceil_mode
        axes.append(WindowAxis(kernel_size, stride, dilation, padding, padding_after))
    return Pool(arguments["self"], Window(*axes), is_average)


def _can_kernel_fold(batch_norm: BatchNorm, is_float: NodePredicate = is_float32) -> bool:
    tensors = batch_norm.tensors
    return len(tensors) in (2, 4) and all(map(is_float, tensors)) and is_never_mutated(*tensors)


def match_conv_epilogue(
    conv: Node, covered: Container[Node] = (), is_float: NodePredicate = is_float32
) -> tuple[Node, ConvEpilogue]:
    """Return the last node of the longest epilogue that `conv` can fuse, and that epilogue."""
    end, batch_norm, residual = conv, NO_BATCH_NORM, None
    if (match := find_batch_norm_after(conv)) and _can_kernel_fold(match[1], is_float):
        end, batch_norm = match
    if (add := get_sole_user(end, aten.add)) and add not in covered:
        addend = get_other_operand(add, end)
        if is_float(addend) and has_same_shape(addend, end):
            end, residual = add, addend
    end, activation = match_activation(end, is_float)
    return end, ConvEpilogue(batch_norm, residual, activation)


class ImagePatterns:
    """`calls` maps the last node of each match to its call. `covered` has all matched nodes."""

    def __init__(self, graph: Graph) -> None:
        self.calls: dict[Node, FusedImageOp] = {}
        self.covered: set[Node] = set()
        images: set[Node] = set()  # other 4-D tensors, such as attention's, are not matched
        for node in graph.nodes:
            follows_conv = Conv.match(node) or not images.isdisjoint(node.all_input_nodes)
            if not (follows_conv and is_float32(node, 4)):
                continue
            images.add(node)
            if node not in self.covered and type(get_fake_value(node).shape[1]) is int:
                end, call = self._match_call(node)
                if call and is_never_mutated(end, *call.inputs):
                    self.calls[end] = call
                    self._mark_covered(node, end)

    def _mark_covered(self, node: Node, end: Node) -> None:
        self.covered.add(node)
        for user in node.users if node is not end else ():
            self._mark_covered(user, end)

    def _match_call(self, node: Node) -> tuple[Node, FusedImageOp | None]:
        if conv := Conv.match(node):
            end, epilogue = match_conv_epilogue(node, self.covered)
            return end, FusedConv(conv, epilogue)
        if is_call_to(node, aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d):
            return node, _match_pool(node)
        is_norm = is_call_to(node, aten.batch_norm)
        call = self._match_batch_norm(node) if is_norm else Assemble(self._match_segments(node))
        if not (call and call.segments):
            return node, None
        end, activation = match_activation(node)
        if activation == IDENTITY or any(part.activation != IDENTITY for part in call.segments):
            return node, call
        segments = (replace(segment, activation=activation) for segment in call.segments)
        return end, replace(call, segments=tuple(segments))

    def _get_inlinable_segments(self, node: Node) -> tuple[Segment, ...]:
        call = self.calls.get(node)
        return call.segments if isinstance(call, Assemble) and not call.batch_norm.tensors else ()

    def _match_batch_norm(self, node: Any) -> Assemble | None:
        x, batch_norm = node.args[0], parse_batch_norm(node)
        if not (batch_norm and _can_kernel_fold(batch_norm)):
            return None
        segments = self._get_inlinable_segments(x)
        if not (segments and len(x.users) == 1 and all(part.is_pure_copy for part in segments)):
            segments = (Segment(Operation.COPY, (self._get_source(x),)),)
        return Assemble(segments, batch_norm)

    def _get_source(self, node: Node) -> Source:
        """Inline an upsampling `node`, so that the kernel reads its input directly."""
        segments = self._get_inlinable_segments(node)
        is_upsampling = len(segments) == 1 and segments[0].is_pure_copy
        return segments[0].sources[0] if is_upsampling else Source(node)

    def _match_segments(self, node: Any) -> tuple[Segment, ...]:
        if is_call_to(node, aten.upsample_nearest2d) and (factors := _get_integer_upsampling(node)):
            return (Segment(Operation.COPY, (Source(node.args[0], factors),)),)
        if is_call_to(node, aten.add, aten.mul):
            operands = node.args[0], get_other_operand(node, node.args[0])
            if all(is_float32(operand, 4) for operand in operands):
                operation = Operation.ADD if is_call_to(node, aten.add) else Operation.MULTIPLY
                return (Segment(operation, tuple(map(self._get_source, operands))),)
        if not (is_call_to(node, aten.cat, aten.concat) and get_arguments(node)["dim"] in (1, -3)):
            return ()
        segments: list[Segment] = []
        for part in node.args[0]:
            if not (
                is_float32(part, 4)
                and type(channel_count := get_fake_value(part).shape[1]) is int
                and channel_count
            ):
                return ()
            if len(part.users) == 1 and (inner_segments := self._get_inlinable_segments(part)):
                segments += inner_segments
            else:
                segments.append(Segment(Operation.COPY, (self._get_source(part),)))
        return tuple(segments)
