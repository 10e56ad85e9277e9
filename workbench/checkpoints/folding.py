"""Folds smoothing into the preceding norms, for formats that have no input multiplier.

Folding is valid only if a norm's output feeds nothing but layers with the same input_multiplier,
and scales with the norm's weight. Both are tested by running the model, for any architecture.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.torch_internals import get_parameter_slots, pytree
from workbench.layers.linear import Int8Linear

Consumers = dict[nn.Module, list[Int8Linear]]


def get_input_multiplier(layer: Int8Linear) -> Tensor | None:
    multiplier = layer.get_params().input_multiplier
    return None if multiplier is None or (multiplier == 1).all() else multiplier


def fold_smoothing(model: Any) -> set[nn.Module]:
    """Rescale the norms of `model`, and return the layers whose input_multiplier was folded."""
    if model.main_input_name != "input_ids":
        return set()
    try:
        expected, consumers = _trace_consumers(model)
    except TypeError, ValueError:  # the model needs more than input_ids, so it cannot be traced
        return set()
    scaled_parameters = {}
    for norm, layers in consumers.items():
        multiplier, *others = map(get_input_multiplier, layers)
        if multiplier is not None and all(
            other is not None and other.equal(multiplier) for other in others
        ):
            scaled_parameters[norm] = _compute_scaled_parameters(norm, multiplier)
    foldable = {
        norm: consumers[norm] for norm, parameters in scaled_parameters.items() if parameters
    }
    if not _has_no_other_consumers(model, foldable, expected):
        foldable = {
            norm: layers
            for norm, layers in foldable.items()
            if _has_no_other_consumers(model, {norm: layers}, expected)
        }
    for norm in foldable:
        for key, value in scaled_parameters[norm].items():
            setattr(norm, key, nn.Parameter(value.to(getattr(norm, key).dtype), False))
    return {layer for layers in foldable.values() for layer in layers}


def _run_with_hooks(model: Any, hooks: Iterable[Any]) -> list[Tensor]:
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook)
        input_ids = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
        decoder_inputs = {"decoder_input_ids": input_ids} if model.config.is_encoder_decoder else {}
        outputs = model(input_ids=input_ids, **decoder_inputs)
    return [leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, Tensor)]


def _trace_consumers(model: nn.Module) -> tuple[list[Tensor], Consumers]:
    """Return the model's outputs, and for each norm the layers that read only its output."""
    # Holding each tensor prevents the allocator from reusing its address.
    outputs_by_address: dict[int, tuple[nn.Module, Tensor]] = {}
    producers = defaultdict(set)

    def record_norm_output(norm: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs_by_address[output.data_ptr()] = norm, output

    def record_layer_input(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        norm, output = (
            outputs_by_address.get(args[0].data_ptr(), (None, None)) if args else (None, None)
        )
        is_norm_output = output is not None and output.flatten(0, -2).equal(args[0].flatten(0, -2))
        producers[layer].add(norm if is_norm_output else None)

    hooks = []
    for module in model.modules():
        if isinstance(module, Int8Linear):
            hooks.append(module.register_forward_pre_hook(record_layer_input))
        elif (
            weight := get_parameter_slots(module).get("weight")
        ) is not None and weight.dim() == 1:
            hooks.append(module.register_forward_hook(record_norm_output))
    outputs = _run_with_hooks(model, hooks)
    consumers: dict[nn.Module, list[Any]] = defaultdict(list)
    for layer, (norm, *others) in producers.items():
        if norm is not None and not others:
            consumers[norm].append(layer)
    return outputs, consumers


def _has_no_other_consumers(model: nn.Module, consumers: Consumers, expected: list[Tensor]) -> bool:
    """Return whether the norms in `consumers` feed only their listed layers.

    Every other consumer receives NaN, which makes the outputs differ from `expected`.
    """
    original_inputs: dict[nn.Module, Tensor] = {}

    def replace_with_nan(norm: nn.Module, _: Any, output: Tensor) -> Tensor:
        original_inputs.update(dict.fromkeys(consumers[norm], output))
        return torch.full_like(output, torch.nan)

    def restore_input(layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return original_inputs[layer].reshape(args[0].shape)

    hooks = [norm.register_forward_hook(replace_with_nan) for norm in consumers]
    for layers in consumers.values():
        hooks += [layer.register_forward_pre_hook(restore_input) for layer in layers]
    return all(map(torch.equal, _run_with_hooks(model, hooks), expected))


def _compute_scaled_parameters(norm: nn.Module, multiplier: Tensor) -> dict[str, Tensor]:
    """Return parameters that multiply the output of `norm` by `multiplier`, or an empty dict."""
    float_norm: Any = copy.deepcopy(norm).float()
    if float_norm.weight.shape != multiplier.shape:
        return {}
    x = torch.linspace(-2, 3, len(multiplier), device=multiplier.device)[None, None]
    bias = get_parameter_slots(float_norm).get("bias")
    for offset in (0, 1):  # some norms multiply by 1 + weight
        parameters = {"weight": (float_norm.weight + offset) * multiplier - offset}
        parameters |= {} if bias is None else {"bias": bias * multiplier}
        actual = torch.func.functional_call(float_norm, parameters, x) / multiplier
        expected = float_norm(x)
        if actual.allclose(expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max())):
            return parameters
    return {}
