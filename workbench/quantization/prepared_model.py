"""A private copy of the caller's model, with an initial plan for each of its layers."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from workbench.core.errors import ModelError, QConfigError
from workbench.core.modules import copy_model, require_eager_module
from workbench.layers import catalog
from workbench.layers.base import Int8Layer
from workbench.layers.module_tree import ModuleTree
from workbench.quantization import policy
from workbench.quantization.copy_on_write import create_shared_weights, get_read_only_view
from workbench.quantization.plan import LayerPlan, QuantizableLayer
from workbench.quantization.qconfig import QConfig
from workbench.quantization.record import LayerRecord, QuantizationRecord, attach_record
from workbench.quantization.stats import CalibrationStats


class PreparedModel(ModuleTree):
    """A copy of `model` in eval mode, whose attention and recurrent modules are split.

    Args:
        model: The float model, which is not changed.
        qconfig: The settings that the plans start from.
        share_weights: Whether the supported layers' weights are copied only when written to.
        extra_rules: Rules that run after `policy.STRUCTURE_RULES`.
    """

    def __init__(
        self,
        model: nn.Module,
        qconfig: QConfig,
        share_weights: bool = False,
        extra_rules: Iterable[policy.Rule] = (),
    ) -> None:
        require_eager_module(model)
        shared_weights = create_shared_weights(model) if share_weights else None
        super().__init__(copy_model(model, shared_weights).eval())
        _require_float_weights(self.model)
        self.qconfig = qconfig
        self.split_names: list[str] = []
        self.split_composites(self._should_split)
        self.layers = {layer.name: layer for layer in self._iter_layers()}
        self._require_matching_overrides()
        plans = (LayerPlan.from_qconfig(layer, qconfig) for layer in self.layers.values())
        rules = (*policy.STRUCTURE_RULES, *extra_rules)
        self.initial_plans = self._apply_rules(rules, plans, CalibrationStats())

    def _apply_rules(
        self, rules: Iterable[policy.Rule], plans: Iterable[LayerPlan], stats: CalibrationStats
    ) -> dict[str, LayerPlan]:
        overrides = self.qconfig.overrides
        names = frozenset(override.key for override in overrides if override.by == "name")
        return policy.apply_rules(rules, plans, policy.PolicyContext(self.model, names, stats))

    def _should_split(self, name: str, module: nn.Module, type_names: frozenset[str]) -> bool:
        plan = LayerPlan.from_qconfig(QuantizableLayer(name, module, type_names), self.qconfig)
        if self._apply_rules(policy.SUPPORT_RULES, [plan], CalibrationStats())[name].is_float:
            return False
        self.split_names.append(name)
        return True

    def _iter_layers(self) -> Iterator[QuantizableLayer]:
        can_generate = any(hasattr(module, "generate") for module in self.model.modules())
        inner_modules: set[nn.Module] = set()  # such as the out_proj of an unsplit attention
        for name, module, type_names in self.iter_modules():
            if module in inner_modules:
                continue
            layer = QuantizableLayer(name, module, type_names, can_generate)
            if layer.supported_base:
                inner_modules.update(module.modules())
            if layer.supported_base or any(map(_is_matrix, module.parameters(recurse=False))):
                yield layer

    def _require_matching_overrides(self) -> None:
        for override in self.qconfig.overrides:
            is_matched = any(override.matches_layer(name, ()) for name in self.layers)
            if override.by == "name" and not is_matched:
                raise QConfigError(
                    f"The override {override.key!r} matches no layer. Use names such as "
                    f"{list(self.layers)[:3]}, with * for any text."
                )

    @property
    def plans_to_calibrate(self) -> list[LayerPlan]:
        return [plan for plan in self.initial_plans.values() if not plan.is_float]

    def plan_layers(self, stats: CalibrationStats) -> dict[str, LayerPlan]:
        """Return each layer's plan by name, updated for the calibration `stats`."""
        return self._apply_rules(policy.STATISTICS_RULES, self.initial_plans.values(), stats)

    def set_layers(self, replacements: Mapping[str, nn.Module]) -> nn.Module:
        """Return the model with `replacements` by name, and with the float layer elsewhere."""
        for name, layer in self.layers.items():
            self.replace_module(layer.module, replacements.get(name, layer.module))
        return self.model

    def build_model(
        self,
        replacements: Mapping[str, nn.Module],
        plans: Mapping[str, LayerPlan],
        stats: CalibrationStats,
    ) -> nn.Module:
        """Return the model with `replacements`, and with the record that wb.summary reads."""
        groups = (
            tuple(name for name in group.layer_names if name in replacements)
            for group in stats.groups
        )
        record = QuantizationRecord(
            self.qconfig,
            tuple(_create_layer_record(plan, stats) for plan in plans.values()),
            tuple(names for names in groups if len(names) > 1),
            tuple(self.split_names),
            stats.sample_count if stats.batch_count else None,
        )
        attach_record(model := self.set_layers(replacements), record)
        return model


def _create_layer_record(plan: LayerPlan, stats: CalibrationStats) -> LayerRecord:
    batch_norm_range = stats.batch_norm_ranges.get(plan.name)
    return LayerRecord(
        plan.name,
        (plan.layer.supported_base or type(plan.layer.module)).__name__,
        plan.reason if plan.is_float else "; ".join(plan.notes),
        None if plan.is_float else plan.alpha,
        stats.mac_counts.get(plan.name),
        None if batch_norm_range is None else list(batch_norm_range),
    )


def _is_matrix(weight: Tensor) -> bool:
    return sum(size != 1 for size in weight.shape) > 1


def _require_float_weights(model: nn.Module) -> None:
    if any(isinstance(module, Int8Layer) for module in model.modules()):
        raise ModelError("This model is already quantized. Pass the float model.")
    for name, weight in model.named_parameters():
        if weight.is_meta or nn.parameter.is_lazy(weight):
            raise ModelError(f"{name!r} has no values yet. Load the model's weights first.")
        if weight.dim() and weight.numel() and weight.is_floating_point():
            min_value, max_value = get_read_only_view(weight).aminmax()
            # Infinity has uses, as in a stored mask, except in a layer that would be quantized.
            is_supported = catalog.find_supported_base(model.get_submodule(name.rpartition(".")[0]))
            if min_value.isnan() or (is_supported and (min_value.isinf() or max_value.isinf())):
                raise ModelError(
                    f"{name!r} holds NaN or infinity, so it has no int8 scale. "
                    "Reload the checkpoint, or use one from before training diverged."
                )
