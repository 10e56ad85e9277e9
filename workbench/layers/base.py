"""The base of int8 layers: one packed buffer in memory, unpacked tensors in the state dict."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from workbench.core.errors import translate_memory_errors
from workbench.core.geometry import Geometry
from workbench.engines.dequantize import dequantize_weight
from workbench.engines.interface import Engine, WeightLayout
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.engines.registry import choose_engine_after_move
from workbench.layers.lazy_weight import LazyWeight, make_read_only_error
from workbench.layers.notices import NoBackward, RangeNotice
from workbench.layers.state_dict import create_meta_params, from_state_dict, to_state_dict


class Int8Layer[LayerGeometry: Geometry](nn.Module):
    packed: Tensor
    dtype_marker: Tensor  # empty; it follows .to(), and so holds the model's float dtype

    def __init__(
        self,
        geometry: LayerGeometry,
        scheme: Scheme,
        params: QuantizedLayerParams,
        engine: Engine,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.geometry, self.scheme = geometry, scheme
        self.engine, self.weight_layout = engine, engine.layout_type(geometry, scheme)
        self.range_notice = RangeNotice(is_shown=True)  # until it is part of a finished model
        is_on_cpu = params.quantized_weight.is_cpu and not engine.is_gpu
        self._last_cpu_engine = engine if is_on_cpu else None
        dtype_marker = params.weight_scale.new_empty(0, dtype=dtype)
        self.register_buffer("dtype_marker", dtype_marker, persistent=False)
        self.register_buffer("packed", self._pack_params(params), persistent=False)
        self.eval()

    def _pack_params(self, params: QuantizedLayerParams) -> Tensor:
        return _pack_and_check_params(params, self.engine, self.weight_layout)

    def _switch_device(self, packed: Tensor) -> None:
        """Adopt `packed`, which is on another device. On failure the layer is unchanged."""
        engine = choose_engine_after_move(self.engine, self._last_cpu_engine, packed.device)
        layout = engine.layout_type(self.geometry, self.scheme)
        if type(layout) is not type(self.weight_layout) and not packed.is_meta:
            packed = _pack_and_check_params(self.weight_layout.unpack(packed), engine, layout)
        self.packed, self.engine, self.weight_layout = packed, engine, layout

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A pickle can be mapped to another device, or opened where its engine is unavailable.
        has_same_layout = type(self.weight_layout) is self.engine.layout_type
        if not (has_same_layout and self.engine.can_run_on(self.packed.device)):
            self._switch_device(self.packed)
        self.engine.check_packed_weights(self.packed, self.weight_layout)

    def get_params(self) -> QuantizedLayerParams:
        """Return the unpacked tensors. They may be views of `packed`, so copy before writing."""
        if self.packed.is_meta:
            return create_meta_params(self.geometry, self.scheme)
        params = self.weight_layout.unpack(self.packed)
        return params if self.geometry.has_bias else replace(params, bias=None)

    def dequantize_weight(self) -> Tensor:
        """Return the float weight that this layer computes with, with smoothing undone."""
        geometry, layout_text = self.geometry, self.weight_layout.text
        matrix = dequantize_weight(
            self.packed, *geometry.matrix_shape, geometry.groups, layout_text
        )
        return geometry.from_matrix(matrix).to(self.dtype_marker.dtype)

    @property
    def weight(self) -> Tensor:
        """For code that reads the float layer's weight, most often only for its dtype."""
        if torch.compiler.is_compiling():
            return self.dequantize_weight()  # dropped from the graph if it is unused
        return LazyWeight(self.dequantize_weight, self.geometry.weight_shape, self.dtype_marker)

    @property
    def bias(self) -> Tensor | None:
        if not self.geometry.has_bias:
            return None
        if torch.compiler.is_compiling():
            return self.get_float_bias()
        shape = (self.geometry.out_channels,)
        return LazyWeight(self.get_float_bias, shape, self.dtype_marker, is_bias=True)

    def get_float_bias(self) -> Any:
        """Return a copy in the model's dtype, or None."""
        bias = self.get_float32_bias() if self.geometry.has_bias else None
        return None if bias is None else bias.to(self.dtype_marker.dtype, copy=True)

    def get_float32_bias(self) -> Tensor | None:
        if self.packed.is_meta:
            return self.get_params().bias
        return self.weight_layout.get_bias(self.packed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise make_read_only_error()
        super().__setattr__(name, value)

    def _forward_without_backward(self, input: Tensor, *args: Any) -> Tensor:
        return NoBackward.apply(self.forward(input.detach(), *args), input)

    def extra_repr(self) -> str:
        sizes = f"{self.geometry.in_channels}, {self.geometry.out_channels}"
        return f"{sizes}, {self.scheme}, engine={self.engine.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        original_buffers = dict(self._buffers)
        try:
            with translate_memory_errors():
                super()._apply(fn, recurse)
                packed, self.packed = self.packed, cast(Tensor, original_buffers["packed"])
                if packed.dtype != torch.uint8:  # Module.type() casts even bytes
                    packed = self.packed.to(packed.device)
                if packed.device == self.packed.device:
                    self.packed = packed
                else:
                    self._switch_device(packed)
        except BaseException:  # roll back, so the layer remains usable on its original device
            self._buffers.update(original_buffers)
            raise
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for key, tensor in to_state_dict(self.get_params(), self.geometry).items():
            destination[prefix + key] = tensor.clone(memory_format=torch.contiguous_format)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        current_state = to_state_dict(self.get_params(), self.geometry)
        loaded_state = {
            key.removeprefix(prefix): state_dict[key]
            for key in state_dict
            if key.startswith(prefix)
        }
        missing_keys += [prefix + key for key in current_state if key not in loaded_state]
        unexpected_keys += [prefix + key for key in loaded_state if key not in current_state]
        state = {
            key: loaded_state.get(key, tensor).to(tensor.device)
            for key, tensor in current_state.items()
        }
        try:
            # In place, so that tied layers stay tied and compiled graphs stay valid.
            self.packed.copy_(self._pack_params(from_state_dict(state, self.geometry, self.scheme)))
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}. Quantize both models with the same qconfig.")


def _pack_and_check_params(
    params: QuantizedLayerParams, engine: Engine, layout: WeightLayout
) -> Tensor:
    packed = layout.pack(params, engine.id)
    engine.check_packed_weights(packed, layout)
    return packed
