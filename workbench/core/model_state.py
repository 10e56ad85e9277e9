"""Snapshots of the state that a forward pass can read, to detect or undo changes to it."""

import dis
import operator
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.core.torch_internals import (
    CALL_REGISTRY_NAMES,
    TENSOR_REGISTRY_NAMES,
    get_buffer_slots,
    get_global_forward_hooks,
)

PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
MAX_ITEM_COUNT = 4096  # a larger container, such as a vocabulary, is watched only by its length
MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
MISSING = object()
# Why a model whose forward pass changes this state runs unfused.
STATE_CHANGE_REASON = "it keeps a result, or changes other state, between calls"


def is_library_module(name: str) -> bool:
    """Return whether the module `name` is installed code, as opposed to user code."""
    package = name.partition(".")[0]
    return package != "__main__" and (
        package in ("workbench", *sys.stdlib_module_names)
        or _is_installed(getattr(sys.modules.get(package), "__file__", None) or "")
    )


@cache
def _is_installed(path: str) -> bool:
    """Return whether the top-level module at `path` was put there by an installer."""
    file = Path(path)
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    # After `pip install --target`, user code may lie beside it, so only a RECORD tells them apart.
    root = file.parent.parent if file.name == "__init__.py" else file.parent
    records = (record.read_text("utf-8") for record in root.glob("*.dist-info/RECORD"))
    entry = f"\n{file.relative_to(root).as_posix()},"
    return any(entry in f"\n{record}" for record in records)


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of its nested functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


@cache
def get_referenced_names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the global names and the attribute names that `code` references."""
    instructions = list(_iter_instructions(code))
    return (
        [instruction.argval for instruction in instructions if "GLOBAL" in instruction.opname],
        [instruction.argval for instruction in instructions if "_ATTR" in instruction.opname],
    )


class _ContentAdapter:
    """Presents a cell, set or array as a container whose one item changes with its content."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._content = self._read_content()

    def _read_content(self) -> Any:
        if isinstance(self._target, CellType):
            with suppress(ValueError):  # an empty cell
                return self._target.cell_contents
            return None
        return frozenset(self._target) if isinstance(self._target, set) else self._target.tobytes()

    def __getitem__(self, _: None) -> Any:
        content = self._read_content()
        is_equal = type(content) in (frozenset, bytes) and content == self._content
        return self._content if is_equal else content

    def __setitem__(self, _: None, content: Any) -> None:
        if isinstance(self._target, CellType):
            self._target.cell_contents = content
        elif isinstance(self._target, set):
            self._target.clear()
            self._target.update(content)
        else:
            self._target.flat = np.frombuffer(content, self._target.dtype)


class ModelState:
    """A snapshot, by identity, of a model's modules, tensors, attributes, containers and hooks.

    With `include_code`, it also covers the closures of functions that the model holds, and the
    globals and class attributes that user code references. The values inside a tensor are not
    covered: a graph takes the tensor as an input.
    """

    def __init__(self, model: nn.Module, include_code: bool = True) -> None:
        self.tensors: list[Tensor] = []
        self._include_code = include_code
        self._containers: list[Any] = []  # with `_keys` and `_values`: container[key] is value
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sized_containers: list[Any] = []
        self._copies: list[tuple[Any, Any]] = []
        self._visited: dict[int, object] = {}
        self._pending: list[Any] = [model]
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []
        self._attribute_names = {"forward", "__call__"}
        if include_code:
            self._pending += get_global_forward_hooks()
        while self._pending:
            while self._pending:
                self._visit_value(self._pending.pop())
            for namespace, watched_names in self._namespaces:
                for name in sorted(namespace.keys() & self._attribute_names - watched_names):
                    watched_names.add(name)
                    self._watch_item(namespace, name)
        self._lengths = list(map(len, self._sized_containers))
        self._visited.clear()  # it would hold a strong reference to the model

    def is_current(self) -> bool:
        try:
            values = map(operator.getitem, self._containers, self._keys)
            return list(map(len, self._sized_containers)) == self._lengths and all(
                map(operator.is_, values, self._values)
            )
        except LookupError:
            return False

    @cached_property
    def signature(self) -> Hashable:
        """Equal for two live snapshots that differ only in the identity of containers."""

        def get_value_signature(value: Any) -> Any:
            if type(value) in PRIMITIVE_TYPES or type(value) is frozenset:
                return type(value), value
            if type(value) is tuple:
                return tuple(map(get_value_signature, value))
            is_container = isinstance(value, dict | list | set) and len(value) <= MAX_ITEM_COUNT
            return type(value) if is_container else id(value)

        return (
            tuple(self._keys),
            tuple(self._lengths),
            tuple(map(get_value_signature, self._values)),
        )

    def restore(self) -> None:
        if self.is_current():
            return
        for container, original in self._copies:
            is_dict = isinstance(container, dict)
            items = (container.values(), original.values()) if is_dict else (container, original)
            if len(container) != len(original) or not all(map(operator.is_, *items)):
                container.clear()
                (container.update if is_dict else container.extend)(original)
        for container, key, value in zip(self._containers, self._keys, self._values, strict=True):
            is_settable = isinstance(
                container, dict | _ContentAdapter
            )  # unlike a class's namespace
            if is_settable and _get_item(container, key) is not value:
                container[key] = value

    def _watch_item(self, container: Any, key: Any) -> None:
        value = container[key]
        self._containers.append(container)
        self._keys.append(key)
        self._values.append(value)
        if type(value) not in PRIMITIVE_TYPES:
            self._pending.append(value)

    def _watch_container(
        self, container: Any, skipped_keys: Any = (), max_count: int = sys.maxsize
    ) -> None:
        self._sized_containers.append(container)
        if len(container) > max_count:
            return
        is_dict = isinstance(container, dict)
        self._copies.append((container, dict(container) if is_dict else list(container)))
        for key in list(container) if is_dict else range(len(container)):
            if key not in skipped_keys:
                self._watch_item(container, key)

    def _visit_value(self, value: Any) -> None:
        if type(value) in PRIMITIVE_TYPES or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, dict | list | deque):
            self._watch_container(value, max_count=MAX_ITEM_COUNT)
        elif isinstance(value, tuple):
            self._pending += value
        elif isinstance(value, set | np.ndarray):
            if (len(value) if isinstance(value, set) else value.size) <= MAX_ITEM_COUNT:
                self._watch_item(_ContentAdapter(value), None)
        elif isinstance(value, type | ModuleType | FunctionType | MethodType | partial | property):
            if self._include_code:
                self._visit_code(value)
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif _is_settings_object(value):
            self._watch_container(vars(value))
            self._pending.append(type(value))

    def _visit_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._watch_container(attributes, MODULE_INTERNALS)
        self._pending.append(type(module))
        for name in (*TENSOR_REGISTRY_NAMES, *CALL_REGISTRY_NAMES):
            registry = attributes.get(name)
            # Skip empty tensor registries: each call pays for every check, and a tensor that is
            # added after the snapshot was not read.
            if not isinstance(registry, dict) or (not registry and name in TENSOR_REGISTRY_NAMES):
                continue
            self._visited[id(registry)] = registry
            self._watch_container(registry)
            if registry and name not in TENSOR_REGISTRY_NAMES:
                self._watch_item(attributes, name)

    def _visit_code(self, value: Any) -> None:
        match value:
            case type():
                if not is_library_module(value.__module__):
                    self._namespaces.append((vars(value), set()))
                    self._pending += value.__bases__
            case ModuleType():
                if not is_library_module(value.__name__):
                    self._namespaces.append((vars(value), set()))
            case MethodType():
                self._pending += value.__func__, value.__self__
            case partial():
                self._pending += value.func, value.args, value.keywords
            case property():
                self._pending.append(value.fget)
            case FunctionType():
                self._pending.append(value.__defaults__)
                for cell in value.__closure__ or ():
                    self._watch_item(_ContentAdapter(cell), None)
                if not is_library_module(value.__globals__.get("__name__", "")):
                    global_names, attribute_names = get_referenced_names(value.__code__)
                    self._attribute_names.update(attribute_names)
                    for name in dict.fromkeys(global_names):
                        if name in value.__globals__:
                            self._watch_item(value.__globals__, name)


def _get_item(container: Any, key: Any) -> Any:
    return container.get(key, MISSING) if isinstance(container, dict) else container[key]


def _is_settings_object(value: Any) -> bool:
    """Return whether to watch the attributes of `value`.

    Other library objects, such as a tokenizer or a trainer, are compared only by identity.
    """
    value_type = type(value)
    if not hasattr(value, "__dict__") or value_type.__module__.partition(".")[0] == "workbench":
        return False
    return (
        is_dataclass(value)
        or isinstance(value, SimpleNamespace | Namespace)
        or (value_type.__name__.endswith("Config") and value_type.__name__ != "GenerationConfig")
        or not is_library_module(value_type.__module__)
    )


@contextmanager
def preserve_state(*models: nn.Module) -> Iterator[None]:
    """Restore the attributes and buffers of `models` on exit."""
    states = [ModelState(model, include_code=False) for model in models]
    # Packed weights are large, and only loading writes to them.
    packed_ids = {
        id(get_buffer_slots(module).get("packed")) for model in models for module in model.modules()
    }
    originals = [
        (tensor, tensor.detach().clone())
        for state in states
        for tensor in state.tensors
        if type(tensor) is Tensor and id(tensor) not in packed_ids and _has_dense_values(tensor)
    ]
    try:
        yield
    finally:
        for state in states:
            state.restore()
        with torch.no_grad():
            for tensor, original in originals:
                if tensor.shape != original.shape:
                    tensor.resize_as_(original).copy_(original)
                elif not (tensor.equal(original) or original.isnan().any() & tensor.isnan().any()):
                    tensor.copy_(original)


def _has_dense_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
