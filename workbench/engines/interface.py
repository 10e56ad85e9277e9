"""The interface between int8 layers and engines."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from workbench.core.geometry import ConvGeometry, EmbeddingGeometry, Geometry
from workbench.core.window import Window
from workbench.engines import reference
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.engines.packing import pack_params, unpack_params


def require_floats(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"An int8 layer takes floats, not {x.dtype}. Call .float() on the input.")
    return x


class WeightLayout(ABC):
    """The format of one layer's tensors in its byte buffer.

    It holds only data, so a pickle can be unpacked on a machine that lacks the engine that packed
    it.
    """

    text = ""  # for operators that cannot read the layout from the buffer's header

    def __init__(self, geometry: Geometry, scheme: Scheme) -> None:
        self.geometry, self.scheme = geometry, scheme
        self.row_count, self.column_count = geometry.matrix_shape

    @abstractmethod
    def pack(self, params: QuantizedLayerParams, engine_id: int) -> Tensor: ...

    @abstractmethod
    def unpack(self, packed: Tensor) -> QuantizedLayerParams:
        """Return the tensors of the layer, which may be views of `packed`."""

    def get_bias(self, packed: Tensor) -> Tensor | None:
        return self.unpack(packed).bias


class HostLayout(WeightLayout):
    """The layout of packing.py, which every CPU engine reads."""

    def pack(self, params: QuantizedLayerParams, engine_id: int) -> Tensor:
        geometry = self.geometry
        if isinstance(geometry, EmbeddingGeometry):
            return pack_params(params, self.scheme, engine_id, "rows")
        is_depthwise = isinstance(geometry, ConvGeometry) and geometry.is_depthwise
        groups = 1 if is_depthwise else geometry.groups
        return pack_params(params, self.scheme, engine_id, "panels", groups)

    def unpack(self, packed: Tensor) -> QuantizedLayerParams:
        return unpack_params(packed)


@dataclass(frozen=True)
class Engine:
    """A backend that computes int8 layers, as `wb.engines()` lists it.

    The methods call float32 operators with the schemas in shapes.py, on a `HostLayout`. An engine
    whose operators differ overrides them. A layer calls nothing else, and never branches on
    its engine.

    Attributes:
        name: The value to pass as `engine=`.
        available: Whether it can run on this machine.
        reason: Why it is unavailable, or otherwise a short description.
    """

    name: str
    available: bool
    reason: str
    ops: SimpleNamespace = field(repr=False, compare=False)
    id: int = field(default=-1, repr=False)  # in a packed header; -1 runs on the best CPU engine
    allows_saturation: bool = field(default=False, repr=False)

    compiled: ClassVar[bool] = False  # whether it runs the C++ kernels
    is_gpu: ClassVar[bool] = False
    is_torch_ao: ClassVar[bool] = False
    has_fused_ops: ClassVar[bool] = False
    layout_type: ClassVar[type[WeightLayout]] = HostLayout

    def __repr__(self) -> str:
        return f"Engine(name={self.name!r}, available={self.available}, reason={self.reason!r})"

    def can_run_on(self, device: torch.device) -> bool:
        return True

    def supports_layer(
        self, geometry: Geometry, scheme: Scheme, params: QuantizedLayerParams
    ) -> bool:
        return True

    def check_packed_weights(self, packed: Tensor, layout: WeightLayout) -> None:
        """Raise EngineError if this engine would compute wrong results from `packed` here."""

    def linear(self, x: Tensor, packed: Tensor, layout: WeightLayout) -> Tensor:
        """Return the output in the dtype of `x`."""
        if x.dtype == torch.float32:
            return self.ops.linear(x, packed, layout.row_count)
        return self.ops.linear(require_floats(x).float(), packed, layout.row_count).to(x.dtype)

    def conv(
        self, x: Tensor, packed: Tensor, layout: WeightLayout, window: Window, channels_last: bool
    ) -> Tensor:
        """Return the output in float32 or in the dtype of `x`."""
        x, scheme = require_floats(x).float(), layout.scheme
        static_bits = scheme.input_bits if scheme.is_static else 0
        operands = x, packed, layout.row_count, window.to_list(), channels_last
        return self.ops.conv(*operands, static_bits, scheme.dynamic_fallback)

    def overlap_taps(
        self,
        taps: Tensor,
        bias: Tensor | None,
        groups: int,
        window: Window,
        output_padding: list[int],
        channels_last: bool,
    ) -> Tensor:
        """Run the col2im step of a transposed convolution."""
        return reference.overlap_taps(taps, bias, groups, window, output_padding, channels_last)

    def embedding(
        self, indices: Tensor, packed: Tensor, layout: WeightLayout, dtype: torch.dtype
    ) -> Tensor:
        rows = self.ops.embedding(indices, packed, layout.column_count)
        return rows if dtype == torch.float32 else rows.to(dtype)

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
        """Return the pooled rows in float32. `mode_index` indexes POOLING_MODES."""
        table = packed, layout.column_count
        return self.ops.embedding_bag(
            indices, offsets, sample_weights, *table, mode_index, padding_index
        )

    def run_recurrence(
        self,
        input_gates: Tensor,
        packed: Tensor,
        state: list[Tensor],
        batch_sizes: Tensor | None,
        is_reversed: bool,
    ) -> Any:
        """Return all time steps' outputs and the last state, or None if there is no such kernel."""
        return None

    def batched_gemm(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a @ b.mT` in int32."""
        return self.ops.batched_sums(a, b, self.id)
