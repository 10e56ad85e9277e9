"""wb.QConfig and its presets: quantization settings, independent of the execution engine."""

import glob
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, Self, get_args, get_origin

from workbench.core.errors import QConfigError
from workbench.engines.targets import TARGETS

GLOBAL_FIELDS = ("overrides", "target", "min_sqnr_db")
TORCH_DEFAULTS = {"activations": "static", "observer": "histogram", "weight_full_range": True}
PRESETS: dict[str, dict[str, Any]] = {
    "auto": {"activations": "auto", "alpha": "auto", "rounding": "bounded", "min_sqnr_db": 23.0},
    "dynamic": {},
    "static": {"activations": "static"},
    "smoothquant": {"alpha": "auto"},
    "weight-only": {"activations": "float"},
    "int4": {
        "activations": "float",
        "weight_bits": 4,
        "weight_granularity": "group",
        "weight_symmetric": False,
        "rounding": "compensated",
    },
    "fbgemm": {**TORCH_DEFAULTS, "activation_bits": 7},
    "x86": {**TORCH_DEFAULTS, "activation_bits": 7},
    "onednn": TORCH_DEFAULTS,
    "qnnpack": {**TORCH_DEFAULTS, "weight_granularity": "tensor"},
}


@dataclass(frozen=True)
class Override:
    """Settings for each layer that matches `key`, or that is inside a module that matches it."""

    by: Literal["name", "type"]
    key: str
    changes: tuple[tuple[str, Any], ...]

    @classmethod
    def from_item(cls, key: str | type, value: str | QConfig | Mapping[str, Any]) -> Override:
        if isinstance(value, str) and value.strip().lower() == "float":
            value = {"enabled": False}
        if not isinstance(value, Mapping):
            settings = asdict(resolve_qconfig(value))
            value = {name: settings[name] for name in settings if name not in GLOBAL_FIELDS}
        changes = tuple(sorted(value.items()))
        if isinstance(key, type):
            return cls("type", key.__name__, changes)
        if not isinstance(key, str):
            raise QConfigError(f"An override's key is a name pattern or a class, not {key!r}.")
        return cls("name", key, changes)

    def matches_layer(self, name: str, type_names: Iterable[str]) -> bool:
        if self.by == "type":
            return self.key in type_names
        parts = name.split(".")
        prefixes = (".".join(parts[: end + 1]) for end in range(len(parts)))
        return any(prefix == self.key or fnmatchcase(prefix, self.key) for prefix in prefixes)


@dataclass(frozen=True, kw_only=True)
class QConfig:
    """An immutable set of quantization settings. The defaults are the "dynamic" preset.

    Use `QConfig.preset` to start from another preset, and `replace` for a modified copy.

    Args:
        enabled: Whether to quantize. False, in an override, keeps a layer in float.
        activations: "dynamic" computes input scales at run time, "static" takes one for each
            layer from calibration, and "float" quantizes only weights. "auto" chooses for each
            layer: static for most convolutions if there is calibration data, otherwise dynamic.
        activation_granularity: "token" for a dynamic scale for each token, or each sample of a
            convolution. "tensor" for one scale, which makes a row's result depend on its batch.
        activation_symmetric: Whether inputs are quantized without a zero point.
        activation_bits: The bit width of quantized inputs, from 2 to 8.
        observer: How a static range is chosen: "minmax", "percentile", "mse", or torch's
            "histogram", which needs `alpha=None`.
        percentile: Where the "percentile" observer clips each tail, from 50 to 100.
        alpha: SmoothQuant's migration strength, from 0 to 1, "auto" to search it, or None for no
            smoothing. On a convolution, smoothing is input-weight equalization.
        weight_granularity: One weight scale for each output "channel", for the "tensor", or for
            each "group" of `group_size` weights. Groups need `activations="float"`.
        weight_symmetric: Whether weights are quantized without a zero point.
        weight_full_range: Whether symmetric weight scales follow torch's rule, which also uses
            the quantized value -128.
        weight_bits: The bit width of quantized weights, from 2 to 8.
        group_size: The number of weights that share a scale with `weight_granularity="group"`,
            a multiple of 16.
        rounding: "nearest"; "compensated", which is GPTQ; or "bounded", which is GPTQ within the
            int16 accumulator bound of `target`. Without calibration data, in grouped convolutions
            and in QAT, weights are rounded to nearest.
        target: The engine or export format ("onnx", "pte" or "pt2") to quantize for. None is the
            engine in use, and that choice is saved with the model.
        min_sqnr_db: If any output's SQNR on the first calibration batches is below this, the most
            sensitive layers stay in float until it is 6 dB above it. None disables the check.
        overrides: Maps a name pattern or a class to "float", a preset name, a `QConfig` or a
            mapping of fields. A key also covers the layers inside a module that it matches, and
            the last match wins. `target`, `min_sqnr_db` and `overrides` cannot be overridden.
    """

    enabled: bool = True
    activations: Literal["dynamic", "static", "float", "auto"] = "dynamic"
    activation_granularity: Literal["token", "tensor"] = "token"
    activation_symmetric: bool = False
    activation_bits: int = 8
    observer: Literal["minmax", "percentile", "mse", "histogram"] = "minmax"
    percentile: float = 99.99
    alpha: float | Literal["auto"] | None = None
    weight_granularity: Literal["channel", "tensor", "group"] = "channel"
    weight_symmetric: bool = True
    weight_full_range: bool = False
    weight_bits: int = 8
    group_size: int = 64
    rounding: Literal["nearest", "compensated", "bounded"] = "nearest"
    target: str | None = None
    min_sqnr_db: float | None = None
    overrides: Any = ()  # passed as a mapping, stored as a tuple of Override

    def __post_init__(self) -> None:
        self._check_fields()
        overrides = self.overrides
        if isinstance(overrides, Mapping):
            overrides = [Override.from_item(key, value) for key, value in overrides.items()]
        _require_condition(
            isinstance(overrides, tuple | list)
            and all(isinstance(override, Override) for override in overrides),
            "overrides must map name patterns or classes to settings, as in {'*.head': 'float'}",
        )
        object.__setattr__(self, "overrides", tuple(overrides))
        for override in self.overrides:
            global_names = sorted(dict(override.changes).keys() & GLOBAL_FIELDS)
            _require_condition(
                not global_names,
                f"{global_names} cannot be set for one layer. Set it on the QConfig itself",
            )
            self.replace(overrides=(), **dict(override.changes))

    def _check_fields(self) -> None:
        def check_field(name: str, is_valid: bool, expected: str) -> None:
            _require_condition(is_valid, f"{name} must be {expected}, not {getattr(self, name)!r}")

        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if get_origin(field.type) is Literal:
                check_field(name, value in get_args(field.type), f"one of {get_args(field.type)}")
            elif field.type is bool:
                check_field(name, isinstance(value, bool), "True or False")
            elif name.endswith("_bits"):
                check_field(name, type(value) is int and 2 <= value <= 8, "from 2 to 8")
        size = self.group_size
        is_valid_group_size = type(size) is int and size > 0 and size % 16 == 0
        check_field("group_size", is_valid_group_size, "a multiple of 16")
        check_field("percentile", _is_number_between(self.percentile, 50, 100), "from 50 to 100")
        is_valid_alpha = self.alpha in (None, "auto") or _is_number_between(self.alpha, 0, 1)
        check_field("alpha", is_valid_alpha, "0 to 1, 'auto' or None")
        check_field("target", self.target in (None, *TARGETS), f"None or one of {tuple(TARGETS)}")
        is_valid_sqnr = self.min_sqnr_db is None or _is_number_between(self.min_sqnr_db, 0, 200)
        check_field("min_sqnr_db", is_valid_sqnr, "None or from 0 to 200")
        _require_condition(
            self.observer != "histogram" or self.alpha is None,
            "observer='histogram' does not support smoothing. With alpha, use observer='mse'",
        )
        _require_condition(
            self.weight_granularity != "group" or self.activations == "float",
            "Group-wise weights need activations='float'. With int8 activations, use "
            "weight_granularity='channel'",
        )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Return a preset, optionally with some fields changed.

        Args:
            name: "auto", "dynamic", "static", "smoothquant", "weight-only", "int4", or "fbgemm",
                "x86", "onednn" or "qnnpack" for torch's default qconfig of that name.
            **changes: New values for fields of `QConfig`.

        Returns:
            A new `QConfig`.
        """
        key = name.strip().lower().replace("_", "-")
        _require_condition(
            key in PRESETS,
            f"Unknown qconfig {name!r}. Use a wb.QConfig, or one of: {', '.join(PRESETS)}",
        )
        return cls(**PRESETS[key]).replace(**changes)

    def replace(self, /, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: New values for fields of `QConfig`.

        Returns:
            A new `QConfig`.
        """
        field_names = [field.name for field in fields(self)]
        unknown_names = sorted(changes.keys() - field_names)
        _require_condition(
            not unknown_names,
            f"Unknown qconfig fields {unknown_names}. There are: {', '.join(field_names)}",
        )
        return replace(self, **changes)

    def with_overrides(self, overrides: Mapping[Any, Any]) -> Self:
        """Return a copy with additional overrides, which take precedence over the existing ones.

        Args:
            overrides: Maps a name pattern or a class to "float", a preset name, a `QConfig` or a
                mapping of fields.

        Returns:
            A new `QConfig`.
        """
        return self.replace(overrides=self.overrides + QConfig(overrides=overrides).overrides)

    def apply_overrides(self, name: str, type_names: Iterable[str]) -> Self:
        """Return the settings of layer `name`. `type_names` has its and its ancestors' classes."""
        changes: dict[str, Any] = {}
        for override in self.overrides:
            if override.matches_layer(name, type_names):
                changes.update(override.changes)
        return self.replace(overrides=(), **changes) if self.overrides else self

    def to_json(self, indent: int | None = 2) -> str:
        """Serialize this qconfig.

        Args:
            indent: The number of spaces for each level of nesting, or None for a single line.

        Returns:
            JSON text that `QConfig.from_json` reads.
        """
        overrides = [
            {override.by: override.key, "changes": dict(override.changes)}
            for override in self.overrides
        ]
        return json.dumps({**asdict(self), "overrides": overrides}, indent=indent)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Deserialize a qconfig.

        Args:
            text: JSON text from `QConfig.to_json`. An omitted field has its default value.

        Returns:
            A `QConfig` equal to the one that was serialized.
        """
        try:
            if not isinstance(values := json.loads(text), dict):
                raise TypeError("it holds no JSON object")
            overrides = []
            for entry in values.pop("overrides", ()):
                by: Any = "type" if "type" in entry else "name"
                overrides.append(
                    Override(by, str(entry[by]), tuple(sorted(entry["changes"].items())))
                )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise QConfigError(
                f"This is not the JSON that QConfig.to_json writes: {error!r}"
            ) from error
        return cls().replace(**values, overrides=overrides)

    def __repr__(self) -> str:
        changed_fields = (
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if getattr(self, field.name) != field.default
        )
        return f"QConfig({', '.join(changed_fields)})"


def _is_number_between(value: object, min_value: float, max_value: float) -> bool:
    if type(value) is bool or not isinstance(value, int | float):
        return False
    return min_value <= value <= max_value


def _require_condition(condition: bool, message: str) -> None:
    if not condition:
        raise QConfigError(f"{message}.")


def resolve_qconfig(qconfig: str | QConfig) -> QConfig:
    if isinstance(qconfig, QConfig):
        return qconfig
    _require_condition(
        isinstance(qconfig, str),
        f"A qconfig is a wb.QConfig or one of {', '.join(PRESETS)}, not a "
        f"{type(qconfig).__module__}.{type(qconfig).__name__}",
    )
    return QConfig.preset(qconfig)


def create_float_overrides(names: Iterable[str]) -> dict[str, str]:
    """Return overrides that keep `names` in float, with their glob characters escaped."""
    return {glob.escape(name): "float" for name in names}
