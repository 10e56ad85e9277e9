"""Reference implementations of the layer operators in torch: slow, exact and for any device."""

import itertools
import threading

import torch
from torch import Tensor
from torch.nn import functional

from workbench.core.qparams import QParams
from workbench.core.window import Window, WindowAxis
from workbench.engines import shapes
from workbench.engines.layer_params import QuantizedLayerParams, Scheme, compute_dynamic_qparams
from workbench.engines.packing import get_scheme, read_header, unpack_params

POOLING_MODES = ("sum", "mean", "max")


class _FallbackCounter(threading.local):
    count = 0


fallback_counter = _FallbackCounter()


def choose_input_qparams(
    x: Tensor, params: QuantizedLayerParams, scheme: Scheme, row_dim_count: int
) -> QParams:
    """Return the qparams of a smoothed input. A row that is not finite gets a scale of NaN."""
    static_qparams = params.input_qparams if scheme.is_static else None
    qparams = static_qparams or compute_dynamic_qparams(x, scheme, row_dim_count)
    dims = tuple(range(-row_dim_count, 0))
    is_finite = x.isfinite().all(dims, keepdim=True)
    if scheme.dynamic_fallback:
        is_covered = qparams.covers_range(x.amin(dims, keepdim=True), x.amax(dims, keepdim=True))
        dynamic_qparams = compute_dynamic_qparams(x, scheme, row_dim_count)
        qparams = qparams._replace(
            scale=qparams.scale.where(is_covered, dynamic_qparams.scale),
            zero_point=qparams.zero_point.where(is_covered, dynamic_qparams.zero_point),
        )
        fallback_counter.count += int((is_finite & ~is_covered).sum())
    scale = qparams.scale.where(is_finite & qparams.scale.isfinite(), torch.nan)
    return qparams._replace(scale=scale)


def _quantize_centered(
    x: Tensor, params: QuantizedLayerParams, scheme: Scheme, row_dim_count: int
) -> tuple[Tensor, Tensor]:
    """Return the quantized input minus its zero point, and each row's scale."""
    qparams = choose_input_qparams(x, params, scheme, row_dim_count)
    # float64 holds every accumulator exactly, and unlike int64 it has a fast GEMM.
    return (qparams.quantize(x) - qparams.zero_point).double(), qparams.scale


def _get_centered_weight(params: QuantizedLayerParams) -> Tensor:
    zero_point = params.weight_zero_point
    return params.quantized_weight.double() - (0 if zero_point is None else zero_point)


def require_size(actual: int, expected: int, unit: str) -> None:
    if actual != expected:
        raise RuntimeError(f"This layer takes {expected} {unit}, but its input has {actual}.")


def linear(x: Tensor, packed: Tensor, out_channels: int) -> Tensor:
    header, params = read_header(packed), unpack_params(packed)
    scheme = get_scheme(header)
    assert params.input_multiplier is not None
    assert params.bias is not None
    require_size(x.shape[-1], header.k, "features")
    if x.numel() == 0:
        return shapes.linear(x, packed, out_channels)
    x = x.contiguous() * params.input_multiplier
    if scheme.is_weight_only:
        return functional.linear(x, params.dequantize_weight(scheme.group_size), params.bias)
    centered_input, input_scale = _quantize_centered(x, params, scheme, 1)
    accumulators = centered_input @ _get_centered_weight(params).T
    return accumulators.float() * (input_scale * params.weight_scale[:, 0]) + params.bias


def integer_sums(quantized_input: Tensor, packed: Tensor, out_channels: int) -> Tensor:
    return (quantized_input.double() @ unpack_params(packed).quantized_weight.double().T).long()


def batched_sums(a: Tensor, b: Tensor, engine_id: int) -> Tensor:
    """Return `a @ b.mT` in int32. Only the compiled operator reads `engine_id`."""
    return (a.double() @ b.double().mT).int()


def conv(
    x: Tensor,
    packed: Tensor,
    out_channels: int,
    window_params: list[int],
    channels_last: bool,
    static_bits: int,
    dynamic_fallback: bool = False,
) -> Tensor:
    """Run a quantized 2-D convolution.

    Only graph passes read `static_bits`, which is 0 for dynamic scales, and `dynamic_fallback`.
    """
    header, params = read_header(packed), unpack_params(packed)
    assert params.input_multiplier is not None
    assert params.bias is not None
    require_size(x.shape[1], header.channel_count, "channels")
    output = shapes.conv(x, packed, out_channels, window_params, channels_last)
    if x.shape[0] == 0:
        return output
    window, x = Window.from_list(window_params), x * params.input_multiplier[:, None, None]
    centered_input, input_scale = _quantize_centered(x, params, get_scheme(header), 3)
    padded_input = functional.pad(centered_input, window.pad_sizes)
    weight = _get_centered_weight(params).unflatten(1, (*window.kernel_size, -1)).movedim(-1, 1)
    groups = x.shape[1] // weight.shape[1]
    accumulators = functional.conv2d(
        padded_input, weight, None, window.stride, 0, window.dilation, groups
    )
    scale = input_scale * params.weight_scale[..., None]
    return output.copy_(accumulators.round().float() * scale + params.bias[:, None, None])


def _get_tap_slice(axis: WindowAxis, tap: int, input_size: int) -> slice:
    start = tap * axis.dilation
    return slice(start, start + (input_size - 1) * axis.stride + 1, axis.stride)


def overlap_taps(
    taps: Tensor,
    bias: Tensor | None,
    groups: int,
    window: Window,
    output_padding: list[int],
    channels_last: bool,
) -> Tensor:
    """Run the col2im step of a transposed convolution, in ATen calls that any exporter traces."""
    sizes = shapes.get_overlapped_size(taps, window, output_padding)
    if min(sizes) <= 0:
        raise RuntimeError("The padding leaves no output. Give a larger input.")
    values_by_tap = taps.movedim(1, -1).unflatten(-1, (groups, *window.kernel_size, -1))
    padded_sizes = [sizes[i] + window[i].padding_before + window[i].padding_after for i in (0, 1)]
    output = taps.new_zeros(taps.shape[0], *padded_sizes, groups, values_by_tap.shape[-1])
    for y, x in itertools.product(*map(range, window.kernel_size)):
        rows = _get_tap_slice(window.height, y, taps.shape[2])
        columns = _get_tap_slice(window.width, x, taps.shape[3])
        output[:, rows, columns].add_(values_by_tap[..., y, x, :])
    top, left = window.padding_before
    output = output.narrow(1, top, sizes[0]).narrow(2, left, sizes[1]).flatten(-2)
    output = (output if bias is None else output + bias).movedim(-1, 1)
    return output.contiguous(memory_format=shapes.get_memory_format(channels_last))


def embedding(indices: Tensor, packed: Tensor, width: int) -> Tensor:
    header = read_header(packed)
    if len(invalid := indices[(indices < 0) | (indices >= header.n)]):
        raise IndexError(f"Index {invalid[0]} is out of range for an embedding of {header.n} rows.")
    if indices.numel() == 0:
        return shapes.embedding(indices, packed, width)
    rows = unpack_params(packed, indices.flatten()).dequantize_weight(header.group_size)
    return rows.contiguous().view(*indices.shape, width)


def embedding_bag(
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    packed: Tensor,
    width: int,
    mode_index: int,
    padding_index: int,
) -> Tensor:
    rows = embedding(indices, packed, width)
    return pool_bags(rows, indices, offsets, sample_weights, mode_index, padding_index)


def pool_bags(
    rows: Tensor,
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    mode_index: int,
    padding_index: int,
) -> Tensor:
    """Pool `rows`, which holds the row that each of `indices` looked up."""
    rows, zero_row = functional.pad(rows, (0, 0, 0, 1)), indices.shape[0]
    positions = torch.arange(zero_row, device=indices.device)
    return functional.embedding_bag(
        positions.where(indices != padding_index, zero_row),
        rows,
        offsets,
        mode=POOLING_MODES[mode_index],
        per_sample_weights=sample_weights,
        padding_idx=zero_row,
    )


_KERNELS = linear, integer_sums, batched_sums, conv, embedding, embedding_bag
shapes.register_layer_ops("workbench_reference", *_KERNELS)
OPS = shapes.collect_ops("workbench_reference", *_KERNELS)
