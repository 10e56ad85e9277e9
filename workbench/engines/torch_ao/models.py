"""torch.ao's observer and quantized models, for the presets, analyses and benchmarks."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.engines.layer_params import Scheme
from workbench.engines.torch_ao.backend import get_current_engine_name, use_torch_ao_engine

quantized_ops = torch.ops.quantized


class HistogramObserver:
    """torch's HistogramObserver, which its default qconfigs use for activations."""

    def __init__(self, scheme: Scheme) -> None:
        from torch.ao import quantization

        with use_torch_ao_engine(None):
            self._observer = quantization.HistogramObserver(reduce_range=scheme.input_bits < 8)
        self._quant_max = self._observer.quant_max

    def observe(self, values: Tensor) -> None:
        if values.isfinite().all():
            self._observer(values.float().cpu())

    def get_state(self) -> dict[str, Tensor]:
        return dict(self._observer.named_buffers())

    def restore_state(self, state: dict[str, Tensor]) -> None:
        for name, tensor in state.items():
            setattr(self._observer, name, tensor.clone())

    def compute_range(self) -> tuple[Tensor, Tensor]:
        scale, zero_point = (tensor.reshape(()) for tensor in self._observer.calculate_qparams())
        return -zero_point * scale, (self._quant_max - zero_point) * scale


def build_dynamic_peer(model: nn.Module) -> nn.Module:
    """Return a copy of `model` after `quantize_dynamic`. Raise if this torch build lacks it."""
    with use_torch_ao_engine(None):
        from torch.ao.quantization import quantize_dynamic

        # It only swaps modules, so the copy can share the float weights.
        shared_weights = {id(weight): weight for weight in model.parameters()}
        peer = quantize_dynamic(
            copy.deepcopy(model, shared_weights), dtype=torch.qint8, inplace=True
        )
    if not find_quantized_layers(peer):
        raise ValueError("its dynamic quantization converts none of this model's layers")
    return peer


def build_static_peer(model: nn.Module, calibration: Sequence[Tensor]) -> nn.Module:
    """Return torch.ao's fused static graph of `model`. Raise if FX cannot trace it."""
    with use_torch_ao_engine(None):
        from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

        mapping = get_default_qconfig_mapping(get_current_engine_name())
        observed_model = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (calibration[0],))
        for batch in calibration:
            observed_model(batch)
        return quantize_fx.convert_fx(observed_model)


def build_elementwise_peer(name: str, sources: Sequence[Tensor], like: Tensor) -> Any:
    """Return a callable that runs torch's quantized add, mul, cat or upsample on `sources`.

    `sources` are quantized first. The range of `like` sets the output qparams.
    """
    with use_torch_ao_engine(None):
        *inputs, quantized_output = (
            torch.quantize_per_tensor_dynamic(x, torch.quint8, False) for x in (*sources, like)
        )
    output_qparams = quantized_output.q_scale(), quantized_output.q_zero_point()
    if name == "upsample":
        return lambda: functional.interpolate(inputs[0], scale_factor=2)
    if name == "cat":
        return lambda: quantized_ops.cat(inputs, 1, *output_qparams)
    return lambda: getattr(quantized_ops, name)(*inputs, *output_qparams)


def find_quantized_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules with weights that torch.ao has quantized, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__module__.startswith("torch.ao.nn")
        and ".quantized." in type(module).__module__
        and (hasattr(module, "hidden_size") or callable(getattr(module, "weight", None)))
    }
