"""Lower workbench operators to standard ones between quantize and dequantize."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from workbench.core.qparams import QParams
from workbench.engines.packing import get_scheme, read_header, unpack_params
from workbench.engines.reference import POOLING_MODES
from workbench.exporters import float_forms
from workbench.exporters.activation_qparams import CLAMP_OPS, plan_activation_qparams
from workbench.exporters.capture import get_layer_name
from workbench.exporters.dialect import Dialect, FunctionModule, reference_ops
from workbench.exporters.gemm_layer import ConvParams, GemmLayer
from workbench.exporters.module_inserter import ModuleInserter
from workbench.graph.batch_norm import compute_scale_and_shift, find_batch_norm_after
from workbench.graph.nodes import (
    aten,
    get_arguments,
    get_sole_user,
    is_call_to,
    is_never_mutated,
    mark_mutated,
)
from workbench.graph.ops.images import Conv
from workbench.graph.passes.cleanup import simplify_graph
from workbench.quantization.record import get_record

# f(m * x) is m * f(x) for these, given a positive m for each channel.
SCALE_EQUIVARIANT_OPS = aten.relu, aten.max_pool2d
FLOAT_GEMM_DIFFERENCE = "the weights are stored as int8, but the GEMM is in float"


def lower_graph(module: GraphModule, model: nn.Module, dialect: Dialect) -> None:
    """Edit `module`, which is the graph of `model` on the reference engine."""
    _Lowering(module, model, dialect).lower_layers()


class _Lowering(ModuleInserter):
    def __init__(self, module: GraphModule, model: nn.Module, dialect: Dialect) -> None:
        super().__init__(module)
        self._model, self._dialect = model, dialect
        records = get_record(model).layers
        self._batch_norm_ranges = {record.name: record.batch_norm_range for record in records}
        self._layers: dict[Node, GemmLayer] = {}
        self._dequantized_with: dict[Node, QParams] = {}
        self._layer_ancestors: set[Node] = set()  # whose result reaches a later int8 layer

    def lower_layers(self) -> None:
        simplify_graph(self)
        gemm_ops = reference_ops.linear, reference_ops.conv
        for node in reversed(self.graph.nodes):
            if node in self._layer_ancestors or is_call_to(node, *gemm_ops):
                self._layer_ancestors.update(node.all_input_nodes)
        for node in self.iter_calls(*gemm_ops):
            self._layers[node] = self._fold_batch_norm(node, self._parse_layer(node))
        layers = self._layers
        quantized_outputs = {n for n, layer in layers.items() if self._has_uint8_output(n, layer)}
        for node in layers:
            self._apply_input_multiplier(node, quantized_outputs)
        static_layers = {node: layer for node, layer in layers.items() if layer.is_static}
        plan = plan_activation_qparams(self.graph, static_layers, quantized_outputs)
        for node, qparams in plan.stored.items():
            if is_call_to(node, aten.cat) and not self._dialect.cat_requantizes:
                for part in node.all_input_nodes:
                    self._quantize_input(qparams, part, node)
            self._quantize_output(qparams, node)
        for node, layer in layers.items():
            self._emit_layer(node, layer, plan.layer_outputs.get(node))
        self._emit_embeddings()
        for node in self.iter_calls(reference_ops.float_weight):
            self._dialect.record_difference(get_layer_name(node), FLOAT_GEMM_DIFFERENCE)
        self.finalize_graph()

    def _parse_layer(self, node: Node) -> GemmLayer:
        name, packed = get_layer_name(node), self.get_constant(get_arguments(node)["packed"])
        header, params, conv, output_range = read_header(packed), unpack_params(packed), None, None
        if is_call_to(node, reference_ops.conv):
            window = Conv.from_node(node).window
            conv = ConvParams(window, header.channel_count * window.tap_count // header.k)
        # A transposed convolution's range is of its output, and this operator gives the taps.
        int8_layer: Any = self._model.get_submodule(name)
        is_transposed = int8_layer.geometry.kind == "conv-transpose"
        if params.output_range is not None and params.output_range.any() and not is_transposed:
            output_range = float(params.output_range[0]), float(params.output_range[1])
        if header.dynamic_fallback:
            self._dialect.record_difference(
                name, "an input outside the calibrated range is clipped"
            )
        return GemmLayer(name, get_scheme(header), params, conv, output_range)

    def _has_uint8_output(self, node: Node, layer: GemmLayer) -> bool:
        """The last layers output floats, or the model's outputs would have only 256 values."""
        return (
            layer.is_static
            and layer.output_range is not None
            and node in self._layer_ancestors
            # Each consumer gets a dequantized copy, which a write through a view would not reach.
            and is_never_mutated(node, get_sole_user(node, *CLAMP_OPS))
            and self._dialect.should_quantize_output(layer)
        )

    def _fold_batch_norm(self, node: Node, layer: GemmLayer) -> GemmLayer:
        match = find_batch_norm_after(get_sole_user(node, aten.squeeze) or node)
        if match is None or layer.conv is None or not layer.scheme.weight_symmetric:
            return layer
        (norm_node, batch_norm), norm_range = match, self._batch_norm_ranges.get(layer.name)
        if any(tensor.op != "get_attr" for tensor in batch_norm.tensors):
            return layer
        if norm_range is None and self._has_uint8_output(node, layer):
            difference = "no range is known after the batch norm, so it is float"
            self._dialect.record_difference(layer.name, difference)
            return layer
        scale, shift = compute_scale_and_shift(batch_norm, lambda x: self.get_constant(x).detach())
        mark_mutated(node, not is_never_mutated(node, norm_node))
        self.bypass_node(norm_node)
        output_range = (norm_range[0], norm_range[1]) if norm_range and layer.output_range else None
        return replace(layer.scale_outputs(scale, shift), output_range=output_range)

    def _apply_input_multiplier(self, node: Node, quantized_outputs: set[Node]) -> None:
        """Fold it into the layer before, or else insert a multiplication."""
        layer, x = self._layers[node], get_arguments(node)["x"]
        multiplier = layer.params.input_multiplier
        if multiplier is None or (multiplier == 1).all():
            return
        source = x
        while is_call_to(source, *SCALE_EQUIVARIANT_OPS) and len(source.users) == 1:
            source = source.args[0]
        if layer.is_static and source in quantized_outputs and len(source.users) == 1:
            producer = self._layers[source]
            if (producer.conv is None) == (layer.conv is None):
                self._layers[source] = producer.scale_outputs(multiplier)
                return
        factor = multiplier[:, None, None] if layer.conv else multiplier
        node.update_arg(0, self.insert_module(FunctionModule(torch.mul, other=factor), node, x))

    def _insert_dequantize(self, qparams: QParams, quantized: Node, consumer: Node) -> Node:
        """Runtimes match a pattern only if its dequantize has no other consumer."""
        dequantize = self._dialect.create_dequantize(qparams)
        node = self.insert_module(dequantize, quantized, quantized, before=consumer)
        self._dequantized_with[node] = qparams
        return node

    def _quantize_output(self, qparams: QParams, node: Node) -> None:
        consumers, quantize = list(node.users), self._dialect.create_quantize(qparams)
        quantized = self.insert_module(quantize, node, node, before=node.next)
        for consumer in consumers:
            consumer.replace_input_with(node, self._insert_dequantize(qparams, quantized, consumer))

    def _quantize_input(self, qparams: QParams, x: Node, consumer: Node) -> None:
        if self._dequantized_with.get(x) != qparams:
            quantized = self.insert_module(self._dialect.create_quantize(qparams), consumer, x)
            consumer.replace_input_with(x, self._insert_dequantize(qparams, quantized, consumer))

    def _emit_layer(self, node: Node, layer: GemmLayer, output_qparams: QParams | None) -> None:
        dialect, scheme, module = self._dialect, layer.scheme, None
        if output_qparams is not None:
            self._quantize_input(layer.input_qparams, get_arguments(node)["x"], node)
            module = dialect.create_qdq_layer(layer.fit_bias_to_int32(output_qparams))
            difference = "the bias is rounded to int32 and the output to 8 bits"
            dialect.record_difference(layer.name, difference)
            if scheme.input_bits < 8:
                dialect.record_difference(
                    layer.name, "inputs may use all 8 bits, so they clip later"
                )
        elif scheme.weight_symmetric and not scheme.is_weight_only:
            module = dialect.create_float_io_layer(layer)
        if module is None:
            module = float_forms.create_weight_only_layer(layer)
            dialect.record_difference(layer.name, FLOAT_GEMM_DIFFERENCE)
        self.replace_with_module(node, module, node.args[0])

    def _emit_embeddings(self) -> None:
        lookups: dict[int, FunctionModule] = {}  # so that tied tables are stored once
        for node in self.iter_calls(reference_ops.embedding, reference_ops.embedding_bag):
            arguments = get_arguments(node)
            packed, indices = self.get_constant(arguments["packed"]), arguments["indices"]
            if id(packed) not in lookups:
                lookups[id(packed)] = float_forms.create_lookup(packed)
            if is_call_to(node, reference_ops.embedding):
                self.replace_with_module(node, lookups[id(packed)], indices)
                continue
            _, offsets, sample_weights, _, _, mode_index, padding_index = arguments.values()
            rows = self.insert_module(lookups[id(packed)], node, indices)
            pool = FunctionModule(
                float_forms.pool_bags_with_scatter,
                mode=POOLING_MODES[mode_index],
                padding_index=padding_index,
            )
            self.replace_with_module(node, pool, rows, indices, offsets, sample_weights)
