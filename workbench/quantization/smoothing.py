"""SmoothQuant moves range from a layer's input channels into its weights: x * m and w / m."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.core.metrics import compute_sqnr_db
from workbench.engines.layer_params import compute_dynamic_qparams, compute_input_qparams
from workbench.quantization.observers import Observer
from workbench.quantization.plan import LayerPlan, QuantizableLayer
from workbench.quantization.rounding import compute_minmax_qparams, fake_quantize_weights

ALPHAS = (0.25, 0.4, 0.5, 0.65, 0.8, 1.0)
ALPHA_WITHOUT_ROWS = 0.5  # SmoothQuant's default
RMS_ALPHA = 0.5  # minimizes the noise if inputs and weights have equal bit widths
TRIAL_ROW_COUNT = 1024  # fewer miss the rare tokens whose outliers decide the error
TRIAL_OUTPUT_COUNT = 128
MAX_ERROR_RATIO = 0.97  # smoothing must reduce the error to this fraction of the unsmoothed one
MAX_TOKEN_POWER_RATIO = 10  # a token's maximum weighted power, relative to the median


@dataclass(frozen=True)
class Smoothing:
    alpha: float | None  # None is off
    multiplier: Tensor
    by_rms: bool = False  # whether it comes from each channel's root mean square, not its absmax


def compute_weight_absmax(plans: Sequence[LayerPlan]) -> Tensor:
    """Return each input channel's largest weight magnitude across sibling layers."""
    matrices = (plan.geometry.split_by_channel(plan.layer.get_weight_matrix()) for plan in plans)
    return torch.stack([matrix.abs().amax(1).flatten() for matrix in matrices]).amax(0)


def _clamp_to_median(magnitudes: Tensor, median_fraction: float) -> Tensor:
    if not len(nonzero := magnitudes[magnitudes > 0]):
        return torch.ones_like(magnitudes)
    return magnitudes.clamp(min=median_fraction * nonzero.median())


def compute_input_multiplier(
    input_magnitudes: Tensor, weight_magnitudes: Tensor, alpha: float | None
) -> Tensor:
    """Return the reciprocal of SmoothQuant's scale, normalized to a median of 1."""
    if alpha is None:
        return torch.ones_like(input_magnitudes)
    # Clamp input_magnitudes to their median: a near-zero channel would get an unbounded multiplier.
    weight_factor = _clamp_to_median(weight_magnitudes, 0.1) ** (1 - alpha)
    multiplier = weight_factor / _clamp_to_median(input_magnitudes, 1) ** alpha
    return multiplier / multiplier.median()


def _subsample_rows(rows: Tensor, max_count: int) -> Tensor:
    return rows[:: -(-len(rows) // max_count)]


def _has_normalized_tokens(layer: QuantizableLayer) -> bool:
    """Exclude encoders, whose output retains the largest tokens: XLM-R would lose up to 9 dB."""
    return layer.is_in_language_model and not layer.geometry.spatial_rank


def _compute_token_weights(power: Tensor) -> Tensor:
    """Limit the influence of a language model's few tokens with thousands of times the power.

    The model normalizes each token, so those matter no more than the others.
    """
    max_power = MAX_TOKEN_POWER_RATIO * power.median()
    return (max_power / power).clamp(max=1) if max_power > 0 else torch.ones_like(power)


def _compute_rms_multiplier(plans: Sequence[LayerPlan], rows: Tensor) -> Tensor:
    """Smooth by RMS, since rounding noise is multiplied by a channel's RMS, not its absmax."""
    squares = rows.square()
    input_rms = (_compute_token_weights(squares.sum(1)) @ squares).sqrt()
    column_norms = [plan.layer.get_weight_matrix().norm(dim=0) for plan in plans]
    return compute_input_multiplier(input_rms, torch.stack(column_norms).norm(dim=0), RMS_ALPHA)


class _LayerTrial:
    """Some of one layer's outputs on held-out rows. A convolution's taps count as outputs."""

    def __init__(self, plan: LayerPlan, rows: Tensor) -> None:
        self._plan, self._matrix = plan, plan.layer.get_weight_matrix()
        if plan.geometry.groups == 1:
            output_count = max(TRIAL_OUTPUT_COUNT // plan.geometry.tap_count, 16)
            self._matrix = _subsample_rows(self._matrix, output_count).contiguous()
        self._reference_output = self._compute_output(rows, self._matrix)
        power = self._reference_output.square().sum((0, 2))
        is_weighted = _has_normalized_tokens(plan.layer)
        self._row_weights = _compute_token_weights(power) if is_weighted else torch.ones_like(power)
        self._signal_power = (self._row_weights @ power).clamp(min=1e-30)

    def _compute_output(self, rows: Tensor, matrix: Tensor) -> Tensor:
        weights = self._plan.geometry.split_by_channel(matrix)
        return rows.unflatten(1, (len(weights), -1)).transpose(0, 1) @ weights.mT

    def measure_relative_error(self, quantized_rows: Tensor, multiplier: Tensor) -> float:
        plan = self._plan
        matrix = plan.geometry.scale_inputs(self._matrix, 1 / multiplier)
        qparams = compute_minmax_qparams(matrix, plan.scheme, plan.config)
        quantized_matrix = fake_quantize_weights(matrix, qparams, plan.scheme)
        error = self._compute_output(quantized_rows, quantized_matrix) - self._reference_output
        return float(self._row_weights @ error.square().sum((0, 2)) / self._signal_power)


class AlphaSearch:
    """Fits a multiplier on the earlier half of the sampled rows, and scores it on the later."""

    def __init__(self, plans: Sequence[LayerPlan], observer: Observer) -> None:
        self._plans, self._observer = plans, observer
        self._all_rows = rows = observer.get_sampled_rows()
        self._fitting_rows = rows[: (len(rows) + 1) // 2]
        self._scoring_rows = _subsample_rows(rows[len(rows) // 2 :], TRIAL_ROW_COUNT)
        self._trials = [_LayerTrial(plan, self._scoring_rows) for plan in plans]
        self.weight_absmax = compute_weight_absmax(plans)
        absmax = self._fitting_rows.abs().amax(0)
        self.errors_by_alpha = {
            alpha: self._measure_error(compute_input_multiplier(absmax, self.weight_absmax, alpha))
            for alpha in (None, *ALPHAS)
        }

    def _fake_quantize_rows(self, multiplier: Tensor) -> Tensor:
        plan, observer, rows = self._plans[0], self._observer, self._scoring_rows * multiplier
        if plan.scheme.is_weight_only:
            return rows
        if plan.scheme.input_mode == "row" and not plan.geometry.spatial_rank:
            return compute_dynamic_qparams(rows, plan.scheme, 1).fake_quantize(rows)
        qparams = compute_input_qparams(*observer.get_range(multiplier), plan.scheme)
        return qparams.fake_quantize(rows)

    def _measure_error(self, multiplier: Tensor) -> float:
        rows = self._fake_quantize_rows(multiplier)
        error = sum(trial.measure_relative_error(rows, multiplier) for trial in self._trials)
        if self._plans[0].scheme.dynamic_fallback:
            # Fusion stores the input in this form, and a residual or a gate may read all channels.
            error += 10 ** (-compute_sqnr_db(self._scoring_rows, rows / multiplier) / 10)
        return error

    def choose_best_smoothing(self) -> Smoothing:
        plans = self._plans
        errors = self.errors_by_alpha | {None: MAX_ERROR_RATIO * self.errors_by_alpha[None]}
        alpha = min(errors, key=errors.__getitem__)
        if _has_normalized_tokens(plans[0].layer):
            rms_error = self._measure_error(_compute_rms_multiplier(plans, self._fitting_rows))
            if rms_error < errors[alpha]:
                multiplier = _compute_rms_multiplier(plans, self._all_rows)
                return Smoothing(RMS_ALPHA, multiplier, by_rms=True)
        absmax = self._observer.absmax
        return Smoothing(alpha, compute_input_multiplier(absmax, self.weight_absmax, alpha))


def choose_smoothing(
    plans: Sequence[LayerPlan], observer: Observer, search: AlphaSearch | None = None
) -> Smoothing:
    """Apply the siblings' `alpha` setting. Pass their `search` if it has been run already."""
    alpha = plans[0].config.alpha
    if alpha is None:
        return Smoothing(None, torch.ones_like(observer.absmax))
    if alpha == "auto":
        if observer.row_count:
            return (search or AlphaSearch(plans, observer)).choose_best_smoothing()
        alpha = ALPHA_WITHOUT_ROWS
    weight_absmax = compute_weight_absmax(plans)
    return Smoothing(alpha, compute_input_multiplier(observer.absmax, weight_absmax, alpha))
