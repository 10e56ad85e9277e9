"""The row type of the benchmark, and the measurement of latency and peak throughput."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch

from workbench.analysis.timing import CPU, Call, run_interleaved
from workbench.engines.interface import Engine

WORKBENCH_LABEL = "workbench"
FLOAT_GEMM = -1  # as an int16_accumulation_length, it selects the float32 inner loop
MAX_IDLE_SECONDS = 0.1  # other runtimes' threads spin for longer than torch's


@dataclass(frozen=True)
class BenchmarkRow:
    case: str
    ms: Mapping[str, float]  # medians, by candidate
    share_of_peak: float | None
    sqnr_db: Mapping[str, float] | None = None
    left_out: Mapping[str, str] | None = None


def measure_median_ms(
    calls: Mapping[str, Call], seconds: float, device: torch.device = CPU
) -> dict[str, float]:
    *_, samples = run_interleaved(
        calls, seconds, cooldown_seconds=min(MAX_IDLE_SECONDS, seconds / 20), device=device
    )
    return {name: statistics.median(times_ms) for name, times_ms in samples.items()}


@cache
def measure_peak_macs_per_ms(
    engine: Engine, int16_accumulation_length: int, thread_count: int
) -> float:
    """Measure the multiply-accumulates per ms of the engine's inner loop, on cached operands.

    `thread_count` is torch's current thread count, and serves only as part of the cache key.
    """
    peak, repeat_count = 0.0, 200
    for _ in range(12):
        start = time.perf_counter()
        mac_count = torch.ops.workbench.run_inner_loop(
            engine.id, int16_accumulation_length, repeat_count
        )
        ms = 1e3 * (time.perf_counter() - start)
        peak, repeat_count = max(peak, mac_count / ms), max(1, int(repeat_count * 15 / ms))
    return peak


def compute_share_of_peak(
    mac_count: float, ms: float, engine: Engine, int16_accumulation_length: int
) -> float:
    peak = measure_peak_macs_per_ms(engine, int16_accumulation_length, torch.get_num_threads())
    return mac_count / ms / peak
