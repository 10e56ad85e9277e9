"""Chooses the smoothing and the static range that a group of siblings shares."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from workbench.core.progress import track_progress
from workbench.quantization.groups import LayerGroup, group_layers
from workbench.quantization.observers import choose_static_range
from workbench.quantization.plan import LayerPlan
from workbench.quantization.smoothing import choose_smoothing
from workbench.quantization.stats import CalibrationStats


@dataclass(frozen=True)
class InputPlan:
    alpha: float | None = None
    multiplier: Tensor | None = None
    static_range: tuple[Tensor, Tensor] | None = None  # of the smoothed input, for static layers


def plan_input(group: LayerGroup) -> InputPlan:
    if group.observer is None:
        return InputPlan()
    smoothing, static_range = choose_smoothing(group.plans, group.observer), None
    if plan := next((plan for plan in group.plans if plan.scheme.is_static), None):
        multiplier = smoothing.multiplier
        static_range = choose_static_range(group.observer, multiplier, plan.config, plan.scheme)
    return InputPlan(smoothing.alpha, smoothing.multiplier, static_range)


def plan_all_inputs(
    plans: Mapping[str, LayerPlan], stats: CalibrationStats
) -> dict[str, InputPlan]:
    """Return the input plan of each quantized layer by name, for callers that round no weight."""
    input_plans: dict[str, InputPlan] = {}
    for group in track_progress(group_layers(plans, stats), "Smoothing"):
        input_plans |= dict.fromkeys(group.names, plan_input(group))
    return input_plans
