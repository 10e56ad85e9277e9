"""Quantization-aware training: float layers that simulate the int8 layers' rounding."""

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils import parametrize

from workbench.core.batches import Batches
from workbench.core.errors import ModelError
from workbench.core.modules import copy_model, get_model_device, use_default_tensor_modes
from workbench.core.torch_internals import get_forward_hooks, is_in_backward
from workbench.engines.interface import Engine
from workbench.engines.layer_params import compute_dynamic_qparams, compute_input_qparams
from workbench.engines.registry import choose_engine
from workbench.layers.base import Int8Layer
from workbench.layers.buffers import FixedDtypeModule
from workbench.layers.catalog import build_int8_layer
from workbench.layers.module_tree import ModuleTree
from workbench.quantization import rounding, ties
from workbench.quantization.calibration import Calibrator
from workbench.quantization.group_rounding import complete_params
from workbench.quantization.inputs import InputPlan, plan_all_inputs
from workbench.quantization.plan import LayerPlan
from workbench.quantization.policy import PolicyContext
from workbench.quantization.prepared_model import PreparedModel
from workbench.quantization.qconfig import QConfig, resolve_qconfig
from workbench.quantization.record import attach_record, get_record
from workbench.quantization.wrappers import LayerWrapper

RANGE_MOMENTUM = 0.01  # of the moving average that updates a static range in each training step


def _apply_straight_through(
    values: Tensor, fake_quantized: Tensor, gradient_mask: Tensor | None = None
) -> Tensor:
    """Return `fake_quantized`, whose gradient flows to `values` where `gradient_mask` is True."""
    zeros = values - values.detach()
    return fake_quantized + (zeros if gradient_mask is None else zeros * gradient_mask)


class _ForwardDepth:
    """Counts the running forward calls of modules that contain a fake-quantized layer."""

    def __init__(self) -> None:
        self.depth = 0

    def increment_depth(self, *_: object) -> None:
        self.depth += 1

    def decrement_depth(self, *_: object) -> None:
        self.depth -= 1

    def add_hooks(self, model: nn.Module) -> None:
        for module in model.modules():
            descendants = itertools.islice(module.modules(), 1, None)
            if any(isinstance(descendant, FakeQuantizedLayer) for descendant in descendants):
                module.register_forward_pre_hook(self.increment_depth, prepend=True)
                module.register_forward_hook(self.decrement_depth, always_call=True)

    def remove_hooks(self, model: nn.Module) -> None:
        depth_hooks = self.increment_depth, self.decrement_depth
        for module in model.modules():
            for hooks in get_forward_hooks(module):
                for key in [key for key in hooks if hooks[key] in depth_hooks]:
                    del hooks[key]


class FakeQuantizedLayer(LayerWrapper, FixedDtypeModule):
    """A layer that simulates int8 for training. It is slower than the float layer."""

    multiplier: Tensor | None
    range: Tensor | None
    output_range: Tensor | None
    # These stay float32: in 16 bits, an update scaled by RANGE_MOMENTUM rounds to no change.
    fixed_dtype_buffers = ("multiplier", "range", "output_range")

    def __init__(
        self,
        plan: LayerPlan,
        input_plan: InputPlan,
        output_range: Tensor | None,
        forward_depth: _ForwardDepth,
    ) -> None:
        super().__init__(plan.layer.module)
        # Training adapts the weights to clipping, so the converted layer clips too.
        self.plan = plan.replace_scheme("it is trained with clipping", dynamic_fallback=False)
        self.scheme, self.frozen, self.forward_depth = self.plan.scheme, False, forward_depth
        static_range = input_plan.static_range if plan.scheme.is_static else None
        multiplier = None if input_plan.alpha is None else input_plan.multiplier
        self.register_buffer("multiplier", multiplier)
        self.register_buffer("range", None if static_range is None else torch.stack(static_range))
        self.register_buffer("output_range", None if static_range is None else output_range)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}frozen"] = torch.tensor(self.frozen)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.frozen = bool(state_dict.pop(f"{prefix}frozen", self.frozen))
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def weight(self) -> Tensor:
        """The parameter, or during a forward or backward pass its fake-quantized value.

        A model that reads the weight directly thus computes what it will after `convert`.
        """
        if not (self.forward_depth.depth or is_in_backward()):
            return self.plan.layer.module.weight
        matrix = self._fake_quantize_matrix()
        if self.multiplier is not None:
            matrix = self.plan.geometry.scale_inputs(matrix, self.multiplier)
        return self._to_weight(matrix)

    def _fake_quantize_matrix(self) -> Tensor:
        matrix = self._compute_smoothed_matrix()
        qparams = rounding.compute_minmax_qparams(matrix.detach(), self.scheme, self.plan.config)
        fake_quantized = rounding.fake_quantize_weights(matrix.detach(), qparams, self.scheme)
        return _apply_straight_through(matrix, fake_quantized)

    def _to_weight(self, matrix: Tensor) -> Tensor:
        dtype = self.plan.layer.module.weight.dtype
        return self.plan.geometry.from_matrix(matrix).to(dtype).contiguous()

    def _update_range(self, value_range: Tensor | None, values: Tensor) -> None:
        # Activation checkpointing runs a forward pass again during the backward pass.
        is_updating = self.training and not self.frozen and not is_in_backward()
        if value_range is not None and is_updating and values.numel():
            batch_range = torch.stack(values.detach().aminmax()).to(value_range.dtype)
            value_range.lerp_(
                batch_range.where(batch_range.isfinite(), value_range), RANGE_MOMENTUM
            )

    def _compute_smoothed_matrix(self) -> Tensor:
        geometry = self.plan.geometry
        matrix = geometry.to_matrix(self.plan.layer.module.weight).float()
        if self.multiplier is None:
            return matrix
        return geometry.scale_inputs(matrix, 1 / self.multiplier.float())

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            weight = self._to_weight(self._fake_quantize_matrix())
            if not self.plan.layer.is_embedding:
                input = self._fake_quantize_input(input.float()).to(input.dtype)
        output = functional_call(self.layer, {"weight": weight}, (input, *args), kwargs)
        self._update_range(self.output_range, output)
        return output

    def _fake_quantize_input(self, x: Tensor) -> Tensor:
        geometry = self.plan.geometry
        if self.multiplier is not None:
            x = x * geometry.broadcast_to_input(self.multiplier)
        if self.scheme.input_mode == "float" or x.numel() == 0:
            return x
        values = x.detach()
        if self.range is None:
            qparams = compute_dynamic_qparams(values, self.scheme, 1 + geometry.spatial_rank)
            return _apply_straight_through(x, qparams.fake_quantize(values))
        self._update_range(self.range, values)
        min_value, max_value = self.range.float()
        qparams = compute_input_qparams(min_value, max_value, self.scheme)
        fake_quantized = qparams.fake_quantize(values)
        is_in_range = (fake_quantized - values).abs() <= qparams.scale
        return _apply_straight_through(x, fake_quantized, is_in_range)

    def to_int8_layer(self, engine: Engine) -> Int8Layer[Any]:
        plan, matrix = self.plan, self._compute_smoothed_matrix()
        if not matrix.isfinite().all():
            raise ModelError(
                f"{plan.name!r} holds NaN or infinity: training diverged. "
                "Train again with a lower learning rate."
            )
        multiplier, input_range, output_range = (
            None if buffer is None else buffer.float()
            for buffer in (self.multiplier, self.range, self.output_range)
        )
        static_range = None if input_range is None else (input_range[0], input_range[1])
        input_plan = InputPlan(multiplier=multiplier, static_range=static_range)
        params = rounding.quantize_nearest(matrix, plan.scheme, plan.config)
        params = complete_params(params, plan, input_plan, output_range)
        return build_int8_layer(self.layer, plan.scheme, params, engine)


def _keep_parametrized_layer_in_float(plan: LayerPlan, context: PolicyContext) -> LayerPlan:
    if parametrize.is_parametrized(plan.layer.module):
        return plan.keep_in_float("QAT cannot round a parametrized weight")
    return plan


def prepare_qat(
    model: nn.Module, qconfig: str | QConfig = "static", *, calibration: Batches | None = None
) -> nn.Module:
    """Return a copy of a float model for quantization-aware training.

    Args:
        model: The float model, which is not changed.
        qconfig: A `wb.QConfig` or a preset name. Its `rounding` and `min_sqnr_db` are ignored:
            weights are rounded to nearest.
        calibration: An iterable of batches, each a tensor, a tuple of arguments or a mapping of
            keyword arguments. It sets the initial static ranges and the smoothing, so a qconfig
            with either needs it.

    Returns:
        A module in training mode whose layers fake-quantize their weights and inputs, in torch
        operators on any device. Train it, then pass it to `wb.convert`.
    """
    # Training adapts the weights to round-to-nearest, so conversion must use the same rounding.
    config = resolve_qconfig(qconfig).replace(rounding="nearest", min_sqnr_db=None)
    with use_default_tensor_modes():
        prepared = PreparedModel(model, config, extra_rules=[_keep_parametrized_layer_in_float])
        stats = Calibrator(prepared).collect_stats(calibration)
        plans, forward_depth, qat_layers = prepared.plan_layers(stats), _ForwardDepth(), {}
        for name, input_plan in plan_all_inputs(plans, stats).items():
            plans[name] = replace(plans[name], alpha=input_plan.alpha)
            output_range = stats.get_layer_stats(name).output_range
            qat_layers[name] = FakeQuantizedLayer(
                plans[name], input_plan, output_range, forward_depth
            )
        forward_depth.add_hooks(trainable_model := prepared.build_model(qat_layers, plans, stats))
        return trainable_model.train()


def _get_fake_quantized_layers(model: nn.Module) -> list[FakeQuantizedLayer]:
    if qat_layers := [
        module for module in model.modules() if isinstance(module, FakeQuantizedLayer)
    ]:
        return qat_layers
    raise ModelError("This model has no fake-quantized layer. Pass one from wb.prepare_qat.")


def freeze_ranges(model: nn.Module, frozen: bool = True) -> None:
    """Stop updating static ranges from the data, as is usual for the last steps of training.

    Args:
        model: A module from `wb.prepare_qat`, which is changed in place.
        frozen: Whether the ranges are fixed. False resumes the updates.
    """
    for layer in _get_fake_quantized_layers(model):
        layer.frozen = frozen


def convert(model: nn.Module, *, engine: str = "auto", allow_saturation: bool = False) -> nn.Module:
    """Return the int8 model that a model from `wb.prepare_qat` simulates.

    Args:
        model: A module from `wb.prepare_qat`, which is not changed.
        engine: A name from `wb.engines()`, or "auto" for the fastest on the model's device.
        allow_saturation: Whether to run on one of torch's engines even where its int16
            accumulators can overflow, which gives wrong results.

    Returns:
        A module in eval mode, of the same kind as `wb.quantize` returns.
    """
    chosen_engine = choose_engine(engine, get_model_device(model), allow_saturation)
    with use_default_tensor_modes():
        tree = ModuleTree(copy_model(model).eval())
        qat_layers, record = _get_fake_quantized_layers(tree.model), get_record(model)
        qat_layers[0].forward_depth.remove_hooks(tree.model)
        int8_layers = {layer.plan.name: layer.to_int8_layer(chosen_engine) for layer in qat_layers}
        plans = {layer.plan.name: layer.plan for layer in qat_layers}
        plans = ties.share_tied_weights(tree.model, plans, int8_layers)
        for layer in qat_layers:
            tree.replace_module(layer, int8_layers[layer.plan.name])
    notes = defaultdict(str, {name: "; ".join(plan.notes) for name, plan in plans.items()})
    layers = tuple(replace(layer, note=notes[layer.name] or layer.note) for layer in record.layers)
    attach_record(tree.model, replace(record, layers=layers))
    return tree.model.requires_grad_(False)
