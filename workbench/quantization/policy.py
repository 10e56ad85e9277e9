"""The ordered rules that decide each layer's precision.

A rule takes a layer's plan and returns it, or a changed copy with the reason. It runs on all
layers before the next rule does, and never on a layer that is already kept in float. Set the
logger `workbench.quantization.policy` to DEBUG to see each decision.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from torch import nn

from workbench.core.geometry import ConvGeometry, WindowGeometry
from workbench.engines.targets import Target, get_target
from workbench.layers import catalog
from workbench.quantization.plan import LayerPlan
from workbench.quantization.stats import CalibrationStats
from workbench.quantization.ties import WeightOwners

MAX_NARROW_GROUP_CHANNELS = 4  # too little arithmetic to offset the cost of quantizing
MAX_NARROW_EMBEDDING_WIDTH = 64  # a row is one cache line, so a zero point would add a fetch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicyContext:
    """What a rule may read besides the plan of its layer."""

    model: nn.Module
    named_overrides: frozenset[str]
    stats: CalibrationStats = field(default_factory=CalibrationStats)
    quantized_plans: tuple[LayerPlan, ...] = ()  # after the previous rule, in the model's order

    @cached_property
    def output_heads(self) -> list[nn.Module]:
        getters = (
            getattr(module, "get_output_embeddings", None) for module in self.model.modules()
        )
        return [get_head() for get_head in getters if callable(get_head)]

    @cached_property
    def weight_owners(self) -> WeightOwners:
        return WeightOwners(self.model)

    @cached_property
    def quantized_modules(self) -> set[nn.Module]:
        return {plan.layer.module for plan in self.quantized_plans}

    @cached_property
    def next_plans(self) -> dict[str, LayerPlan]:
        return {plan.name: next_plan for plan, next_plan in pairwise(self.quantized_plans)}


Rule = Callable[[LayerPlan, PolicyContext], LayerPlan]


def _get_target(plan: LayerPlan) -> Target:
    return get_target(plan.config.target)


def keep_unknown_layer_in_float(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if plan.layer.supported_base is None:
        return plan.keep_in_float("its own weights have no int8 form")
    return plan


def keep_disabled_layer_in_float(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    return plan if plan.config.enabled else plan.keep_in_float("the qconfig keeps it in float")


def keep_adapter_in_float(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if "BaseTunerLayer" in plan.layer.type_names and "base_layer" not in plan.name.split("."):
        return plan.keep_in_float("it is part of an adapter, which peft saves and merges as floats")
    return plan


def keep_customized_layer_in_float(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    reason = catalog.get_unsupported_reason(plan.layer.module, plan.layer.supported_base or object)
    return plan.keep_in_float(reason) if reason else plan


def keep_output_head_in_float(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if plan.layer.module in context.output_heads and plan.name not in context.named_overrides:
        return plan.keep_in_float("a language model's output head loses too much in int8")
    return plan


def keep_tied_embedding_in_float(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    """Avoid a second, int8 copy of a table that stays in float, which would save no memory."""
    if plan.is_auto and plan.layer.is_embedding:
        for name, module in context.weight_owners.find_other_owners(plan.layer.module):
            if module not in context.quantized_modules:
                return plan.keep_in_float(f"it shares its weight with {name!r}, which is float")
    return plan


def plan_narrow_grouped_conv(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    """Apply `auto` to a grouped Conv2d with few input channels a group, such as a depthwise one.

    It is faster in int8 only when it also lays out or quantizes the next layer's input. Before a
    linear layer it reads a residual stream, which static scales would make fusion quantize.
    """
    geometry = plan.geometry
    is_grouped = (
        isinstance(geometry, ConvGeometry) and geometry.spatial_rank == 2 and geometry.groups > 1
    )
    is_narrow = is_grouped and geometry.in_channels <= MAX_NARROW_GROUP_CHANNELS * geometry.groups
    if not (plan.is_auto and is_narrow):
        return plan
    if (next_plan := context.next_plans.get(plan.name)) is None:
        return plan.keep_in_float("its groups are too narrow for int8 to be faster")
    if isinstance(next_plan.geometry, WindowGeometry):
        return plan
    return plan.make_dynamic("its groups are narrow, and no convolution follows")


def plan_embedding(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if not plan.layer.is_embedding:
        return plan
    plan = plan.replace_scheme("an embedding's input is indices", input_mode="float")
    if plan.is_auto and plan.geometry.in_channels > MAX_NARROW_EMBEDDING_WIDTH:
        reason = "an embedding's outliers tend to have one sign"
        return plan.replace_scheme(reason, weight_symmetric=False)
    return plan


def make_linear_layer_dynamic(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if plan.is_auto and plan.geometry.spatial_rank == 0:
        return plan.make_dynamic("a scale for each token is more accurate than a static one")
    return plan


def disable_unfused_conv_smoothing(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    """Also replace minmax and its headroom by mse, since outliers set an unsmoothed range."""
    is_auto_conv = plan.is_auto and isinstance(plan.geometry, ConvGeometry)
    if not is_auto_conv or _get_target(plan).has_fused_conv_smoothing:
        return plan
    config = plan.config.replace(
        alpha=None if plan.config.alpha == "auto" else plan.config.alpha,
        observer="mse" if plan.config.observer == "minmax" else plan.config.observer,
    )
    return replace(plan, config=config, reason="smoothing would cost the target a pass in float")


def keep_directly_read_weight_in_float(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if context.stats.get_layer_stats(plan.name).is_weight_read_directly:
        return plan.keep_in_float("the model reads its weight directly")
    return plan


def make_uncalibrated_layer_dynamic(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if plan.name in context.stats.observed_names:
        return plan
    if context.stats.has_data and plan.uses_calibration:
        plan = plan.add_note("no calibration batch reached it, so it is unsmoothed and not static")
    return plan.make_dynamic("its input range is unknown")


def make_single_position_conv_dynamic(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if plan.is_auto and not context.stats.get_layer_stats(plan.name).is_spatial:
        return plan.make_dynamic("over one position it sees too few rows to fix a range")
    return plan


def make_repeated_conv_dynamic(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if plan.is_auto and context.stats.get_layer_stats(plan.name).is_called_repeatedly:
        return plan.make_dynamic("one range would have to cover all of the tensors that it takes")
    return plan


def note_missing_sample_rows(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    stats, config = context.stats, plan.config
    is_from_act_scales = plan.name in stats.observed_names and not stats.batch_count
    if is_from_act_scales and (config.rounding != "nearest" or config.min_sqnr_db is not None):
        return plan.add_note("act_scales hold no rows, so it is rounded to nearest and unchecked")
    return plan


def use_per_tensor_scale_for_target(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if plan.scheme.input_mode == "row" and not _get_target(plan).has_per_token_scales:
        return plan.replace_scheme("the target has no scale for each token", input_mode="tensor")
    return plan


def enable_dynamic_fallback(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    """Apply only to the minmax observer, since the other observers clip on purpose."""
    avoids_clipping = plan.is_auto and plan.config.observer == "minmax"
    if plan.scheme.is_static and avoids_clipping and _get_target(plan).has_dynamic_fallback:
        reason = "a sample outside the calibrated range must not be clipped"
        return plan.replace_scheme(reason, dynamic_fallback=True)
    return plan


# These read only their own layer, so they also decide whether a composite layer is split.
SUPPORT_RULES: tuple[Rule, ...] = (
    keep_unknown_layer_in_float,
    keep_disabled_layer_in_float,
    keep_adapter_in_float,
    keep_customized_layer_in_float,
)
# These run before calibration, which observes only the layers that they leave quantized.
STRUCTURE_RULES: tuple[Rule, ...] = (
    *SUPPORT_RULES,
    keep_output_head_in_float,
    keep_tied_embedding_in_float,
    plan_narrow_grouped_conv,
    plan_embedding,
    make_linear_layer_dynamic,
    disable_unfused_conv_smoothing,
)
# These run after it.
STATISTICS_RULES: tuple[Rule, ...] = (
    keep_directly_read_weight_in_float,
    make_uncalibrated_layer_dynamic,
    make_single_position_conv_dynamic,
    make_repeated_conv_dynamic,
    note_missing_sample_rows,
    use_per_tensor_scale_for_target,
    enable_dynamic_fallback,
)


def apply_rules(
    rules: Iterable[Rule], plans: Iterable[LayerPlan], context: PolicyContext
) -> dict[str, LayerPlan]:
    """Return each layer's plan by name, after `rules` have run in order."""
    plans_by_name = {plan.name: plan for plan in plans}
    for rule in rules:
        quantized_plans = tuple(plan for plan in plans_by_name.values() if not plan.is_float)
        rule_context = replace(context, quantized_plans=quantized_plans)
        for plan in quantized_plans:
            plans_by_name[plan.name] = new_plan = rule(plan, rule_context)
            if new_plan.reason != plan.reason:
                precision = "float" if new_plan.is_float else new_plan.scheme
                logger.debug("%r is %s: %s", plan.name, precision, new_plan.reason)
    return plans_by_name
