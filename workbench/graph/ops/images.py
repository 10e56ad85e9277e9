"""Convolutions, and the operators that keep tensors in uint8 between them.

An image is float32 or uint8. A fused call has a `QParamsSource` for each uint8 input, in order,
and one more if its output is to be uint8.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import batched
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from workbench.core.activation import IDENTITY, Activation
from workbench.core.window import Window
from workbench.engines import shapes
from workbench.graph.ops.base import OpCall, Operand, register_fake_kernel
from workbench.graph.ops.params import NO_BATCH_NORM, BatchNorm, ConvEpilogue


class QParamsSource(NamedTuple):
    """Where an operator reads an image's qparams as it runs, since a graph captures no weights."""

    packed: Operand  # from packing.pack_qparams, or the buffer of the static layer that reads it
    first_channel: int = 0  # of the multipliers, for an image that becomes part of a cat


def _parse_qparams(
    buffers: Sequence[Operand] | None, first_channels: Sequence[int] | None
) -> tuple[QParamsSource, ...]:
    return tuple(map(QParamsSource, buffers or (), first_channels or ()))


@dataclass(frozen=True)
class Conv(OpCall):
    """The operator that an unfused layer calls."""

    op_name = "conv"

    x: Operand
    packed: Operand
    out_channels: int
    window: Window
    channels_last: bool
    static_bits: int = 0  # 0 for dynamic scales
    has_dynamic_fallback: bool = False

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        x, packed, out_channels, window, *rest = arguments
        return cls(x, packed, out_channels, Window.from_list(window), *rest)

    def to_arguments(self) -> tuple[Any, ...]:
        return *self.to_shared_arguments(), self.static_bits, self.has_dynamic_fallback

    def to_shared_arguments(self) -> tuple[Any, ...]:
        """Return the arguments that `fused_conv` also begins with."""
        return self.x, self.packed, self.out_channels, self.window.to_list(), self.channels_last


@dataclass(frozen=True)
class Overlap(OpCall):
    """The col2im step of a transposed convolution."""

    op_name = "overlap"

    taps: Operand
    bias: Operand | None
    groups: int
    window_params: list[int]
    output_padding: list[int]
    channels_last: bool
    engine_id: int


@dataclass(frozen=True, kw_only=True)
class FusedImageOp(OpCall):
    qparams: tuple[QParamsSource, ...] = ()

    @property
    def inputs(self) -> list[Operand]:
        """The image operands, in the order of `qparams`."""
        raise NotImplementedError

    def map_inputs(self, function: Callable[[Operand], Operand]) -> Self:
        raise NotImplementedError

    def _serialize_qparams(self) -> tuple[list[Operand], list[int]]:
        buffers = [source.packed for source in self.qparams]
        return buffers, [source.first_channel for source in self.qparams]

    def _allocate_output(self, shape: Sequence[int], channels_last: bool) -> Tensor:
        is_quantized = len(self.qparams) > sum(x.dtype == torch.uint8 for x in self.inputs)
        dtype = torch.uint8 if is_quantized else torch.float32
        return shapes.allocate_images(self.inputs[0], shape, channels_last, dtype)


@register_fake_kernel
@dataclass(frozen=True)
class FusedConv(FusedImageOp):
    op_name = "fused_conv"

    conv: Conv
    epilogue: ConvEpilogue

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        *conv, batch_norm_params, epsilon, residual, activation, buffers, first_channels = arguments
        batch_norm = BatchNorm.from_arguments(batch_norm_params, epsilon)
        epilogue = ConvEpilogue(batch_norm, residual, Activation.from_list(activation))
        qparams = _parse_qparams(buffers, first_channels)
        return cls(Conv.from_arguments(*conv), epilogue, qparams=qparams)

    def to_arguments(self) -> tuple[Any, ...]:
        batch_norm, residual, activation = self.epilogue
        epilogue = *batch_norm.to_arguments(), residual, activation.to_list()
        return *self.conv.to_shared_arguments(), *epilogue, *self._serialize_qparams()

    @property
    def inputs(self) -> list[Operand]:
        return [x for x in (self.conv.x, self.epilogue.residual) if x is not None]

    def map_inputs(self, function: Callable[[Operand], Operand]) -> Self:
        residual = self.epilogue.residual
        epilogue = self.epilogue._replace(residual=None if residual is None else function(residual))
        return replace(self, conv=replace(self.conv, x=function(self.conv.x)), epilogue=epilogue)

    def create_fake_output(self) -> Tensor:
        conv = self.conv
        shape = shapes.get_windowed_shape(conv.x, conv.out_channels, conv.window)
        return self._allocate_output(shape, conv.channels_last)


class Operation(IntEnum):
    COPY = 0
    ADD = 1
    MULTIPLY = 2


class Source(NamedTuple):
    x: Operand
    upsampling: tuple[int, int] = (1, 1)  # nearest, along the height and the width


@dataclass(frozen=True)
class Segment:
    """Some channels of a cat: a copy of one source, or the sum or product of two."""

    operation: Operation
    sources: tuple[Source, ...]
    activation: Activation = IDENTITY

    @property
    def is_pure_copy(self) -> bool:
        return self.operation == Operation.COPY and self.activation == IDENTITY


@register_fake_kernel
@dataclass(frozen=True)
class Assemble(FusedImageOp):
    """A cat along the channels. If all segments are copies, batch norm precedes the activations."""

    op_name = "assemble"

    segments: tuple[Segment, ...]
    batch_norm: BatchNorm = NO_BATCH_NORM
    channels_last: bool = True

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        images, factors, operations, activations, batch_norm_params, epsilon, *rest = arguments
        channels_last, buffers, first_channels = rest
        sources = iter(map(Source, images, batched(factors, 2, strict=True)))
        segments = tuple(
            Segment(
                Operation(operation),
                tuple(next(sources) for _ in range(1 if operation == Operation.COPY else 2)),
                Activation.from_list(activations[4 * index : 4 * index + 4]),
            )
            for index, operation in enumerate(operations)
        )
        batch_norm = BatchNorm.from_arguments(batch_norm_params, epsilon)
        qparams = _parse_qparams(buffers, first_channels)
        return cls(segments, batch_norm, channels_last, qparams=qparams)

    def to_arguments(self) -> tuple[Any, ...]:
        segments = self.segments
        return (
            self.inputs,
            [
                factor
                for segment in segments
                for source in segment.sources
                for factor in source.upsampling
            ],
            [int(segment.operation) for segment in segments],
            [value for segment in segments for value in segment.activation.to_list()],
            *self.batch_norm.to_arguments(),
            self.channels_last,
            *self._serialize_qparams(),
        )

    @property
    def inputs(self) -> list[Operand]:
        return [source.x for segment in self.segments for source in segment.sources]

    def map_inputs(self, function: Callable[[Operand], Operand]) -> Self:
        def map_segment(segment: Segment) -> Segment:
            sources = (Source(function(x), upsampling) for x, upsampling in segment.sources)
            return replace(segment, sources=tuple(sources))

        return replace(self, segments=tuple(map(map_segment, self.segments)))

    def create_fake_output(self) -> Tensor:
        def get_shape(segment: Segment) -> Sequence[int]:
            source_shapes = [
                (x.shape[0], x.shape[1], x.shape[2] * height_factor, x.shape[3] * width_factor)
                for x, (height_factor, width_factor) in segment.sources
            ]
            is_copy = segment.operation == Operation.COPY
            return source_shapes[0] if is_copy else torch.broadcast_shapes(*source_shapes)

        segment_shapes = list(map(get_shape, self.segments))
        batch_size, _, *size = segment_shapes[0]
        shape = batch_size, sum(shape[1] for shape in segment_shapes), *size
        return self._allocate_output(shape, self.channels_last)


@register_fake_kernel
@dataclass(frozen=True)
class Pool(FusedImageOp):
    """Max or average pooling of a uint8 image. If `window` is None, it is global."""

    op_name = "pool"

    x: Operand
    window: Window | None
    is_average: bool

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        x, window_params, is_average, buffers, first_channels = arguments
        window = Window.from_list(window_params) if window_params else None
        return cls(x, window, is_average, qparams=_parse_qparams(buffers, first_channels))

    def to_arguments(self) -> tuple[Any, ...]:
        window_params = self.window.to_list() if self.window else []
        return self.x, window_params, self.is_average, *self._serialize_qparams()

    @property
    def inputs(self) -> list[Operand]:
        return [self.x]

    def map_inputs(self, function: Callable[[Operand], Operand]) -> Self:
        return replace(self, x=function(self.x))

    def create_fake_output(self) -> Tensor:
        x, window = self.x, self.window
        shape = shapes.get_windowed_shape(x, x.shape[1], window) if window else (*x.shape[:2], 1, 1)
        return self._allocate_output(shape, channels_last=True)
