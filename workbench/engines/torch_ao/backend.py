"""The layer operators, implemented with torch's quantized kernels.

Each layer runs separately, with float input and output. That reproduces the arithmetic of torch's
engines, but not the speed of torch.ao's fused static graph.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from workbench.core.qparams import QParams
from workbench.core.torch_internals import create_quantized_tensor, get_tensor_version
from workbench.core.window import Window
from workbench.engines import reference, shapes
from workbench.engines.layer_params import QuantizedLayerParams, Scheme, compute_input_qparams
from workbench.engines.packing import get_scheme, read_header, unpack_params

TORCH_AO_ENGINE_NAMES = ("fbgemm", "x86", "onednn", "qnnpack")
FIRST_ENGINE_ID = 100  # in a packed header, above the ids of the C++ engines

_lock = threading.RLock()
_prepacked_layers = WeakTensorKeyDictionary()
quantized_ops = torch.ops.quantized


@contextmanager
def use_torch_ao_engine(name: str | None) -> Iterator[None]:
    """Select torch's process-wide quantized engine under a lock, and restore it on exit.

    If `name` is None, only acquire the lock and suppress warnings.
    """
    with _lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # every call emits a deprecation warning
        previous_name = get_current_engine_name() if name else "none"
        try:
            if name:
                torch.backends.quantized.engine = name
            yield
        finally:
            if previous_name != "none":
                torch.backends.quantized.engine = previous_name


def get_current_engine_name() -> str:
    return torch.backends.quantized.engine


def get_unavailable_reason(name: str) -> str:
    """Return why the engine `name` cannot run on this machine, or an empty string."""
    supported_names = getattr(getattr(torch.backends, "quantized", None), "supported_engines", ())
    if name not in supported_names or not hasattr(quantized_ops, "linear_prepack"):
        return "this build of torch does not have it"
    return ""


def _create_qint8_weight(quantized_weight: Tensor, scale: Tensor) -> Tensor:
    values = quantized_weight.float() * scale.view(-1, *[1] * (quantized_weight.dim() - 1))
    if (scale == scale[0]).all():
        return torch.quantize_per_tensor(values, float(scale[0]), 0, torch.qint8)
    zero_points = torch.zeros(len(scale), dtype=torch.int64)
    return torch.quantize_per_channel(values, scale.double(), zero_points, 0, torch.qint8)


def _run_static_op(
    op: Any, x: Tensor, prepacked_weight: Any, input_qparams: QParams, output_qparams: QParams
) -> Tensor:
    quantized_values = input_qparams.quantize(x).to(torch.uint8)
    quantized_input = create_quantized_tensor(
        quantized_values, float(input_qparams.scale), int(input_qparams.zero_point)
    )
    scale, zero_point = float(output_qparams.scale), int(output_qparams.zero_point)
    return op(quantized_input, prepacked_weight, scale, zero_point).dequantize()


def _get_static_qparams(params: QuantizedLayerParams, scheme: Scheme) -> tuple[QParams, QParams]:
    """Return the input and output qparams, since torch's static kernels quantize both."""
    assert params.output_range is not None
    min_value, max_value = params.output_range
    assert params.input_qparams is not None
    return params.input_qparams, compute_input_qparams(min_value, max_value, scheme)


def _get_prepacked_layer(packed: Tensor, prepack: Any) -> tuple[QuantizedLayerParams, Scheme, Any]:
    """Return the params, scheme and torch's prepacked weights, cached until `packed` changes."""
    version, prepacked_layer = _prepacked_layers.get(packed, (None, None))
    if version != get_tensor_version(packed):
        params = unpack_params(packed.clone())  # a view would keep the weak key alive
        prepacked_layer = params, get_scheme(read_header(packed)), prepack(params)
        _prepacked_layers[packed] = get_tensor_version(packed), prepacked_layer
    return prepacked_layer


def _get_engine_name(packed: Tensor) -> str:
    return TORCH_AO_ENGINE_NAMES[read_header(packed).engine_id - FIRST_ENGINE_ID]


def _prepack_linear(params: QuantizedLayerParams) -> Any:
    if params.output_range is not None:
        return quantized_ops.linear_prepack(
            _create_qint8_weight(params.quantized_weight, params.weight_scale[:, 0]), params.bias
        )
    ones = torch.ones(len(params.quantized_weight))
    return quantized_ops.linear_prepack(
        _create_qint8_weight(params.quantized_weight, ones), 0 * ones
    )


def linear(x: Tensor, packed: Tensor, out_channels: int) -> Tensor:
    reference.require_size(x.shape[-1], read_header(packed).k, "features")
    if x.numel() == 0:
        return shapes.linear(x, packed, out_channels)
    with use_torch_ao_engine(_get_engine_name(packed)):
        params, scheme, prepacked_weight = _get_prepacked_layer(packed, _prepack_linear)
        assert params.input_multiplier is not None
        rows = x.reshape(-1, x.shape[-1]) * params.input_multiplier
        qparams = reference.choose_input_qparams(rows, params, scheme, 1)
        if params.output_range is not None:
            y = _run_static_op(
                quantized_ops.linear, rows, prepacked_weight, *_get_static_qparams(params, scheme)
            )
            return (y + 0 * qparams.scale).view(*x.shape[:-1], out_channels)  # propagates NaN rows
        # Append a row of 0 and a row of 255: torch then picks a scale of 1 and a zero point of 0,
        # which leaves quantized_input unchanged.
        quantized_input = functional.pad(qparams.quantize(rows).nan_to_num_(), (0, 0, 0, 2))
        quantized_input[-1] = 255
        accumulators = quantized_ops.linear_dynamic(quantized_input, prepacked_weight, False)[:-2]
    centered_accumulators = accumulators - qparams.zero_point * params.quantized_weight.sum(1)
    y = centered_accumulators * (qparams.scale * params.weight_scale[:, 0]) + params.bias
    return y.view(*x.shape[:-1], out_channels)


def conv(
    x: Tensor,
    packed: Tensor,
    out_channels: int,
    window_params: list[int],
    channels_last: bool,
    static_bits: int,
    dynamic_fallback: bool = False,
) -> Tensor:
    in_channels = read_header(packed).channel_count
    reference.require_size(x.shape[1], in_channels, "channels")
    window = Window.from_list(window_params)
    padding_before, padding_after = window.padding_before, window.padding_after

    def prepack_conv(params: QuantizedLayerParams) -> Any:
        quantized_weight = (
            params.quantized_weight.unflatten(1, (*window.kernel_size, -1))
            .movedim(-1, 1)
            .contiguous()
        )
        weight = _create_qint8_weight(quantized_weight, params.weight_scale[:, 0])
        groups = in_channels // quantized_weight.shape[1]
        return quantized_ops.conv2d_prepack(
            weight, params.bias, window.stride, padding_before, window.dilation, groups
        )

    output = shapes.conv(x, packed, out_channels, window_params, channels_last)
    if x.shape[0] == 0:
        return output
    with use_torch_ao_engine(_get_engine_name(packed)):
        params, scheme, prepacked_weight = _get_prepacked_layer(packed, prepack_conv)
        assert params.input_multiplier is not None
        x = x * params.input_multiplier[:, None, None]
        padded_input = functional.pad(
            x, (0, padding_after[1] - padding_before[1], 0, padding_after[0] - padding_before[0])
        )
        y = _run_static_op(
            quantized_ops.conv2d,
            padded_input,
            prepacked_weight,
            *_get_static_qparams(params, scheme),
        )
    return torch.add(y, 0 * reference.choose_input_qparams(x, params, scheme, 3).scale, out=output)


shapes.register_layer_ops("workbench_torch", linear, conv)
OPS = shapes.collect_ops("workbench_torch", linear, conv)


@cache
def is_kernel_saturating(
    name: str, kernel_size: tuple[int, ...] = (), groups: int = 1, group_width: int = 16
) -> bool:
    """Return whether this CPU's kernel for a layer shape saturates on the largest operands.

    An empty `kernel_size` selects a linear layer. `group_width` is the number of input channels
    per group.
    """
    out_channels, in_channels = (groups if group_width == 1 else groups * 8), groups * group_width
    quantized_weight = torch.full((out_channels, group_width, *kernel_size), 127, dtype=torch.int8)
    expected_accumulator = 255.0 * 127 * quantized_weight[0].numel()
    input_qparams, output_qparams = (
        QParams(torch.tensor(scale), torch.tensor(0.0), 0, 255)
        for scale in (1.0, expected_accumulator / 200)
    )
    with use_torch_ao_engine(name):
        weight = _create_qint8_weight(quantized_weight, torch.ones(out_channels))
        bias = torch.zeros(out_channels)
        if kernel_size:
            op = quantized_ops.conv2d
            x = torch.full((1, in_channels, *(size + 4 for size in kernel_size)), 255.0)
            # torch has special kernels for "same" padding, which may saturate where others do not.
            prepacked_variants = [
                quantized_ops.conv2d_prepack(weight, bias, (1, 1), padding, (1, 1), groups)
                for padding in ((0, 0), [size // 2 for size in kernel_size])
            ]
        else:
            op, x = quantized_ops.linear, torch.full((4, in_channels), 255.0)
            prepacked_variants = [quantized_ops.linear_prepack(weight, bias)]
        return any(
            _run_static_op(op, x, prepacked_weight, input_qparams, output_qparams).max()
            < 0.98 * expected_accumulator
            for prepacked_weight in prepacked_variants
        )
