"""Fuses convolutional nets, and keeps tensors in uint8 between their static convolutions."""

from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Node

from workbench.graph.nodes import get_fake_value
from workbench.graph.ops.images import Assemble, FusedConv, FusedImageOp, Pool, QParamsSource
from workbench.graph.ops.params import ConvEpilogue
from workbench.graph.passes.image_canonicalization import canonicalize_images
from workbench.graph.passes.image_patterns import ImagePatterns
from workbench.graph.qparams_propagation import Demand, Use, propagate_qparams
from workbench.graph.rewriter import GraphRewriter

ImageUse = Use[QParamsSource]


def _iter_conv_uses(call: FusedConv, may_rerun: bool) -> Iterator[ImageUse]:
    conv = call.conv
    # Dynamic scales need floats. On uint8, a layer with a dynamic fallback can only raise an error.
    if conv.static_bits and (may_rerun or not conv.has_dynamic_fallback):
        is_shareable = conv.has_dynamic_fallback and conv.static_bits == 8
        yield Use(conv.x, QParamsSource(conv.packed), is_shareable)
    else:
        yield Use(conv.x, requires_float=True)
    if call.epilogue.residual is not None:
        yield Use(call.epilogue.residual)


def _iter_assemble_uses(call: Assemble, qparams: QParamsSource | None) -> Iterator[ImageUse]:
    channel_offset = 0
    for segment in call.segments:
        forwarded = None
        if qparams and segment.is_pure_copy and not call.batch_norm.tensors:
            forwarded = qparams._replace(first_channel=qparams.first_channel + channel_offset)
        for source in segment.sources:
            yield Use(source.x, forwarded, is_forwarded=True)
        channel_offset += max(get_fake_value(source.x).shape[1] for source in segment.sources)


def _iter_uses(
    call: FusedImageOp, qparams: QParamsSource | None, may_rerun: bool
) -> Iterator[ImageUse]:
    """Yield the uses of the inputs of `call`, given that its output has `qparams`."""
    if isinstance(call, FusedConv):
        yield from _iter_conv_uses(call, may_rerun)
    elif isinstance(call, Assemble):
        yield from _iter_assemble_uses(call, qparams)
    elif isinstance(call, Pool) and not call.is_average:
        yield Use(call.x, qparams, is_forwarded=True, requires_float=qparams is None)
    else:
        yield from (Use(x) for x in call.inputs)


def fuse_images(rewriter: GraphRewriter, may_rerun: bool) -> None:
    canonicalize_images(rewriter)
    patterns = ImagePatterns(rewriter.graph)
    used_calls: dict[Node, FusedImageOp] = {}  # excludes calls that were inlined into others

    def get_uses(node: Node, demand: Demand[QParamsSource]) -> Iterator[ImageUse]:
        if node not in patterns.covered:
            yield from (Use(x, requires_float=True) for x in node.all_input_nodes)
        elif node in patterns.calls and demand.uses:
            used_calls[node] = patterns.calls[node]
            yield from _iter_uses(patterns.calls[node], demand.qparams, may_rerun)

    requested_qparams = propagate_qparams(rewriter.graph, get_uses)
    fused_inputs = {x for call in used_calls.values() for x in call.inputs}
    replacements: dict[Node, Node] = {}
    stored_qparams: dict[Node, QParamsSource] = {}
    for node, call in reversed(used_calls.items()):
        qparams = [stored_qparams[x] for x in call.inputs if x in stored_qparams]
        output_qparams = requested_qparams.get(node)
        if isinstance(call, Pool):
            if not qparams:
                continue  # torch's float pooling is fast enough
            output_qparams = output_qparams if call.is_average else qparams[0]
        elif isinstance(call, FusedConv) and (
            output_qparams or node in fused_inputs or call.epilogue != ConvEpilogue()
        ):
            call = replace(call, conv=replace(call.conv, channels_last=True))
        if output_qparams:
            stored_qparams[node] = output_qparams
            qparams.append(output_qparams)
        call = replace(call.map_inputs(lambda x: replacements.get(x, x)), qparams=tuple(qparams))
        replacements[node] = rewriter.replace_with_op(node, call)
