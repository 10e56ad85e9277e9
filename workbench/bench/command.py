"""Runs the benchmark that the command line selects, and prints each row as it is measured."""

import argparse
import itertools
import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from workbench.bench import cuda, language, models, ops, peers, tools, unusual
from workbench.bench.measure import (
    FLOAT_GEMM,
    WORKBENCH_LABEL,
    BenchmarkRow,
    measure_peak_macs_per_ms,
)
from workbench.core.errors import EngineError, ModelError, translate_memory_errors
from workbench.core.progress import report_progress_to
from workbench.engines.cuda import gpu
from workbench.engines.interface import Engine
from workbench.engines.registry import choose_engine
from workbench.executors.local import get_cpu_name


def _format_row(row: BenchmarkRow) -> str:
    def format_candidate(name: str) -> str:
        sqnr_db = (row.sqnr_db or {}).get(name)
        ratio = (
            ""
            if name == WORKBENCH_LABEL
            else f", {row.ms[name] / row.ms[WORKBENCH_LABEL]:.2f}x ours"
        )
        return (
            f"{name} {row.ms[name]:.3g} ms{'' if sqnr_db is None else f', {sqnr_db:.1f} dB'}{ratio}"
        )

    peer_entries = [format_candidate(name) for name in row.ms if name != WORKBENCH_LABEL]
    peer_entries += [f"{name} left out ({reason})" for name, reason in (row.left_out or {}).items()]
    peak = "" if row.share_of_peak is None else f", {row.share_of_peak:.0%} of peak"
    return " | ".join([f"{row.case:38}", format_candidate(WORKBENCH_LABEL) + peak, *peer_entries])


def _create_cpu_benchmarks(
    options: argparse.Namespace, engine: Engine
) -> tuple[dict[str, Any], Iterator[BenchmarkRow]]:
    thread_count = torch.get_num_threads()
    peaks = {
        name: 2e-6 * measure_peak_macs_per_ms(engine, int16_accumulation_length, thread_count)
        for name, int16_accumulation_length in (("int8", 8), ("float32", FLOAT_GEMM))
    }
    machine = {
        "cpu": get_cpu_name(),
        "threads": thread_count,
        "engine": engine.name,
        "peak_gops": peaks,
    }
    print(
        f"{get_cpu_name()}, {thread_count} threads, {engine.name}. Measured peaks: "
        f"{peaks['int8']:.0f} GOPS in int8, {peaks['float32']:.0f} in float32."
    )
    peer_names = [name for name in options.peers if name in peers.PEERS]

    def benchmark_model(name: str) -> Iterator[BenchmarkRow]:
        if options.tools:
            return tools.run_benchmarks(name, engine)
        if options.generate:
            return language.run_benchmarks(name, engine, 4 * options.seconds)
        return models.run_benchmarks(name, options.shapes, peer_names, engine, 4 * options.seconds)

    sources = [*map(benchmark_model, options.models)]
    if options.unusual or not sources:
        sources.append(
            (unusual if options.unusual else ops).run_benchmarks(engine, options.seconds)
        )
    return machine, itertools.chain(*sources)


def _create_gpu_benchmarks(
    options: argparse.Namespace, engine: Engine
) -> tuple[dict[str, Any], Iterator[BenchmarkRow]]:
    gpu_benchmark = cuda.GpuBenchmark(options.peers, options.seconds)
    name = gpu.get_gpu_properties(gpu_benchmark.device).name
    print(f"{name}, from bfloat16 to bfloat16, in CUDA graphs.")
    sources = [
        gpu_benchmark.measure_named_model(model_name, options.shapes)
        for model_name in options.models
    ]
    rows = itertools.chain(
        *sources or [gpu_benchmark.measure_linears(), gpu_benchmark.measure_transformers()]
    )
    return {"gpu": name, "engine": engine.name}, rows


def run_benchmark(options: argparse.Namespace) -> None:
    engine = choose_engine(options.engine)
    if not engine.has_fused_ops:
        raise EngineError(
            f"--engine must be a compiled engine, not {engine.name!r}. "
            "`workbench engines` lists them."
        )
    if engine.is_gpu and (options.unusual or options.generate or options.tools):
        raise EngineError("--unusual, --generate and --tools are for the CPU engines.")
    if (options.generate or options.tools) and not options.models:
        raise ModelError("--generate and --tools need a model. Give its hub name or directory.")
    torch.set_num_threads(options.threads or torch.get_num_threads())
    torch.manual_seed(0)
    warnings.simplefilter("ignore")  # the peer runtimes emit many warnings
    logging.disable(logging.WARNING)
    create_benchmarks = _create_gpu_benchmarks if engine.is_gpu else _create_cpu_benchmarks
    machine, rows = create_benchmarks(options, engine)
    results = []
    with torch.no_grad(), report_progress_to(lambda *_: None), translate_memory_errors():
        for row in rows:
            print(_format_row(row), flush=True)
            results.append(asdict(row))
    if options.json:
        options.json.write_text(json.dumps({**machine, "results": results}, indent=1))
