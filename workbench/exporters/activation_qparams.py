"""Which tensors an exported graph keeps in uint8, and with which qparams.

These runtimes quantize every static layer's output. Where no later layer requests qparams for it,
they are computed from the calibrated range.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from workbench.core.qparams import QParams
from workbench.engines.layer_params import Scheme, compute_input_qparams
from workbench.exporters.gemm_layer import GemmLayer
from workbench.graph.nodes import (
    aten,
    get_arguments,
    get_sole_user,
    is_call_to,
    is_float32,
    is_never_mutated,
)
from workbench.graph.qparams_propagation import Demand, Use, propagate_qparams

CLAMP_OPS = aten.relu, aten.relu6, aten.hardtanh
DATA_MOVEMENT_OPS = aten.cat, aten.upsample_nearest2d, aten.squeeze, aten.unsqueeze, aten.flatten
SELECTING_OPS = *CLAMP_OPS, aten.max_pool2d  # they pass on some of their values unchanged
ARITHMETIC_OPS = aten.add, aten.mul, aten.leaky_relu, aten.sigmoid, aten.avg_pool2d


class ActivationQParams(NamedTuple):
    stored: dict[Node, QParams]  # in the graph's order
    layer_outputs: dict[Node, QParams]  # for each layer; those of its clamp, if it has one


def _find_requested_qparams(graph: Graph, layers: Mapping[Node, GemmLayer]) -> dict[Node, QParams]:
    def get_uses(node: Node, demand: Demand[QParams]) -> Iterator[Use[QParams]]:
        request = demand.chosen_use
        for x in node.all_input_nodes:
            if node in layers and x is node.args[0]:
                yield Use(x, layers[node].input_qparams, is_shareable=True)
            elif request and is_float32(x) and is_call_to(node, *DATA_MOVEMENT_OPS, *SELECTING_OPS):
                is_shareable = request.is_shareable and is_call_to(node, *DATA_MOVEMENT_OPS)
                yield Use(x, request.qparams, is_shareable, is_forwarded=True)
            else:
                yield Use(x)  # it reads a dequantized copy

    return propagate_qparams(graph, get_uses)


def _compute_output_qparams(
    layer: GemmLayer, output_node: Node, requested: Mapping[Node, QParams]
) -> QParams:
    """Cover the calibrated range, less what the next operators would clip anyway."""
    assert layer.output_range is not None
    lower_limit, upper_limit = -math.inf, math.inf
    if is_call_to(output_node, aten.hardtanh):
        lower_limit, upper_limit = (
            get_arguments(output_node)["min_val"],
            get_arguments(output_node)["max_val"],
        )
    elif is_call_to(output_node, aten.relu, aten.relu6):
        lower_limit, upper_limit = 0.0, 6.0 if is_call_to(output_node, aten.relu6) else math.inf
    elif (leaky_relu := get_sole_user(output_node, aten.leaky_relu)) and leaky_relu in requested:
        qparams, slope = requested[leaky_relu], get_arguments(leaky_relu)["negative_slope"]
        scale, zero_point = float(qparams.scale), int(qparams.zero_point)
        if slope > 0:
            lower_limit = -(zero_point + 0.5) * scale / slope
            upper_limit = (qparams.quant_max - zero_point) * scale
    min_value = torch.tensor(max(layer.output_range[0], lower_limit))
    max_value = torch.tensor(min(layer.output_range[1], upper_limit))
    return compute_input_qparams(min_value, max_value, Scheme())


def plan_activation_qparams(
    graph: Graph, static_layers: Mapping[Node, GemmLayer], quantized_outputs: set[Node]
) -> ActivationQParams:
    """All `static_layers` read uint8, and those in `quantized_outputs` write it too."""
    requested, plan = _find_requested_qparams(graph, static_layers), ActivationQParams({}, {})
    for node in graph.nodes:
        if node in quantized_outputs:
            output_node = get_sole_user(node, *CLAMP_OPS) or node
            qparams = requested.get(output_node) or _compute_output_qparams(
                static_layers[node], output_node, requested
            )
            plan.stored[output_node] = plan.layer_outputs[node] = qparams
        elif is_call_to(node, *DATA_MOVEMENT_OPS, *SELECTING_OPS, *ARITHMETIC_OPS):
            output_node = (is_call_to(node, aten.add) and get_sole_user(node, aten.relu)) or node
            operands = list(filter(is_float32, node.all_input_nodes))
            has_stored_operands = operands and all(x in plan.stored for x in operands)
            if output_node in requested and has_stored_operands and is_never_mutated(output_node):
                plan.stored[output_node] = requested[output_node]
    return plan
