"""A model's layers, and the precision that is planned for each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from workbench.core.geometry import EmbeddingGeometry, Geometry
from workbench.engines.layer_params import InputMode, Scheme
from workbench.layers import catalog
from workbench.quantization.copy_on_write import get_read_only_view
from workbench.quantization.qconfig import QConfig

INPUT_FIELDS = (
    "activations",
    "activation_granularity",
    "activation_symmetric",
    "activation_bits",
    "observer",
    "percentile",
    "alpha",
)


@dataclass(frozen=True, eq=False)
class QuantizableLayer:
    """A module that holds weight matrices. The policy decides whether it is quantized."""

    name: str
    module: Any
    type_names: frozenset[str]  # the class names of it and its ancestors, for overrides by type
    is_in_language_model: bool = False

    @cached_property
    def supported_base(self) -> type | None:
        return catalog.find_supported_base(self.module)

    @cached_property
    def geometry(self) -> Geometry:
        return catalog.get_geometry(self.module)

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.geometry, EmbeddingGeometry)

    def get_weight_matrix(self) -> Tensor:
        """Return the float32 matrix. It may be a view of the caller's weight: never write to it."""
        return self.geometry.to_matrix(get_read_only_view(self.module.weight)).float()


@dataclass(frozen=True)
class LayerPlan:
    """How one layer is quantized. A rule in policy.py returns a changed copy."""

    layer: QuantizableLayer
    config: QConfig  # with the overrides for this layer applied
    scheme: Scheme
    is_float: bool = False
    reason: str = "the qconfig asks for it"  # of the latest rule that changed the plan
    notes: tuple[str, ...] = ()  # what wb.summary shows about a quantized layer
    alpha: float | None = None  # of its smoothing, once that is chosen

    @classmethod
    def from_qconfig(cls, layer: QuantizableLayer, qconfig: QConfig) -> Self:
        """Return the plan before any rule. `auto` starts as static, and rules make it dynamic."""
        config = qconfig.apply_overrides(layer.name, layer.type_names)
        modes: dict[str, InputMode] = {"float": "float", "dynamic": _get_dynamic_mode(config)}
        scheme = Scheme(
            weight_bits=config.weight_bits,
            weight_symmetric=config.weight_symmetric,
            group_size=config.group_size if config.weight_granularity == "group" else None,
            input_mode=modes.get(config.activations, "static"),
            input_bits=config.activation_bits,
            input_symmetric=config.activation_symmetric,
        )
        return cls(layer, config, scheme)

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def geometry(self) -> Geometry:
        return self.layer.geometry

    @property
    def is_auto(self) -> bool:
        return self.config.activations == "auto"

    @property
    def needs_calibration(self) -> bool:
        if self.layer.is_embedding or self.is_auto:
            return False
        return self.config.activations == "static" or self.config.alpha is not None

    @property
    def uses_calibration(self) -> bool:
        can_use_data = self.is_auto or self.config.rounding != "nearest"
        return self.needs_calibration or (can_use_data and not self.layer.is_embedding)

    @property
    def input_settings(self) -> tuple[Any, ...]:
        """Layers that read one tensor quantize it together only if these are equal."""
        return self.geometry.spatial_rank, *(getattr(self.config, name) for name in INPUT_FIELDS)

    def keep_in_float(self, reason: str) -> Self:
        return replace(self, is_float=True, reason=reason)

    def replace_scheme(self, reason: str, **changes: Any) -> Self:
        return replace(self, scheme=replace(self.scheme, **changes), reason=reason)

    def make_dynamic(self, reason: str) -> Self:
        """Replace static input scales. Any other plan is returned as it is."""
        if not self.scheme.is_static:
            return self
        return self.replace_scheme(reason, input_mode=_get_dynamic_mode(self.config))

    def add_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))


def _get_dynamic_mode(config: QConfig) -> InputMode:
    return "tensor" if config.activation_granularity == "tensor" else "row"
