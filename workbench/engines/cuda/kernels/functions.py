"""Functions that the kernels share. Quantization follows core/qparams.py step by step."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from workbench.core.activation import ACTIVATION_KINDS
from workbench.core.qparams import MIN_SCALE
from workbench.engines import layer_params
from workbench.engines.cuda import layout

# A multiplication must round before the addition that follows it, to match the CPU bit for bit.
NO_FMA_OPTIONS = {"enable_fp_fusion": False}

INFINITY = tl.constexpr(float("inf"))
MIN_QUANT_SCALE = tl.constexpr(MIN_SCALE)
STATIC_QPARAMS_OFFSET = tl.constexpr(layout.STATIC_QPARAMS_OFFSET)
# Tensor cores multiply signed bytes, so this is subtracted from inputs and their zero points.
SIGNED_OFFSET = tl.constexpr(128)
# Adding 1.5 * 2**23 rounds half to even, and leaves the integer in the low bits.
ROUNDING_BIAS = tl.constexpr(12582912.0)
ROUNDING_BIAS_BITS = tl.constexpr(0x4B400000)


def get_activation_arguments(activation: Sequence[float]) -> dict[str, Any]:
    """Convert `Activation.to_optional_list()` to kernel arguments."""
    kind_index, slope, min_value, max_value = activation or (0, 0.0, 0.0, 0.0)
    kind = ACTIVATION_KINDS[int(kind_index)] if activation else "none"
    return {
        "ACTIVATION": kind,
        "slope": float(slope),
        "min_value": float(min_value),
        "max_value": float(max_value),
    }


def get_scheme_arguments(scheme: layer_params.Scheme) -> dict[str, Any]:
    is_static = scheme.input_mode == "static" and not scheme.dynamic_fallback
    mode = "static" if is_static else "symmetric" if scheme.input_symmetric else "asymmetric"
    return {
        "QUANT_MODE": "float" if scheme.input_mode == "float" else mode,
        "QUANT_MAX": scheme.input_max,
    }


@triton.jit
def get_float_pointer(packed: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return (packed + offset).to(tl.pointer_type(tl.float32))


@triton.jit
def has_same_input_quantization(packed: tl.tensor, other_packed: tl.tensor) -> tl.tensor:
    digest_pointer_type: tl.constexpr = tl.pointer_type(tl.int64)
    return tl.load(packed.to(digest_pointer_type)) == tl.load(other_packed.to(digest_pointer_type))


@triton.jit
def _clamp_values(x: tl.tensor, min_value: tl.tensor, max_value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, min_value, tl.PropagateNan.ALL), max_value, tl.PropagateNan.ALL)


@triton.jit
def apply_activation(
    x: tl.tensor,
    slope: tl.tensor,
    min_value: tl.tensor,
    max_value: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    if ACTIVATION == "piecewise-linear":
        x = _clamp_values(
            tl.where(x < 0, tl.where(slope == 0, 0.0, x * slope), x), min_value, max_value
        )
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu-tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "swish":
        x = x * tl.sigmoid(x * slope)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        # Near zero the sigmoid form loses precision to cancellation, so use the Taylor series.
        series = x + x * x * x * (x * x * (2 / 15) - 1 / 3)
        x = tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)
    elif ACTIVATION == "hardswish":
        x = x * _clamp_values(x * (1 / 6) + 0.5, 0.0, 1.0)
    elif ACTIVATION == "hardsigmoid":
        x = _clamp_values(x * (1 / 6) + 0.5, 0.0, 1.0)
    return x


@triton.jit
def replace_nan_with_infinity(x: tl.tensor) -> tl.tensor:
    """Make NaN visible to `tl.max`, which skips NaN but not infinity."""
    return tl.where(x == x, x, INFINITY)


@triton.jit
def compute_qparams(
    negative_absmax: tl.tensor,
    positive_absmax: tl.tensor,
    packed: tl.tensor,
    QUANT_MODE: tl.constexpr,
    QUANT_MAX: tl.constexpr,
) -> tl.tensor:
    """Return the scale and zero point for the range [-negative_absmax, positive_absmax].

    The scale is NaN if either bound is infinite, which makes the layer's outputs NaN.
    """
    negative_absmax = tl.maximum(negative_absmax, 0.0)
    positive_absmax = tl.maximum(positive_absmax, 0.0)
    magnitude, zeros = tl.maximum(negative_absmax, positive_absmax), tl.zeros_like(negative_absmax)
    if QUANT_MODE == "static":
        static_qparams = get_float_pointer(packed, STATIC_QPARAMS_OFFSET)
        scale, zero_point = zeros + tl.load(static_qparams), zeros + tl.load(static_qparams + 1)
    elif QUANT_MODE == "symmetric":
        scale = tl.maximum(tl.div_rn(magnitude, zeros + QUANT_MAX // 2), MIN_QUANT_SCALE)
        zero_point = zeros + (QUANT_MAX + 1) // 2
    else:
        magnitude = positive_absmax + negative_absmax
        scale = tl.maximum(tl.div_rn(magnitude, zeros + QUANT_MAX), MIN_QUANT_SCALE)
        zero_point = (tl.div_rn(negative_absmax, scale) + ROUNDING_BIAS) - ROUNDING_BIAS
    is_finite = magnitude < INFINITY
    nan = tl.full(negative_absmax.shape, 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)
    return tl.where(is_finite, scale, nan), tl.where(is_finite, zero_point, 0.0)


@triton.jit
def round_to_int32(x: tl.tensor) -> tl.tensor:
    """Round `x`, below 2**22 in magnitude. A GPU adds floats faster than it converts them."""
    return (x + ROUNDING_BIAS).to(tl.int32, bitcast=True) - ROUNDING_BIAS_BITS


@triton.jit
def convert_to_biased_float(
    stored: tl.tensor, WEIGHT_BITS: tl.constexpr, BIT_OFFSET: tl.constexpr
) -> tl.tensor:
    """Return 1.5 * 2**WEIGHT_BITS plus the signed integer at BIT_OFFSET of `stored`.

    The integer's bits become the highest bits of the float's mantissa.
    """
    mantissa_mask: tl.constexpr = ((1 << WEIGHT_BITS) - 1) << (23 - WEIGHT_BITS)
    base_bits: tl.constexpr = (127 + WEIGHT_BITS) << 23 | 1 << 22
    bits = stored.to(tl.uint8, bitcast=True).to(tl.int32) << (23 - WEIGHT_BITS - BIT_OFFSET)
    return (bits & mantissa_mask ^ base_bits).to(tl.float32, bitcast=True)


@triton.jit
def quantize_values(
    x: tl.tensor, scale: tl.tensor, zero_point: tl.tensor, QUANT_MAX: tl.constexpr
) -> tl.tensor:
    scaled = x * tl.div_rn(tl.zeros_like(scale) + 1, scale)
    scaled = tl.minimum(tl.maximum(scaled, -zero_point), QUANT_MAX - zero_point)
    return (round_to_int32(scaled) + (round_to_int32(zero_point) - SIGNED_OFFSET)).to(tl.int8)
