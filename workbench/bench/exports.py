"""python -m workbench.bench.exports: checks three models in each format against its targets."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from workbench.analysis.summary import count_model_bytes
from workbench.bench.measure import measure_median_ms
from workbench.bench.models import iter_model_cases
from workbench.bench.peers import PEERS, Runner
from workbench.core.metrics import compute_sqnr_db
from workbench.core.progress import report_progress_to
from workbench.engines.targets import EXPORT_FORMATS
from workbench.exporters.driver import export, import_exporter
from workbench.loading.examples import HUB_EXAMPLES, example
from workbench.quantization.qconfig import QConfig
from workbench.quantization.quantize import quantize

MAX_SIZE_RATIO, MAX_SQNR_GAP_DB, MAX_LATENCY_RATIO = 0.35, 3, 1.1
BENCHMARK_SECONDS = 4.0

Case = tuple[str, nn.Module, list[Tensor], list[Tensor]]


def _iter_cases() -> Iterator[Case]:
    model, batches = example("mul/cat network")
    yield "mul/cat network", model, batches[:-3], batches[-3:]
    yield from iter_model_cases(HUB_EXAMPLES["text encoder"], [(1, 128)])
    yield from iter_model_cases(HUB_EXAMPLES["image classifier"], [(1, 224)])


def _load_runner(export_format: str, path: Path) -> Runner:
    runner = import_exporter(export_format).load_runner(path)
    return lambda x: runner([x])[0]


def _iter_missed_targets(case: Case, directory: Path) -> Iterator[str]:
    name, model, calibration, held_out = case
    reference_output = torch.cat(list(map(model, held_out)))
    peer = PEERS["onnxruntime"](model, calibration)

    def measure_sqnr_db(runner: Runner) -> float:
        return compute_sqnr_db(reference_output, torch.cat([runner(x).clone() for x in held_out]))

    peer_db = measure_sqnr_db(peer)
    print(f"{name}: ONNX Runtime's own int8 model scores {peer_db:.1f} dB", flush=True)
    for export_format in EXPORT_FORMATS:
        quantized_model = quantize(
            model, QConfig.preset("auto", target=export_format), calibration=calibration
        )
        result = export(quantized_model, calibration[0], directory / f"model.{export_format}")
        runner = _load_runner(export_format, result.path)
        predicted_db, exported_db = measure_sqnr_db(quantized_model), measure_sqnr_db(runner)
        size_ratio = result.bytes / count_model_bytes(model)
        line = (
            f"  .{export_format}: {exported_db:.1f} dB, {predicted_db:.1f} predicted, "
            f"{size_ratio:.0%} of the size"
        )
        is_met = {
            "size": size_ratio <= MAX_SIZE_RATIO,
            "prediction": exported_db >= predicted_db - MAX_SQNR_GAP_DB,
            "accuracy": exported_db >= peer_db,
        }
        if export_format == "onnx":
            x = held_out[0]
            ms = measure_median_ms(
                {"workbench": partial(runner, x), "peer": partial(peer, x)}, BENCHMARK_SECONDS
            )
            line += f", {ms['workbench']:.2f} ms against {ms['peer']:.2f}"
            is_met["speed"] = ms["workbench"] <= MAX_LATENCY_RATIO * ms["peer"]
        print(line, flush=True)
        yield from (f"{name} .{export_format}: {target}" for target in is_met if not is_met[target])


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        torch.no_grad(),
        report_progress_to(lambda *_: None),
    ):
        missed_targets = [
            target
            for case in _iter_cases()
            for target in _iter_missed_targets(case, Path(directory))
        ]
    sys.exit("\n".join(["Missed:", *missed_targets]) if missed_targets else 0)


if __name__ == "__main__":
    main()
