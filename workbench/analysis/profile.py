"""wb.profile: the time of each layer and op in float and in int8, from torch.profiler."""

import os
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.autograd import DeviceType

from workbench.analysis.pairing import ModelPair
from workbench.analysis.plots import charts
from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result, Row
from workbench.core.batches import (
    Batch,
    Batches,
    copy_batch,
    iter_batches,
    run_model,
    unpack_arguments,
    use_eval_mode,
)
from workbench.core.modules import unwrap_compiled
from workbench.core.progress import track_progress
from workbench.engines.torch_ao.models import find_quantized_layers
from workbench.layers import catalog
from workbench.layers.base import Int8Layer

PASS_COUNT = 5
LAYER_EVENT_PREFIX = "layer:"
NO_LAYER = "\0"  # the layer name for ops outside all layers; no module can have this name
MAX_PLOTTED_OP_COUNT = 12


@dataclass(frozen=True)
class LayerTime:
    """The time of one layer in both models, and the kernel that ran in the quantized one."""

    float_ms: float
    int8_ms: float
    kernel: str
    fell_back: str  # the reason that it is not on a fast int8 kernel, or an empty string
    multiplies: bool  # whether it is a linear layer or convolution, and not an embedding


@dataclass(frozen=True, repr=False)
class Profile(Result):
    """Median milliseconds per call inside torch's ops. Python overhead is not counted."""

    float_ops: Mapping[str, float]
    int8_ops: Mapping[str, float]  # of the fused graph, if `quantized` was fused
    layers: Mapping[str, LayerTime]  # always of the unfused model
    float_outside: Mapping[str, float]  # the ops that run outside those layers
    int8_outside: Mapping[str, float]

    @property
    def float_ms(self) -> float:
        return sum(self.float_ops.values())

    @property
    def int8_ms(self) -> float:
        return sum(self.int8_ops.values())

    @property
    def _unfused_ms(self) -> float:
        layers_ms = sum(layer.int8_ms for layer in self.layers.values())
        return sum(self.int8_outside.values()) + layers_ms

    @property
    def outside_share(self) -> float:
        """The fraction of the unfused quantized model's time that is outside its layers."""
        return sum(self.int8_outside.values()) / (self._unfused_ms or 1)

    @property
    def max_speedup(self) -> float:
        """The speedup if every layer that fell back took zero time."""
        total_ms = self._unfused_ms
        fallback_ms = sum(layer.int8_ms for layer in self.layers.values() if layer.fell_back)
        return total_ms / (total_ms - fallback_ms) if total_ms > fallback_ms else float("inf")

    def headline(self) -> str:
        fallback_count = sum(bool(layer.fell_back) for layer in self.layers.values())
        fallback_text = (
            f"{fallback_count} of {len(self.layers)} layers fell back, so quantizing more could "
            f"gain at most {self.max_speedup:.2f} times."
        )
        return (
            f"Ops take {self.int8_ms:.3g} ms against {self.float_ms:.3g} ms in float. Unfused, "
            f"{self.outside_share:.0%} of the time is outside the layers. "
        ) + (
            fallback_text if fallback_count else "No layer fell back to float or to a slow kernel."
        )

    def op_table(self) -> list[Row]:
        """Tabulate the time by op instead of by layer.

        Returns:
            A row for each op, slowest first, with the keys "op", "float ms" and "int8 ms".
        """
        sorted_ops = (Counter(self.float_ops) + Counter(self.int8_ops)).most_common()
        return [
            {"op": op, "float ms": self.float_ops.get(op), "int8 ms": self.int8_ops.get(op)}
            for op, _ in sorted_ops
        ]

    def table(self) -> list[Row]:
        """Tabulate the time by layer.

        Returns:
            A row for each layer, then one for each op outside the layers.
        """
        rows = [
            (name, layer.float_ms, layer.int8_ms, layer.kernel, layer.fell_back)
            for name, layer in self.layers.items()
        ]
        outside_ops = (Counter(self.float_outside) + Counter(self.int8_outside)).most_common()
        rows += [
            ("(outside)", self.float_outside.get(op, 0.0), self.int8_outside.get(op, 0.0), op, "")
            for op, _ in outside_ops
        ]
        columns = "layer", "float ms", "int8 ms", "kernel", "fell back"
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def plot(self) -> Plot:
        rows = self.op_table()[:MAX_PLOTTED_OP_COUNT]
        series = {label: [row[f"{label} ms"] or 0 for row in rows] for label in ("float", "int8")}
        return charts.plot_paired_bars(
            [row["op"] for row in rows], series, "milliseconds a call", "op"
        )


def _register_profiler_hooks(name: str, layer: nn.Module) -> None:
    open_ranges: list[Any] = []

    def enter_range(*_: object) -> None:
        open_ranges.append(torch.profiler.record_function(LAYER_EVENT_PREFIX + name).__enter__())

    def exit_range(*_: object) -> None:
        open_ranges.pop().__exit__(None, None, None)

    layer.register_forward_pre_hook(enter_range)
    layer.register_forward_hook(exit_range)


def _is_op(event: Any) -> bool:
    return "::" in event.name and not event.name.startswith(("profiler::", LAYER_EVENT_PREFIX))


def _profile_forward_pass(model: nn.Module, batch: Batch) -> Counter[tuple[str, str]]:
    """Return milliseconds by layer name and op, for the top-level ops that Python calls."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each start and stop is logged to stderr
    args, kwargs = unpack_arguments(model, copy_batch(batch))
    with torch.no_grad(), torch.profiler.profile(acc_events=True) as profiler:
        model(*args, **kwargs)
    times: Counter[tuple[str, str]] = Counter()
    events = profiler.events() or ()
    # GPU kernels are events too, but their time is also attributed to the op that launched them.
    cpu_events = [event for event in events if event.device_type == DeviceType.CPU]
    is_cpu_only = len(cpu_events) == len(events)
    for event in cpu_events:
        layer_names, parent = [], event.cpu_parent
        while parent is not None and not _is_op(parent):
            if parent.name.startswith(LAYER_EVENT_PREFIX):
                layer_names.append(parent.name.removeprefix(LAYER_EVENT_PREFIX))
            parent = parent.cpu_parent
        if parent is None and _is_op(event):
            microseconds = event.cpu_time_total if is_cpu_only else event.device_time_total
            times[layer_names[0] if layer_names else NO_LAYER, event.name] += microseconds / 1e3
    return times


def _measure_op_times(model: nn.Module, batch: Batch, label: str) -> dict[tuple[str, str], float]:
    run_model(model, batch)
    passes = [
        _profile_forward_pass(model, batch)
        for _ in track_progress(range(PASS_COUNT), f"Profiling {label}")
    ]
    return {key: statistics.median(times[key] for times in passes) for key in passes[-1]}


def _sum_times_by_op(
    times: Mapping[tuple[str, str], float], layer_name: str | None = None
) -> Mapping[str, float]:
    ms_by_op: dict[str, float] = {}
    for (name, op), ms in times.items():
        if layer_name in (None, name):
            ms_by_op[op] = ms_by_op.get(op, 0) + ms
    return MappingProxyType(dict(sorted(ms_by_op.items(), key=lambda item: -item[1])))


def _get_fallback_reason(layer: nn.Module, is_torch_ao: bool, note: str) -> str:
    if not isinstance(layer, Int8Layer):
        return "" if is_torch_ao else note or "it stayed in float"
    if layer.engine.name == "reference":
        return "the reference engine computes it in plain torch"
    if layer.scheme.input_mode == "float" and layer.geometry.spatial_rank:
        return "a weight-only convolution computes in float"
    return ""


def _get_outermost_names(names: Iterable[str]) -> list[str]:
    """Drop each name that is nested in another. `names` is in `named_modules` order."""
    result: list[str] = []
    for name in names:
        if not result or not name.startswith(f"{result[-1]}." if result[-1] else ""):
            result.append(name)
    return result


def profile(model: nn.Module, quantized: nn.Module, inputs: Batches) -> Profile:
    """Measure the time of each layer and op in a float model and in its quantized version.

    Args:
        model: The float model.
        quantized: Its quantized version, from this package (fused or not) or from torch.ao.
        inputs: An iterable of batches, of which only the first is used.

    Returns:
        A result with `headline()`, `table()`, `op_table()` and `plot()`. `.layers` has each
        layer's time, its kernel and the reason for any fallback. `.outside_share` is the fraction
        of the time outside the layers, and `.max_speedup` bounds the gain from quantizing more.
    """
    batch, pair = next(iter_batches(inputs, "Profile")), ModelPair.from_models(model, quantized)
    float_modules = dict(pair.float_model.named_modules())
    int8_modules = dict(pair.quantized_model.named_modules())
    names = _get_outermost_names(
        name
        for name, layer in float_modules.items()
        if catalog.find_supported_base(layer) and name in int8_modules
    )
    for name in names:
        _register_profiler_hooks(name, float_modules[name])
        _register_profiler_hooks(name, int8_modules[name])
    float_times = _measure_op_times(pair.float_model, batch, "float")
    int8_times = unfused_times = _measure_op_times(pair.quantized_model, batch, "int8")
    if unwrap_compiled(quantized) is not quantized:
        with use_eval_mode(quantized):
            int8_times = _measure_op_times(quantized, batch, "the fused graph")

    notes = {entry.name: entry.note for entry in pair.record.layers} if pair.record else {}
    torch_ao_layers, layer_times = find_quantized_layers(pair.quantized_model), {}
    for name in names:
        if ms_by_op := _sum_times_by_op(unfused_times, name):
            layer = int8_modules[name]
            kernel = next(
                (op for op in ms_by_op if op.startswith("workbench")), next(iter(ms_by_op))
            )
            layer_times[name] = LayerTime(
                sum(_sum_times_by_op(float_times, name).values()),
                sum(ms_by_op.values()),
                f"{kernel} on {layer.engine.name}" if isinstance(layer, Int8Layer) else kernel,
                _get_fallback_reason(layer, name in torch_ao_layers, notes.get(name, "")),
                not isinstance(float_modules[name], nn.Embedding | nn.EmbeddingBag),
            )
    return Profile(
        _sum_times_by_op(float_times),
        _sum_times_by_op(int8_times),
        MappingProxyType(layer_times),
        _sum_times_by_op(float_times, NO_LAYER),
        _sum_times_by_op(unfused_times, NO_LAYER),
    )
