"""The workloads of a sweep: float models with their data."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import torch
from torch import nn

from workbench.analysis.compare import Metric
from workbench.analysis.pairing import copy_for_evaluation
from workbench.core.batches import Batch, Batches, get_holdout_start, iter_batches, move_batch
from workbench.core.errors import ModelError
from workbench.core.modules import get_model_device
from workbench.loading.hub import sample_batches
from workbench.loading.sources import AccessPolicy, open_model

WorkloadData = tuple[list[Batch] | None, list[Batch] | None]  # calibration, then inputs


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    calibration: list[Batch] | None
    inputs: list[Batch]
    metric: Metric | None

    def to_device(self, device: str) -> Self:
        """Return a workload on `device`, with a copy of the model since `forward` can mutate it."""
        model = copy_to_device(self.model, device)
        calibration = self.calibration and [move_batch(batch, device) for batch in self.calibration]
        inputs = [move_batch(batch, device) for batch in self.inputs]
        return type(self)(model, calibration, inputs, self.metric)


def copy_to_device(model: nn.Module, device: str) -> nn.Module:
    """Return a copy of `model` on `device`, which shares the weights if they are already on it."""
    copy = copy_for_evaluation(model)
    is_on_device = (get_model_device(copy) or torch.device("cpu")).type == device
    return copy if is_on_device else deepcopy(copy).to(device)


def list_batches(batches: Batches | None) -> list[Batch] | None:
    return None if batches is None else list(iter_batches(batches, "A sweep"))


def label_models(models: Any, default_data: WorkloadData) -> dict[str, tuple[Any, WorkloadData]]:
    """Return each model, not yet loaded, with its data or else `default_data`, by label."""
    if not isinstance(models, Mapping):
        is_single = isinstance(models, nn.Module | str | PathLike) or _has_data(models)
        entries, models = [models] if is_single or not isinstance(models, Iterable) else models, {}
        for index, entry in enumerate(entries, 1):
            label = _get_default_label(entry[0] if _has_data(entry) else entry)
            models[f"{label} #{index}" if label in models else label] = entry
    models_by_label = {}
    for label, entry in models.items():
        model, *datasets = entry if _has_data(entry) else (entry,)
        if not isinstance(model, nn.Module | str | PathLike):
            raise ModelError(
                "A model is a module, an example, a hub name or a directory, not a "
                f"{type(model).__name__}. To give one separate data, pass "
                "(model, calibration, inputs)."
            )
        data = default_data
        if datasets:
            data = list_batches(datasets[0]), list_batches(datasets[1]) if datasets[1:] else None
        models_by_label[str(label)] = model, data
    return models_by_label


def _has_data(entry: Any) -> bool:
    return (
        isinstance(entry, tuple)
        and len(entry) in (2, 3)
        and not isinstance(entry[-1], nn.Module | str | PathLike | tuple)
    )


def _get_default_label(model: Any) -> str:
    if isinstance(model, nn.Module):
        return getattr(model, "name_or_path", "") or type(model).__name__
    return str(model)


def load_workload(model: Any, data: WorkloadData, metric: Metric | None) -> Workload:
    default_batches = None
    if not isinstance(model, nn.Module):
        loaded = open_model(str(model), AccessPolicy())
        model, default_batches = loaded.model, loaded.batches
    calibration, inputs = (
        sample_batches(model, dataset)
        if dataset and all(isinstance(item, str) for item in dataset)
        else dataset
        for dataset in data
    )
    if inputs is None:
        batches = calibration or default_batches or sample_batches(model)
        holdout_start = get_holdout_start(len(batches))
        calibration, inputs = batches[: holdout_start or 1], batches[holdout_start:]
    return Workload(model, calibration, inputs, metric).to_device("cpu")
