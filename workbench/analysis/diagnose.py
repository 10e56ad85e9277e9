"""wb.diagnose: reports a cause of error only if its fix measurably improves the SQNR."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter

from torch import Tensor, nn

from workbench.analysis import bottlenecks, saturation_stats
from workbench.analysis.compare import compare
from workbench.analysis.findings import Diagnosis, Finding, Recipe
from workbench.analysis.profile import profile
from workbench.analysis.ranges import ranges
from workbench.core.batches import Batch, Batches, count_samples, iter_batches
from workbench.core.errors import ModelError, WorkbenchWarning
from workbench.core.modules import unwrap_compiled, use_default_tensor_modes
from workbench.core.torch_internals import pytree
from workbench.engines.registry import get_best_engine
from workbench.engines.torch_ao.models import find_quantized_layers
from workbench.layers.base import Int8Layer
from workbench.quantization.pipeline import QuantizationPipeline
from workbench.quantization.qconfig import QConfig
from workbench.quantization.record import RECORD_ATTRIBUTE, QuantizationRecord
from workbench.quantization.sensitivity import ErrorEvaluator, SensitivityRanking

MAX_BATCH_COUNT = 16
MIN_GAIN_DB = 3.0  # that recalibration or smoothing must give to be reported
MIN_REPLACEMENT_GAIN_DB = 6.0  # that `auto` must give, since the user has chosen another qconfig
HIGH_SQNR_DB = 40.0  # at or above this, neither recalibration nor smoothing is suggested
TARGET_SQNR_DB = 30.0  # below this, a few layers that cost 6 dB are worth keeping in float
LOW_SQNR_DB = 20.0  # below this, the error is a finding even if it has no single cause
MAX_REPORTED_DB = 150.0  # replaces an infinite SQNR
REPLACEMENT_PROBLEMS = {
    "qconfig": "The default qconfig is much more accurate for this model.",
    "low accuracy": "The output is far from float, and no single cause explains that.",
}
MIN_CALIBRATION_SAMPLE_COUNT = 32
MIN_CLIPPED_FRACTION = 1e-3  # of a layer's quantized inputs, for it to count as clipping


def _split_batches(batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """Return one half of the data for calibrating trial models, and one for evaluation."""
    if len(batches) > 1:
        return batches[::2], batches[1::2]
    (batch,), sample_count = batches, count_samples(batches[0])
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    tensors = [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, Tensor)]
    if sample_count < 2 or any(tensor.shape[:1] != (sample_count,) for tensor in tensors):
        return batches, batches
    even_rows, odd_rows = (
        pytree.tree_map_only(Tensor, itemgetter(slice(start, None, 2)), batch) for start in (0, 1)
    )
    return [even_rows], [odd_rows]


class _AccuracyAnalyzer:
    """Applies the fixes cumulatively, so that no cause is counted twice."""

    def __init__(self, model: nn.Module, quantized: nn.Module, batches: list[Batch]) -> None:
        self._model = model
        self._calibration_batches, self._evaluation_batches = _split_batches(batches)
        self._record: QuantizationRecord | None = getattr(
            unwrap_compiled(quantized), RECORD_ATTRIBUTE, None
        )
        self._stats = saturation_stats.collect_saturation_stats(model, quantized, batches)
        self.sqnr_db = compare(model, quantized, self._evaluation_batches).sqnr_db
        if self._record:
            self.recipe = Recipe(self._record.qconfig, "wb.summary(q).qconfig")
        else:  # the QConfig that is closest to what torch.ao did
            is_static = bool(self._stats.clipped_fractions)
            config = (
                QConfig(activations="static")
                if is_static
                else QConfig(activation_granularity="tensor")
            )
            self.recipe = Recipe(config, f"wb.{config!r}")

    def _create_pipeline(self, config: QConfig) -> QuantizationPipeline:
        engine = get_best_engine()
        return QuantizationPipeline(self._model, config, self._calibration_batches, engine)

    def _evaluate_qconfig(
        self, config: QConfig
    ) -> tuple[QuantizationPipeline, ErrorEvaluator, float]:
        pipeline = self._create_pipeline(config)
        evaluator = pipeline.create_evaluator(self._evaluation_batches)
        return pipeline, evaluator, evaluator.measure_sqnr_db(pipeline.int8_layers)

    def collect_findings(self) -> list[Finding]:
        findings = list(self._iter_causes())
        if self.sqnr_db + sum(finding.gain_db for finding in findings) < LOW_SQNR_DB:
            source = f"wb.QConfig.preset('auto', min_sqnr_db={TARGET_SQNR_DB})"
            recipe = Recipe(QConfig.preset("auto", min_sqnr_db=TARGET_SQNR_DB), source)
            findings.append(self._evaluate_replacement(recipe, self.sqnr_db, "low accuracy"))
        return findings

    def _iter_causes(self) -> Iterator[Finding]:
        # Layers that `min_sqnr_db` kept in float stay in float. Otherwise their error would be
        # attributed to recalibration.
        layer_records = self._record.layers if self._record else ()
        float_names = [layer.name for layer in layer_records if "falls below" in layer.note]
        config = self.recipe.keep_layers_in_float(float_names).qconfig
        pipeline, evaluator, best_db = self._evaluate_qconfig(config)
        if self._stats.overflow_count:
            yield self._create_saturation_finding(best_db - self.sqnr_db)
        # An engine that does not saturate explains the gain, unless inputs are also being clipped.
        is_clipping = max(self._stats.clipped_fractions.values(), default=0) >= MIN_CLIPPED_FRACTION
        is_only_saturating = self._stats.local_overflow_count and not is_clipping
        has_recalibration_gain = best_db - self.sqnr_db >= MIN_GAIN_DB and not is_only_saturating
        if (
            has_recalibration_gain
            and self.sqnr_db < HIGH_SQNR_DB
            and (finding := self._create_calibration_finding(best_db))
        ):
            yield finding
        if config.alpha is None and config.activations != "float" and best_db < HIGH_SQNR_DB:
            changes = {"alpha": "auto"} | (
                {"observer": "mse"} if config.observer == "histogram" else {}
            )
            smoothed_pipeline, smoothed_evaluator, smoothed_db = self._evaluate_qconfig(
                config.replace(**changes)
            )
            if smoothed_db - best_db >= MIN_GAIN_DB:
                yield self._create_outlier_finding(changes, best_db, smoothed_db)
                pipeline, evaluator, best_db = smoothed_pipeline, smoothed_evaluator, smoothed_db
        if best_db < TARGET_SQNR_DB and (
            finding := self._find_sensitive_layers(pipeline, evaluator, best_db)
        ):
            yield finding
            best_db += finding.gain_db
        if best_db < TARGET_SQNR_DB and config.activations != "auto":
            recipe = Recipe(QConfig.preset("auto"), "'auto'")
            finding = self._evaluate_replacement(recipe, best_db, "qconfig")
            if finding.gain_db >= MIN_REPLACEMENT_GAIN_DB:
                yield finding

    def _evaluate_replacement(self, recipe: Recipe, baseline_db: float, kind: str) -> Finding:
        """Measure the gain from using the qconfig of `recipe` instead of the model's."""
        pipeline = self._create_pipeline(recipe.qconfig)
        pipeline.enforce_min_sqnr()
        evaluator = pipeline.create_evaluator(self._evaluation_batches)
        fixed_db = min(evaluator.measure_sqnr_db(pipeline.int8_layers), MAX_REPORTED_DB)
        float_layer_count = len(pipeline.plans) - len(pipeline.int8_layers)
        evidence = (
            f"With {recipe.source} and {float_layer_count} layers in float, the output "
            f"goes from {baseline_db:.1f} to {fixed_db:.1f} dB."
        )
        return Finding(kind, REPLACEMENT_PROBLEMS[kind], evidence, recipe, fixed_db - baseline_db)

    def _create_saturation_finding(self, gain_db: float) -> Finding:
        stats = self._stats
        problem = f"The qconfig does not suit {stats.engine_name}: "
        evidence = (
            f"{stats.overflow_count:,} of {stats.pair_count:,} sampled pairs of products overflow "
            f"the int16 accumulators of {stats.engine_name}"
        )
        if stats.local_overflow_count:
            problem += "its sums saturate."
            evidence += f". Quantized again for an exact engine, the output gains {gain_db:.1f} dB."
        else:
            problem += "on other CPUs its sums saturate."
            evidence += " on any x86 CPU without VNNI. This one adds them exactly."
            gain_db = 0
        return Finding("saturation", problem, evidence, self.recipe, gain_db)

    def _create_calibration_finding(self, recalibrated_db: float) -> Finding | None:
        name, fraction = max(
            self._stats.clipped_fractions.items(), key=itemgetter(1), default=("", 0)
        )
        sample_count = self._record.calibration_sample_count if self._record else None
        if sample_count is None and fraction < MIN_CLIPPED_FRACTION:
            return None
        evidence = (
            "Calibrating on half of these inputs takes the other half "
            f"from {self.sqnr_db:.1f} to {recalibrated_db:.1f} dB."
        )
        if fraction >= MIN_CLIPPED_FRACTION:
            evidence = (
                f"{fraction:.1%} of the input of {name!r} is at the end of its range. {evidence}"
            )
        if sample_count is None:
            kind = "calibration"
            problem = "The calibration data was too little, or unlike these inputs."
        elif sample_count < MIN_CALIBRATION_SAMPLE_COUNT and sample_count < sum(
            map(count_samples, self._calibration_batches)
        ):
            kind, problem = "little calibration", f"Calibration saw only {sample_count} samples."
        else:
            kind, problem = "unlike calibration", "The calibration data is unlike these inputs."
        recipe = replace(self.recipe, data="inputs")
        return Finding(kind, problem, evidence, recipe, recalibrated_db - self.sqnr_db)

    def _create_outlier_finding(
        self, changes: dict[str, str], baseline_db: float, smoothed_db: float
    ) -> Finding:
        worst_range = ranges(self._model, self._calibration_batches, self.recipe.qconfig).worst
        assert worst_range is not None
        evidence = (
            f"At {worst_range.names[0]!r}, channel {worst_range.absmax.argmax()} is "
            f"{worst_range.outlier_ratio:.0f} times as wide as the median one. Smoothing takes the "
            f"output from {baseline_db:.1f} to {smoothed_db:.1f} dB."
        )
        problem = "Outlier channels leave the others few quantization levels."
        recipe = self.recipe.replace_options(changes)
        return Finding("outliers", problem, evidence, recipe, smoothed_db - baseline_db)

    def _find_sensitive_layers(
        self, pipeline: QuantizationPipeline, evaluator: ErrorEvaluator, baseline_db: float
    ) -> Finding | None:
        ranking = SensitivityRanking(evaluator, pipeline.groups, pipeline.stats, pass_count=20)
        max_unit_count = min(max(1, len(ranking.units) // 10), len(ranking.units) - 1)
        for unit_count in range(1, max_unit_count + 1):
            fixed_db = evaluator.measure_sqnr_db(ranking.get_remaining_names(unit_count))
            if (gain_db := fixed_db - baseline_db) >= 2 * MIN_GAIN_DB:
                names = tuple(ranking.get_worst_names(unit_count))
                evidence = (
                    f"With {', '.join(map(repr, names))} in float, "
                    f"the output goes from {baseline_db:.1f} to {fixed_db:.1f} dB."
                )
                problem = "A few layers cause most of the error."
                recipe = self.recipe.keep_layers_in_float(names)
                return Finding("sensitive layers", problem, evidence, recipe, gain_db)
        return None


def diagnose(model: nn.Module, quantized: nn.Module, inputs: Batches) -> Diagnosis:
    """Find why a quantized model is inaccurate or slow, and suggest a fix for each cause.

    It checks for accumulator saturation, poor calibration, outlier channels, sensitive layers, an
    unsuitable qconfig, int8 ops that are slower than float, and time spent outside the layers.

    Args:
        model: The float model.
        quantized: Its quantized version, from this package or from torch.ao.
        inputs: An iterable of batches, other than the calibration data. Up to 16 are read. Each
            fix is calibrated on half of them and evaluated on the other half.

    Returns:
        A result with `headline()`, `table()` and `plot()`. `.findings` is ranked by severity, with
        accuracy before speed. Each has a `.problem`, its `.evidence`, and a line of Python, `.fix`.
    """
    if not (
        hasattr(unwrap_compiled(quantized), RECORD_ATTRIBUTE) or find_quantized_layers(quantized)
    ):
        raise ModelError(
            "The second model is not quantized. Pass the float model, then its quantized one."
        )
    batches = list(itertools.islice(iter_batches(inputs, "Diagnosis"), MAX_BATCH_COUNT))
    with use_default_tensor_modes(), warnings.catch_warnings():
        warnings.simplefilter("ignore", WorkbenchWarning)  # they concern discarded trial models
        analyzer = _AccuracyAnalyzer(model, quantized, batches)
        findings = sorted(analyzer.collect_findings(), key=lambda finding: -finding.gain_db)
        model_profile = profile(model, unwrap_compiled(quantized), batches)
    engine_names = {
        layer.engine.name for layer in quantized.modules() if isinstance(layer, Int8Layer)
    }
    speed_findings = bottlenecks.find_bottlenecks(model_profile, analyzer.recipe, engine_names)
    findings += sorted(speed_findings, key=lambda finding: -finding.time_share)
    return Diagnosis(tuple(findings), analyzer.sqnr_db)
