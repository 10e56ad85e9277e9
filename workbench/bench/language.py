"""Times a language model's prefill and decoding against transformers' float32 `generate`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from workbench.analysis.timing import Call
from workbench.bench.measure import WORKBENCH_LABEL, BenchmarkRow, measure_median_ms
from workbench.core.errors import ModelError
from workbench.engines.interface import Engine
from workbench.generation import generate
from workbench.loading.hub import load_model
from workbench.quantization.quantize import quantize

PHASES = {"a prompt of 128": (128, 1), "64 new tokens": (1, 64)}


def run_benchmarks(name: str, engine: Engine, seconds: float) -> Iterator[BenchmarkRow]:
    model: Any = load_model(name)
    if not model.can_generate():
        raise ModelError(f"{name!r} is not a language model that generates. Omit --generate.")
    model.generation_config.update(eos_token_id=None, do_sample=False)
    presets = {WORKBENCH_LABEL: "dynamic", f"{WORKBENCH_LABEL} int4": "int4"}
    quantized_models = {
        label: quantize(model, preset, engine=engine.name) for label, preset in presets.items()
    }
    for phase, (prompt_length, new_token_count) in PHASES.items():
        input_ids = torch.randint(model.config.get_text_config().vocab_size, (1, prompt_length))
        calls: dict[str, Call] = {
            label: partial(generate, quantized_model, input_ids, new_token_count)
            for label, quantized_model in quantized_models.items()
        }
        calls["float32"] = partial(model.generate, input_ids, max_new_tokens=new_token_count)
        yield BenchmarkRow(f"{name}, {phase}", measure_median_ms(calls, seconds), None)
