"""Runs one trial of a sweep, and caches its metrics on disk."""

import json
import math
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from workbench.analysis.benchmark import benchmark
from workbench.analysis.compare import compare
from workbench.analysis.timing import use_thread_count
from workbench.core.errors import FormatError
from workbench.core.files import write_atomically
from workbench.core.modules import get_model_device
from workbench.core.serialization import Schema
from workbench.engines.registry import choose_engine
from workbench.executors.jobs import Host, ProgressCallback, split_engine
from workbench.quantization.qconfig import QConfig
from workbench.quantization.quantize import quantize
from workbench.search.fingerprint import compute_fingerprint
from workbench.search.workloads import Workload


@dataclass(frozen=True, kw_only=True)
class TrialMetrics:
    """The accuracy, latency and size that one trial measured."""

    engine: str  # the one that ran
    machine: str
    hardware: str
    ms: float  # the median of the fastest mode
    float_ms: float  # of the eager float model, interleaved with the quantized one
    megabytes: float
    sqnr_db: float
    kl: float | None
    perplexity: float | None
    float_perplexity: float | None
    metric: float | None
    float_metric: float | None

    @property
    def speedup(self) -> float:
        return self.float_ms / self.ms


TRIAL_METRICS_SCHEMA = Schema(
    TrialMetrics,
    {
        "engine": "engine",
        "machine": "machine",
        "hardware": "hardware",
        "ms": "ms",
        "float_ms": "float_ms",
        "megabytes": "megabytes",
        "sqnr_db": "sqnr_db",
        "kl": "kl",
        "perplexity": "perplexity",
        "float_perplexity": "float_perplexity",
        "metric": "metric",
        "float_metric": "float_metric",
    },
)


@dataclass(frozen=True)
class TrialConfig:
    qconfig: QConfig
    engine: str
    modes: tuple[str, ...]
    threads: int | None
    seconds: float
    allow_saturation: bool

    def run_trial(self, workload: Workload, on_round: ProgressCallback) -> TrialMetrics:
        """Quantize, compare and benchmark `workload`. The caller fills in `machine`."""
        requested_engine = split_engine(self.engine)[0]
        workload = workload.to_device("cuda" if requested_engine == "cuda" else "cpu")
        model, inputs = workload.model, workload.inputs
        with use_thread_count(self.threads or torch.get_num_threads()):
            engine = choose_engine(requested_engine, get_model_device(model)).name
            quantized = quantize(
                model,
                self.qconfig,
                calibration=workload.calibration,
                engine=engine,
                allow_saturation=self.allow_saturation,
            )
            comparison = compare(model, quantized, inputs, metric=workload.metric)
            timings = benchmark(
                model,
                quantized,
                inputs,
                modes=self.modes,
                peers=False,
                seconds=self.seconds,
                on_round=on_round,
            )
        float_perplexity, perplexity = comparison.perplexity or (None, None)
        float_metric, metric = comparison.metric or (None, None)
        return TrialMetrics(
            engine=engine,
            machine="",
            hardware=timings.hardware,
            ms=min(map(timings.median_ms, timings.quantized_names)),
            float_ms=timings.median_ms(next(iter(timings.samples_ms))),
            megabytes=comparison.int8_bytes / 1e6,
            sqnr_db=comparison.sqnr_db,
            kl=comparison.kl,
            float_perplexity=float_perplexity,
            perplexity=perplexity,
            float_metric=float_metric,
            metric=metric,
        )


class TrialCache:
    """One JSON file per finished trial, named by a hash of all that its metrics depend on."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()  # fails now, not after the first trial
        except OSError as error:
            raise FormatError(
                f"Trials cannot be saved in {directory}: {error.strerror}. "
                "Pass a writable directory as folder=."
            ) from error

    def _get_path(self, fingerprint: str, config: TrialConfig, host: Host) -> Path:
        # The key omits the machine name, which changes each time that a cluster is rented.
        key = fingerprint, repr(config), config.qconfig.to_json(), repr(replace(host, machine=""))
        return self._directory / f"{compute_fingerprint(key)}.json"

    def load_metrics(
        self, fingerprint: str, config: TrialConfig, hosts: Iterable[Host]
    ) -> TrialMetrics | None:
        for host in hosts:
            with suppress(OSError, ValueError, RecursionError):  # a corrupt file is a cache miss
                content = self._get_path(fingerprint, config, host).read_bytes()
                metrics = TRIAL_METRICS_SCHEMA.load(json.loads(content))
                if all(0 < ms < math.inf for ms in (metrics.ms, metrics.float_ms)):
                    return metrics
        return None

    def save_metrics(
        self, fingerprint: str, config: TrialConfig, host: Host, metrics: TrialMetrics
    ) -> None:
        with write_atomically(self._get_path(fingerprint, config, host)) as temporary_path:
            temporary_path.write_text(json.dumps(TRIAL_METRICS_SCHEMA.dump(metrics)), "utf-8")
