"""Counts clipped inputs and int16 accumulator overflows in `Int8Layer`s and torch.ao's layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from workbench.analysis.pairing import ModelPair
from workbench.core.batches import Batch, run_model
from workbench.core.geometry import Geometry
from workbench.engines.reference import choose_input_qparams
from workbench.engines.torch_ao.backend import get_current_engine_name
from workbench.engines.torch_ao.models import find_quantized_layers
from workbench.engines.torch_ao.saturation import count_overflows, is_layer_kernel_saturating
from workbench.layers import catalog
from workbench.quantization.observers import to_rows

X86_ENGINE_NAMES = ("fbgemm", "x86", "onednn")


@dataclass
class SaturationStats:
    engine_name: str = ""  # one of X86_ENGINE_NAMES, if any layer runs on it
    pair_count: int = 0  # the pairs of products that were sampled from those layers
    overflow_count: int = 0
    local_overflow_count: int = 0  # in layers whose kernel saturates on this CPU
    clipped_fractions: dict[str, float] = field(default_factory=dict)  # of a static layer's input

    def record_input(
        self,
        name: str,
        engine_name: str,
        geometry: Geometry,
        quantized_input: Tensor,
        weight: Tensor,
        clip_values: Sequence[int],
    ) -> None:
        rows = to_rows(quantized_input, geometry.spatial_rank).flatten(0, 1)
        if clip_values:
            clipped_count = float(sum((rows == value).sum() for value in clip_values))
            fraction = clipped_count / max(rows.numel(), 1)
            self.clipped_fractions[name] = max(fraction, self.clipped_fractions.get(name, 0))
        if engine_name not in X86_ENGINE_NAMES or not len(rows):
            return
        if (channels_per_group := geometry.in_channels // geometry.groups) == 1:
            # A depthwise layer pairs neighbouring pixels of one channel.
            channel = int(rows.float().mean(0).argmax())
            window_count = len(rows) // geometry.tap_count
            pixels = rows[: window_count * geometry.tap_count, channel]
            rows = pixels.view(window_count, geometry.tap_count)
            weight = weight[channel : channel + 1]
        else:
            rows, weight = rows[:, :channels_per_group], geometry.split_by_channel(weight)[0]
        overflow_count, pair_count = count_overflows(rows, weight) if len(rows) else (0, 0)
        self.engine_name = engine_name
        self.pair_count += pair_count
        self.overflow_count += overflow_count
        if overflow_count and is_layer_kernel_saturating(engine_name, geometry):
            self.local_overflow_count += overflow_count


def _get_clip_values(zero_point: int, quant_max: int) -> list[int]:
    """Return the quantized values that indicate clipping.

    They exclude `zero_point`, which is 0 after a ReLU, whose zeros are not clipped values.
    """
    return [value for value in (0, quant_max) if value != zero_point]


def _observe_int8_layer(stats: SaturationStats, name: str, layer: Any, args: Any) -> None:
    params, geometry = layer.get_params(), layer.geometry
    x = args[0].float() * geometry.broadcast_to_input(params.input_multiplier)
    if x.numel():
        qparams = choose_input_qparams(x, params, layer.scheme, 1 + geometry.spatial_rank)
        can_clip = layer.scheme.input_mode == "static" and not layer.scheme.dynamic_fallback
        clip_values = (
            _get_clip_values(int(qparams.zero_point), qparams.quant_max) if can_clip else []
        )
        weight = params.quantized_weight
        stats.record_input(
            name, layer.engine.name, geometry, qparams.quantize(x), weight, clip_values
        )


def _observe_torch_ao_layer(
    stats: SaturationStats, name: str, geometry: Geometry, layer: Any, args: Any
) -> None:
    # A dynamic layer takes floats and quantizes them to 7 bits, which cannot overflow.
    if (x := args[0]).is_quantized:
        weight = geometry.to_matrix(layer.weight().int_repr())
        clip_values = _get_clip_values(x.q_zero_point(), 255)
        engine_name = get_current_engine_name()
        stats.record_input(name, engine_name, geometry, x.int_repr(), weight, clip_values)


def _unwrap_fused_layer(module: nn.Module | None) -> Any:
    """Return the first layer of a Sequential, which is how torch.ao represents a fused layer."""
    return module[0] if isinstance(module, nn.Sequential) and len(module) else module


def collect_saturation_stats(
    model: nn.Module, quantized: nn.Module, batches: Sequence[Batch]
) -> SaturationStats:
    stats, pair = SaturationStats(), ModelPair.from_models(model, quantized)
    for name, (_, layer) in pair.get_layer_pairs().items():
        if layer.scheme.input_mode != "float":
            layer.register_forward_pre_hook(partial(_observe_int8_layer, stats, name))
    float_modules = dict(pair.float_model.named_modules())
    for name, torch_ao_layer in find_quantized_layers(pair.quantized_model).items():
        float_layer = _unwrap_fused_layer(float_modules.get(name))
        if isinstance(float_layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            torch_ao_layer.register_forward_pre_hook(
                partial(_observe_torch_ao_layer, stats, name, catalog.get_geometry(float_layer))
            )
    for index, batch in enumerate(batches):
        run_model(pair.quantized_model, batch, index)
    return stats
