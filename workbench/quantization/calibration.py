"""Streams data through a prepared model, and collects statistics of its layers' inputs."""

import weakref
from collections import Counter
from contextlib import ExitStack
from dataclasses import astuple
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.core.batches import Batch, Batches, count_samples, iter_batches, run_model
from workbench.core.errors import DataError, QConfigError
from workbench.core.model_state import preserve_state
from workbench.core.torch_internals import get_parameter_slots, get_tensor_version, pytree
from workbench.engines.torch_ao.models import HistogramObserver
from workbench.quantization.act_scales import convert_act_scales, resolve_act_scales
from workbench.quantization.batch_norm_ranges import BatchNormRangeTracker
from workbench.quantization.masks import MaskTracker
from workbench.quantization.observers import Observer, RowStore, allocate_row_store, to_rows
from workbench.quantization.plan import LayerPlan
from workbench.quantization.prepared_model import PreparedModel
from workbench.quantization.stats import CalibrationStats, LayerStats, SiblingGroup

CalibrationData = Batches | PathLike[str]  # batches, or SmoothQuant's act_scales or their path
MAX_RETAINED_BATCH_COUNT = 4


def _create_histogram_observer(plan: LayerPlan) -> HistogramObserver | None:
    if plan.config.observer != "histogram":
        return None
    try:
        return HistogramObserver(plan.scheme)
    except ImportError as error:
        raise QConfigError("This torch has no HistogramObserver. Use observer='mse'.") from error


class _WeightReadDetector(TorchFunctionMode):
    """Detects a computation with a layer's weight outside that layer's own forward."""

    def __init__(self, plans: list[LayerPlan], layer_stats: dict[str, LayerStats]) -> None:
        super().__init__()
        self._stats_by_weight_id = {
            id(weight): layer_stats[plan.name]
            for plan in plans
            if (weight := get_parameter_slots(plan.layer.module).get("weight")) is not None
        }
        self.is_inside_layer = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        # These take only a dtype, device or shape from the weight.
        # .data is mostly read for the same; where it is not, LazyWeight warns.
        reads_metadata = name.startswith("new_") or name.endswith("_like")
        reads_metadata |= getattr(func, "__self__", None) is Tensor.data
        if self.is_inside_layer or reads_metadata or not isinstance(result, Tensor | tuple):
            return result
        if any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result)):
            operands = args[:1] if name in ("to", "type_as") else pytree.tree_leaves((args, kwargs))
            for operand in operands:
                if stats := self._stats_by_weight_id.get(id(operand)):
                    stats.is_weight_read_directly = True
        return result


class Calibrator:
    """Observes the layers that `prepared` plans to quantize. It changes no plan."""

    def __init__(self, prepared: PreparedModel) -> None:
        self._prepared = prepared
        self._plans = {plan.name: plan for plan in prepared.plans_to_calibrate}
        self._layer_stats = {name: LayerStats() for name in self._plans}
        self._weight_reads = _WeightReadDetector(list(self._plans.values()), self._layer_stats)
        self._groups: list[SiblingGroup] = []
        self._groups_by_name: dict[str, SiblingGroup] = {}
        self._mac_counts: Counter[str] = Counter()
        self._batch_norm_ranges: dict[str, tuple[float, float]] = {}
        self.batch_count = self._sample_count = 0
        # Within one batch:
        self._called_names: set[str] = set()
        self._latest_inputs: dict[SiblingGroup, tuple[weakref.ref[Tensor], int]] = {}

    def collect_stats(self, data: CalibrationData | None) -> CalibrationStats:
        """Return the statistics of batches, of act_scales, or of no data if no plan needs any."""
        if data is None:
            self._reject_missing_data()
            return CalibrationStats()
        if (act_scales := resolve_act_scales(data, self._prepared)) is not None:
            return convert_act_scales(act_scales, self._prepared)
        return self.observe_batches(data)  # type: ignore[arg-type]

    def _reject_missing_data(self) -> None:
        for plan in self._plans.values():
            if plan.needs_calibration:
                purpose = "static activations" if plan.scheme.is_static else "smoothing"
                raise DataError(
                    f"This qconfig needs calibration data, for {purpose}. Pass "
                    "calibration=[batch, ...], or use 'dynamic', which needs none."
                )

    def observe_batches(self, batches: Batches) -> CalibrationStats:
        model, first_batches = self._prepared.model, []
        with preserve_state(model), ExitStack() as hooks:
            self._masks = MaskTracker(model, hooks)
            BatchNormRangeTracker(model, self._plans.values(), self._batch_norm_ranges, hooks)
            for plan in self._plans.values():
                module, pre_hook = plan.layer.module, partial(self._observe_input, plan)
                hooks.enter_context(module.register_forward_pre_hook(pre_hook, with_kwargs=True))
                hook = partial(self._observe_output, plan)
                hooks.enter_context(module.register_forward_hook(hook))
            for index, batch in enumerate(iter_batches(batches, "Calibration")):
                self._run_batch(index, batch)
                if index < MAX_RETAINED_BATCH_COUNT:
                    first_batches.append(batch)
        return CalibrationStats(
            has_data=True,
            groups=tuple(group for group in self._groups if group.observer.row_count),
            layers=self._layer_stats,
            mac_counts=self._mac_counts,
            batch_norm_ranges=self._batch_norm_ranges,
            first_batches=tuple(first_batches),
            batch_count=self.batch_count,
            sample_count=self._sample_count,
        )

    def get_state(self) -> dict[str, Any]:
        """Between batches, return all statistics so far except the observers' sampled rows."""
        return {
            "groups": [(group.layer_names, group.observer.get_state()) for group in self._groups],
            "layers": {name: astuple(stats) for name, stats in self._layer_stats.items()},
            "mac_counts": dict(self._mac_counts),
            "batch_norm_ranges": self._batch_norm_ranges,
            "counts": (self.batch_count, self._sample_count),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """Before the first batch, continue from what `get_state` returned."""
        for names, observer_state in state["groups"]:
            group = self._create_group(self._plans[names[0]], observer_state["range"].device)
            group.observer.restore_state(observer_state)
            group.layer_names = list(names)
            self._groups_by_name |= dict.fromkeys(names, group)
        for name, values in pytree.tree_map_only(Tensor, Tensor.clone, state["layers"]).items():
            self._layer_stats[name] = LayerStats(*values)
        self._mac_counts.update(state["mac_counts"])
        self._batch_norm_ranges.update(state["batch_norm_ranges"])
        self.batch_count, self._sample_count = state["counts"]

    def _run_batch(self, index: int, batch: Batch) -> None:
        self._called_names.clear()
        self._latest_inputs.clear()
        with self._weight_reads if index == 0 else ExitStack():
            run_model(self._prepared.model, batch, index)
        for group in self._groups:
            if not group.observer.is_finite:
                raise DataError(
                    f"Calibration batch {index} put NaN or infinity into layer "
                    f"{group.layer_names[0]!r}. Remove those values from the data. If the data is "
                    "clean, the float model overflows: calibrate it in float32."
                )
        self.batch_count += 1
        self._sample_count += count_samples(batch)

    def _observe_input(
        self, plan: LayerPlan, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._weight_reads.is_inside_layer = True
        x, rank = (*args, *kwargs.values())[0], plan.geometry.spatial_rank
        if plan.layer.is_embedding or not isinstance(x, Tensor) or x.dim() <= rank:
            return
        if x.shape[-1 - rank] != plan.geometry.in_channels:
            return  # the layer itself raises a clearer error
        self._layer_stats[plan.name].is_spatial |= x.shape[x.dim() - rank :].numel() > 1
        group = self._groups_by_name.get(plan.name) or self._assign_group(plan, x)
        if plan.name in self._called_names:
            for name in group.layer_names:
                self._layer_stats[name].is_called_repeatedly = True
        self._called_names.add(plan.name)
        if not self._is_latest_input(group, x):
            self._latest_inputs[group] = weakref.ref(x), get_tensor_version(x)
            rows = to_rows(x, rank)
            token_mask = None if rank else self._masks.get_row_mask(x)
            group.observer.observe_rows(rows if token_mask is None else rows[:, token_mask])

    def _observe_output(
        self, plan: LayerPlan, _: nn.Module, args: tuple[Any, ...], output: Tensor
    ) -> None:
        self._weight_reads.is_inside_layer = False
        geometry, stats = plan.geometry, self._layer_stats[plan.name]
        n, k = geometry.matrix_shape
        if geometry.kind == "conv-transpose" and args:
            self._mac_counts[plan.name] += args[0].numel() // geometry.in_channels * n * k
        elif not plan.layer.is_embedding:
            self._mac_counts[plan.name] += output.numel() * k
        if plan.scheme.is_static and output.numel():
            mask = None if geometry.spatial_rank else self._masks.get_row_mask(output)
            values = output if mask is None else output.reshape(len(mask), -1)[mask]
            previous = values.new_zeros(2) if stats.output_range is None else stats.output_range
            current = torch.stack(values.aminmax()) if len(values) else previous
            stats.output_range = torch.stack(torch.cat([previous, current]).aminmax()).float()

    def _is_latest_input(self, group: SiblingGroup, x: Tensor) -> bool:
        latest = self._latest_inputs.get(group)
        return latest is not None and latest[0]() is x and latest[1] == get_tensor_version(x)

    def _assign_group(self, plan: LayerPlan, x: Tensor) -> SiblingGroup:
        for group in self._groups:
            first_plan = self._plans[group.layer_names[0]]
            if self._is_latest_input(group, x) and first_plan.input_settings == plan.input_settings:
                break
        else:
            group = self._create_group(plan, x.device)
        group.layer_names.append(plan.name)
        self._groups_by_name[plan.name] = group
        return group

    def _create_group(self, plan: LayerPlan, device: torch.device) -> SiblingGroup:
        row_store = self._create_row_store(plan, device)
        histogram = _create_histogram_observer(plan)
        observer = Observer(plan.geometry.in_channels, device, histogram, row_store)
        self._groups.append(SiblingGroup(observer))
        return self._groups[-1]

    def _create_row_store(self, plan: LayerPlan, device: torch.device) -> RowStore:
        return allocate_row_store(plan.geometry.in_channels, device)
