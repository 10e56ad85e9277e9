"""The cuda engine. Its operators keep their input's dtype, and take the layout as text."""

from functools import cache

import torch
from torch import Tensor

from workbench.core.error_formatting import summarize_error
from workbench.core.geometry import EmbeddingGeometry, Geometry
from workbench.core.window import Window
from workbench.engines.cuda import gpu
from workbench.engines.cuda.layout import MatrixSpec, get_bias, pack_params, unpack_params
from workbench.engines.cuda.ops import OPS
from workbench.engines.cuda.self_check import run_self_check
from workbench.engines.interface import Engine, WeightLayout, require_floats
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.engines.reference import pool_bags

DESCRIPTION = "Triton kernels that are not yet proven on hardware, and passed their self-check here"


class CudaLayout(WeightLayout):
    def __init__(self, geometry: Geometry, scheme: Scheme) -> None:
        super().__init__(geometry, scheme)
        tap_count = 1 if scheme.is_weight_only else geometry.tap_count
        self.spec = MatrixSpec(
            scheme=scheme,
            out_channels=self.row_count,
            tap_length=self.column_count // tap_count,
            tap_count=tap_count,
            groups=geometry.groups,
            in_channels=0 if isinstance(geometry, EmbeddingGeometry) else geometry.in_channels,
        )
        self.text = self.spec.text

    def pack(self, params: QuantizedLayerParams, engine_id: int) -> Tensor:
        return pack_params(params, self.spec)

    def unpack(self, packed: Tensor) -> QuantizedLayerParams:
        return unpack_params(packed, self.spec)

    def get_bias(self, packed: Tensor) -> Tensor:
        return get_bias(packed, self.spec)


class CudaEngine(Engine):
    is_gpu = has_fused_ops = True
    layout_type = CudaLayout

    def can_run_on(self, device: torch.device) -> bool:
        return device.type == gpu.DEVICE_TYPE

    def linear(self, x: Tensor, packed: Tensor, layout: WeightLayout) -> Tensor:
        return self.ops.linear(require_floats(x), packed, layout.text)

    def conv(
        self, x: Tensor, packed: Tensor, layout: WeightLayout, window: Window, channels_last: bool
    ) -> Tensor:
        operands = require_floats(x), packed, layout.text, window.to_list(), channels_last
        return self.ops.conv(*operands, [], 0.0, None, [])  # with an empty epilogue

    def embedding(
        self, indices: Tensor, packed: Tensor, layout: WeightLayout, dtype: torch.dtype
    ) -> Tensor:
        return self.ops.embedding(indices, packed, layout.text, dtype)

    def embedding_bag(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        packed: Tensor,
        layout: WeightLayout,
        mode_index: int,
        padding_index: int,
    ) -> Tensor:
        rows = self.embedding(indices, packed, layout, torch.float32)
        return pool_bags(rows, indices, offsets, sample_weights, mode_index, padding_index)


@cache
def create_cuda_engine(device: torch.device) -> Engine:
    reason = gpu.get_unavailable_reason(device)
    try:
        if not reason and not run_self_check(device):
            reason = "it failed its self-check against the reference. Please report this GPU"
    except torch.OutOfMemoryError:
        raise  # it may be transient, so the result is not cached
    except Exception as error:  # Triton needs a C compiler and a matching driver
        reason = f"Triton cannot run its kernels ({summarize_error(error, include_type=True)})"
    return CudaEngine("cuda", not reason, reason or DESCRIPTION, OPS)
