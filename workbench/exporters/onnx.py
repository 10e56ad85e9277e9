"""The .onnx exporter. It emits the patterns that ONNX Runtime fuses into integer kernels."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import onnxscript.optimizer
import torch
from torch import Tensor

from workbench.core.qparams import QParams
from workbench.engines.layer_params import Scheme, compute_dynamic_qparams
from workbench.engines.packing import find_int16_accumulation_length
from workbench.exporters.capture import Capture
from workbench.exporters.dialect import Dialect, FunctionModule
from workbench.exporters.error_attribution import attribute_errors_to_layer
from workbench.exporters.gemm_layer import ConvParams, GemmLayer, apply_weight
from workbench.exporters.lowering import lower_graph
from workbench.exporters.result import Runner, WrittenModel

OPSET = 23
INTEGER_OP_PREFIXES = (
    "QLinear",
    "MatMulInteger",
    "ConvInteger",
    "DynamicQuantizeMatMul",
    "NhwcMaxPool",
)
UNSIGNED_WEIGHT_DIFFERENCE = (
    "the weights are unsigned, since signed ones could saturate on AVX2. That is slower: quantize "
    "with target='onnx' to avoid it"
)
CUSTOM_SCHEME_DIFFERENCE = (
    "per-token scales, or others that ONNX has no op for, take several more ops. That is "
    "slower: quantize with target='onnx' to avoid it"
)


def _emit_onnx_op(
    op: str, *inputs: Tensor, dtype: torch.dtype, shape: Any, **attributes: Any
) -> Tensor:
    return torch.onnx.ops.symbolic(op, inputs, attributes, dtype=dtype, shape=shape, version=OPSET)


def _quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return _emit_onnx_op("QuantizeLinear", x, scale, zero_point, dtype=torch.uint8, shape=x.shape)


def _dequantize_linear(quantized: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    inputs = quantized, scale, zero_point
    return _emit_onnx_op(
        "DequantizeLinear", *inputs, dtype=torch.float32, shape=quantized.shape, axis=0
    )


def _get_qparams_constants(qparams: QParams, prefix: str = "") -> dict[str, Tensor]:
    scale, zero_point = qparams.scale, qparams.zero_point.to(torch.uint8)
    return {f"{prefix}scale": scale, f"{prefix}zero_point": zero_point}


def _run_qdq_conv(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor,
    bias_scale: Tensor,
    bias_zero_point: Tensor,
    conv: ConvParams,
) -> Tensor:
    float_weight = _dequantize_linear(weight, scale, zero_point)
    return apply_weight(
        x, float_weight, _dequantize_linear(bias, bias_scale, bias_zero_point), conv
    )


def _compute_accumulators(
    x: Tensor, weight: Tensor, conv: ConvParams | None, *zero_points: Tensor
) -> Tensor:
    if conv is None:
        shape = *x.shape[:-1], weight.shape[1]
        return _emit_onnx_op(
            "MatMulInteger", x, weight, *zero_points, dtype=torch.int32, shape=shape
        )
    return _emit_onnx_op(
        "ConvInteger",
        *(x, weight, *zero_points),
        dtype=torch.int32,
        shape=apply_weight(x.float(), weight.float(), None, conv).shape,
        strides=conv.window.stride,
        dilations=conv.window.dilation,
        pads=conv.window.padding_before + conv.window.padding_after,
        group=conv.groups,
    )


def _run_per_tensor_layer(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor,
    conv: ConvParams | None,
    input_scale: Any = None,
    input_zero_point: Any = None,
) -> Tensor:
    """Quantize `x` per tensor, dynamically if `input_scale` is None, and apply the layer."""
    if input_scale is None:
        x, input_scale, input_zero_point = torch.onnx.ops.symbolic_multi_out(
            "DynamicQuantizeLinear",
            [x],
            dtypes=[torch.uint8, torch.float32, torch.uint8],
            shapes=[x.shape, [], []],
            version=OPSET,
        )
    else:
        x = _quantize_linear(x, input_scale, input_zero_point)
    return (
        _compute_accumulators(x, weight, conv, input_zero_point, zero_point).float()
        * (input_scale * scale)
        + bias
    )


def _run_custom_scheme_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor,
    weight_sums: Tensor,
    null_zero_point: Tensor,
    scheme: Scheme,
) -> Tensor:
    """Quantize `x` with explicit operators, for a `scheme` that DynamicQuantizeLinear lacks."""
    qparams = compute_dynamic_qparams(x, scheme, 1)
    quantized_input = qparams.quantize(x).to(torch.uint8)
    accumulators = _compute_accumulators(quantized_input, weight, None, null_zero_point, zero_point)
    accumulators = accumulators - qparams.zero_point.int() * weight_sums
    return accumulators.float() * (qparams.scale * scale) + bias


class _OnnxDialect(Dialect):
    cat_requantizes = True

    def create_quantize(self, qparams: QParams) -> FunctionModule:
        return FunctionModule(_quantize_linear, **_get_qparams_constants(qparams))

    def create_dequantize(self, qparams: QParams) -> FunctionModule:
        return FunctionModule(_dequantize_linear, **_get_qparams_constants(qparams))

    def should_quantize_output(self, layer: GemmLayer) -> bool:
        return layer.conv is not None  # a linear layer can output float32, with no rounding

    def _get_non_saturating_weight(self, layer: GemmLayer) -> tuple[Tensor, Tensor]:
        """Return the weight and its zero point: int8 if pair sums fit int16, otherwise uint8."""
        weight = layer.params.quantized_weight
        if find_int16_accumulation_length(weight):
            return weight, weight.new_zeros(())
        self.record_difference(layer.name, UNSIGNED_WEIGHT_DIFFERENCE)
        return _to_unsigned(weight)

    def create_qdq_layer(self, layer: GemmLayer) -> FunctionModule:
        weight, zero_point = self._get_non_saturating_weight(layer)
        bias_scale = layer.weight_scale * layer.input_qparams.scale
        quantized_bias = (layer.bias / bias_scale).round().int()
        return FunctionModule(
            _run_qdq_conv,
            weight=layer.to_torch_layout(weight),
            scale=layer.weight_scale,
            zero_point=zero_point.expand(len(weight)),
            bias=quantized_bias,
            bias_scale=bias_scale,
            bias_zero_point=torch.zeros_like(quantized_bias),
            conv=layer.conv,
        )

    def create_float_io_layer(self, layer: GemmLayer) -> FunctionModule | None:
        scheme = layer.scheme
        is_static = scheme.input_mode == "static"
        input_constants = _get_qparams_constants(layer.input_qparams, "input_") if is_static else {}
        has_native_scheme = is_static or scheme == Scheme(input_mode="tensor")
        if layer.conv:
            if not has_native_scheme:
                return None
            # ConvInteger pairs the weights in another order, so int8 weights could saturate.
            weight, zero_point = _to_unsigned(layer.params.quantized_weight)
            return FunctionModule(
                _run_per_tensor_layer,
                weight=layer.to_torch_layout(weight),
                scale=layer.weight_scale[:, None, None],
                zero_point=zero_point,
                bias=layer.bias[:, None, None],
                conv=layer.conv,
                **input_constants,
            )
        weight, zero_point = self._get_non_saturating_weight(layer)
        constants = {
            "weight": weight.T,
            "scale": layer.weight_scale,
            "zero_point": zero_point,
            "bias": layer.bias,
        }
        if has_native_scheme:
            return FunctionModule(_run_per_tensor_layer, **constants, conv=None, **input_constants)
        self.record_difference(layer.name, CUSTOM_SCHEME_DIFFERENCE)
        return FunctionModule(
            _run_custom_scheme_linear,
            **constants,
            weight_sums=layer.params.quantized_weight.sum(1, dtype=torch.int32),
            null_zero_point=torch.zeros((), dtype=torch.uint8),
            scheme=scheme,
        )


def _to_unsigned(weight: Tensor) -> tuple[Tensor, Tensor]:
    return (weight.short() + 128).to(torch.uint8), torch.tensor(128, dtype=torch.uint8)


def _create_session(path: Path, optimized_path: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only, since errors are also raised
    options.intra_op_num_threads = torch.get_num_threads()
    options.optimized_model_filepath = str(optimized_path or "")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def load_runner(path: Path) -> Runner:
    return _create_runner(_create_session(path))


def _create_runner(session: Any) -> Runner:
    input_names = [argument.name for argument in session.get_inputs()]

    def run_session(inputs: Sequence[Tensor]) -> list[Tensor]:
        feeds = {name: x.numpy() for name, x in zip(input_names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feeds)]

    return run_session


def _finalize_metadata(model: Any, capture: Capture) -> None:
    """Name the dynamic sizes, and remove the stack traces, which contain local paths."""
    names: dict[str, int | str] = {}
    for value, shape in zip(model.graph.inputs, capture.shapes.values(), strict=True):
        names |= {
            str(traced_size): named_size
            for traced_size, named_size in zip(value.shape, shape, strict=True)
        }
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        values += node.outputs
    for value in values:
        value.metadata_props.clear()
        if value.shape is not None and not value.shape.is_static():
            value.shape = type(value.shape)([names.get(str(size), size) for size in value.shape])
    model.graph.metadata_props.clear()


def write_model(capture: Capture, path: Path) -> WrittenModel:
    with attribute_errors_to_layer(".onnx"):
        module = capture.trace_graph("reference", allow_dynamic_shapes=True)
    dialect = _OnnxDialect()
    with (
        attribute_errors_to_layer(".onnx", module.graph),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        lower_graph(module, capture.model, dialect)
        program = capture.export_program(module)
        capture.record_shapes(program)
        onnx_program = torch.onnx.export(
            program,
            input_names=list(capture.inputs),
            output_names=capture.output_names,
            opset_version=OPSET,
            optimize=False,  # torch's optimizer adds RotaryEmbedding ops that fail on a batch
            verbose=False,
        )
        assert onnx_program is not None
        onnxscript.optimizer.optimize(onnx_program.model)
        _finalize_metadata(onnx_program.model, capture)
        onnx_program.save(path)
        session = _create_session(
            path, optimized_path := Path(temporary_directory, "optimized.onnx")
        )
        op_counts = Counter(node.op_type for node in onnx.load(optimized_path).graph.node)
    int8_ops = Counter(
        {op: count for op, count in op_counts.items() if op.startswith(INTEGER_OP_PREFIXES)}
    )
    runtime = f"ONNX Runtime {onnxruntime.__version__}"
    return WrittenModel(
        runtime,
        _create_runner(session),
        int8_ops,
        op_counts - int8_ops,
        dialect.describe_differences(),
    )
