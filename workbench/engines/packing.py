"""A layer's tensors as the one byte buffer that the CPU operators take.

kernels/runtime/packed_weights.h reads it. Exported programs store it, so a new layout needs a new
tag.
"""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.core.qparams import QParams
from workbench.engines.layer_params import InputMode, QuantizedLayerParams, Scheme

LayoutName = Literal["panels", "rows", "qparams"]
LAYOUT_TAGS: dict[LayoutName, int] = {
    "panels": 0x57423101,  # for GEMMs
    "rows": 0x57423102,  # for lookups
    "qparams": 0x57423103,  # no weights: only the qparams of an activation
}
LAYOUT_MISMATCH_MESSAGE = (
    "These packed weights have another layout than this op reads. Load the saved model again with "
    "wb.load, or quantize it again, with this release."
)
INPUT_MODES: tuple[InputMode, ...] = get_args(InputMode)
PANEL_WIDTH = 16
K_ALIGNMENT = 16
SECTION_ALIGNMENT = 64
HEADER_BYTES = 192
MAX_INT16_WEIGHT_SUM = 128  # 255 * 128 fits int16


class Header(NamedTuple):
    layout_tag: int
    byte_count: int
    engine_id: int
    groups: int = 0
    n: int = 0
    k: int = 0
    channel_count: int = 0
    weight_bits: int = 0
    group_size: int = 0
    int16_accumulation_length: int = 0
    input_mode: int = 0
    input_max: int = 0
    input_symmetric: int = 0
    # In bytes. 0 marks an absent section.
    weights_offset: int = 0
    scales_offset: int = 0
    zero_points_offset: int = 0
    weight_sums_offset: int = 0
    bias_offset: int = 0
    multipliers_offset: int = 0
    static_qparams_offset: int = 0
    dynamic_fallback: int = 0


def round_up(size: int, alignment: int) -> int:
    return size + -size % alignment


def get_section(packed: Tensor, offset: int, dtype: torch.dtype, *shape: int) -> Tensor:
    return packed[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def compute_int16_weight_sums(matrix: Tensor, accumulation_length: int) -> Tensor:
    """For each int16 accumulator of the AVX2 loop, the larger of its weights' two signed sums.

    `vpmaddubsw` adds weights in pairs, and the loop adds each pair to the one 4 columns further on.
    """
    matrix = pad(matrix, (0, -matrix.shape[1] % K_ALIGNMENT))
    pair_count = accumulation_length // 2

    def sum_accumulators(values: Tensor) -> Tensor:
        pairs = (values[:, 0::2] + values[:, 1::2]).unflatten(1, (-1, pair_count, 2))
        return sum(pairs.unbind(2)[1:], pairs[:, :, 0]).flatten(1)

    return torch.maximum(
        sum_accumulators(matrix.clamp(min=0)), -sum_accumulators(matrix.clamp(max=0))
    )


def find_int16_accumulation_length(quantized_weight: Tensor) -> int:
    """Return how many products the AVX2 loop can add in int16 for any input: 8, 4, 2 or 0."""
    blocks = quantized_weight.tensor_split([8])  # most lengths fail on the first rows
    for length in (8, 4, 2):
        sums = (compute_int16_weight_sums(block.short(), length) for block in blocks)
        if all((block_sums <= MAX_INT16_WEIGHT_SUM).all() for block_sums in sums):
            return length
    return 0


def pack_nibbles(values: Tensor) -> Tensor:
    """Pack two 4-bit values a byte along the last axis, the first in the low half."""
    nibbles = pad(values, (0, values.shape[-1] % 2)).view(torch.uint8) & 15
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    signed = packed.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)


def pack_static_qparams(qparams: QParams, output_range: Tensor | None = None) -> Tensor:
    """Return float32 [scale, zero_point, output_min, output_max]."""
    pair = torch.stack([qparams.scale, qparams.zero_point])
    return torch.cat([pair, 0 * pair if output_range is None else output_range])


def _write_buffer(header: Header, sections: dict[str, Tensor]) -> Tensor:
    """Complete `header` and join it with the 4-byte `sections`, which are by offset field."""
    offsets, byte_count = {}, HEADER_BYTES
    for field, section in sections.items():
        offsets[field] = byte_count
        byte_count += round_up(4 * section.numel(), SECTION_ALIGNMENT)
    packed = next(iter(sections.values())).new_zeros(byte_count, dtype=torch.uint8)
    for field, section in sections.items():
        get_section(packed, offsets[field], section.dtype, *section.shape).copy_(section)
    if "multipliers_offset" in sections and (sections["multipliers_offset"] == 1).all():
        offsets["multipliers_offset"] = 0  # the bytes stay, so any state dict fits this buffer
    write_header(packed, header._replace(byte_count=byte_count, **offsets))
    return packed


def pack_params(
    params: QuantizedLayerParams,
    scheme: Scheme,
    engine_id: int,
    layout: LayoutName = "panels",
    groups: int = 1,
) -> Tensor:
    weight, multiplier = params.quantized_weight, params.input_multiplier
    n, k = weight.shape[0] // groups, weight.shape[1]
    panel_width = PANEL_WIDTH if layout == "panels" else 1
    bits = 4 if scheme.weight_bits <= 4 and scheme.is_weight_only else 8

    def pad_to_panels(values: Tensor) -> Tensor:
        values, padding = values.reshape(groups, n, -1), -n % panel_width
        return (pad(values, (0, 0, 0, padding)) if padding else values).flatten(0, 1)

    rows = pad_to_panels(pad(weight, (0, -k % K_ALIGNMENT)) if k % K_ALIGNMENT else weight)
    words = (pack_nibbles(rows) if bits == 4 else rows).contiguous().view(torch.int32)
    sections = {
        "weights_offset": words.unflatten(0, (-1, panel_width)).transpose(1, 2),
        "scales_offset": pad_to_panels(params.weight_scale).T,
    }
    if params.weight_zero_point is not None:
        sections["zero_points_offset"] = pad_to_panels(params.weight_zero_point.int()).T
    if layout == "panels":
        bias = params.weight_scale.new_zeros(groups * n) if params.bias is None else params.bias
        sections["bias_offset"] = pad_to_panels(bias)
    if not scheme.is_weight_only:
        sections["weight_sums_offset"] = pad_to_panels(params.compute_weight_sums())
    if multiplier is not None:
        sections["multipliers_offset"] = multiplier
    if (qparams := params.input_qparams) is not None:
        sections["static_qparams_offset"] = pack_static_qparams(qparams, params.output_range)
    accumulation_length = 0 if scheme.is_weight_only else find_int16_accumulation_length(weight)
    header = Header(
        layout_tag=LAYOUT_TAGS[layout],
        byte_count=0,
        engine_id=engine_id,
        groups=groups,
        n=n,
        k=k,
        channel_count=k if multiplier is None else len(multiplier),
        weight_bits=bits,
        group_size=scheme.group_size or round_up(k, K_ALIGNMENT),
        int16_accumulation_length=accumulation_length,
        input_mode=INPUT_MODES.index(scheme.input_mode),
        input_max=scheme.input_max,
        input_symmetric=scheme.input_symmetric,
        dynamic_fallback=scheme.dynamic_fallback,
    )
    return _write_buffer(header, sections)


def pack_qparams(qparams: QParams, multiplier: Tensor, engine_id: int) -> Tensor:
    """Pack the qparams of an activation that is multiplied by `multiplier` and then quantized.

    A fused operator takes this, or a static layer's buffer, to describe a uint8 input or output.
    """
    header = Header(
        layout_tag=LAYOUT_TAGS["qparams"],
        byte_count=0,
        engine_id=engine_id,
        channel_count=len(multiplier),
        input_mode=INPUT_MODES.index("static"),
        input_max=qparams.quant_max,
    )
    static_qparams = pack_static_qparams(qparams)
    return _write_buffer(
        header, {"multipliers_offset": multiplier, "static_qparams_offset": static_qparams}
    )


def write_header(packed: Tensor, header: Header) -> None:
    get_section(packed, 0, torch.int64, len(header)).copy_(torch.tensor(header))


def read_header(packed: Tensor) -> Header:
    if len(packed) >= HEADER_BYTES:
        header = Header(*get_section(packed, 0, torch.int64, len(Header._fields)).tolist())
        if header.layout_tag in LAYOUT_TAGS.values() and header.byte_count == len(packed):
            return header
    raise ValueError(LAYOUT_MISMATCH_MESSAGE)


def get_scheme(header: Header) -> Scheme:
    return Scheme(
        weight_bits=header.weight_bits,
        weight_symmetric=not header.zero_points_offset,
        group_size=header.group_size if header.group_size < header.k else None,
        input_mode=INPUT_MODES[header.input_mode],
        input_bits=header.input_max.bit_length(),
        input_symmetric=bool(header.input_symmetric),
        dynamic_fallback=bool(header.dynamic_fallback),
    )


def unpack_params(packed: Tensor, rows: Tensor | slice = slice(None)) -> QuantizedLayerParams:
    """Return the tensors of the outputs at `rows`. They may be views of `packed`."""
    header = read_header(packed)
    panel_width = PANEL_WIDTH if header.layout_tag == LAYOUT_TAGS["panels"] else 1
    padded_n = round_up(header.n, panel_width)
    row_count, group_count = header.groups * padded_n, -(-header.k // header.group_size)

    def select_rows(values: Tensor) -> Tensor:
        return values.unflatten(0, (header.groups, padded_n))[:, : header.n].flatten(0, 1)[rows]

    def read_columns(offset: int, dtype: torch.dtype, column_count: int) -> Tensor:
        return select_rows(get_section(packed, offset, dtype, column_count, row_count).T)

    word_count = round_up(header.k, K_ALIGNMENT) * header.weight_bits // 32
    panel_shape = row_count // panel_width, word_count, panel_width
    words = get_section(packed, header.weights_offset, torch.int32, *panel_shape)
    weight = select_rows(words.transpose(1, 2).flatten(0, 1)).contiguous().view(torch.int8)
    weight = unpack_nibbles(weight) if header.weight_bits == 4 else weight

    zero_point = bias = multiplier = qparams = output_range = None
    if offset := header.zero_points_offset:
        zero_point = read_columns(offset, torch.int32, group_count).to(torch.int8)
    if offset := header.bias_offset:
        bias = read_columns(offset, torch.float32, 1)[:, 0]
        multiplier = packed.new_ones(header.channel_count, dtype=torch.float32)
    if offset := header.multipliers_offset:
        multiplier = get_section(packed, offset, torch.float32, header.channel_count)
    if offset := header.static_qparams_offset:
        values = get_section(packed, offset, torch.float32, 4)
        qparams, output_range = QParams(values[0], values[1], 0, header.input_max), values[2:]
    return QuantizedLayerParams(
        quantized_weight=weight[:, : header.k],
        weight_scale=read_columns(header.scales_offset, torch.float32, group_count),
        weight_zero_point=zero_point,
        bias=bias,
        input_multiplier=multiplier,
        input_qparams=qparams,
        output_range=output_range,
    )
