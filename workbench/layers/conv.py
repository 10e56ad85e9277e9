"""The int8 forms of 1-D and 2-D convolutions, regular and transposed."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.core.geometry import ConvGeometry, ConvTransposeGeometry, WindowGeometry
from workbench.core.window import Window, WindowAxis
from workbench.engines.interface import require_floats
from workbench.engines.layer_params import QuantizedLayerParams
from workbench.engines.shapes import get_memory_format
from workbench.layers.base import Int8Layer

POINTWISE_WINDOW = Window()


def _add_batch_axis(x: Tensor, geometry: WindowGeometry) -> Tensor:
    rank = geometry.spatial_rank
    if x.dim() not in (rank + 1, rank + 2):
        raise ValueError(
            f"A {rank}-D convolution takes {rank + 2} dimensions, or one fewer with no batch, but "
            f"its input has shape {list(x.shape)}."
        )
    return x if x.dim() == rank + 2 else x[None]


def _is_channels_last(x: Tensor) -> bool:
    """Return the layout to give the output: models rely on it matching `x` when they call view."""
    return x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()


def _create_window(geometry: WindowGeometry, has_padding: bool = True) -> Window:
    sizes = zip(geometry.kernel_size, geometry.stride, geometry.dilation, strict=True)
    axes = [WindowAxis(*axis_sizes) for axis_sizes in sizes]
    if has_padding:
        axes = [
            axis.add_padding(*padding) for axis, padding in zip(axes, geometry.padding, strict=True)
        ]
    return Window(*axes) if len(axes) == 2 else Window(width=axes[0])


def _run_int8_conv(layer: Int8Layer[Any], x: Tensor, window: Window, channels_last: bool) -> Tensor:
    may_fall_back = layer.scheme.dynamic_fallback and not torch.compiler.is_compiling()
    with layer.range_notice.watch_fallbacks() if may_fall_back else nullcontext():
        return layer.engine.conv(x, layer.packed, layer.weight_layout, window, channels_last)


class Int8Conv(Int8Layer[ConvGeometry]):
    """Conv1d or Conv2d."""

    def __init__(self, geometry: ConvGeometry, *args: Any) -> None:
        super().__init__(geometry, *args)
        self.window = _create_window(geometry, has_padding=geometry.padding_mode == "zeros")

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            return self._forward_without_backward(input)
        geometry = self.geometry
        x = _add_batch_axis(input, geometry)
        channels_last = _is_channels_last(x)
        if geometry.padding_mode != "zeros":
            x = functional.pad(x, self._get_pad_sizes(), geometry.padding_mode)
        if self.scheme.is_weight_only:
            y = self._run_float_conv(x).contiguous(memory_format=get_memory_format(channels_last))
        else:
            is_2d = geometry.spatial_rank == 2
            y = _run_int8_conv(self, x if is_2d else x.unsqueeze(2), self.window, channels_last)
            y = (y if is_2d else y.squeeze(2)).to(x.dtype)
        return y if x.dim() == input.dim() else y[0]

    def _get_pad_sizes(self) -> list[int]:
        return [size for padding in reversed(self.geometry.padding) for size in padding]

    def _run_float_conv(self, x: Tensor) -> Tensor:
        """Convolve with dequantized weights, which is cheap because every pixel reuses them."""
        geometry = self.geometry
        if geometry.padding_mode == "zeros":
            x = functional.pad(x, self._get_pad_sizes())
        convolve = functional.conv2d if geometry.spatial_rank == 2 else functional.conv1d
        weight, bias = self.dequantize_weight().contiguous(), self.get_float_bias()
        return convolve(x, weight, bias, geometry.stride, 0, geometry.dilation, geometry.groups)


class Int8ConvTranspose(Int8Layer[ConvTransposeGeometry]):
    """ConvTranspose1d or ConvTranspose2d: a pointwise convolution, then col2im and the bias."""

    bias_bits: Tensor | None  # float32, held as int32 so that .half() does not round it

    def __init__(self, geometry: ConvTransposeGeometry, *args: Any) -> None:
        super().__init__(geometry, *args)
        self.window = _create_window(geometry)

    def _pack_params(self, params: QuantizedLayerParams) -> Tensor:
        bias_bits = None if params.bias is None else params.bias.clone().view(torch.int32)
        self.register_buffer("bias_bits", bias_bits, persistent=False)
        return super()._pack_params(replace(params, bias=None))

    def get_float32_bias(self) -> Tensor | None:
        return None if self.bias_bits is None else self.bias_bits.view(torch.float32)

    def get_params(self) -> QuantizedLayerParams:
        return replace(super().get_params(), bias=self.get_float32_bias())

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            return self._forward_without_backward(input, output_size)
        geometry, is_2d = self.geometry, self.geometry.spatial_rank == 2
        x = _add_batch_axis(input, geometry)
        output_padding = self._get_output_padding(x, output_size)
        taps = self._compute_taps(require_floats(x if is_2d else x.unsqueeze(2)).float())
        bias, channels_last = self.get_float32_bias(), _is_channels_last(x)
        y = self.engine.overlap_taps(
            taps, bias, geometry.groups, self.window, output_padding, channels_last
        )
        y = (y if is_2d else y.squeeze(2)).to(x.dtype)
        return y if x.dim() == input.dim() else y[0]

    def _get_output_padding(self, x: Tensor, output_size: list[int] | None) -> list[int]:
        rank = self.geometry.spatial_rank
        padding = [0] * (2 - rank)
        if output_size is None:
            return [*padding, *self.geometry.output_padding]
        for index, size in enumerate(list(output_size)[-rank:]):
            axis = self.window[len(padding)]
            min_size = axis.get_min_input_size(x.shape[2 + index])
            max_size = min_size + axis.stride - 1
            if not min_size <= size <= max_size:
                raise ValueError(f"output_size must be from {min_size} to {max_size}, not {size}.")
            padding.append(int(size - min_size))
        return padding

    def _compute_taps(self, images: Tensor) -> Tensor:
        """Return a channel for each group, kernel position and output, in that order."""
        if not self.scheme.is_weight_only:
            return _run_int8_conv(self, images, POINTWISE_WINDOW, True)
        weight = self.geometry.to_matrix(self.dequantize_weight().float())[..., None, None]
        return functional.conv2d(images, weight, groups=self.geometry.groups)
