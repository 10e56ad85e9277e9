"""An int8 layer's state dict. Saved models use the same keys, so they never change."""

from typing import Any

import torch
from torch import Tensor

from workbench.core.geometry import EmbeddingGeometry, Geometry
from workbench.core.qparams import QParams
from workbench.engines.layer_params import QuantizedLayerParams, Scheme

STATE_KEYS = (
    "weight",
    "weight_scale",
    "weight_zero_point",
    "bias",
    "input_multiplier",
    "input_scale",
    "input_zero_point",
    "output_range",
)


def create_meta_params(geometry: Geometry, scheme: Scheme) -> QuantizedLayerParams:
    """Return the tensors that such a layer has, on the meta device."""

    def allocate_tensor(is_present: bool, *shape: int, dtype: torch.dtype = torch.float32) -> Any:
        return torch.empty(shape, dtype=dtype, device="meta") if is_present else None

    n, k = geometry.matrix_shape
    group_count, scalar = -(-k // (scheme.group_size or k)), allocate_tensor(True)
    is_embedding = isinstance(geometry, EmbeddingGeometry)
    return QuantizedLayerParams(
        quantized_weight=allocate_tensor(True, n, k, dtype=torch.int8),
        weight_scale=allocate_tensor(True, n, group_count),
        weight_zero_point=allocate_tensor(
            not scheme.weight_symmetric, n, group_count, dtype=torch.int8
        ),
        bias=allocate_tensor(geometry.has_bias, geometry.out_channels),
        input_multiplier=allocate_tensor(not is_embedding, geometry.in_channels),
        input_qparams=QParams(scalar, scalar, 0, scheme.input_max) if scheme.is_static else None,
        output_range=allocate_tensor(scheme.is_static, 2),
    )


def to_state_dict(params: QuantizedLayerParams, geometry: Geometry) -> dict[str, Tensor]:
    qparams = params.input_qparams
    state = {
        "weight": geometry.from_matrix(params.quantized_weight),
        "weight_scale": params.weight_scale,
        "weight_zero_point": params.weight_zero_point,
        "bias": params.bias,
        "input_multiplier": params.input_multiplier,
        "input_scale": None if qparams is None else qparams.scale,
        "input_zero_point": None if qparams is None else qparams.zero_point.to(torch.uint8),
        "output_range": params.output_range,
    }
    return {key: tensor for key, tensor in state.items() if tensor is not None}


def from_state_dict(
    state: dict[str, Tensor], geometry: Geometry, scheme: Scheme
) -> QuantizedLayerParams:
    """Raise ValueError for a tensor that is missing, unexpected or of the wrong shape or dtype."""
    expected_state = to_state_dict(create_meta_params(geometry, scheme), geometry)
    if unexpected_keys := state.keys() - expected_state.keys():
        raise ValueError(f"{min(unexpected_keys)} is not a key of this {scheme} layer")
    for key, expected in expected_state.items():
        if key not in state:
            raise ValueError(f"{key} is missing")
        if (state[key].shape, state[key].dtype) != (expected.shape, expected.dtype):
            raise ValueError(
                f"{key} is {state[key].dtype} {list(state[key].shape)}, "
                f"where this layer has {expected.dtype} {list(expected.shape)}"
            )
    weight, limit = geometry.to_matrix(state["weight"]), 2 ** (scheme.weight_bits - 1)
    if limit < 128 and not -limit <= weight.min() <= weight.max() < limit:
        raise ValueError(f"weight has values that do not fit {scheme.weight_bits} bits")
    qparams = None
    if scheme.is_static:
        zero_point = state["input_zero_point"].float()
        qparams = QParams(state["input_scale"], zero_point, 0, scheme.input_max)
    return QuantizedLayerParams(
        quantized_weight=weight,
        weight_scale=state["weight_scale"],
        weight_zero_point=state.get("weight_zero_point"),
        bias=state.get("bias"),
        input_multiplier=state.get("input_multiplier"),
        input_qparams=qparams,
        output_range=state.get("output_range"),
    )
