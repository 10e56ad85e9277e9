"""Times complete text and image models from transformers at the requested input shapes."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.bench.measure import (
    WORKBENCH_LABEL,
    BenchmarkRow,
    compute_share_of_peak,
    measure_median_ms,
)
from workbench.bench.peers import PEERS, Runner
from workbench.core.error_formatting import summarize_error
from workbench.core.metrics import compute_sqnr_db
from workbench.engines.interface import Engine
from workbench.engines.packing import read_header
from workbench.layers.base import Int8Layer
from workbench.loading.hub import load_model, sample_batches
from workbench.quantization.quantize import quantize
from workbench.quantization.record import get_record
from workbench.runtime.fused_module import fuse

CALIBRATION_SAMPLE_COUNT = 8
DEFAULT_SHAPES = {"input_ids": [(1, 16), (1, 128), (8, 128)], "pixel_values": [(1, 224), (8, 224)]}


class TensorToTensor(nn.Module):
    """Returns only the first output of `inner`, so that every peer can convert the model."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x)[0]


def _create_batches(
    samples: list[Any], input_name: str, batch_size: int, length: int, batch_count: int
) -> list[Tensor]:
    """Build `batch_count` batches from `samples`, repeating them if there are too few."""
    if input_name == "pixel_values":
        images = itertools.cycle(
            functional.interpolate(sample[input_name], length) for sample in samples
        )
        return [torch.cat(list(itertools.islice(images, batch_size))) for _ in range(batch_count)]
    tokens = torch.cat([sample[input_name][sample["attention_mask"] != 0] for sample in samples])
    indices = torch.arange(batch_count * batch_size * length) % len(tokens)
    return list(tokens[indices].view(batch_count, batch_size, length))


def iter_model_cases(
    name: str, shapes: Sequence[tuple[int, int]]
) -> Iterator[tuple[str, nn.Module, list[Tensor], list[Tensor]]]:
    """Yield the title, model, calibration batches and held-out batches for each shape."""
    inner = load_model(name)
    samples, input_name = sample_batches(inner), str(inner.main_input_name)
    model, holdout_start = TensorToTensor(inner).eval(), len(samples) * 3 // 4
    for batch_size, length in shapes or DEFAULT_SHAPES[input_name]:
        batch_count = -(-CALIBRATION_SAMPLE_COUNT * max(1, 128 // length) // batch_size)
        calibration = _create_batches(
            samples[:holdout_start], input_name, batch_size, length, batch_count
        )
        held_out = _create_batches(
            samples[holdout_start:], input_name, batch_size, length, -(-batch_count // 2)
        )
        yield f"{name} {batch_size}x{length}", model, calibration, held_out


def run_benchmarks(
    name: str,
    shapes: Sequence[tuple[int, int]],
    peers: Sequence[str],
    engine: Engine,
    seconds: float,
) -> Iterator[BenchmarkRow]:
    for case, model, calibration, held_out in iter_model_cases(name, shapes):
        x = held_out[0]
        quantized_model = quantize(model, calibration=calibration, engine=engine.name)
        runners: dict[str, Runner] = {
            "float32": model,
            f"{WORKBENCH_LABEL} eager": quantized_model,
            WORKBENCH_LABEL: fuse(quantized_model),
        }
        skip_reasons = {}
        for peer in peers:
            try:
                (runner := PEERS[peer](model, calibration))(x)
                runners[peer] = runner
            except Exception as error:  # absent, or unable to convert this model
                skip_reasons[peer] = summarize_error(error, include_type=True)
        reference_output = torch.cat([model(batch) for batch in held_out])
        sqnr_db = {
            peer: compute_sqnr_db(
                reference_output, torch.cat([runner(batch).clone() for batch in held_out])
            )
            for peer, runner in runners.items()
            if runner is not model
        }
        ms = measure_median_ms(
            {peer: partial(runner, x) for peer, runner in runners.items()}, seconds
        )
        layer_records = get_record(quantized_model).layers
        mac_count = sum(layer.mac_count or 0 for layer in layer_records) / len(calibration)
        int16_accumulation_length = max(
            read_header(layer.packed).int16_accumulation_length
            for layer in quantized_model.modules()
            if isinstance(layer, Int8Layer)
        )
        share = compute_share_of_peak(
            mac_count, ms[WORKBENCH_LABEL], engine, int16_accumulation_length
        )
        yield BenchmarkRow(case, ms, share, sqnr_db, skip_reasons)
