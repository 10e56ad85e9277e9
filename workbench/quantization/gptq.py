"""GPTQ: each weight's rounding error is compensated by the later weights of its row."""

import torch
from torch import Tensor

from workbench.core.geometry import Geometry
from workbench.core.qparams import QParams
from workbench.engines.layer_params import QuantizedLayerParams, Scheme, split_into_groups
from workbench.engines.packing import K_ALIGNMENT, MAX_INT16_WEIGHT_SUM, compute_int16_weight_sums
from workbench.engines.targets import get_target
from workbench.quantization.qconfig import QConfig
from workbench.quantization.rounding import (
    compute_minmax_qparams,
    create_weight_params,
    needs_bounded_pairs,
    quantize_nearest,
)

BLOCK_SIZE = 64  # columns that are rounded between two GEMMs; a multiple of K_ALIGNMENT
MAX_CLIPPED_BITS = 6  # up to this bit width, clipping the largest weights can reduce the error


class HessianFactor:
    """The input's second moments, in the form that needs one Cholesky factor and no inverse."""

    def __init__(self, rows: Tensor) -> None:
        row_count, channel_count = rows.shape
        rows = rows / rows.abs().amax().clamp(min=1e-30)
        hessian = rows.T @ rows / row_count
        self.diagonal = diagonal = hessian.diagonal().clone()
        # With few rows for each channel, most of the off-diagonal terms are sampling noise.
        noise_ratio = min(0.5 * channel_count / row_count, 4)
        damping = 0.01 * diagonal.mean() + noise_ratio * diagonal.median()
        hessian.diagonal().add_(damping + 1e-4 * diagonal + 1e-12)
        upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
        self.error_coefficients = (upper / upper.diagonal()).T.contiguous()  # [later, earlier]


def _search_clipped_qparams(
    matrix: Tensor, scheme: Scheme, config: QConfig, hessian_diagonal: Tensor
) -> QParams:
    qparams = compute_minmax_qparams(matrix, scheme, config)
    if scheme.weight_bits > MAX_CLIPPED_BITS:
        return qparams
    groups = split_into_groups(matrix, scheme.group_size)
    importance = split_into_groups(hessian_diagonal[None], scheme.group_size)
    scales = [qparams.scale * factor for factor in (1, 0.93, 0.86, 0.78, 0.7, 0.6)]

    def compute_error(scale: Tensor) -> Tensor:
        difference = qparams._replace(scale=scale).fake_quantize(groups) - groups
        return (difference.square() * importance).sum(2)

    errors = torch.stack(list(map(compute_error, scales)))
    if config.weight_granularity == "tensor":
        errors = errors.sum((1, 2), keepdim=True).expand_as(errors)
    best_scale = torch.stack(scales).gather(0, errors.argmin(0)[None, ..., None])[0]
    return qparams._replace(scale=best_scale)


def _search_bounded_qparams(matrix: Tensor, qparams: QParams, accumulation_length: int) -> QParams:
    """For each row, find the scale that best trades rounding noise against the int16 bound."""
    sums = compute_int16_weight_sums(matrix, accumulation_length)
    fitting_scale = sums.amax(1, keepdim=True) / MAX_INT16_WEIGHT_SUM
    scales = torch.stack([fitting_scale * factor for factor in (1.02, 0.96, 0.9, 0.84, 0.78)])
    scales = scales.clamp(min=qparams.scale[..., 0])
    errors = [
        (sums - MAX_INT16_WEIGHT_SUM * scale).clamp_(min=0).square_().sum(1, keepdim=True)
        + matrix.shape[1] * scale.square() / 12
        for scale in scales
    ]
    best_scale = scales.gather(0, torch.stack(errors).argmin(0)[None])[0, ..., None]
    return qparams._replace(scale=best_scale)


def _choose_accumulation_length(geometry: Geometry, scheme: Scheme, config: QConfig) -> int:
    """Return the int16 accumulation length that rounding="bounded" rounds for, or 0."""
    is_aligned = geometry.tap_count == 1 or geometry.in_channels % K_ALIGNMENT == 0
    is_per_channel = scheme.weight_symmetric and config.weight_granularity == "channel"
    is_w8a8 = scheme.weight_bits == 8 and not scheme.is_weight_only
    is_bounded = config.rounding == "bounded" and is_aligned and is_per_channel and is_w8a8
    return get_target(config.target).int16_accumulation_length if is_bounded else 0


def quantize_gptq(
    matrix: Tensor, geometry: Geometry, scheme: Scheme, config: QConfig, hessian: HessianFactor
) -> QuantizedLayerParams:
    """Where the target accumulates in int16, every accumulator also stays within its bound."""
    (n, k), channel_count, tap_count = matrix.shape, geometry.in_channels, geometry.tap_count
    qparams = _search_clipped_qparams(matrix, scheme, config, hessian.diagonal.repeat(tap_count))
    if accumulation_length := _choose_accumulation_length(geometry, scheme, config):
        qparams = _search_bounded_qparams(matrix, qparams, accumulation_length)
    elif needs_bounded_pairs(scheme, config) and scheme.weight_bits == 8:
        if tap_count > 1 and channel_count % 2:  # pairs span two taps, which are rounded at once
            return quantize_nearest(matrix, scheme, config)
        accumulation_length = 2

    def to_channel_major(values: Tensor) -> Tensor:
        """Return [channels, outputs * taps], so that a convolution's taps are rounded together."""
        if values.dim() == 3 and values.shape[1] == 1:
            return values.flatten().repeat_interleave(tap_count).expand(channel_count, -1)
        if values.dim() == 3:
            values = values.expand(-1, -1, scheme.group_size or k).flatten(1)[:, :k]
        return values.reshape(-1, channel_count).T.contiguous()

    weights, scales = to_channel_major(matrix), to_channel_major(qparams.scale)
    zero_points, coefficients = to_channel_major(qparams.zero_point), hessian.error_coefficients
    quantized, errors = torch.empty_like(weights), torch.empty_like(weights)
    is_pruned = None if weights.all() else weights == 0  # these absorb no error, and so stay zero
    # The smallest and the largest weight that each open int16 accumulator can still take.
    accumulator_count = K_ALIGNMENT // (accumulation_length or K_ALIGNMENT)
    limits = weights.new_empty(accumulator_count, 2, weights.shape[1])
    for start in range(0, channel_count, BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        compensated = torch.addmm(weights[block], coefficients[block, :start], errors[:start])
        for i in range(start, min(start + BLOCK_SIZE, channel_count)):
            value = torch.addmv(compensated[i - start], errors[start:i].T, coefficients[i, start:i])
            column = torch.div(value, scales[i], out=quantized[i]).round_()
            if is_pruned is not None:
                column.masked_fill_(is_pruned[i], 0)
            if not scheme.weight_symmetric:
                column += zero_points[i]
            if accumulation_length:
                if i % K_ALIGNMENT == 0:
                    limits[:, 0], limits[:, 1] = qparams.quant_min, qparams.quant_max
                lower, upper = limits[i % K_ALIGNMENT // (2 * accumulation_length) * 2 + i // 2 % 2]
                column.clamp_(lower, upper)
                torch.maximum(lower, lower - column, out=lower)
                torch.minimum(upper, upper - column, out=upper)
            else:
                column.clamp_(qparams.quant_min, qparams.quant_max)
            centered = column if scheme.weight_symmetric else column - zero_points[i]
            torch.addcmul(weights[i], centered, scales[i], value=-1, out=errors[i])
    return create_weight_params(quantized.T.reshape(n, k), qparams, scheme)
