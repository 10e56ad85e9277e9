"""Times each tool against one float32 pass over its data, at two dataset sizes."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from workbench.analysis.compare import compare
from workbench.analysis.diagnose import diagnose
from workbench.analysis.profile import profile
from workbench.analysis.ranges import ranges
from workbench.bench.measure import WORKBENCH_LABEL, BenchmarkRow
from workbench.checkpoints.reader import load
from workbench.checkpoints.writer import save
from workbench.core.batches import run_model
from workbench.engines.interface import Engine
from workbench.loading.hub import load_model, sample_batches
from workbench.quantization.quantize import quantize
from workbench.runtime.fused_module import fuse
from workbench.search.tune import tune


def _time_call_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def _run_float_pass(model: nn.Module, batches: list[Any]) -> None:
    for batch in batches:
        run_model(model, batch)


def run_benchmarks(name: str, engine: Engine) -> Iterator[BenchmarkRow]:
    model = load_model(name)
    samples = sample_batches(model)
    quantized_model = quantize(model, calibration=samples, engine=engine.name)
    with tempfile.TemporaryDirectory() as directory:
        for batches in (samples, samples * 10):
            float_pass_ms = min(
                _time_call_ms(partial(_run_float_pass, model, batches)) for _ in range(2)
            )
            tools: dict[str, Callable[[], object]] = {
                "quantize": partial(quantize, model, calibration=batches, engine=engine.name),
                "ranges": partial(ranges, model, batches),
                "compare": partial(compare, model, quantized_model, batches),
                "profile": partial(profile, model, quantized_model, batches),
                "diagnose": partial(diagnose, model, quantized_model, batches),
                "tune": partial(tune, model, batches, engine=engine.name),
            }
            if batches is samples:
                tools["fuse, first call"] = partial(run_model, fuse(quantized_model), batches[0])
                tools["save"] = partial(save, quantized_model, directory)
                tools["load"] = partial(load, directory, engine=engine.name)
            for tool, call in tools.items():
                ms = {WORKBENCH_LABEL: _time_call_ms(call), "a float32 pass": float_pass_ms}
                yield BenchmarkRow(f"{tool}, {len(batches)} batches", ms, None)
