"""Quantization of inputs whose range spans programs: images, per-tensor inputs and long rows."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.engines.cuda.kernels.functions import (
    NO_FMA_OPTIONS,
    SIGNED_OFFSET,
    compute_qparams,
    get_float_pointer,
    get_scheme_arguments,
    quantize_values,
    replace_nan_with_infinity,
)
from workbench.engines.cuda.kernels.rows import GemmInput
from workbench.engines.cuda.layout import MatrixSpec
from workbench.engines.cuda.tiles import round_up_to_power_of_two

ELEMENTS_PER_PROGRAM = 4096
MAX_BLOCK_CHANNELS = 128


@triton.jit
def _store_atomic_max(pointer: tl.tensor, value: tl.tensor) -> None:
    """Compare as int32: non-negative floats are ordered as their bits are, with NaN last."""
    bits = tl.abs(value).to(tl.int32, bitcast=True)
    tl.atomic_max(pointer.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit(
    do_not_specialize=["height", "padding_top", "padding_left", "padded_height", "ranges_stride"]
)
def quantize_images_kernel(
    source: tl.tensor,
    packed: tl.tensor,
    ranges: tl.tensor,
    quantized_input: tl.tensor,
    qparams: tl.tensor,
    multiplier_offset: tl.tensor,
    ranges_stride: tl.tensor,
    sample_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    pixel_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    padding_top: tl.tensor,
    padding_left: tl.tensor,
    padded_height: tl.tensor,
    padded_width: tl.tensor,
    group_channels: tl.tensor,
    padded_group_channels: tl.tensor,
    padded_channels: tl.tensor,
    QUANT_MODE: tl.constexpr,
    QUANT_MAX: tl.constexpr,
    PREFER_STATIC: tl.constexpr,
    HAS_GROUP_PADDING: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Quantize `source` into `quantized_input`, or if that is None, only update `ranges`."""
    pixel_count = padded_height * padded_width
    channel_block_count = tl.cdiv(padded_channels, BLOCK_CHANNELS)
    pixel_block_count = tl.cdiv(pixel_count, BLOCK_PIXELS)
    program = tl.program_id(0)
    sample = (program // (channel_block_count * pixel_block_count)).to(tl.int64)
    pixel_block = (program // channel_block_count % pixel_block_count).to(tl.int64)
    pixel = pixel_block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    first_channel = program % channel_block_count * BLOCK_CHANNELS
    padded_channel = first_channel + tl.arange(0, BLOCK_CHANNELS)[None, :]
    if HAS_GROUP_PADDING:
        channel_in_group = padded_channel % padded_group_channels
        channel = padded_channel // padded_group_channels * group_channels + channel_in_group
        channel_mask = (channel_in_group < group_channels) & (padded_channel < padded_channels)
    else:
        channel, channel_mask = padded_channel, padded_channel < group_channels
    row = (pixel.to(tl.int32) // padded_width - padding_top).to(tl.int64)
    column = (pixel.to(tl.int32) % padded_width - padding_left).to(tl.int64)
    mask = channel_mask & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    source += sample * sample_stride + row * row_stride + column * pixel_stride
    x = tl.load(source + channel.to(tl.int64) * channel_stride, mask, 0.0).to(tl.float32)
    x = tl.where(
        mask, x * tl.load(get_float_pointer(packed, multiplier_offset) + channel, channel_mask), 0.0
    )

    ranges += sample * ranges_stride
    if quantized_input is None or QUANT_MODE == "static":
        negative_absmax = tl.maximum(tl.max(-x), 0.0)
        positive_absmax = tl.maximum(tl.max(replace_nan_with_infinity(x)), 0.0)
    else:
        negative_absmax, positive_absmax = tl.load(ranges), tl.load(ranges + 1)
    if quantized_input is None:
        _store_atomic_max(ranges, negative_absmax)
        _store_atomic_max(ranges + 1, positive_absmax)
    else:
        scale, zero_point = compute_qparams(
            negative_absmax, positive_absmax, packed, QUANT_MODE, QUANT_MAX
        )
        if PREFER_STATIC:
            static_scale, static_zero_point = compute_qparams(
                negative_absmax, positive_absmax, packed, "static", QUANT_MAX
            )
            is_covered = (negative_absmax <= (static_zero_point + 0.5) * static_scale) & (
                positive_absmax <= (QUANT_MAX - static_zero_point + 0.5) * static_scale
            )
            scale = tl.where(is_covered, static_scale, scale)
            zero_point = tl.where(is_covered, static_zero_point, zero_point)
        if (program % (channel_block_count * pixel_block_count) == 0) | (scale != scale):
            _store_atomic_max(qparams + 2 * sample, scale)
            tl.store(qparams + 2 * sample + 1, zero_point - SIGNED_OFFSET)
        # All qparams represent 0.0 exactly, so the spatial padding gets the zero point.
        quantized = tl.where(channel_mask, quantize_values(x, scale, zero_point, QUANT_MAX), 0)
        destination = (
            quantized_input + (sample * pixel_count + pixel) * padded_channels + padded_channel
        )
        tl.store(destination, quantized, (pixel < pixel_count) & (padded_channel < padded_channels))


def quantize_images(
    x: Tensor, packed: Tensor, spec: MatrixSpec, padding: Sequence[int] = (0,) * 4
) -> GemmInput:
    """Quantize NCHW `x` to padded NHWC. `padding` is (top, bottom, left, right)."""
    sample_count, channel_count, height, width = x.shape
    padding_top, padding_bottom, padding_left, padding_right = padding
    has_group_padding = spec.groups > 1 and spec.padded_tap_length != spec.tap_length
    padded_channels = spec.groups * spec.padded_tap_length
    quantized_input = x.new_empty(
        sample_count,
        padding_top + height + padding_bottom,
        padding_left + width + padding_right,
        padded_channels,
        dtype=torch.int8,
    )
    ranges, qparams = x.new_zeros(2, sample_count + sample_count % 2, 2, dtype=torch.float32)
    pixel_count = quantized_input.shape[1] * quantized_input.shape[2]
    block_channels = min(
        round_up_to_power_of_two(padded_channels),
        MAX_BLOCK_CHANNELS if pixel_count > 1 else ELEMENTS_PER_PROGRAM,
    )
    block_pixels = ELEMENTS_PER_PROGRAM // block_channels if pixel_count > 1 else 1
    scheme_arguments = get_scheme_arguments(spec.scheme)
    is_static = scheme_arguments["QUANT_MODE"] == "static"
    programs_per_sample = -(-pixel_count // block_pixels) * -(-padded_channels // block_channels)
    for destination in (quantized_input,) if is_static else (None, quantized_input):
        quantize_images_kernel[(sample_count * programs_per_sample,)](
            x,
            packed,
            ranges,
            destination,
            qparams,
            spec.offsets.input_multiplier,
            0 if spec.scheme.input_mode == "tensor" else 2,
            *x.stride(),
            height,
            width,
            padding_top,
            padding_left,
            *quantized_input.shape[1:3],
            spec.tap_length if has_group_padding else channel_count,
            spec.padded_tap_length,
            padded_channels,
            **scheme_arguments,
            PREFER_STATIC=spec.scheme.dynamic_fallback,
            HAS_GROUP_PADDING=has_group_padding,
            BLOCK_PIXELS=block_pixels,
            BLOCK_CHANNELS=block_channels,
            num_warps=8,
            **NO_FMA_OPTIONS,
        )
    return GemmInput(quantized_input, qparams)
