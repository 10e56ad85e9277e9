"""Copies of a float model and its quantized model, on which hooks can be registered safely."""

from dataclasses import dataclass

from torch import nn

from workbench.core.errors import ModelError
from workbench.core.modules import unwrap_compiled
from workbench.engines.torch_ao.backend import use_torch_ao_engine
from workbench.layers.base import Int8Layer
from workbench.layers.module_tree import ModuleTree, copy_with_shared_weights
from workbench.quantization.record import RECORD_ATTRIBUTE, QuantizationRecord


def copy_for_evaluation(model: nn.Module) -> nn.Module:
    """Return a copy of `model` in eval mode that shares its weights."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    with use_torch_ao_engine(None):  # copying torch.ao's layers emits a deprecation warning
        return copy_with_shared_weights(unwrap_compiled(model)).eval()


@dataclass(frozen=True)
class ModelPair:
    float_model: nn.Module
    quantized_model: nn.Module
    record: QuantizationRecord | None  # None if another library quantized the model

    @classmethod
    def from_models(cls, model: nn.Module, quantized: nn.Module) -> ModelPair:
        tree, quantized = ModuleTree(copy_for_evaluation(model)), copy_for_evaluation(quantized)
        record: QuantizationRecord | None = getattr(quantized, RECORD_ATTRIBUTE, None)
        if record:
            tree.split_composites(lambda name, *_: name in record.split_names)
        return cls(tree.model, quantized, record)

    def get_layer_pairs(self) -> dict[str, tuple[nn.Module, Int8Layer]]:
        """Return each float layer with the `Int8Layer` that replaced it, by name."""
        float_modules = dict(self.float_model.named_modules())
        return {
            name: (float_modules[name], layer)
            for name, layer in self.quantized_model.named_modules()
            if isinstance(layer, Int8Layer) and name in float_modules
        }
