"""Replacing modules within a model."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator

from torch import nn

from workbench.core.modules import find_non_leaf_tensors, unwrap_compiled
from workbench.core.torch_internals import get_child_slots
from workbench.layers import catalog
from workbench.layers.attention import zero_padded_positions
from workbench.layers.base import Int8Layer


def copy_with_shared_weights(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with new buffers that shares its float and int8 weights."""
    packed = (layer.packed for layer in model.modules() if isinstance(layer, Int8Layer))
    shared_tensors = (*model.parameters(), *packed, *find_non_leaf_tensors(model))
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared_tensors})


class ModuleTree:
    """A model whose modules, the root included, can be replaced wherever they are used."""

    def __init__(self, model: nn.Module) -> None:
        self._root_holder = nn.ModuleList([model])
        self._parent_slots: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)
        self._index_children(self._root_holder)

    @property
    def model(self) -> nn.Module:
        return self._root_holder[0]

    def _index_children(self, root: nn.Module) -> None:
        for parent in root.modules():
            for key, child in get_child_slots(parent).items():
                if child is not None:
                    self._parent_slots[child].append((parent, key))

    def replace_module(self, original: nn.Module, replacement: nn.Module) -> None:
        """Put `replacement` in each slot that initially held `original`, whatever it holds now."""
        for parent, key in self._parent_slots[original]:
            get_child_slots(parent)[key] = replacement

    def iter_modules(self) -> Iterator[tuple[str, nn.Module, frozenset[str]]]:
        """Yield each module's name, the module, and the class names of it and its ancestors."""
        type_names: dict[str, frozenset[str]] = {}
        for name, module in list(self.model.named_modules()):
            parent_type_names = type_names.get(name.rpartition(".")[0], frozenset())
            class_names = (base.__name__ for base in type(module).__mro__)
            type_names[name] = parent_type_names.union(
                class_names, getattr(module, "source_type_names", ())
            )
            yield name, module, type_names[name]

    def split_composites(
        self, should_split: Callable[[str, nn.Module, frozenset[str]], bool]
    ) -> None:
        """Replace composite layers, so that each weight is used through a call to one layer."""
        for module in list(self.model.modules()):
            if (wrapped_module := unwrap_compiled(module)) is not module:
                self._replace_and_index(module, wrapped_module)
        for name, module, type_names in self.iter_modules():
            # torch's fused encoder paths read the weights, and never call the layers.
            if isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                module.use_nested_tensor = False
                module.register_forward_hook(zero_padded_positions, with_kwargs=True, prepend=True)
            build_composite = catalog.COMPOSITES.get(catalog.find_supported_base(module) or object)
            if build_composite and should_split(name, module, type_names):
                self._replace_and_index(module, build_composite(module).train(module.training))

    def _replace_and_index(self, original: nn.Module, replacement: nn.Module) -> None:
        self.replace_module(original, replacement)
        self._parent_slots[replacement] += self._parent_slots.pop(original)
        self._index_children(replacement)
