"""The structure of a model's output, of any classes, apart from its tensors."""

import io
import pickle
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn


class OutputSpec:
    """Pickles `output` with a persistent id for each tensor, so that no class needs registering."""

    def __init__(self, output: Any) -> None:
        self.leaves: list[Any] = []  # each distinct tensor, which the graph must compute
        self.occurrences: list[Any] = []  # includes repeats of the same tensor
        self._indices_by_id: dict[int, int] = {}
        self._constants: list[Any] = []
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream)
        pickler.persistent_id = self._assign_index  # type: ignore[method-assign]
        pickler.dump(output)
        self._pickle, self._is_single_tensor = stream.getvalue(), isinstance(output, Tensor)

    def _assign_index(self, item: Any) -> int | None:
        if isinstance(item, Tensor | torch.SymInt | torch.SymFloat):
            self.occurrences.append(item)
            if id(item) not in self._indices_by_id:  # a ModelOutput holds each tensor three times
                self._indices_by_id[id(item)] = len(self.leaves)
                self.leaves.append(item)
            return self._indices_by_id[id(item)]
        if isinstance(item, type | FunctionType | nn.Module):
            self._constants.insert(0, item)
            return -len(self._constants)
        return None

    def release_tensors(self) -> None:
        self.leaves = self.occurrences = []

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        if self._is_single_tensor:
            return leaves[0]
        unpickler = pickle.Unpickler(io.BytesIO(self._pickle))  # the bytes from __init__
        unpickler.persistent_load = [*leaves, *self._constants].__getitem__  # type: ignore[method-assign]
        return unpickler.load()
