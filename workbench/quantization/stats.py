"""The statistics that calibration collects. Later stages only read them."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from workbench.core.batches import Batch
from workbench.quantization.observers import Observer


@dataclass
class LayerStats:
    is_spatial: bool = False  # whether a convolution's window moved over several positions
    is_called_repeatedly: bool = False  # on several tensors in one pass, as a detector's head is
    is_weight_read_directly: bool = False  # outside the layer's own forward
    output_range: Tensor | None = None  # float32 [2], of a static layer


@dataclass(eq=False)
class SiblingGroup:
    """Layers that receive the same tensor, and so quantize it in the same way."""

    observer: Observer
    layer_names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CalibrationStats:
    """The default describes a model that was given no calibration data."""

    has_data: bool = False
    groups: tuple[SiblingGroup, ...] = ()
    layers: dict[str, LayerStats] = field(default_factory=dict)
    mac_counts: Counter[str] = field(default_factory=Counter)
    batch_norm_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    first_batches: tuple[Batch, ...] = ()  # to measure the quantized model's error on
    batch_count: int = 0  # 0 for act_scales
    sample_count: int = 0

    @cached_property
    def observed_names(self) -> frozenset[str]:
        return frozenset(name for group in self.groups for name in group.layer_names)

    def get_layer_stats(self, name: str) -> LayerStats:
        return self.layers.get(name) or LayerStats()
