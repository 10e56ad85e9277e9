"""The .pte exporter, for ExecuTorch with XNNPACK."""

from collections import Counter
from pathlib import Path
from typing import Any

import executorch.kernels.quantized  # noqa: F401 - for quantize ops outside the delegate
import torch
from executorch import exir, version
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils import quant_utils
from executorch.exir.backend.utils import get_delegates
from executorch.runtime import Runtime
from torch import Tensor
from torch.fx import GraphModule, Node

from workbench.core.qparams import QParams
from workbench.core.torch_internals import get_op_schema
from workbench.exporters.capture import Capture, get_layer_name
from workbench.exporters.dialect import Dialect, FunctionModule
from workbench.exporters.error_attribution import attribute_errors_to_layer, make_layer_error
from workbench.exporters.gemm_layer import ConvParams, GemmLayer, apply_weight
from workbench.exporters.lowering import lower_graph
from workbench.exporters.result import Runner, WrittenModel

quantized_ops = torch.ops.quantized_decomposed
MAX_XNNPACK_RANK = 6
INT8_ARGUMENTS = {"quant_min": -128, "quant_max": 127, "dtype": torch.int8}


def _run_static_layer(
    x: Tensor,
    quantized_weight: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor,
    conv: ConvParams | None,
) -> Tensor:
    weight = quantized_ops.dequantize_per_channel(
        quantized_weight, scale, zero_point, 0, -127, 127, torch.int8
    )
    return apply_weight(x, weight, bias, conv)


def _run_dynamic_layer(x: Tensor, **constants: Any) -> Tensor:
    """Emit per-tensor dynamic quantization, which XNNPACK runs per token or per image."""
    scale, zero_point = quantized_ops.choose_qparams.tensor(x, -128, 127, 2**-23, torch.int8)
    quantized_input = quantized_ops.quantize_per_tensor.tensor(
        x, scale, zero_point, **INT8_ARGUMENTS
    )
    x = quantized_ops.dequantize_per_tensor.tensor(
        quantized_input, scale, zero_point, **INT8_ARGUMENTS
    )
    return _run_static_layer(x, **constants)


class _XnnpackDialect(Dialect):
    cat_requantizes = False

    def create_quantize(self, qparams: QParams) -> FunctionModule:
        op = quantized_ops.quantize_per_tensor.default
        return FunctionModule(
            op,
            scale=float(qparams.scale),
            zero_point=int(qparams.zero_point) - 128,
            **INT8_ARGUMENTS,
        )

    def create_dequantize(self, qparams: QParams) -> FunctionModule:
        op = quantized_ops.dequantize_per_tensor.default
        return FunctionModule(
            op,
            scale=float(qparams.scale),
            zero_point=int(qparams.zero_point) - 128,
            **INT8_ARGUMENTS,
        )

    def should_quantize_output(self, layer: GemmLayer) -> bool:
        return True

    def _get_layer_constants(self, layer: GemmLayer) -> dict[str, Any]:
        quantized_weight = layer.params.quantized_weight
        if (quantized_weight == -128).any():
            self.record_difference(
                layer.name, "weights of -128 became -127, which is XNNPACK's minimum"
            )
        return {
            "quantized_weight": layer.to_torch_layout(quantized_weight.clamp(min=-127)),
            "scale": layer.weight_scale,
            "zero_point": torch.zeros(len(quantized_weight), dtype=torch.int64),
            "bias": layer.bias,
            "conv": layer.conv,
        }

    def create_qdq_layer(self, layer: GemmLayer) -> FunctionModule:
        return FunctionModule(_run_static_layer, **self._get_layer_constants(layer))

    def create_float_io_layer(self, layer: GemmLayer) -> FunctionModule | None:
        scheme, conv = layer.scheme, layer.conv
        if conv and (conv.groups > 1 or not conv.has_symmetric_padding):
            # XNNPACK has no such dynamic convolution, and takes only constant float weights.
            self.record_difference(layer.name, "the weights and the GEMM are in float")
            weight = layer.to_torch_layout(layer.params.dequantize_weight(None))
            return FunctionModule(apply_weight, weight=weight, bias=layer.bias, conv=conv)
        if (scheme.input_mode, scheme.input_bits, scheme.input_symmetric) != ("row", 8, False):
            self.record_difference(layer.name, "inputs get dynamic 8-bit scales per token or image")
        return FunctionModule(_run_dynamic_layer, **self._get_layer_constants(layer))


class _RankLimitedPartitioner(XnnpackPartitioner):
    """XnnpackPartitioner delegates tensors of any rank, and the file then fails to load."""

    def get_matched_nodes_from_configs(self, program: Any) -> list[list[Node]]:
        def has_supported_rank(node: Node) -> bool:
            values = (operand.meta.get("val") for operand in (node, *node.all_input_nodes))
            return all(getattr(value, "ndim", 0) <= MAX_XNNPACK_RANK for value in values)

        matches = super().get_matched_nodes_from_configs(program)
        return [match for match in matches if all(map(has_supported_rank, match))]


def _is_int8_op(node: Node) -> bool:
    """Check for an input whose dequantize the partitioner tagged as implicit in XNNPACK."""
    sources = node.all_input_nodes[:2]
    if node.name.startswith(("aten_relu", "aten_hardtanh")) and _is_int8_op(sources[0]):
        return all(map(quant_utils.is_quant, node.users))  # then it is fused into its producer
    return any(quant_utils.is_tagged_as_implicit_q_dq(source) for source in sources)


def _get_op_nodes(module: GraphModule) -> list[tuple[str, Node]]:
    schemas = ((get_op_schema(node.target), node) for node in module.graph.nodes)
    return [(schema.name.partition("::")[2], node) for schema, node in schemas if schema]


def _count_ops(module: GraphModule) -> tuple[Counter[str], Counter[str]]:
    int8_ops = Counter[str]()
    other_ops = Counter(f"{name} (not XNNPACK)" for name, _ in _get_op_nodes(module))
    for delegate in get_delegates(module.graph):
        delegated_module = getattr(module, delegate.name).original_module.graph_module
        for name, node in _get_op_nodes(delegated_module):
            if not (quant_utils.is_tagged_as_implicit_q_dq(node) or quant_utils.is_qparam(node)):
                is_qdq_op = quant_utils.is_quant(node) or quant_utils.is_dequant(node)
                (int8_ops if _is_int8_op(node) and not is_qdq_op else other_ops)[name] += 1
    return int8_ops, other_ops


def _require_kernels(module: GraphModule) -> None:
    registered_ops = {
        name.partition(".")[0] for name in Runtime.get().operator_registry.operator_names
    }
    for _, node in _get_op_nodes(module):
        if (op := get_op_schema(node.target).name) not in registered_ops:
            raise make_layer_error(
                get_layer_name(node), ".pte", f"ExecuTorch has no kernel for {op}"
            )


def load_runner(path: Path) -> Runner:
    program = Runtime.get().load_program(path.read_bytes())  # its methods do not keep it alive
    return lambda inputs: program.load_method("forward").execute(inputs)


def write_model(capture: Capture, path: Path) -> WrittenModel:
    with attribute_errors_to_layer(".pte"):
        module = capture.trace_graph("reference", allow_dynamic_shapes=False)
    dialect = _XnnpackDialect()
    with attribute_errors_to_layer(".pte", module.graph):
        lower_graph(module, capture.model, dialect)
        edge_program = exir.to_edge_transform_and_lower(
            capture.export_program(module),
            partitioner=[_RankLimitedPartitioner()],
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        )
        int8_ops, other_ops = _count_ops(edge_program.exported_program().graph_module)
        program = edge_program.to_executorch()
        _require_kernels(program.exported_program().graph_module)
        with path.open("wb") as file:
            program.write_to_file(file)
        runner = load_runner(path)
    return WrittenModel(
        f"ExecuTorch {version.__version__}",
        runner,
        int8_ops,
        other_ops,
        dialect.describe_differences(),
    )
