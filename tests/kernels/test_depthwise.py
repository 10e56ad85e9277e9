"""Depthwise convolutions of any geometry, unfused and fused, against `reference`."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.kernels.layers import (
    COMPILED_ENGINES,
    assert_same_bits,
    create_random_params,
    int8_schemes,
    needs_kernels,
    pack_for_all_engines,
)
from workbench.bench import elementwise
from workbench.core.activation import IDENTITY, Activation
from workbench.engines import reference
from workbench.engines.layer_params import Scheme

pytestmark, cpu_ops = needs_kernels, torch.ops.workbench
channel_counts = st.sampled_from([2, 7, 8, 16, 17, 63, 64, 65, 130])


@st.composite
def draw_window_axis(draw, max_output_size):
    """Draw the window params of one axis and an input size. Padding may exceed the kernel size."""
    kernel_size = draw(st.sampled_from([1, 2, 3, 3, 4, 5, 9]))
    stride, dilation = (
        draw(st.sampled_from([1, 1, 2, 3, 6])),
        draw(st.sampled_from([1, 1, 2, 3, 7])),
    )
    padding_before, padding_after = draw(st.integers(0, 5)), draw(st.integers(0, 5))
    padded_size = (
        (draw(st.integers(1, max_output_size)) - 1) * stride + (kernel_size - 1) * dilation + 1
    )
    size = max(padded_size - padding_before - padding_after + draw(st.integers(0, stride - 1)), 1)
    return [kernel_size, stride, dilation, padding_before, padding_after], size


# The kernel tiles small images differently from images with an extreme aspect ratio.
windows = st.sampled_from([(9, 9), (2, 140), (140, 2), (6, 40)]).flatmap(
    lambda max_sizes: st.tuples(*map(draw_window_axis, max_sizes))
)


def create_conv_case(scheme, window, channel_count, is_smoothed):
    (height_params, height), (width_params, width) = window
    params = create_random_params(
        scheme, channel_count, height_params[0] * width_params[0], channel_count, is_smoothed
    )
    x = torch.randn(2, channel_count, height, width) * torch.rand(2, 1, 1, 1) + torch.randn(
        2, 1, 1, 1
    )
    return x, height_params + width_params, params


@given(
    scheme=int8_schemes,
    window=windows,
    channel_count=channel_counts,
    is_smoothed=st.booleans(),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    channels_last=st.booleans(),
    thread_count=st.integers(1, 3),
)
def test_unfused_conv_matches_reference_bitwise(
    set_thread_count,
    scheme,
    window,
    channel_count,
    is_smoothed,
    memory_format,
    channels_last,
    thread_count,
):
    x, window_params, params = create_conv_case(scheme, window, channel_count, is_smoothed)
    x, packed_layers = (
        x.contiguous(memory_format=memory_format),
        pack_for_all_engines(params, scheme),
    )
    arguments = channel_count, window_params, channels_last, 0
    expected = reference.conv(x, packed_layers[0], *arguments)
    set_thread_count(thread_count)
    for packed in packed_layers:
        assert_same_bits(cpu_ops.conv(x, packed, *arguments), expected)


@given(
    scheme=int8_schemes,
    window=windows,
    channel_count=channel_counts,
    is_smoothed=st.booleans(),
    activation=st.sampled_from([IDENTITY, Activation(min_value=0.0, max_value=6.0)]),
    has_batch_norm=st.booleans(),
    has_residual=st.booleans(),
)
def test_fused_conv_matches_reference(
    scheme, window, channel_count, is_smoothed, activation, has_batch_norm, has_residual
):
    x, window_params, params = create_conv_case(scheme, window, channel_count, is_smoothed)
    packed_layers = pack_for_all_engines(params, scheme)
    conv_output = reference.conv(x, packed_layers[0], channel_count, window_params, True, 0)
    batch_norm_params = (
        [torch.randn(channel_count), torch.rand(channel_count) + 0.5] if has_batch_norm else []
    )
    residual = torch.randn_like(conv_output) if has_residual else None
    expected = (
        functional.batch_norm(conv_output, *batch_norm_params, eps=0.1)
        if has_batch_norm
        else conv_output
    )
    expected = expected + residual if has_residual else expected
    expected = expected if activation is IDENTITY else expected.clamp(0, 6)
    expected_image = elementwise.quantize_image(expected, COMPILED_ENGINES[0])
    arguments = (
        channel_count,
        window_params,
        True,
        batch_norm_params,
        0.1,
        residual,
        activation.to_list(),
    )

    # Fusing folds the scales into one, so the last bit can differ, and so can a quantized value.
    tolerance = 1e-5 * float(conv_output.abs().max())
    for packed in packed_layers:
        float_output = cpu_ops.fused_conv(x, packed, *arguments, [], [])
        torch.testing.assert_close(float_output, expected, rtol=1e-5, atol=tolerance)
        quantized_output = cpu_ops.fused_conv(
            x, packed, *arguments, [expected_image.packed_qparams], [0]
        )
        assert (quantized_output.int() - expected_image.values.int()).abs().max() <= 1


@given(window=windows, channel_count=channel_counts, is_symmetric=st.booleans())
def test_fused_conv_reads_quantized_channels_last_input(window, channel_count, is_symmetric):
    scheme = Scheme(input_mode="static", weight_symmetric=is_symmetric)
    x, window_params, params = create_conv_case(scheme, window, channel_count, False)
    packed_layers = pack_for_all_engines(params, scheme)
    quantized_input = params.input_qparams.quantize(x).byte()
    quantized_input = quantized_input.contiguous(memory_format=torch.channels_last)
    expected = reference.conv(x, packed_layers[0], channel_count, window_params, True, 0)
    arguments = channel_count, window_params, True, [], 0.0, None, IDENTITY.to_list()
    for packed in packed_layers:
        assert_same_bits(
            cpu_ops.fused_conv(quantized_input, packed, *arguments, [packed], [0]), expected
        )
