"""Rounds the weights of a group of layers, and adds what their input needs."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from workbench.engines.layer_params import QuantizedLayerParams, compute_input_qparams
from workbench.quantization.gptq import HessianFactor, quantize_gptq
from workbench.quantization.groups import LayerGroup
from workbench.quantization.inputs import InputPlan
from workbench.quantization.plan import LayerPlan
from workbench.quantization.rounding import quantize_nearest
from workbench.quantization.stats import CalibrationStats


def round_group(
    group: LayerGroup, input_plan: InputPlan, stats: CalibrationStats
) -> Iterator[tuple[LayerPlan, QuantizedLayerParams]]:
    observer, multiplier, hessian = group.observer, input_plan.multiplier, None
    for plan in group.plans:
        geometry, matrix = plan.geometry, plan.layer.get_weight_matrix()
        if input_plan.alpha is not None and multiplier is not None:
            matrix = geometry.scale_inputs(matrix, 1 / multiplier)
        can_use_gptq = plan.config.rounding != "nearest" and geometry.groups == 1
        if can_use_gptq and observer and observer.row_count and multiplier is not None:
            hessian = hessian or HessianFactor(observer.get_sampled_rows() * multiplier)
            params = quantize_gptq(matrix, geometry, plan.scheme, plan.config, hessian)
        else:
            params = quantize_nearest(matrix, plan.scheme, plan.config)
        output_range = stats.get_layer_stats(plan.name).output_range
        yield plan, complete_params(params, plan, input_plan, output_range)


def complete_params(
    params: QuantizedLayerParams,
    plan: LayerPlan,
    input_plan: InputPlan,
    output_range: Tensor | None,
) -> QuantizedLayerParams:
    """Add the bias, the input multiplier and any static qparams to a layer's rounded weight."""
    if plan.layer.is_embedding:
        return params
    bias, multiplier = plan.layer.module.bias, input_plan.multiplier
    if multiplier is None:
        multiplier = params.weight_scale.new_ones(plan.geometry.in_channels)
    bias = None if bias is None else bias.detach().float()
    params = replace(params, bias=bias, input_multiplier=multiplier)
    if not plan.scheme.is_static:
        return params
    assert input_plan.static_range is not None
    qparams = compute_input_qparams(*input_plan.static_range, plan.scheme)
    return replace(params, input_qparams=qparams, output_range=output_range)
