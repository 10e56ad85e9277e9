"""wb.tune: a mixed-precision search that keeps layers in float to meet an accuracy target."""

import itertools
import math
from dataclasses import dataclass

from torch import nn

from workbench.analysis.compare import Metric
from workbench.analysis.plots import charts
from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result, Row
from workbench.analysis.summary import count_model_bytes
from workbench.core.batches import Batches, iter_batches
from workbench.core.errors import QConfigError
from workbench.core.modules import get_model_device, use_default_tensor_modes
from workbench.engines.registry import choose_engine
from workbench.quantization.pipeline import QuantizationPipeline
from workbench.quantization.qconfig import QConfig, create_float_overrides, resolve_qconfig
from workbench.quantization.sensitivity import SensitivityRanking

DEFAULT_MIN_SQNR_DB = 30.0
MARGIN_DB = 1.5  # for new data, of which the few held-out batches are only a sample
MAX_BATCH_COUNT = 512
MAX_HOLDOUT_BATCH_COUNT = 8
RANKING_PASS_COUNT = 60


@dataclass(frozen=True)
class Trial:
    """The accuracy with one set of layers in float."""

    float_layers: tuple[str, ...]
    int8_share: float  # the fraction of the multiply-accumulate operations that are in int8
    sqnr_db: float
    metric: float | None


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    """The tuned qconfig, the model quantized with it, and the trials of the search."""

    qconfig: QConfig
    model: nn.Module
    trials: tuple[Trial, ...]  # by ascending number of float layers
    chosen: Trial
    float_metric: float | None

    def headline(self) -> str:
        trial = self.chosen
        text = (
            f"With {len(trial.float_layers)} layers in float and {trial.int8_share:.0%} of the "
            f"multiply-adds in int8, the output is {trial.sqnr_db:.1f} dB from float, "
            f"at {count_model_bytes(self.model) / 1e6:.3g} MB."
        )
        if trial.metric is None:
            return text
        return f"{text} Your metric goes from {self.float_metric:.4g} to {trial.metric:.4g}."

    def table(self) -> list[Row]:
        return [
            {
                "layers in float": len(trial.float_layers),
                "int8 multiply-adds %": 100 * trial.int8_share,
                "SQNR (dB)": trial.sqnr_db,
                "metric": trial.metric,
                "": "chosen" if trial is self.chosen else "",
            }
            for trial in self.trials
        ]

    def plot(self) -> Plot:
        scores = [trial.sqnr_db if trial.metric is None else trial.metric for trial in self.trials]
        label = "SQNR in dB" if self.float_metric is None else "your metric"
        int8_fractions = [trial.int8_share for trial in self.trials]
        return charts.plot_trade_off(int8_fractions, scores, self.trials.index(self.chosen), label)


def tune(
    model: nn.Module,
    calibration: Batches,
    *,
    min_sqnr_db: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    qconfig: str | QConfig = "auto",
    engine: str = "auto",
) -> Tuning:
    """Meet an accuracy target by keeping in float the layers that cost least time and size.

    Args:
        model: The float model, which is not changed.
        calibration: An iterable of batches, of which up to 512 are read. Without `metric`, a
            quarter of them, at most 8, are held out during the search.
        min_sqnr_db: The SQNR that the output must reach. The default is 30 if there is no
            `metric`. The search adds a margin of 1.5 dB, or 3 dB if no batch is held out.
        metric: A function that takes a model and returns a score for which higher is better. It
            requires `max_drop`.
        max_drop: The largest allowed decrease of `metric` from the float model's score.
        qconfig: The `wb.QConfig` or preset name to start from.
        engine: A name from `wb.engines()`, or "auto" for the fastest on the model's device.

    Returns:
        A result with `headline()`, `table()` and `plot()`. `.model` is the quantized model, and
        `.qconfig` reproduces it with `wb.quantize`.
    """
    if (metric is None) != (max_drop is None) or (max_drop or 0) < 0:
        raise QConfigError(
            "Give metric and max_drop together, as in metric=accuracy, max_drop=0.01."
        )
    if min_sqnr_db is None and metric is None:
        min_sqnr_db = DEFAULT_MIN_SQNR_DB
    # The first `replace` only validates `min_sqnr_db`.
    config = resolve_qconfig(qconfig).replace(min_sqnr_db=min_sqnr_db).replace(min_sqnr_db=None)
    chosen_engine = choose_engine(engine, get_model_device(model))
    batches = list(itertools.islice(iter_batches(calibration, "Tuning"), MAX_BATCH_COUNT))
    # `metric` has separate data, and must evaluate exactly the layers that are returned.
    holdout_count = 0 if metric else min(len(batches) // 4, MAX_HOLDOUT_BATCH_COUNT)

    with use_default_tensor_modes():
        calibration_batches = batches[: len(batches) - holdout_count]
        pipeline = QuantizationPipeline(model, config, calibration_batches, chosen_engine)
        mac_counts = pipeline.stats.mac_counts
        evaluator = pipeline.create_evaluator(
            batches[-(holdout_count or MAX_HOLDOUT_BATCH_COUNT) :]
        )
        ranking = SensitivityRanking(
            evaluator, pipeline.groups, pipeline.stats, RANKING_PASS_COUNT, includes_size_cost=True
        )
        float_metric = float(metric(evaluator.get_mixed_model(()))) if metric else None
        margin_db = MARGIN_DB * (1 if holdout_count else 2)
        target_db = -math.inf if min_sqnr_db is None else min_sqnr_db + margin_db

        trials: dict[int, Trial] = {}

        def run_trial(float_unit_count: int) -> Trial:
            if float_unit_count not in trials:
                int8_names = ranking.get_remaining_names(float_unit_count)
                float_names = tuple(ranking.get_worst_names(float_unit_count))
                score = float(metric(evaluator.get_mixed_model(int8_names))) if metric else None
                int8_mac_count = sum(mac_counts[name] for name in int8_names)
                int8_fraction = int8_mac_count / (mac_counts.total() or 1)
                sqnr_db = evaluator.measure_sqnr_db(int8_names)
                trials[float_unit_count] = Trial(float_names, int8_fraction, sqnr_db, score)
            return trials[float_unit_count]

        def is_target_met(float_unit_count: int) -> bool:
            trial = run_trial(float_unit_count)
            metric_drop = (float_metric or 0) - (trial.metric or 0)
            return trial.sqnr_db >= target_db and metric_drop <= (max_drop or 0)

        chosen_trial = run_trial(
            0 if is_target_met(0) else ranking.find_min_unit_count(is_target_met, 1)
        )
        config = pipeline.qconfig.with_overrides(create_float_overrides(chosen_trial.float_layers))
        quantized = QuantizationPipeline(model, config, batches, chosen_engine).build_model()
    sorted_trials = tuple(trials[count] for count in sorted(trials))
    return Tuning(config, quantized, sorted_trials, chosen_trial, float_metric)
