"""Layers that are stored in int8 but computed in float, in operators that every runtime has."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.engines.layer_params import QuantizedLayerParams, Scheme, split_into_groups
from workbench.engines.packing import get_scheme, read_header, unpack_params
from workbench.exporters.dialect import FunctionModule
from workbench.exporters.gemm_layer import GemmLayer, apply_weight


def _dequantize_rows(
    weight: Tensor, scale: Tensor, zero_point: Tensor | None, width: int
) -> Tensor:
    groups = weight.float().unflatten(-1, (scale.shape[-1], -1))
    if zero_point is not None:
        groups = groups - zero_point.float()[..., None]
    return (groups * scale[..., None]).flatten(-2)[..., :width]


def _get_weight_constants(params: QuantizedLayerParams, scheme: Scheme) -> dict[str, Any]:
    """Return the arguments of `_dequantize_rows`."""
    return {
        "weight": split_into_groups(params.quantized_weight, scheme.group_size).flatten(1),
        "scale": params.weight_scale,
        "zero_point": params.weight_zero_point,
        "width": params.quantized_weight.shape[1],
    }


def create_float_weight(packed: Tensor, groups: int) -> FunctionModule:
    """Return a module that gives a layer's float matrix, with smoothing undone."""

    def compute_matrix(multiplier: Tensor | None, **constants: Any) -> Tensor:
        matrix = _dequantize_rows(**constants)
        if multiplier is None:
            return matrix
        return (matrix.unflatten(0, (groups, -1)) * multiplier).flatten(0, 1)

    params = unpack_params(packed)
    if (multiplier := params.input_multiplier) is not None:
        tap_count = params.quantized_weight.shape[1] * groups // len(multiplier)
        multiplier = multiplier.view(groups, 1, -1).repeat(1, 1, tap_count)
    constants = _get_weight_constants(params, get_scheme(read_header(packed)))
    return FunctionModule(compute_matrix, multiplier=multiplier, **constants)


def create_weight_only_layer(layer: GemmLayer) -> FunctionModule:
    def compute_output(x: Tensor, bias: Tensor, **constants: Any) -> Tensor:
        weight = layer.to_torch_layout(_dequantize_rows(**constants))
        return apply_weight(x, weight, bias, layer.conv)

    constants = _get_weight_constants(layer.params, layer.scheme)
    return FunctionModule(compute_output, bias=layer.bias, **constants)


def create_lookup(packed: Tensor) -> FunctionModule:
    """Only the rows that are read get dequantized."""

    def look_up_rows(indices: Tensor, width: int, **tables: Tensor | None) -> Tensor:
        rows: dict[str, Any] = {
            name: None if table is None else functional.embedding(indices, table)
            for name, table in tables.items()
        }
        return _dequantize_rows(**rows, width=width)

    constants = _get_weight_constants(unpack_params(packed), get_scheme(read_header(packed)))
    return FunctionModule(look_up_rows, **constants)


def pool_bags_with_scatter(
    rows: Tensor,
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    mode: str,
    padding_index: int,
) -> Tensor:
    """Neither runtime has embedding_bag. Rows at `padding_index` go to an extra bag."""
    bag_count, width = offsets.shape[0], rows.shape[1]
    starts = offsets.new_zeros(indices.shape[0] + 1).scatter_add(
        0, offsets, torch.ones_like(offsets)
    )
    bags = torch.where(indices == padding_index, bag_count, starts.cumsum(0)[:-1] - 1)[:, None]
    rows = rows if sample_weights is None else rows * sample_weights[:, None]
    pooled, destinations = rows.new_zeros(bag_count + 1, width), bags.expand(-1, width)
    sizes = rows.new_zeros(bag_count + 1, 1).scatter_add(0, bags, torch.ones_like(rows[:, :1]))
    if mode == "max":
        pooled = (pooled - torch.inf).scatter_reduce(0, destinations, rows, "amax")
        pooled = pooled.where(sizes > 0, 0)
    else:
        pooled = pooled.scatter_add(0, destinations, rows)
    return (pooled / sizes.clamp(min=1) if mode == "mean" else pooled)[:-1]
