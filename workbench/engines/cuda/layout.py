"""A layer's tensors as one byte buffer on a GPU.

Reading a header back would stall the stream and break a CUDA graph, so every offset follows from a
`MatrixSpec`, which operators take as text. Each output channel's weights are contiguous, as tensor
cores require.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.core.qparams import QParams
from workbench.engines.layer_params import SCHEME_SCHEMA, QuantizedLayerParams, Scheme
from workbench.engines.packing import (
    LAYOUT_MISMATCH_MESSAGE,
    get_section,
    pack_nibbles,
    pack_static_qparams,
    round_up,
    unpack_nibbles,
)

LAYOUT_VERSION = 1
SIZE_FIELDS_BY_KEY = {
    "outputs": "out_channels",
    "width": "tap_length",
    "taps": "tap_count",
    "groups": "groups",
    "channels": "in_channels",
}
ALIGNMENT = 16  # of asynchronous copies and tensor descriptors, in bytes
SECTION_ALIGNMENT = 256
MAX_ROW_LENGTH = 32768  # that one program holds in registers
# The buffer starts with an int64 digest of the input multiplier and qparams. Static qparams follow.
STATIC_QPARAMS_OFFSET = 8


class SectionOffsets(NamedTuple):
    """In bytes. An absent section is empty."""

    weights: int  # int8 [out_channels, row_bytes]
    scales: int  # float32 [out_channels, scale_group_count]
    zero_points: int  # as scales; float32, since asynchronous copies need at least 4 bytes
    bias: int  # float32 [out_channels]
    weight_sums: int  # int32 [out_channels]: each row's sum of weight - zero_point
    input_multiplier: int  # float32 [in_channels]
    end: int


@dataclass(frozen=True, kw_only=True)
class MatrixSpec:
    """A weight matrix of `out_channels` rows in `groups` blocks.

    A row has `tap_length` weights for each of `tap_count` convolution kernel positions.
    """

    scheme: Scheme
    out_channels: int
    tap_length: int
    tap_count: int = 1
    groups: int = 1
    in_channels: int  # 0 for an embedding table

    @cached_property
    def text(self) -> str:
        """As JSON. A program from torch.export stores it, so its keys are fixed."""
        sizes = {key: getattr(self, field) for key, field in SIZE_FIELDS_BY_KEY.items()}
        return json.dumps(
            {"version": LAYOUT_VERSION, "scheme": SCHEME_SCHEMA.dump(self.scheme), **sizes}
        )

    @property
    def k(self) -> int:
        return self.tap_count * self.tap_length

    @property
    def is_weight_only(self) -> bool:
        return self.scheme.is_weight_only

    @property
    def storage_bits(self) -> int:
        return 4 if self.scheme.weight_bits <= 4 and self.is_weight_only else 8

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels == self.out_channels

    @property
    def supports_prologue(self) -> bool:
        """Whether one kernel can normalize and quantize a complete input row."""
        return self.k <= MAX_ROW_LENGTH and self.scheme.input_mode != "tensor"

    @property
    def scale_group_count(self) -> int:
        return -(-self.k // (self.scheme.group_size or self.k))

    @property
    def scale_block_size(self) -> int:
        """A power of two such that each aligned block of this many weights shares a scale."""
        return math.gcd(self.scheme.group_size or ALIGNMENT, 128)

    @cached_property
    def padded_tap_length(self) -> int:
        """`tap_length`, rounded up to the alignment that the kernel needs."""
        if self.is_weight_only:
            return round_up(self.tap_length, self.scale_block_size * 8 // self.storage_bits)
        return self.tap_length if self.is_depthwise else round_up(self.tap_length, ALIGNMENT)

    @cached_property
    def row_bytes(self) -> int:
        """With 4 bits, the low nibbles hold the first half of a row, and the high ones the rest."""
        return self.tap_count * self.padded_tap_length * self.storage_bits // 8

    @cached_property
    def offsets(self) -> SectionOffsets:
        scale_count = self.out_channels * self.scale_group_count
        sizes = (
            self.out_channels * self.row_bytes,
            4 * scale_count,
            0 if self.scheme.weight_symmetric else 4 * scale_count,
            4 * self.out_channels if self.in_channels else 0,
            0 if self.is_weight_only else 4 * self.out_channels,
            4 * self.in_channels,
        )
        starts = [SECTION_ALIGNMENT]
        for size in sizes:
            starts.append(starts[-1] + round_up(size, SECTION_ALIGNMENT))
        return SectionOffsets(*starts)


@cache
def parse_spec(text: str) -> MatrixSpec:
    saved = json.loads(text)
    if saved.get("version") != LAYOUT_VERSION:
        raise ValueError(LAYOUT_MISMATCH_MESSAGE)
    sizes = {field: saved[key] for key, field in SIZE_FIELDS_BY_KEY.items()}
    return MatrixSpec(scheme=SCHEME_SCHEMA.load(saved["scheme"]), **sizes)


def _compute_digest(*tensors: Tensor) -> Tensor:
    """Hash `tensors` to an int64, so that kernels can compare two layers' input quantization."""
    digest = hashlib.blake2b(torch.cat(tensors).numpy(force=True).tobytes(), digest_size=8)
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.int64)


def pack_params(params: QuantizedLayerParams, spec: MatrixSpec) -> Tensor:
    offsets, quantized_weight = spec.offsets, params.quantized_weight
    rows = pad(
        quantized_weight.unflatten(1, (spec.tap_count, -1)),
        (0, spec.padded_tap_length - spec.tap_length),
    ).flatten(1)
    if spec.storage_bits == 4:
        rows = pack_nibbles(rows.unflatten(1, (2, -1)).mT)
    sections: list[tuple[int, Tensor | None]] = [
        (offsets.weights, rows),
        (offsets.scales, params.weight_scale),
    ]
    if params.weight_zero_point is not None:
        sections.append((offsets.zero_points, params.weight_zero_point.float()))
    if not spec.is_weight_only:
        sections.append((offsets.weight_sums, params.compute_weight_sums()))
    if spec.in_channels:
        ones = params.weight_scale.new_ones(spec.in_channels)
        static_qparams = params.weight_scale.new_zeros(4)
        multiplier = ones if params.input_multiplier is None else params.input_multiplier
        if params.input_qparams is not None:
            static_qparams = pack_static_qparams(params.input_qparams, params.output_range)
        digest = _compute_digest(multiplier, static_qparams[:2])
        sections += [(0, digest), (STATIC_QPARAMS_OFFSET, static_qparams)]
        sections += [(offsets.bias, params.bias), (offsets.input_multiplier, multiplier)]
    packed = quantized_weight.new_zeros(offsets.end, dtype=torch.uint8)
    for offset, values in sections:
        if values is not None:
            get_section(packed, offset, values.dtype, *values.shape).copy_(values)
    return packed


def get_bias(packed: Tensor, spec: MatrixSpec) -> Tensor:
    return get_section(packed, spec.offsets.bias, torch.float32, spec.out_channels)


def unpack_params(packed: Tensor, spec: MatrixSpec) -> QuantizedLayerParams:
    """Return views of `packed` where possible, without synchronizing with the GPU."""
    offsets, scale_shape = spec.offsets, (spec.out_channels, spec.scale_group_count)
    rows = get_section(packed, offsets.weights, torch.int8, spec.out_channels, spec.row_bytes)
    if spec.storage_bits == 4:
        rows = unpack_nibbles(rows[..., None]).mT.flatten(1)
    fields: dict[str, Any] = {
        "quantized_weight": rows.unflatten(1, (spec.tap_count, -1))[..., : spec.tap_length].flatten(
            1
        ),
        "weight_scale": get_section(packed, offsets.scales, torch.float32, *scale_shape),
    }
    if not spec.scheme.weight_symmetric:
        zero_points = get_section(packed, offsets.zero_points, torch.float32, *scale_shape)
        fields["weight_zero_point"] = zero_points.to(torch.int8)
    if spec.in_channels:
        fields["bias"] = get_bias(packed, spec)
        fields["input_multiplier"] = get_section(
            packed, offsets.input_multiplier, torch.float32, spec.in_channels
        )
    if spec.scheme.input_mode == "static":
        static_qparams = get_section(packed, STATIC_QPARAMS_OFFSET, torch.float32, 4)
        qparams = QParams(static_qparams[0], static_qparams[1], 0, spec.scheme.input_max)
        fields |= {"input_qparams": qparams, "output_range": static_qparams[2:]}
    return QuantizedLayerParams(**fields)
