"""A quantized layer's scheme and tensors, independent of any engine."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from workbench.core.qparams import QParams, compute_qparams
from workbench.core.serialization import Schema

InputMode = Literal["float", "row", "tensor", "static"]


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The bit widths and granularities of one layer's weights and input."""

    weight_bits: int = 8
    weight_symmetric: bool = True
    group_size: int | None = None  # weights that share a scale; None is per output channel
    input_mode: InputMode = "row"  # a row is a token, or one sample of a convolution
    input_bits: int = 8
    input_symmetric: bool = False
    # For a static convolution: a sample outside the range gets dynamic scales, and is not clipped.
    dynamic_fallback: bool = False

    def __post_init__(self) -> None:
        # The kernels do not check these, and a scheme may come from a file.
        size = self.group_size
        is_valid_group = type(size) is int and size > 0 and size % 16 == 0 and self.is_weight_only
        if not (
            all(
                type(bits) is int and 2 <= bits <= 8 for bits in (self.weight_bits, self.input_bits)
            )
            and self.input_mode in get_args(InputMode)
            and (size is None or is_valid_group)
            and self.dynamic_fallback in (False, self.is_static)
        ):
            raise ValueError(f"{self!r} is not a scheme that the kernels run")

    @property
    def input_max(self) -> int:
        return 2**self.input_bits - 1

    @property
    def is_static(self) -> bool:
        return self.input_mode == "static"

    @property
    def is_weight_only(self) -> bool:
        return self.input_mode == "float"

    def __str__(self) -> str:
        if self.is_weight_only:
            return f"int{self.weight_bits} weights"
        return f"W{self.weight_bits}A{self.input_bits} {'static' if self.is_static else 'dynamic'}"


# An unknown key could change what a layer computes, so it is rejected.
SCHEME_SCHEMA = Schema(
    Scheme,
    {
        "weight_bits": "weight_bits",
        "weight_symmetric": "weight_symmetric",
        "group_size": "group_size",
        "input_mode": "input_mode",
        "input_bits": "input_bits",
        "input_symmetric": "input_symmetric",
        "dynamic_fallback": "dynamic_fallback",
    },
    is_strict=True,
)


def compute_input_qparams(min_value: Tensor, max_value: Tensor, scheme: Scheme) -> QParams:
    """Return the unsigned qparams that cover an input range."""
    return compute_qparams(min_value, max_value, 0, scheme.input_max, scheme.input_symmetric)


def compute_weight_qparams(min_value: Tensor, max_value: Tensor, scheme: Scheme) -> QParams:
    """Return the signed qparams that cover a weight range."""
    limit = 2 ** (scheme.weight_bits - 1)
    return compute_qparams(min_value, max_value, -limit, limit - 1, scheme.weight_symmetric)


def compute_dynamic_qparams(x: Tensor, scheme: Scheme, row_dim_count: int) -> QParams:
    """Return the run-time qparams of `x`. A row is its last `row_dim_count` axes."""
    dims = tuple(range(-(x.dim() if scheme.input_mode == "tensor" else row_dim_count), 0))
    return compute_input_qparams(x.amin(dims, keepdim=True), x.amax(dims, keepdim=True), scheme)


def split_into_groups(matrix: Tensor, group_size: int | None) -> Tensor:
    """Reshape [n, k] to [n, group_count, group_size], padding the last group with zeros."""
    group_size = group_size or matrix.shape[1]
    if padding := -matrix.shape[1] % group_size:
        matrix = torch.nn.functional.pad(matrix, (0, padding))
    return matrix.unflatten(1, (-1, group_size))


@dataclass(frozen=True, kw_only=True)
class QuantizedLayerParams:
    """One layer's tensors, with its weight as a matrix of n outputs by k inputs."""

    quantized_weight: Tensor  # int8 [n, k]
    weight_scale: Tensor  # float32 [n, group_count]
    weight_zero_point: Tensor | None = None  # int8 [n, group_count]
    bias: Tensor | None = None  # float32 [n]
    input_multiplier: Tensor | None = None  # float32 [channels], applied before quantizing
    input_qparams: QParams | None = None  # scalars, for a static scheme
    output_range: Tensor | None = None  # float32 [2], likewise; for torch.ao engines and exports

    def dequantize_weight(self, group_size: int | None) -> Tensor:
        groups = split_into_groups(self.quantized_weight, group_size).float()
        if self.weight_zero_point is not None:
            groups -= self.weight_zero_point[..., None]
        k = self.quantized_weight.shape[1]
        return groups.mul_(self.weight_scale[..., None]).flatten(1)[:, :k]

    def compute_weight_sums(self) -> Tensor:
        """Return each row's sum minus its zero point, which corrects for the input's zero point."""
        weight_sums, zero_point = (
            self.quantized_weight.sum(1, dtype=torch.int32),
            self.weight_zero_point,
        )
        k = self.quantized_weight.shape[1]
        return weight_sums if zero_point is None else weight_sums - k * zero_point[:, 0].int()
