"""The units that are quantized together: sibling layers with the observer of their input."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from workbench.core.errors import WorkbenchWarning
from workbench.quantization.observers import Observer
from workbench.quantization.plan import LayerPlan
from workbench.quantization.stats import CalibrationStats


@dataclass(frozen=True)
class LayerGroup:
    plans: tuple[LayerPlan, ...]
    observer: Observer | None = None  # None for a single layer that calibration did not observe

    @property
    def names(self) -> list[str]:
        return [plan.name for plan in self.plans]


def get_observed_groups(
    plans: Mapping[str, LayerPlan], stats: CalibrationStats
) -> list[LayerGroup]:
    groups = []
    for siblings in stats.groups:
        sibling_plans = (plans[name] for name in siblings.layer_names)
        if quantized_plans := tuple(plan for plan in sibling_plans if not plan.is_float):
            groups.append(LayerGroup(quantized_plans, siblings.observer))
    return groups


def group_layers(plans: Mapping[str, LayerPlan], stats: CalibrationStats) -> list[LayerGroup]:
    """Return each group of siblings, then each other quantized layer by itself."""
    unobserved_plans = [
        plan for name, plan in plans.items() if not (plan.is_float or name in stats.observed_names)
    ]
    if names := [plan.name for plan in unobserved_plans if plan.needs_calibration]:
        warnings.warn(
            f"No calibration batch reached {', '.join(map(repr, names))}. Such layers get dynamic "
            "scales and no smoothing; add a batch that reaches them.",
            WorkbenchWarning,
            stacklevel=4,
        )
    return get_observed_groups(plans, stats) + [LayerGroup((plan,)) for plan in unobserved_plans]
