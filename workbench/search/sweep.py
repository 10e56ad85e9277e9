"""wb.sweep: a grid search over models, qconfigs and engines."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from workbench.analysis.benchmark import MODES, Benchmark
from workbench.analysis.compare import Metric
from workbench.analysis.plots import pareto
from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result, Row
from workbench.core.batches import Batches
from workbench.core.errors import EngineError, WorkbenchError
from workbench.core.progress import track_progress
from workbench.engines.registry import ENGINE_NAMES
from workbench.executors import Executor, open_executor
from workbench.executors.jobs import Job, format_error, split_engine
from workbench.executors.local import acquire_host_lock
from workbench.quantization.qconfig import QConfig, resolve_qconfig
from workbench.search.fingerprint import compute_fingerprint
from workbench.search.runs import get_runs_directory
from workbench.search.trials import TrialCache, TrialConfig, TrialMetrics
from workbench.search.workloads import WorkloadData, label_models, list_batches, load_workload


@dataclass(frozen=True)
class Trial:
    """One combination of model, qconfig and engine, with its metrics or its error."""

    model: str
    qconfig: str
    engine: str  # as requested, so it may be "auto"
    metrics: TrialMetrics | None = None
    error: str | None = None
    resumed: bool = False  # whether an earlier sweep measured it

    def row(self) -> Row:
        row: Row = {"model": self.model, "qconfig": self.qconfig, "engine": self.engine}
        if (metrics := self.metrics) is None:
            return row | {"error": self.error}
        return row | {
            "engine": metrics.engine,
            "machine": metrics.machine,
            "ms": metrics.ms,
            "speed-up": metrics.speedup,
            "MB": metrics.megabytes,
            "SQNR (dB)": metrics.sqnr_db,
            "KL": metrics.kl,
            "perplexity": metrics.perplexity,
            "float perplexity": metrics.float_perplexity,
            "metric": metrics.metric,
            "float metric": metrics.float_metric,
        }


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    """The trials of a sweep."""

    trials: tuple[Trial, ...]  # ordered by model, then qconfig, then engine

    def headline(self) -> str:
        results = [trial.metrics for trial in self.trials if trial.metrics]
        text = f"{len(results)} of {len(self.trials)} trials have results"
        if resumed_count := sum(trial.resumed for trial in self.trials):
            text += f", {resumed_count} of them from an earlier sweep"
        machines = dict.fromkeys(f" {metrics.machine}: {metrics.hardware}." for metrics in results)
        return f"{text}.{''.join(machines)}"

    def table(self) -> list[Row]:
        rows = [{"#": index} | trial.row() for index, trial in enumerate(self.trials, 1)]
        keys = dict.fromkeys(key for row in rows for key in row)
        columns = [key for key in keys if any(row.get(key) is not None for row in rows)]
        columns.sort(key=lambda key: key == "error")
        return [{key: row.get(key) for key in columns} for row in rows]

    def plot(self) -> Plot:
        results_by_model: dict[str, list[tuple[str, TrialMetrics]]] = {}
        for trial in self.trials:
            if trial.metrics:
                results_by_model.setdefault(trial.model, []).append((trial.qconfig, trial.metrics))
        return pareto.plot_pareto_fronts(
            [_create_panel(label, results) for label, results in results_by_model.items()]
        )


def _create_panel(model_label: str, results: Sequence[tuple[str, TrialMetrics]]) -> pareto.Panel:
    """Score by the caller's metric, or else KL divergence for a language model, or else SQNR."""
    first_metrics = results[0][1]
    field_name, score_label = "sqnr_db", "SQNR in dB"
    if first_metrics.metric is not None:
        field_name, score_label = "metric", "your metric"
    elif first_metrics.perplexity is not None:
        field_name, score_label = "kl", "KL divergence"
    points = [
        pareto.Point(
            metrics.ms,
            getattr(metrics, field_name),
            metrics.float_ms,
            qconfig_label,
            f"{metrics.engine}@{metrics.machine}",
        )
        for qconfig_label, metrics in results
    ]
    return pareto.Panel(model_label, score_label, field_name == "kl", points)


def _label_qconfigs(qconfigs: Any) -> dict[str, QConfig]:
    if not isinstance(qconfigs, Mapping):
        is_collection = isinstance(qconfigs, Iterable) and not isinstance(qconfigs, str)
        qconfigs = {str(config): config for config in (qconfigs if is_collection else [qconfigs])}
    return {str(label): resolve_qconfig(config) for label, config in qconfigs.items()}


def _resolve_engine_names(engines: str | Iterable[Any]) -> list[str]:
    requested = [engines] if isinstance(engines, str) else engines
    names = list(dict.fromkeys(str(getattr(engine, "name", engine)) for engine in requested))
    for name in names:
        if split_engine(name)[0] not in ("auto", *ENGINE_NAMES):
            raise EngineError(
                f"Unknown engine {name!r}. Use auto or one of {', '.join(ENGINE_NAMES)}, with "
                "@machine after it to choose one machine of a cluster."
            )
    return names


class _TrialScheduler:
    """Creates a job for each trial that is not cached, and converts job outcomes to trials."""

    def __init__(
        self,
        executor: Executor,
        cache: TrialCache,
        should_resume: bool,
        on_round: Callable[[Trial, Benchmark], None],
    ) -> None:
        self._executor, self._cache, self._should_resume = executor, cache, should_resume
        self._on_round = on_round
        self._finished_trials: deque[Trial] = deque()
        self._pending_jobs: dict[Job, tuple[Trial, str, TrialConfig]] = {}

    def create_jobs(
        self,
        model_label: str,
        model: Any,
        data: WorkloadData,
        metric: Metric | None,
        configs: Mapping[tuple[str, str], TrialConfig],
    ) -> Iterator[Job]:
        try:
            with acquire_host_lock():
                workload = load_workload(model, data, metric)
                fingerprint = compute_fingerprint(workload)
        except Exception as error:  # the other models can still be swept
            self._finished_trials += (
                Trial(model_label, *key, error=format_error(error)) for key in configs
            )
            return
        hosts = self._executor.get_hosts() if self._should_resume else []
        for key, config in configs.items():
            trial = Trial(model_label, *key)
            eligible_hosts = (host for host in hosts if host.supports_engine(config.engine))
            if metrics := self._cache.load_metrics(fingerprint, config, eligible_hosts):
                self._finished_trials.append(replace(trial, metrics=metrics, resumed=True))
            else:
                job = Job(config.engine, workload, config.run_trial, partial(self._on_round, trial))
                self._pending_jobs[job] = trial, fingerprint, config
                yield job

    def run_jobs(self, jobs: Iterable[Job]) -> Generator[Trial]:
        with closing(self._executor.run_jobs(jobs)) as outcomes:
            for outcome in outcomes:
                trial, fingerprint, config = self._pending_jobs.pop(outcome.job)
                metrics = None
                if outcome.host and outcome.error is None:
                    metrics = replace(outcome.value, machine=outcome.host.machine)
                    self._cache.save_metrics(fingerprint, config, outcome.host, metrics)
                self._finished_trials.append(replace(trial, metrics=metrics, error=outcome.error))
                while self._finished_trials:
                    yield self._finished_trials.popleft()
        yield from self._finished_trials


def sweep(
    models: Any,
    qconfigs: Any = "auto",
    engines: str | Iterable[Any] = "auto",
    *,
    calibration: Batches | None = None,
    inputs: Batches | None = None,
    metric: Metric | None = None,
    client: Any = None,
    folder: str | PathLike[str] | None = None,
    resume: bool = True,
    modes: Sequence[str] = ("eager", "fused"),
    threads: int | None = None,
    seconds: float = 2.0,
    allow_saturation: bool = False,
    on_trial: Callable[[Sweep], None] | None = None,
    on_round: Callable[[Trial, Benchmark], None] | None = None,
) -> Sweep:
    """Quantize, compare and benchmark every model with every qconfig on every engine.

    Args:
        models: One model, a list, or a mapping from labels. Each is a module, an example name, a
            hub name or a directory, or `(model, calibration, inputs)` to give it separate data.
        qconfigs: One `wb.QConfig` or preset name, a list, or a mapping from labels.
        engines: One engine name or a list. "cuda" runs on the GPU and the others on the CPU.
            "avx2@lab1" runs on that machine of a cluster, and "avx2" on any that supports it.
        calibration: Batches or texts to calibrate on. They are held in memory.
        inputs: Batches or texts to evaluate on. By default the last quarter of `calibration` is
            held out. With neither, the model's sample data is used.
        metric: A function that takes a model and returns a score for which higher is better. The
            plot shows it, or else KL divergence for a language model, or else SQNR.
        client: A `distributed.Client` or a Dask scheduler's address, or None to run locally.
            docs/cluster.md describes the setup.
        folder: The directory in which finished trials are saved. The default is `trials` in the
            directory of `wb.runs`.
        resume: Whether to reuse saved trials with the same model, data, options and hardware.
        modes: As for `wb.benchmark`. A trial reports its fastest mode.
        threads: One thread count. The default is torch's, or the core count on a Dask worker.
        seconds: The approximate benchmark time of each trial.
        allow_saturation: As for `wb.quantize`.
        on_trial: Called with the partial result after each trial.
        on_round: Called with a trial and its partial benchmark after each benchmark round.

    Returns:
        A result with `headline()`, `table()` and `plot()`. The table has a row for each of
        `.trials`, with its accuracy and latency, or its error if it failed.
    """
    engine_names, modes = _resolve_engine_names(engines), tuple(modes)
    configs = {
        (label, engine): TrialConfig(
            qconfig, engine, modes, threads, float(seconds), allow_saturation
        )
        for label, qconfig in _label_qconfigs(qconfigs).items()
        for engine in engine_names
    }
    models_by_label = label_models(models, (list_batches(calibration), list_batches(inputs)))
    if not models_by_label or not configs:
        raise WorkbenchError("A sweep needs at least one model, one qconfig and one engine.")
    is_valid_thread_count = threads is None or (type(threads) is int and threads > 0)
    if not modes or not set(modes) <= set(MODES) or not is_valid_thread_count:
        raise WorkbenchError(
            f"modes must be one or more of {list(MODES)}, and threads must be a positive integer. "
            f"Got modes={modes!r} and threads={threads!r}."
        )
    cache = TrialCache(
        get_runs_directory() / "trials" if folder is None else Path(folder).expanduser()
    )
    keys, trials_by_key = list(itertools.product(models_by_label, configs)), {}
    with open_executor(client) as executor:
        scheduler = _TrialScheduler(executor, cache, resume, on_round or (lambda *_: None))
        jobs = (
            job
            for label, (model, data) in models_by_label.items()
            for job in scheduler.create_jobs(label, model, data, metric, configs)
        )
        with closing(scheduler.run_jobs(jobs)) as trials:
            for trial in track_progress(trials, "Sweep", len(keys)):
                trials_by_key[trial.model, (trial.qconfig, trial.engine)] = trial
                if on_trial:
                    on_trial(
                        Sweep(tuple(trials_by_key[key] for key in keys if key in trials_by_key))
                    )
    return Sweep(tuple(trials_by_key[key] for key in keys))
