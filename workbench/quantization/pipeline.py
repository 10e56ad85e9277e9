"""The stages of wb.quantize, in order. Each reads only the results of those before it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from workbench.core.batches import Batch
from workbench.core.errors import WorkbenchWarning
from workbench.core.progress import track_progress
from workbench.engines.interface import Engine
from workbench.layers.base import Int8Layer
from workbench.layers.catalog import build_int8_layer
from workbench.quantization.calibration import CalibrationData, Calibrator
from workbench.quantization.copy_on_write import unshare_weights
from workbench.quantization.group_rounding import round_group
from workbench.quantization.groups import LayerGroup, group_layers
from workbench.quantization.inputs import plan_input
from workbench.quantization.prepared_model import PreparedModel
from workbench.quantization.qconfig import QConfig
from workbench.quantization.sensitivity import ErrorEvaluator, find_sensitive_layers
from workbench.quantization.stats import CalibrationStats
from workbench.quantization.ties import share_tied_weights


class QuantizationPipeline:
    """Collects statistics, plans, rounds and builds layers, in its constructor.

    Until `build_model`, it holds both forms of each layer, so that any mix can be evaluated.
    """

    def __init__(
        self,
        model: nn.Module,
        qconfig: QConfig,
        calibration: CalibrationData | None,
        engine: Engine,
    ) -> None:
        self.engine = engine
        self.qconfig = qconfig.replace(target=qconfig.target or engine.name)
        self.prepared = PreparedModel(model, self.qconfig, share_weights=True)
        self.stats = self._collect_stats(calibration)
        self.plans = self.prepared.plan_layers(self.stats)
        self.groups = group_layers(self.plans, self.stats)
        self.int8_layers: dict[str, Int8Layer[Any]] = {}
        for group in track_progress(self.groups, "Rounding"):
            self._quantize_group(group)

    def _collect_stats(self, calibration: CalibrationData | None) -> CalibrationStats:
        return Calibrator(self.prepared).collect_stats(calibration)

    def _quantize_group(self, group: LayerGroup) -> None:
        input_plan, engine = plan_input(group), self.engine
        for plan, params in round_group(group, input_plan, self.stats):
            layer = build_int8_layer(plan.layer.module, plan.scheme, params, engine)
            if layer.engine != engine:
                note = f"{engine.name} has no such layer, so {layer.engine.name} runs it"
                plan = plan.add_note(note)
            self.plans[plan.name] = replace(plan, alpha=input_plan.alpha)
            self.int8_layers[plan.name] = layer

    def create_evaluator(self, batches: Sequence[Batch]) -> ErrorEvaluator:
        return ErrorEvaluator(self.prepared, self.int8_layers, batches)

    def enforce_min_sqnr(self) -> None:
        """Keep in float the layers that take the output below the qconfig's `min_sqnr_db`."""
        stats, min_sqnr_db = self.stats, self.qconfig.min_sqnr_db
        if min_sqnr_db is None or not stats.first_batches:
            return
        evaluator = self.create_evaluator(stats.first_batches[: -(-stats.batch_count // 4)])
        reason = f"in int8 the output falls below {min_sqnr_db:g} dB"
        for name in find_sensitive_layers(evaluator, self.groups, stats, min_sqnr_db):
            self.plans[name] = self.plans[name].keep_in_float(reason)
            del self.int8_layers[name]

    def build_model(self) -> nn.Module:
        """Return the quantized model, which shares no memory with the caller's."""
        if not self.int8_layers:
            message = "No layer became int8. wb.summary says why."
            warnings.warn(message, WorkbenchWarning, stacklevel=3)
        plans = share_tied_weights(self.prepared.set_layers({}), self.plans, self.int8_layers)
        model = self.prepared.build_model(self.int8_layers, plans, self.stats)
        unshare_weights(model)
        return model.requires_grad_(False)
