"""A digest of a value's contents that is stable across processes.

A pickle is not: it contains addresses, and only the name of a class whose code may have changed.
"""

import hashlib
import sys
import uuid
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from workbench.core.model_state import get_referenced_names, is_library_module

PRIMITIVE_TYPES = type(None), bool, int, float, complex, str, bytes, type(...)
# transformers stores Python's hash of a generation config, which differs between processes.
PROCESS_DEPENDENT_KEY = "_original_object_hash"
# These compute a class's annotations, from a closure that holds its entire namespace.
ANNOTATION_FUNCTIONS = "__annotate__", "__annotate_func__"


def compute_fingerprint(value: object) -> str:
    """Hash `value`. Library code is identified by name and version, and user code by bytecode."""
    try:
        return _Hasher().compute_digest(value)
    except Exception:  # an unreadable value must never match an earlier fingerprint
        return uuid.uuid4().hex


def _get_library_version(module_name: str) -> str | None:
    """Return `module_name` with its package's version, or None for user code."""
    if not is_library_module(module_name):
        return None
    package = sys.modules.get(module_name.partition(".")[0])
    return f"{module_name} {getattr(package, '__version__', '')}"


def _get_function_state(function: FunctionType) -> tuple[Any, ...]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    bindings = function.__defaults__, function.__kwdefaults__, cells
    if version := _get_library_version(function.__globals__.get("__name__", "")):
        return version, function.__code__.co_qualname, *bindings
    names, _ = get_referenced_names(function.__code__)
    return function.__code__, *bindings, {name: function.__globals__.get(name) for name in names}


def _get_declared_members(owner: type | ModuleType) -> dict[str, Any]:
    return {
        name: member
        for name, member in vars(owner).items()
        if name not in ANNOTATION_FUNCTIONS
        and (callable(member) or not name.startswith(("__", "_abc_")))
    }


def _get_state(value: Any) -> Any:
    if isinstance(value, type):
        version = _get_library_version(value.__module__)
        return value.__qualname__, version or (value.__bases__, _get_declared_members(value))
    if isinstance(value, ModuleType):
        return _get_library_version(value.__name__) or _get_declared_members(value)
    if isinstance(value, FunctionType):
        return _get_function_state(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget
    if isinstance(value, cached_property):
        return value.func
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if type(value) in (dict, MappingProxyType):
        return tuple(item for item in value.items() if item[0] != PROCESS_DEPENDENT_KEY)
    if isinstance(value, torch.layout):
        return str(value)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # the name of a global
        return reduced, getattr(value, "__wrapped__", None)
    return tuple(list(part) if isinstance(part, Iterator) else part for part in reduced)


class _Hasher:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # The visit index of each object by id, with a reference so that the id is not reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def compute_digest(self, value: object) -> str:
        self._hash_value(value)
        return self._hash.hexdigest()

    def _write_tokens(self, *tokens: object) -> None:
        self._hash.update(ascii(tokens).encode())

    def _hash_value(self, value: Any) -> None:
        if type(value) in PRIMITIVE_TYPES:
            return self._write_tokens(value)
        if type(value) is not tuple:  # whether equal tuples are one object is not deterministic
            if id(value) in self._visited:
                return self._write_tokens("again", self._visited[id(value)][0])
            self._visited[id(value)] = len(self._visited), value
        self._write_tokens(type(value).__name__, "begins")
        if isinstance(value, Tensor):
            self._write_tokens(value.dtype, value.shape, value.is_contiguous())
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            self._hash.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, set | frozenset):
            self._write_tokens(sorted(_Hasher().compute_digest(element) for element in value))
        else:
            for element in value if type(value) in (tuple, list) else [_get_state(value)]:
                self._hash_value(element)
        return self._write_tokens("ends")
