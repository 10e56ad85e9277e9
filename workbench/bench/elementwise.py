"""Standalone calls to the uint8 elementwise operators, for benchmarks and tests."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.core.qparams import QParams
from workbench.engines.interface import Engine
from workbench.engines.layer_params import Scheme, compute_input_qparams
from workbench.engines.packing import pack_qparams
from workbench.graph.ops.images import Assemble, Operation, QParamsSource, Segment, Source

BINARY_OPERATIONS = {"add": Operation.ADD, "mul": Operation.MULTIPLY}


class QuantizedImage(NamedTuple):
    values: Tensor  # uint8
    qparams: QParams
    multiplier: Tensor  # for each channel, applied before quantizing
    packed_qparams: Tensor

    def dequantize(self) -> Tensor:
        return self.qparams.dequantize(self.values.float()) / self.multiplier[:, None, None]


def quantize_image(x: Tensor, engine: Engine, multiplier: Tensor | None = None) -> QuantizedImage:
    """Quantize `x` with the qparams that cover its range."""
    multiplier = torch.ones(x.shape[1]) if multiplier is None else multiplier
    smoothed = x * multiplier[:, None, None]
    qparams = compute_input_qparams(*smoothed.aminmax(), Scheme())
    values = qparams.quantize(smoothed).to(torch.uint8)
    return QuantizedImage(values, qparams, multiplier, pack_qparams(qparams, multiplier, engine.id))


def create_elementwise_call(
    name: str, inputs: list[QuantizedImage], output_template: QuantizedImage, channels_last: bool
) -> Assemble:
    """Return the call for `name`: "add", "mul", "cat" or "upsample" (by 2).

    Its output has the qparams and the multiplier of `output_template`.
    """
    sources = tuple(Source(x.values, (2, 2) if name == "upsample" else (1, 1)) for x in inputs)
    segments: tuple[Segment, ...]
    if name in BINARY_OPERATIONS:
        segments = (Segment(BINARY_OPERATIONS[name], sources),)
    else:
        segments = tuple(Segment(Operation.COPY, (source,)) for source in sources)
    qparams = tuple(QParamsSource(x.packed_qparams) for x in (*inputs, output_template))
    return Assemble(segments, channels_last=channels_last, qparams=qparams)
