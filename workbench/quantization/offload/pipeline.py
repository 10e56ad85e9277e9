"""The pipeline of wb.quantize for weights that stay on disk, with each step saved in a journal."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.core.batches import Batch
from workbench.core.files import flush_to_disk
from workbench.engines.interface import Engine
from workbench.engines.packing import unpack_params
from workbench.layers.catalog import build_int8_layer
from workbench.quantization.calibration import CalibrationData, Calibrator
from workbench.quantization.groups import LayerGroup
from workbench.quantization.observers import SAMPLE_DTYPE, RowStore
from workbench.quantization.offload.journal import Journal, make_damaged_error
from workbench.quantization.offload.lazy_tensor import (
    LazyTensor,
    compute_eagerly,
    materialize_during_calls,
    materialize_modules,
)
from workbench.quantization.pipeline import QuantizationPipeline
from workbench.quantization.plan import LayerPlan
from workbench.quantization.prepared_model import PreparedModel
from workbench.quantization.qconfig import QConfig
from workbench.quantization.sensitivity import ErrorEvaluator
from workbench.quantization.stats import CalibrationStats

JOURNAL_VERSION = 2  # part of a job's fingerprint, so entries in another form are never read
CHECKSUM_BYTES = 4


def _make_key(kind: str, layer_names: Iterable[str]) -> str:
    return f"{kind}-{hashlib.sha256(repr(sorted(layer_names)).encode()).hexdigest()[:32]}"


def _compute_checksum(row: np.ndarray) -> bytes:
    return zlib.crc32(row.data).to_bytes(CHECKSUM_BYTES)


class _RowFile:
    """An observer's rows. A batch that is run again writes the same rows to the same slots.

    Each row has its own checksum, since the process can be killed between any two.
    """

    def __init__(self, path: Path, channel_count: int) -> None:
        self._path, self._channel_count = path, channel_count
        path.touch()

    def __setitem__(self, slots: np.ndarray, rows: Tensor) -> None:
        with self._path.open("r+b") as file:
            for slot, row in zip(slots, rows.contiguous().view(torch.uint8).numpy(), strict=True):
                file.seek(slot * (row.nbytes + CHECKSUM_BYTES))
                file.write(row.tobytes() + _compute_checksum(row))

    def __getitem__(self, slots: np.ndarray) -> Tensor:
        rows = torch.empty(len(slots), self._channel_count, dtype=SAMPLE_DTYPE)
        with self._path.open("rb") as file:
            for row in rows.view(torch.uint8).numpy():
                file.readinto(row.data)
                if file.read(CHECKSUM_BYTES) != _compute_checksum(row):
                    raise make_damaged_error(self._path)
        return rows[slots]


class _ResumableCalibrator(Calibrator):
    def __init__(self, prepared: PreparedModel, journal: Journal) -> None:
        super().__init__(prepared)
        self._journal = journal

    def _create_row_store(self, plan: LayerPlan, device: torch.device) -> RowStore:
        path = self._journal.directory / _make_key("rows", [plan.name])
        return _RowFile(path, plan.geometry.in_channels)

    def _run_batch(self, index: int, batch: Batch) -> None:
        if index == 0 and "calibration" in self._journal:
            self.restore_state(self._journal["calibration"])
        if index == self.batch_count:
            super()._run_batch(index, batch)
            for path in self._journal.directory.glob("rows-*"):
                flush_to_disk(path)
            self._journal["calibration"] = self.get_state()


class _ResumableEvaluator(ErrorEvaluator):
    def __init__(self, *args: Any, journal: Journal) -> None:
        super().__init__(*args)
        self._journal = journal

    def measure_relative_noise(
        self, int8_names: Iterable[str], batch_count: int | None = None
    ) -> float:
        int8_names = list(int8_names)
        if (key := _make_key(f"noise-{batch_count}", int8_names)) not in self._journal:
            self._journal[key] = super().measure_relative_noise(int8_names, batch_count)
        return self._journal[key]


class _ResumablePipeline(QuantizationPipeline):
    def __init__(self, *args: Any, journal: Journal) -> None:
        self._journal = journal
        super().__init__(*args)

    def _collect_stats(self, calibration: CalibrationData | None) -> CalibrationStats:
        with materialize_during_calls(self.prepared.model.modules()):
            return _ResumableCalibrator(self.prepared, self._journal).collect_stats(calibration)

    def _quantize_group(self, group: LayerGroup) -> None:
        journal, key = self._journal, _make_key("layers", group.names)
        if key not in journal:
            with materialize_modules(plan.layer.module for plan in group.plans):
                super()._quantize_group(group)
            journal[key] = {name: self._create_entry(name) for name in group.names}
        for plan, entry in zip(group.plans, journal[key].values(), strict=True):
            if plan.name not in self.int8_layers:
                params = unpack_params(entry["packed"])
                layer = build_int8_layer(plan.layer.module, plan.scheme, params, self.engine)
                self.int8_layers[plan.name] = layer
            self.plans[plan.name] = replace(plan, alpha=entry["alpha"], notes=entry["notes"])
            read_packed = partial(lambda name: journal[key][name]["packed"], plan.name)
            self.int8_layers[plan.name].packed = LazyTensor(read_packed, entry["packed"])

    def _create_entry(self, name: str) -> dict[str, Any]:
        plan = self.plans[name]
        return {"packed": self.int8_layers[name].packed, "alpha": plan.alpha, "notes": plan.notes}

    def create_evaluator(self, batches: Sequence[Batch]) -> ErrorEvaluator:
        return _ResumableEvaluator(self.prepared, self.int8_layers, batches, journal=self._journal)

    def enforce_min_sqnr(self) -> None:
        with materialize_during_calls([*self.prepared.model.modules(), *self.int8_layers.values()]):
            super().enforce_min_sqnr()


def quantize_offloaded(
    model: nn.Module, qconfig: QConfig, calibration: Any, engine: Engine, journal: Journal
) -> nn.Module:
    """Return the result of wb.quantize with lazy weights. It is usable only for saving."""
    with compute_eagerly():
        pipeline = _ResumablePipeline(model, qconfig, calibration, engine, journal=journal)
        pipeline.enforce_min_sqnr()
        return pipeline.build_model()
