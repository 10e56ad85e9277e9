"""wb.ranges: each layer's input ranges, and the smoothing that a qconfig selects for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.plots import charts
from workbench.analysis.plots.charts import Values
from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result, Row
from workbench.core.batches import Batches
from workbench.core.metrics import to_decibels
from workbench.core.modules import use_default_tensor_modes
from workbench.core.progress import track_progress
from workbench.engines.layer_params import Scheme, compute_input_qparams
from workbench.quantization.calibration import Calibrator
from workbench.quantization.groups import get_observed_groups
from workbench.quantization.prepared_model import PreparedModel
from workbench.quantization.qconfig import QConfig, resolve_qconfig
from workbench.quantization.smoothing import AlphaSearch, choose_smoothing, compute_input_multiplier

HISTOGRAM_BIN_COUNT = 256


@dataclass(frozen=True, eq=False)
class InputRange:
    """The per-channel statistics of one input, which the sibling layers in `names` share."""

    names: tuple[str, ...]
    min_values: Values
    max_values: Values
    weights: Values  # the weights' absmax for each input channel
    input_multiplier: Values  # the reciprocal of SmoothQuant's scale
    alpha: float | None
    histogram: Values  # of a sample of the values, in equal bins from the minimum to the maximum
    error_db: Mapping[float | None, float]  # the layers' SQNR at each alpha; None is no smoothing
    by_rms: bool  # whether `input_multiplier` comes from each channel's RMS instead of its absmax

    @property
    def label(self) -> str:
        first_name, *sibling_names = self.names
        suffixes = (name.rpartition(".")[2] for name in sibling_names[:3])
        return ", ".join([first_name or "(model)", *suffixes])

    @property
    def absmax(self) -> Values:
        """The largest absolute value of each channel."""
        return np.maximum(-self.min_values, self.max_values)

    @property
    def outlier_ratio(self) -> float:
        """The largest channel absmax divided by the median of the nonzero ones."""
        nonzero_absmax = self.absmax[self.absmax > 0]
        if not len(nonzero_absmax):
            return 1.0
        return float(nonzero_absmax.max() / np.median(nonzero_absmax))

    def plot(self, alpha: float | None = None) -> Plot:
        """Plot the channels before and after smoothing, and the SQNR against alpha.

        Args:
            alpha: The smoothing strength, from 0 to 1. The default is what the qconfig selected.

        Returns:
            A matplotlib figure.
        """
        multiplier = self.input_multiplier
        if alpha is None:
            alpha = self.alpha
        else:
            multiplier = compute_input_multiplier(
                torch.tensor(self.absmax), torch.tensor(self.weights), alpha
            ).numpy()
        return charts.plot_smoothing(self.absmax, self.weights, multiplier, self.error_db, alpha)

    def plot_clipping(self, share: float = 1.0) -> Plot:
        """Plot the histogram and the channel ranges with a clipping threshold.

        Args:
            share: The threshold, as a fraction of the largest absolute value.

        Returns:
            A matplotlib figure, titled with the clipped fraction and the estimated SQNR.
        """
        edges = np.linspace(self.min_values.min(), self.max_values.max(), len(self.histogram) + 1)
        threshold = share * float(self.absmax.max())
        centers = torch.tensor(edges[1:] + edges[:-1]) / 2
        min_value, max_value = torch.tensor([edges[0], edges[-1]]).clamp(-threshold, threshold)
        qparams = compute_input_qparams(min_value, max_value, Scheme())
        excess = (centers.abs() - threshold).clamp(min=0).numpy()
        noise = np.where(excess > 0, excess**2, float(qparams.scale) ** 2 / 12) @ self.histogram
        sqnr_db = to_decibels(float(centers.numpy() ** 2 @ self.histogram), float(noise))
        clipped_fraction = (excess > 0) @ self.histogram / self.histogram.sum()
        title = f"{clipped_fraction:.2%} clipped; {sqnr_db:.0f} dB with one static scale"
        return charts.plot_clipping(
            title, edges, self.histogram, self.min_values, self.max_values, threshold
        )


@dataclass(frozen=True, repr=False)
class Ranges(Result):
    """The range of each calibrated input. Index it by layer name."""

    inputs: tuple[InputRange, ...]

    def __getitem__(self, layer: str) -> InputRange:
        for input_range in self.inputs:
            if layer in input_range.names:
                return input_range
        raise KeyError(f"No calibrated layer is named {layer!r}. The table lists those that are.")

    @property
    def worst(self) -> InputRange | None:
        """The input with the largest `outlier_ratio`."""
        return max(self.inputs, key=lambda input_range: input_range.outlier_ratio, default=None)

    def headline(self) -> str:
        if (worst_range := self.worst) is None:
            return "The data reached no layer whose input can be quantized."
        return (
            f"The largest outlier is at {worst_range.label}, whose widest channel is "
            f"{worst_range.outlier_ratio:.1f} times its median one."
        )

    def table(self) -> list[Row]:
        return [
            {
                "layer": input_range.label,
                "min": float(input_range.min_values.min()),
                "max": float(input_range.max_values.max()),
                "widest / median channel": input_range.outlier_ratio,
                "alpha": input_range.alpha,
            }
            for input_range in self.inputs
        ]

    def plot(self, layer: str | None = None) -> Plot:
        """Plot an overview of all layers, or one layer's channels and smoothing scales.

        Args:
            layer: A layer name, or None for the overview.

        Returns:
            A matplotlib figure.
        """
        if layer is not None:
            return self[layer].plot()
        return charts.plot_layer_ranges(
            [entry.label for entry in self.inputs],
            np.array([np.median(entry.absmax) for entry in self.inputs]),
            np.array([entry.absmax.max() for entry in self.inputs]),
            np.array([(entry.absmax * entry.input_multiplier).max() for entry in self.inputs]),
        )


def _to_read_only_array(values: Tensor) -> Values:
    array = values.numpy(force=True)
    array.flags.writeable = False
    return array


def ranges(model: nn.Module, calibration: Batches, qconfig: str | QConfig = "auto") -> Ranges:
    """Measure the range of each layer's input channels, and the effect of smoothing on them.

    Args:
        model: The float model.
        calibration: An iterable of batches, as for `wb.quantize`.
        qconfig: A `wb.QConfig` or a preset name. It selects the layers and their smoothing.

    Returns:
        A result with `headline()`, `table()` and `plot()`. Index it by layer name for that input's
        channel ranges, histogram, smoothing multiplier and SQNR at each alpha.
    """
    input_ranges = []
    with use_default_tensor_modes():
        prepared = PreparedModel(model, resolve_qconfig(qconfig), share_weights=True)
        stats = Calibrator(prepared).observe_batches(calibration)
        groups = get_observed_groups(prepared.plan_layers(stats), stats)
        for group in track_progress(groups, "Smoothing"):
            observer = group.observer
            assert observer is not None
            search = AlphaSearch(group.plans, observer)
            sqnr_db_by_alpha = {
                alpha: to_decibels(len(group.plans), error)
                for alpha, error in search.errors_by_alpha.items()
            }
            smoothing = choose_smoothing(group.plans, observer, search)
            value_range = float(observer.min_values.min()), float(observer.max_values.max())
            rows = observer.get_sampled_rows().clamp_(*value_range)
            input_ranges.append(
                InputRange(
                    tuple(group.names),
                    _to_read_only_array(observer.min_values),
                    _to_read_only_array(observer.max_values),
                    _to_read_only_array(search.weight_absmax),
                    _to_read_only_array(smoothing.multiplier),
                    smoothing.alpha,
                    _to_read_only_array(rows.histc(HISTOGRAM_BIN_COUNT, *value_range)),
                    MappingProxyType(sqnr_db_by_alpha),
                    smoothing.by_rms,
                )
            )
    return Ranges(tuple(input_ranges))
