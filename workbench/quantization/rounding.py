"""Round-to-nearest quantization of a weight matrix."""

import torch
from torch import Tensor

from workbench.core.qparams import QParams
from workbench.engines.layer_params import (
    QuantizedLayerParams,
    Scheme,
    compute_weight_qparams,
    split_into_groups,
)
from workbench.engines.packing import MAX_INT16_WEIGHT_SUM, compute_int16_weight_sums
from workbench.engines.targets import get_target
from workbench.quantization.qconfig import QConfig

CHUNK_SIZE = 2**20  # values; keeps the temporaries of a large embedding in cache


def needs_bounded_pairs(scheme: Scheme, config: QConfig) -> bool:
    """Whether the target adds each two adjacent products of such a layer in int16."""
    is_integer_gemm = scheme.weight_symmetric and not scheme.is_weight_only
    return is_integer_gemm and get_target(config.target).adds_pairs_in_int16


def compute_minmax_qparams(matrix: Tensor, scheme: Scheme, config: QConfig) -> QParams:
    """Return qparams that cover each group's range. Their tensors are [n, group_count, 1]."""
    groups = split_into_groups(matrix, scheme.group_size)
    min_value, max_value = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    is_per_tensor = config.weight_granularity == "tensor"
    if is_per_tensor:
        min_value = min_value.min().expand_as(min_value)
        max_value = max_value.max().expand_as(max_value)
    qparams = compute_weight_qparams(min_value, max_value, scheme)
    if config.weight_full_range and scheme.weight_symmetric:  # torch's rule, which uses -128 too
        half_range = (qparams.quant_max - qparams.quant_min) / 2
        scale = torch.maximum(-min_value, max_value) / half_range
        qparams = qparams._replace(scale=scale.clamp(min=torch.finfo(torch.float32).eps))
    if needs_bounded_pairs(scheme, config):
        pair_sums = compute_int16_weight_sums(matrix, 2).amax(1)[:, None, None]
        pair_sums = pair_sums.max() if is_per_tensor else pair_sums
        min_scale = pair_sums / (MAX_INT16_WEIGHT_SUM - 1)  # rounding both up adds at most 1
        qparams = qparams._replace(scale=qparams.scale.clamp(min=min_scale))
    if scheme.weight_symmetric and not get_target(config.target).has_full_weight_range:
        qparams = qparams._replace(quant_min=max(qparams.quant_min, -127))
    return qparams


def fake_quantize_weights(matrix: Tensor, qparams: QParams, scheme: Scheme) -> Tensor:
    groups = qparams.fake_quantize(split_into_groups(matrix, scheme.group_size))
    return groups.flatten(1)[:, : matrix.shape[1]]


def create_weight_params(weight: Tensor, qparams: QParams, scheme: Scheme) -> QuantizedLayerParams:
    zero_point = None if scheme.weight_symmetric else qparams.zero_point[..., 0].to(torch.int8)
    return QuantizedLayerParams(
        quantized_weight=weight.to(torch.int8),
        weight_scale=qparams.scale[..., 0],
        weight_zero_point=zero_point,
    )


def quantize_nearest(matrix: Tensor, scheme: Scheme, config: QConfig) -> QuantizedLayerParams:
    qparams, (n, k) = compute_minmax_qparams(matrix, scheme, config), matrix.shape
    weight = torch.empty(n, k, dtype=torch.int8, device=matrix.device)
    chunk_rows = -(-CHUNK_SIZE // k)
    for rows in (slice(start, start + chunk_rows) for start in range(0, n, chunk_rows)):
        chunk = qparams._replace(scale=qparams.scale[rows], zero_point=qparams.zero_point[rows])
        groups = split_into_groups(matrix[rows], scheme.group_size)
        weight[rows] = chunk.quantize(groups).flatten(1)[:, :k]
    return create_weight_params(weight, qparams, scheme)
