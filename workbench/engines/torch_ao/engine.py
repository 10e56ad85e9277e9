"""torch's quantized engines, as implementations of `Engine`."""

import torch
from torch import Tensor

from workbench.core.errors import EngineError
from workbench.core.geometry import Geometry
from workbench.engines.interface import Engine, WeightLayout
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.engines.torch_ao import backend
from workbench.engines.torch_ao.saturation import can_overflow, is_layer_kernel_saturating

DESCRIPTION = "torch's kernels, run layer by layer: this is not torch.ao's fused static graph"
INPUT_MODES_BY_KIND = {"linear": ("row", "tensor", "static"), "conv": ("static",)}


class TorchAoEngine(Engine):
    is_torch_ao = True

    def can_run_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def supports_layer(
        self, geometry: Geometry, scheme: Scheme, params: QuantizedLayerParams
    ) -> bool:
        if scheme.dynamic_fallback or not scheme.weight_symmetric:
            return False
        if scheme.is_static and (params.output_range is None or not params.output_range.any()):
            return False  # torch's static kernels quantize their output, which needs its range
        return scheme.input_mode in INPUT_MODES_BY_KIND.get(geometry.kind, ())

    def check_packed_weights(self, packed: Tensor, layout: WeightLayout) -> None:
        if self.allows_saturation or packed.is_meta:
            return
        geometry, scheme = layout.geometry, layout.scheme
        weight = layout.unpack(packed).quantized_weight
        if can_overflow(geometry, scheme, weight) and is_layer_kernel_saturating(
            self.name, geometry
        ):
            raise EngineError(
                f"On this CPU, {self.name} adds pairs of a {geometry.kind} layer's products in 16 "
                f"bits, which {scheme.input_bits}-bit activations and these weights can overflow: "
                "the results would be wrong. Use engine='auto', which is exact, or a qconfig with "
                "activation_bits=7, such as 'x86'. To run it anyway, pass allow_saturation=True."
            )


def create_torch_ao_engine(name: str) -> Engine:
    reason = backend.get_unavailable_reason(name)
    engine_id = backend.FIRST_ENGINE_ID + backend.TORCH_AO_ENGINE_NAMES.index(name)
    return TorchAoEngine(name, not reason, reason or DESCRIPTION, backend.OPS, engine_id)
