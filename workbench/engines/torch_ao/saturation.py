"""Without VNNI, torch's x86 engines add pairs of products in int16, which can saturate."""

import torch
from torch import Tensor

from workbench.core.geometry import ConvGeometry, Geometry
from workbench.engines.interface import Engine
from workbench.engines.layer_params import Scheme
from workbench.engines.packing import compute_int16_weight_sums
from workbench.engines.torch_ao.backend import is_kernel_saturating

INT16_MAX = 32767
MAX_SAMPLED_ROWS = 64
MAX_SAMPLED_PAIRS = 2**24


def is_layer_kernel_saturating(engine: str, geometry: Geometry) -> bool:
    """Return whether this CPU's kernel for a layer of `geometry` accumulates in int16."""
    if not isinstance(geometry, ConvGeometry):
        return is_kernel_saturating(engine)
    kernel_size = (1,) * (2 - geometry.spatial_rank) + geometry.kernel_size
    return is_kernel_saturating(
        engine, kernel_size, geometry.groups, geometry.in_channels // geometry.groups
    )


def can_overflow(geometry: Geometry, scheme: Scheme, quantized_weight: Tensor) -> bool:
    """Return whether some input overflows int16 in a pair of products with `quantized_weight`."""
    # With an odd number of channels, which weights are paired depends on the engine.
    is_pairing_known = geometry.tap_count == 1 or geometry.in_channels // geometry.groups % 2 == 0
    max_weight_sum = (
        compute_int16_weight_sums(quantized_weight.short(), 2).max()
        if is_pairing_known
        else 2 * quantized_weight.short().abs().max()
    )
    return int(max_weight_sum) * scheme.input_max > INT16_MAX


def get_saturation_warning(engine: Engine, input_bits: int, weight_bits: int) -> str:
    """Return a warning if `engine` can saturate at these bit widths, or an empty string."""
    max_pair_sum = (2**input_bits - 1) * 2**weight_bits
    if not engine.is_torch_ao or max_pair_sum <= INT16_MAX:
        return ""
    if is_kernel_saturating(engine.name):
        affected_layers = "its layers"
    elif is_kernel_saturating(engine.name, (3, 3), 32, 1):
        affected_layers = "its depthwise convolutions"
    else:
        return ""
    return (
        f"On this CPU, {engine.name} can saturate in {affected_layers} with these bit widths, "
        "and will then be refused. Pick the engine auto, or the qconfig x86."
    )


def count_overflows(inputs: Tensor, weights: Tensor) -> tuple[int, int]:
    """Sample adjacent product pairs of `inputs @ weights.T`: return (overflow count, total)."""
    k = inputs.shape[1] // 2 * 2
    inputs = inputs[:: -(-len(inputs) // MAX_SAMPLED_ROWS), :k].int().unflatten(1, (-1, 2))
    max_weight_rows = max(1, MAX_SAMPLED_PAIRS // max(inputs.numel(), 1))
    weights = weights[:: -(-len(weights) // max_weight_rows), :k].int().unflatten(1, (-1, 2))
    pair_sums = torch.addcmul(
        inputs[:, None, :, 0] * weights[..., 0], inputs[:, None, :, 1], weights[..., 1]
    )
    return int(((pair_sums > INT16_MAX) | (pair_sums < -INT16_MAX - 1)).sum()), pair_sums.numel()
