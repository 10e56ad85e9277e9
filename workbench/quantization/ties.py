"""Preserves tied weights between int8 layers, and notes each tie that is broken."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from workbench.layers.base import Int8Layer
from workbench.quantization.plan import LayerPlan


class WeightOwners:
    """The modules that hold each parameter of a model."""

    def __init__(self, model: nn.Module) -> None:
        self._owners_by_id: dict[int, list[tuple[str, nn.Module]]] = defaultdict(list)
        for name, module in model.named_modules():
            for parameter in module.parameters(recurse=False):
                self._owners_by_id[id(parameter)].append((name, module))

    def find_other_owners(self, layer: nn.Module) -> list[tuple[str, nn.Module]]:
        """Return the name and module of each other owner of `layer.weight`."""
        owners = self._owners_by_id[id(layer.weight)]
        return [(name, module) for name, module in owners if module is not layer]


def share_tied_weights(
    model: nn.Module, plans: Mapping[str, LayerPlan], int8_layers: Mapping[str, Int8Layer[Any]]
) -> dict[str, LayerPlan]:
    """Make tied layers with equal buffers share one, and return `plans` with notes on the rest.

    `model` must still hold its float layers.
    """
    owners, updated_plans = WeightOwners(model), dict(plans)
    replacements = {plans[name].layer.module: layer for name, layer in int8_layers.items()}
    for name, layer in int8_layers.items():
        untied_names = []
        for other_name, module in owners.find_other_owners(plans[name].layer.module):
            if module in replacements and replacements[module].packed.equal(layer.packed):
                replacements[module].packed = layer.packed
            else:
                untied_names.append(other_name)
        if untied_names:
            note = f"its tie to {untied_names[0]!r} is broken: each now has its own weight"
            updated_plans[name] = plans[name].add_note(note)
    return updated_plans
